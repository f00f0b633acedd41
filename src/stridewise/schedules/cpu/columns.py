"""Reductions down the columns of a wide matrix, such as `x.sum(0)` and `vector @ matrix`.

Following a few vectors all the way down would touch a new page at every step. So a task keeps the
totals of a long strip of columns in scratch, and adds a few rows to them at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, clamp, flatten, maximum, product, stride
from stridewise.coords.loops import estimate, extents, step_length, trip_count
from stridewise.dtypes import f32
from stridewise.ir.nests import Buffer, Load, Nest, load
from stridewise.ir.scalar import Node, identity, rewrite, substitute
from stridewise.ir.stages import Lookup, Ordered, Reduce, find
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.blocks import tasks
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.microkernel import Tile
from stridewise.schedules.operands import is_contiguous
from stridewise.schedules.reductions import RUN, combined

_STRIP = 4096
_UNIT = 64
"""Threads share columns out in multiples of this."""
_ROWS = 8
"""How many rows are added at once. Each is a stream for the hardware to prefetch."""
_WIDE_BYTES = 1024
_MOST_REPEATS = 4
"""Up to this many results may share each element of the matrix. More are better off in a GEMM."""


class Columns(NamedTuple):
    along: Var
    repeats: list[Var]
    """The axes that the matrix does not vary along."""


def as_columns(nest: Nest, chip: Chip) -> Columns | None:
    totals = find(Reduce, nest.value)
    if not (totals and nest.axes) or isinstance(nest.value, Ordered) or find(Lookup, *totals):
        return None
    along, reads = nest.in_stored_order(nest.axes)[-1], find(Load, *totals)
    matrix = max(reads, key=lambda x: trip_count(x.variables), default=None)
    if not matrix or matrix.buffer.is_constant or stride(matrix.offset, along) != 1:
        return None
    repeats = [v for v in nest.axes if v not in matrix.variables]
    itemsize, axes = matrix.dtype.itemsize, set(nest.axes)

    def runs_down(total: Reduce) -> bool:
        is_tall = len(total.axes) == 1 and estimate(total.axes[0].extent) >= 2 * _ROWS
        return is_tall and axes - set(repeats) <= total.variables and _is_outermost(total, totals)

    is_wide = estimate(along.extent) * itemsize >= _WIDE_BYTES
    steps = (step_length(matrix.offset, v) for v in matrix.variables - axes)
    is_wide &= max(steps, default=0) * itemsize >= _WIDE_BYTES
    is_plain = all(is_contiguous(x, along, 4) and not x.checks for x in reads)
    if is_wide and is_plain and all(map(runs_down, totals)):
        return Columns(along, repeats) if trip_count(repeats) <= _MOST_REPEATS else None
    return None


def _is_outermost(total: Reduce, totals: list[Reduce]) -> bool:
    return all(total.variables.isdisjoint(other.axes) for other in totals)


def schedule_columns(nest: Nest, columns: Columns, chip: Chip) -> Kernel:
    b, (along, repeats) = KernelBuilder(nest.buffers, chip.expand), columns
    outer = [v for v in nest.in_stored_order(nest.axes) if v not in (along, *repeats)]
    # Columns do not affect each other's bits, so a strip may be as long as a thread's share.
    unit, per_strip = Tile(chip.multiply_add(f32), _UNIT, 1), _STRIP // _UNIT
    width = along.extent
    with tasks(b, unit, per_strip, per_strip, batch=extents(outer), m=width, panels=1) as task:
        start = b.bind(task.top + task.first * _UNIT)
        count = b.bind(maximum(task.last - task.first, 0), 0, per_strip) * _UNIT
        if width % _UNIT != 0:
            count = b.bind(clamp(width - start, 0, count), 0, _STRIP)
        strip, at = _Strip(b, chip, repeats, count), dict(zip(outer, task.outer))
        value = substitute(nest.value, at | {along: start + strip.column})
        value = rewrite(value, lambda x: strip.totals(x) if isinstance(x, Reduce) else None)
        for here in strip.points(chip.lanes(value.dtype)):
            at_result = at | here | {along: start + here[strip.column]}
            offset = coords.substitute(nest.offset, at_result)
            b.store(nest.buffers[0], offset, substitute(value, here))
    shape = " x ".join(str(v.extent) for v in (*outer, *repeats, along))
    return b.finish("reduce", f"{shape}, down strips of columns")


class _Strip:
    def __init__(self, b: KernelBuilder, chip: Chip, repeats: list[Var], count: Index) -> None:
        self.b, self.chip, self.repeats, self.column = b, chip, repeats, b.placeholder(count)
        self.shape = *extents(repeats), _STRIP + _UNIT  # The gap keeps rows out of one cache set.
        self.offset = flatten((*self.repeats, self.column), self.shape)

    def points(self, lanes: int) -> Iterator[dict[Var, Index]]:
        """The caller's loop body runs for each vector of the strip, and for each repeat."""
        for column in self.b.vectors(self.column.extent, lanes):
            with self.b.loops(self.repeats) as at:
                yield at | {self.column: column}

    def totals(self, total: Reduce) -> Node:
        """Compute `total`, and return a read of it."""
        steps = total.axes[0].bounds[1] // _ROWS
        levels = 1 + sum(steps >= 2 * RUN**level for level in (1, 2))
        return load(self._run(total, 0, total.axes[0].extent, levels), self.offset)

    def _run(self, total: Reduce, start: Index, count: Index, level: int) -> Buffer:
        """The totals of `count` rows. Those of each shorter run are summed by themselves."""
        b, (row,), lanes = self.b, total.axes, self.chip.lanes(total.dtype)
        into = b.scratch(total.dtype, product(self.shape))
        combine = functools.partial(combined, total.combiner)

        def add(*terms: Node) -> None:
            for at in self.points(lanes):
                offset = coords.substitute(self.offset, at)
                rows = functools.reduce(combine, (substitute(term, at) for term in terms))
                b.store(into, offset, combine(load(into, offset), rows))

        for at in self.points(lanes):
            b.store(into, coords.substitute(self.offset, at), identity(total.combiner, total.dtype))
        if level > 1:
            length = _ROWS * RUN ** (level - 1)
            with b.loop(ceil_div(count, length)) as i:
                part = b.part(count, i * length, length)
                add(load(self._run(total, start + i * length, part, level - 1), self.offset))
            return into
        with b.loop(count // _ROWS) as i:
            add(*(substitute(total.term, {row: start + i * _ROWS + j}) for j in range(_ROWS)))
        with b.loop(count % _ROWS) as j:
            add(substitute(total.term, {row: start + count // _ROWS * _ROWS + j}))
        return into
