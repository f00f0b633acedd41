"""Running several plans in one native call, with the branches and the loops between them.

A script is a list of instructions for `perform` in `driver.ll`, over registers that hold addresses
and counts. It is assembled once for each set of sizes and number of threads. The plans' arenas and
the tensors between the plans share one block of memory.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from stridewise.coords import Var
from stridewise.dtypes import Array, DType
from stridewise.runtime.allocation import HUGE_PAGE, Recycler, aligned, allocate
from stridewise.runtime.cpu.pool import shared_pool
from stridewise.runtime.cpu.runner import JOB_HEADER, CpuRunner, as_table
from stridewise.runtime.plan import ARENA, FIRST_TENSOR
from stridewise.runtime.sizing import CACHED_SHAPES
from stridewise.runtime.tensors import Framework

Register: TypeAlias = int
TensorType: TypeAlias = tuple[tuple[int, ...], DType]
_Key: TypeAlias = tuple[tuple[tuple[Var, int], ...], int]
"""The sizes, and the number of threads."""

_ZERO, _MEMORY, _SCRATCH, _FIRST_ARGUMENT = range(4)
_WORK_OF_A_CALL = 1 << 14
"""What running a plan costs however little it does, in the unit of its operations and bytes."""


class _Op(enum.IntEnum):
    """The instructions. `driver.ll` says what each does with its operands."""

    SET, LOAD_FLAG, JUMP_IF_ZERO, COPY, RUN = range(5)


def size_of(tensor: TensorType) -> int:
    return math.prod(tensor[0]) * tensor[1].itemsize


class Scriptable(Protocol):
    def result_types(self, sizes: Mapping[Var, int]) -> Sequence[TensorType]: ...

    def assemble(
        self, a: Assembler, inputs: Sequence[Register], outputs: Sequence[Register]
    ) -> None:
        """Add the instructions that read and fill the tensors at these registers' addresses."""


class Assembler:
    """Writes a script for one set of sizes."""

    def __init__(self, sizes: Mapping[Var, int], argument_count: int, threads: int) -> None:
        self.sizes, self._most_threads = sizes, threads
        self.instructions: list[list[int]] = []
        self.register_count = _FIRST_ARGUMENT + argument_count
        self.memory_bytes = self.scratch_bytes = 0
        self.threads = 1
        """The most that any plan can use."""
        self.runs: dict[int, tuple[CpuRunner, int]] = {}
        """For each instruction that runs a plan, its runner and the offset of its arena."""
        self.launches: list[object] = []
        """The plans' tables, which must outlive the instructions that hold their addresses."""
        self._blocks: dict[Register, range] = {}

    def register(self, source: Register = _ZERO, offset: int = 0) -> Register:
        """A new register, which is set to `source + offset` each time the script gets here."""
        self.register_count += 1
        self.set(self.register_count - 1, source, offset)
        return self.register_count - 1

    def set(self, target: Register, source: Register, offset: int = 0) -> None:
        self.instructions.append([_Op.SET, target, source, offset])

    def swap(self, first: Register, second: Register) -> None:
        kept = self.register(first)
        self.set(first, second)
        self.set(second, kept)

    def copy(self, target: Register, source: Register, size: int) -> None:
        self.instructions.append([_Op.COPY, target, source, size])

    def flag(self, tensor: Register) -> Register:
        """A register with the value of a bool tensor."""
        value = self.register()
        self.instructions.append([_Op.LOAD_FLAG, value, tensor, 0])
        return value

    def allocate(self, size: int) -> Register:
        """A register with the address of the first gap that holds `size` bytes."""
        start = 0
        for block in sorted(self._blocks.values(), key=lambda x: x.start):
            if start + size <= block.start:
                break
            start = max(start, block.stop)
        register = self.register(_MEMORY, start)
        self._blocks[register] = range(start, start + aligned(size))
        self.memory_bytes = max(self.memory_bytes, start + aligned(size))
        return register

    def free(self, register: Register) -> None:
        del self._blocks[register]

    @contextlib.contextmanager
    def when(self, value: Register) -> Iterator[None]:
        """The instructions that the block adds are skipped if `value` is zero."""
        self.instructions.append(skip := [_Op.JUMP_IF_ZERO, value, 0, 0])
        yield
        skip[2] = len(self.instructions)

    @contextlib.contextmanager
    def loop(self, goes_on: Callable[[], Register]) -> Iterator[None]:
        """The block's instructions repeat until the register that `goes_on` computes is zero."""
        start = len(self.instructions)
        with self.when(goes_on()):
            yield
            self.instructions.append([_Op.JUMP_IF_ZERO, _ZERO, start, 0])

    def run(self, runner: CpuRunner, tensors: Sequence[Register]) -> None:
        """Run a plan on its inputs and outputs, in a job that has registers of its own."""
        launches, plan = runner.prepared(self.sizes), runner.plan
        arena = self.allocate(launches.arena_bytes)
        threads = min(launches.useful_threads, self._most_threads)
        words = [
            *((_ZERO, address) for address in launches.header(threads)),
            (_SCRATCH, 0),
            (_ZERO, launches.scratch_bytes),
            (_ZERO, len(plan.error_slots)),
            *[(_ZERO, 0)] * FIRST_TENSOR,
            *((tensor, 0) for tensor in tensors),
        ]
        words[JOB_HEADER + ARENA] = arena, 0
        job, *_ = [self.register(*word) for word in words]
        self.runs[len(self.instructions)] = runner, self._blocks[arena].start
        work = min(launches.work + _WORK_OF_A_CALL, 1 << 62)
        self.instructions.append([_Op.RUN, job, 0, work])
        self.free(arena)
        self.launches.append(launches)
        self.threads = max(self.threads, threads)
        self.scratch_bytes = max(self.scratch_bytes, launches.scratch_bytes)


class _Assembled(NamedTuple):
    assembler: Assembler
    code: Array
    address: int
    outputs: Sequence[tuple[TensorType, Recycler | None]]


class _Workspace:
    """The registers and the memory of one call. Callers that overlap get one each."""

    def __init__(self, register_count: int, size: int) -> None:
        self.registers = (ctypes.c_int64 * register_count)()
        self.memory = allocate(size)
        self.registers[_MEMORY] = self.memory.ctypes.data


class Script:
    """Calls `root`, all of whose plans are those of `runners`."""

    def __init__(self, root: Scriptable, input_count: int, runners: Sequence[CpuRunner]) -> None:
        self._root, self._input_count = root, input_count
        self._watches = {*(runner.watch for runner in runners if runner.watch)}
        self._assembled: dict[_Key, _Assembled] = {}
        self._recyclers: dict[int, Recycler] = {}
        self._workspaces: list[_Workspace] = []

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        key = tuple(sizes.items()), threads
        script = self._assembled.get(key) or self._assemble(key)
        a = script.assembler
        threads = a.threads
        outputs = [
            framework.from_array(recycler.take(*x)) if recycler else framework.empty(*x)
            for x, recycler in script.outputs
        ]
        workspace = self._workspace(a.register_count, a.memory_bytes + threads * a.scratch_bytes)
        try:
            registers, tensors = workspace.registers, (*inputs, *outputs)
            registers[_SCRATCH] = registers[_MEMORY] + a.memory_bytes
            arguments = slice(_FIRST_ARGUMENT, _FIRST_ARGUMENT + len(tensors))
            registers[arguments] = [*map(framework.address, tensors)]
            with contextlib.ExitStack() as stack:
                for watch in self._watches:
                    stack.enter_context(watch())
                self._perform(script, workspace, threads)
        finally:
            self._workspaces.append(workspace)
        return outputs

    def _perform(self, script: _Assembled, workspace: _Workspace, threads: int) -> None:
        """The driver returns now and then, so that Ctrl-C can end a loop that never would."""
        registers, end, place = ctypes.addressof(workspace.registers), len(script.code), 0
        while 0 <= place < end:
            place = shared_pool().perform(script.address, place, end, registers, threads)
        if place < 0:
            runner, arena = script.assembler.runs[~place]
            runner.plan.check_errors(workspace.memory[arena:], script.assembler.sizes)

    def _workspace(self, register_count: int, size: int) -> _Workspace:
        with contextlib.suppress(IndexError):
            spare = self._workspaces.pop()
            if len(spare.registers) >= register_count and spare.memory.size >= size:
                return spare
        return _Workspace(register_count, size)

    def _assemble(self, key: _Key) -> _Assembled:
        sizes, threads = dict(key[0]), key[1]
        types = self._root.result_types(sizes)
        a = Assembler(sizes, self._input_count + len(types), threads)
        arguments = range(_FIRST_ARGUMENT, a.register_count)
        self._root.assemble(a, arguments[: self._input_count], arguments[self._input_count :])
        code = as_table(a.instructions)
        outputs = [
            (x, self._recyclers.setdefault(i, Recycler()) if size_of(x) >= HUGE_PAGE else None)
            for i, x in enumerate(types)
        ]
        if len(self._assembled) >= CACHED_SHAPES:
            self._assembled.clear()
        self._assembled[key] = script = _Assembled(a, code, code.ctypes.data, outputs)
        return script
