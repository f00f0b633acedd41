"""Codes of four bits, two to a byte.

Eight neighbours along the summed dimension make a word of four bytes. Byte `j` holds code `j` in
its low half and code `j + 4` in its high half. So either half of a word is four consecutive
weights, as a dot instruction takes them, and a vector of words needs no shuffle to unpack.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from stridewise.dtypes import Array

WORD = 8
"""The codes in a word."""


def packed_dim(shape: Sequence[int], k_dims: Collection[int]) -> int:
    """The dimension that words run along. `shape` is that of the matrix or of its bytes."""
    return max(k_dims, key=shape.__getitem__)


def in_words(shape: Sequence[int], dim: int, halves: int) -> tuple[int, ...]:
    """The shape of packed bytes, with `dim` split into words, their `halves`, and their bytes."""
    return *shape[:dim], shape[dim] // 4, halves, 4, *shape[dim + 1 :]


def unpacked_shape(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    return *shape[:dim], 2 * shape[dim], *shape[dim + 1 :]


def nibble(byte: Any, shift: Any) -> Any:
    """The code in a byte's half. It works on IR nodes as well as on tensors."""
    return byte >> shift & 15


def pack(codes: Array, dim: int) -> Array:
    """The bytes for u8 `codes`, which must make whole words along `dim`."""
    shape = *codes.shape[:dim], codes.shape[dim] // 2, *codes.shape[dim + 1 :]
    halves = np.ascontiguousarray(codes).reshape(in_words(shape, dim, 2))
    if dim == codes.ndim - 1:  # NumPy is slow on runs of four bytes, so take them as one.
        halves = halves.view(np.uint32)
    low, high = np.moveaxis(halves, dim + 1, 0)
    return np.ascontiguousarray(low | high << 4).view(np.uint8).reshape(shape)


def unpack(packed: Array, dim: int) -> Array:
    words = packed.reshape(in_words(packed.shape, dim, 1))
    halves = np.concatenate([nibble(words, 0), nibble(words, 4)], dim + 1)
    return halves.reshape(unpacked_shape(packed.shape, dim))
