"""A compiled program: generated code, fallbacks, branches and loops, and the tensors between them.

What holds only code for the CPU is assembled into a script, and is one native call. Python drives
the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from stridewise.coords import Index, Var, evaluate
from stridewise.coords.arrays import concrete
from stridewise.dtypes import Array
from stridewise.runtime.calling import Body
from stridewise.runtime.cpu.runner import CpuRunner
from stridewise.runtime.cpu.script import Assembler, Register, Script, TensorType, size_of
from stridewise.runtime.gpu.arrays import DeviceArray
from stridewise.runtime.gpu.tensors import TorchOnGpu
from stridewise.runtime.report import KernelReport
from stridewise.runtime.sizing import PlanRunner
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

    def result_types(self, sizes: Mapping[Var, int]) -> Sequence[TensorType]:
        return self.branches[0].result_types(sizes)

    def assemble(
        self, a: Assembler, inputs: Sequence[Register], outputs: Sequence[Register]
    ) -> None:
        is_true = a.flag(inputs[0])
        for branch, is_taken in zip(self.branches, (is_true, a.register(is_true, -1))):
            with a.when(is_taken):
                branch.assemble(a, inputs[1:], outputs)


@dataclass(frozen=True)
class Repeat:
    """Runs the body of a `Loop`, whose inputs and results it has."""

    body: Executable
    state: tuple[int, ...]
    """Which of the body's results is each tensor of the next state. One may be stacked too."""
    sequences: tuple[Input, ...]
    results: tuple[Input, ...]
    reverse: bool

    def __call__(
        self, inputs: Sequence[Any], sizes: dict[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        if self._script:
            return self._script(inputs, sizes, framework, threads)
        state, sequences, captured = self.split(inputs)
        results = [framework.empty(*x) for x in self.result_types(sizes)]
        stacked = results[len(state) :]
        for i in self._overwritten:  # The first state is the caller's.
            results[i][...] = state[i]
            state = [*state[:i], results[i], *state[i + 1 :]]

        def iterate(*rows: Any) -> list[Any]:
            # Fallbacks add the sizes that depend on data, which differ from one run to the next.
            return self.body([*state, *rows, *captured], dict(sizes), framework, threads)

        while not sequences and to_host(state[0]):
            state = [*map(iterate().__getitem__, self.state)]
        positions = range(len(sequences[0]) if sequences else 0)
        for i in reversed(positions) if self.reverse else positions:
            made = iterate(*map(framework.checked, (x[i, ...] for x in sequences), self.sequences))
            state = [made[j] for j in self.state]
            for whole, row in zip(stacked, made[len(made) - len(stacked) :]):
                whole[i] = row
        for result, last in zip(results, state):
            result[...] = last
        return results

    def result_types(self, sizes: Mapping[Var, int]) -> Sequence[TensorType]:
        return [(concrete(x.shape, sizes), x.dtype) for x in self.results]

    def assemble(
        self, a: Assembler, inputs: Sequence[Register], outputs: Sequence[Register]
    ) -> None:
        """No iteration copies anything: registers walk the rows, and the state's buffers swap."""
        (initial, sequences, captured), carried = self.split(inputs), len(self.state)
        scanned = [(concrete(x.shape, a.sizes), x.dtype) for x in self.sequences]
        results = self.result_types(a.sizes)
        count = evaluate(self.sequences[0].shape[0], a.sizes) if sequences else 0

        row_sizes = [size_of((shape[1:], dtype)) for shape, dtype in (*scanned, *results[carried:])]
        first, direction = (count - 1, -1) if self.reverse else (0, 1)
        wholes = (*sequences, *outputs[carried:])
        rows = [a.register(x, first * size) for x, size in zip(wholes, row_sizes)]
        taken, stacked = rows[: len(sequences)], rows[len(sequences) :]

        state_sizes = [*map(size_of, results[:carried])]
        for output, x, size in zip(outputs, initial, state_sizes):
            a.copy(output, x, size)
        state = [*map(a.register, outputs[:carried])]
        own = [i for i, j in enumerate(self.state) if j < len(self.body.results) - len(stacked)]
        spares = {i: a.allocate(state_sizes[i]) for i in own if i not in self._overwritten}
        made = [*(spares.get(i, state[i]) for i in own), *stacked]

        left = a.register(offset=count)
        with a.loop(lambda: left if sequences else a.flag(state[0])):
            self.body.assemble(a, [*state, *taken, *captured], made)
            for i, j in enumerate(self.state):
                if i in spares:
                    a.swap(state[i], spares[i])
                else:
                    a.set(state[i], made[j])
            for row, size in zip(rows, row_sizes):
                a.set(row, row, direction * size)
            a.set(left, left, -1)
        for output, x, size in zip(outputs, state, state_sizes):
            a.copy(output, x, size)
        for spare in spares.values():
            a.free(spare)

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The state, the sequences and the rest."""
        start, end = len(self.state), len(self.state) + len(self.sequences)
        return inputs[:start], inputs[start:end], inputs[end:]

    @cached_property
    def _overwritten(self) -> list[int]:
        return [i for i in range(len(self.state)) if self.body.updates_in_place(i)]

    @cached_property
    def _script(self) -> Script | None:
        runners = self.body.cpu_runners
        return Script(self, self.body.input_count, runners) if runners else None


@dataclass(frozen=True)
class Part:
    run: Runner | Fallback | Choice | Repeat
    kernels: tuple[KernelReport, ...] = ()
    source: str = ""
    weights: tuple[Packed, ...] = ()
    operands: tuple[int, ...] = ()
    """Positions in the list of the executable's inputs and all earlier parts' results."""

    @property
    def regions(self) -> tuple[Executable, ...]:
        if isinstance(self.run, Repeat):
            return (self.run.body,)
        return self.run.branches if isinstance(self.run, Choice) else ()

    @property
    def takes_gpu_tensors(self) -> bool:
        if self.regions:
            return all(region.takes_gpu_tensors for region in self.regions)
        return getattr(self.run, "takes_gpu_tensors", False)

    @property
    def takes_device_arrays(self) -> bool:
        return getattr(self.run, "takes_device_arrays", False)

    def result_types(self, sizes: Mapping[Var, int]) -> Sequence[TensorType]:
        if isinstance(self.run, CpuRunner):
            return [(shape, dtype) for shape, dtype, _ in self.run.prepared(sizes).outputs]
        assert isinstance(self.run, Choice | Repeat)
        return self.run.result_types(sizes)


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
            operands = [*map(at, part.operands)]
            if DeviceArray in map(type, operands) and not part.takes_device_arrays:
                operands = [_as_tensor(x, framework) for x in operands]
            tensors += run(operands, sizes, framework, threads)
            for position in finished:
                tensors[position] = None
        return [*map(at, self.results)]

    def result_types(self, sizes: Mapping[Var, int]) -> Sequence[TensorType]:
        made = [x for part in self.parts for x in part.result_types(sizes)]
        return [made[position - self.input_count] for position in self.results]

    def assemble(
        self, a: Assembler, inputs: Sequence[Register], outputs: Sequence[Register]
    ) -> None:
        tensors, homes = list(inputs), dict(zip(self.results, outputs))
        temporary = set()
        for part, finished in zip(self.parts, self._last_uses):
            operands, first = [tensors[i] for i in part.operands], len(tensors)
            for position, x in enumerate(part.result_types(a.sizes), first):
                if position not in homes:
                    temporary.add(position)
                tensors.append(homes[position] if position in homes else a.allocate(size_of(x)))
            if isinstance(part.run, CpuRunner):
                a.run(part.run, [*operands, *tensors[first:]])
            else:
                assert isinstance(part.run, Choice | Repeat)
                part.run.assemble(a, operands, tensors[first:])
            for position in temporary.intersection(finished):
                a.free(tensors[position])
            temporary.difference_update(finished)
        for position in temporary:
            a.free(tensors[position])

    @property
    def cpu_runners(self) -> list[CpuRunner]:
        """The runners of all the parts, if a script can do all that it does, and else none."""
        parts = list(self.walk())
        for x in (self, *(region for part in parts for region in part.regions)):
            # Only complex tensors, which no kernel copies, are returned without being made.
            if len({i for i in x.results if i >= x.input_count}) < len(x.results):
                return []
        runs = [part.run for part in parts if not part.regions]
        runners = [run for run in runs if isinstance(run, CpuRunner)]
        return runners if len(runners) == len(runs) else []

    @property
    def body(self) -> Body:
        """The quickest way to call it. A lone CPU part needs no routing of its tensors."""
        match self.parts:
            case [Part(CpuRunner() as runner, operands=operands)]:
                count = self.input_count
                positions = tuple(range(count + len(runner.plan.outputs)))
                if (operands, self.results) == (positions[:count], positions[count:]):
                    return runner.__call__
            case _ if runners := self.cpu_runners:
                return Script(self, self.input_count, runners).__call__
        return self.__call__

    @property
    def takes_gpu_tensors(self) -> bool:
        return any(part.takes_gpu_tensors for part in self.parts)

    @property
    def takes_device_arrays(self) -> bool:
        return any(part.takes_device_arrays for part in self.parts)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return tuple(part.run.name for part in self.walk() if isinstance(part.run, Fallback))

    @property
    def strided_inputs(self) -> frozenset[int]:
        """The positions of the inputs that need not be contiguous."""
        match self.parts:
            case [Part(CpuRunner() as runner, operands=operands)]:
                return frozenset(operands[i] for i, _ in runner.plan.layouts)
        return frozenset()

    def updates_in_place(self, position: int) -> bool:
        """Whether the kernels write straight into the input at `position`."""
        plans = ((x.operands, x.run.plan) for x in self.parts if isinstance(x.run, PlanRunner))
        return any(operands[i] == position for operands, plan in plans for _, i in plan.in_place)

    def walk(self) -> Iterator[Part]:
        """Every part, those within branches and loops included."""
        for part in self.parts:
            yield part
            for region in part.regions:
                yield from region.walk()

    @cached_property
    def _last_uses(self) -> list[list[int]]:
        """For each part, the tensors that nothing needs after it."""
        last = {position: i for i, part in enumerate(self.parts) for position in part.operands}
        finished: list[list[int]] = [[] for _ in self.parts]
        for position in last.keys() - set(self.results):
            finished[last[position]].append(position)
        return finished


def _as_tensor(x: Any, framework: Framework) -> Any:
    return framework.from_array(x.numpy()) if type(x) is DeviceArray else x
