"""Ops that address a tensor's storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stridewise.coords import Chain, Index, Shape, dims, product, substitute, within
from stridewise.frontend.context import Context, Declined, Rules
from stridewise.frontend.memory import Storage
from stridewise.frontend.ops.scatters import scatter_at
from stridewise.ir.program import Value
from stridewise.ir.scalar import index_value

rule = Rules()


def _address(
    storage: Storage, shape: Shape, strides: Sequence[Index], offset: Index | None
) -> Index:
    """Where the element at `dims(shape)` lies in `storage.flat`."""
    first = (storage.offset if offset is None else offset) - storage.start
    address = first + sum(i * step for i, step in zip(dims(shape), strides, strict=True))
    if 0 not in shape and not within(address, storage.flat.size):
        raise Declined
    return address


@rule("as_strided as_strided_copy")
def as_strided(
    b: Context, storage: Storage, _: Any, strides: Sequence[Index], offset: Index | None
) -> Value:
    address = _address(storage, b.shape, strides, offset)
    first = substitute(address, dict.fromkeys(dims(b.shape), 0)) if 0 not in b.shape else 0
    chain = Chain(storage.flat.shape).slice(0, first, storage.flat.size)
    return b.view(storage.flat, chain.embed(0, b.shape, strides))


@rule("as_strided_scatter")
def as_strided_scatter(
    b: Context, storage: Storage, source: Value, _: Any, strides: Sequence[Index], offset: Any
) -> Value:
    address = index_value(_address(storage, source.shape, strides, offset))
    flat = scatter_at(b, storage.flat, source, {0: b.generate(source.shape, lambda _: address)})
    return as_strided(b, storage._replace(flat=flat), None, storage.strides, None)


@rule("resize resize_as")
def resize(b: Context, storage: Storage, _: Any, memory_format: Any) -> Value:
    """What lies past the old storage is undefined in eager, and zero here."""
    if memory_format not in (None, torch.contiguous_format) or storage.offset != storage.start:
        raise Declined
    chain = Chain(storage.flat.shape).pad(0, 0, product(b.shape) - storage.flat.size)
    return b.view(storage.flat, chain.reshape(b.shape))
