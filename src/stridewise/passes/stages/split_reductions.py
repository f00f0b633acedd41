"""Splitting a sum, or any other reduction, into two stages: partial results, and their total.

The number of parts is fixed and they are combined in order. So the bits of the result depend
neither on the number of threads nor on timing, as they would with atomics.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from stridewise.coords import Check, Index, Var, axis, ceil_div, round_up, unproved
from stridewise.coords.loops import estimate, extents, rebound, trip_count
from stridewise.ir.program import Value
from stridewise.ir.scalar import identity, select, substitute
from stridewise.ir.stages import (
    Aggregate,
    Element,
    Graph,
    Reduce,
    Stage,
    find,
    inside,
    outermost,
    reduce,
)
from stridewise.passes.stages.axes import split_axes
from stridewise.passes.stages.contraction import Contraction, find_contraction
from stridewise.support.debug_hooks import compiler_pass

_PARTS = 64
_FEW_RESULTS = 4
_LONG = 1 << 16
_WIDEST_VECTOR = 64


class Split(NamedTuple):
    """A reduction's `loop`, cut into `parts` of one `length`. The last ones may be padded."""

    loop: Var
    parts: int
    length: Index


KSplitter: TypeAlias = Callable[[Contraction], Split | None]


@compiler_pass
def split_reductions(graph: Graph) -> Graph:
    """Split each long reduction with few results, so that threads can share it."""
    return graph.with_stages(x for stage in graph.stages for x in _split_if_long(stage))


@compiler_pass
def split_k(graph: Graph, choose: KSplitter) -> Graph:
    """Split contractions along K. The parts become a batch, and the total gets the epilogue."""
    return graph.with_stages(x for stage in graph.stages for x in _split_k(stage, choose))


def _split_if_long(stage: Stage) -> Iterator[Stage]:
    if trip_count(stage.axes) < _FEW_RESULTS:
        for total in list(outermost(Reduce, stage.value)):
            loop = next((v for v in total.axes if estimate(v.extent) >= _PARTS), None)
            if loop is None or trip_count(total.axes) < _LONG or find(Aggregate, total.term):
                continue
            length = ceil_div(loop.extent, _PARTS)
            if loop is total.axes[-1]:
                length = round_up(length, _WIDEST_VECTOR)
            split = Split(loop, _PARTS, length)
            partials, stage = _in_two_stages(stage, total, split, position=len(stage.axes))
            yield partials
    yield stage


def _split_k(whole: Stage, choose: KSplitter) -> Sequence[Stage]:
    stage = split_axes(whole)
    if (found := find_contraction(stage)) and (split := choose(found)):
        partials, rest = _in_two_stages(stage, found.total, split, position=0)
        if find_contraction(partials):  # A batch of very few rows may pass for a depthwise layer.
            return partials, rest
    return [whole]


def _in_two_stages(stage: Stage, total: Reduce, split: Split, position: int) -> tuple[Stage, Stage]:
    """A stage for the parts of `total`, and `stage` with the reduction of those in its place.

    The partial results have the stage's axes, with one for the parts inserted at `position`.
    """

    def with_part(part: Var) -> tuple[Var, ...]:
        return *stage.axes[:position], part, *stage.axes[position:]

    part = axis(split.parts)
    step = axis(split.length) if split.length != 1 else 0
    index = part * split.length + step
    term = substitute(total.term, {split.loop: index})
    if checks := unproved([Check(index, split.loop.extent)]):
        term = select(inside(checks), term, identity(total.combiner, total.dtype))
    at = with_part(part)
    partials = Value(total.dtype, extents(at))
    each = reduce(rebound(total.axes, {split.loop: step}), total.combiner, term)

    which = axis(split.parts)
    combined = reduce((which,), total.combiner, Element(total.dtype, partials, with_part(which)))
    rest = replace(stage, value=substitute(stage.value, {total: combined}))
    return Stage(partials, at, at, each, stage.origins), rest
