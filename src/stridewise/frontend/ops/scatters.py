"""Scatters: writes at positions that a tensor gives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stridewise.coords import Chain, Index, product, stride
from stridewise.dtypes import Kind, boolean, i64
from stridewise.errors import InputError
from stridewise.frontend.context import Context, Declined, Rules, Scalar, scalar, wrap
from stridewise.frontend.ops.elementwise import divide
from stridewise.frontend.ops.indexing import Selection, advanced, checked, take
from stridewise.frontend.ops.reductions import combiner_for, running
from stridewise.ir.program import Scatter, Structured, Value
from stridewise.ir.scalar import IndexValue, Node, Op, apply, identity, select

rule = Rules()
Put = Callable[[Value, Value, Op | None], Value]
"""A scatter with its positions bound: it takes the base, the updates and a combiner."""

_COMBINERS = {"add": Op.ADD, "sum": Op.ADD, "mean": Op.ADD, "multiply": Op.MUL, "prod": Op.MUL}
_COMBINERS |= {"amax": Op.MAX, "amin": Op.MIN}


def scatter_at(
    b: Context,
    x: Value,
    updates: Value,
    positions: Mapping[int, Value | int],
    combiner: Op | None = None,
) -> Value:
    """Each dimension's position is a tensor, or the dimension of the updates that runs along it."""

    def coordinate(dim: int) -> Value:
        position = positions.get(dim, dim)
        if isinstance(position, Value):
            return b.expand(b.cast(position, i64), updates.shape)
        return b.generate(updates.shape, lambda at: at[position])

    if combiner:
        x, combiner = b.wide(x), combiner_for(combiner, x.dtype)
    operands = (x, b.cast(updates, x.dtype), *map(coordinate, range(len(x.shape))))
    return b.add(Scatter(operands, (Value(x.dtype, x.shape),), combiner))[0]


def _put_elements(b: Context, x: Value, dim: int, index: Value) -> Put:
    """The inverse of `gather`."""
    dim, shape = wrap(dim, x), x.shape or (1,)
    index = b.reshape(index, index.shape or (1,))

    def put(base: Value, updates: Value, combiner: Op | None) -> Value:
        if index.size == 0:
            return base
        chain = Chain(updates.shape)
        for i, size in enumerate(index.shape[: len(updates.shape)]):
            chain = chain.slice(i, 0, size)
        updates = b.expand(b.view(updates, chain), index.shape)
        result = scatter_at(b, b.reshape(base, shape), updates, {dim: index}, combiner)
        return b.reshape(result, base.shape)

    checked(b, index, shape[dim])
    return put


def _put_selection(b: Context, selection: Selection) -> Put:
    """The inverse of `take`."""

    def put(base: Value, updates: Value, combiner: Op | None) -> Value:
        updates = b.expand(b.without_leading(updates, len(selection.shape)), selection.shape)
        whole = b.reshape(base, base.shape or (1,))
        return b.reshape(scatter_at(b, whole, updates, selection.positions, combiner), base.shape)

    return put


def _put_slices(b: Context, x: Value, dim: int, index: Value, wraps: bool = False) -> Put:
    """The inverse of `index_select`."""
    dim, index = wrap(dim, x), b.reshape(index, (index.size,))
    return _put_selection(b, Selection.of(b, x.shape or (1,), {dim: index}, dim, wraps))


def _reduced(b: Context, put: Put, x: Value, updates: Value, how: str, keeps_old: bool) -> Value:
    combiner = combiner_for(_COMBINERS[how], x.dtype)
    start = x
    if not keeps_old:
        start = put(x, b.full((), identity(combiner, x.dtype).value, x.dtype), None)
    total = put(start, updates, combiner)
    if how != "mean":
        return total
    if x.dtype == boolean:
        raise Declined
    counts = put(b.full(x.shape, int(keeps_old), i64), b.full((), 1, i64), Op.ADD)
    rounding = None if x.dtype.is_float else "floor"
    return b.map(lambda t, n: divide(t, apply(Op.MAX, n, 1).to(t.dtype), rounding), total, counts)


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    b: Context, x: Value, dim: int, index: Value, source: Value | Scalar, reduce: str | None = None
) -> Value:
    put = _put_elements(b, x, dim, index)
    return put(x, b.tensor(source, x.dtype), _COMBINERS[reduce] if reduce else None)


rule("scatter_add")(functools.partial(scatter, reduce="add"))


@rule("scatter_reduce.two")
def scatter_reduce(
    b: Context, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool
) -> Value:
    return _reduced(b, _put_elements(b, x, dim, index), x, source, how, include_self)


@rule("index_reduce")
def index_reduce(
    b: Context, x: Value, dim: int, index: Value, source: Value, how: str, include_self: bool
) -> Value:
    return _reduced(b, _put_slices(b, x, dim, index), x, source, how, include_self)


@rule("index_add")
def index_add(b: Context, x: Value, dim: int, index: Value, source: Value, alpha: Scalar) -> Value:
    scaled = b.map(lambda v: v * scalar(alpha, v.dtype), b.wide(source))
    return _put_slices(b, x, dim, index)(x, scaled, Op.ADD)


@rule("index_copy")
def index_copy(b: Context, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _put_slices(b, x, dim, index)(x, source, None)


@rule("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(b: Context, x: Value, dim: int, index: Value, value: Value | Scalar) -> Value:
    return _put_slices(b, x, dim, index, wraps=True)(x, b.tensor(value, x.dtype), None)


@rule("index_put _unsafe_index_put")
def index_put(
    b: Context, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    given = {dim: index for dim, index in enumerate(indices) if index}
    (dim, mask), *others = given.items()
    if others or mask.dtype.kind is Kind.INT:
        put = _put_selection(b, advanced(b, x.shape, indices))
        return put(x, values, Op.ADD if accumulate else None)
    # A single mask is a `where`, provided that all selected rows get the same values.
    after = len(x.shape) - dim - len(mask.shape)
    if any(size != 1 for size in values.shape[: max(len(values.shape) - after, 0)]):
        raise Declined
    values = b.cast(b.without_leading(values, after), x.dtype)
    mask = b.reshape(b.cast(mask, boolean), mask.shape + (1,) * after)
    return b.map(lambda m, old, v: select(m, old + v if accumulate else v, old), mask, x, values)


@rule("put")
def put(b: Context, x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    flat = b.reshape(x, (x.size,))
    write = _put_slices(b, flat, 0, index, wraps=True)
    updates = b.reshape(source, (source.size,))
    return b.reshape(write(flat, updates, Op.ADD if accumulate else None), x.shape)


def _max_unpool(count: int, b: Context, x: Value, index: Value, *_: Any) -> Value:
    """This has a rule because PyTorch's decomposition accepts a negative index."""
    planes = b.full((*b.shape[:-count], product(b.shape[-count:])), 0, x.dtype)
    x, index = (b.reshape(z, (*z.shape[:-count], product(z.shape[-count:]))) for z in (x, index))
    return b.reshape(scatter(b, planes, -1, index, x), b.shape)


rule("max_unpool2d")(functools.partial(_max_unpool, 2))
rule("max_unpool3d")(functools.partial(_max_unpool, 3))


@rule("masked_scatter")
def masked_scatter(b: Context, x: Value, mask: Value, source: Value) -> Value:
    """A gather: the n-th true element of the mask reads the n-th of the source."""
    mask = b.expand(mask, b.shape)
    counts = running(b, Op.ADD, b.cast(b.reshape(mask, (mask.size,)), i64), 0)
    b.require(counts, 0, source.size + 1, "The mask selects more than the source has", InputError)
    inputs, table = [mask, b.reshape(counts, b.shape), x], b.reshape(source, (source.size,))
    return b.generate(
        b.shape, lambda _, m, n, old, read: select(m, read(n - 1), old), inputs, [table]
    )


@rule("embedding_bag _embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    b: Context, table: Value, ids: Value, offsets: Value, _: Any, mode: int, __: Any,
    weights: Value | None, has_last_offset: bool, padding: int | None = None,
) -> list[Value | None]:  # fmt: skip
    if len(ids.shape) != 1:
        raise Declined
    count, how = ids.shape[0], ("sum", "mean", "amax")[mode]
    rows = b.wide(take(b, table, Selection.of(b, table.shape, {0: ids}, 0)))
    if weights:
        rows = b.map(lambda v, w: v * w.to(v.dtype), rows, b.reshape(weights, (count, 1)))
    ones = b.full((count, 1), 1, i64)
    if padding is not None:
        counts = b.map(lambda i: i.ne(scalar(padding, i.dtype)), b.reshape(ids, (count, 1)))
        neutral = identity(_COMBINERS[how], rows.dtype)
        rows = b.map(lambda keep, v: select(keep, v, neutral), counts, rows)
        ones = b.cast(counts, i64)
    by_bag = _bags(b, offsets, count)
    total = _bag_maxima(b, by_bag, rows, ones) if how == "amax" else by_bag(Op.ADD, rows)
    if how == "mean":
        total = b.map(lambda t, n: t / apply(Op.MAX, n, 1).to(t.dtype), total, by_bag(Op.ADD, ones))
    return [total, None, None, None]


def _bag_maxima(
    b: Context, by_bag: Callable[[Op, Value], Value], rows: Value, counts: Value
) -> Value:
    """As in eager, an empty bag gives zero, and only a bag's first row can make it NaN."""
    nowhere, least = identity(Op.MIN, i64), identity(Op.MAX, rows.dtype)

    def first(holds: Callable[[Node], Node], x: Value) -> Value:
        return by_bag(
            Op.MIN, b.generate(x.shape, lambda at, v: select(holds(v), at[0], nowhere), [x])
        )

    def result(greatest: Node, start: Node, first_nan: Node) -> Node:
        return select(start.eq(nowhere), 0, select(start.eq(first_nan), math.nan, greatest))

    maxima = by_bag(Op.MAX, b.map(lambda v: select(v.ne(v), least, v), rows))
    return b.map(result, maxima, first(lambda n: n > 0, counts), first(lambda v: v.ne(v), rows))


def _bags(b: Context, offsets: Value, count: Index) -> Callable[[Op, Value], Value]:
    """A function that reduces `count` rows to one for each bag."""
    bags = b.shape[0]
    match b.maker(offsets):
        case Structured(operands=(), loops=(bag,), body=(IndexValue(index=start),)):
            length = stride(start, bag)
            if length and start == bag * length and bags * length == count:
                return lambda combiner, x: b.reduce(
                    combiner, b.reshape(x, (bags, length, x.shape[1])), [1], keep=False
                )
    # The first bag starts at zero, and none past the end.
    starts = b.generate(offsets.shape, lambda at, i: select(at[0].ne(0), i, -abs(i)), [offsets])
    b.require(starts, 0, count + 1, "An offset is out of range")
    ones, zeros = b.full(offsets.shape, 1, i64), b.full((count,), 0, i64)
    marks = scatter_at(b, zeros, ones, {0: offsets}, Op.ADD)
    owners = b.reshape(b.map(lambda n: n - 1, running(b, Op.ADD, marks, 0)), (count, 1))

    def scattered(combiner: Op, x: Value) -> Value:
        empty = b.full((bags, x.shape[1]), identity(combiner, x.dtype).value, x.dtype)
        return scatter_at(b, empty, x, {0: owners}, combiner)

    return scattered


@rule("embedding_bag.padding_idx")
def padded_embedding_bag(b: Context, table: Value, *args: Any) -> list[Value | None]:
    """Here a negative padding index counts from the end. In the ops above it matches nothing."""
    *others, padding = args
    return embedding_bag(b, table, *[*others, padding and padding % table.shape[0]])
