"""Sorting, and the ops that pick from, or search in, sorted rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from stridewise.coords import MAX_SIZE, Chain, Index, bounds, ceil_div
from stridewise.coords.loops import estimate
from stridewise.dtypes import i64
from stridewise.errors import InputError
from stridewise.frontend.context import Context, Declined, Rules, Scalar, wrap
from stridewise.frontend.ops.elementwise import promoted
from stridewise.frontend.ops.indexing import checked, take_along
from stridewise.frontend.ops.reductions import running
from stridewise.ir.program import Sort, Value
from stridewise.ir.scalar import Node, Op, index_value, select

rule = Rules()
_LEAST_BLOCK = 4


def _order(b: Context, x: Value, dim: int, descending: bool = False) -> Value:
    return b.add(Sort((x,), (Value(i64, x.shape),), dim, descending))[0]


def _ranks(b: Context, order: Value, dim: int, begin: Index, end: Index) -> Value:
    return b.view(order, Chain(order.shape).slice(dim, begin, end))


def _with_values(b: Context, x: Value, dim: int, positions: Value) -> list[Value]:
    return [b.reshape(y, b.shape) for y in (take_along(b, x, dim, positions), positions)]


def _rows(b: Context, x: Value, dim: int) -> tuple[Value, int]:
    """A tensor of rank 0 counts as one row."""
    return b.reshape(x, x.shape or (1,)), wrap(dim, x)


@rule("sort sort.stable")
def sort(b: Context, x: Value, dim: int, descending: bool, stable: Any = True) -> list[Value]:
    x, dim = _rows(b, x, dim)
    return _with_values(b, x, dim, _order(b, x, dim, descending))


rule("argsort argsort.stable")(lambda *args, **kwargs: sort(*args, **kwargs)[1])


@rule("topk")
def topk(b: Context, x: Value, k: Index, dim: int, largest: bool, _: bool) -> list[Value]:
    x, dim = _rows(b, x, dim)
    k, length = b.shape[dim] if b.shape else 1, x.shape[dim]
    block = math.isqrt(length // k) if isinstance(length, int) and isinstance(k, int) and k else 0
    if largest and block >= _LEAST_BLOCK:
        return _with_values(b, x, dim, _largest_by_blocks(b, x, dim, k, block))
    return _with_values(b, x, dim, _ranks(b, _order(b, x, dim, largest), dim, 0, k))


def _largest_by_blocks(b: Context, x: Value, dim: int, k: Index, block: int) -> Value:
    """The k largest lie in the k blocks with the largest maxima, so only those are sorted."""
    count, least = ceil_div(x.shape[dim], block), x.dtype.extremes[0]
    padded = Chain(x.shape).pad(dim, 0, count * block - x.shape[dim])
    blocks = b.view(x, padded.unmerge(dim, (count, block)), least)
    maxima = b.reduce(Op.MAX, blocks, [dim + 1], keep=False)
    best = _ranks(b, _order(b, maxima, dim, descending=True), dim, 0, k)
    # Restore the blocks' order, so that ties go to the earlier element and never to the padding.
    best = take_along(b, best, dim, _order(b, best, dim))
    spread = b.view(best, Chain(best.shape).add_dim(dim + 1, block))
    places = b.generate(spread.shape, lambda at, i: i * block + at[dim + 1], [spread])
    places = b.view(places, Chain(places.shape).merge(dim, 2))
    candidates = take_along(b, b.view(x, padded, least), dim, places)
    return take_along(b, places, dim, _ranks(b, _order(b, candidates, dim, True), dim, 0, k))


@rule("kthvalue")
def kthvalue(b: Context, x: Value, k: Index, dim: int, _: bool) -> list[Value]:
    x, dim = _rows(b, x, dim)
    return _with_values(b, x, dim, _ranks(b, _order(b, x, dim), dim, k - 1, k))


def _median(skips_nan: bool, b: Context, x: Value, dim: int, *_: Any) -> list[Value]:
    """The lower of the middle two. NaN sorts last, so the first NaN follows the last number."""
    if x.size == 0:
        raise Declined
    x, dim = _rows(b, x, dim)
    numbers = b.reduce(Op.ADD, b.map(lambda v: v.eq(v).to(i64), x), [dim])

    def rank(count: Node) -> Node:
        middle = (count - 1) >> 1
        return middle if skips_nan else select(count < index_value(x.shape[dim]), count, middle)

    return _with_values(b, x, dim, take_along(b, _order(b, x, dim), dim, b.map(rank, numbers)))


def _median_of_all(skips_nan: bool, b: Context, x: Value) -> Value:
    return _median(skips_nan, b, b.reshape(x, (x.size,)), 0)[0]


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    rule(f"{_name}.dim")(functools.partial(_median, _skips_nan))
    rule(_name)(functools.partial(_median_of_all, _skips_nan))


def _bisect(length: Index, is_past: Callable[[Node], Node]) -> Node:
    """The first position that `is_past` what is sought, or else `length`."""
    low, high = index_value(0), index_value(length)
    for _ in range(min(bounds(length)[1], MAX_SIZE).bit_length()):
        middle = (low + high) >> 1
        goes_left = (low >= high) | is_past(middle)
        low, high = select(goes_left, low, middle + 1), select(goes_left, middle, high)
    return low


@rule("searchsorted.Tensor searchsorted.Scalar")
def searchsorted(
    b: Context, rows: Value, x: Value | Scalar, out_int32: bool, right: bool,
    side: str | None = None, sorter: Value | None = None,
) -> Value:  # fmt: skip
    """Eager's own bisection, step for step, so that rows with NaN give its answers too."""
    dtype, length, is_right = promoted(rows, x), rows.shape[-1], right or side == "right"
    if sorter:
        rows = take_along(b, rows, len(rows.shape) - 1, checked(b, sorter, length))

    def position(at: list[Node], value: Node, read: Callable[..., Node]) -> Node:
        def is_past(middle: Node) -> Node:
            probe = read(*at[: len(rows.shape) - 1], middle).to(dtype)
            return probe > value if is_right else probe >= value

        return _bisect(length, is_past)

    return b.generate(b.shape, position, [b.tensor(x, dtype)], [rows])


@rule("bucketize.Tensor bucketize.Scalar")
def bucketize(b: Context, x: Value | Scalar, boundaries: Value, **settings: Any) -> Value:
    return searchsorted(b, boundaries, x, **settings)


@rule("isin.Tensor_Tensor")
def isin(b: Context, x: Value, members: Value, assume_unique: bool, invert: bool) -> Value:
    """PyTorch's decomposition misses members if one of them is NaN."""
    count = members.size
    # This is eager's rule. With more members it flattens `x`, which changes how rank 0 promotes.
    is_few = bounds(count)[1] < 10 * max(estimate(x.size), 1) ** 0.145
    dtype = promoted(x if is_few else Value(x.dtype, (x.size,)), members)
    x, members = b.cast(x, dtype), b.cast(b.reshape(members, (count,)), dtype)
    if is_few:
        pairs = b.map(Node.eq, b.reshape(x, (*x.shape, 1)), members)
        found = b.reduce(Op.OR, pairs, [len(x.shape)], keep=False)
    else:

        def contains(_: Any, value: Node, read: Callable[..., Node]) -> Node:
            place = _bisect(count, lambda middle: ~(read(middle) < value))
            return (place < index_value(count)) & read(place).eq(value)

        found = b.generate(
            x.shape, contains, [x], [take_along(b, members, 0, _order(b, members, 0))]
        )
    return b.map(Node.__invert__, found) if invert else found


@rule("repeat_interleave.Tensor")
def repeat_interleave(b: Context, counts: Value, output_size: Index | None) -> Value:
    """For each element of the result, which of the counts it belongs to."""
    if output_size is None:
        raise Declined
    b.require(counts, 0, output_size + 1, "A count is out of range", InputError)
    counts = b.cast(counts, i64)
    total = b.reduce(Op.ADD, counts, [0])
    b.require(total, output_size, output_size + 1, "The counts' sum is not the size", InputError)
    positions = b.generate(b.shape, lambda at: at[0])
    return searchsorted(b, running(b, Op.ADD, counts, 0), positions, False, right=True)
