"""Cutting a program at fallbacks, at branches, at loops and around the host, into whole parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from stridewise.coords import Var
from stridewise.dtypes import Array, Kind
from stridewise.ir.program import Call, Cond, Constant, Loop, Operation, Program, Value, View
from stridewise.signature import Signature

Piece: TypeAlias = Program | Call | Cond | Loop


def partition(program: Program) -> list[Piece]:
    """Programs and the ops between them, in order. Values keep their identity across parts.

    Each result is made as often as it is returned, so that the caller owns every one.
    """
    # Weights and views of them cost nothing, so every part that reads one repeats it.
    shared: list[Operation] = []
    weights: set[Value] = set()
    constants: dict[Value, Array] = {}
    cuts: list[Call | Cond | Loop | None] = []
    runs: list[list[Operation]] = [[]]
    for operation in program.operations:
        if isinstance(operation, Constant):
            constants[operation.results[0]] = program.weights[operation.name]
        if isinstance(operation, Constant | View) and weights.issuperset(operation.operands):
            shared.append(operation)
            weights.update(operation.results)
        elif isinstance(operation, Call | Cond | Loop):
            cuts.append(operation)
            runs.append([])
        elif runs[-1] and runs[-1][-1].on_host != operation.on_host:
            cuts.append(None)
            runs.append([operation])
        else:
            runs[-1].append(operation)
    if not cuts and all(x.dtype.kind is not Kind.COMPLEX for x in program.results):
        return [program]

    taken = (x for op in cuts if op for x in op.operands)
    snapshots = {x: np.array(constants[x]) for x in taken if x in constants}
    copied = [
        x
        for i, x in enumerate(program.results)
        if (x in program.inputs or x in program.results[:i]) and x.dtype.kind is not Kind.COMPLEX
    ]
    parts: list[Piece] = []
    needed = dict.fromkeys(program.results)
    hosted = [op for op in program.operations if op.on_host]
    inward = _order(program.inputs, ((op.operands, op.results) for op in hosted))
    outward = _order(program.results, ((op.results, op.operands) for op in hosted[::-1]))
    for run, cut in reversed(list(zip(runs, [*cuts, None]))):
        if cut:
            cut = _holding(cut, snapshots) if isinstance(cut, Call) else cut
            parts.append(cut)
            needed |= dict.fromkeys(cut.operands)
        made = weights.union(*(op.results for op in run))
        wanted = sorted((x for x in needed if x in made), key=outward)
        results = (*wanted, *(copied if run is runs[-1] else ()))
        part = replace(program, results=results).with_operations(shared + run)
        read = (*(x for op in part.operations for x in op.operands), *results)
        inputs = tuple(sorted(dict.fromkeys(x for x in read if x not in made), key=inward))
        if part.operations or results:
            signature = Signature.plain([x.name for x in inputs], len(results))
            parts.append(replace(part, inputs=inputs, signature=signature))
        needed = dict.fromkeys([*(x for x in needed if x not in made), *inputs])
    return parts[::-1]


def _order(
    ends: Sequence[Value], links: Iterable[tuple[Sequence[Value], Sequence[Value]]]
) -> Callable[[Value], tuple[int, int]]:
    """A sort key that orders the host's converted tensors like the arguments or results `ends`."""
    places = {x: (i, 0) for i, x in reversed([*enumerate(ends)])}
    last = len(ends), 0
    for known, linked in links:
        end, _ = min((places.get(x, last) for x in known), default=last)
        for x in linked:
            places.setdefault(x, (end, len(places)))
    return lambda x: places.get(x, last)


def _holding(call: Call, snapshots: Mapping[Value, Array]) -> Call:
    """`call` with its weights inside its function, so that no kernel has to copy them for it."""
    held, inner = [snapshots.get(x) for x in call.operands], call.function

    def function(arrays: Sequence[Array], sizes: dict[Var, int]) -> Sequence[Array]:
        given = iter(arrays)
        return inner([next(given) if x is None else x for x in held], sizes)

    operands = tuple(x for x in call.operands if x not in snapshots)
    return replace(call, operands=operands, function=function)
