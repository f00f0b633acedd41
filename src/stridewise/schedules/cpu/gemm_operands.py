"""How a GEMM's task reads its operands: where they lie, or packed, and fetched ahead of use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, flatten, maximum, minimum, unflatten
from stridewise.coords.loops import extents
from stridewise.ir.nests import Load, load
from stridewise.ir.scalar import Const, Node, index_value, select, substitute
from stridewise.ir.stages import find, outermost
from stridewise.kernel.builder import KernelBuilder
from stridewise.schedules.cpu.blocks import Task
from stridewise.schedules.cpu.chip import CACHE_LINE, Chip
from stridewise.schedules.cpu.gemm_config import GemmConfig
from stridewise.schedules.cpu.instructions import as_words
from stridewise.schedules.cpu.panels import prepack
from stridewise.schedules.operands import (
    memory_order,
    pack_panel,
    pack_rows,
    plain_load,
    transposed_vectors,
)

Place = Mapping[Var, Index]


class Operands:
    def __init__(self, b: KernelBuilder, config: GemmConfig, chip: Chip, block_rows: int) -> None:
        self.b, self.config, self.chip, self.tile = b, config, chip, config.tile
        self.layout = layout = config.layout
        left, right = config.contraction.left, config.contraction.right
        self.left, self.right = as_words(b, left, layout.group), as_words(b, right, layout.group)
        self.weights = None
        if config.is_prepacked:
            groups = config.contraction.groups
            scaling = outermost(Load, groups.term) if groups else ()
            beside = [x for x in scaling if layout.n_axis in x.variables]
            self.weights = prepack(b, right, layout, chip, beside)
        if config.fills_panel:
            self.panel = b.scratch(self.right.dtype, layout.k_block_size)
        if config.packs_rows:
            # Rows that are a power of two apart would all fall in one set of the cache.
            padding = CACHE_LINE // self.left.dtype.itemsize if config.transposes_rows else 0
            self.row_stride = config.k + padding
            self.packed_rows = b.scratch(self.left.dtype, block_rows * self.row_stride)

    def row(self, row: Index) -> dict[Var, Index]:
        """The coordinates of a row: for a convolution, those of an output pixel."""
        return dict(zip(self.config.m_axes, unflatten(row, extents(self.config.m_axes))))

    def left_row(self, at: Place, task: Task, row: Index) -> Node:
        """A row of the task's M block."""
        m, k_axes = task.bottom, self.layout.k_axes
        if self.config.packs_rows:
            position = flatten([at.get(v, v) for v in k_axes], extents(k_axes))
            return load(self.packed_rows, row * self.row_stride + position)
        # Rows past the last repeat it, so a short tile needs no code of its own.
        row = task.top + row if m % self.tile.mr == 0 else minimum(task.top + row, m - 1)
        return substitute(self.left, {**at, **self.row(row)})

    def pack_rows(self, at: Place, task: Task, is_gemv: Node) -> None:
        b, count = self.b, task.tiles * self.tile.mr
        if self.config.transposes_rows:
            self._transpose_rows(at, task.top, b.bind(minimum(count, task.bottom - task.top), 0))
            return
        if not isinstance(is_gemv, Const):  # A GEMV needs no rows past the last.
            rows = select(is_gemv, index_value(task.bottom - task.top), index_value(count))
            count = b.locate(rows, 1, count)
        row = b.placeholder(count)
        value = substitute(self.left, {**at, **self.row(minimum(task.top + row, task.bottom - 1))})
        pack_rows(b, value, [row, *self.layout.k_axes], self.packed_rows, self.tile.lanes)

    def _transpose_rows(self, at: Place, top: Index, count: Index) -> None:
        """Rows past the last keep leftovers, whose products are never stored."""
        b, lanes, (row,) = self.b, self.tile.lanes, self.config.m_axes
        depth, by_depth = b.merged(self.layout.k_axes)
        value = substitute(self.left, {**at, **by_depth})
        with b.loop(ceil_div(depth.extent, lanes)) as i:
            for y, vector in transposed_vectors(b, value, row, top, count, depth, i * lanes, lanes):
                with b.vector(i * lanes, lanes, depth.extent) as k:
                    b.store(self.packed_rows, (y - top) * self.row_stride + k, vector)

    def in_panel(self, task: Task, k_block: Index, k_axes: Sequence[Var] = ()) -> dict[Var, Index]:
        """Values for the variables of the packed weights, in a K block that `k_axes` walk."""
        weights, layout = self.weights, self.layout
        assert weights
        at = dict(zip(layout.outer, task.outer))
        at |= {weights.panel: task.panel, weights.k_block: k_block}
        if k_axes:
            at[weights.step] = k_axes[layout.k_axes.index(layout.blocked_axis)]
        return at

    def right_block(
        self, at: Place, task: Task, k_block: Index, k_axes: list[Var], column: Var
    ) -> Node:
        """One K block of the task's panel. If that must be filled, it is filled here."""
        b, nr, lanes = self.b, self.tile.nr, self.tile.lanes
        if weights := self.weights:
            place = self.in_panel(task, k_block, k_axes) | {weights.column: task.left + column}
            value, axes = substitute(weights.codes * weights.scale, place), [*k_axes, column]
            if not self.config.fills_panel:
                return value
            width = 2 * lanes if self.tile.vectors % 2 == 0 else lanes  # Bytes widen best in pairs.
            pack_rows(b, value, axes, self.panel, width, unroll=nr // width)
            return load(self.panel, flatten(axes, extents(axes)))
        # The panel keeps the source's own order of the K axes, so that packing reads it straight.
        value = substitute(self.right, at)
        order = memory_order(value, k_axes)
        flat, by_flat = b.merged(order)
        value, first = substitute(value, by_flat), task.panel * nr
        pack_panel(b, value, flat, self.layout.n_axis, first, nr, self.panel, 0, lanes)
        return load(self.panel, flatten(order, extents(order)) * nr + column)

    def prefetch_left(self, at: Place, task: Task, t: Index) -> None:
        """Prefetch a line of each row of tile `t`. Later panels find the rows in cache."""
        with self.b.when(index_value(task.panel) <= 0):
            for i in range(self.tile.mr):
                for read in find(Load, self.left_row(at, task, t * self.tile.mr + i)):
                    self.b.prefetch(read.buffer, read.offset)

    def stream_prefetcher(
        self, task: Task, k_block: Index, first: Index, rows: int
    ) -> Callable[[Index, int], None]:
        """For each strip of a pass that some `rows` from `first` on make over packed weights.

        Where there are several passes, each fetches its part of the next K block. Otherwise the
        first would wait for memory, and memory for the others.
        """
        b, weights = self.b, self.weights
        assert weights
        stream, all_rows = weights.stream.buffer, b.bind(maximum(task.bottom - task.top, rows))
        line, block = CACHE_LINE // stream.dtype.itemsize, self.layout.k_block_size
        block //= weights.steps_per_read
        near = self.chip.prefetch_bytes // stream.dtype.itemsize
        ahead = near + minimum(all_rows - rows, 1) * maximum(block - near, 0)
        start = b.bind(
            weights.start(self.in_panel(task, k_block)) + ahead + block * first // all_rows
        )

        def prefetch(strip: Index, length: int) -> None:
            size = length * self.tile.nr // weights.steps_per_read
            share = b.bind(ceil_div(size * rows, all_rows), 0, size)
            with b.loop(ceil_div(share, line)) as j:
                b.prefetch(stream, start + strip * share + j * line)

        return prefetch

    def slice_prefetcher(self, task: Task, k_block: Index) -> Callable[[Index, int], None]:
        """For each strip of a slice, which has one cache line in each row of its panel."""
        b, weights, width = self.b, self.weights, self.layout.nr
        assert weights
        stream = weights.stream.buffer
        ahead = weights.rows_in(self.chip.prefetch_bytes) * width
        start = b.bind(weights.start(self.in_panel(task, k_block)) + task.left + ahead)

        def prefetch(strip: Index, length: int) -> None:
            rows = max(length // weights.steps_per_read, 1)
            with b.loop(rows) as i:
                b.prefetch(stream, start + (strip * rows + i) * width)

        return prefetch

    def prefetch_right(
        self, at: Place, task: Task, k_block: Index, t: Index, strip: Index, length: int
    ) -> None:
        """Prefetch the share of the next K block that falls to one strip of tile `t`."""
        b, layout = self.b, self.layout
        if weights := self.weights:
            start, size = weights.start(self.in_panel(task, k_block + 1)), layout.k_block_size
            size, length = size // weights.steps_per_read, max(length // weights.steps_per_read, 1)
            task.prefetch(b, weights.stream.buffer, start, size, t, strip, length)
            return
        if not (source := plain_load(self.right)):
            return
        # If each column is one run in memory, each tile takes a few of the columns.
        order = memory_order(source, layout.k_axes)
        if order[0] is layout.blocked_axis and coords.stride(source.offset, order[-1]) == 1:
            columns = ceil_div(layout.nr, task.tiles)
            following = task.panel * layout.k_blocks + k_block + 1
            place = {**at, **dict.fromkeys(order, 0)}
            place[layout.blocked_axis] = following % layout.k_blocks * layout.kc
            with b.loop(columns) as j:
                place[layout.n_axis] = following // layout.k_blocks * layout.nr + t * columns + j
                b.prefetch(source.buffer, coords.substitute(source.offset, place) + strip * length)
        # If each step of K is, as in a gradient's product, each tile takes a few of the steps.
        elif len(order) == 1 and coords.stride(source.offset, layout.n_axis) == 1:
            steps = ceil_div(length, task.tiles)
            following = task.panel * layout.k_blocks + k_block + 1
            first = following % layout.k_blocks * layout.kc + strip * length + t * steps
            with b.when(index_value(t * steps) < length), b.loop(steps) as k:
                for j in range(0, layout.nr, CACHE_LINE // source.dtype.itemsize):
                    column = following // layout.k_blocks * layout.nr + j
                    place = {**at, layout.blocked_axis: first + k, layout.n_axis: column}
                    b.prefetch(source.buffer, coords.substitute(source.offset, place))
