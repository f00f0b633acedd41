"""64-bit sums, extrema, scans and sorts, out of 32-bit ones that run as much in parallel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from stridewise.coords import Chain, dims
from stridewise.dtypes import DType, i32, i64
from stridewise.ir.builder import Builder
from stridewise.ir.program import Scan, Sort, Value
from stridewise.ir.scalar import Node, Op, const, identity, index_value, select
from stridewise.narrowing.bodies import element, picked, tabulated
from stridewise.narrowing.limbs import LEAST, ZERO, Limbs, below, choose


class Pair(NamedTuple):
    """A 64-bit tensor in limbs."""

    low: Value
    high: Value


class Aggregation(Protocol):
    """A reduction or a scatter: 64-bit terms, each of which goes to one element of a result."""

    def __call__(self, combiner: Op, plane: Callable[..., Node], *beside: Value) -> Value:
        """Aggregate the i32 `plane(term, *elements)`. Each of `beside` is read at the result."""


def mapped(b: Builder, function: Callable[..., Limbs], *tensors: Value) -> Pair:
    low = b.map(lambda *xs: function(*xs).low, *tensors)
    return Pair(low, b.map(lambda *xs: function(*xs).high, *tensors))


def digit_bits(count: int) -> int:
    """How wide the digits may be, for `count` of them to add up within 32 bits."""
    return min(32 - (count - 1).bit_length(), 16)


def is_possible(combiner: Op, count: int, least_digit_bits: int) -> bool:
    """Whether aggregations of 32-bit planes can combine `count` terms."""
    return digit_bits(count) >= least_digit_bits if combiner is Op.ADD else combiner is not Op.MUL


def total(b: Builder, aggregate: Aggregation, bits: int) -> Pair:
    """A 64-bit sum. The lower limbs are also summed in digits of `bits`, to find their carry."""
    starts = range(0, 32, bits)

    def digit(start: int) -> Value:
        mask = (1 << min(bits, 32 - start)) - 1
        return aggregate(Op.ADD, lambda x: x.low >> start & mask)

    def high(upper: Node, *digits: Node) -> Node:
        parts = (Limbs(x, ZERO).shifted_left(const(n, i32)) for x, n in zip(digits, starts))
        return sum(parts, Limbs(ZERO, upper)).high

    upper = aggregate(Op.ADD, lambda x: x.high)
    return Pair(aggregate(Op.ADD, lambda x: x.low), b.map(high, upper, *map(digit, starts)))


def extremum(b: Builder, aggregate: Aggregation, combiner: Op, dtype: DType) -> Pair:
    """The best upper limb, and then the best lower limb among the terms that have it."""
    flip, worst = _order_flip(dtype), identity(combiner, i32)
    high = aggregate(combiner, lambda x: x.high ^ flip)
    low = aggregate(
        combiner, lambda x, best: select((x.high ^ flip).eq(best), x.low ^ LEAST, worst), high
    )
    return Pair(b.map(lambda x: x ^ LEAST, low), b.map(lambda x: x ^ flip, high))


def _order_flip(dtype: DType) -> int:
    """What an upper limb is xored with, to compare as an i32."""
    return 0 if dtype == i64 else LEAST


def running(b: Builder, x: Value, combiner: Op, dim: int) -> Value:
    return b.add(Scan((x,), (Value(x.dtype, x.shape),), combiner, dim))[0]


def running_total(b: Builder, x: Pair, dim: int) -> Pair:
    """A 64-bit prefix sum. A step carries if the wrapped sum is below the limb just added."""
    low = running(b, x.low, Op.ADD, dim)
    steps = b.map(lambda so_far, low, high: high + below(so_far, low).to(i32), low, *x)
    return Pair(low, running(b, steps, Op.ADD, dim))


def running_by_doubling(
    b: Builder, x: Pair, combiner: Op, dtype: DType, dim: int, length: int
) -> Pair:
    """A running product or extremum. Each step doubles how far back an element has combined."""

    def combine(*limbs: Node) -> Limbs:
        p, q = Limbs(*limbs[:2]), Limbs(*limbs[2:])
        if combiner is Op.MUL:
            return p * q
        is_less = p.is_less(q, dtype == i64)
        return choose(is_less, p, q) if combiner is Op.MIN else choose(is_less, q, p)

    neutral, shape = int(identity(combiner, dtype).value), x.low.shape
    for step in range((length - 1).bit_length()):
        earlier = Chain(shape).pad(dim, 1 << step, 0).slice(dim, 0, shape[dim])
        shifted = b.view(x.low, earlier, neutral), b.view(x.high, earlier, neutral >> 32)
        x = mapped(b, combine, *x, *shifted)
    return x


def order(b: Builder, x: Pair, dtype: DType, op: Sort, positions: DType) -> Value:
    """Sort by the lower limbs and then, as sorts are stable, by the upper ones."""

    def sort(keys: Value) -> Value:
        return b.add(Sort((keys,), (Value(positions, keys.shape),), op.dim, op.descending))[0]

    def along(table: Value, index: Value) -> Value:
        loops = dims(index.shape)
        at: Sequence[Node] = [
            element(index, loops) if dim == op.dim else index_value(loop, positions)
            for dim, loop in enumerate(loops)
        ]
        return b.add(tabulated(picked(table, at), loops))[0]

    first = sort(b.map(lambda low: low ^ LEAST, x.low))
    return along(first, sort(along(b.map(lambda high: high ^ _order_flip(dtype), x.high), first)))
