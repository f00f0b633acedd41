"""Scatters and folds. A thread takes whole rows, so no two threads write to one element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, minimum, product, unflatten
from stridewise.coords.loops import extents, step_length
from stridewise.ir.nests import Load, Nest, load
from stridewise.ir.scalar import apply, index_value, select, substitute
from stridewise.ir.stages import Carried, Fold, Scattered, find
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.operands import is_contiguous
from stridewise.schedules.reductions import vector_width

_CHUNK = 256
"""How many elements of a scatter's vector loop one task takes."""


def schedule_scatter(nest: Nest, scatter: Scattered, chip: Chip) -> Kernel:
    """Copy the base, then apply the updates in order. Vectors never run along the updates."""
    b, output = KernelBuilder(nest.buffers, chip.expand), nest.buffers[0]
    axes = nest.in_stored_order(nest.axes)
    targets = [v for v in axes if v in scatter.along]
    rows = [v for v in axes if v not in targets]
    inner = axes[-1] if axes else None
    width = vector_width([nest.offset], inner, chip.lanes(output.dtype)) if inner else 1

    tasks = tuple(ceil_div(v.extent, _CHUNK) if v is inner else v.extent for v in rows)
    size, steps = (product(extents(loops)) for loops in (targets, scatter.steps))
    is_in_place = scatter.base is load(output, nest.offset)
    cost = steps if is_in_place else size + steps
    with b.parallel(product(tasks), cost) as task, b.when(index_value(size) > 0):
        row = dict(zip(rows, unflatten(task, tasks)))
        chunk: dict[Var, tuple[Index, Index]] = {}
        if inner and inner in rows:
            start = row.pop(inner) * _CHUNK
            chunk[inner] = start, b.bind(minimum(_CHUNK, inner.extent - start), 1)

        def points(loops: Sequence[Var], at: dict[Var, Index]) -> Iterator[dict[Var, Index]]:
            """Open `loops`. The caller's loop body runs at the bottom."""
            if not loops:
                yield at
                return
            loop, *rest = loops
            start, count = chunk.get(loop, (0, loop.extent))
            for i in b.vectors(count, width if loop is inner else 1):
                yield from points(rest, at | {loop: start + i})

        if not is_in_place:
            for at in points([*targets, *chunk], row):
                b.store(output, coords.substitute(nest.offset, at), substitute(scatter.base, at))
        for at in points([*scatter.steps, *chunk], row):
            for v, position in zip(scatter.along, scatter.positions):
                at = at | {v: b.locate(substitute(position, at), v.low, v.high)}
            offset = coords.substitute(nest.offset, at)
            old, new = load(output, offset), substitute(scatter.update, at)
            new = apply(scatter.combiner, old, new) if scatter.combiner else new
            b.store(output, offset, select(substitute(scatter.lands, at), new, old))
    how = "in place" if is_in_place else "into a copy"
    return b.finish("scatter", f"{steps} updates a row, in order, {how}")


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
