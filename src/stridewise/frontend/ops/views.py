"""Ops that only rearrange elements. Each is a chain of coordinate transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from stridewise.coords import Chain, Index, bounds, clamp
from stridewise.dtypes import DType, Kind, boolean
from stridewise.frontend.context import Context, Declined, Rules, Scalar, wrap
from stridewise.ir.joining import joined
from stridewise.ir.program import Scatter, Value
from stridewise.ir.scalar import Node, Op, index_value, select

rule = Rules()


@rule("alias clone contiguous detach detach_copy lift_fresh lift_fresh_copy")
@rule("resolve_conj resolve_neg positive")
@rule("_to_copy to.dtype to.device to.dtype_layout to.other type_as")
@rule("prims.convert_element_type")
def same(b: Context, x: Value | Scalar, *_: Any, **__: Any) -> Value:
    return b.tensor(x, b.dtype)


@rule("view.dtype view_copy.dtype")
def bitcast(b: Context, x: Value, _: Any) -> Value:
    """Reinterpret the bits. Between widths, the last dimension is split or joined little-endian."""
    old, new = (DType(Kind.UINT, 8 * dtype.itemsize) for dtype in (x.dtype, b.dtype))
    words = b.map(lambda v: v.to(old) if v.dtype == boolean else v.bitcast(old), x)
    if old.bits > new.bits:
        shape = (*x.shape, old.bits // new.bits)
        words = b.generate(
            shape,
            lambda at, word: (word >> (at[-1] * new.bits).to(old)).to(new),
            [b.reshape(words, (*x.shape, 1))],
        )
    elif old.bits < new.bits:
        pieces = b.reshape(words, (*b.shape, new.bits // old.bits))
        placed = b.generate(
            pieces.shape, lambda at, piece: piece.to(new) << (at[-1] * old.bits).to(new), [pieces]
        )
        words = b.reduce(Op.OR, placed, [len(b.shape)])
    words = b.reshape(words, b.shape)
    return words if b.dtype == boolean else b.map(lambda word: word.bitcast(b.dtype), words)


@rule("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(b: Context, x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise Declined
    return x


@rule("view _unsafe_view reshape view_as reshape_as flatten.using_ints unflatten.int")
@rule("squeeze squeeze.dim squeeze.dims unsqueeze _reshape_alias")
def reshape(b: Context, x: Value, *_: Any) -> Value:
    return b.reshape(x, b.shape)


@rule("expand expand_as broadcast_to")
def expand(b: Context, x: Value, *_: Any, **__: Any) -> Value:
    return b.expand(x, b.shape)


@rule("copy")
def copy(b: Context, x: Value, source: Value | Scalar, *_: Any) -> Value:
    return b.expand(b.without_leading(b.tensor(source, x.dtype), len(x.shape)), x.shape)


@rule("permute")
def permute(b: Context, x: Value, order: Sequence[int]) -> Value:
    return b.permute(x, [wrap(dim, x) for dim in order])


@rule("transpose.int t")
def transpose(b: Context, x: Value, first: int = 0, second: int = -1) -> Value:
    swapped = {wrap(first, x): wrap(second, x), wrap(second, x): wrap(first, x)}
    return b.permute(x, [swapped.get(dim, dim) for dim in range(len(x.shape))])


def _position(index: Index, size: Index) -> Index:
    """A Python index, which counts from the end if it is negative."""
    low, high = bounds(index)
    if low < 0 <= high:
        raise Declined
    return index + size if low < 0 else index


def _start(start: Index | None, size: Index) -> Index:
    return clamp(_position(start or 0, size), 0, size)


def strided(chain: Chain, dim: int, start: Index, count: Index, step: Index = 1) -> Chain:
    span = (count - 1) * step + 1 if count != 0 else 0
    return chain.slice(dim, start, start + span).embed(dim, (count,), [step])


@rule("slice.Tensor")
def slice_(b: Context, x: Value, dim: int, start: Index | None, end: Any, step: Index) -> Value:
    dim = wrap(dim, x)
    return b.view(x, strided(Chain(x.shape), dim, _start(start, x.shape[dim]), b.shape[dim], step))


@rule("select.int")
def select_(b: Context, x: Value, dim: int, index: Index) -> Value:
    dim = wrap(dim, x)
    return b.view(x, Chain(x.shape).const_dim(dim, _position(index, x.shape[dim])))


@rule("unsafe_split.Tensor unsafe_split_with_sizes unsafe_chunk")
@rule("split.Tensor split.sizes split_with_sizes chunk")
def split(b: Context, x: Value, _: Any, dim: int) -> list[Value]:
    dim, pieces = wrap(dim, x), []
    start: Index = 0
    for result in b.results:
        pieces.append(b.view(x, Chain(x.shape).slice(dim, start, start + result.shape[dim])))
        start += result.shape[dim]
    return pieces


@rule("unbind.int")
def unbind(b: Context, x: Value, dim: int) -> list[Value]:
    return [select_(b, x, dim, i) for i in range(len(b.results))]


@rule("flip")
def flip(b: Context, x: Value, dims: Sequence[int]) -> Value:
    chain = Chain(x.shape)
    for dim in (wrap(dim, x) for dim in dims if x.shape):
        chain = chain.flip(dim)
    return b.view(x, chain)


@rule("roll")
def roll(b: Context, x: Value, shifts: Sequence[Index], dims: Sequence[int]) -> Value:
    if x.size == 0:
        return x
    chain = Chain(x.shape) if dims and x.shape else Chain(x.shape).reshape((x.size,))
    for shift, dim in zip(shifts, dims or [0]):
        dim = wrap(dim, chain.shape)
        size = chain.shape[dim]
        start = size - shift % size
        chain = chain.broadcast(dim, 2 * size).slice(dim, start, start + size)
    return b.view(x, chain.reshape(x.shape))


@rule("repeat")
def repeat(b: Context, x: Value, _: Any) -> Value:
    chain = Chain(x.shape).reshape((1,) * (len(b.shape) - len(x.shape)) + x.shape)
    for dim, size in enumerate(b.shape):
        chain = chain.broadcast(dim, size)
    return b.view(x, chain)


@rule("unfold")
def unfold(b: Context, x: Value, dim: int, size: Index, step: Index) -> Value:
    if not x.shape:
        return b.expand(x, b.shape)
    dim, rank = wrap(dim, x), len(b.shape)
    windows = Chain(x.shape).embed(dim, (b.shape[dim], size), [step, 1])
    return b.view(x, windows.pass_through([*(d for d in range(rank) if d != dim + 1), dim + 1]))


@rule("diagonal")
def diagonal(b: Context, x: Value, offset: int, first: int, second: int) -> Value:
    pair = wrap(first, x), wrap(second, x)
    others = [dim for dim in range(len(x.shape)) if dim not in pair]
    columns, last = x.shape[pair[1]], len(others)
    start = offset if offset >= 0 else -offset * columns
    if b.shape[-1] == 0:
        start = 0
    planes = Chain(x.shape).pass_through([*others, *pair]).merge(last, 2)
    return b.view(x, strided(planes, last, start, b.shape[-1], columns + 1))


@rule("diagonal_scatter")
def diagonal_scatter(
    b: Context, x: Value, source: Value, offset: int, first: int, second: int
) -> Value:
    first, second = wrap(first, x), wrap(second, x)

    def element(at: list[Node], old: Node, read: Callable[..., Node]) -> Node:
        others = (i for dim, i in enumerate(at) if dim not in (first, second))
        new = read(*others, at[first if offset >= 0 else second]).to(old.dtype)
        return select((at[second] - at[first]).eq(offset), new, old)

    return b.generate(x.shape, element, [x], [source])


@rule("cat concat")
def cat(b: Context, pieces: Sequence[Value], dim: int) -> Value:
    b.refuse_promotion(pieces, b.dtype)
    if not (pieces := [x for x in pieces if x.size != 0]):
        return b.full(b.shape, 0, b.dtype)
    return joined(b, [b.cast(x, b.dtype) for x in pieces], wrap(dim, b.shape), b.shape)


@rule("stack")
def stack(b: Context, pieces: Sequence[Value], dim: int) -> Value:
    dim = wrap(dim, b.shape)
    return cat(b, [b.view(x, Chain(x.shape).add_dim(dim, 1)) for x in pieces], dim)


@rule("slice_scatter")
def slice_scatter(
    b: Context, x: Value, source: Value, dim: int, start: Index | None, end: Any, step: Index
) -> Value:
    dim = wrap(dim, x)
    start, span = _start(start, x.shape[dim]), source.shape[dim] * step
    window = strided(Chain(x.shape), dim, start, source.shape[dim], step)
    if scatter := _as_scatter(b, x, window, source):
        updates, at, combiner = scatter
        at[dim] = b.map(lambda i: i * index_value(step) + index_value(start), at[dim])
        return b.add(Scatter((x, updates, *at), (Value(x.dtype, x.shape),), combiner))[0]
    chain = Chain(source.shape).add_dim(dim + 1, step).merge(dim, 2)
    placed = b.view(b.cast(source, x.dtype), chain.pad(dim, start, x.shape[dim] - start - span))

    def element(position: list[Node], old: Node, new: Node) -> Node:
        offset = position[dim] - index_value(start)
        is_written = (offset >= 0) & (offset < index_value(span))
        if step != 1:
            is_written &= (offset / index_value(step) * index_value(step)).eq(offset)
        return select(is_written, new, old)

    return b.generate(x.shape, element, [x, placed])


@rule("select_scatter")
def select_scatter(b: Context, x: Value, source: Value, dim: int, index: Index) -> Value:
    dim = wrap(dim, x)
    index = _position(index, x.shape[dim])
    if scatter := _as_scatter(b, x, Chain(x.shape).const_dim(dim, index), source):
        updates, at, combiner = scatter
        at.insert(dim, b.generate(updates.shape, lambda _: index_value(index)))
        return b.add(Scatter((x, updates, *at), (Value(x.dtype, x.shape),), combiner))[0]
    layer = b.view(source, Chain(source.shape).add_dim(dim, 1))
    return slice_scatter(b, x, layer, dim, index, None, 1)


def _as_scatter(
    b: Context, x: Value, window: Chain, source: Value
) -> tuple[Value, list[Value], Op | None] | None:
    """The updates, positions and combiner of a scatter that makes a window of `x` into `source`.

    There is one if `source` is a scatter into that window, or if `x` must not be copied.
    """
    if isinstance(inner := b.maker(source), Scatter):
        base, updates, *positions = inner.operands
        root, maps = b.behind_views(x)
        if b.behind_views(base) == (root, maps + window.maps):
            return updates, positions, inner.combiner
    if not b.is_in_place(x):
        return None
    everywhere = [b.generate(source.shape, itemgetter(dim)) for dim in range(len(source.shape))]
    return b.cast(source, x.dtype), everywhere, None
