"""Unrolling the loops that are short, for a target on which repeating a part costs much."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from stridewise.coords import MAX_SIZE, Chain
from stridewise.ir.builder import Builder
from stridewise.ir.loops import copied
from stridewise.ir.program import Constant, Loop, Operation, Program, Value
from stridewise.ir.rebuild import rebuild
from stridewise.ir.scalar import Node, select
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
    stacked = (
        _stack(b, [made[i][j] for i in range(count)]) if count else b.full(x.shape, 0, x.dtype)
        for j, x in itertools.islice(enumerate(loop.results), loop.carried, None)
    )
    return [*state, *stacked]


def _stack(b: Builder, rows: Sequence[Value]) -> Value:
    """The halves are joined in turn, so a row is copied a logarithmic number of times."""
    if len(rows) == 1:
        return b.view(rows[0], Chain(rows[0].shape).add_dim(0, 1))
    middle = len(rows) // 2
    first, second = _stack(b, rows[:middle]), _stack(b, rows[middle:])
    first = b.view(first, Chain(first.shape).pad(0, 0, len(rows) - middle))
    second = b.view(second, Chain(second.shape).pad(0, middle, 0))

    def element(position: list[Node], x: Node, y: Node) -> Node:
        return select(position[0] < middle, x, y)

    return b.generate(first.shape, element, [first, second])
