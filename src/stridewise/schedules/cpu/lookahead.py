"""Prefetching rows at looked-up positions, which no hardware prefetcher can foresee."""

from __future__ import annotations

from collections.abc import Mapping

from stridewise import coords
from stridewise.coords import Index, Var, minimum, stride
from stridewise.coords.loops import estimate
from stridewise.ir.nests import Load
from stridewise.ir.scalar import Node, substitute
from stridewise.ir.stages import Lookup, outermost
from stridewise.kernel.builder import KernelBuilder
from stridewise.schedules.cpu.chip import CACHE_LINE

_LINES_AHEAD = 64
_MOST_LINES = 16
"""Of one row. The hardware has found the stream by then."""


def prefetch_rows(
    b: KernelBuilder, value: Node, at: Mapping[Var, Index], step: Var, along: Var
) -> None:
    """Prefetch the rows that `value` will look up a few values of `step` after the place `at`.

    A row runs along the loop `along`, from where `at` says.
    """
    for lookup in outermost(Lookup, value):
        if step in lookup.variables and along in lookup.variables:
            per_line = CACHE_LINE // lookup.dtype.itemsize
            lines = min(estimate(along.extent) // per_line, _MOST_LINES)
            if lines:
                ahead = minimum(at[step] + _LINES_AHEAD // lines, step.high)
                _prefetch(b, lookup, {**at, step: ahead}, along, range(0, lines * per_line, per_line))


def _prefetch(
    b: KernelBuilder, node: Node, at: Mapping[Var, Index], along: Var, starts: range
) -> None:
    if isinstance(node, Load) and stride(node.offset, along) == 1:
        for start in starts:
            b.prefetch(node.buffer, coords.substitute(node.offset, at) + start)
    elif isinstance(node, Lookup) and along not in node.position.variables:
        v = node.variable
        found = {**at, v: b.locate(substitute(node.position, at), v.low, v.high)}
        for inner in outermost((Load, Lookup), node.body):
            _prefetch(b, inner, found, along, starts)
