"""Drops the keys that cannot have a wanted rank, so that few are left to sort."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from stridewise.coords import Index, ceil_div, minimum, round_up
from stridewise.dtypes import i64, u64
from stridewise.ir.scalar import Node, Op, apply, as_index, const, identity, index_value, select
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Cell, first_of
from stridewise.schedules.cpu.sorting.keys import (
    BUCKETS,
    DIGIT,
    Keys,
    Order,
    across,
    bit_length,
    bucket,
    digit,
    distance,
    read,
)
from stridewise.schedules.cpu.sorting.orders import sorted_order

_FEW = 64
"""This many keys are sorted sooner than their number is reduced."""
_LEAST_GROUP = 8


def selected_order(b: KernelBuilder, keys: Keys, first: Node, count: Index) -> Order:
    """The order of the `count` ranks from `first` on, which it numbers from zero."""
    left = _Candidates(b, keys, first)
    needed = as_index(first + index_value(count))
    if isinstance(needed, int):
        left.drop_beyond(needed)
    before = b.cell(const(-1, i64))
    with b.loop(keys.dtype.bits // DIGIT):
        size = keys.position(b.get(left.size))
        is_many = (index_value(size) > _FEW) & (index_value(size) > index_value(2 * count))
        with b.when(is_many), b.when(b.get(before).ne(index_value(size))):
            b.set(before, index_value(size))
            left.keep_buckets(size, count)
    order = sorted_order(b, keys, keys.position(b.get(left.size)))

    def position(rank: Index) -> Node:
        candidate = order(keys.position(b.get(left.first) + index_value(rank)))
        return read(b, left.positions, keys.position(candidate))

    return position


class _Candidates:
    """The first `size` keys, with their positions in the row, and the `first` wanted rank."""

    def __init__(self, b: KernelBuilder, keys: Keys, first: Node) -> None:
        self._b, self._keys = b, keys
        self.size, self.first = b.cell(index_value(keys.length)), b.cell(first)
        self.positions = keys.scratch(keys.word)
        for i in b.vectors(keys.length, keys.lanes):
            b.store_whole(self.positions, first_of(i), index_value(i).to(keys.word), keys.lanes)

    def drop_beyond(self, needed: int) -> None:
        """Deal the keys into `needed` groups. No wanted key exceeds the least of every group."""
        b, keys, lanes = self._b, self._keys, self._keys.lanes
        groups, lowest = round_up(needed, lanes), identity(Op.MAX, keys.dtype)
        with b.when(index_value(_LEAST_GROUP * groups) <= index_value(keys.length)):
            limits = b.cell(lowest + 1, lanes)  # So that one less does not wrap.
            with b.loop(groups // lanes) as group:
                least = b.cell(identity(Op.MIN, keys.dtype), lanes)
                with b.loop(keys.length // groups) as i:
                    vector = keys.vector(i * groups + group * lanes)
                    b.set(least, apply(Op.MIN, b.get(least), vector))
                b.set(limits, apply(Op.MAX, b.get(limits), b.get(least)))
            limit = across(b, Op.MAX, limits)
            bound, kept = b.cell(limit), b.cell(const(0, i64))
            with b.loop(ceil_div(keys.length, lanes)) as i:
                is_kept = functools.partial(operator.ge, b.get(bound))
                with b.when(across(b, Op.OR, b.cell(is_kept(keys.vector(i * lanes)), lanes))):
                    size = b.bind(minimum(lanes, keys.length - i * lanes), 1)
                    self._keep(i * lanes, size, is_kept, kept)
                    # Once enough are kept, a key that ties with the limit comes after them all.
                    b.set(bound, select(b.get(kept) < needed, limit, limit - 1))
            b.set(self.size, b.get(kept))

    def keep_buckets(self, size: Index, count: Index) -> None:
        """Count the keys by their leading digit, and keep the buckets that have wanted ranks."""
        b, keys = self._b, self._keys
        keys.pad(size)
        least, most = (keys.fold(op, size, keys.vector) for op in (Op.MIN, Op.MAX))
        shift = b.hold(apply(Op.MAX, bit_length(distance(most, least)) - DIGIT, 0))

        def leading(key: Node) -> Node:
            return digit(distance(key, least), shift)

        counts = keys.new_counts()
        with b.loop(size) as i:
            own = bucket(b, leading(keys.at(i)))
            b.store(counts, own, read(b, counts, own) + 1)
        first = b.get(self.first)
        total, dropped, low, high, kept = (b.cell(const(0, i64)) for _ in range(5))
        with b.loop(BUCKETS) as i:
            b.set(total, so_far := b.hold(b.get(total) + read(b, counts, i).to(i64)))
            b.set(dropped, select(so_far <= first, so_far, b.get(dropped)))
            b.set(low, b.get(low) + (so_far <= first).to(i64))
            b.set(high, b.get(high) + (so_far < first + index_value(count)).to(i64))
        start, span = b.get(low), (b.get(high) - b.get(low)).to(u64)
        self._keep(0, size, lambda key: distance(leading(key), start) <= span, kept)
        b.set(self.size, b.get(kept))
        b.set(self.first, first - b.get(dropped))

    def _keep(self, start: Index, size: Index, is_kept: Callable[[Node], Node], kept: Cell) -> None:
        """Move those of `size` candidates that pass to behind the `kept` ones, with no branch."""
        b, keys = self._b, self._keys
        with b.loop(size) as i:
            key, place = keys.at(start + i), keys.position(b.get(kept))
            b.store(self.positions, place, read(b, self.positions, start + i))
            b.store(keys.buffer, place, key)
            b.set(kept, b.get(kept) + is_kept(key).to(i64))
