"""Gathers: reads at positions that a tensor gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stridewise.coords import Index, Shape
from stridewise.dtypes import Kind, i64
from stridewise.frontend.context import Context, Declined, Rules, wrap
from stridewise.ir.builder import broadcast_shape
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, index_value, select

rule = Rules()


def checked(b: Context, index: Value, size: Index, wraps: bool = False) -> Value:
    """`index` as a nonnegative i64, with a check that fails the call if it is out of range."""
    b.require(index, -size if wraps else 0, size, "An index is out of range")
    index = b.cast(index, i64)
    return b.map(lambda i: select(i < 0, i + index_value(size), i), index) if wraps else index


class Selection(NamedTuple):
    """The elements that index tensors pick out of a tensor."""

    shape: Shape
    positions: Mapping[int, Value | int]
    """For each source dimension: an index tensor, or the dimension of `shape` that walks it."""

    @staticmethod
    def of(
        b: Context, source: Shape, indices: Mapping[int, Value], place: int, wraps: bool = False
    ) -> Selection:
        """The indices' broadcast shape is inserted at `place` among the dimensions not indexed."""
        common = broadcast_shape(*(index.shape for index in indices.values()))
        kept = [dim for dim in range(len(source)) if dim not in indices]
        positions: dict[int, Value | int] = {
            dim: i + len(common) if i >= place else i for i, dim in enumerate(kept)
        }
        for dim, index in indices.items():
            index = checked(b, index, source[dim], wraps) if 0 not in common else index
            positions[dim] = b.reshape(index, index.shape + (1,) * len(kept[place:]))
        sizes = [source[dim] for dim in kept]
        return Selection((*sizes[:place], *common, *sizes[place:]), positions)


def advanced(b: Context, source: Shape, indices: Sequence[Value | None]) -> Selection:
    """What `x[indices]` selects."""
    given = {dim: index for dim, index in enumerate(indices) if index}
    if any(index.dtype.kind is not Kind.INT for index in given.values()):
        raise Declined  # A mask, which selects a number of elements that depends on data.
    are_adjacent = max(given) - min(given) < len(given)
    return Selection.of(b, source, given, min(given) if are_adjacent else 0, wraps=True)


def take(b: Context, x: Value, selection: Selection) -> Value:
    """Gather from `x`. A dimension that `selection` omits runs along the same one of the result."""
    positions = [selection.positions.get(dim, dim) for dim in range(len(x.shape))]

    def element(at: list[Node], *rest: Any) -> Node:
        read: Callable[..., Node] = rest[-1]
        indices = iter(rest)
        return read(*(at[p] if isinstance(p, int) else next(indices) for p in positions))

    return b.generate(selection.shape, element, [p for p in positions if isinstance(p, Value)], [x])


def take_along(b: Context, x: Value, dim: int, index: Value) -> Value:
    """`gather`, for an index that is known to be in range."""
    return take(b, x, Selection(index.shape, {dim: index}))


@rule("embedding")
def embedding(b: Context, table: Value, ids: Value, *_: Any) -> Value:
    return take(b, table, Selection.of(b, table.shape, {0: ids}, 0))


@rule("index_select")
def index_select(b: Context, x: Value, dim: int, index: Value) -> Value:
    dim, x = wrap(dim, x), b.reshape(x, x.shape or (1,))
    return b.reshape(take(b, x, Selection.of(b, x.shape, {dim: index}, dim)), b.shape)


@rule("index.Tensor _unsafe_index.Tensor")
def index(b: Context, x: Value, indices: Sequence[Value | None]) -> Value:
    return take(b, x, advanced(b, x.shape, indices))


@rule("take")
def take_flat(b: Context, x: Value, positions: Value) -> Value:
    return index(b, b.reshape(x, (x.size,)), [positions])


@rule("gather")
def gather(b: Context, x: Value, dim: int, index: Value, **_: Any) -> Value:
    if index.size == 0:
        return b.full(b.shape, 0, b.dtype)
    x, index = (b.reshape(z, z.shape or (1,)) for z in (x, index))
    dim = wrap(dim, x)
    return b.reshape(take_along(b, x, dim, checked(b, index, x.shape[dim])), b.shape)


@rule("one_hot")
def one_hot(b: Context, x: Value, classes: Index) -> Value:
    """This has a rule because PyTorch's decomposition accepts a class that is out of range."""
    if classes == -1:
        raise Declined
    column = b.reshape(checked(b, x, classes), (*x.shape, 1))
    return b.generate(b.shape, lambda at, i: at[-1].eq(i), [column])
