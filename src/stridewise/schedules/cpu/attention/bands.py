"""Attention in training: all that is made from a score matrix, of which only a band ever exists.

    for task in this thread's share:      # a head, or one band of it if no sum is over the rows
        for band of rows:
            draw the band's part of the dropout mask
            for block of keys:            # all of them, if the rows' statistics are needed
                each dot product of the band's rows and the block's keys
                for row: its statistics, and then the weights of each sum
                sums by row += weights @ operand
                sums by key += weights.T @ operand

One thread adds a head's bands to its sums by key, in order, so threads cannot change a result.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, maximum, minimum, product, round_up
from stridewise.coords.loops import extents
from stridewise.dtypes import boolean, f32
from stridewise.ir.nests import Buffer, Load, Nest, load
from stridewise.ir.scalar import Apply, Const, Node, Op, apply, const, identity, select, substitute
from stridewise.ir.stages import Banded, Drawn, Reduce, find, inside
from stridewise.ir.twister import BLOCK
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel, tail_of
from stridewise.schedules.cpu.attention.scores import store_scores
from stridewise.schedules.cpu.attention.softmax import BLOCK_KEYS, Block, Place
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.draws import Twister
from stridewise.schedules.cpu.microkernel import best_tile, microkernel, store_accumulators
from stridewise.schedules.heads import last_visible_key
from stridewise.schedules.operands import pack_panel, pack_rows

_BAND_ROWS = 48


class _Dot(NamedTuple):
    """A product of what each row has and what each key has, with a buffer for each of those."""

    total: Reduce
    depth: Var
    left: Node
    right: Node
    rows: Buffer
    keys: Buffer


class _Sum(NamedTuple):
    """A result that is a sum of `weight * operand`. The operand and the sums lie in panels."""

    target: Load
    total: Reduce
    weight: Node
    operand: Node
    feature: Var
    packed: Buffer
    sums: Buffer


class _Band(NamedTuple):
    at: Place
    top: Index
    rows: Index


class _Axis(NamedTuple):
    """The rows or the keys of a block of weights."""

    first: Index
    """Where they begin in a panel."""
    length: Index
    stride: Index
    """Their distance in a band."""


def schedule_bands(nest: Nest, node: Banded, chip: Chip) -> Kernel:
    return _Emitter(nest, node, chip).kernel()


class _Emitter:
    def __init__(self, nest: Nest, node: Banded, chip: Chip) -> None:
        self.b = b = KernelBuilder(nest.buffers, chip.expand)
        self.node, self.row, self.key = node, row, key = node, node.row, node.key
        self.heads = node.loops[: node.loops.index(row)]
        self.features = features = node.loops[len(self.heads) + 2 :]
        instruction = chip.multiply_add(f32)
        self.scoring = best_tile(chip, instruction, _BAND_ROWS, key.extent)
        self.summing = best_tile(chip, instruction, _BAND_ROWS, features[0].extent)
        self.lanes = self.scoring.lanes

        self.results = {
            target: total
            for target, total in zip(node.targets, node.values)
            if isinstance(target, Load) and isinstance(total, Reduce)
        }
        sums = {x: y for x, y in self.results.items() if not x.variables.isdisjoint(features)}
        totals = [x for x in find(Reduce, node) if x not in sums.values()]
        self.statistics = [x for x in totals if x.axes == (key,)]
        tall = math.lcm(self.scoring.mr, self.summing.mr)
        self.height = round_up(min(_BAND_ROWS, max(coords.bounds(row.extent)[1], 1)), tall)
        longest = min(BLOCK_KEYS, max(coords.bounds(key.extent)[1], 1))
        wide = math.lcm(self.scoring.nr, self.summing.mr)
        self.width = round_up(key.extent if self.statistics else longest, wide)
        self.stride = self.width + self.lanes  # A power of two would crowd a few sets of the cache.

        self.dots = [self._dot(x) for x in totals if x not in self.statistics]
        self.by_row = [self._sum(x, y, row) for x, y in sums.items() if key in y.axes]
        self.by_key = [self._sum(x, y, key) for x, y in sums.items() if row in y.axes]
        self.weights = list(dict.fromkeys(x.weight for x in self.by_row + self.by_key))
        count = max(len(self.dots), len(self.weights))
        self.bands = [b.scratch(f32, self.height * self.stride) for _ in range(count)]
        """Each holds one dot's products at first, and then one of the weights."""
        self.terms = [b.scratch(f32, self.width) for _ in self.statistics]
        self.twister = next((Twister(b, x, chip) for x in find(Drawn, node)), None)
        self.mask = b.scratch(boolean, self.height * key.extent + 2 * BLOCK if self.twister else 0)

    def _dot(self, total: Reduce) -> _Dot:
        depth, by_depth = self.b.merged(total.axes)
        first, second = (substitute(x, by_depth) for x in total.term.children)
        is_swapped = self.key in first.variables or self.row in second.variables
        left, right = (second, first) if is_swapped else (first, second)
        lengths = self.height, round_up(self.key.extent, self.scoring.nr)
        rows, keys = (self.b.scratch(f32, n * depth.extent) for n in lengths)
        return _Dot(total, depth, left, right, rows, keys)

    def _sum(self, target: Load, total: Reduce, by: Var) -> _Sum:
        (feature,) = target.variables.intersection(self.features)
        weight, operand = sorted(total.term.children, key=lambda x: not find(Reduce, x))
        lengths = [self.height, round_up(self.key.extent, self.summing.mr)]
        columns = round_up(feature.extent, self.summing.nr)
        sums, packed = (
            self.b.scratch(f32, n * columns) for n in (lengths if by is self.row else lengths[::-1])
        )
        return _Sum(target, total, weight, operand, feature, packed, sums)

    def kernel(self) -> Kernel:
        b, bands = self.b, ceil_div(self.row.extent, self.height)
        steps = self.height * self.key.extent * self.dots[0].depth.extent // self.lanes
        if self.by_key:
            groups = [v for v in self.heads if v in self.by_key[0].total.axes]
            heads = [v for v in self.heads if v not in groups]
            with b.parallel(product(extents(heads)), steps * bands) as task:
                at = dict(zip(heads, b.unflattened(task, extents(heads))))
                self._clear_sums_by_key()
                with b.loops(groups) as group:
                    self._pack_keys(at | group)
                    with b.loop(bands) as band:
                        self._band(at | group, band * self.height)
                self._store(self.by_key, at, self.key, 0, self.key.extent, self._padded_keys)
        else:
            tasks = (*extents(self.heads), bands)
            with b.parallel(product(tasks), steps, grain=bands) as task:
                *place, band = b.unflattened(task, tasks)
                at = dict(zip(self.heads, place))
                with b.once_for(task // bands):
                    self._pack_keys(at)
                self._band(at, band * self.height)
        sizes = " x ".join(str(v.extent) for v in (self.row, self.key, self.dots[0].depth))
        products = len(self.dots + self.by_row + self.by_key)
        return b.finish("attention", f"{sizes}, {products} products in bands of {self.height}")

    @property
    def _padded_keys(self) -> Index:
        return round_up(self.key.extent, self.summing.mr)

    def _clear_sums_by_key(self) -> None:
        for x in self.by_key:
            size = self._padded_keys * round_up(x.feature.extent, self.summing.nr)
            with self.b.loop(size // self.lanes) as i:
                self.b.store_whole(x.sums, i * self.lanes, const(0, f32), self.lanes)

    def _pack_keys(self, at: Place) -> None:
        for dot in self.dots:
            self._pack(substitute(dot.right, at), dot.depth, self.key, self.scoring.nr, dot.keys)
        for x in self.by_row:
            self._pack(substitute(x.operand, at), self.key, x.feature, self.summing.nr, x.packed)

    def _pack(self, value: Node, k_axis: Var, n_axis: Var, nr: int, into: Buffer) -> None:
        with self.b.loop(ceil_div(n_axis.extent, nr)) as panel:
            base = panel * nr * k_axis.extent
            pack_panel(self.b, value, k_axis, n_axis, panel * nr, nr, into, base, self.lanes)

    def _band(self, at: Place, top: Index) -> None:
        b, row = self.b, self.row
        band = _Band(at, top, b.bind(minimum(self.height, row.extent - top), 1, self.height))
        padded = b.placeholder(b.bind(ceil_div(band.rows, self.scoring.mr)) * self.scoring.mr)
        for dot in self.dots:
            left = substitute(dot.left, {**at, row: minimum(top + padded, row.extent - 1)})
            pack_rows(b, left, [padded, dot.depth], dot.rows, self.lanes)
        for x in self.by_key:
            i = b.placeholder(band.rows)
            operand = substitute(x.operand, {**at, row: top + i})
            self._pack(operand, i, x.feature, self.summing.nr, x.packed)
        first_draw = self._draw(band)
        end = b.bind(self._visible_keys(band), 0, self.key.extent)
        is_one_block = coords.at_most(self.key.extent, self.width) or self.statistics
        # One block is always visited, so that the sums are written even if there is no key.
        with b.loop(1 if is_one_block else maximum(ceil_div(end, self.width), 1)) as number:
            first = number * self.width
            count = end if is_one_block else b.bind(minimum(self.width, end - first), 0)
            block = Block(number, first, count)
            self._score(band, block)
            self._weigh(band, block, first_draw)
            self._add_to_sums(band, block)
        self._store(self.by_row, at, row, top, band.rows, self.height)

    def _draw(self, band: _Band) -> Index:
        """Fill `mask` with whole blocks of draws. Returns where in it the band's begin."""
        if not (twister := self.twister):
            return 0
        b, corner = self.b, {**band.at, self.row: band.top, self.key: 0}
        start = b.bind(coords.substitute(twister.drawn.position, corner), 0)
        first, lead = b.bind(start // BLOCK), b.bind(start % BLOCK)
        with b.loop(b.bind(ceil_div(lead + band.rows * self.key.extent, BLOCK))) as i:
            twister.move_to(first + i)
            twister.store(self.mask, i * BLOCK)
        return lead

    def _visible_keys(self, band: _Band) -> Index:
        """How many keys count: under a causal mask, whole tiles up to the last row's limit."""
        for score in find(Apply, self.node):
            limit = last_visible_key(score, self.row, self.key)
            terms = [*self.weights, *(x.term for x in self.statistics if x.combiner is Op.ADD)]
            peaks = [x for x in self.statistics if x.combiner is not Op.ADD]
            is_idle = all(x.combiner is Op.MAX and x.term is score for x in peaks)
            if limit is not None and is_idle and all(_vanishes(x, score) for x in terms):
                last = coords.substitute(limit, {**band.at, self.row: band.top + band.rows - 1})
                return minimum(round_up(maximum(last + 1, 1), self.summing.mr), self.key.extent)
        return self.key.extent

    def _score(self, band: _Band, block: Block) -> None:
        for dot, scores in zip(self.dots, self.bands):
            factors, into = (dot.rows, dot.keys), (scores, self.stride)
            store_scores(self.b, self.scoring, dot.depth, factors, into, band.rows, block)

    def _weigh(self, band: _Band, block: Block, first_draw: Index) -> None:
        """Replace the dot products by the weights. Each statistic leaves its terms for the next."""
        b = self.b
        with b.loop(band.rows) as i:
            at = {**band.at, self.row: band.top + i}
            stored: dict[Node, tuple[Buffer, Index]] = {
                dot.total: (buffer, i * self.stride) for dot, buffer in zip(self.dots, self.bands)
            }
            if self.twister:
                start = first_draw + i * self.key.extent + block.first
                stored[self.twister.drawn] = self.mask, start
            known: dict[Node, Node] = {}

            def evaluated(node: Node, j: Index) -> Node:
                reads = {x: load(buffer, start + j) for x, (buffer, start) in stored.items()}
                return b.hold(substitute(node, {**at, self.key: block.first + j, **known, **reads}))

            for total, terms in zip(self.statistics, self.terms):
                combine, neutral = (
                    functools.partial(apply, total.combiner),
                    identity(total.combiner, f32),
                )
                cell = b.cell(neutral, self.lanes)
                for j in b.vectors(block.count, self.lanes):
                    b.store(terms, j, term := evaluated(total.term, j))
                    b.set(cell, combine(b.get(cell), select(inside(tail_of(j)), term, neutral)))
                known[total], stored[total.term] = b.across_lanes(combine, cell), (terms, 0)
                for target in (x for x, value in self.results.items() if value is total):
                    b.store(target.buffer, coords.substitute(target.offset, at), known[total])
            for j in b.vectors(block.count, self.lanes):
                for weight, into in zip([evaluated(x, j) for x in self.weights], self.bands):
                    b.store(into, i * self.stride + j, weight)

    def _add_to_sums(self, band: _Band, block: Block) -> None:
        rows = _Axis(0, band.rows, self.stride)
        keys = _Axis(block.first, block.count, 1)
        self._add(self.by_row, rows, self.height, keys, self.key.extent, block.number)
        self._add(self.by_key, keys, self._padded_keys, rows, band.rows, k_block=1)

    def _add(
        self, sums: list[_Sum], m: _Axis, sum_rows: Index, k: _Axis, depth: Index, k_block: Index
    ) -> None:
        """sums[m] += weights[m, k] @ operand[k], in panels of `sum_rows` and of `depth` rows."""
        b, tile = self.b, self.summing
        j, column = b.placeholder(k.length), b.placeholder(tile.nr)
        for x in sums:
            weights = self.bands[self.weights.index(x.weight)]
            panels = ceil_div(x.feature.extent, tile.nr)
            with b.loop(panels) as panel, b.loop(ceil_div(m.length, tile.mr)) as t:
                corner = t * tile.mr * m.stride + j * k.stride
                left = [load(weights, corner + i * m.stride) for i in range(tile.mr)]
                right = load(x.packed, (panel * depth + k.first + j) * tile.nr + column)
                totals = microkernel(b, tile, left, right, column, [j])
                offset = (panel * sum_rows + m.first + t * tile.mr) * tile.nr
                store_accumulators(b, totals, x.sums, offset, tile.nr, k_block)

    def _store(
        self, sums: list[_Sum], at: Place, along: Var, first: Index, count: Index, length: Index
    ) -> None:
        """Store `count` rows of each of `sums`, whose panels are `length` rows long."""
        b, nr = self.b, self.summing.nr
        for x in sums:
            with b.loop(count) as i, b.loop(ceil_div(x.feature.extent, nr)) as panel:
                for j in range(0, nr, self.lanes):
                    with b.vector(panel * nr + j, self.lanes, x.feature.extent) as column:
                        value = b.load_whole(x.sums, (panel * length + i) * nr + j, self.lanes)
                        place = {**at, along: first + i, x.feature: column}
                        b.store(x.target.buffer, coords.substitute(x.target.offset, place), value)


def _vanishes(node: Node, score: Node) -> bool:
    """Whether `node` is zero where `score` is -inf, as long as all else is finite."""
    match node:
        case Apply(_, Op.EXP, (Apply(_, Op.SUB, (x, _)),)):
            return x is score
        case Apply(_, Op.MUL, pair):
            return any(_vanishes(x, score) for x in pair)
        case Apply(_, Op.DIV, (x, _)) | Apply(_, Op.SELECT, (_, Const(bits=0), x)):
            return _vanishes(x, score)
    return False
