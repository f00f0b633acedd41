"""The product of packed rows and packed keys, which each pass of attention starts with."""

from __future__ import annotations

from stridewise.coords import Index, Var, ceil_div
from stridewise.ir.nests import Buffer, load
from stridewise.kernel.builder import KernelBuilder
from stridewise.schedules.cpu.attention.softmax import Block
from stridewise.schedules.cpu.microkernel import Tile, microkernel, store_accumulators


def store_scores(
    b: KernelBuilder,
    tile: Tile,
    k: Var,
    factors: tuple[Buffer, Buffer],
    into: tuple[Buffer, Index],
    row_count: Index,
    block: Block,
) -> None:
    """`factors` are the rows and the keys. `into` is a buffer, with the stride of its rows."""
    (packed_rows, packed_keys), (buffer, stride) = factors, into
    column, row_tiles = b.placeholder(tile.nr), b.bind(ceil_div(row_count, tile.mr))
    with b.loop(ceil_div(block.count, tile.nr)) as panel, b.loop(row_tiles) as t:
        rows = [load(packed_rows, (t * tile.mr + i) * k.extent + k) for i in range(tile.mr)]
        start = (block.first + panel * tile.nr) * k.extent
        keys = load(packed_keys, start + k * tile.nr + column)
        scores = microkernel(b, tile, rows, keys, column, [k])
        store_accumulators(b, scores, buffer, t * tile.mr * stride + panel * tile.nr, stride)
