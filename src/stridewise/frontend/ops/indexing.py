"""Gathers: reads at positions that are data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from stridewise.coords import Chain
from stridewise.dtypes import Kind, i64
from stridewise.frontend.context import Context, Declined, Rules, wrap
from stridewise.ir.builder import broadcast_shape
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, index_value, select

rule = Rules()
_PROBLEM = "An index is out of range"


def _take(
    b: Context, x: Value, indices: dict[int, Value], place: int, wraps: bool = False
) -> Value:
    """Index some dimensions of `x`. The indices' common shape goes at `place` in the result."""
    for dim, index in indices.items():
        b.require(index, -x.shape[dim] if wraps else 0, x.shape[dim], _PROBLEM)
    common = broadcast_shape(*(index.shape for index in indices.values()))
    kept = [size for dim, size in enumerate(x.shape) if dim not in indices]

    def element(at: list[Node], *rest: Any) -> Node:
        *positions, read = rest
        given, others = dict(zip(indices, positions)), iter(at[:place] + at[place + len(common) :])
        coordinates = []
        for dim, size in enumerate(x.shape):
            i = given[dim].to(i64) if dim in given else next(others)
            coordinates.append(select(i < 0, i + index_value(size), i) if wraps else i)
        return read(*coordinates)  # type: ignore[no-any-return]

    aligned = [b.reshape(i, i.shape + (1,) * len(kept[place:])) for i in indices.values()]
    return b.generate((*kept[:place], *common, *kept[place:]), element, aligned, [x])


@rule("embedding")
def embedding(b: Context, table: Value, ids: Value, *_: Any) -> Value:
    return _take(b, table, {0: ids}, 0)


@rule("index_select")
def index_select(b: Context, x: Value, dim: int, index: Value) -> Value:
    dim = wrap(dim, x)
    return b.reshape(_take(b, b.reshape(x, x.shape or (1,)), {dim: index}, dim), b.shape)


@rule("index.Tensor _unsafe_index.Tensor")
def index(b: Context, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {dim: index for dim, index in enumerate(indices) if index}
    if any(index.dtype.kind is not Kind.INT for index in given.values()):
        raise Declined  # A mask, whose result has a size that depends on data.
    are_adjacent = max(given) - min(given) < len(given)
    return _take(b, x, given, min(given) if are_adjacent else 0, wraps=True)


@rule("gather")
def gather(b: Context, x: Value, dim: int, index: Value, **_: Any) -> Value:
    if index.size == 0:
        return b.full(b.shape, 0, b.dtype)
    x, index = (b.reshape(z, z.shape or (1,)) for z in (x, index))
    dim = wrap(dim, x)
    b.require(index, 0, x.shape[dim], _PROBLEM)

    def element(at: list[Node], position: Node, read: Callable[..., Node]) -> Node:
        return read(*at[:dim], position, *at[dim + 1 :])

    return b.reshape(b.generate(index.shape, element, [index], [x]), b.shape)
