"""Storing a matrix in a narrow type: as codes, times one scale for each block of them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from stridewise import dtypes
from stridewise.dtypes import F16_BITS_LIMIT, FLOAT8_FORMATS, Array, DType, bf16, f16, i8
from stridewise.errors import InputError

STORAGE_TYPES = (*FLOAT8_FORMATS, i8, bf16, f16)
_BLOCKS = (64, 96, 80, 48, 32)
"""The lengths of a block, best first. A row that none of them divides is a single block."""
_FEWEST_IN_A_ROW = 16
"""With fewer, as in a depthwise filter, the scale would use up what the codes save."""
_SENTINEL = 2.0**127
"""From here up lies the `finfo.min` of a mask, which rounding may turn into an infinity."""
_THREADS = 4


class Quantized(NamedTuple):
    codes: Array
    scales: Array | None
    """In f32, with as many dimensions as the codes. Along each, a scale covers an even share."""


def storage_type(weights: object) -> DType | None:
    """What the `weights` option names: a dtype of torch or NumPy, or its name."""
    if weights is None:
        return None
    name = getattr(weights, "__name__", str(weights)).removeprefix("torch.")
    if name == "float32":
        return None
    if dtypes.BY_NAME.get(name) not in STORAGE_TYPES:
        choices = ", ".join(dtype.name for dtype in STORAGE_TYPES)
        raise InputError(f"Weights cannot be stored as {weights!r}. Choose from: {choices}.")
    return dtypes.BY_NAME[name]


def quantize_all(
    matrices: Iterable[tuple[Array, Collection[int]]], dtype: DType
) -> list[Quantized | None]:
    """Each matrix comes with the dimensions that are summed over.

    None stands for one that is better left alone: its rows are short, or `dtype` would lose its
    infinities, its NaNs or its range.
    """
    with ThreadPoolExecutor(_THREADS) as threads:
        return [*threads.map(lambda job: _quantized(dtype, *job), matrices)]


def _quantized(dtype: DType, matrix: Array, depth: Collection[int]) -> Quantized | None:
    lengths = [size if dim in depth else 1 for dim, size in enumerate(matrix.shape)]
    if not matrix.size or np.prod(lengths) < _FEWEST_IN_A_ROW:
        return None
    with np.errstate(over="ignore"):
        wide = matrix.astype(np.float32, copy=False)
    if dtype.itemsize > 1:
        peak = max(wide.max(), -wide.min())
        fits = peak == 0 or float(dtype.finfo.tiny) <= peak <= float(dtype.finfo.max)
        return Quantized(wide.astype(dtype.numpy), None) if fits else None
    if (longest := max(lengths)) == np.prod(lengths):
        block = next((n for n in _BLOCKS if longest % n == 0), longest)
        lengths[lengths.index(longest)] = block
    counts = [size // length for size, length in zip(matrix.shape, lengths)]
    blocks = wide.reshape([n for pair in zip(counts, lengths) for n in pair])
    peaks = np.abs(blocks).max(tuple(range(1, blocks.ndim, 2)), keepdims=True)
    if not (peaks < _SENTINEL).all():
        return None
    scales = np.maximum(peaks / np.float32(_greatest_code(dtype)), np.finfo(np.float32).tiny)
    codes = blocks / scales if dtype.is_float else np.rint(blocks / scales)
    return Quantized(codes.astype(dtype.numpy).reshape(matrix.shape), scales.reshape(counts))


def _greatest_code(dtype: DType) -> float:
    greatest = float(dtype.finfo.max if dtype.is_float else dtype.extremes[1])
    return greatest if greatest < F16_BITS_LIMIT else greatest / 2
