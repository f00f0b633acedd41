"""A compiled program: generated code, fallbacks and branches, and the tensors between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from stridewise.coords import Index, Var
from stridewise.dtypes import Array
from stridewise.runtime.calling import Body
from stridewise.runtime.cpu.runner import CpuRunner
from stridewise.runtime.gpu.tensors import TorchOnGpu
from stridewise.runtime.report import KernelReport
from stridewise.runtime.tensors import Framework, to_array, to_host
from stridewise.signature import Input
from stridewise.support.forking import cached_property
from stridewise.weights.store import Packed


class Runner(Protocol):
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

    branches: tuple[Executable, ...]

    def __call__(
        self, inputs: Sequence[Any], sizes: dict[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        branch = self.branches[not to_host(inputs[0])]
        return branch(inputs[1:], sizes, framework, threads)


@dataclass(frozen=True)
class Part:
    run: Runner | Fallback | Choice
    kernels: tuple[KernelReport, ...] = ()
    source: str = ""
    weights: tuple[Packed, ...] = ()
    operands: tuple[int, ...] = ()
    """Positions in the list of the executable's inputs and all earlier parts' results."""

    @property
    def takes_gpu_tensors(self) -> bool:
        if isinstance(self.run, Choice):
            return all(branch.takes_gpu_tensors for branch in self.run.branches)
        return getattr(self.run, "takes_gpu_tensors", False)


@dataclass(frozen=True)
class Executable:
    """Parts that run in order. It holds no state of a call, so models can share it."""

    input_count: int
    parts: tuple[Part, ...]
    results: tuple[int, ...]
    """Positions, counted as the parts' operands are."""

    def __call__(
        self, inputs: Sequence[Any], sizes: dict[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        tensors = list(inputs)
        at = tensors.__getitem__
        for part, finished in zip(self.parts, self._last_uses):
            run: Body = part.run
            if isinstance(framework, TorchOnGpu) and not part.takes_gpu_tensors:
                run = framework.on_host(run)
            tensors += run([*map(at, part.operands)], sizes, framework, threads)
            for position in finished:
                tensors[position] = None
        return [*map(at, self.results)]

    @property
    def body(self) -> Body:
        """The quickest way to call it. A lone CPU part needs no routing of its tensors."""
        match self.parts:
            case [Part(CpuRunner() as runner, operands=operands)]:
                count = self.input_count
                positions = tuple(range(count + len(runner.plan.outputs)))
                if (operands, self.results) == (positions[:count], positions[count:]):
                    return runner.__call__
        return self.__call__

    @property
    def takes_gpu_tensors(self) -> bool:
        return any(part.takes_gpu_tensors for part in self.parts)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return tuple(part.run.name for part in self.walk() if isinstance(part.run, Fallback))

    def updates_in_place(self, position: int) -> bool:
        """Whether the kernels write straight into the input at `position`."""
        plans = ((x.operands, x.run.plan) for x in self.parts if isinstance(x.run, CpuRunner))
        return any(operands[i] == position for operands, plan in plans for _, i in plan.in_place)

    def walk(self) -> Iterator[Part]:
        """Every part, those within branches included."""
        for part in self.parts:
            yield part
            if isinstance(part.run, Choice):
                for branch in part.run.branches:
                    yield from branch.walk()

    @cached_property
    def _last_uses(self) -> list[list[int]]:
        """For each part, the tensors that nothing needs after it."""
        last = {position: i for i, part in enumerate(self.parts) for position in part.operands}
        finished: list[list[int]] = [[] for _ in self.parts]
        for position in last.keys() - set(self.results):
            finished[last[position]].append(position)
        return finished
