"""Where a compiled model's time goes."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stridewise.coords import evaluate
from stridewise.runtime.compiled import Compiled
from stridewise.runtime.executable import Executable
from stridewise.runtime.profiler import Profiler
from stridewise.runtime.tensors import NUMPY, to_array
from stridewise.targets.cpu.limits import Limits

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
    """Those of the plain algorithm."""
    bytes: int = 0
    """Each operand and result, once."""

    def share_of(self, limits: Limits) -> float:
        """How close it comes to whichever limit binds it."""
        least = max(self.flops / limits.flops_per_second, self.bytes / limits.bytes_per_second)
        return least / self.seconds


def profile(compiled: Compiled, inputs: Sequence[Any], seconds: float) -> list[KernelProfile]:
    """The kernels by falling time, for flat inputs that `compiled` has just been called with."""
    tensors = [np.ascontiguousarray(to_array(x)).reshape(x.shape) for x in inputs]
    sizes = dict(compiled._caller.latest_sizes)
    kernels: dict[str, KernelProfile] = {}
    for part in compiled._parts:
        operands = [tensors[i] for i in part.operands]
        tensors += part.run(operands, sizes, NUMPY, compiled.threads)
        if not isinstance(part.run, Executable):
            continue
        profiler, runs = Profiler(part.run.plan), 0
        deadline = time.monotonic() + seconds / len(compiled._parts)
        while (runs := runs + 1) <= _FEWEST_RUNS or time.monotonic() < deadline:
            profiler.run(operands, sizes, compiled.threads)
        times = np.median(profiler.seconds(), axis=0)
        for kernel, step, took in zip(part.kernels, part.run.plan.steps, times):
            so_far = kernels.get(kernel.name) or KernelProfile(kernel.name, kernel.schedule)
            kernels[kernel.name] = replace(
                so_far,
                ops=tuple(dict.fromkeys(so_far.ops + kernel.ops)),
                launches=so_far.launches + 1,
                seconds=so_far.seconds + float(took),
                flops=so_far.flops + evaluate(step.flops, sizes),
                bytes=so_far.bytes + evaluate(step.bytes, sizes),
            )
    return sorted(kernels.values(), key=lambda kernel: -kernel.seconds)
