"""Dealing a plan's steps out to threads, for `driver.ll` to run.

The steps between two barriers make a phase. It has a team, which is as large as its work warrants,
and each member has a share of every step's units. A share is cut into slices that halve in length.
The early ones make claims rare, and the late ones leave something small to steal.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

_MOST_SLICES = 31
"""Of one share. The driver has five bits for their number."""
_MOST_HALVINGS = 12
_PHASE_WORDS = 4


class SizedStep(NamedTuple):
    """A `Step` at one set of sizes."""

    waits: bool
    units: int
    grain: int
    least: int
    cost: float
    """Roughly how many threads it has enough work for."""
    words: int
    """Its length in the driver's table of steps."""

    @property
    def useful_threads(self) -> int:
        """The cost is too low for a kernel such as a sort, and then its own `least` decides."""
        return min(max(int(self.cost), self.units // self.least, 1), self.units)


class Slice(NamedTuple):
    step: int
    """Where it is in the table of steps, counted from the start of the phase."""
    begin: int
    end: int


Shares: TypeAlias = tuple[tuple[Slice, ...], ...]
"""The slices of each member of a team."""


class Phase(NamedTuple):
    start: int
    """Its place in the table of steps."""
    shares: Shares


def alone(steps: Sequence[SizedStep]) -> Phase:
    """All the steps, for a thread that needs no barriers."""
    return Phase(0, (tuple(Slice(at, 0, step.units) for at, step in _placed(steps)),))


def phases(steps: Sequence[SizedStep], threads: int) -> Iterator[Phase]:
    barriers = [i for i, step in enumerate(steps) if step.waits or not i]
    start = 0
    for first, last in itertools.pairwise([*barriers, len(steps)]):
        group = tuple(steps[first:last])
        yield from (Phase(start, shares) for shares in _dealt(group, threads))
        start += sum(step.words for step in group)


def table(steps: Sequence[SizedStep], threads: int) -> list[int]:
    """The driver's `%Phase`s: one for working alone, a team's, and an end. Their slices follow."""
    together = list(phases(steps, threads)) if threads > 1 else []
    if all(len(phase.shares) == 1 for phase in together):
        together = []
    every = [alone(steps), *together]
    headers: list[int] = []
    slices: list[int] = []
    places: dict[int, tuple[int, int, int]] = {}  # Equal layers have the same shares.
    for start, shares in every:
        if id(shares) not in places:
            length = max(map(len, shares))
            places[id(shares)] = _PHASE_WORDS * (len(every) + 1) + len(slices), len(shares), length
            for share in shares:
                slices += itertools.chain(*share, *[Slice(0, 0, 0)] * (length - len(share)))
        headers += start, *places[id(shares)]
    return [*headers, *[0] * _PHASE_WORDS, *slices]


@functools.lru_cache(maxsize=256)
def _dealt(steps: tuple[SizedStep, ...], threads: int) -> tuple[Shares, ...]:
    """Steps that may run at once, as one phase or, if they have too many slices, as several."""
    if not (placed := list(_placed(steps))):
        return ()
    wanted = [step.useful_threads for _, step in placed]
    paid_for = int(sum(step.cost for _, step in placed))
    team = min(max(*wanted, paid_for), sum(wanted), threads)
    if team == 1:
        return (alone(steps).shares,)
    done: list[Shares] = []
    shares: Shares = ((),) * team
    turn = 0  # Small steps go to the members in turn.
    for (at, step), count in zip(placed, wanted):
        count = min(count, team)
        edges = itertools.pairwise(step.units * i // count for i in range(count + 1))
        own = [_slices(at, step, *x) for x in edges] + [()] * (team - count)
        if count < team:
            own, turn = own[-turn:] + own[:-turn], (turn + count) % team
        if any(len(x) + len(y) > _MOST_SLICES for x, y in zip(shares, own)):
            done.append(shares)
            shares = ((),) * team
        shares = tuple(x + y for x, y in zip(shares, own))
    return *done, shares


def _slices(at: int, step: SizedStep, begin: int, end: int) -> tuple[Slice, ...]:
    """Each takes half of the rest, down to the step's least, and whole grains while it can."""
    cuts = [begin]
    while end - cuts[-1] > step.least and len(cuts) <= _MOST_HALVINGS:
        reach = cuts[-1] + max((end - cuts[-1]) // 2, step.least)
        whole = reach - reach % step.grain
        cuts.append(whole if whole > cuts[-1] else reach)
    return tuple(Slice(at, *x) for x in itertools.pairwise([*cuts, end]))


def _placed(steps: Sequence[SizedStep]) -> Iterator[tuple[int, SizedStep]]:
    """The steps that have units, each after its place in the table."""
    places = itertools.accumulate((step.words for step in steps), initial=0)
    return ((at, step) for at, step in zip(places, steps) if step.units > 0)
