"""Rewriting a program one operation at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from stridewise.ir.builder import Builder
from stridewise.ir.program import Operation, Program, Value

Rule = Callable[[Builder, Operation], Sequence[Value] | None]


def rebuild(program: Program, rule: Rule) -> Program:
    """Offer each operation, in regions too, to `rule`, which builds its results or declines."""
    builder = Builder()
    values: dict[Value, Value] = {}
    for original in program.operations:
        operation = original.reading(values).with_regions(lambda region: rebuild(region, rule))
        builder.origin = operation.origin
        made = rule(builder, operation)
        values.update(zip(operation.results, builder.add(operation) if made is None else made))
    results = tuple(values.get(x, x) for x in program.results)
    return replace(program, results=results).with_operations(builder.operations, builder.weights)
