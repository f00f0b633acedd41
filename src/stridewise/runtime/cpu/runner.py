"""Running a plan on the CPU, in one native call."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from stridewise.coords import Index, Var
from stridewise.dtypes import Array, DType
from stridewise.errors import Error
from stridewise.runtime.allocation import HUGE_PAGE, Recycler, aligned, allocate
from stridewise.runtime.cpu import phases
from stridewise.runtime.cpu.cores import quota_cores
from stridewise.runtime.cpu.layouts import arranged
from stridewise.runtime.cpu.machine import Machine
from stridewise.runtime.cpu.pool import shared_pool
from stridewise.runtime.llvm.library import Library
from stridewise.runtime.plan import ARENA, FIRST_TENSOR, IMMEDIATE, WEIGHTS, Plan
from stridewise.runtime.sizing import PlanRunner, SizedPlan
from stridewise.runtime.tensors import Framework

JOB_HEADER = 5  # The words before the regions in the driver's `%Job`.
_TENSORS = slice(JOB_HEADER + FIRST_TENSOR, None)
_WORK_FOR_A_THREAD = 1 << 18
"""The operations and bytes that repay waking a thread."""
_COST_FOR_A_MEMBER, _COST_OF_A_BYTE = 1 << 16, 4
"""In operations. A step's team gets a member for about each microsecond, the time of a barrier."""


class MachineCode(NamedTuple):
    """The code of a plan for a CPU."""

    machine: Machine
    objects: tuple[bytes, ...]
    scratch_bytes: Index
    """How much memory of its own each thread needs."""


class _Launches(NamedTuple):
    """The driver's table of steps at one set of sizes, and the memory that it needs."""

    table: Array
    steps: Sequence[phases.SizedStep]
    phase_tables: dict[int, Array]
    """By the number of threads."""
    arena_bytes: int
    scratch_bytes: int
    outputs: tuple[tuple[tuple[int, ...], DType, Recycler | int | None], ...]
    """Each with the source of its memory: a recycler, an input's position, or the framework."""
    work: int
    """The operations and the bytes of all the steps."""
    useful_threads: int

    def header(self, threads: int) -> tuple[int, int]:
        """The addresses of the steps and of the phases, which begin a `%Job`."""
        if (dealt := self.phase_tables.get(threads)) is None:
            words = phases.table(self.steps, threads)
            dealt = self.phase_tables.setdefault(threads, as_table(words))
        return self.table.ctypes.data, dealt.ctypes.data


class _Workspace:
    """The memory of one call. Callers that overlap get one each."""

    def __init__(self, plan: Plan[MachineCode]) -> None:
        regions = FIRST_TENSOR + plan.input_count + len(plan.outputs)
        self.job = (ctypes.c_int64 * (JOB_HEADER + regions))()
        self.address = ctypes.addressof(self.job)
        self.memory = allocate(0)
        self._plan = plan
        self.launches: _Launches | None = None
        self.threads = 0

    def prepare(self, launches: _Launches, threads: int) -> None:
        self.launches = None  # If Ctrl-C comes now, the job's addresses must not be used again.
        needed = launches.arena_bytes + threads * launches.scratch_bytes
        if needed > self.memory.size:
            self.memory = allocate(needed)
        arena, plan = self.memory.ctypes.data, self._plan
        scratch = arena + launches.arena_bytes, launches.scratch_bytes
        self.job[:JOB_HEADER] = [*launches.header(threads), *scratch, len(plan.error_slots)]
        self.job[JOB_HEADER + ARENA] = arena
        self.launches, self.threads = launches, threads


class CpuRunner(PlanRunner[MachineCode, _Launches]):
    watch: Callable[[], AbstractContextManager[None]] | None = None
    """For weights that lie in a file: what must surround a script that runs the plan."""

    def __init__(self, plan: Plan[MachineCode]) -> None:
        super().__init__(plan)
        self._workspaces: list[_Workspace] = []
        self._recyclers = [Recycler() for _ in plan.outputs]
        self._weight_addresses: dict[int, int] = {
            x.offset: x.data.ctypes.data for x in plan.weights
        }
        # Found ahead of the calls, since asking LLVM takes one lock for all threads.
        self._functions: dict[str, int] | None = None
        # Code for another machine can be built and inspected, but is never loaded.
        if not plan.code.machine.missing_here():
            self._library = Library(plan.code.objects)
            names = {step.function for step in plan.steps}
            self._functions = {name: self._library.address(name) for name in names}
            shared_pool()

    @property
    def arena_bytes(self) -> Index:
        return self.plan.arena_bytes + self.plan.code.scratch_bytes

    def __call__(
        self,
        inputs: Sequence[Any],
        sizes: Mapping[Var, int],
        framework: Framework,
        threads: int,
    ) -> list[Any]:
        """`inputs` must have the plan's types, and be contiguous unless it has their layouts."""
        if self.plan.layouts:
            inputs, sizes = arranged(self.plan, inputs, sizes, framework)
        launches = self.prepared(sizes)
        if threads > launches.useful_threads:
            threads = launches.useful_threads
        outputs = []
        for shape, dtype, source in launches.outputs:
            if source is None:
                outputs.append(framework.empty(shape, dtype))
            elif isinstance(source, int):
                outputs.append(inputs[source])
            else:
                outputs.append(framework.from_array(source.take(shape, dtype)))
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = _Workspace(self.plan)
        try:
            if workspace.launches is not launches or workspace.threads != threads:
                workspace.prepare(launches, threads)
            workspace.job[_TENSORS] = [*map(framework.address, (*inputs, *outputs))]
            failed = shared_pool().run(workspace.address, threads)
            if failed < len(self.plan.error_slots):
                self.plan.check_errors(workspace.memory, sizes)
        finally:
            self._workspaces.append(workspace)
        return outputs

    def _prepare(self, sized: SizedPlan) -> _Launches:
        plan, value = self.plan, sized.value
        if self._functions is None:
            missing = ", ".join(plan.code.machine.missing_here())
            raise Error(
                f'This machine lacks {missing}, which the code needs. Compile with target="cpu".'
            )
        functions, weights = self._functions, self._weight_addresses
        words: list[int] = []
        steps, amount = [], 0
        for step, arguments in zip(plan.steps, sized.arguments):
            start = len(words)
            words += functions[step.function], len(arguments)
            for region, offset in arguments:
                words += (IMMEDIATE, weights[offset]) if region == WEIGHTS else (region, offset)
            units, grain, least, flops, moved = map(value, (*step.work, step.flops, step.bytes))
            amount += flops + moved
            cost = (flops + _COST_OF_A_BYTE * moved) / _COST_FOR_A_MEMBER
            work = units, max(grain, 1), max(least, 1)
            steps.append(phases.SizedStep(step.waits, *work, cost, len(words) - start))
        argument_words = max(map(len, sized.arguments), default=1)
        outputs, in_place = [], dict(plan.in_place)
        for i, ((shape, dtype), recycler) in enumerate(zip(sized.outputs, self._recyclers)):
            is_large = math.prod(shape) * dtype.itemsize >= HUGE_PAGE
            outputs.append((shape, dtype, in_place.get(i, recycler if is_large else None)))
        return _Launches(
            as_table(words),
            steps,
            {},
            sized.arena_bytes,
            value(plan.code.scratch_bytes) + aligned(8 * argument_words),
            tuple(outputs),
            amount,
            # Threads past a quota would only use it up sooner, and then all stall together.
            min(max(amount // _WORK_FOR_A_THREAD, 1), quota_cores()),
        )


def as_table(words: Sequence[Any]) -> Array:
    try:
        return np.array(words, np.int64)
    except OverflowError:
        raise MemoryError("At these sizes, a tensor has over 2**63 bytes.") from None
