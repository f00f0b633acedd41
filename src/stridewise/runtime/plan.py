"""What the compiler hands to the runtime of a CPU or a GPU: code, weights and launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from stridewise.coords import Index, Shape, Var, evaluate
from stridewise.dtypes import Array, DType
from stridewise.errors import InputError
from stridewise.runtime.allocation import ALIGNMENT
from stridewise.signature import ArgumentLayout
from stridewise.weights.store import Packed

# The regions of memory that a kernel's argument is relative to. `IMMEDIATE` starts at zero, so its
# offsets are plain numbers, such as sizes. At `FIRST_TENSOR` begin the inputs, then the outputs.
IMMEDIATE, WEIGHTS, ARENA, FIRST_TENSOR = range(4)

ERROR_SLOT_BYTES = ALIGNMENT
"""The arena starts with the error slots, this far apart."""

Code = TypeVar("Code")


class Address(NamedTuple):
    """Two tensors of a region either start at the same offset or do not overlap."""

    region: int
    offset: Index


class Step(NamedTuple):
    """One launch of a kernel."""

    function: str
    arguments: tuple[Address, ...]
    waits: bool
    """Whether all the earlier steps must be finished first. On a GPU every step waits."""
    work: tuple[Index, Index, Index]
    """The units, their grain and the least claim (see `phases.py`). A GPU's unit is a workgroup."""
    flops: Index = 0
    bytes: Index = 0
    """Roughly how much it computes and moves. These decide whether threads are worth waking."""


class ErrorSlot(NamedTuple):
    """A scalar in which an assertion leaves a value outside `[low, high)`, if it finds one."""

    dtype: DType
    error: type[InputError]
    message: str
    low: Index
    high: Index

    def check(self, value: int, sizes: Mapping[Var, int]) -> None:
        """Raise the error, unless `value` is the type's least, which means that none was found."""
        if value != self.dtype.extremes[0]:
            low, high = evaluate(self.low, sizes), evaluate(self.high, sizes)
            raise self.error.for_range(self.message, value, low, high)


@dataclass(frozen=True)
class Plan(Generic[Code]):
    code: Code
    """The functions that the steps name, in the form that the target's runner loads."""
    steps: tuple[Step, ...]
    weights: tuple[Packed, ...]
    """Each may lie anywhere: those of a saved model are in its file."""
    arena_bytes: Index
    input_count: int
    outputs: tuple[tuple[DType, Shape], ...]
    error_slots: tuple[ErrorSlot, ...] = ()
    in_place: tuple[tuple[int, int], ...] = ()
    """Pairs of an output and the input that the steps update to make it."""
    layouts: tuple[tuple[int, ArgumentLayout], ...] = ()
    """The inputs that the steps do not read as row-major, by position."""
    unchanged: Callable[[], AbstractContextManager[object]] = nullcontext
    """Guards the copying of the weights to a device. Those in a mapped file can be overwritten."""

    def check_errors(self, arena: Array, sizes: Mapping[Var, int]) -> None:
        """Raise the error of the first assertion that failed, given the arena's first bytes."""
        for i, slot in enumerate(self.error_slots):
            start = i * ERROR_SLOT_BYTES
            (value,) = arena[start : start + slot.dtype.itemsize].view(slot.dtype.numpy)
            slot.check(int(value), sizes)
