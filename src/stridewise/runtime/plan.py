"""What the compiler hands to the runtime: code, weights, and the order of launches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from stridewise.coords import Index, Shape
from stridewise.dtypes import DType
from stridewise.errors import InputError
from stridewise.runtime.cpu.machine import Machine
from stridewise.weights.store import Packed

# The regions of memory that an argument is relative to. A size is an offset from nowhere.
NOWHERE, WEIGHTS, ARENA, FIRST_TENSOR = range(4)


class Address(NamedTuple):
    region: int
    offset: Index


class Step(NamedTuple):
    function: str
    arguments: tuple[Address, ...]
    waits: bool
    """Whether all the earlier steps must be finished first."""
    work: tuple[Index, Index, Index]
    """The units, their grain and the least claim, as `driver.ll` describes."""
    flops: Index = 0
    bytes: Index = 0
    """Roughly how much it computes and moves. These decide whether threads are worth waking."""


class ErrorSlot(NamedTuple):
    """What to raise if an assertion fails. The arena starts with one i64 for each."""

    error: type[InputError]
    message: str
    low: Index
    high: Index


@dataclass(frozen=True)
class Plan:
    """The regions from `FIRST_TENSOR` on are the inputs, then the outputs."""

    machine: Machine
    objects: tuple[bytes, ...]
    steps: tuple[Step, ...]
    weights: tuple[Packed, ...]
    """Each may lie anywhere: those of a saved model are in its file."""
    arena_bytes: Index
    scratch_bytes: Index
    """For each thread."""
    input_count: int
    outputs: tuple[tuple[DType, Shape], ...]
    error_slots: tuple[ErrorSlot, ...]
    in_place: tuple[tuple[int, int], ...] = ()
    """Pairs of an output and the input that it is: the steps update that where it lies."""
