"""Sorts, and selections of a few ranks. A thread takes whole rows.

A row's keys are copied to scratch. A selection drops most of those that cannot have a wanted rank,
and what is left is sorted. Every step keeps equal keys in order, and no order of the keys makes a
long row take more than linear time.
"""

from __future__ import annotations

from stridewise import coords
from stridewise.coords import product, unflatten
from stridewise.coords.loops import extents
from stridewise.ir.nests import Nest
from stridewise.ir.scalar import substitute
from stridewise.ir.stages import ArgSort, Ranked
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.sorting.keys import Keys
from stridewise.schedules.cpu.sorting.orders import sorted_order
from stridewise.schedules.cpu.sorting.selection import selected_order


def schedule_sort(nest: Nest, sort: ArgSort | Ranked, chip: Chip) -> Kernel:
    b = KernelBuilder(nest.buffers, chip.expand)
    source = sort.source if isinstance(sort, Ranked) else sort.along
    ranks = [v for v in nest.axes if v in sort.indices]
    rows = [v for v in nest.in_stored_order(nest.axes) if v not in ranks]
    summary, count = f"{product(extents(rows))} rows of {source.extent}", product(extents(ranks))
    with b.parallel(product(extents(rows)), 8 * source.extent) as task:
        row = dict(zip(rows, unflatten(task, extents(rows))))
        keys = Keys(b, source, substitute(sort.key, row), chip)
        if isinstance(sort, Ranked):
            order = selected_order(b, keys, substitute(sort.first, row), count)
            summary += f", selecting {count}"
        else:
            order = sorted_order(b, keys, keys.length)
        with b.loops(ranks) as rank:
            offset = coords.substitute(nest.offset, row | rank)
            b.store(nest.buffers[0], offset, order(sum(rank.values())).to(sort.dtype))
    return b.finish("sort", summary)
