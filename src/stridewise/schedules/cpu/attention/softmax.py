"""The loop over blocks of keys, and the softmax between its two products."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, clamp, maximum, minimum
from stridewise.dtypes import boolean, f32
from stridewise.ir.nests import load
from stridewise.ir.scalar import Node, Op, apply, const, index_value, select, substitute
from stridewise.ir.stages import AttendToPart, inside
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Cell, first_of, tail_of
from stridewise.kernel.math.elementary import softmax_exp
from stridewise.kernel.words import bf16_pair
from stridewise.schedules.cpu.microkernel import store_result
from stridewise.schedules.heads import Heads, greater

BLOCK_KEYS = 256
_FEW_KEYS = 32
"""Among so few, looking for those that are hidden costs more than it saves."""

Place = Mapping[Var, Index]


@dataclass(frozen=True)
class Keys:
    first: Index
    count: Index

    @property
    def end(self) -> Index:
        return self.first + self.count


@dataclass(frozen=True)
class Queries:
    """Queries that have the same keys and values."""

    count: Index
    place: Callable[[Index], Place]
    """The coordinates of each."""
    keys: Keys
    """The keys that they attend to: all, or one part."""


@dataclass(frozen=True)
class Block:
    number: Index
    first: Index
    """Its first key."""
    count: Index


class OnlineSoftmax(ABC):
    is_paired = False
    """Whether the weights are stored as pairs of bf16."""

    def __init__(
        self, b: KernelBuilder, heads: Heads, lanes: int, rows: int, keys: int, features: Index
    ) -> None:
        """`rows`, `keys` and `features` are the sizes of a block, with its padding."""
        self.b, self.heads, self.lanes = b, heads, lanes
        self.block_keys, self.features = keys, features
        self.all_keys = Keys(0, heads.position.extent)
        self.mask = None if coords.at_most(heads.position.extent, _FEW_KEYS) else heads.added_mask()
        self.queries = b.scratch(f32, rows * heads.head_dim.extent)
        self.weights = b.scratch(f32, rows * keys)
        self.sums = b.scratch(f32, rows * features)
        self.peaks, self.new_peaks, self.totals = (b.scratch(f32, rows) for _ in range(3))

    @abstractmethod
    def score(self, queries: Queries, block: Block) -> None:
        """Fill `weights` with the products of the queries and the block's keys."""

    @abstractmethod
    def add_values(self, queries: Queries, block: Block) -> None:
        """Add the product of `weights` and the block's values to `sums`. The first starts them."""

    @abstractmethod
    def keys_needed(self, queries: Queries, mask: Node) -> tuple[Index, Index]:
        """The range of keys to visit. A NaN among those that `mask` hides must still spread."""

    def attend(self, queries: Queries) -> None:
        b, heads, last = self.b, self.heads, queries.place(queries.count - 1)
        keys, visible = queries.keys, heads.visible_keys(last, last[heads.row])
        begin, end = keys.first, b.bind(clamp(visible, keys.first, keys.end), high=keys.end)
        if self.mask:
            begin, end = self.keys_needed(queries, self.mask)
        is_one_block = coords.at_most(keys.count, self.block_keys)
        # One block is always visited, so that the sums are written even if there is no key.
        blocks = 1 if is_one_block else maximum(ceil_div(end - begin, self.block_keys), 1)
        with b.loop(blocks) as number:
            first = begin + number * self.block_keys
            block = Block(number, first, b.bind(minimum(self.block_keys, end - first), 0))
            self.score(queries, block)
            self._find_peaks(queries, block)
            self._weigh(queries, block)
            self.add_values(queries, block)
        self._store(queries)

    def visible_range(self, queries: Queries, mask: Node) -> tuple[Node, Node]:
        """The first key that `mask` shows to any of the queries, and the one after the last."""
        b, position, keys = self.b, self.heads.position, queries.keys
        none, all_keys = index_value(keys.first), index_value(keys.end)
        firsts, ends = b.cell(all_keys, self.lanes), b.cell(none, self.lanes)
        query = b.placeholder(queries.count)
        is_shared = query not in substitute(mask, queries.place(query)).variables
        for key in (keys.first + i for i in b.vectors(keys.count, self.lanes)):
            is_seen = b.cell(const(False, boolean), self.lanes)
            with b.loop(1 if is_shared else queries.count) as i:
                shown = substitute(mask, {**queries.place(i), position: key})
                b.set(is_seen, b.get(is_seen, key) | shown)
            counts = b.get(is_seen, key) & inside(tail_of(key))
            b.set(firsts, _least(b.get(firsts), select(counts, index_value(key), all_keys)))
            b.set(ends, select(counts, index_value(key + 1), b.get(ends)))
        end = b.hold(_most(b.across_lanes(_most, ends), index_value(keys.first + 1)))
        return b.hold(_least(b.across_lanes(_least, firsts), end - 1)), end

    def _find_peaks(self, queries: Queries, block: Block) -> None:
        """Finish the scores. This is a loop of its own, so that successive rows overlap in time."""
        b, heads, hidden = self.b, self.heads, const(-math.inf, f32)
        with b.loop(queries.count) as i:
            peak = b.cell(hidden, self.lanes)
            with b.when(index_value(block.number) > 0):
                b.set(peak, load(self.peaks, i))
            for key in b.vectors(block.count, self.lanes):
                offset = i * self.block_keys + key
                place = {**queries.place(i), heads.position: block.first + key}
                dot = load(self.weights, offset)
                score = b.hold(substitute(heads.score, {**place, heads.dot: dot}))
                b.store(self.weights, offset, score)
                b.set(peak, greater(select(inside(tail_of(key)), score, hidden), b.get(peak)))
            b.store(self.new_peaks, i, b.across_lanes(greater, peak))

    def _weigh(self, queries: Queries, block: Block) -> None:
        """Turn the scores into weights, and rescale what the earlier blocks summed."""
        b = self.b
        with b.loop(queries.count) as i:
            new_peak = b.hold(load(self.new_peaks, i))
            # While every score so far is -inf, subtracting their maximum would give NaN.
            shift = b.hold(select(new_peak.eq(-math.inf), 0, new_peak))
            lane_totals = self._exponentiate(i * self.block_keys, block.count, shift)
            total = b.cell(b.across_lanes(Node.__add__, lane_totals))
            with b.when(index_value(block.number) > 0):
                decay = b.hold(softmax_exp(load(self.peaks, i) - shift))
                b.set(total, b.get(total) + decay * load(self.totals, i))
                for feature in b.vectors(self.features, self.lanes):
                    offset = i * self.features + feature
                    b.store(self.sums, offset, load(self.sums, offset) * decay)
            b.store(self.totals, i, b.get(total))
            b.store(self.peaks, i, new_peak)

    def _exponentiate(self, start: Index, count: Index, shift: Node) -> Cell:
        """Replace a row's scores by their weights. Returns the total of each lane."""
        b, lanes, vectors = self.b, self.lanes, 2 if self.is_paired else 1
        totals = b.cell(const(0, f32), lanes)
        for key in b.vectors(count, vectors * lanes):
            weight = softmax_exp(load(self.weights, start + key) - shift)
            weight = b.hold(select(inside(tail_of(key)), weight, 0))
            parts = [
                b.shuffle(weight, weight, range(i * lanes, (i + 1) * lanes)) for i in range(vectors)
            ]
            stored = bf16_pair(*parts) if self.is_paired else parts[0]
            b.store_whole(self.weights, start + first_of(key) // vectors, stored, lanes)
            b.set(totals, sum(parts, b.get(totals)))
        return totals

    def _store(self, queries: Queries) -> None:
        b, heads = self.b, self.heads
        with b.loop(queries.count) as i:
            total = b.hold(load(self.totals, i))
            if isinstance(heads.attend, AttendToPart):
                scale: Node = const(1, f32)
                statistics = zip(heads.statistics(queries.place(i)), (load(self.peaks, i), total))
                for offset, value in statistics:
                    b.store(heads.nest.buffers[0], offset, value)
            else:
                scale = heads.attend.scale(total)
            width = self.lanes if heads.feature in heads.nest.axes else 1
            for feature in b.vectors(heads.feature.extent, width):
                result = b.hold(load(self.sums, i * self.features + feature) * scale)
                place = {**queries.place(i), heads.feature: feature}
                store_result(b, heads.nest, {heads.attend: result}, place)


def _least(a: Node, b: Node) -> Node:
    return apply(Op.MIN, a, b)


def _most(a: Node, b: Node) -> Node:
    return apply(Op.MAX, a, b)
