"""Prefetching rows at looked-up positions, which no hardware prefetcher can foresee."""

from __future__ import annotations

from collections.abc import Mapping

from stridewise import coords
from stridewise.coords import Index, Symbol, Var, ceil_div, minimum, stride
from stridewise.coords.loops import estimate, trip_count
from stridewise.ir.nests import Load
from stridewise.ir.scalar import Node, substitute
from stridewise.ir.stages import Lookup, Reduce, find, outermost
from stridewise.kernel.builder import KernelBuilder
from stridewise.schedules.cpu.chip import CACHE_LINE

_LINES_AHEAD = 64
_MOST_LINES = 16
"""Of one row. The hardware has found the stream by then."""
_MOST_ROWS = 128
"""Of one reduction, all of whose rows are fetched at once."""


def prefetch_rows(
    b: KernelBuilder, value: Node, at: Mapping[Var, Index], step: Var, along: Var
) -> None:
    """Prefetch the rows that `value` will look up a few values of `step` after the place `at`.

    A row runs along the loop `along`, from where `at` says.
    """
    for node in outermost((Lookup, Reduce), value):
        rows = trip_count(node.axes) if isinstance(node, Reduce) else 1
        per_line = CACHE_LINE // node.dtype.itemsize
        lines = min(estimate(along.extent) // per_line, _MOST_LINES)
        is_known = all(v in at or isinstance(v, Symbol) for v in node.variables)
        looks_up_rows = any(
            step in x.position.variables and along not in x.position.variables
            for x in find(Lookup, node)
        )
        if lines and is_known and looks_up_rows and along in node.variables and rows <= _MOST_ROWS:
            ahead = minimum(at[step] + ceil_div(_LINES_AHEAD, lines * max(rows, 1)), step.high)
            _prefetch(b, node, {**at, step: ahead}, along, range(0, lines * per_line, per_line))


def _prefetch(
    b: KernelBuilder, node: Node, at: Mapping[Var, Index], along: Var, starts: range
) -> None:
    if isinstance(node, Reduce):
        with b.loops(node.axes) as steps:
            for lookup in outermost(Lookup, node.term):
                _prefetch(b, lookup, {**at, **steps}, along, starts)
    elif isinstance(node, Load) and stride(node.offset, along) == 1:
        for start in starts:
            b.prefetch(node.buffer, coords.substitute(node.offset, at) + start)
    elif isinstance(node, Lookup) and along not in node.position.variables:
        if find(Reduce, node.position):
            return
        v = node.variable
        found = {**at, v: b.locate(substitute(node.position, at), v.low, v.high)}
        for inner in outermost((Load, Lookup), node.body):
            _prefetch(b, inner, found, along, starts)
