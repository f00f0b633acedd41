"""Stacks contractions that differ only in their weights, such as Q, K and V, into one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from stridewise.coords import axis
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, rewrite, substitute, walk
from stridewise.ir.stages import Element, Graph, Stage, Weight, find
from stridewise.passes.stages.axes import split_axes
from stridewise.passes.stages.contraction import find_contraction, is_constant
from stridewise.support.debug_hooks import compiler_pass


@compiler_pass
def stack_siblings(graph: Graph) -> Graph:
    families: defaultdict[Hashable, list[Stage]] = defaultdict(list)
    placeholders: dict[Hashable, Value] = {}
    for stage in graph.stages:
        contraction = find_contraction(split_axes(stage))
        if not contraction or stage.tensor in graph.outputs:
            continue
        if is_constant(contraction.right) and not _weights(contraction.left):
            families[_structural_key(stage, placeholders)].append(stage)
    stacks = {family[0]: _stacked(family) for family in families.values() if len(family) > 1}
    homes = {
        member.tensor: (stacks[family[0]].tensor, i)
        for family in families.values()
        if family[0] in stacks
        for i, member in enumerate(family)
    }

    def redirect(node: Node) -> Node | None:
        if isinstance(node, Element) and node.tensor in homes:
            tensor, position = homes[node.tensor]
            return Element(node.dtype, tensor, (position, *node.at))
        return None

    stages = (stacks.get(stage, stage) for stage in graph.stages)
    return graph.with_stages(replace(s, value=rewrite(s.value, redirect)) for s in stages)


def _weights(node: Node) -> list[Element]:
    return [read for read in find(Element, node) if isinstance(read.tensor, Weight)]


def _structural_key(stage: Stage, placeholders: dict[Hashable, Value]) -> Hashable:
    """A key that is equal for stages that differ only in their weights and their loops' names."""
    loops = (*stage.axes, *(v for node in walk(stage.value) for v in node.binds))
    stage = stage.reindexed({v: axis(v.extent, f"a{i}") for i, v in enumerate(loops)})
    anonymous = {}
    for i, read in enumerate(_weights(stage.value)):
        dtype, shape = read.dtype, read.tensor.shape
        tensor = placeholders.setdefault((i, dtype, shape), Value(dtype, shape))
        anonymous[read] = Element(dtype, tensor, read.at)
    return stage.tensor.shape, substitute(stage.value, anonymous)


def _stacked(family: list[Stage]) -> Stage:
    first, member = family[0], axis(len(family))
    stacked = {}
    for reads in zip(*(_weights(stage.value) for stage in family)):
        members = [read.tensor for read in reads if isinstance(read.tensor, Weight)]
        arrays = tuple(array for x in members for array in x.arrays)
        sources = tuple(name for x in members for name in x.sources)
        shape = len(members), *members[0].shape
        weight = Weight(reads[0].dtype, shape, arrays=arrays, sources=sources)
        stacked[reads[0]] = Element(weight.dtype, weight, (member, *reads[0].at))
    tensor = Value(first.tensor.dtype, (len(family), *first.tensor.shape))
    origins = tuple(dict.fromkeys(origin for stage in family for origin in stage.origins))
    value = substitute(first.value, stacked)
    return Stage(tensor, (member, *first.axes), (member, *first.at), value, origins)
