"""Sampling a volume on a grid. PyTorch has decompositions for planes, and for interpolation."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from stridewise.dtypes import i64
from stridewise.frontend.context import Context, Rules, scalar
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, const, select

rule = Rules()
_NEAREST = 1
_ZEROS, _BORDER, _REFLECTION = range(3)


def _position(x: Node, size: Node, padding: int, aligns_corners: bool) -> Node:
    """A coordinate, which runs from -1 to 1 across a dimension, in elements."""
    x = (x + 1) / 2 * (size - 1) if aligns_corners else ((x + 1) * size - 1) / 2
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if aligns_corners else (-0.5, size)
        rest, flips = apply(Op.REM, abs(x - low), span), apply(Op.FLOOR, abs(x - low) / span)
        x = select(span > 0, select(apply(Op.REM, flips, 2).eq(0), rest, span - rest) + low, 0)
    if padding == _ZEROS:
        return x
    x = select(x < 0, 0, x)
    return select(x < size - 1, x, size - 1)


@rule("grid_sampler_3d")
def grid_sample(
    b: Context, x: Value, grid: Value, mode: int, padding: int, aligns_corners: bool
) -> Value:
    x, grid = b.wide(x), b.wide(grid)

    def element(at: list[Node], read: Callable[..., Node], point: Callable[..., Node]) -> Node:
        choices = []  # For each dimension: its neighbours, their weights, and whether they exist.
        for dim, length in enumerate(x.shape[2:]):
            size, coordinate = scalar(length, x.dtype), point(at[0], *at[2:], const(2 - dim, i64))
            p = _position(coordinate, size, padding, aligns_corners)
            low = apply(Op.FLOOR, p)
            near: list[tuple[Node, Node]] = [(low, low + 1 - p), (low + 1, p - low)]
            if mode == _NEAREST:
                near = [(apply(Op.ROUNDEVEN, p), const(1, x.dtype))]
            choices.append([(i.to(i64), weight, (i >= 0) & (i < size)) for i, weight in near])
        total: Node = const(0, x.dtype)
        for corner in itertools.product(*choices):
            indices, (u, v, w), (deep, high, wide) = zip(*corner)
            total += select(deep & high & wide, read(*at[:2], *indices) * (w * v * u), 0)
        return total

    return b.generate(b.shape, element, tables=[x, grid])
