"""Multi-buffering: the copies, barriers and waits that keep overlapping iterations apart.

All three follow from lifetimes. An iteration holds a buffer from the round in which it first
writes it to the round in which it last reads it, and the buffer gets a copy for each such round.
So the barrier that opens a round orders all that crosses rounds, and only phases that pass data on
within one round need another. If that falls between a buffer's last read and its next write, it
saves a copy.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from stridewise.coords import Index
from stridewise.ir.nests import Buffer
from stridewise.kernel import ir
from stridewise.kernel.ir import Phase, Pipeline


class _Use(NamedTuple):
    """What a phase does to workgroup buffers."""

    delay: int
    reads: set[Buffer]
    writes: set[Buffer]
    copies: set[Buffer]
    """The writes that are asynchronous."""


def multi_buffer(loop: Pipeline, sizes: Mapping[Buffer, int]) -> tuple[Pipeline, dict[Buffer, int]]:
    """The loop in round order and synchronized, and the new sizes of the buffers that it writes."""
    phases = loop.in_round_order()
    uses = [_use(loop.delay(phase), phase, sizes) for phase in phases]
    barriers = _barriers(uses)
    written = (x for x in sizes if any(x in use.writes for use in uses))
    counts = {x: copies_needed(x, uses, barriers) for x in written}
    starts = {x: loop.variable % count * sizes[x] for x, count in counts.items()}
    body: list[ir.Statement] = []
    for i, (phase, use) in enumerate(zip(phases, uses)):
        if i in barriers:
            following = min((j for j in barriers if j > i), default=len(uses))
            body += [*_wait(uses, i, following), ir.Barrier()]
        body.append(_moved(phase, starts))
        if use.copies:
            body.append(ir.Commit())
    return replace(loop, body=body), {x: count * sizes[x] for x, count in counts.items()}


def copies_needed(buffer: Buffer, uses: list[_Use], barriers: list[int]) -> int:
    times = [(use.delay, i) for i, use in enumerate(uses) if buffer in use.reads | use.writes]
    (first_round, first), (last_round, last) = min(times), max(times)
    is_freed_in_time = any(last < barrier <= first for barrier in barriers)
    return last_round - first_round + (0 if is_freed_in_time else 1)


def _use(delay: int, phase: Phase, shared: Mapping[Buffer, int]) -> _Use:
    inner = list(ir.statements(phase.body))
    reads, writes = (
        {s.buffer for s in inner if isinstance(s, kind) and s.buffer in shared}
        for kind in (ir.Read, ir.Write)
    )
    copies = {s.into for s in inner if isinstance(s, ir.Copy)}
    return _Use(delay, reads, writes | copies, copies)


def _barriers(uses: list[_Use]) -> list[int]:
    """The phases that must come just after a barrier."""
    barriers = [0] if any(use.writes for use in uses) else []
    for i, use in enumerate(uses):
        unordered = uses[max(barriers, default=0) : i]
        if any(
            other.writes & (use.reads | use.writes) or other.reads & use.writes
            for other in unordered
            if other.delay == use.delay  # Another iteration has another copy.
        ):
            barriers.append(i)
    return barriers


def _wait(uses: list[_Use], barrier: int, following: int) -> list[ir.Statement]:
    """The wait that lands what the phases between two barriers read, and no later batch."""

    def batches(rounds: int, position: int) -> int:
        """How many batches have been committed by that position of that round."""
        return sum(bool(x.copies) for x in uses * rounds + uses[:position])

    later = [
        batches(reader.delay, barrier) - batches(copier.delay, i + 1)
        for reader in uses[barrier:following]
        for i, copier in enumerate(uses)
        if copier.copies & reader.reads
    ]
    return [ir.Wait(min(later))] if later else []


def _moved(statement: ir.Statement, starts: Mapping[Buffer, Index]) -> ir.Statement:
    match statement:
        case ir.Read(index, buffer) | ir.Write(index, buffer) if buffer in starts:
            return replace(statement, index=index + starts[buffer])
        case ir.Copy(into=into, place=place):
            return replace(statement, place=place + starts[into])
        case ir.Block():
            return replace(statement, body=[_moved(x, starts) for x in statement.body])
    return statement
