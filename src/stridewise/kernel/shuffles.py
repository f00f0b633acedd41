"""Gathers whose pattern is known ahead of time, as a few plain loads and shuffles."""

from __future__ import annotations

from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Check, Index, unproved
from stridewise.coords.expr import terms
from stridewise.ir.nests import Load, load
from stridewise.ir.scalar import Node, const
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Lane


class Run(NamedTuple):
    """Consecutive elements that are loaded as one vector."""

    start: Index
    length: int
    checks: tuple[Check, ...]
    picks: dict[int, int]
    """Which of the elements goes to each of some lanes."""


def runs_of(read: Load, lane: Lane) -> list[Run] | None:
    """The runs that hold all that `read` gathers, if they are fewer than its lanes.

    A run lies between two elements that `read` takes, so it cannot leave the tensor.
    """
    if not isinstance(count := lane.end - lane.start, int):
        return None
    groups: dict[tuple[Index, tuple[Check, ...]], dict[int, int]] = {}
    for i in range(min(count, lane.count)):
        checks = unproved(read.checks, {lane: i})
        if not any(check.never_holds for check in checks):
            offset = coords.substitute(read.offset, {lane: i})
            fixed = terms(offset).get((), 0)
            groups.setdefault((offset - fixed, checks), {})[i] = fixed
    runs = []
    for (base, checks), places in groups.items():
        first, last = min(places.values()), max(places.values())
        length = min(lane.count, 1 << (last - first + 1).bit_length() - 1)
        while places:
            start = min(*places.values(), last + 1 - length)
            picks = {i: place - start for i, place in places.items() if place < start + length}
            places = {i: place for i, place in places.items() if i not in picks}
            runs.append(Run(base + start, length, checks, picks))
    return runs if len(runs) < lane.count else None


def shuffled(b: KernelBuilder, read: Load, lane: Lane, runs: list[Run]) -> Node:
    """The value of `read`, from its runs."""
    lanes = range(lane.count)
    result = b.get(b.cell(const(0, read.dtype), lane.count))
    for start, length, checks, picks in runs:
        part = load(read.buffer, start + b.lanes(0, length), checks)
        part = b.get(b.cell(part, max(length, 2)))
        part = b.shuffle(part, part, [picks.get(i, 0) for i in lanes])
        result = b.shuffle(result, part, [i + lane.count if i in picks else i for i in lanes])
    return b.get(b.cell(result, lane.count), lane)
