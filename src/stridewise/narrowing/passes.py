"""Narrowing: a program with the same interface and results, that computes in 32 bits.

What must stay 64-bit is marked `on_host`: guards, scalar floats, and converting the inputs and the
results. It comes before and after the rest, so a target gets one part with no 64-bit type.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from stridewise.coords import MAX_SIZE, Index, Var, variables
from stridewise.ir.program import Cond, Constant, Loop, Operation, Program, Value
from stridewise.ir.ranges import Range
from stridewise.narrowing.analysis import Analysis
from stridewise.narrowing.floats import narrow_floats
from stridewise.narrowing.guards import with_promises
from stridewise.narrowing.integers import narrow_integers
from stridewise.narrowing.policies import KEEP, Narrow, Promises
from stridewise.narrowing.sizes import narrow_sizes
from stridewise.runtime.report import NarrowingReport
from stridewise.support.debug_hooks import compiler_pass


class Narrowed(NamedTuple):
    program: Program
    report: tuple[NarrowingReport, ...]


@compiler_pass
def narrow(program: Program, policy: Narrow, promises: Promises = ()) -> Narrowed:
    """Narrow `program`. Its constants should be folded first, so that they are rounded once."""
    program, promised = with_promises(program, promises)
    if policy == KEEP and not promised:
        return Narrowed(program, ())
    stages = _Stages(policy, program)
    program = stages.run(program, promised)
    conditions = (*program.signature.conditions, *stages.conditions.items())
    program = replace(program, signature=replace(program.signature, conditions=conditions))
    return Narrowed(program, tuple(dict.fromkeys(stages.entries)))


class _Stages:
    def __init__(self, policy: Narrow, program: Program) -> None:
        self._policy = policy
        sizes = (size for x in program.inputs for size in x.shape)
        self._settled = frozenset[Var]().union(*map(variables, sizes))
        self.conditions: dict[Index, str] = {}
        self.entries: list[NarrowingReport] = []

    def run(self, program: Program, given: Mapping[Value, Range]) -> Program:
        policy = self._policy
        program, given = self._in_regions(program, given)
        if (policy.scalar_floats, policy.float_tensors) != ("keep", "keep"):
            program, entries = narrow_floats(program, policy)
            self.entries += entries
        if policy.sizes != "keep":
            program, conditions, entries = narrow_sizes(program, self._settled)
            self.conditions |= conditions
            self.entries += entries
        if policy.int_tensors != "keep":
            program, entries = narrow_integers(program, policy, given)
            self.entries += entries
        return _in_turns(program)

    def _in_regions(
        self, program: Program, given: Mapping[Value, Range]
    ) -> tuple[Program, Mapping[Value, Range]]:
        """Narrow each op's regions, and note their results' ranges before that hides them."""
        if not any(op.regions for op in program.operations):
            return program, given
        analysis, known, operations = Analysis(program, given, MAX_SIZE), dict(given), []
        for op in program.operations:
            if isinstance(op, Cond):
                held = [analysis[x] for x in op.operands[1:]]
                a, b = (self.run(x, dict(zip(x.inputs, held))) for x in op.branches)
                op = replace(op, branches=(a, b))
                known |= {x: analysis[x] for x in op.results}
            elif isinstance(op, Loop):  # The first state's range says nothing of a later one's.
                pairs = [*zip(op.body.inputs, op.operands)][op.carried :]
                op = replace(op, body=self.run(op.body, {x: analysis[y] for x, y in pairs}))
            operations.append(op)
        return replace(program, operations=tuple(operations)), known


def _in_turns(program: Program) -> Program:
    """`program` in an order in which the host and the device take as few turns as they can."""
    made: dict[Value, int] = {}
    turns: dict[Operation, int] = {}
    first = 0  # Even turns are the host's. Nothing moves past a fallback, a branch or a loop.
    for op in program.operations:
        if op.cuts_program:
            turn = first = (max(turns.values(), default=0) + 2) // 2 * 2
        else:
            turn = max([first, *(made.get(x, 0) for x in op.operands)])
            is_hosts_turn = turn % 2 == 0
            if is_hosts_turn != op.on_host and not isinstance(op, Constant):
                turn += 1
        turns[op] = turn
        made |= dict.fromkeys(op.results, turn)
    return replace(program, operations=tuple(sorted(turns, key=turns.__getitem__)))
