"""The compiled model that users hold."""

from __future__ import annotations

import functools
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from stridewise.coords import Index, Var, evaluate, variables
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.runtime.calling import Body, Caller, VariantCheck
from stridewise.runtime.cpu.executable import Executable
from stridewise.runtime.cpu.machine import usable_cores
from stridewise.runtime.cpu.pool import MAX_THREADS
from stridewise.runtime.gpu.tensors import TorchOnGpu, framework_anywhere
from stridewise.runtime.plan import Packed
from stridewise.runtime.report import Checked, KernelReport, NarrowingReport, Report
from stridewise.runtime.tensors import Framework, framework_of, to_array, to_host
from stridewise.signature import Input, Signature


class Native(Protocol):
    """Generated code with its weights, on any target."""

    @property
    def weight_bytes(self) -> int: ...

    @property
    def arena_bytes(self) -> Index: ...

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework, threads: int
    ) -> list[Any]: ...


@dataclass(frozen=True)
class Fallback:
    """An op that runs in PyTorch, between native parts."""

    name: str
    function: Callable[[Sequence[Array], dict[Var, int]], Sequence[Array]]
    results: tuple[Input, ...]

    def __call__(
        self, inputs: Sequence[Any], sizes: dict[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        arrays = self.function([to_array(x) for x in inputs], sizes)
        return [framework.checked(framework.from_array(x), r) for x, r in zip(arrays, self.results)]


@dataclass(frozen=True)
class Choice:
    """Runs the first branch if its first input is true, else the second."""

    branches: tuple[Compiled, ...]

    def __call__(
        self, inputs: Sequence[Any], sizes: dict[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        branch = self.branches[not to_host(inputs[0])]
        return branch._run(list(inputs[1:]), sizes, framework, threads)


@dataclass(frozen=True)
class Part:
    """Its operands are positions in the list of the inputs and all earlier parts' results."""

    run: Native | Fallback | Choice
    operands: tuple[int, ...]
    kernels: tuple[KernelReport, ...] = ()
    source: str = ""
    weights: tuple[Packed, ...] = ()


def _run_parts(
    parts: Sequence[Part],
    results: Sequence[int],
    last_uses: Sequence[Sequence[int]],
    tensors: list[Any],
    sizes: dict[Var, int],
    framework: Framework,
    threads: int,
) -> list[Any]:
    at = tensors.__getitem__
    for part, finished in zip(parts, last_uses):
        run: Body = part.run
        if isinstance(framework, TorchOnGpu) and not _takes_gpu_tensors(part):
            run = framework.on_host(run)
        tensors += run([*map(at, part.operands)], sizes, framework, threads)
        for position in finished:
            tensors[position] = None
    return [*map(at, results)]


def _last_uses(parts: Sequence[Part], results: Sequence[int]) -> list[list[int]]:
    """For each part, the tensors that nothing needs after it."""
    last = {position: i for i, part in enumerate(parts) for position in part.operands}
    finished: list[list[int]] = [[] for _ in parts]
    for position in last.keys() - set(results):
        finished[last[position]].append(position)
    return finished


def _takes_gpu_tensors(part: Part) -> bool:
    if isinstance(part.run, Choice):
        return all(any(map(_takes_gpu_tensors, branch._parts)) for branch in part.run.branches)
    return getattr(part.run, "takes_gpu_tensors", False)


def check_threads(threads: object) -> None:
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise InputError(
            f"threads must be None or an int from 1 to {MAX_THREADS}, not {threads!r}."
        )


class Compiled:
    """A compiled model. Call it as you would the original."""

    def __init__(
        self,
        signature: Signature,
        inputs: Sequence[Input],
        parts: Sequence[Part],
        results: Sequence[int],
        narrowing: tuple[NarrowingReport, ...],
        compile_variant: Callable[[Any], Compiled],
    ) -> None:
        # Not a method, so that no cycle keeps the weights once the last reference is dropped.
        self._run: Body = functools.partial(_run_parts, parts, results, _last_uses(parts, results))
        if len(parts) == 1 and isinstance(whole := parts[0].run, Executable):
            count = len(inputs) + len(whole.plan.outputs)
            if parts[0].operands == (*range(len(inputs)),) and [*results] == [
                *range(len(inputs), count)
            ]:
                self._run = whole.__call__  # There is nothing to route.
        choose = framework_anywhere if any(map(_takes_gpu_tensors, parts)) else framework_of
        self._caller = Caller(
            signature, inputs, self._run, lambda x: compile_variant(x)._caller, choose
        )
        self.signature, self.inputs = signature, inputs
        self._parts, self._results, self._narrowing = parts, results, narrowing
        self._recipe: Any = None  # What saving needs, which the runtime never looks into.
        self._threads: int | None = None
        self.checked = Checked(unchecked="There is no eager form to compare it with.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._caller(args, kwargs, self.threads)

    def check_variants(self, check: VariantCheck) -> None:
        """Have `check` see each variant, and the arguments it was built for, before it is used."""
        self._caller.check_variant = check

    def _every_part(self) -> Iterator[Part]:
        for part in self._parts:
            yield part
            for branch in part.run.branches if isinstance(part.run, Choice) else ():
                yield from branch._every_part()

    @property
    def threads(self) -> int:
        """How many threads a call may use. Set it to None to follow torch, or the CPU affinity."""
        if self._threads:
            return self._threads
        torch = sys.modules.get("torch")
        return min(torch.get_num_threads() if torch else usable_cores(), MAX_THREADS)

    @threads.setter
    def threads(self, threads: int | None) -> None:
        check_threads(threads)
        self._threads = threads

    @property
    def report(self) -> Report:
        parts = list(self._every_part())
        native = [part.run for part in parts if not isinstance(part.run, Fallback | Choice)]
        memory = sum(x.arena_bytes for x in native)
        least = {symbol: symbol.bounds[0] for symbol in variables(memory)}
        return Report(
            kernels=tuple(kernel for part in parts for kernel in part.kernels),
            fallbacks=tuple(p.run.name for p in parts if isinstance(p.run, Fallback)),
            weight_bytes=sum(x.weight_bytes for x in native),
            arena_bytes=evaluate(memory, {**least, **self._caller.latest_sizes}),
            narrowing=self._narrowing,
            **self.checked._asdict(),
        )

    # Saving is built on the runtime, so the runtime knows it only by name.

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file for `stridewise.load`: completely, or not at all."""
        pkgutil.resolve_name("stridewise.saving:save")(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple(pkgutil.resolve_name("stridewise.saving:pickled")(self))

    def __copy__(self) -> Compiled:
        """One that shares the code and the weights, but has its own `threads`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def source(self) -> str:
        """The generated code, as text."""
        return "\n".join(part.source for part in self._every_part() if part.source)
