"""One kernel for every contraction: matmul, einsum and convolution differ only in their reads.

The rows of the left operand are read where they lie: for a convolution that is implicit GEMM, with
no im2col buffer. The right operand is read from panels of NR columns, packed ahead of time if it is
a weight. Quantized weights are widened a K block at a time, or in registers by a GEMV
if the rows are few.

    for task in this run:             # an M block, and a panel
        for K block:                  # this part of the panel stays in the L2 cache
            for tile in the M block:  # meanwhile the next K block is prefetched
                micro-kernel
                after the last K block: apply the epilogue and store

Where each row looks up its matrix in a stack, an M block is a stretch of rows with the same one.

Where few rows meet few panels, threads may share a panel, in slices that are a cache line wide.
They never split K, so their number cannot change a result's bits. `gemm_config.py` makes the
choices, and this module emits. `gemm_operands.py` has the reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, clamp, flatten, maximum, minimum
from stridewise.coords.loops import extents, trip_count
from stridewise.dtypes import boolean, i32
from stridewise.ir.nests import Buffer, Load, Nest, load
from stridewise.ir.scalar import Node, const, index_value, substitute
from stridewise.ir.stages import Reduce, outermost
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.amx import tile_microkernel
from stridewise.schedules.cpu.blocks import Task, routed_tasks, tasks, whole_or_sliced
from stridewise.schedules.cpu.chip import CACHE_LINE, Chip
from stridewise.schedules.cpu.gemm_config import GemmConfig
from stridewise.schedules.cpu.gemm_operands import Operands, Place
from stridewise.schedules.cpu.gemv import gemv
from stridewise.schedules.cpu.microkernel import (
    Tile,
    interior_and_border,
    microkernel,
    store_accumulators,
    store_result,
    strip_length,
)
from stridewise.schedules.reductions import accumulated

_MULTIPLIES_FOR_A_RUN = 1 << 18
_ROWS_FOR_A_FILL = 64
"""A run that fills its own panel takes at least this many rows, to pay for that."""

_GROUP_SUM = load(Buffer("group_sum", i32), 0)
"""Stands for the integer sum of one group, within what scales it."""


class _KBlock(NamedTuple):
    """One K block of a task. The placeholders `k_axes` walk it, and `column` walks the panel."""

    at: Place
    task: Task
    number: Index
    k_axes: list[Var]
    column: Var


def schedule_gemm(nest: Nest, config: GemmConfig, chip: Chip) -> Kernel:
    return _Emitter(nest, config, chip).kernel()


class _Emitter:
    def __init__(self, nest: Nest, config: GemmConfig, chip: Chip) -> None:
        self.b = b = KernelBuilder(nest.buffers, chip.expand)
        self.nest, self.config, self.chip = nest, config, chip
        self.tile, self.layout = tile, layout = config.tile, config.layout
        most_tiles = max(coords.bounds(ceil_div(config.m, tile.mr))[1], 1)
        mc = min(config.block_tiles, most_tiles) * tile.mr
        rows_kept = tile.mr if layout.k_blocks == 1 else mc
        self.sums = b.scratch(config.contraction.outermost_sum.dtype, rows_kept * tile.nr)
        self.operands = Operands(b, config, chip, mc)
        self.slices = self._slices()

    def _slices(self) -> Index:
        """How many units of work a tile is: one, unless the rows are few."""
        weights, most_rows = self.operands.weights, self.config.most_sliced_rows
        if not (weights and most_rows) or weights.via_f16:  # That widens several rows at once.
            return 1
        lines, rest = divmod(self.tile.nr * weights.stream.dtype.itemsize, CACHE_LINE)
        if rest or self.tile.vectors % lines:
            return 1
        return 1 + (lines - 1) * clamp(most_rows + 1 - self.config.m, 0, 1)

    def kernel(self) -> Kernel:
        b, config = self.b, self.config
        with self._tasks() as task:
            at = dict(zip(self.layout.outer, task.outer))
            if config.packs_rows:
                with b.once_for(task.block):
                    self.operands.pack_rows(at, task, self._is_gemv(task))
            for part in whole_or_sliced(b, task, self.slices):
                with b.loop(maximum(self.layout.k_blocks, 1)) as k_block:
                    self._k_block(at, part, k_block)
        return b.finish("gemm", str(config))

    def _tasks(self) -> AbstractContextManager[Task]:
        b, config, tile = self.b, self.config, self.tile
        least_tiles = ceil_div(_MULTIPLIES_FOR_A_RUN, maximum(tile.mr * tile.nr * config.k, 1))
        if config.fills_panel:
            least_tiles = maximum(least_tiles, minimum(_ROWS_FOR_A_FILL, config.m) // tile.mr)
        if not (route := config.contraction.route):
            return tasks(
                b,
                tile,
                config.block_tiles,
                least_tiles,
                batch=extents(config.contraction.batch),
                m=config.m,
                repeats=extents(config.repeats),
                panels=self.layout.panels,
                slices=self.slices,
            )

        def choose(row: Index) -> Index:
            return b.locate(
                substitute(route.position, self.operands.row(row)), 0, route.variable.high
            )

        return routed_tasks(
            b,
            tile,
            config.block_tiles,
            least_tiles * tile.mr,
            m=config.m,
            choose=choose,
            repeats=extents(config.repeats),
            panels=self.layout.panels,
        )

    def _is_slice(self, task: Task) -> bool:
        return task.tile is not self.tile

    def _is_gemv(self, task: Task) -> Node:
        if self._is_slice(task):
            return const(bool(self.config.most_gemv_rows), boolean)
        first = task.top if self.config.contraction.route else 0
        return self.config.is_gemv(task.bottom - first)

    def _k_block(self, at: Place, task: Task, k_block: Index) -> None:
        b, config, tile = self.b, self.config, task.tile
        blocked, kc, start = self.layout.blocked_axis, self.layout.kc, k_block * self.layout.kc
        is_even = blocked.extent % kc == 0 and coords.bounds(blocked.extent)[0] > 0
        step = b.placeholder(kc if is_even else minimum(kc, blocked.extent - start))
        k_axes = [step if v is blocked else v for v in self.layout.k_axes]
        inside = {**at, blocked: start + step}
        block = _KBlock(inside, task, k_block, k_axes, b.placeholder(tile.nr))
        is_gemv = self._is_gemv(task)
        with b.when(~is_gemv):
            right = self.operands.right_block(*block)
        with b.loop(task.last, task.first) as t:
            top = task.top + t * tile.mr
            is_last = index_value(k_block + 1) >= index_value(self.layout.k_blocks)
            if config.prefetches_results and not self._is_slice(task):
                with b.when(is_last):
                    self._prefetch_results(at, top, task.panel)

            def prefetch(strip: Index, length: int) -> None:
                if self._is_slice(task):
                    self.operands.slice_prefetcher(task, k_block)(strip, length)
                elif not (self.chip.has_weights_in_cache and config.is_prepacked):
                    self.operands.prefetch_right(at, task, k_block, t, strip, length)
                if config.prefetches_rows:
                    self.operands.prefetch_left(
                        {**at, blocked: start + strip * length}, task, t + 1
                    )

            offset = 0 if self.layout.k_blocks == 1 else t * tile.mr * tile.nr
            if is_gemv is not const(False, boolean):
                with b.when(is_gemv):
                    self._gemv(block, t, offset)
            if is_gemv is not const(True, boolean):
                with b.when(~is_gemv):
                    self._multiply(block, tile, t * tile.mr, right, offset, prefetch)
            with b.when(is_last):
                self._epilogue(at, task, top, offset)

    def _multiply(
        self,
        block: _KBlock,
        tile: Tile,
        first: Index,
        right: Node,
        offset: Index,
        prefetch: Callable[[Index, int], None],
    ) -> None:
        """Add a tile's products over one K block to its sums. Its rows begin at `first`."""
        b, (at, task, k_block, k_axes, column) = self.b, block
        rows = [self.operands.left_row(at, task, first + i) for i in range(tile.mr)]
        on_tiles = self.config.on_tiles if tile is self.tile else None
        if groups := self.config.contraction.groups:
            self._clear(k_block, offset, tile)
            with b.loops(k_axes[: len(groups.axes)]) as group:
                term = substitute(self._group_term(block, groups), group)
                for i, j, total in self._group_sums(block, tile, rows, right, group, prefetch):
                    row = self.operands.row(minimum(task.top + first + i, task.bottom - 1))
                    lanes, place = b.lanes(j, tile.lanes), offset + i * tile.nr + j
                    here = substitute(term, {**row, column: lanes})
                    here = substitute(here, {_GROUP_SUM: total})
                    so_far = b.load_whole(self.sums, place, tile.lanes, lanes)
                    b.store_whole(self.sums, place, accumulated(so_far, here), tile.lanes)
        elif on_tiles:
            operands = rows, right, column, k_axes
            tile_microkernel(b, on_tiles, *operands, prefetch, self.sums, offset, k_block)
        else:
            if self.layout.word_axes:  # Widened words make one run, as other weights do.
                run, by_run = b.merged(k_axes[-3:])
                rows, right = [substitute(x, by_run) for x in rows], substitute(right, by_run)
                k_axes = [*k_axes[:-3], run]
            for version in interior_and_border(b, rows, k_axes):
                sums = microkernel(b, tile, version, right, column, k_axes, prefetch)
                store_accumulators(b, sums, self.sums, offset, tile.nr, k_block)

    def _group_sums(
        self,
        block: _KBlock,
        tile: Tile,
        rows: Sequence[Node],
        right: Node,
        group: Place,
        prefetch: Callable[[Index, int], None],
    ) -> Iterator[tuple[Index, int, Node]]:
        """Multiply over one group. Yields each vector of sums, after its row and first column."""
        b, run = self.b, block.k_axes[len(group) :]
        number, steps = flatten([*group.values()], extents(group)), trip_count(run)
        rows, right = [substitute(row, group) for row in rows], substitute(right, group)

        def within(strip: Index, length: int) -> None:
            prefetch(number * (steps // length) + strip, length)

        if not strip_length(run[-1]):  # The whole run is then one strip.
            prefetch(number, steps)
        if self.config.on_tiles and tile is self.tile:
            into = b.scratch(i32, tile.mr * tile.nr)
            tile_microkernel(
                b, self.config.on_tiles, rows, right, block.column, run, within, into, 0
            )
            with b.loop(tile.mr) as i:
                for j in range(0, tile.nr, tile.lanes):
                    yield i, j, b.load_whole(into, i * tile.nr + j, tile.lanes)
            return
        sums = microkernel(b, tile, rows, right, block.column, run, within)
        for j, cells in zip(range(0, tile.nr, tile.lanes), zip(*sums)):
            yield from ((i, j, b.get(cell)) for i, cell in enumerate(cells))

    def _group_term(self, block: _KBlock, groups: Reduce) -> Node:
        """What one group adds to a result, in terms of its integer sum and the panel's column."""
        at, task, k_block, k_axes, column = block
        term = substitute(groups.term, {self.config.contraction.total: _GROUP_SUM})
        if weights := self.operands.weights:
            place = self.operands.in_panel(task, k_block, k_axes)
            place[weights.column] = task.left + column
            term = substitute(substitute(term, weights.beside), place)
        n_axis = self.layout.n_axis
        in_result = minimum(self._first_column(task) + column, n_axis.high)
        return substitute(term, {**at, n_axis: in_result})

    def _first_column(self, task: Task) -> Index:
        return task.panel * self.tile.nr + task.left

    def _clear(self, k_block: Index, offset: Index, tile: Tile) -> None:
        """Start the sums of a tile, in the first K block."""
        with self.b.when(index_value(k_block) <= 0):
            for j in range(0, tile.mr * tile.nr, tile.lanes):
                self.b.store_whole(self.sums, offset + j, const(0, self.sums.dtype), tile.lanes)

    def _gemv(self, block: _KBlock, t: Index, offset: Index) -> None:
        """Do the rows of tile `t` a few at a time. Each height leaves what the next can take.

        That depends only on the rows' number, so threads cannot change how a row is summed.
        """
        b, heights, top = self.b, self.config.gemv_heights, t * self.tile.mr
        rows = minimum(self.tile.mr, block.task.bottom - block.task.top - top)
        done: Index = 0
        for height, lower in zip(heights, (*heights[1:], 0)):
            passes = ceil_div(maximum(rows - done - lower, 0), height)
            passes = b.bind(passes, 0, self.tile.mr // height)
            with b.loop(passes) as i:
                row = b.bind(done + i * height, 0, self.tile.mr - height)
                tile = replace(block.task.tile, mr=height)
                self._few_rows(block, tile, top + row, offset + row * tile.nr)
            done += passes * height

    def _few_rows(self, block: _KBlock, tile: Tile, first: Index, offset: Index) -> None:
        """`_multiply`, straight from the packed weights."""
        b, weights, (at, task, k_block, k_axes, column) = self.b, self.operands.weights, block
        assert weights
        place = self.operands.in_panel(task, k_block, k_axes)
        if self.layout.group == 1:
            self._clear(k_block, offset, tile)
            rows = [self.operands.left_row(at, task, first + i) for i in range(tile.mr)]
            axes = k_axes, self.layout.word_axes
            gemv(b, self.chip, tile, rows, weights, place, task.left, *axes, self.sums, offset)
            return

        if self._is_slice(task):
            prefetch = self.operands.slice_prefetcher(task, k_block)
        else:
            prefetch = self.operands.stream_prefetcher(task, k_block, first, tile.mr)
        right = substitute(weights.codes, place | {weights.column: task.left + column})
        self._multiply(block, tile, first, right, offset, prefetch)

    def _prefetch_results(self, at: Place, top: Index, panel: Index) -> None:
        """Prefetch the lines that a tile's epilogue stores to, and those of a residual it adds."""
        b, nest, nr = self.b, self.nest, self.tile.nr
        reads = (x for x in outermost(Load, nest.value) if x.variables >= set(nest.axes))
        accesses = [(nest.buffers[0], nest.offset), *((x.buffer, x.offset) for x in reads)]
        with b.loop(self.tile.mr) as i:
            for buffer, offset in accesses:
                for j in range(0, nr, CACHE_LINE // buffer.dtype.itemsize):
                    place = {**at, **self.operands.row(top + i), self.layout.n_axis: panel * nr + j}
                    b.prefetch(buffer, coords.substitute(offset, place))

    def _epilogue(self, at: Place, task: Task, top: Index, offset: Index) -> None:
        b, tile, m, n_axis = self.b, task.tile, task.bottom, self.layout.n_axis
        with b.loop(tile.mr if m % tile.mr == 0 else minimum(tile.mr, m - top)) as i:
            for j in range(0, tile.nr, tile.lanes):
                with b.vector(self._first_column(task) + j, tile.lanes, n_axis.extent) as column:
                    total = b.load_whole(self.sums, offset + i * tile.nr + j, tile.lanes, column)
                    place = {**at, **self.operands.row(top + i), n_axis: column}
                    store_result(
                        b, self.nest, {self.config.contraction.outermost_sum: total}, place
                    )
