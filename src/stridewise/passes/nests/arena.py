"""The arena: where intermediates live, and where threads must wait for each other."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from stridewise.coords import Index, maximum, round_up
from stridewise.coords.loops import estimate
from stridewise.ir.nests import Launch
from stridewise.ir.program import Value
from stridewise.support.debug_hooks import record


@dataclass(frozen=True)
class Arena:
    offsets: dict[Value, Index]
    size: Index
    """Both are expressions in the size symbols, so memory follows the sizes of each call."""
    waits: list[bool]
    """For each launch, whether it needs a barrier first, because of a RAW, WAR or WAW hazard."""


def plan_arena(launches: Sequence[Launch], outside: Collection[Value], alignment: int) -> Arena:
    """Tensors whose lifetimes do not overlap share a slot, which fits the largest of them."""
    last_use = {tensor: launch for launch in launches for tensor in launch.tensors}
    slots: dict[Value, int] = {}
    sizes: list[Index] = []
    free: list[int] = []  # The latest first, as it is the likeliest to be in cache.
    for launch in launches:
        for written in (x for x in launch.begun if x not in outside):
            size = round_up(written.size * written.dtype.itemsize, alignment)
            slot = min(free, key=lambda i: abs(estimate(sizes[i] - size)), default=len(sizes))
            if free:
                free.remove(slot)
                sizes[slot] = maximum(sizes[slot], size)
            else:
                sizes.append(size)
            slots[written] = slot
        free[:0] = [slots[x] for x in launch.tensors if x in slots and last_use[x] is launch]
    starts = list(accumulate(sizes, initial=0))
    offsets = {tensor: starts[slot] for tensor, slot in slots.items()}
    waits = _barriers(launches, slots)
    arena = Arena(offsets, starts[-1], waits)
    record(arena, tuple(launches))
    return arena


def _barriers(launches: Sequence[Launch], slots: Mapping[Value, int]) -> list[bool]:
    written: set[Hashable] = set()
    touched: set[Hashable] = set()
    waits = []
    for launch in launches:
        sides = launch.written, launch.tensors[len(launch.written) :]
        targets, sources = ({slots.get(x, x) for x in side} for side in sides)
        overwrites = not (launch.continues or touched.isdisjoint(targets))
        waits.append(overwrites or not written.isdisjoint(sources))
        if waits[-1]:
            written, touched = set(), set()
        written |= targets
        touched |= targets | sources
    return waits
