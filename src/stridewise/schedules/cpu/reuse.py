"""Keeping a row of costly values in scratch: a softmax needs its exponentials twice."""

from __future__ import annotations

from stridewise.coords import Index, Var, flatten
from stridewise.coords.loops import estimate
from stridewise.ir.nests import load
from stridewise.ir.scalar import Apply, Node, substitute, walk
from stridewise.ir.stages import Reduce, find, outermost
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import lane_of
from stridewise.kernel.math.cpu import ELEMENTARY
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.reductions import with_reductions_done

_LONGEST_ROW = 1 << 20


def with_row_kept(b: KernelBuilder, value: Node, loop: Var, chip: Chip) -> Node:
    """If `value` and a reduction in it both compute something costly along `loop`, do so here."""
    for total in filter(b.can_emit, find(Reduce, value)):
        step, *others = total.axes
        lane = lane_of(total.variables)
        size = estimate(loop.extent) * (lane.count if lane else 1)
        if others or step.extent != loop.extent or size > _LONGEST_ROW:
            continue
        for costly in outermost(Apply, total.term):
            if costly.op in ELEMENTARY and step in costly.variables:
                twin = substitute(costly, {step: loop})
                if twin in walk(value):
                    return _kept(b, value, costly, step, loop, chip)
    return value


def _kept(b: KernelBuilder, value: Node, costly: Node, step: Var, loop: Var, chip: Chip) -> Node:
    # Where vectors run across several rows, each step keeps a whole vector.
    lane = lane_of(costly.variables)
    shape = loop.extent, lane.count if lane else 1
    row = b.scratch(costly.dtype, shape[0] * shape[1])

    def offset(position: Index) -> Index:
        return flatten((position, lane or 0), shape)

    reads = {substitute(costly, {step: v}): load(row, offset(v)) for v in (step, loop)}
    # The rest of `value` may need the reductions that are done here, so it is settled with them.
    known = {x: with_reductions_done(b, x, chip.lanes) for x in outermost(Reduce, costly)}
    term = substitute(costly, known)
    for i in b.vectors(loop.extent, 1 if lane else chip.lanes(costly.dtype)):
        here = with_reductions_done(b, substitute(term, {step: i}), chip.lanes)
        b.store(row, offset(i), here)
    return substitute(value, known | reads)
