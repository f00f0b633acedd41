"""Chains applied to NumPy arrays: for the reference interpreter, and for packing weights."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from stridewise.coords.expr import Index, Shape, Var, evaluate, substitute
from stridewise.coords.strides import stride
from stridewise.coords.transforms import Chain, Map, Transform, dims
from stridewise.dtypes import Array

Sizes = Mapping[Var, int]


def concrete(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    return tuple(evaluate(size, sizes) for size in shape)


def grid(loops: Sequence[Var], sizes: Sizes) -> dict[Var, Any]:
    """Each loop's values along a dimension of its own, beside the values of the symbols."""
    ranges = (np.arange(evaluate(loop.extent, sizes)) for loop in loops)
    return {**sizes, **dict(zip(loops, np.ix_(*ranges)))}


def on_grid(index: Index, points: Mapping[Var, Any]) -> Any:
    return evaluate(index, points, np.minimum)


def view(array: Array, chain: Chain, fill: Any = 0, sizes: Sizes = MappingProxyType({})) -> Array:
    """What `chain` shows of `array`. It shares the array's memory where strides allow."""
    for step in chain.maps:
        array = _apply(array, step, fill, sizes)
    return array


def _apply(array: Array, step: Map, fill: Any, sizes: Sizes) -> Array:
    # The span of an empty strided slice, `(count - 1) * step + 1`, can be negative.
    upper, shape = dims(step.upper), tuple(max(n, 0) for n in concrete(step.upper, sizes))
    if array.size == 0 or 0 in shape:
        return np.full(shape, fill, array.dtype)
    if step.transform in (Transform.MERGE, Transform.UNMERGE):
        return array.reshape(shape)
    results = [substitute(result, sizes) for result in step.results]
    origin = [evaluate(result, dict.fromkeys(upper, 0)) for result in results]
    if step.transform is Transform.PAD and step.checked:
        widths = [(-at, new - old + at) for at, new, old in zip(origin, shape, array.shape)]
        if min(map(min, widths)) >= 0:
            return np.pad(array, widths, constant_values=np.asarray(fill, array.dtype))
    slopes = [[stride(result, dim) for dim in upper] for result in results]
    if all(isinstance(slope, int) for row in slopes for slope in row):
        matrix = np.array(slopes, np.int64).reshape(array.ndim, len(shape))
        reach = matrix * (np.array(shape, np.int64) - 1)
        first, last = (origin + side(reach, 0).sum(1) for side in (np.minimum, np.maximum))
        if (first >= 0).all() and (last < array.shape).all():
            corner: tuple[Any, ...] = (*(slice(at, None) for at in origin), ...)
            start = array[corner].view(f"u{array.itemsize}")
            strides = (np.array(array.strides, np.int64) @ matrix).tolist()
            return np.lib.stride_tricks.as_strided(start, shape, strides).view(array.dtype)
    points = grid(upper, sizes)
    # Broadcast last, so that no array of positions is larger than it must be.
    coords = [*zip((on_grid(result, points) for result in results), array.shape)]
    values = array[tuple(np.clip(at, 0, n - 1) for at, n in coords)]
    valid = functools.reduce(np.logical_and, ((at >= 0) & (at < n) for at, n in coords))
    return np.where(np.broadcast_to(valid, shape), values, np.asarray(fill, array.dtype))
