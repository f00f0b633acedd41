"""Stable sorts of a row's keys: by counting if they are few, or else by digits.

Both leave the keys where they are, and arrange items of 64 bits that end in a key's position.
"""

from __future__ import annotations

from stridewise.coords import Index, ceil_div, minimum
from stridewise.coords.loops import estimate
from stridewise.dtypes import i32, i64, u64
from stridewise.ir.nests import Buffer, load
from stridewise.ir.scalar import Node, Op, const, index_value, select
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Cell, first_of
from stridewise.schedules.cpu.sorting.keys import (
    BUCKETS,
    DIGIT,
    Keys,
    Order,
    bit_length,
    bucket,
    digit,
    distance,
    read,
    shifted,
)

_SHORT_VECTORS = 20
"""Up to this many vectors of keys, comparing all pairs is quicker than sorting by digits."""
_AHEAD = 16
"""How far to prefetch in a bucket. The chip's own prefetcher cannot follow so many."""


def sorted_order(b: KernelBuilder, keys: Keys, size: Index) -> Order:
    """Sort the first `size` keys."""
    half = keys.length + keys.lanes
    items, start = b.scratch(u64, 2 * half), b.cell(const(0, i64))
    position_bits = b.hold(bit_length(index_value(keys.length) | 1).to(u64))
    is_short = index_value(size) <= _SHORT_VECTORS * keys.lanes
    with b.when(is_short):
        _sort_by_counting(b, keys, size, items)
    with b.when(~is_short):
        keys.pad(size)
        falls = keys.fold(
            Op.ADD, size, lambda i: (keys.vector(i + 1) < keys.vector(i)).to(keys.word)
        ).to(i64)
        # Keys that never fall are in order already, and keys that always do are in reverse.
        is_reversed = falls.eq(index_value(size - 1))
        is_monotonic = b.hold(falls.eq(0) | is_reversed)
        with b.when(is_monotonic):
            for i in b.vectors(size, keys.lanes):
                position = select(is_reversed, index_value(size - 1 - i), index_value(i))
                b.store_whole(items, first_of(i), position.to(u64), keys.lanes)
        with b.when(~is_monotonic):
            _sort_by_digits(b, keys, size, items, start, position_bits)
    first = b.locate(b.get(start), 0, half)
    return lambda rank: _position(load(items, first + rank), position_bits)


def _position(item: Node, bits: Node) -> Node:
    return (item & (const(1, u64) << bits) - 1).to(i64)


def _sort_by_counting(b: KernelBuilder, keys: Keys, size: Index, items: Buffer) -> None:
    """A key's rank is the number of lesser keys, and of equal ones before it."""
    dtype, ranks = keys.dtype, b.scratch(keys.dtype, (_SHORT_VECTORS + 2) * keys.lanes)
    width = keys.lanes * (2 if estimate(keys.length) > keys.lanes else 1)
    with b.loop(ceil_div(size, width)) as i:
        start, lane = i * width, b.lanes(0, width)
        own = b.load_whole(keys.buffer, start, width, lane)
        rank = b.cell(index_value(start).to(dtype), width)
        with b.loop(start) as j:
            b.set(rank, b.get(rank) - (own < keys.at(j)).to(dtype))
        with b.loop(b.bind(minimum(width, size - start), 1)) as j:
            other, is_before = keys.at(start + j), index_value(j, i32) < index_value(lane, i32)
            b.set(rank, b.get(rank) + ((other < own) | other.eq(own) & is_before).to(dtype))
        with b.loop(size, start + width) as j:
            b.set(rank, b.get(rank) + (keys.at(j) < own).to(dtype))
        b.store_whole(ranks, start, b.get(rank), width)
    with b.loop(size) as i:
        b.store(items, keys.position(read(b, ranks, i)), index_value(i).to(u64))


def _sort_by_digits(
    b: KernelBuilder, keys: Keys, size: Index, items: Buffer, start: Cell, position_bits: Node
) -> None:
    """A radix sort of the distances from the least key, which skips the digits that never vary.

    Each pass moves the items to the other half of their buffer. Above its position, an item holds
    as many of the digits to come as fit.
    """
    half, least = keys.length + keys.lanes, keys.fold(Op.MIN, size, keys.vector)
    varying = keys.fold(Op.OR, size, lambda i: distance(keys.vector(i), least)).to(u64)

    def item(key: Node, low: Node, position: Node) -> Node:
        digits = shifted(distance(key, least).to(u64), low)
        return digits << (position_bits & 63) | position.to(u64)

    for i in b.vectors(size, keys.lanes):
        first = item(keys.vector(first_of(i)), const(0, u64), index_value(i))
        b.store_whole(items, first_of(i), first, keys.lanes)
    held_until = b.cell(64 - position_bits)
    with b.loop(keys.dtype.bits // DIGIT) as number:
        low = index_value(number * DIGIT).to(u64)
        with b.when((varying >> low & BUCKETS - 1).ne(0)):
            source = b.locate(b.get(start), 0, half)
            with b.when(b.get(held_until) < low + DIGIT):
                b.set(held_until, low + 64 - position_bits)
                with b.loop(size) as i:
                    position = _position(read(b, items, source + i), position_bits)
                    key = keys.at(keys.position(position))
                    b.store(items, source + i, item(key, low, position))
            shift = b.hold(low + 64 - b.get(held_until))
            _distribute(b, keys, size, items, source, half - source, shift)
            b.set(start, index_value(half - source))


def _distribute(
    b: KernelBuilder,
    keys: Keys,
    size: Index,
    items: Buffer,
    source: Index,
    target: Index,
    shift: Node,
) -> None:
    """Move the items at `source` to `target`, in the order of the digit that is `shift` bits up."""
    counts, earlier = keys.new_counts(), keys.scratch(keys.word)
    # Counting also numbers the items of each bucket. If moving did, its loads would have to wait
    # for its stores.
    with b.loop(size) as i:
        own = bucket(b, digit(read(b, items, source + i), shift))
        b.store(earlier, i, count := read(b, counts, own))
        b.store(counts, own, count + 1)
    total = b.cell(const(0, keys.word))
    with b.loop(BUCKETS) as i:
        before, count = b.get(total), read(b, counts, i)
        b.store(counts, i, before)
        b.set(total, before + count)
    with b.loop(size) as i:
        item = read(b, items, source + i)
        place = keys.position(read(b, counts, bucket(b, digit(item, shift))) + read(b, earlier, i))
        b.store(items, target + place, item)
        b.prefetch(items, target + place + _AHEAD)
