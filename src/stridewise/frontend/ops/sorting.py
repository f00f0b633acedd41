"""Sorting, and the ops that pick from, or search in, sorted rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from stridewise.coords import Chain, Index, bounds
from stridewise.dtypes import i64
from stridewise.errors import InputError
from stridewise.frontend.context import Context, Declined, Rules, Scalar, wrap
from stridewise.frontend.ops.elementwise import promoted
from stridewise.frontend.ops.indexing import checked, take_along
from stridewise.frontend.ops.reductions import running
from stridewise.ir.program import Sort, Value
from stridewise.ir.scalar import Node, Op, index_value, select

rule = Rules()


def _picked(
    b: Context, x: Value, dim: int, descending: bool, pick: Callable[[Value, int], Value]
) -> list[Value]:
    """The values and the positions that `pick` chooses from those that put `x` in order."""
    dim, x = wrap(dim, x), b.reshape(x, x.shape or (1,))
    (order,) = b.add(Sort((x,), (Value(i64, x.shape),), dim, descending))
    positions = pick(order, dim)
    return [b.reshape(y, b.shape) for y in (take_along(b, x, dim, positions), positions)]


def _ranks(b: Context, begin: Index, end: Index) -> Callable[[Value, int], Value]:
    return lambda order, dim: b.view(order, Chain(order.shape).slice(dim, begin, end))


@rule("sort sort.stable")
def sort(b: Context, x: Value, dim: int, descending: bool, stable: Any = True) -> list[Value]:
    return _picked(b, x, dim, descending, lambda order, _: order)


rule("argsort argsort.stable")(lambda *args, **kwargs: sort(*args, **kwargs)[1])


@rule("topk")
def topk(b: Context, x: Value, k: Index, dim: int, largest: bool, _: bool) -> list[Value]:
    return _picked(b, x, dim, largest, _ranks(b, 0, k if x.shape else 1))


@rule("kthvalue")
def kthvalue(b: Context, x: Value, k: Index, dim: int, _: bool) -> list[Value]:
    return _picked(b, x, dim, False, _ranks(b, k - 1, k))


def _median(skips_nan: bool, b: Context, x: Value, dim: int, *_: Any) -> list[Value]:
    """The lower of the middle two. NaN sorts last, so the first NaN follows the last number."""
    if x.size == 0:
        raise Declined
    x = b.reshape(x, x.shape or (1,))
    dim = wrap(dim, x)
    numbers = b.reduce(Op.ADD, b.map(lambda v: v.eq(v).to(i64), x), [dim])

    def rank(count: Node) -> Node:
        middle = count - 1 >> 1
        return middle if skips_nan else select(count < index_value(x.shape[dim]), count, middle)

    ranks = b.map(rank, numbers)
    return _picked(b, x, dim, False, lambda order, dim: take_along(b, order, dim, ranks))


def _median_of_all(skips_nan: bool, b: Context, x: Value) -> Value:
    return _median(skips_nan, b, b.reshape(x, (x.size,)), 0)[0]


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    rule(f"{_name}.dim")(functools.partial(_median, _skips_nan))
    rule(_name)(functools.partial(_median_of_all, _skips_nan))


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
        low, high = index_value(0), index_value(length)
        for _ in range(bounds(length)[1].bit_length()):
            middle = low + high >> 1
            probe = read(*at[: len(rows.shape) - 1], middle).to(dtype)
            is_past = (low >= high) | (probe > value if is_right else probe >= value)
            low, high = select(is_past, low, middle + 1), select(is_past, middle, high)
        return low

    return b.generate(b.shape, position, [b.tensor(x, dtype)], [rows])


@rule("bucketize.Tensor bucketize.Scalar")
def bucketize(b: Context, x: Value | Scalar, boundaries: Value, **settings: Any) -> Value:
    return searchsorted(b, boundaries, x, **settings)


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
