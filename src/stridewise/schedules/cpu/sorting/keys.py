"""A row of keys in scratch, and the passes over it that sorting and selecting share."""

from __future__ import annotations

from collections.abc import Callable

from stridewise.coords import Index, Var, bounds, ceil_div
from stridewise.dtypes import DType, Kind, f64, i32, i64, u64
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import Node, Op, apply, const, substitute
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Cell, first_of
from stridewise.schedules.cpu.chip import Chip

DIGIT = 8
"""The bits of a digit. With more, its buckets would not stay in the first-level cache."""
BUCKETS = 1 << DIGIT

Order = Callable[[Index], Node]
"""Gives the position of the key that has a rank."""


class Keys:
    def __init__(self, b: KernelBuilder, along: Var, key: Node, chip: Chip) -> None:
        key = _signed(key)
        self._b, self.dtype = b, key.dtype
        self.length, self.lanes = along.extent, chip.lanes(key.dtype)
        self.word = i32 if bounds(self.length)[1] < 1 << 31 else i64
        """A type that holds any position."""
        self.buffer = self.scratch(key.dtype)
        for i in b.vectors(self.length, self.lanes):
            b.store_whole(self.buffer, first_of(i), substitute(key, {along: i}), self.lanes)

    def scratch(self, dtype: DType) -> Buffer:
        """An element for each key, and room for vectors that overhang the last."""
        return self._b.scratch(dtype, self.length + 2 * self.lanes)

    def position(self, value: Node) -> Index:
        return self._b.locate(value.to(i64), 0, self.length)

    def at(self, i: Index) -> Node:
        return read(self._b, self.buffer, i)

    def vector(self, start: Index) -> Node:
        return self._b.load_whole(self.buffer, start, self.lanes)

    def pad(self, size: Index) -> None:
        """Repeat the last of `size` keys, so that a vector that overhangs them finds no new one."""
        self._b.store_whole(self.buffer, size, self.at(size - 1), self.lanes)

    def fold(self, combiner: Op, size: Index, term: Callable[[Index], Node]) -> Node:
        """Combine a `term` for the start of each vector of `size` keys, which are padded."""
        b = self._b
        total = b.cell(term(0), self.lanes)
        with b.loop(ceil_div(size, self.lanes), 1) as i:
            b.set(total, apply(combiner, b.get(total), term(i * self.lanes)))
        return across(b, combiner, total)

    def new_counts(self) -> Buffer:
        """A zero for each value of a digit."""
        b, counts = self._b, self._b.scratch(self.word, BUCKETS)
        with b.loop(BUCKETS // self.lanes) as i:
            b.store_whole(counts, i * self.lanes, const(0, self.word), self.lanes)
        return counts


def _signed(key: Node) -> Node:
    """An i32 or i64 in the same order as `key`. Those are what vectors compare."""
    if key.dtype.bits < 32:
        return key.to(i32)
    dtype = DType(Kind.INT, key.dtype.bits)
    return key if key.dtype == dtype else key.bitcast(dtype) ^ dtype.extremes[0]


def read(b: KernelBuilder, buffer: Buffer, offset: Index) -> Node:
    """An element as it is here and now. A `Load` might be reused after a store."""
    return b.load_whole(buffer, offset, 1)


def across(b: KernelBuilder, combiner: Op, cell: Cell) -> Node:
    return b.across_lanes(lambda x, y: apply(combiner, x, y), cell)


def distance(key: Node, least: Node) -> Node:
    return (key - least).bitcast(DType(Kind.UINT, key.dtype.bits))


def bit_length(x: Node) -> Node:
    """How many bits a positive integer has. Past 53 it may be one too many."""
    return (x.to(f64).bitcast(u64) >> 52).to(i64) - 1022


def shifted(x: Node, count: Node) -> Node:
    """`x >> count`, for a count below the width. The mask spares the check of that."""
    return x >> (count.to(x.dtype) & x.dtype.bits - 1)


def digit(x: Node, shift: Node) -> Node:
    return shifted(x, shift).to(i64) & BUCKETS - 1


def bucket(b: KernelBuilder, digit: Node) -> Index:
    return b.locate(digit, 0, BUCKETS - 1)
