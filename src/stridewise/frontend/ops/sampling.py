"""Sampling by a grid, and antialiased resizing. A tap that eager does not read adds nothing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.coords import at_most
from stridewise.dtypes import Array, i32, i64
from stridewise.frontend.context import Context, Declined, Rules, scalar
from stridewise.frontend.ops.indexing import Selection, take
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, const, select

rule = Rules()
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_FEW_TAPS = 12


def _padded(x: Node, size: Node, rank: int, padding: int, aligns_corners: bool) -> Node:
    """The position that the padding mode maps `x` to."""
    if padding == _REFLECTION:
        low, span = (0.0, size - 1) if aligns_corners else (-0.5, size)
        rest, flips = apply(Op.REM, abs(x - low), span), apply(Op.FLOOR, abs(x - low) / span)
        x = select(span > 0, select(apply(Op.REM, flips, 2).eq(0), rest, span - rest) + low, 0)
    if padding == _ZEROS:
        return x
    # A NaN goes to the first pixel of an image, but to the last of a volume.
    x = select(x > 0, x, 0) if rank == 2 else select(x < 0, 0, x)
    return select(x < size - 1, x, size - 1)


def _taps(
    coordinate: Node, size: Node, rank: int, mode: int, padding: int, aligns_corners: bool
) -> list[tuple[Node, Node]]:
    """The positions and weights for a coordinate, which runs from -1 to 1 across a dimension."""
    x = (coordinate + 1) / 2 * (size - 1) if aligns_corners else ((coordinate + 1) * size - 1) / 2
    if mode == _BICUBIC:
        low, t = apply(Op.FLOOR, x), x - apply(Op.FLOOR, x)
        near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
        far = [((3.75 - 0.75 * d) * d - 6) * d + 3 for d in (t + 1, 2 - t)]
        weights = enumerate([far[0], *near, far[1]], -1)
        return [(_padded(low + i, size, rank, padding, aligns_corners), w) for i, w in weights]
    x = _padded(x, size, rank, padding, aligns_corners)
    if mode == _NEAREST:
        return [(apply(Op.ROUNDEVEN, x), const(1, x.dtype))]
    low = apply(Op.FLOOR, x)
    return [(low, low + 1 - x), (low + 1, x - low)]


@rule("grid_sampler_2d grid_sampler_3d")
def grid_sample(b: Context, x: Value, grid: Value, *how: Any) -> Value:
    x, grid, rank = b.wide(x), b.wide(grid), len(x.shape) - 2

    def element(at: list[Node], read: Callable[..., Node], point: Callable[..., Node]) -> Node:
        choices = []  # For each dimension: its neighbours, their weights, and whether they exist.
        for dim, length in enumerate(x.shape[2:]):
            size = scalar(length, x.dtype)
            taps = _taps(point(at[0], *at[2:], const(rank - 1 - dim, i64)), size, rank, *how)
            word = i32 if at_most(length, 1 << 30) else i64  # AVX2 converts only to i32.
            choices.append([(i.to(word), weight, (i >= 0) & (i < size)) for i, weight in taps])
        total: Node = const(0, x.dtype)
        for corner in itertools.product(*choices):
            indices, weights, exist = zip(*corner)
            weight = functools.reduce(Node.__mul__, reversed(weights))
            is_inside, value = functools.reduce(Node.__and__, exist), read(*at[:2], *indices)
            # Out of bounds, eager weighs a zero in 2-D, even by NaN, and skips the tap in 3-D.
            if rank == 2:
                total += select(is_inside, value, 0) * weight
            else:
                total += select(is_inside, value * weight, 0)
        return total

    return b.generate(b.shape, element, tables=[x, grid])


def _triangle(x: Array) -> Any:
    return np.maximum(1 - x, 0)


def _cubic(x: Array) -> Any:
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _antialiased(
    kernel: Callable[[Array], Array], radius: int, b: Context, x: Value, _: Any,
    aligns_corners: bool, *factors: float | None,
) -> Value:  # fmt: skip
    """Resize one dimension at a time, with a filter that widens as the image shrinks."""
    if not x.dtype.is_float:
        raise Declined
    x, steps = b.wide(x), list(enumerate(factors, 2))
    # Rows are gathered from, so there should be few of them by then.
    for dim, factor in steps if at_most(b.shape[2], x.shape[2]) else reversed(steps):
        old, new = x.shape[dim], b.shape[dim]
        if not (isinstance(old, int) and isinstance(new, int)):
            raise Declined
        if old == new:
            continue
        if aligns_corners:
            ratio = (old - 1) / (new - 1) if new > 1 else 0.0
        else:
            ratio = 1 / factor if factor else old / new
        scale = x.dtype.numpy.type(ratio)
        width = max(scale, 1)
        centres = scale * (np.arange(new, dtype=x.dtype.numpy)[:, None] + 0.5)
        first = np.maximum((centres - radius * width + 0.5).astype(np.int64), 0)
        last = np.minimum((centres + radius * width + 0.5).astype(np.int64), old) - 1
        taps = first + np.arange(2 * math.ceil(radius * width) + 1)
        weights = kernel(abs(taps - centres + 0.5) / width) * (taps <= last)
        weights = (weights / weights.sum(1, keepdims=True)).astype(x.dtype.numpy)
        x = _filtered(b, x, dim, np.minimum(taps, old - 1), weights, taps <= last)
    return x


def _filtered(b: Context, x: Value, dim: int, taps: Array, weights: Array, counts: Array) -> Value:
    """Weighted sums along `dim`. The tables have a row for each sum, and a column for each tap."""

    def terms(columns: int | slice) -> Value:
        positions, *others = (np.array(table[:, columns]) for table in (taps, weights, counts))
        windows = take(b, x, Selection.of(b, x.shape, {dim: b.constant(positions)}, dim))
        shape = positions.shape + (1,) * (len(x.shape) - dim - 1)
        tables = (b.constant(table.reshape(shape)) for table in others)
        return b.map(lambda v, share, keep: select(keep, v, 0) * share, windows, *tables)

    if taps.shape[1] > _FEW_TAPS:
        return b.reduce(Op.ADD, terms(slice(None)), [dim + 1], keep=False)
    # One by one, each tap's positions advance evenly, so that they need no gather.
    return b.map(lambda *xs: functools.reduce(Node.__add__, xs), *map(terms, range(taps.shape[1])))


rule("_upsample_bilinear2d_aa")(functools.partial(_antialiased, _triangle, 1))
rule("_upsample_bicubic2d_aa")(functools.partial(_antialiased, _cubic, 2))
