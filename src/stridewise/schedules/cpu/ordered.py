"""Sorts, scatters and folds. A thread takes whole rows, so no two threads write to one element."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from stridewise import coords
from stridewise.coords import MAX_SIZE, Index, Var, ceil_div, minimum, product, unflatten
from stridewise.coords.loops import extents, step_length
from stridewise.dtypes import i64
from stridewise.ir.nests import Buffer, Load, Nest, load
from stridewise.ir.scalar import Node, Op, apply, const, index_value, select, substitute
from stridewise.ir.stages import ArgSort, Carried, Fold, Scattered, find
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.operands import is_contiguous
from stridewise.schedules.reductions import vector_width

_CHUNK = 256
"""How many elements of a scatter's vector loop one task takes."""


def schedule_sort(nest: Nest, sort: ArgSort, chip: Chip) -> Kernel:
    """A bottom-up merge sort, which is stable, and does not branch on its keys."""
    b, length = KernelBuilder(nest.buffers, chip.expand), sort.along.extent
    rows = [v for v in nest.axes if v is not sort.along]
    # Each pass merges from one half of these into the other.
    keys, positions = b.scratch(sort.key.dtype, 2 * length), b.scratch(i64, 2 * length)
    with b.parallel(product(extents(rows)), 16 * length) as task:
        row = dict(zip(rows, unflatten(task, extents(rows))))
        with b.loop(length) as i:
            b.store(keys, i, substitute(sort.key, row | {sort.along: i}))
            b.store(positions, i, index_value(i))
        half = b.cell(const(0, i64))
        # A product of sizes has a bound past 64 bits, but a row is no longer than memory.
        with b.loop(min(sort.along.bounds[1], MAX_SIZE).bit_length()) as level:
            run = b.hold(const(1, i64) << index_value(level))
            with b.when(run < index_value(length)):
                source = b.locate(b.get(half), 0, length)
                _merge_runs(b, keys, positions, source, run, length)
                b.set(half, index_value(length - source))
        source = b.locate(b.get(half), 0, length)
        with b.loop(length) as i:
            offset = coords.substitute(nest.offset, row | {sort.along: i})
            b.store(nest.buffers[0], offset, load(positions, source + i).to(sort.dtype))
    return b.finish("sort", f"{product(extents(rows))} rows of {length}, by merging")


def _merge_runs(
    b: KernelBuilder, keys: Buffer, positions: Buffer, source: Index, run: Node, length: Index
) -> None:
    """Merge each pair of sorted runs in the half at `source`, into the other half."""
    left, right, middle, end = (b.cell(const(0, i64)) for _ in range(4))
    with b.loop(length) as i:
        with b.when(b.get(end).eq(index_value(i))):
            b.set(left, index_value(i))
            for cell, runs in ((right, 1), (middle, 1), (end, 2)):
                b.set(cell, apply(Op.MIN, index_value(i) + run * runs, index_value(length)))
        x, y = b.get(left), b.get(right)
        first, second = (load(keys, source + b.locate(at, 0, length - 1)) for at in (x, y))
        takes_left = b.hold((y >= b.get(end)) | (x < b.get(middle)) & (first <= second))
        taken = source + b.locate(select(takes_left, x, y), 0, length - 1)
        b.store(keys, length - source + i, select(takes_left, first, second))
        b.store(positions, length - source + i, load(positions, taken))
        b.set(left, x + takes_left.to(i64))
        b.set(right, y + (~takes_left).to(i64))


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
