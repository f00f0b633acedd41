"""Sorts. A thread takes whole rows, so no two threads write to one element."""

from __future__ import annotations

from stridewise import coords
from stridewise.coords import MAX_SIZE, Index, product, unflatten
from stridewise.coords.loops import extents
from stridewise.dtypes import i64
from stridewise.ir.nests import Buffer, Nest, load
from stridewise.ir.scalar import Node, Op, apply, const, index_value, select, substitute
from stridewise.ir.stages import ArgSort
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.chip import Chip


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
