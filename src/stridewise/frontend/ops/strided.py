"""Ops that address a tensor's storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stridewise.coords import Chain, Check, Index, Shape, dims, product, within
from stridewise.dtypes import i64
from stridewise.frontend.context import Context, Declined, Rules
from stridewise.frontend.eager_layout import Storage
from stridewise.frontend.ops.scatters import scatter_at
from stridewise.ir.program import Value
from stridewise.ir.scalar import index_value

rule = Rules()


def _start(
    b: Context, storage: Storage, shape: Shape, strides: Sequence[Index], offset: Index | None
) -> Index:
    """The offset of a strided view in `storage.flat`, with checks that the view lies inside it."""
    if 0 in shape:
        return 0
    first = (storage.offset if offset is None else offset) - storage.start
    last = first + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    for end in (first, last):
        if Check(end, storage.flat.size).never_holds:
            raise Declined
        if not within(end, storage.flat.size):
            problem = "A view reaches outside its tensor"
            b.require(b.tensor(end, i64), 0, storage.flat.size, problem)
    return first


@rule("as_strided as_strided_copy")
def as_strided(
    b: Context, storage: Storage, _: Any, strides: Sequence[Index], offset: Index | None
) -> Value:
    first = _start(b, storage, b.shape, strides, offset)
    chain = Chain(storage.flat.shape).slice(0, first, storage.flat.size)
    return b.view(storage.flat, chain.embed(0, b.shape, strides))


@rule("as_strided_scatter")
def as_strided_scatter(
    b: Context, storage: Storage, source: Value, _: Any, strides: Sequence[Index], offset: Any
) -> Value:
    first = _start(b, storage, source.shape, strides, offset)
    address = index_value(first + sum(i * step for i, step in zip(dims(source.shape), strides)))
    flat = scatter_at(b, storage.flat, source, {0: b.generate(source.shape, lambda _: address)})
    return as_strided(b, storage._replace(flat=flat), None, storage.strides, None)


@rule("resize resize_as")
def resize(b: Context, storage: Storage, _: Any, memory_format: Any) -> Value:
    """What lies past the old storage is undefined in eager, and zero here."""
    if memory_format not in (None, torch.contiguous_format) or storage.offset != storage.start:
        raise Declined
    chain = Chain(storage.flat.shape).pad(0, 0, product(b.shape) - storage.flat.size)
    return b.view(storage.flat, chain.reshape(b.shape))
