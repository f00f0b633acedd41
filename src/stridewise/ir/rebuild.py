"""Rewriting a program one operation at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from stridewise.ir.builder import Builder
from stridewise.ir.program import Cond, Operation, Program, Value

Rule = Callable[[Builder, Operation], Sequence[Value] | None]


def rebuild(program: Program, rule: Rule) -> Program:
    """Offer each operation, in branches too, to `rule`, which builds its results or declines."""
    builder = Builder()
    values: dict[Value, Value] = {}
    for original in program.operations:
        operation, builder.origin = original.reading(values), original.origin
        if isinstance(operation, Cond):
            if_true, if_false = (rebuild(branch, rule) for branch in operation.branches)
            operation = replace(operation, branches=(if_true, if_false))
        results = rule(builder, operation)
        values.update(
            zip(operation.results, builder.add(operation) if results is None else results)
        )
    results = tuple(values.get(x, x) for x in program.results)
    return replace(program, results=results).with_operations(builder.operations, builder.weights)
