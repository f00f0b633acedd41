"""Attention in training: everything that is made from one score matrix, in a single stage.

`attention.py` fuses a softmax that has one reader. In training there are more. The forward pass
keeps each row's maximum and total, and the backward pass makes three gradients from two products.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from stridewise.coords import Index, Var, stride
from stridewise.coords.loops import estimate, extents, trip_count
from stridewise.dtypes import f32
from stridewise.ir.program import Value
from stridewise.ir.scalar import Apply, Node, Op, substitute
from stridewise.ir.stages import (
    Aggregate,
    Banded,
    Drawn,
    Element,
    Graph,
    Ordered,
    Reduce,
    Stage,
    find,
)
from stridewise.passes.stages.contraction import factors, is_constant
from stridewise.passes.stages.fuse import Dataflow
from stridewise.support.debug_hooks import compiler_pass

_DEEPEST = 512
"""Each thread packs a whole head, so longer products and wider values are left to the GEMM."""


@compiler_pass
def fuse_bands(graph: Graph) -> Graph:
    flow = Dataflow(graph)
    for stage in graph.stages:
        match stage.at:
            case (*_, Var() as row, Var() as key) if _is_dot(stage.value, row, key):
                region = stage.tensor in flow.stages and _Region(flow, stage, row, key)
                if region and region.grow() and (stages := region.fused()):
                    flow = Dataflow(graph.with_stages(stages))
    return flow.graph()


def _is_dot(node: Node, row: Var, key: Var) -> bool:
    """Whether `node` multiplies what each row has by what each key has."""
    if not isinstance(node, Reduce) or node.dtype != f32 or not (pair := factors(node)):
        return False
    is_split = any(key not in x.variables and row not in y.variables for x, y in (pair, pair[::-1]))
    return is_split and trip_count(node.axes) <= _DEEPEST and not any(map(is_constant, pair))


@dataclass
class _Region:
    """The stages that follow from a product, with their values written in that product's axes."""

    flow: Dataflow
    scores: Stage
    row: Var
    key: Var
    values: dict[Element, Node] = field(default_factory=dict)
    """What each member holds, by the place where it stores that."""
    wide: set[Value] = field(default_factory=set)
    """The members that have an element for each score. None of them will be stored."""
    sums: set[Value] = field(default_factory=set)
    """The members that are products of a wide one. The others are statistics of rows."""

    def grow(self) -> bool:
        """Take in all that reads a wide member. Returns False if something cannot be."""
        order = {tensor: i for i, tensor in enumerate(self.flow.stages)}
        waiting = {self.scores.tensor}
        while waiting:
            waiting.remove(tensor := min(waiting, key=order.__getitem__))
            if not self._take(self.flow.stages[tensor]):
                return False
            if tensor in self.wide:
                if not self.flow.readers[tensor]:  # It is a result.
                    return False
                waiting.update(self.flow.readers[tensor])
        return True

    def fused(self) -> list[Stage] | None:
        """The graph's stages with one for the region, unless that is no better."""
        members = {x.tensor for x in self.values}
        results = {
            target: value
            for target, value in self.values.items()
            if target.tensor in self.sums
            or not members.issuperset(self.flow.readers[target.tensor])
        }
        values = [*results.values()]
        is_plain_attention = len(results) == 1 and len(members - self.wide) > 1
        draws = find(Drawn, *values)
        if not self.sums or len(draws) > 1 or (is_plain_attention and not draws):
            return None
        groups = {frozenset(x.axes) for x in values if isinstance(x, Reduce) and self.row in x.axes}
        if len(groups) > 1 or not any(map(self._is_softmax_weight, find(Apply, *values))):
            return None
        features = (v for x in results for v in x.at if isinstance(v, Var))
        loops = tuple(dict.fromkeys((*self.scores.axes, *features)))
        node = Banded(f32, loops, tuple(results), tuple(values), self.row, self.key)
        stages = [self.flow.stages[x.tensor] for x in self.values]
        origins = tuple(dict.fromkeys(origin for x in stages for origin in x.origins))
        first = next(iter(results)).tensor
        fused = Stage(first, (), (0,) * len(first.shape), node, origins)
        return _in_place_of(members, fused, [*self.flow.stages.values()])

    def _take(self, stage: Stage) -> bool:
        reads = [x for x in find(Element, stage.value) if x.tensor in self.wide]
        at = reads[0].at if reads else stage.at
        if isinstance(stage.value, Ordered) or not _walks_all_of(at, self.scores.at):
            return False
        renamed = {v: i for v, i in zip(at, self.scores.at) if isinstance(v, Var)}
        stage = stage.reindexed(renamed)
        target = Element(stage.tensor.dtype, stage.tensor, stage.at)
        if not reads or (stage.at == self.scores.at and not find(Aggregate, stage.value)):
            self.wide.add(stage.tensor)
        elif self._is_sum(stage):
            self.sums.add(stage.tensor)
        elif not self._is_statistic(stage):
            return False
        members = {x.tensor for x in self.values}
        inlined: dict[Node, Node] = {}
        for read in find(Element, stage.value):
            if read.tensor not in members:
                inlined[read] = self._made_in_bands(read) or read
            elif read in self.values and read.tensor not in self.sums:
                inlined[read] = self.values[read]
            else:
                return False
        self.values[target] = substitute(stage.value, inlined)
        return True

    def _is_statistic(self, stage: Stage) -> bool:
        total = stage.value
        is_over_keys = isinstance(total, Reduce) and total.axes == (self.key,)
        is_by_row = {*stage.axes, self.key} == set(self.scores.axes)
        is_plain = find(Aggregate, total) == [total] and total.dtype == f32
        return is_over_keys and is_by_row and is_plain

    def _is_sum(self, stage: Stage) -> bool:
        """Whether `stage` sums a wide member times an operand, over the keys or over the rows."""
        total, features = stage.value, set(stage.axes).difference(self.scores.axes)
        if not isinstance(total, Reduce) or total.dtype != f32 or not (pair := factors(total)):
            return False
        if len(features) != 1 or estimate(extents(features)[0]) > _DEEPEST:
            return False
        if total.axes == (self.key,):
            across = self.row
        elif self.row in total.axes and set(total.axes) <= set(self.scores.axes) - {self.key}:
            across = self.key
        else:
            return False
        weights, operand = sorted(pair, key=lambda x: across not in x.variables)
        is_split = features.isdisjoint(weights.variables) and across not in operand.variables
        members = {x.tensor for x in self.values}
        return is_split and members.isdisjoint(x.tensor for x in find(Element, operand))

    def _made_in_bands(self, read: Element) -> Node | None:
        """The value of `read`, if it is a product like the scores, or a mask drawn for them."""
        producer = self.flow.stages.get(read.tensor)
        if not producer or read.checks or not read.variables >= {self.row, self.key}:
            return None
        if not isinstance(producer.value, Reduce | Drawn):
            return None
        value = producer.element(read.at)
        if isinstance(value, Drawn):
            steps = stride(value.position, self.row), stride(value.position, self.key)
            return value if steps == (self.key.extent, 1) else None
        return value if _is_dot(value, self.row, self.key) else None

    def _is_softmax_weight(self, node: Apply) -> bool:
        match node:
            case Apply(_, Op.EXP, (Apply(_, Op.SUB, (score, shift)),)):
                return self.key in score.variables - shift.variables and self.row in shift.variables
        return False


def _walks_all_of(at: Sequence[Index], whole: Sequence[Index]) -> bool:
    """Whether `at` has a loop of its own for each loop of `whole`, of the same length."""
    return len(set(at) - {0}) == len(set(whole) - {0}) and all(
        i == 0 if j == 0 else isinstance(i, Var) and isinstance(j, Var) and i.extent == j.extent
        for i, j in zip(at, whole)
    )


def _in_place_of(members: set[Value], fused: Stage, stages: Sequence[Stage]) -> list[Stage] | None:
    """`stages` with `fused` where the last of `members` was. Its readers wait for it."""
    end = max(i for i, stage in enumerate(stages) if stage.tensor in members)
    before, after, late = [], [], set(members)
    for stage in (x for x in stages[:end] if x.tensor not in members):
        if late.isdisjoint(stage.reads):
            before.append(stage)
        else:
            after.append(stage)
            late.update(stage.written)
    return [*before, fused, *after, *stages[end + 1 :]] if late.isdisjoint(fused.reads) else None
