"""The kinds of resampling that PyTorch has no decomposition for: of volumes, and antialiased."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from stridewise.dtypes import Array, i64
from stridewise.frontend.context import Context, Declined, Rules, scalar
from stridewise.frontend.ops.indexing import Selection, take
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


def _triangle(x: Array) -> Any:
    return np.maximum(1 - x, 0)


def _cubic(x: Array) -> Any:
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _antialiased(
    kernel: Callable[[Array], Array], radius: int, b: Context, x: Value, _: Any,
    aligns_corners: bool, *factors: float | None,
) -> Value:  # fmt: skip
    """One dimension at a time, with a kernel that widens as the image shrinks."""
    if not x.dtype.is_float:
        raise Declined
    x = b.wide(x)
    for dim, factor in reversed(list(enumerate(factors, 2))):
        old, new = x.shape[dim], b.shape[dim]
        if not (isinstance(old, int) and isinstance(new, int)):
            raise Declined
        if old == new:
            continue
        ratio = (old - 1) / (new - 1) if aligns_corners and new > 1 else 0.0
        scale = x.dtype.numpy.type(ratio if aligns_corners else 1 / factor if factor else old / new)
        width = max(scale, 1)
        centres = scale * (np.arange(new, dtype=x.dtype.numpy)[:, None] + 0.5)
        first = np.maximum((centres - radius * width + 0.5).astype(np.int64), 0)
        last = np.minimum((centres + radius * width + 0.5).astype(np.int64), old) - 1
        taps = first + np.arange(2 * math.ceil(radius * width) + 1)
        weights = kernel(abs(taps - centres + 0.5) / width) * (taps <= last)
        weights = (weights / weights.sum(1, keepdims=True)).astype(x.dtype.numpy)
        positions = {dim: b.constant(np.minimum(taps, last))}
        windows = take(b, x, Selection.of(b, x.shape, positions, dim))
        shares = b.reshape(b.constant(weights), weights.shape + (1,) * (len(x.shape) - dim - 1))
        x = b.reduce(Op.ADD, b.map(Node.__mul__, windows, shares), [dim + 1], keep=False)
    return x


rule("_upsample_bilinear2d_aa")(functools.partial(_antialiased, _triangle, 1))
rule("_upsample_bicubic2d_aa")(functools.partial(_antialiased, _cubic, 2))
