"""Packing weights into the order that a kernel reads them, and unpacking them again."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from stridewise.coords.arrays import concrete, view
from stridewise.coords.expr import at_most, evaluate
from stridewise.coords.strides import stride
from stridewise.coords.transforms import LOSSLESS, Chain, Map, dims
from stridewise.dtypes import Array, DType

Matrix: TypeAlias = tuple[tuple[float, ...], ...]


class Packing(NamedTuple):
    """A view of a flat constant, to be made contiguous ahead of time."""

    chain: Chain
    dtype: DType
    """What the constant's bytes are read as."""
    mixing: Matrix = ()
    """A matrix to apply along the view's second dimension, as Winograd's filters need."""


def packed_bytes(packing: Packing) -> int:
    shape = [*concrete(packing.chain.shape, {})]
    if packing.mixing:
        shape[1] = len(packing.mixing)
    return math.prod(shape) * packing.dtype.itemsize


def as_bytes(data: Array) -> Array:
    """The bytes of `data` in row-major order: its own memory, if that is contiguous."""
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8)


def pack(data: Array, packing: Packing | None, into: Array) -> None:
    """Fill the bytes `into` with `data` as `packing` shows it, or else as it is."""
    if packing:
        data = view(_elements(as_bytes(data), packing).view(packing.dtype.numpy), packing.chain)
        if packing.mixing:
            columns = data.reshape(*data.shape[:2], -1).astype(np.float64)
            data = np.asarray(np.array(packing.mixing) @ columns, data.dtype)
    if data.dtype.kind != "c":
        data = data.view(f"u{data.itemsize}")  # NumPy copies its own types fastest.
    into.view(data.dtype).reshape(data.shape)[...] = data


def unpack(packed: Array, packing: Packing | None, into: Array) -> None:
    """Put each element of the bytes `packed` back in the bytes `into`, where it came from."""
    if not packing:
        into[...] = packed
        return
    assert not packing.mixing, "mixing rounds, so it cannot be undone"
    elements, origins = _elements(into, packing), _origins(packing.chain)
    is_real = origins >= 0
    elements[origins[is_real]] = packed.view(elements.dtype)[is_real]


def covers(packings: Iterable[Packing | None], size: int) -> bool:
    """Whether unpacking all of `packings` restores every one of a constant's `size` bytes."""
    return _covers(frozenset(x for x in packings if not (x and x.mixing)), size)


@functools.lru_cache(maxsize=256)
def _covers(packings: frozenset[Packing | None], size: int) -> bool:
    heads = []
    for packing in packings:
        maps = [*packing.chain.maps] if packing else []
        while maps and _loses_nothing(maps[-1]):
            maps.pop()
        if not packing or (not maps and packing.chain.source[0] * packing.dtype.itemsize == size):
            return True
        heads.append(packing._replace(chain=Chain(packing.chain.source, tuple(maps))))
    restored = np.zeros(size, np.uint8)
    for head in heads:
        unpack(np.ones(packed_bytes(head), np.uint8), head, restored)
    return bool(restored.all())


def _loses_nothing(step: Map) -> bool:
    """Whether `step` provably shows every element of its source, which spares checking each."""
    upper, shape = dims(step.upper), concrete(step.upper, {})
    if 0 in shape:
        return False
    if step.transform in LOSSLESS:
        return True
    for result, size in zip(step.results, step.lower):
        # The slopes must be the place values of a mixed-radix number that spans the dimension.
        reach = 1
        slopes = [(stride(result, v), n) for v, n in zip(upper, shape) if n > 1]
        if not all(isinstance(slope, int) for slope, _ in slopes):
            return False
        for slope, count in sorted(x for x in slopes if x[0]):
            if slope != reach:
                return False
            reach *= count
        first = evaluate(result, dict.fromkeys(upper, 0))
        if first > 0 or not at_most(size, first + reach):
            return False
    return True


def _elements(data: Array, packing: Packing) -> Array:
    width = packing.dtype.itemsize
    return data[: packing.chain.source[0] * width].view(f"u{width}")


def _origins(chain: Chain) -> Array:
    """For each element of the packed form, its position in the constant, or -1 for padding."""
    (count,) = concrete(chain.source, {})
    positions = np.arange(count, dtype=np.int32 if count < 1 << 31 else np.int64)
    return view(positions, chain, -1).reshape(-1)
