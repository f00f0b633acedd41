"""Unrolling the loops that are short, for a target on which repeating a part costs much."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.coords import MAX_SIZE, Chain
from stridewise.ir.builder import Builder
from stridewise.ir.joining import joined
from stridewise.ir.loops import copied
from stridewise.ir.program import Constant, Loop, Operation, Program, Value
from stridewise.ir.rebuild import rebuild
from stridewise.support.debug_hooks import compiler_pass


@compiler_pass
def unroll_loops(program: Program, most: int) -> Program:
    """Replace each loop with a fixed count of at most `most` by its iterations."""
    if program.signature.in_place:  # Only a program of one part can update an input in place.
        most = MAX_SIZE

    def rule(b: Builder, op: Operation) -> Sequence[Value] | None:
        # A size that a fallback determines can have only one value.
        if isinstance(op, Loop) and isinstance(op.count, int) and not op.body.calls:
            return _unrolled(b, op, op.count) if op.count <= most else None
        return None

    return rebuild(program, rule)


def _unrolled(b: Builder, loop: Loop, count: int) -> list[Value]:
    body, (state, sequences, captured) = loop.body, loop.split(loop.operands)
    values: dict[Value, Value] = {}
    b.weights |= body.weights
    b.operations += copied((op for op in body.operations if isinstance(op, Constant)), values)
    made: dict[int, list[Value]] = {}
    for i in loop.order(count):
        rows = [b.view(x, Chain(x.shape).const_dim(0, i)) for x in sequences]
        values.update(zip(body.inputs, (*state, *rows, *captured)))
        b.operations += copied((x for x in body.operations if not isinstance(x, Constant)), values)
        made[i] = [values[x] for x in body.results]
        state = made[i][: loop.carried]

    def stacked(position: int) -> Value:
        whole, rows = loop.results[position], (made[i][position] for i in range(count))
        pieces = [b.view(x, Chain(x.shape).add_dim(0, 1)) for x in rows]
        return joined(b, pieces, 0) if pieces else b.full(whole.shape, 0, whole.dtype)

    return [*state, *map(stacked, range(loop.carried, len(loop.results)))]
