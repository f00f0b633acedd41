"""Building a `Loop` from a function that builds one iteration."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from stridewise.ir.builder import Builder
from stridewise.ir.program import Loop, Operation, Program, Structured, Value, sources
from stridewise.signature import Signature

Iteration = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
"""From the state and a row of each sequence to the next state, and then the rows to stack."""


def build_loop(
    b: Builder,
    initial: Sequence[Value],
    sequences: Sequence[Value],
    iteration: Iteration,
    reverse: bool = False,
) -> tuple[Value, ...]:
    """The last state, and then the stacked rows. `iteration` may read any tensor of `b`."""
    state = [Value(x.dtype, x.shape) for x in initial]
    rows = [Value(x.dtype, x.shape[1:]) for x in sequences]
    start, origin = len(b.operations), b.origin
    results = tuple(iteration(state, rows))
    b.origin, own = origin, b.operations[start:]
    del b.operations[start:]

    # The body makes its weights itself, so that they are folded, rounded and packed like any other.
    needed = sources(own, [*results, *(x for op in own if op.has_effects for x in op.operands)])
    weights = _from_weights(b.operations)
    needed = sources(weights, needed)
    operations = [op for op in (*weights, *own) if op.has_effects or needed & set(op.results)]
    made = {*state, *rows, *(x for op in operations for x in op.results)}
    read = (*(x for op in operations for x in op.operands), *results)
    captured = [x for x in dict.fromkeys(read) if x not in made]

    inputs = (*state, *rows, *captured)
    inner = {x: Value(x.dtype, x.shape, x.name) for x in inputs}
    operations = copied(operations, inner)
    signature = Signature.plain([f"arg{i}" for i in range(len(inputs))], len(results))
    body = Program(tuple(inner[x] for x in inputs), (), tuple(inner[x] for x in results), signature)
    last = (Value(x.dtype, x.shape) for x in initial)
    stacked = (Value(x.dtype, (sequences[0].shape[0], *x.shape)) for x in results[len(initial) :])
    loop = Loop(
        (*initial, *sequences, *captured),
        (*last, *stacked),
        body.with_operations(operations, b.weights),
        len(initial),
        len(sequences),
        reverse,
    )
    return b.add(loop)


def copied(operations: Iterable[Operation], values: dict[Value, Value]) -> list[Operation]:
    """`operations` with new results. `values` replaces their operands, and learns the results."""
    copies = []
    for op in operations:
        results = tuple(Value(x.dtype, x.shape) for x in op.results)
        copies.append(replace(op.reading(values), results=results))
        values.update(zip(op.results, results))
    return copies


def _from_weights(operations: Sequence[Operation]) -> list[Operation]:
    """The operations that need no input, but for products, which may be too large to fold."""
    found: list[Operation] = []
    made: set[Value] = set()
    for op in operations:
        is_product = isinstance(op, Structured) and op.reduced and len(op.inputs) > 1
        if made.issuperset(op.operands) and not (op.cuts_program or op.has_effects or is_product):
            found.append(op)
            made.update(op.results)
    return found
