"""GEMV: a few rows times a K block of packed weights. Decoding spends its time here.

Each weight has few uses, so it is widened in a register, and the aim is to keep up with memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from stridewise import coords
from stridewise.coords import Index, Var
from stridewise.coords.loops import estimate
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

_Sums = Sequence[Sequence[Sequence[Cell]]]
"""The accumulators by chain, row and vector."""


def gemv(
    b: KernelBuilder,
    chip: Chip,
    tile: Tile,
    rows: Sequence[Node],
    weights: Panels,
    at: Mapping[Var, Index],
    left: Index,
    k_axes: Sequence[Var],
    word_axes: Sequence[Var],
    into: Buffer,
    offset: Index,
) -> None:
    """Sum `rows` times the K block that lies `at` over `k_axes`, and add that to rows of `into`.

    The last of `k_axes` are the `word_axes`, which are unrolled. The tile may be a slice of the
    panel, from the column `left` on. Each column is then summed as it is in the whole panel.
    """
    stream, lanes, width = weights.stream, tile.lanes, estimate(weights.column.extent)
    *outer, inner = k_axes[: len(k_axes) - len(word_axes)]
    if word_axes and inner in substitute(weights.scale, at).variables:  # A block is one word.
        outer, inner = [*outer, inner], b.placeholder(1)
    positions = itertools.product(*(range(estimate(v.extent)) for v in word_axes))
    in_word = [dict(zip(word_axes, position)) for position in positions]
    chains = max(_ACCUMULATORS // (width // lanes * len(rows)) // 2 * 2, 1)
    length, unroll = inner.extent, 1 if word_axes else max(chains, min(len(rows), 2))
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

    def plain_codes(steps: Sequence[Mapping[Var, Index]]) -> Iterator[Node]:
        columns = [b.lanes(left + j, lanes) for j in range(0, tile.nr, lanes)]
        for step, column in itertools.product(steps, columns):
            yield b.hold(placed(weights.codes, {**step, weights.column: column}))

    def paired_codes(start: Index, count: int) -> Iterator[Node]:
        """Two bytes to a 16-bit lane need no shuffle to widen. Even columns come before odd."""
        for j in range(0, count * tile.nr, 4 * lanes):
            pair = b.load_whole(pairs, (start + j) // 2, 2 * lanes)
            codes = (x.to(i8).bitcast(stream.dtype) for x in (pair, pair >> 8))
            even, odd = (b.hold(substitute(weights.codes, {stream: x})) for x in codes)
            for half in (0, lanes):
                yield from (b.shuffle(x, x, range(half, half + lanes)) for x in (even, odd))

    def accumulate(sums: _Sums, place: Mapping[Var, Index], first: Index, count: int) -> None:
        """Add `count` steps of the inner axis from `first` on, to the chains by turns."""
        corner = {**place, inner: first, weights.column: left}
        start = coords.substitute(coords.substitute(stream.offset, at), corner)
        if tile.nr == width:
            prefetch(stream.buffer, start, count * width, chip.prefetch_bytes)
        else:  # A slice has one line in each row, and the others are not its to fetch.
            ahead = weights.rows_in(chip.prefetch_bytes)
            for i in range(ahead, ahead + count):
                b.prefetch(stream.buffer, start + i * width)
        steps = [{**place, inner: first + i, **part} for i in range(count) for part in in_word]
        codes = paired_codes(start, count) if in_pairs else plain_codes(steps)
        if len(rows) == 1 and not word_axes:  # There are registers to load them all first.
            codes = iter(list(codes))
        for step, chain in zip(steps, itertools.cycle(sums)):
            vectors = [*itertools.islice(codes, tile.vectors)]
            for row, cells in zip(rows, chain):
                factor = b.hold(substitute(row, step))
                for vector, cell in zip(vectors, cells):
                    b.set(cell, fma(factor, vector, b.get(cell)))

    with b.loops(outer) as place:
        for read in find(Load, placed(weights.scale, {**place, weights.column: left})):
            prefetch(read.buffer, read.offset, tile.nr, chip.prefetch_bytes // 8)
        zero, across = const(0, into.dtype), range(0, tile.nr, lanes)
        sums = [[[b.cell(zero, lanes) for _ in across] for _ in rows] for _ in range(chains)]
        with b.loop(length // unroll) as i:
            accumulate(sums, place, i * unroll, unroll)
        if not coords.at_most(length % unroll, 0):
            with b.loop(length % unroll) as i:
                accumulate(sums, place, length // unroll * unroll + i, 1)
        columns = (b.lanes(left + j, lanes) for j in across)
        scales = [placed(weights.scale, {**place, weights.column: x}) for x in columns]
        for i, parts in enumerate(zip(*sums)):
            totals = [sum(map(b.get, cells[1:]), b.get(cells[0])) for cells in zip(*parts)]
            totals = _interleaved(b, totals, lanes) if in_pairs else totals
            for j, total, scale in zip(across, totals, scales):
                so_far = b.load_whole(into, offset + i * tile.nr + j, lanes)
                b.store_whole(into, offset + i * tile.nr + j, fma(total, scale, so_far), lanes)


def _interleaved(b: KernelBuilder, vectors: Sequence[Node], lanes: int) -> list[Node]:
    """Put the columns back in order, given vectors of even ones and of odd ones by turns."""
    picks = [j // 2 + j % 2 * lanes for j in range(2 * lanes)]
    pairs = zip(vectors[::2], vectors[1::2])
    return [b.shuffle(*pair, picks[j : j + lanes]) for pair in pairs for j in (0, lanes)]
