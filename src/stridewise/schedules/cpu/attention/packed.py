"""Attention's products for many queries, by the micro-kernel, on a packed copy of the head.

Under `compute`, the packed operands are pairs of bf16 if the chip multiplies those faster.
"""

from __future__ import annotations

import math

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, minimum, round_up
from stridewise.coords.loops import estimate, trip_count
from stridewise.dtypes import bf16, f32, u32
from stridewise.ir.nests import Buffer, load
from stridewise.ir.scalar import Node, const, fma, index_value, select, substitute
from stridewise.ir.stages import inside
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import tail_of
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.kernel.words import bf16_pair
from stridewise.schedules.cpu.attention.scores import store_scores
from stridewise.schedules.cpu.attention.softmax import (
    BLOCK_KEYS,
    Block,
    OnlineSoftmax,
    Place,
    Queries,
)
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.microkernel import Tile, microkernel, store_accumulators, tiles
from stridewise.schedules.heads import Heads
from stridewise.schedules.operands import pack_panel, pack_rows

_BLOCK_TILES = 4
_FEWEST_TASKS = 64
_SUMS_IN_FLIGHT = 4


def _pairing(chip: Chip) -> MatrixInstruction | None:
    """The chip's instruction for pairs of bf16, if it beats the multiply-add."""
    fast = (x for x in chip.matrices if x.name not in chip.slow)
    return next((x for x in fast if x.a.dtype == bf16 and x.k == 2), None)


class Packed(OnlineSoftmax):
    def __init__(self, b: KernelBuilder, heads: Heads, chip: Chip) -> None:
        rows, keys, depth = heads.row.extent, heads.position.extent, heads.head_dim.extent

        def cost(pair: tuple[Tile, Tile]) -> float:
            scoring = pair[0].cost(chip, rows, keys) * estimate(depth)
            return scoring + pair[1].cost(chip, rows, heads.feature.extent) * estimate(keys)

        pairing = _pairing(chip) if heads.attend.may_round and depth % 2 == 0 else None
        self.is_paired = pairing is not None
        shapes = list(tiles(chip, pairing or chip.multiply_add(f32)))
        pairs = ((x, y) for x in shapes for y in shapes if x.mr == y.mr)
        self.scoring, self.summing = scoring, summing = min(pairs, key=cost)
        row_tiles = ceil_div(rows, scoring.mr)
        all_tiles = trip_count(heads.heads + heads.repeats) * estimate(row_tiles)
        plenty = max(all_tiles // _FEWEST_TASKS, 1)  # Larger blocks would leave too few tasks.
        self.block_rows = min(_BLOCK_TILES, coords.bounds(row_tiles)[1], plenty) * scoring.mr
        self.grain = math.lcm(scoring.nr, 2 * scoring.lanes) if pairing else scoring.nr
        """A block of keys begins at a multiple of this."""
        block_keys = math.ceil(min(BLOCK_KEYS, coords.bounds(keys)[1]) / self.grain) * self.grain
        features = round_up(heads.feature.extent, summing.nr)
        super().__init__(b, heads, scoring.lanes, self.block_rows, block_keys, features)
        self.depth = b.placeholder(depth // 2) if pairing else heads.head_dim
        self.keys = b.scratch(f32, round_up(keys, scoring.nr) * depth)
        self.values = b.scratch(f32, keys * features)
        self.head_squares = b.scratch(f32, 1)

    def __str__(self) -> str:
        instruction = f" by {self.scoring.instruction.name}" if self.is_paired else ""
        return f"{instruction}, {self.scoring} and {self.summing} tiles"

    def pack_head(self, at: Place) -> None:
        b, heads = self.b, self.heads
        step = b.placeholder(self._steps(heads.position.extent))
        squares: Node = const(0, f32)
        for value, k_axis, n_axis, nr, into in (
            (self._along_depth(heads.key), self.depth, heads.position, self.scoring.nr, self.keys),
            (self._value_at(step), step, heads.feature, self.summing.nr, self.values),
        ):
            with b.loop(ceil_div(n_axis.extent, nr)) as panel:
                first, base, own = panel * nr, panel * nr * k_axis.extent, substitute(value, at)
                pack_panel(b, own, k_axis, n_axis, first, nr, into, base, self.lanes)
            if self.mask:
                squares += self._sum_of_squares(into, round_up(n_axis.extent, nr) * k_axis.extent)
        b.store(self.head_squares, 0, squares)

    def task(self, at: Place, top: Index) -> None:
        b, heads = self.b, self.heads
        count = b.bind(minimum(self.block_rows, heads.row.extent - top), 1, self.block_rows)
        row = b.placeholder(b.bind(ceil_div(count, self.scoring.mr)) * self.scoring.mr)
        query = substitute(heads.query, {**at, heads.row: minimum(top + row, heads.row.extent - 1)})
        pack_rows(b, self._along_depth(query), [row, self.depth], self.queries, self.lanes)
        self.attend(Queries(count, lambda i: {**at, heads.row: top + i}, self.all_keys))

    def keys_needed(self, queries: Queries, mask: Node) -> tuple[Index, Index]:
        """While the operands' squares have a finite sum, so has each product of two of them."""
        b, keys = self.b, self.heads.position.extent
        first, after = self.visible_range(queries, mask)
        squares = self._sum_of_squares(self.queries, queries.count * self.depth.extent)
        is_finite = b.hold(squares + load(self.head_squares, 0) < math.inf)
        begin = b.locate(select(is_finite, first, 0), 0, keys)
        end = b.locate(select(is_finite, after, index_value(keys)), 0, keys)
        return b.bind(begin // self.grain) * self.grain, end

    def score(self, queries: Queries, block: Block) -> None:
        factors, into = (self.queries, self.keys), (self.weights, self.block_keys)
        store_scores(self.b, self.scoring, self.depth, factors, into, queries.count, block)

    def add_values(self, queries: Queries, block: Block) -> None:
        b, tile = self.b, self.summing
        key, column = b.placeholder(self._steps(block.count)), b.placeholder(tile.nr)
        row_tiles = b.bind(ceil_div(queries.count, tile.mr))
        with b.loop(self.features // tile.nr) as panel, b.loop(row_tiles) as t:
            top = t * tile.mr * self.block_keys
            rows = [load(self.weights, top + i * self.block_keys + key) for i in range(tile.mr)]
            step = panel * self._steps(self.heads.position.extent) + self._steps(block.first) + key
            values = load(self.values, step * tile.nr + column)
            sums = microkernel(b, tile, rows, values, column, [key])
            offset = t * tile.mr * self.features + panel * tile.nr
            store_accumulators(b, sums, self.sums, offset, self.features, block.number)

    def _sum_of_squares(self, words: Buffer, count: Index) -> Node:
        b, width = self.b, _SUMS_IN_FLIGHT * self.lanes
        sums = b.cell(const(0, f32), width)
        for i in b.vectors(count, width):
            word = b.hold(select(inside(tail_of(i)), load(words, i), 0))
            low = [(word.bitcast(u32) << 16).bitcast(f32)] if self.is_paired else []
            for x in word, *low:
                b.set(sums, fma(x, x, b.get(sums)))
        return b.hold(b.across_lanes(Node.__add__, sums))

    def _along_depth(self, x: Node) -> Node:
        """A query or a key as the micro-kernel reads it. A pair has an element of each half."""
        if not self.is_paired:
            return x
        halves = self.depth, self.depth + self.depth.extent
        return bf16_pair(*(substitute(x, {self.heads.head_dim: i}) for i in halves))

    def _steps(self, keys: Index) -> Index:
        """The micro-kernel's steps over so many keys. A key is paired with the one a vector on."""
        if not self.is_paired:
            return keys
        return keys // (2 * self.lanes) * self.lanes + minimum(keys % (2 * self.lanes), self.lanes)

    def _value_at(self, step: Var) -> Node:
        value, position = self.heads.value, self.heads.position
        if not self.is_paired:
            return substitute(value, {position: step})
        first, last = step + step // self.lanes * self.lanes, position.extent - 1
        low, high = (
            substitute(value, {position: minimum(first + i, last)}) for i in (0, self.lanes)
        )
        return bf16_pair(low, select(index_value(first + self.lanes) <= index_value(last), high, 0))
