"""One row times a slab of packed weights: the loop that decoding a token spends its time in.

No weight is used twice, so each is widened in a register, and the aim is to keep up with memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from stridewise import coords
from stridewise.coords import Index, Var
from stridewise.dtypes import i8, i16
from stridewise.ir.nests import Buffer, Load
from stridewise.ir.scalar import Node, const, fma, substitute
from stridewise.ir.stages import find
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Cell
from stridewise.schedules.cpu.chip import CACHE_LINE
from stridewise.schedules.cpu.microkernel import Tile
from stridewise.schedules.cpu.panels import Panels

_SUMS_IN_FLIGHT = 8
_BYTES_AHEAD = 8192


def multiply_row(
    b: KernelBuilder,
    tile: Tile,
    row: Node,
    weights: Panels,
    at: Mapping[Var, Index],
    depth: Sequence[Var],
    into: Buffer,
    offset: Index,
) -> None:
    """Add the sum over `depth` of `row` times the slab that lies `at`, to a row of `into`."""
    stream, lanes, length = weights.stream, tile.lanes, depth[-1].extent
    steps = max(_SUMS_IN_FLIGHT // tile.vectors // 2 * 2, 1)
    in_pairs = weights.via_f16 and tile.vectors % 2 == length % steps == 0
    in_pairs &= steps * tile.vectors % 4 == 0
    words = b.reinterpreted(stream.buffer, i16) if in_pairs else stream.buffer

    def placed(node: Node, place: Mapping[Var, Index]) -> Node:
        return substitute(substitute(node, at), place)

    def fetch_ahead(buffer: Buffer, start: Index, count: int, distance: int) -> None:
        size = buffer.dtype.itemsize
        for ahead in range(distance, distance + count * size, CACHE_LINE):
            b.prefetch(buffer, start + ahead // size)

    def plain_codes(place: Mapping[Var, Index], first: Index, count: int) -> Iterator[Node]:
        for i, j in itertools.product(range(count), range(0, tile.columns, lanes)):
            with b.vector(0, lanes, lanes) as lane:
                here = {**place, depth[-1]: first + i, weights.column: j + lane}
                yield b.hold(placed(weights.codes, here))

    def paired_codes(start: Index, count: int) -> Iterator[Node]:
        """Two bytes to a 16-bit lane need no shuffle to widen. Even columns come before odd."""
        for j in range(0, count * tile.columns, 4 * lanes):
            word = b.load_whole(words, (start + j) // 2, 2 * lanes)
            codes = (x.to(i8).bitcast(stream.dtype) for x in (word, word >> 8))
            even, odd = (b.hold(substitute(weights.codes, {stream: x})) for x in codes)
            for half in (0, lanes):
                yield from (b.shuffle(x, x, range(half, half + lanes)) for x in (even, odd))

    def accumulate(
        sums: Sequence[Sequence[Cell]], place: Mapping[Var, Index], first: Index
    ) -> None:
        corner = {**place, depth[-1]: first, weights.column: 0}
        start = coords.substitute(coords.substitute(stream.offset, at), corner)
        fetch_ahead(stream.buffer, start, len(sums) * tile.columns, _BYTES_AHEAD)
        source = paired_codes(start, steps) if in_pairs else plain_codes(place, first, len(sums))
        codes = iter([*source])
        for i, cells in enumerate(sums):
            factor = b.hold(substitute(row, {**place, depth[-1]: first + i}))
            for cell in cells:
                b.set(cell, fma(factor, next(codes), b.get(cell)))

    def block(place: dict[Var, Index]) -> None:
        if len(place) < len(depth) - 1:
            with b.loop(depth[len(place)].extent) as i:
                block(place | {depth[len(place)]: i})
            return
        for read in find(Load, placed(weights.scale, {**place, weights.column: 0})):
            fetch_ahead(read.buffer, read.offset, tile.columns, _BYTES_AHEAD // 8)
        zero = const(0, row.dtype)
        sums = [[b.cell(zero, lanes) for _ in range(tile.vectors)] for _ in range(steps)]
        with b.loop(length // steps) as i:
            accumulate(sums, place, i * steps)
        if not coords.at_most(length % steps, 0):
            with b.loop(length % steps) as i:
                accumulate(sums[:1], place, length // steps * steps + i)
        totals = [sum(map(b.get, cells[1:]), b.get(cells[0])) for cells in zip(*sums)]
        with b.vector(0, lanes, lanes) as lane:
            for j, total in enumerate(_interleaved(b, totals, lanes) if in_pairs else totals):
                scale = placed(weights.scale, {**place, weights.column: j * lanes + lane})
                so_far = b.load_whole(into, offset + j * lanes, lanes)
                b.store_whole(into, offset + j * lanes, fma(total, scale, so_far), lanes)

    block({})


def _interleaved(b: KernelBuilder, vectors: Sequence[Node], lanes: int) -> list[Node]:
    """Vectors of even columns and of odd ones, by turns, with their columns back in order."""
    picks = [j // 2 + j % 2 * lanes for j in range(2 * lanes)]
    pairs = zip(vectors[::2], vectors[1::2])
    return [b.shuffle(*pair, picks[j : j + lanes]) for pair in pairs for j in (0, lanes)]
