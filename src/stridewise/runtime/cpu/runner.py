"""Running a plan: one native call."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.coords import Index, Var, evaluate
from stridewise.dtypes import Array, DType
from stridewise.errors import Error
from stridewise.runtime.allocation import HUGE_PAGE, Recycler, aligned, allocate
from stridewise.runtime.cpu.machine import quota_cores
from stridewise.runtime.cpu.pool import shared_pool
from stridewise.runtime.llvm.library import Library
from stridewise.runtime.plan import ARENA, FIRST_TENSOR, NOWHERE, WEIGHTS, Plan
from stridewise.runtime.tensors import Framework

_HEADER = 5  # The words before the regions in the driver's `%Job`.
_TENSORS = slice(_HEADER + FIRST_TENSOR, None)
_WORK_FOR_A_THREAD = 1 << 18
_CACHED_SHAPES = 256


class _Sized(NamedTuple):
    """A plan with numbers in the place of its size symbols."""

    table: Array
    address: int
    arena_bytes: int
    scratch_bytes: int
    outputs: tuple[tuple[tuple[int, ...], DType, Recycler | int | None], ...]
    """Each with what gives it its memory: a recycler, an input's position or the framework."""
    useful_threads: int


class _Workspace:
    """The memory of one call. Callers that overlap get one each."""

    def __init__(self, plan: Plan) -> None:
        regions = FIRST_TENSOR + plan.input_count + len(plan.outputs)
        self.job = (ctypes.c_int64 * (_HEADER + regions))()
        self.address = ctypes.addressof(self.job)
        self.memory = allocate(0)
        self._plan = plan
        self.sized: _Sized | None = None
        self.threads = 0

    def prepare(self, sized: _Sized, threads: int) -> None:
        self.sized = None  # If Ctrl-C comes now, the job's addresses must not be used again.
        needed = sized.arena_bytes + threads * sized.scratch_bytes
        if needed > self.memory.size:
            self.memory = allocate(needed)
        arena, plan = self.memory.ctypes.data, self._plan
        scratch = arena + sized.arena_bytes, sized.scratch_bytes
        self.job[:_HEADER] = [sized.address, len(plan.steps), *scratch, len(plan.error_slots)]
        self.job[_HEADER + ARENA] = arena
        self.sized, self.threads = sized, threads


class CpuRunner:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._workspaces: list[_Workspace] = []
        self._recyclers = [Recycler() for _ in plan.outputs]
        self._sized: dict[tuple[Any, ...], _Sized] = {}
        self._weight_addresses: dict[Index, int] = {
            x.offset: x.data.ctypes.data for x in plan.weights
        }
        # Found ahead of the calls, since asking LLVM takes one lock for all threads.
        self._functions: dict[str, int] | None = None
        # Code for another machine can be built and inspected, but is never loaded.
        if not plan.machine.missing_here():
            self._library, names = Library(plan.objects), {step.function for step in plan.steps}
            self._functions = {name: self._library.address(name) for name in names}
            shared_pool()

    @property
    def weight_bytes(self) -> int:
        return sum(aligned(x.data.size) for x in self.plan.weights)

    @property
    def arena_bytes(self) -> Index:
        return self.plan.arena_bytes + self.plan.scratch_bytes

    def __call__(
        self,
        inputs: Sequence[Any],
        sizes: Mapping[Var, int],
        framework: Framework,
        threads: int,
    ) -> list[Any]:
        """`inputs` must be contiguous, and of the types that the plan was made for."""
        key = tuple(sizes.items()) if sizes else ()
        sized = self._sized.get(key) or self._size(key)
        if threads > sized.useful_threads:
            threads = sized.useful_threads
        outputs = []
        for shape, dtype, source in sized.outputs:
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
            if workspace.sized is not sized or workspace.threads < threads:
                workspace.prepare(sized, threads)
            workspace.job[_TENSORS] = [*map(framework.address, (*inputs, *outputs))]
            failed = shared_pool().run(workspace.address, threads)
            if failed < len(self.plan.error_slots):
                error, message, low, high = self.plan.error_slots[failed]
                value = int(workspace.memory[8 * failed : 8 * failed + 8].view(np.int64)[0])
                raise error.for_range(message, value, evaluate(low, sizes), evaluate(high, sizes))
        finally:
            self._workspaces.append(workspace)
        return outputs

    def _size(self, key: tuple[tuple[Var, int], ...]) -> _Sized:
        plan, sizes = self.plan, dict(key)
        if self._functions is None:
            missing = ", ".join(plan.machine.missing_here())
            raise Error(
                f'This machine lacks {missing}, which the code needs. Compile with target="cpu".'
            )
        value = functools.cache(lambda index: evaluate(index, sizes))
        address, weights = self._functions, self._weight_addresses
        words: list[int] = []
        for function, arguments, waits, work, _, _ in plan.steps:
            units, grain, least = map(value, work)
            words += address[function], waits, units, max(grain, 1), max(least, 1), len(arguments)
            for region, offset in arguments:
                words += (
                    (NOWHERE, weights[offset]) if region == WEIGHTS else (region, value(offset))
                )
        try:
            table = np.array(words, np.int64)
        except OverflowError:
            raise MemoryError("At these sizes, a tensor has over 2**63 bytes.") from None
        driver_words = len(plan.steps) + max((len(s.arguments) for s in plan.steps), default=1)
        amount = sum(value(step.flops) + value(step.bytes) for step in plan.steps)
        outputs, in_place = [], dict(plan.in_place)
        for i, ((dtype, symbolic), recycler) in enumerate(zip(plan.outputs, self._recyclers)):
            shape = tuple(map(value, symbolic))
            is_large = math.prod(shape) * dtype.itemsize >= HUGE_PAGE
            outputs.append((shape, dtype, in_place.get(i, recycler if is_large else None)))
        sized = _Sized(
            table,
            table.ctypes.data,
            value(plan.arena_bytes),
            value(plan.scratch_bytes) + aligned(8 * driver_words),
            tuple(outputs),
            # Threads past a quota would only use it up sooner, and then all stall together.
            min(max(amount // _WORK_FOR_A_THREAD, 1), quota_cores()),
        )
        if len(self._sized) >= _CACHED_SHAPES:
            self._sized.clear()
        self._sized[key] = sized
        return sized
