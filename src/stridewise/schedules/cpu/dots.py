"""Sums along the rows of a matrix, such as `x.sum(-1)` and `matrix @ vector`, several at a time.

Memory delivers several streams faster than one. The rows also share their loads of the vector, and
the shuffles that add up their lanes.
"""

from __future__ import annotations

from stridewise.coords import Var, ceil_div, minimum, product, stride
from stridewise.coords.loops import estimate, extents, trip_count
from stridewise.dtypes import f32, f64
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import Apply, Op, const, select, substitute, walk
from stridewise.ir.stages import Lookup, Ordered, Reduce, find, inside
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel, tail_of
from stridewise.kernel.math.cpu import ELEMENTARY
from stridewise.passes.stages.contraction import sole_reduction
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.microkernel import store_result
from stridewise.schedules.operands import is_contiguous, sums_of_lanes
from stridewise.schedules.reductions import RUN, accumulated

_MOST_NODES = 8  # The term is printed once for each row.
_FEWEST_TASKS = 16
_ONE_STREAM = range(65, 1024)
"""Rows of these lengths share a page, whose lines the hardware prefetches only in order."""


def as_dots(nest: Nest, chip: Chip) -> tuple[Reduce, Var] | None:
    """The nest's sum, and the axis of the rows."""
    total = None if isinstance(nest.value, Ordered) else sole_reduction(nest.value)
    if not (total and nest.axes and total.combiner is Op.ADD and total.dtype in (f32, f64)):
        return None
    (step, *others), lanes = total.axes, chip.lanes(total.dtype)
    row, reads = nest.in_stored_order(nest.axes)[-1], find(Load, total)
    if others or find(Lookup, total) or len(list(walk(total.term))) > _MOST_NODES:
        return None
    if any(x.op in ELEMENTARY for x in find(Apply, total)):  # Then memory is not the limit.
        return None
    is_matrix = any(x.variables >= {step, *nest.axes} and stride(x.offset, row) != 1 for x in reads)
    is_large = min(estimate(step.extent), estimate(row.extent)) >= lanes
    is_large &= trip_count(nest.axes) >= _FEWEST_TASKS * lanes
    is_large &= estimate(step.extent) not in _ONE_STREAM
    is_plain = all(is_contiguous(x, step, lanes) and not x.checks for x in reads)
    return (total, row) if is_matrix and is_large and is_plain else None


def schedule_dots(nest: Nest, total: Reduce, row: Var, chip: Chip) -> Kernel:
    b, (step,) = KernelBuilder(nest.buffers, chip.expand), total.axes
    lanes, zero = chip.lanes(total.dtype), const(0, total.dtype)
    outer = [v for v in nest.in_stored_order(nest.axes) if v is not row]
    tasks = *extents(outer), ceil_div(row.extent, lanes)
    with b.parallel(product(tasks), lanes * step.extent) as task:
        *place, group = b.unflattened(task, tasks)
        at, first = dict(zip(outer, place)), group * lanes
        # Rows past the last repeat it, so a short group needs no code of its own.
        rows = [at | {row: minimum(first + i, row.high)} for i in range(lanes)]
        # Runs are added up in f64, which keeps the error of a sum of any length small.
        totals, length = b.cell(const(0, f64), lanes), RUN * lanes
        with b.loop(ceil_div(step.extent, length)) as run:
            cells = [b.cell(zero, lanes) for _ in rows]
            for i in b.vectors(b.part(step.extent, run * length, length), lanes):
                for own, cell in zip(rows, cells):
                    term = substitute(total.term, own | {step: run * length + i})
                    b.set(cell, accumulated(b.get(cell), select(inside(tail_of(i)), term, zero)))
            b.set(totals, b.get(totals) + sums_of_lanes(b, [*map(b.get, cells)]).to(f64))
        with b.vector(first, lanes, row.extent) as here:
            store_result(b, nest, {total: b.get(totals, here).to(total.dtype)}, at | {row: here})
    return b.finish(
        "reduce", f"{product(extents(nest.axes))} x {step.extent}, {lanes} rows at once"
    )
