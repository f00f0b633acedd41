"""One block of memory for a model's weights, in the order they are read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from stridewise.coords import Index, dims, flatten, stride
from stridewise.coords.arrays import concrete, view
from stridewise.dtypes import Array
from stridewise.ir.fused import Load, Weight, load, typical
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, rewrite
from stridewise.kernel.ir import Packing
from stridewise.passes.nests import Launch
from stridewise.runtime.machine import usable_cores
from stridewise.runtime.memory import aligned, allocate
from stridewise.runtime.plan import WEIGHTS, Address

_MOST_THREADS = 8


class Weights:
    def __init__(self) -> None:
        self._offsets: dict[tuple[Weight, Packing | None], int] = {}
        self._size = 0

    def place(self, weight: Weight, packing: Packing | None) -> Address:
        if (weight, packing) not in self._offsets:
            self._offsets[weight, packing] = self._size
            shape = [*concrete(packing.chain.shape if packing else weight.shape, {})]
            if packing and packing.mixing:
                shape[1] = len(packing.mixing)
            self._size += aligned(math.prod(shape) * (packing or weight).dtype.itemsize)
        return Address(WEIGHTS, self._offsets[weight, packing])

    def packed(self) -> Array:
        memory = allocate(self._size)

        def copy(item: tuple[Weight, Packing | None], offset: int) -> None:
            weight, packing = item
            data = _packed(weight.data, packing) if packing else weight.data
            bits = data.view(f"u{data.itemsize}")  # NumPy copies its own types fastest.
            memory[offset : offset + data.nbytes].view(bits.dtype).reshape(data.shape)[...] = bits

        with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
            list(threads.map(copy, self._offsets, self._offsets.values()))
        return memory


def _packed(data: Array, packing: Packing) -> Array:
    flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    elements = flat[: packing.chain.source[0] * packing.dtype.itemsize].view(packing.dtype.numpy)
    data = view(elements, packing.chain)
    if not packing.mixing:
        return data
    columns = data.reshape(*data.shape[:2], -1).astype(np.float64)
    return np.asarray(np.array(packing.mixing) @ columns, data.dtype)


def holds_all_of(packing: Packing, weight: Value) -> bool:
    """Whether `packing` only reorders and pads a matrix, so that `_packed_offset` can undo it."""
    source = (weight.size,)
    matrix = next((step for step in packing.chain.maps if len(step.upper) == 2), None)
    if packing.mixing or not matrix or not packing.chain.source == matrix.lower == source:
        return False
    rows, columns = dims(matrix.upper)
    dense = (rows * columns.extent + columns, columns * rows.extent + rows)
    return rows.extent * columns.extent == weight.size and matrix.results[0] in dense


def gathered_weights(launch: Launch) -> list[Value]:
    """The weights that `launch` reads at positions that are data."""
    pairs = zip(launch.nest.buffers, launch.tensors)
    return [
        tensor for buffer, tensor in pairs if buffer in launch.nest.gathered and buffer.is_constant
    ]


def reading_packed(launch: Launch, packings: Mapping[Value, Packing]) -> Launch:
    """`launch` with its reads of some weights redirected to their packed forms.

    An embedding table that is tied to a projection is thus stored once.
    """
    nest = launch.nest
    moved = {b: packings[x] for b, x in zip(nest.buffers, launch.tensors) if x in packings}
    # They no longer count as constant, so that no schedule packs them again.
    buffers = {b: replace(b, is_constant=False) if b in moved else b for b in nest.buffers}

    def redirect(node: Node) -> Node | None:
        if isinstance(node, Load) and node.buffer in moved:
            offset = _packed_offset(moved[node.buffer], node.offset)
            return load(buffers[node.buffer], offset, node.checks)
        return None

    value = rewrite(nest.value, redirect) if moved else nest.value
    return replace(launch, nest=replace(nest, buffers=tuple(buffers.values()), value=value))


def _packed_offset(packing: Packing, offset: Index) -> Index:
    """Where the element at `offset` went: its digits by falling stride, laid out anew."""
    shape = packing.chain.shape
    upper = dims(shape)
    (source,), _ = packing.chain.apply(upper)
    steps = {v: typical(stride(source, v) or 0) for v in upper if v.extent != 1}
    at: dict[Index, Index] = {}
    for v in sorted(steps, key=steps.__getitem__, reverse=True):
        at[v], offset = offset // steps[v], offset % steps[v]
    return flatten([at.get(v, 0) for v in upper], shape)
