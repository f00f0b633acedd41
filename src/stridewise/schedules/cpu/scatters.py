"""Scatters: a copy of the base, then the updates in order.

A thread takes whole rows, so no two threads write to one element. Vectors never run along the
updates, only along a row that one update moves as a whole.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, product, unflatten
from stridewise.coords.loops import extents
from stridewise.ir.nests import Nest, load
from stridewise.ir.scalar import Node, apply, const, index_value, substitute
from stridewise.ir.stages import Lookup, Scattered, find, lookup
from stridewise.kernel.builder import KernelBuilder, Prefetching
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.lookahead import with_lookahead
from stridewise.schedules.reductions import vector_width

_CHUNK = 256
"""How many elements of the innermost axis one task takes."""
_REGISTERS = 8
"""A row of up to this many vectors needs no loop, and can be held in registers."""

_Place = dict[Var, Index]


def schedule_scatter(nest: Nest, scatter: Scattered, chip: Chip) -> Kernel:
    return _Emitter(nest, scatter, chip).kernel()


class _Emitter:
    def __init__(self, nest: Nest, scatter: Scattered, chip: Chip) -> None:
        self.b, self.nest, self.scatter = KernelBuilder(nest.buffers, chip.expand), nest, scatter
        self.output, self.axes = nest.buffers[0], nest.in_stored_order(nest.axes)
        self.inner = inner = self.axes[-1] if self.axes else coords.axis(1)
        self.lanes = vector_width([nest.offset], inner, chip.lanes(self.output.dtype))
        aims = scatter.lands, *scatter.positions
        self.moves_rows = inner not in scatter.along and all(inner not in x.variables for x in aims)
        self.picks_rows = self.moves_rows and bool(scatter.steps) and len(scatter.along) == 1

    def kernel(self) -> Kernel:
        b, scatter, inner = self.b, self.scatter, self.inner
        rows = [v for v in self.axes if v not in scatter.along]
        targets = [v for v in self.axes if v in scatter.along]
        held = self._held_width()
        chunk = held or _CHUNK
        tasks = tuple(ceil_div(v.extent, chunk) if v is inner else v.extent for v in rows)
        size, steps = (product(extents(loops)) for loops in (targets, scatter.steps))
        is_in_place = self.nest.scatters_in_place
        cost = steps if is_in_place else size + steps
        with b.parallel(product(tasks), cost) as task, b.when(index_value(size) > 0):
            row = dict(zip(rows, unflatten(task, tasks)))
            row[inner] = row[inner] * chunk if inner in rows and tasks[-1] != 1 else 0
            count = b.part(inner.extent, row[inner], chunk) if inner in rows else inner.extent
            if not is_in_place:
                with b.loops(v for v in targets if v is not inner) as target:
                    for at in self._vectors(row | target, count, self.lanes):
                        b.store(self.output, self._offset(at), substitute(scatter.base, at))
            if held:
                self._update_in_registers(row | {inner: b.lanes(row[inner], held)}, held)
            else:
                self._update_in_memory(row, count)
        how = "in place" if is_in_place else "into a copy"
        return b.finish("scatter", f"{steps} updates a row, in order, {how}")

    def _offset(self, at: _Place) -> Index:
        return coords.substitute(self.nest.offset, at)

    def _vectors(self, at: _Place, count: Index, width: int) -> Iterator[_Place]:
        """Open the innermost loop, from where `at` says. The caller's loop body runs inside it."""
        for i in self.b.vectors(count, width, _REGISTERS if width > 1 else 0, short_tail=True):
            yield at | {self.inner: at[self.inner] + i}

    def _update_in_memory(self, row: _Place, count: Index) -> None:
        b, scatter = self.b, self.scatter
        update = self._prefetching_both() if self.picks_rows else scatter.update
        is_by_element = not self.moves_rows and self.inner not in scatter.along
        with b.loops(scatter.steps) as step:
            for at in self._vectors(row | step, count if is_by_element else 1, 1):
                # Behind the branch, LLVM can tell that the positions need no clamps.
                with b.when(substitute(scatter.lands, at)):
                    for v, position in zip(scatter.along, scatter.positions):
                        at[v] = b.locate(substitute(position, at), v.low, v.high)
                    for here in self._vectors(at, count, self.lanes) if self.moves_rows else [at]:
                        offset, new = self._offset(here), substitute(update, here)
                        if scatter.combiner:
                            new = apply(scatter.combiner, load(self.output, offset), new)
                        b.store(self.output, offset, new)

    def _prefetching_both(self) -> Node:
        """The update, which also prefetches the rows that later ones read and land on."""
        scatter, step = self.scatter, self.scatter.steps[-1]
        old = lookup(scatter.along[0], scatter.positions[0], load(self.output, self.nest.offset))
        update = with_lookahead(scatter.update, step, self.inner)
        for hint in find(Prefetching, with_lookahead(old, step, self.inner)):
            update = Prefetching(update.dtype, update, hint.later)
        return update

    def _held_width(self) -> int | None:
        """How much of a row to hold in registers, if looked-up rows are combined, as in a bag."""
        extent, most = self.inner.extent, _REGISTERS * self.lanes
        is_bag = self.picks_rows and self.scatter.combiner and find(Lookup, self.scatter.update)
        if not (is_bag and isinstance(extent, int)):
            return None
        width = math.gcd(extent, most)
        return width if width >= min(extent, most // 2) else None

    def _update_in_registers(self, at: _Place, width: int) -> None:
        """The row goes back to memory only when an update lands on another."""
        b, scatter, offset = self.b, self.scatter, self._offset(at)
        (target,), (position,) = scatter.along, scatter.positions
        update = with_lookahead(scatter.update, scatter.steps[-1], self.inner)
        assert scatter.combiner
        current = b.cell(const(0, position.dtype))

        def address() -> Index:
            return coords.substitute(offset, {target: b.locate(b.get(current), 0, target.high)})

        row = b.cell(load(self.output, address()), width)
        with b.loops(scatter.steps) as step, b.when(substitute(scatter.lands, at | step)):
            wanted = substitute(position, at | step)
            with b.when(wanted.ne(b.get(current))):
                b.store(self.output, address(), b.get(row, offset))
                b.set(current, wanted)
                b.set(row, load(self.output, address()))
            b.set(row, apply(scatter.combiner, b.get(row, offset), substitute(update, at | step)))
        b.store(self.output, address(), b.get(row, offset))
