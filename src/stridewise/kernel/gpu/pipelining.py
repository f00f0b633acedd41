"""Software pipelining: a loop of phases becomes a prologue, a steady state and an epilogue.

Round `r` runs each phase for iteration `r - delay`, if there is one. The three parts are that same
round over three ranges of `r`. In each, the prover drops the phases that have no iteration and the
guards of those that always have one, which leaves the steady state with no guard at all. What it
cannot settle stays guarded, so any trip count is right: also zero, or one known only at run time.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from stridewise.coords import Check, Index, Var, at_most, maximum, unproved
from stridewise.dtypes import boolean
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import const
from stridewise.kernel import ir
from stridewise.kernel.gpu.buffering import multi_buffer
from stridewise.kernel.gpu.renaming import copied, registers, renamed
from stridewise.kernel.ir import Cell, Phase, Pipeline, Register, Statement
from stridewise.support.debug_hooks import compiler_pass


@compiler_pass
def pipeline_loops(kernel: ir.Kernel) -> ir.Kernel:
    assert kernel.grid
    sizes = dict(kernel.grid.shared)

    def rewritten(body: list[Statement], repeats: bool) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, Pipeline):
                loop, grown = multi_buffer(statement, sizes)
                sizes.update(grown)
                yield from _expanded(loop, sizes)
                # The next run must not overwrite what this one's last rounds are reading.
                others = (x for x in body if x is not statement)
                if repeats and grown and not any(_synchronizes(x, sizes) for x in others):
                    yield ir.Barrier()
            elif isinstance(statement, ir.Block):
                inner = rewritten(statement.body, repeats or isinstance(statement, ir.Loop))
                yield replace(statement, body=list(inner))
            else:
                yield statement

    body = list(rewritten(kernel.body, False))
    return replace(kernel, body=body, grid=kernel.grid._replace(shared=tuple(sizes.items())))


def _synchronizes(statement: Statement, sizes: dict[Buffer, int]) -> bool:
    """Whether `statement` is sure to reach a barrier."""
    if isinstance(statement, Pipeline) and at_most(1, statement.variable.extent):
        return bool(multi_buffer(statement, sizes)[1])
    return isinstance(statement, ir.Barrier)


def _expanded(loop: Pipeline, shared: dict[Buffer, int]) -> Iterator[Statement]:
    loop, carried = _with_registers_carried(_merged(loop))
    yield from (ir.Set(cell, const(0, cell.dtype)) for cell in carried)
    count, fill = loop.variable.extent, max(map(loop.delay, loop.phases))
    for part, begin, end in (
        ("fill", 0, fill),
        ("steady", fill, count),
        ("drain", maximum(count, fill), count + fill),
    ):
        name = f"{loop.variable.name}_{part}"
        if end - begin == 1:
            yield from _round(loop, begin, name, shared)
        elif not at_most(end, begin):
            number = Var(name, begin, end - 1)
            yield ir.Loop(number, body=_round(loop, number, name, shared))


def _round(loop: Pipeline, number: Index, name: str, shared: dict[Buffer, int]) -> list[Statement]:
    body: list[Statement] = []
    for statement in copied(loop.body, name):
        if not isinstance(statement, Phase):
            body.append(statement)
            continue
        exists = Check(number - loop.delay(statement), loop.variable.extent)
        if not exists.never_holds:
            own = renamed(statement.body, {}, {loop.variable: exists.value})
            if unproved([exists]):
                guard = Register(boolean)
                own = [ir.InBounds(*exists, guard), ir.If(guard, body=own)]
            body += own
    # Rounds that only fill buffers have nothing to wait for.
    if any(isinstance(s, ir.Read) and s.buffer in shared for s in ir.statements(body)):
        return body
    return [s for s in body if not isinstance(s, ir.Barrier | ir.Wait)]


def _merged(loop: Pipeline) -> Pipeline:
    """Merge neighbouring phases of one iteration, so that they share their registers."""
    body: list[Statement] = []
    for statement in loop.body:
        match body[-1:], statement:
            case [Phase() as last], Phase() as phase if loop.delay(last) == loop.delay(phase):
                body[-1] = replace(last, body=last.body + phase.body)
            case _:
                body.append(statement)
    return replace(loop, body=body)


def _with_registers_carried(loop: Pipeline) -> tuple[Pipeline, list[Cell]]:
    """Pass registers from phase to phase in cells: one for each iteration that holds a value."""
    homes = {
        result: phase
        for phase in loop.phases
        for statement in phase.body
        if (result := getattr(statement, "result", None))
    }
    queues: dict[Register, list[Cell]] = {}  # The newest value first.
    bodies: dict[Phase, list[Statement]] = {}
    for phase in loop.phases:
        used = (x for statement in ir.statements(phase.body) for x in registers(statement))
        fetched: dict[Register, Register] = {}
        bodies[phase] = []
        for register in dict.fromkeys(x for x in used if homes.get(x, phase) is not phase):
            home = homes[register]
            comes_later = loop.body.index(home) > loop.body.index(phase)
            age = loop.delay(phase) - loop.delay(home) - comes_later
            assert age >= 0, "a phase runs before one whose result it uses"
            queue = queues.setdefault(register, [])
            queue += [Cell(register.dtype, register.lanes) for _ in range(age + 1 - len(queue))]
            fetched[register] = replace(register)
            bodies[phase].append(ir.Get(fetched[register], queue[age]))
        bodies[phase] += renamed(phase.body, fetched)

    body: list[Statement] = []
    for statement in loop.body:
        if isinstance(statement, Phase):
            own = {x: queue for x, queue in queues.items() if homes[x] is statement}
            for queue in own.values():  # Values age also in the rounds that make no new one.
                for older, newer in itertools.pairwise(reversed(queue)):
                    value = Register(newer.dtype, newer.lanes)
                    body += [ir.Get(value, newer), ir.Set(older, value)]
            stores = (ir.Set(queue[0], x) for x, queue in own.items())
            statement = replace(statement, body=[*bodies[statement], *stores])
        body.append(statement)
    return replace(loop, body=body), [cell for queue in queues.values() for cell in queue]
