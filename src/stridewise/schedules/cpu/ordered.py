"""Scatters and folds. A thread takes whole rows, so no two threads write to one element."""

from __future__ import annotations

import math
from collections.abc import Iterator

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, product, unflatten
from stridewise.coords.loops import extents, step_length
from stridewise.ir.nests import Load, Nest, load
from stridewise.ir.scalar import Node, apply, const, index_value, substitute
from stridewise.ir.stages import Carried, Fold, Lookup, Scattered, find, lookup
from stridewise.kernel.builder import KernelBuilder, Prefetching
from stridewise.kernel.ir import Kernel, lane_in
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.lookahead import with_lookahead
from stridewise.schedules.operands import is_contiguous
from stridewise.schedules.reductions import vector_width

_CHUNK = 256
"""How many elements of a scatter's vector loop one task takes."""
_UNROLLED = 8


def schedule_scatter(nest: Nest, scatter: Scattered, chip: Chip) -> Kernel:
    """Copy the base, then apply the updates in order. Vectors never run along the updates."""
    b, output = KernelBuilder(nest.buffers, chip.expand), nest.buffers[0]
    axes = nest.in_stored_order(nest.axes)
    targets = [v for v in axes if v in scatter.along]
    rows = [v for v in axes if v not in targets]
    inner = axes[-1] if axes else None
    aims = scatter.lands, *scatter.positions
    moves_rows = inner in rows and not any(inner in x.variables for x in aims)
    lanes = vector_width([nest.offset], inner, chip.lanes(output.dtype)) if inner else 1
    looks_ahead = moves_rows and scatter.steps and len(scatter.along) == 1
    value = _prefetching(nest, scatter, inner) if inner and looks_ahead else scatter.update
    held = _held_width(scatter, inner, lanes) if inner and looks_ahead else None
    chunk = held or _CHUNK

    tasks = tuple(ceil_div(v.extent, chunk) if v is inner else v.extent for v in rows)
    size, steps = (product(extents(loops)) for loops in (targets, scatter.steps))
    is_in_place = scatter.base is load(output, nest.offset)
    cost = steps if is_in_place else size + steps
    with b.parallel(product(tasks), cost) as task, b.when(index_value(size) > 0):
        row = dict(zip(rows, unflatten(task, tasks)))
        start: Index = 0
        count = inner.extent if inner else 1
        if inner and inner in rows:
            start = row[inner] = row[inner] * chunk if tasks[-1] != 1 else 0
            count = b.part(count, start, chunk)

        def vectors(at: dict[Var, Index], width: int) -> Iterator[dict[Var, Index]]:
            """Open the innermost loop. The caller's loop body runs inside it."""
            for i in b.vectors(count, width, _UNROLLED if width > 1 else 0, short_tail=True):
                yield at | {inner: start + i} if inner else at

        def update(at: dict[Var, Index]) -> None:
            # Behind the branch, LLVM can tell that the positions need no clamps.
            with b.when(substitute(scatter.lands, at)):
                for v, position in zip(scatter.along, scatter.positions):
                    at = at | {v: b.locate(substitute(position, at), v.low, v.high)}
                for here in vectors(at, lanes) if moves_rows else [at]:
                    offset, new = (
                        coords.substitute(nest.offset, here),
                        substitute(value, here),
                    )
                    if scatter.combiner:
                        new = apply(scatter.combiner, load(output, offset), new)
                    b.store(output, offset, new)

        if not is_in_place:
            with b.loops(v for v in targets if v is not inner) as target:
                for at in vectors(row | target, lanes):
                    offset = coords.substitute(nest.offset, at)
                    b.store(output, offset, substitute(scatter.base, at))
        if inner and held:
            _update_held_row(b, nest, scatter, value, row | {inner: b.lanes(start, held)})
        else:
            with b.loops(scatter.steps) as step:
                here = row | step
                for at in vectors(here, 1) if inner in rows and not moves_rows else [here]:
                    update(at)
    how = "in place" if is_in_place else "into a copy"
    return b.finish("scatter", f"{steps} updates a row, in order, {how}")


def _held_width(scatter: Scattered, along: Var, lanes: int) -> int | None:
    """How much of a row to hold in registers, if the updates are looked up, as in a bag of rows."""
    if scatter.combiner and find(Lookup, scatter.update) and isinstance(along.extent, int):
        width = math.gcd(along.extent, _UNROLLED * lanes)
        return width if width >= min(along.extent, _UNROLLED * lanes // 2) else None
    return None


def _update_held_row(
    b: KernelBuilder, nest: Nest, scatter: Scattered, update: Node, at: dict[Var, Index]
) -> None:
    """Apply the updates to a row in registers, which goes back when one lands on another."""
    output, (target,), (position,) = nest.buffers[0], scatter.along, scatter.positions
    offset = coords.substitute(nest.offset, at)
    lane = lane_in(offset)
    assert scatter.combiner
    current = b.cell(const(0, position.dtype))

    def address() -> Index:
        return coords.substitute(offset, {target: b.locate(b.get(current), 0, target.high)})

    row = b.cell(load(output, address()), lane.count if lane else 1)
    with b.loops(scatter.steps) as step, b.when(substitute(scatter.lands, at | step)):
        wanted = substitute(position, at | step)
        with b.when(wanted.ne(b.get(current))):
            b.store(output, address(), b.get(row, offset))
            b.set(current, wanted)
            b.set(row, load(output, address()))
        b.set(row, apply(scatter.combiner, b.get(row, offset), substitute(update, at | step)))
    b.store(output, address(), b.get(row, offset))


def _prefetching(nest: Nest, scatter: Scattered, along: Var) -> Node:
    """The update, which also prefetches the rows that later ones read and land on."""
    old = load(nest.buffers[0], nest.offset)
    for v, position in zip(scatter.along, scatter.positions):
        old = lookup(v, position, old)
    step = scatter.steps[-1]
    update = with_lookahead(scatter.update, step, along)
    for hint in find(Prefetching, with_lookahead(old, step, along)):
        update = Prefetching(update.dtype, update, hint.later)
    return update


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
