"""Replaces a constant table of positions by a formula, where it advances at an even rate.

The tables of a resize are such, and a schedule can see the pattern in a formula.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from stridewise.coords import Index, Var, clamp
from stridewise.dtypes import Array
from stridewise.ir.scalar import Node, index_value, rewrite
from stridewise.ir.stages import Element, Graph, Lookup, Stage, find, is_map, lookup
from stridewise.passes.stages.constants import can_evaluate, evaluate
from stridewise.support.debug_hooks import compiler_pass

_LONGEST_PERIOD = 16


@compiler_pass
def fit_progressions(graph: Graph) -> Graph:
    return graph.with_stages(map(_with_formulas, graph.stages))


def _with_formulas(stage: Stage) -> Stage:
    if not (find(Lookup, stage.value) and is_map(stage.value)):
        return stage
    return replace(stage, value=rewrite(stage.value, _fitted))


def _fitted(node: Node) -> Node | None:
    """Only a position within rows needs a formula: any other holds for a whole vector."""
    if not isinstance(node, Lookup) or len(node.position.variables) != 1:
        return None
    is_in_rows = any(x.at[-1:] == (node.variable,) for x in find(Element, node.body))
    if not (is_in_rows and can_evaluate(node.position)):
        return None
    (loop,) = node.position.variables
    low, high = node.variable.bounds
    formula = _formula(np.clip(evaluate(node.position, [loop]), low, high).astype(np.int64), loop)
    return None if formula is None else lookup(node.variable, index_value(formula), node.body)


def _formula(table: Array, loop: Var) -> Index | None:
    """`table` as `(rise * loop + start) // period`, held between its least and greatest values."""
    least, most = int(table.min()), int(table.max())
    steps = np.arange(table.size)
    (free,) = np.nonzero((table > least) & (table < most))
    for period in range(1, min(_LONGEST_PERIOD, free.size // 2) + 1):
        rise = int(table[free[period]] - table[free[0]])
        start = int((period * table[free] - rise * free).max())
        if np.array_equal(np.clip((rise * steps + start) // period, least, most), table):
            return clamp((rise * loop + start) // period, least, most)
    return None
