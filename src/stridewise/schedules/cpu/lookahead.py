"""Prefetching rows at looked-up positions, which no hardware prefetcher can foresee."""

from __future__ import annotations

from stridewise.coords import Var, ceil_div, minimum, stride
from stridewise.coords.loops import estimate, trip_count
from stridewise.ir.nests import Load
from stridewise.ir.scalar import Node, rewrite, substitute
from stridewise.ir.stages import Lookup, Reduce, find
from stridewise.kernel.builder import Prefetching
from stridewise.schedules.cpu.chip import CACHE_LINE

_BYTES_AHEAD = 4096


def with_lookahead(value: Node, step: Var, along: Var) -> Node:
    """`value`, with each row that it looks up prefetched a few values of `step` before."""
    loops = [v for total in find(Reduce, value) for v in total.axes]

    def hinted(node: Node) -> Node | None:
        if not (isinstance(node, Lookup) and isinstance(node.body, Load)):
            return None
        row_bytes = estimate(along.extent) * node.dtype.itemsize
        is_row = stride(node.body.offset, along) == 1 and row_bytes >= CACHE_LINE
        varies = node.position.variables
        if not is_row or step not in varies or along in varies or find(Reduce, node.position):
            return None
        step_bytes = row_bytes * max(trip_count(varies.intersection(loops)), 1)
        later = minimum(step + ceil_div(_BYTES_AHEAD, step_bytes), step.high)
        return Prefetching(node.dtype, node, substitute(node, {step: later}))

    return rewrite(value, hinted)
