"""GEMV: one row times a K block of packed weights. Decoding a token spends its time here.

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
from stridewise.schedules.cpu.chip import CACHE_LINE, Chip
from stridewise.schedules.cpu.microkernel import Tile
from stridewise.schedules.cpu.panels import Panels

_ACCUMULATORS = 8
"""K is unrolled until there are about this many independent sums."""


def gemv(
    b: KernelBuilder,
    chip: Chip,
    tile: Tile,
    row: Node,
    weights: Panels,
    at: Mapping[Var, Index],
    k_axes: Sequence[Var],
    into: Buffer,
    offset: Index,
) -> None:
    """Sum `row` times the K block that lies `at` over `k_axes`, and add it to a row of `into`."""
    stream, lanes, (*outer, inner) = weights.stream, tile.lanes, k_axes
    length, unroll = inner.extent, max(_ACCUMULATORS // tile.vectors // 2 * 2, 1)
    # A load of 16-bit lanes gives four vectors of codes, two for even columns and two for odd.
    fills_loads = tile.vectors % 2 == 0 and unroll * tile.vectors % 4 == 0
    in_pairs = weights.via_f16 and fills_loads and length % unroll == 0
    pairs = b.reinterpreted(stream.buffer, i16) if in_pairs else stream.buffer

    def placed(node: Node, place: Mapping[Var, Index]) -> Node:
        return substitute(substitute(node, at), place)

    def prefetch(buffer: Buffer, start: Index, count: int, distance: int) -> None:
        size = buffer.dtype.itemsize
        for ahead in range(distance, distance + count * size, CACHE_LINE):
            b.prefetch(buffer, start + ahead // size)

    def plain_codes(place: Mapping[Var, Index], first: Index, count: int) -> Iterator[Node]:
        for i, j in itertools.product(range(count), range(0, tile.nr, lanes)):
            with b.vector(0, lanes, lanes) as lane:
                here = {**place, inner: first + i, weights.column: j + lane}
                yield b.hold(placed(weights.codes, here))

    def paired_codes(start: Index, count: int) -> Iterator[Node]:
        """Two bytes to a 16-bit lane need no shuffle to widen. Even columns come before odd."""
        for j in range(0, count * tile.nr, 4 * lanes):
            pair = b.load_whole(pairs, (start + j) // 2, 2 * lanes)
            codes = (x.to(i8).bitcast(stream.dtype) for x in (pair, pair >> 8))
            even, odd = (b.hold(substitute(weights.codes, {stream: x})) for x in codes)
            for half in (0, lanes):
                yield from (b.shuffle(x, x, range(half, half + lanes)) for x in (even, odd))

    def accumulate(
        sums: Sequence[Sequence[Cell]], place: Mapping[Var, Index], first: Index
    ) -> None:
        """Add one step of K to each list in `sums`, from the step `first` on."""
        corner = {**place, inner: first, weights.column: 0}
        start = coords.substitute(coords.substitute(stream.offset, at), corner)
        prefetch(stream.buffer, start, len(sums) * tile.nr, chip.prefetch_bytes)
        source = paired_codes(start, unroll) if in_pairs else plain_codes(place, first, len(sums))
        codes = iter(list(source))  # All the weights are loaded before the first multiply.
        for i, cells in enumerate(sums):
            left = b.hold(substitute(row, {**place, inner: first + i}))
            for cell in cells:
                b.set(cell, fma(left, next(codes), b.get(cell)))

    with b.loops(outer) as place:
        for read in find(Load, placed(weights.scale, {**place, weights.column: 0})):
            prefetch(read.buffer, read.offset, tile.nr, chip.prefetch_bytes // 8)
        zero = const(0, row.dtype)
        sums = [[b.cell(zero, lanes) for _ in range(tile.vectors)] for _ in range(unroll)]
        with b.loop(length // unroll) as i:
            accumulate(sums, place, i * unroll)
        if not coords.at_most(length % unroll, 0):
            with b.loop(length % unroll) as i:
                accumulate(sums[:1], place, length // unroll * unroll + i)
        totals = [sum(map(b.get, cells[1:]), b.get(cells[0])) for cells in zip(*sums)]
        with b.vector(0, lanes, lanes) as lane:
            for j, total in enumerate(_interleaved(b, totals, lanes) if in_pairs else totals):
                scale = placed(weights.scale, {**place, weights.column: j * lanes + lane})
                so_far = b.load_whole(into, offset + j * lanes, lanes)
                b.store_whole(into, offset + j * lanes, fma(total, scale, so_far), lanes)


def _interleaved(b: KernelBuilder, vectors: Sequence[Node], lanes: int) -> list[Node]:
    """Put the columns back in order, given vectors of even ones and of odd ones by turns."""
    picks = [j // 2 + j % 2 * lanes for j in range(2 * lanes)]
    pairs = zip(vectors[::2], vectors[1::2])
    return [b.shuffle(*pair, picks[j : j + lanes]) for pair in pairs for j in (0, lanes)]
