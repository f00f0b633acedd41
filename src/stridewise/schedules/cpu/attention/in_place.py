"""Attention's products for a query or two. Heads that share their keys read them together."""

from __future__ import annotations

import math

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, minimum
from stridewise.coords.loops import estimate, static_factor
from stridewise.dtypes import boolean, f32
from stridewise.ir.nests import Load, load
from stridewise.ir.scalar import Node, const, fma, index_value, select, substitute
from stridewise.ir.stages import Lookup, find, inside, outermost
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import tail_of
from stridewise.schedules.cpu.attention.softmax import (
    BLOCK_KEYS,
    Block,
    Keys,
    OnlineSoftmax,
    Place,
    Queries,
)
from stridewise.schedules.cpu.chip import CACHE_LINE, Chip
from stridewise.schedules.cpu.microkernel import store_accumulators, with_checks_outside
from stridewise.schedules.heads import Heads
from stridewise.schedules.operands import contiguous_reads, pack_rows, sums_of_lanes

FEWEST_KEYS_A_PART = 128
_FEW_QUERIES, _LARGEST_GROUP = 2, 8
_MOST_HEADS = 7
_MOST_VECTORS = 8
_UNROLLED = 16
_KEYS_AHEAD = 16


def has_few_queries(heads: Heads, chip: Chip) -> Node:
    if can_read_in_place(heads, chip):
        return index_value(heads.row.extent) <= most_rows_in_place(heads)
    return const(False, boolean)


def most_rows_in_place(heads: Heads) -> int:
    """The heads that share keys may have been merged into the rows, and still count as one query.

    That holds wherever the keys may be split, so that a text rounds alike whether they are or not.
    """
    rows, keys = heads.row.extent, heads.position.extent
    has_few_keys = coords.at_most(keys, FEWEST_KEYS_A_PART) or coords.at_most(keys, rows)
    group = 1 if heads.repeats or has_few_keys else static_factor(rows)
    return _FEW_QUERIES * (group if group <= _LARGEST_GROUP else 1)


def can_read_in_place(heads: Heads, chip: Chip) -> bool:
    """Whether the keys and the values lie in whole vectors."""
    lanes = chip.lanes(f32)

    def is_in_whole_vectors(value: Node, along: Var) -> bool:
        fits = isinstance(along.extent, int) and along.extent % lanes == 0
        return fits and contiguous_reads(value, along, lanes) == find(Load, value)

    pairs = (heads.key, heads.head_dim), (heads.value, heads.feature)
    return all(is_in_whole_vectors(*pair) for pair in pairs)


class InPlace(OnlineSoftmax):
    def __init__(self, b: KernelBuilder, heads: Heads, chip: Chip) -> None:
        lanes, self.repeat = chip.lanes(f32), (heads.repeats or [heads.row])[-1]
        self.group = max(n for n in range(1, _MOST_HEADS + 1) if self.repeat.extent % n == 0)
        """How many heads read the keys together."""
        vectors = estimate(heads.feature.extent) // lanes
        fitting = min((chip.vector_unit.registers - 1) // self.group - 1, _MOST_VECTORS)
        self.width = lanes * max(n for n in range(1, fitting + 1) if vectors % n == 0)
        """How many features of each head are summed at once."""
        keys = math.ceil(min(BLOCK_KEYS, coords.bounds(heads.position.extent)[1]) / lanes) * lanes
        super().__init__(b, heads, lanes, self.group, keys, heads.feature.extent)
        self.partial_sums = b.scratch(f32, self.group * lanes * lanes)

    def task(self, at: Place, top: Index, most_rows: int) -> None:
        """The task of a group's first head does the work of the others too."""
        b, heads = self.b, self.heads
        with b.loop(minimum(top + most_rows, heads.row.extent), top) as row:
            place = {**at, heads.row: row}
            head = place[self.repeat]
            with b.when(index_value(head % self.group) <= 0):
                self.attend_together(place, head // self.group * self.group, self.all_keys)

    def attend_together(self, at: Place, first: Index, keys: Keys) -> None:
        """The group that begins at `first`."""
        queries = Queries(self.group, lambda i: {**at, self.repeat: first + i}, keys)
        i = self.b.placeholder(self.group)
        query = substitute(self.heads.query, queries.place(i))
        pack_rows(self.b, query, [i, self.heads.head_dim], self.queries, self.lanes)
        self.attend(queries)

    def keys_needed(self, queries: Queries, mask: Node) -> tuple[Index, Index]:
        """Only hidden keys at the ends are skipped, so a look at two mostly spares the search."""
        b, heads, position, keys = self.b, self.heads, self.heads.position, queries.keys
        lookups = [x for x in (heads.key, heads.value) if isinstance(x, Lookup)]
        if len(lookups) < 2 or any(position in x.body.variables for x in lookups):
            return keys.first, keys.end
        bounds = [b.cell(index_value(x)) for x in (keys.first, keys.end)]
        with b.when(index_value(keys.count) > 0):
            ends = ({**queries.place(0), position: x} for x in (keys.first, keys.end - 1))
            first_is_shown, last_is_shown = (substitute(mask, x) for x in ends)
            with b.when(~(first_is_shown & last_is_shown)):
                entries = [*dict.fromkeys(x.position for x in lookups)]
                for cell, bound in zip(bounds, self._without_padding(queries, mask, entries)):
                    b.set(cell, bound)
        begin, end = (b.locate(b.get(x), keys.first, keys.end) for x in bounds)
        return begin, end

    def _without_padding(self, queries: Queries, mask: Node, entries: list[Node]) -> list[Node]:
        """Padding is one entry of a table, repeated. Its nearest copy stands for the others."""
        b, position, keys = self.b, self.heads.position, queries.keys
        first, after = self.visible_range(queries, mask)
        begin, end = (b.locate(x, keys.first, keys.end) for x in (first - 1, after + 1))
        differs = b.cell(const(False, boolean), self.lanes)
        for start, stop, nearest in (keys.first, begin, begin), (end, keys.end, end - 1):
            for key in b.vectors(b.bind(stop - start, 0, keys.count), self.lanes):
                for entry in entries:
                    own, other = (
                        substitute(entry, {**queries.place(0), position: i})
                        for i in (start + key, nearest)
                    )
                    b.set(differs, b.get(differs, key) | own.ne(other) & inside(tail_of(key)))
        needs_all = b.hold(b.across_lanes(Node.__or__, differs))
        ends = (keys.first, begin), (keys.end, end)
        return [select(needs_all, *map(index_value, pair)) for pair in ends]

    def score(self, queries: Queries, block: Block) -> None:
        """Each key has a vector of partial sums. Those of `lanes` keys are summed together."""
        b, heads, lanes, k = self.b, self.heads, self.lanes, self.heads.head_dim
        with b.loop(ceil_div(block.count, lanes)) as vector:
            with b.loop(lanes) as j:
                key = block.first + vector * lanes + j
                self._prefetch(queries, key + _KEYS_AHEAD)
                row = with_checks_outside(b, self._of_key(heads.key, queries, key), k)
                sums = [b.cell(const(0, f32), lanes) for _ in range(self.group)]
                for d in b.vectors(k.extent, lanes, _UNROLLED):
                    part = b.hold(substitute(row, {k: d}))
                    for i, cell in enumerate(sums):
                        b.set(cell, fma(load(self.queries, i * k.extent + d), part, b.get(cell)))
                for i, cell in enumerate(sums):
                    b.store_whole(self.partial_sums, (i * lanes + j) * lanes, b.get(cell), lanes)
            with b.loop(self.group) as head:
                offsets = ((head * lanes + j) * lanes for j in range(lanes))
                square = [b.load_whole(self.partial_sums, x, lanes) for x in offsets]
                place = head * self.block_keys + vector * lanes
                b.store_whole(self.weights, place, sums_of_lanes(b, square), lanes)

    def add_values(self, queries: Queries, block: Block) -> None:
        b, lanes, feature = self.b, self.lanes, self.heads.feature
        columns, zero = range(0, self.width, lanes), const(0, f32)
        with b.loop(feature.extent // self.width) as panel:
            sums = [[b.cell(zero, lanes) for _ in columns] for _ in range(self.group)]
            with b.loop(block.count) as key:
                value = self._of_key(self.heads.value, queries, block.first + key)
                row = with_checks_outside(b, value, feature)
                for j, cells in zip(columns, zip(*sums)):
                    part = b.hold(
                        substitute(row, {feature: b.lanes(panel * self.width + j, lanes)})
                    )
                    for i, cell in enumerate(cells):
                        weight = load(self.weights, i * self.block_keys + key)
                        b.set(cell, fma(weight, part, b.get(cell)))
            store_accumulators(b, sums, self.sums, panel * self.width, self.features, block.number)

    def _of_key(self, value: Node, queries: Queries, key: Index) -> Node:
        """`value` at a key, or at the last. A table that says where it lies is read here."""
        position = self.heads.position
        value = substitute(value, {**queries.place(0), position: minimum(key, position.extent - 1)})
        if isinstance(value, Lookup) and self.b.can_emit(value.position):
            slot = self.b.locate(value.position, value.variable.low, value.variable.high)
            return substitute(value.body, {value.variable: slot})
        return value

    def _prefetch(self, queries: Queries, key: Index) -> None:
        """A key-value cache does not fit in the processor's caches."""
        heads = self.heads
        for value, along in (heads.key, heads.head_dim), (heads.value, heads.feature):
            for read in outermost(Load, self._of_key(value, queries, key)):
                for first in range(0, estimate(along.extent), CACHE_LINE // read.dtype.itemsize):
                    self.b.prefetch(read.buffer, coords.substitute(read.offset, {along: first}))
