"""Rotated weights, which a program reads through a product that undoes their rotation.

That product never runs. A contraction that multiplies in int8 rotates its other factor instead,
a gather rotates only the rows that it takes, and any other reader gets a weight in f32.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from stridewise.coords import Var
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, rewrite, substitute
from stridewise.ir.stages import Element, Graph, Lookup, Reduce, Stage, Weight, lookup, reduce
from stridewise.passes.stages.constants import can_evaluate, evaluate, new_weight
from stridewise.passes.stages.contraction import factors, find_contraction
from stridewise.support.debug_hooks import compiler_pass
from stridewise.weights.rotation import is_rotation, rotation


class Rotated(NamedTuple):
    """A stage whose last axis runs along blocks, each of which is `stored` times a rotation."""

    stage: Stage
    stored: Stage
    """The weight as it is stored, over the same axes."""

    @property
    def block(self) -> int:
        return self.stage.axes[-1].bounds[1] + 1


def find_rotated(graph: Graph) -> dict[Value, Rotated]:
    found = {}
    for stage in graph.stages:
        match stage.value, factors(stage.value):
            case Reduce(_, (j,)), (stored, Element(_, Weight() as matrix, (Var() as i, last))):
                is_in_place = last is j and i is stage.at[-1] and i not in stored.variables
                if is_in_place and can_evaluate(stored) and is_rotation(matrix.data):
                    value = substitute(stored, {j: i})
                    found[stage.tensor] = Rotated(stage, replace(stage, value=value))
    return found


@compiler_pass
def undo_rotations(graph: Graph) -> Graph:
    """Serve the readers of rotated weights that `round_factors` has left."""
    rotated = find_rotated(graph)
    plain: dict[Value, Node] = {}

    def widened(node: Node) -> Node | None:
        if not (isinstance(node, Element) and node.tensor in rotated):
            return None
        stage, stored = weight = rotated[node.tensor]
        if node.tensor not in plain:
            data = evaluate(stored.value, stage.axes) @ rotation(weight.block).T
            plain[node.tensor] = new_weight(data.reshape(stage.tensor.shape), stage.at)
        return replace(stage, value=plain[node.tensor]).element(node.at)

    def served(stage: Stage) -> Stage:
        value = stage.value
        if not find_contraction(stage):  # One that looks up its matrices reads each many times.
            value = rewrite(value, lambda node: _gathered(node, rotated))
        return replace(stage, value=rewrite(value, widened))

    return graph.with_stages(map(served, graph.stages)) if rotated else graph


def _gathered(node: Node, rotated: Mapping[Value, Rotated]) -> Node | None:
    """A gather from a rotated weight, as the rotation of a gather of what is stored."""
    match node:
        case Lookup(_, row, position, Element(_, tensor, at) as read) if tensor in rotated:
            total = rotated[tensor].stage.element(at)
            assert isinstance(total, Reduce)
            stored, matrix = total.term.children
            if not read.checks and row not in matrix.variables:
                return reduce(total.axes, Op.ADD, lookup(row, position, stored) * matrix)
    return None
