"""Cutting a program at its fallbacks, into parts that compile whole."""

from __future__ import annotations

from stridewise.ir.program import Call, Constant, Operation, Program, Value, View
from stridewise.signature import Signature


def partition(program: Program) -> list[Program | Call]:
    """Programs and the calls between them, in order. Values keep their identity across parts."""
    calls = [op for op in program.operations if isinstance(op, Call)]
    if not calls:
        return [program]
    # Weights and views of them cost nothing, so every part that reads one repeats it.
    shared: list[Operation] = []
    weights: set[Value] = set()
    runs: list[list[Operation]] = [[]]
    for operation in program.operations:
        if isinstance(operation, Constant | View) and weights.issuperset(operation.operands):
            shared.append(operation)
            weights.update(operation.results)
        elif isinstance(operation, Call):
            runs.append([])
        else:
            runs[-1].append(operation)
    parts: list[Program | Call] = []
    needed = dict.fromkeys(program.results)
    for run, call in reversed(list(zip(runs, [*calls, None]))):
        if call:
            parts.append(call)
            needed |= dict.fromkeys(call.operands)
        made = weights.union(*(op.results for op in run))
        results = tuple(x for x in needed if x in made)
        body = Program((), (), results, program.signature).with_operations(shared + run).operations
        inputs = tuple(dict.fromkeys(x for op in body for x in op.operands if x not in made))
        if body:
            signature = Signature.plain([x.name for x in inputs], len(results))
            parts.append(Program(inputs, body, results, signature))
        needed = dict.fromkeys([*(x for x in needed if x not in made), *inputs])
    return parts[::-1]
