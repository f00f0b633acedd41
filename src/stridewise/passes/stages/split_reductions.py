"""Splitting a long reduction with few results in two, so that threads can share it.

The number of parts is fixed, so the bits of the result do not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from stridewise.coords import Check, axis, ceil_div, round_up, unproved
from stridewise.coords.loops import estimate, trip_count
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
from stridewise.support.debug_hooks import compiler_pass

_PARTS = 64
_FEW_RESULTS = 4
_LONG = 1 << 16
_WIDEST_VECTOR = 64


@compiler_pass
def split_reductions(graph: Graph) -> Graph:
    return graph.with_stages(part for stage in graph.stages for part in _split(stage))


def _split(stage: Stage) -> Iterator[Stage]:
    if trip_count(stage.axes) < _FEW_RESULTS:
        for total in list(outermost(Reduce, stage.value)):
            cut = next((v for v in total.axes if estimate(v.extent) >= _PARTS), None)
            if cut is None or trip_count(total.axes) < _LONG or find(Aggregate, total.term):
                continue
            length = ceil_div(cut.extent, _PARTS)
            if cut is total.axes[-1]:
                length = round_up(length, _WIDEST_VECTOR)
            part, step = axis(_PARTS), axis(length)
            position = part * length + step
            term = select(
                inside(unproved([Check(position, cut.extent)])),
                substitute(total.term, {cut: position}),
                identity(total.combiner, total.dtype),
            )
            inner = tuple(step if v is cut else v for v in total.axes)
            axes = (*stage.axes, part)
            partials = Value(total.dtype, tuple(v.extent for v in axes))
            yield Stage(partials, axes, axes, reduce(inner, total.combiner, term), stage.origins)
            which = axis(_PARTS)
            rest = reduce(
                (which,), total.combiner, Element(total.dtype, partials, (*stage.axes, which))
            )
            stage = replace(stage, value=substitute(stage.value, {total: rest}))
    yield stage
