"""Choosing the order of each intermediate tensor's dimensions in memory, for the whole graph.

A matrix product puts its columns innermost, since that is where its vectors run. Everything else
follows what it reads. So a convolutional network turns channels-last at its first layer and stays
that way, and attention hands its heads on in the order they arrived, with no transposes.
"""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.coords import Index, Var, flatten, substitute
from stridewise.ir.fused import Attend, Element, Graph, Stage, Weight, find, loop_variables, typical
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node
from stridewise.passes.attention import score_product
from stridewise.passes.axes import split_axes
from stridewise.passes.contraction import find_contraction


class Layouts:
    """Tensors that callers or weights supply, and those that callers get, are row-major."""

    def __init__(self, graph: Graph) -> None:
        self._orders: dict[Value, list[int]] = {}
        for stage in graph.stages:
            if stage.tensor not in graph.outputs:
                self._orders[stage.tensor] = self._choose(split_axes(stage))

    def offset(self, tensor: Value, at: Sequence[Index]) -> Index:
        order = self._orders.get(tensor, range(len(at)))
        return flatten([at[dim] for dim in order], tuple(tensor.shape[dim] for dim in order))

    def _choose(self, stage: Stage) -> list[int]:
        leader: Node = stage.value
        columns: set[Var] = set()
        if product := find_contraction(stage):
            leader, columns = product.left, set(product.columns)
        for attend in find(Attend, stage.value):
            if scores := score_product(attend):
                leader, columns = scores[1], set(stage.axes) - attend.score.variables
        dimensions = [loop_variables(index) for index in stage.at]
        steps = self._steps(leader, set(stage.axes) - columns)

        def depth(dim: int) -> tuple[bool, int]:
            if not dimensions[dim].isdisjoint(columns):
                return True, 0
            return False, -min((steps.get(v, 0) for v in dimensions[dim]), default=0)

        return sorted(range(len(dimensions)), key=depth)

    def _steps(self, leader: Node, axes: set[Var]) -> dict[Var, int]:
        """How far each axis moves in the main tensor that `leader` reads, if one spans them all."""
        reads = [x for x in find(Element, leader) if x.variables >= axes]
        if not reads:
            return {}
        read = max(reads, key=lambda x: (not isinstance(x.tensor, Weight), typical(x.tensor.size)))
        offset = self.offset(read.tensor, read.at)
        return {v: step_length(offset, v) for v in axes}


def step_length(offset: Index, loop: Var) -> int:
    """The typical distance between the addresses of a loop's first two steps."""
    origin = dict.fromkeys(loop_variables(offset), 0)
    return abs(typical(substitute(offset, origin | {loop: 1}) - substitute(offset, origin)))
