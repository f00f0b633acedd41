"""Splits stages in which a GPU's threads would wait for other workgroups, or loop too long."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stridewise.coords import Var, axis, product, unflatten
from stridewise.coords.loops import extents, loop_variables
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, index_value, rewrite, substitute
from stridewise.ir.stages import (
    ArgSort,
    Attend,
    Element,
    Graph,
    Merging,
    Reduce,
    Scattered,
    Stage,
    find,
    lookup,
)
from stridewise.passes.stages.axes import split_axes
from stridewise.support.debug_hooks import compiler_pass

_FAN_IN = 32
_MOST_ELEMENTS = 1 << 31


@compiler_pass
def split_phases(graph: Graph, most_steps: int | None) -> Graph:
    """Split sorts, nested reductions, and scatters with over `most_steps` updates to a row."""

    def phases(stage: Stage) -> Iterator[Stage]:
        if isinstance(stage.value, ArgSort):
            return _merges(stage, stage.value)
        if isinstance(stage.value, Scattered) and most_steps:
            return _scatter_in_chunks(stage, stage.value, most_steps)
        return _store_inner_reductions(stage)

    return graph.with_stages(part for stage in graph.stages for part in phases(stage))


def _stored(stage: Stage, axes: Sequence[Var], value: Node) -> tuple[Stage, Element]:
    """A stage that keeps `value` in memory, and the way to read it back."""
    tensor, at = Value(value.dtype, extents(axes)), tuple(axes)
    return Stage(tensor, at, at, value, stage.origins), Element(value.dtype, tensor, at)


def _merges(stage: Stage, sort: ArgSort) -> Iterator[Stage]:
    """A merge sort of the positions, with a stage for each pass."""
    along, key = sort.along, sort.key
    size = min(along.bounds[1] + 1, _MOST_ELEMENTS)
    if size > _FAN_IN and not isinstance(key, Element):
        keys, key = _stored(stage, stage.axes, key)
        yield keys
    order, ordered, length = index_value(along, sort.dtype), key, 1
    while length * _FAN_IN < size:
        merge = Merging(order.dtype, along, length, _FAN_IN, ordered, order)
        earlier, order = _stored(stage, stage.axes, merge)
        yield earlier
        source = axis(along.extent)
        ordered = lookup(source, order, substitute(key, {along: source}))
        length *= _FAN_IN
    count = math.ceil(size / length)
    yield replace(stage, value=Merging(order.dtype, along, length, count, ordered, order))


def _scatter_in_chunks(stage: Stage, scatter: Scattered, most_steps: int) -> Iterator[Stage]:
    """Each stage scatters a chunk of the updates onto the result of the one before."""
    count = product(extents(scatter.steps))
    if not isinstance(count, int) or count <= most_steps:
        yield stage
        return
    base = scatter.base
    for first in range(0, count, most_steps):
        step = axis(min(most_steps, count - first))
        at = dict(zip(scatter.steps, unflatten(first + step, extents(scatter.steps))))
        update, lands, *positions = (substitute(x, at) for x in scatter.children[1:])
        fields = scatter.along, (step,), scatter.combiner, base, update, lands, tuple(positions)
        part = Scattered(scatter.dtype, *fields)
        if first + most_steps < count:
            earlier, base = _stored(stage, stage.axes, part)
            yield earlier
    yield replace(stage, value=part)


def _store_inner_reductions(whole: Stage) -> Iterator[Stage]:
    """Store the reductions that vary within a row, or each of its elements would repeat them."""
    if len(find(Reduce, whole.value)) < 2 or find(Attend, whole.value):
        yield whole
        return
    stage = split_axes(whole)
    rows = set(stage.axes).intersection(*(x.variables for x in find(Reduce, stage.value)))
    stored: list[Stage] = []

    def store(node: Node) -> Node | None:
        loops = frozenset().union(*map(loop_variables, node.variables))
        if not isinstance(node, Reduce) or loops <= rows:
            return None
        earlier, read = _stored(stage, sorted(loops, key=lambda v: v.rank), node)
        stored.append(earlier)
        return read

    value = rewrite(stage.value, store)
    yield from stored
    yield replace(stage, value=value) if stored else whole
