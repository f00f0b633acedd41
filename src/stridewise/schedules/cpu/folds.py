"""Reductions whose steps must run in order."""

from __future__ import annotations

from stridewise import coords
from stridewise.coords import ceil_div, product, unflatten
from stridewise.coords.loops import extents, step_length
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import substitute
from stridewise.ir.stages import Carried, Fold, find
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.operands import is_contiguous
from stridewise.schedules.reductions import vector_width


def schedule_fold(nest: Nest, fold: Fold, chip: Chip) -> Kernel:
    """The steps run in order, so vectors can only run across the results."""
    b, output, width = KernelBuilder(nest.buffers, chip.expand), nest.buffers[0], 1
    inner = min(nest.axes, key=lambda v: step_length(nest.offset, v), default=None)
    if inner and all(is_contiguous(x, inner, 4) for x in find(Load, fold)):
        width = vector_width([nest.offset], inner, chip.lanes(output.dtype))
    tasks = tuple(ceil_div(v.extent, width) if v is inner else v.extent for v in nest.axes)
    with b.parallel(product(tasks), product(extents(fold.steps))) as task:
        row = dict(zip(nest.axes, unflatten(task, tasks)))
        start, end = (row[inner] * width, inner.extent) if inner else (0, 1)
        with b.vector(start, width, end) as here:
            row |= {inner: here} if inner else {}
            cells = [b.cell(substitute(node, row), width) for node in fold.initial]
            with b.loops(fold.steps) as step:
                so_far = {Carried(cell.dtype, i): b.get(cell, here) for i, cell in enumerate(cells)}
                for cell, update in zip(cells, fold.updates):
                    b.set(cell, substitute(substitute(update, row | step), so_far))
            b.store(output, coords.substitute(nest.offset, row), b.get(cells[0], here))
    return b.finish("fold", f"{product(extents(fold.steps))} steps in order, vectors of {width}")
