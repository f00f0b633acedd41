"""Choosing the order of each intermediate tensor's dimensions in memory, for the whole graph.

A contraction puts its N axes innermost, since that is where its vectors run. So do rounded
rows, and what is multiplied in bf16, with their K. Everything else follows what it reads. So a
convolutional network turns channels-last at its first layer and stays that way, and attention hands
its heads on in the order they arrived, with no transposes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stridewise.coords import Index, Shape, Var, flatten, stride
from stridewise.coords.expr import rejoin
from stridewise.coords.loops import estimate, loop_variables, step_length, trip_count
from stridewise.dtypes import bf16
from stridewise.ir import scalar
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node
from stridewise.ir.stages import (
    Attend,
    Banded,
    Element,
    Graph,
    Reduce,
    Rounded,
    Scattered,
    Stage,
    Weight,
    find,
    is_map,
)
from stridewise.passes.stages.attention import score_product
from stridewise.passes.stages.axes import split_axes
from stridewise.passes.stages.contraction import find_contraction, is_constant

_MANY_READS = 16


def _paired_dimension(stage: Stage) -> tuple[Value, int] | None:
    """A bf16 tensor that `stage` multiplies by weights, and the dimension to take pairs along."""
    contraction = find_contraction(stage)
    if not (contraction and is_constant(contraction.right)):
        return None
    depth = max(contraction.k_axes, key=lambda v: estimate(v.extent))
    for read in find(Element, contraction.left):
        for dim, index in enumerate(read.at):
            if read.dtype == bf16 and stride(index, depth) == 1:
                return read.tensor, dim
    return None


class Layouts:
    """Weights, inputs and outputs are row-major, unless they are among those with `strides`."""

    def __init__(self, graph: Graph, strides: Mapping[Value, Shape]) -> None:
        self._strides = strides
        self._orders: dict[Value, list[int]] = {}
        self.stages: list[Stage] = []
        """The graph's stages, and the transposed copies that some of them read."""
        stages = [*map(split_axes, graph.stages)]
        self._paired = dict(filter(None, map(_paired_dimension, stages)))
        for stage in stages:
            if isinstance(stage.value, Banded):
                self._choose_for_bands(stage.value)
            elif stage.tensor not in graph.outputs:
                self._orders[stage.tensor] = self._choose(stage)
            self.stages += self._with_copies(stage)

    def offset(self, tensor: Value, at: Sequence[Index]) -> Index:
        if tensor in self._strides:
            return rejoin(sum(i * step for i, step in zip(at, self._strides[tensor])))
        order = self._orders.get(tensor, range(len(at)))
        return flatten([at[dim] for dim in order], tuple(tensor.shape[dim] for dim in order))

    def _with_copies(self, stage: Stage) -> list[Stage]:
        """Transpose what is read often and with a stride, such as a depthwise layer's filters."""
        offset, copies = self.offset(stage.tensor, stage.at), []
        if not stage.axes or find_contraction(stage) or find(Attend, stage.value):
            return [stage]
        inner = min(stage.axes, key=lambda v: step_length(offset, v))
        # A softmax of a transposed argument would gather or scatter every element. But a scatter
        # must go on reading its base, to be made in place.
        transposes_badly = not (is_map(stage.value) or isinstance(stage.value, Scattered))
        for read in find(Element, stage.value):
            source, dims = read.tensor, [i for i, at in enumerate(read.at) if at is inner]
            if isinstance(source, Weight) or len(dims) != 1:
                continue  # Schedules repack weights ahead of time.
            is_reused = trip_count(set(stage.axes) - read.variables) >= _MANY_READS
            is_small = estimate(source.size) <= trip_count(read.variables)
            crosses = source in self._strides and read.at == stage.at and transposes_badly
            is_worth = is_small and (is_reused or crosses)
            if is_worth and step_length(self.offset(source, read.at), inner) > 1:
                copy = Value(source.dtype, source.shape)
                self._orders[copy] = sorted(range(len(read.at)), key=dims.__contains__)
                axes, at = Stage.over(copy)
                copies.append(Stage(copy, axes, at, Element(read.dtype, source, at), stage.origins))
                reads = [x for x in find(Element, stage.value) if x.tensor is source]
                moved = {x: Element(x.dtype, copy, x.at) for x in ([read] if is_reused else reads)}
                stage = replace(stage, value=scalar.substitute(stage.value, moved))
        return [*copies, stage]

    def _choose(self, stage: Stage) -> list[int]:
        """The dimensions of the stage's tensor, from the outermost to the innermost."""
        leader: Node = stage.value
        columns: set[Var] = set()
        if stage.tensor in self._paired:
            columns = set(loop_variables(stage.at[self._paired[stage.tensor]]))
        if contraction := find_contraction(stage):
            leader, columns = contraction.left, set(contraction.n_axes)
        if isinstance(stage.value, Rounded):
            columns = {stage.value.along}
        for attend in find(Attend, stage.value):
            if scores := score_product(attend):
                leader, columns = scores[1], set(stage.axes) - attend.score.variables
        return self._following(leader, stage.at, columns)

    def _choose_for_bands(self, node: Banded) -> None:
        """Each result follows the queries or the keys, with its features innermost."""
        scores = find(Reduce, node)[0]
        features = set(node.loops[node.loops.index(node.key) + 1 :])
        for target in find(Element, *node.targets):
            self._orders[target.tensor] = self._following(scores, target.at, features)

    def _following(self, leader: Node, at: Sequence[Index], columns: set[Var]) -> list[int]:
        """The dimensions of `at` in the order that `leader` reads them, and then the columns."""
        dimensions = [loop_variables(index) for index in at]
        steps = self._steps(leader, set[Var]().union(*dimensions) - columns)

        def nesting(dim: int) -> tuple[bool, int]:
            if not dimensions[dim].isdisjoint(columns):
                return True, 0
            return False, -min((steps.get(v, 0) for v in dimensions[dim]), default=0)

        return sorted(range(len(dimensions)), key=nesting)

    def _steps(self, leader: Node, axes: set[Var]) -> dict[Var, int]:
        """How far each axis moves in the main tensor that `leader` reads, if one spans them all."""
        reads = [x for x in find(Element, leader) if x.variables >= axes]
        if not reads:
            return {}
        read = max(reads, key=lambda x: (not isinstance(x.tensor, Weight), estimate(x.tensor.size)))
        offset = self.offset(read.tensor, read.at)
        return {v: step_length(offset, v) for v in axes}
