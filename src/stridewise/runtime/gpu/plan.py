"""What the compiler hands to a GPU's runtime: code, weights, and the order of launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.coords import Index, Shape, Symbol, Var, evaluate
from stridewise.dtypes import Array, DType
from stridewise.errors import UnsupportedError
from stridewise.runtime.plan import ErrorSlot

MOST_ELEMENTS = (1 << 31) - (1 << 20)
"""It leaves room to round up to whole tiles."""
CACHED_SHAPES = 256
"""For how many sets of sizes a runner keeps what it has worked out."""


class Span(NamedTuple):
    """The bytes of one tensor, in one of the regions that `runtime.plan` numbers.

    Two spans of a region either start at the same offset or do not overlap.
    """

    region: int
    offset: Index
    size: Index


@dataclass(frozen=True)
class Function:
    """A kernel. It takes the address of each of a step's spans, and then each symbol's value."""

    name: str
    text: str
    threads: int
    shared_bytes: int
    symbols: tuple[Symbol, ...]


class Step(NamedTuple):
    function: Function
    arguments: tuple[Span, ...]
    groups: Index
    """How many workgroups run it. There may be none."""


class Assertion(NamedTuple):
    """A scalar in the arena. Unless it holds its type's least value, that is an offender."""

    span: Span
    dtype: DType
    slot: ErrorSlot


@dataclass(frozen=True)
class Plan:
    """The regions from `FIRST_TENSOR` on are the inputs, then the outputs."""

    chip: str
    steps: tuple[Step, ...]
    """Each must be finished before the next begins."""
    weights: Array
    arena_bytes: Index
    input_count: int
    outputs: tuple[tuple[DType, Shape], ...]
    assertions: tuple[Assertion, ...]
    """They lie at the start of the arena."""
    counts: tuple[Index, ...]
    """All that 32 bits must hold: its tensors' elements, its loops' points, what it divides."""

    @property
    def functions(self) -> list[Function]:
        return list({step.function.name: step.function for step in self.steps}.values())

    def check_sizes(self, sizes: Mapping[Var, int]) -> None:
        count = max((abs(evaluate(x, sizes)) for x in self.counts), default=0)
        if count > MOST_ELEMENTS:
            raise UnsupportedError(
                f"A tensor, a loop or a position counts to {count:,}, but GPU kernels index only "
                f'{MOST_ELEMENTS:,}. Split the work, or use target="cpu".'
            )

    def check(self, found: Sequence[Array], sizes: Mapping[Var, int]) -> None:
        """Raise the error of the first assertion that failed, given the bytes of each."""
        for (_, dtype, (error, message, low, high)), data in zip(self.assertions, found):
            value = int(data[: dtype.itemsize].view(dtype.numpy)[0])
            if value != dtype.extremes[0]:
                raise error.for_range(message, value, evaluate(low, sizes), evaluate(high, sizes))


class GpuRunner:
    """What calls a plan on one kind of device."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @property
    def weight_bytes(self) -> int:
        return self.plan.weights.size

    @property
    def arena_bytes(self) -> Index:
        return self.plan.arena_bytes
