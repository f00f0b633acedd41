"""Ops that address a tensor's storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.coords import Chain, Index, Shape, dims, substitute, within
from stridewise.frontend.context import Context, Declined, Rules
from stridewise.frontend.memory import Memory
from stridewise.frontend.ops.scatters import scatter_at
from stridewise.ir.program import Value
from stridewise.ir.scalar import index_value

rule = Rules()


def _address(memory: Memory, shape: Shape, strides: Sequence[Index], offset: Index | None) -> Index:
    """Where the element at `dims(shape)` lies in `memory.flat`."""
    first = (memory.offset if offset is None else offset) - memory.start
    address = first + sum(i * step for i, step in zip(dims(shape), strides, strict=True))
    if 0 not in shape and not within(address, memory.flat.size):
        raise Declined
    return address


@rule("as_strided as_strided_copy")
def as_strided(
    b: Context, memory: Memory, _: Any, strides: Sequence[Index], offset: Index | None
) -> Value:
    address = _address(memory, b.shape, strides, offset)
    first = substitute(address, dict.fromkeys(dims(b.shape), 0)) if 0 not in b.shape else 0
    chain = Chain(memory.flat.shape).slice(0, first, memory.flat.size)
    return b.view(memory.flat, chain.embed(0, b.shape, strides))


@rule("as_strided_scatter")
def as_strided_scatter(
    b: Context, memory: Memory, source: Value, _: Any, strides: Sequence[Index], offset: Any
) -> Value:
    address = index_value(_address(memory, source.shape, strides, offset))
    flat = scatter_at(b, memory.flat, source, {0: b.generate(source.shape, lambda _: address)})
    return as_strided(b, memory._replace(flat=flat), None, memory.strides, None)
