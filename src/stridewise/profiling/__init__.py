"""Where a compiled model's time goes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stridewise.coords import Index, Var, evaluate
from stridewise.dtypes import Array
from stridewise.profiling.roofline import Limits
from stridewise.runtime.cpu.runner import CpuRunner
from stridewise.runtime.cpu.timing import Profiler
from stridewise.runtime.executable import Choice, Executable, Fallback, Part, Repeat
from stridewise.runtime.report import KernelReport
from stridewise.runtime.tensors import NUMPY
from stridewise.saving import Compiled

_FEWEST_RUNS = 5


@dataclass(frozen=True)
class KernelProfile:
    """All the launches of one kernel in a call, added up."""

    name: str
    schedule: str
    ops: tuple[str, ...] = ()
    launches: int = 0
    seconds: float = 0
    flops: int = 0
    """The operations of the plain algorithm, even where Winograd's needs fewer."""
    bytes: int = 0
    """Each operand and result counts once."""

    def share_of(self, limits: Limits) -> float:
        """How close it comes to whichever limit binds it."""
        least = max(self.flops / limits.flops_per_second, self.bytes / limits.bytes_per_second)
        return least / self.seconds


class Timed(NamedTuple):
    part: Part
    seconds: list[float]
    """The time of each of its kernels, over all its runs."""
    runs: int
    """How often a call runs it, which is more than once in a loop."""


def latencies(call: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call, for about `seconds` of calls after one that warms up."""
    call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (began := time.perf_counter()) < deadline or len(times) < _FEWEST_RUNS:
        call()
        times.append(time.perf_counter() - began)
    return times


def time_parts(
    compiled: Compiled, inputs: Sequence[Array], sizes: dict[Var, int], seconds: float
) -> list[Timed]:
    """The median time of each CPU kernel, and of each fallback, in the parts that a call runs."""
    threads, timed = compiled.threads, []
    copies = [np.array(x, order="C") for x in inputs]  # Kernels may write to them.
    visits = list(_visits(compiled.executable, copies, sizes, threads))
    for part, operands, runs in visits:

        def median(run: Callable[..., object], *args: Any) -> float:
            return statistics.median(latencies(lambda: run(*args), seconds / len(visits)))

        if isinstance(part.run, Fallback):
            took = median(part.run, operands, sizes, NUMPY, threads)
            timed.append(Timed(part, [runs * took], runs))
        elif isinstance(part.run, CpuRunner):
            profiler = Profiler(part.run.plan)
            median(profiler.run, operands, sizes, threads)
            timed.append(Timed(part, (runs * np.median(profiler.seconds(), axis=0)).tolist(), runs))
    return timed


def _visits(
    executable: Executable, tensors: list[Array], sizes: dict[Var, int], threads: int
) -> Iterator[tuple[Part, list[Array], int]]:
    """Each part with its operands and its number of runs. One iteration stands for all."""
    for part in executable.parts:
        operands = [tensors[i] for i in part.operands]
        if isinstance(part.run, Choice):
            yield from _visits(part.run.branches[not operands[0]], operands[1:], sizes, threads)
        elif isinstance(part.run, Repeat):
            count, first = _iterations(part.run, operands, sizes, threads)
            visits = _visits(part.run.body, first, {**sizes}, threads) if count else ()
            yield from ((inner, given, count * runs) for inner, given, runs in visits)
        else:
            yield part, operands, 1
        tensors += part.run(operands, sizes, NUMPY, threads)


def _iterations(
    loop: Repeat, operands: Sequence[Array], sizes: dict[Var, int], threads: int
) -> tuple[int, list[Array]]:
    """How many a loop has, and inputs for one. The state is a copy, as it may be written."""
    initial, sequences, captured = loop.split(operands)
    count, state = len(sequences[0]) if sequences else 0, [*map(np.array, initial)]
    while not sequences and state[0]:
        made = loop.body([*state, *captured], {**sizes}, NUMPY, threads)
        count, state = count + 1, [made[i] for i in loop.state]
    return count, [*map(np.array, initial), *(x[0, ...] for x in sequences if count), *captured]


def profile(
    compiled: Compiled, inputs: Sequence[Array], sizes: dict[Var, int], seconds: float
) -> list[KernelProfile]:
    """The CPU kernels and the fallbacks, by falling time."""
    kernels: dict[str, KernelProfile] = {}
    for part, times, runs in time_parts(compiled, inputs, sizes, seconds):
        for (kernel, flops, size), took in zip(_launches(part), times):
            so_far = kernels.get(kernel.name) or KernelProfile(kernel.name, kernel.schedule)
            kernels[kernel.name] = replace(
                so_far,
                ops=tuple(dict.fromkeys(so_far.ops + kernel.ops)),
                launches=so_far.launches + runs,
                seconds=so_far.seconds + took,
                flops=so_far.flops + runs * evaluate(flops, sizes),
                bytes=so_far.bytes + runs * evaluate(size, sizes),
            )
    return sorted(kernels.values(), key=lambda kernel: -kernel.seconds)


def _launches(part: Part) -> Iterator[tuple[KernelReport, Index, Index]]:
    """Each kernel with its operations and bytes. Those of a fallback are unknown, and zero."""
    if isinstance(part.run, Fallback):
        yield KernelReport("fallback", part.run.name, "runs in PyTorch", ()), 0, 0
    elif isinstance(part.run, CpuRunner):
        for kernel, step in zip(part.kernels, part.run.plan.steps):
            yield kernel, step.flops, step.bytes
