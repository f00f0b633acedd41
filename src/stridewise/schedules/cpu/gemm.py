"""One schedule for every matrix product: matmul, einsum and convolution differ only in their reads.

The rows of the left factor are read where they lie, through its chain: for a convolution that is
implicit GEMM, with no im2col buffer. The right factor is read from panels one tile wide, packed
ahead of time if it is a weight. Narrow weights are widened a slab at a time, or for a few rows in
registers.

    for task in this run:             # a block of rows, and a panel
        for slab of depth:            # the slab of the panel stays in the second-level cache
            for tile in the block:    # meanwhile the next slab is prefetched
                multiply
                after the last slab: apply the epilogue and store

Threads never split the depth, so their number cannot change a result's bits.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, flatten, maximum, minimum, product, unflatten
from stridewise.coords.loops import estimate, extents, step_length, trip_count
from stridewise.dtypes import boolean
from stridewise.ir.nests import Buffer, Load, Nest, load
from stridewise.ir.scalar import Const, Node, const, fma, index_value, select, substitute
from stridewise.ir.stages import find, outermost
from stridewise.kernel.builder import KernelBuilder, pair_products
from stridewise.kernel.ir import Kernel
from stridewise.passes.stages.contraction import Contraction, find_contraction, is_constant
from stridewise.schedules.cpu.blocks import Task, prefetch_slab, tasks
from stridewise.schedules.cpu.chip import CACHE_LINE, Chip
from stridewise.schedules.cpu.gemv import multiply_row
from stridewise.schedules.cpu.microkernel import (
    STRIP,
    best_tile,
    interior_and_border,
    multiply,
    spill,
    store_result,
)
from stridewise.schedules.cpu.pairs import in_pairs
from stridewise.schedules.cpu.panels import Cuts, prepack, split_scale
from stridewise.schedules.cpu.variant import Variant
from stridewise.schedules.operands import (
    is_contiguous,
    memory_order,
    pack_panel,
    pack_rows,
    plain_load,
)

_TALL_BLOCK = 256
"""Rows enough to make up for fetching or packing all of the right factor once more."""
_FEW_COLUMNS = 16
_FEW_ROWS = 3
_CACHES_OUTGROWN = 4
_PRODUCTS_FOR_A_RUN = 1 << 18

Place = Mapping[Var, Index]


def as_gemm(nest: Nest) -> Contraction | None:
    """The nest's product, unless it has one row and nothing to prepack: plain loops do better."""
    found = find_contraction(nest.stage)
    if not found or not (found.m_axes or is_constant(found.right)):
        return None

    def is_stored_in_order(v: Var) -> bool:
        return coords.stride(nest.offset, v) == 1 and estimate(v.extent) >= _FEW_COLUMNS

    # Between two tensors that the caller laid out, as in a lone convolution of channels-first
    # images, vectors run along the rows: packing those is cheaper than scattering the result.
    for v in filter(is_stored_in_order, found.m_axes):
        if all(is_contiguous(read, v, _FEW_COLUMNS) for read in find(Load, found.left)):
            return found.transposed()
    return found


def schedule_gemm(
    nest: Nest, contraction: Contraction, chip: Chip, fast_algorithms: bool, variant: Variant
) -> Kernel:
    return _Gemm(nest, contraction, chip, fast_algorithms, variant).kernel()


class _Gemm:
    def __init__(
        self,
        nest: Nest,
        contraction: Contraction,
        chip: Chip,
        fast_algorithms: bool,
        variant: Variant,
    ) -> None:
        self.b, self.nest, self.chip = KernelBuilder(nest.buffers), nest, chip
        self.pairs = (
            in_pairs(self.b, contraction) if chip.bfloat16_pairs and fast_algorithms else None
        )
        self.product = self.pairs or contraction
        self.dtype = contraction.total.dtype
        self._sort_axes(chip.lanes(self.dtype))
        # For a few rows, FP8 weights widen fastest in pairs of vectors.
        has_float8 = any(x.buffer.fits_f16 for x in find(Load, contraction.right))
        grain = 2 if has_float8 and coords.bounds(self.height)[0] <= _FEW_ROWS else 1
        sizes = self.height, self.column.extent
        self.tile = best_tile(chip, self.dtype, *sizes, variant.tile_rank, grain)
        self.panels = ceil_div(self.column.extent, self.tile.columns)

        self._cut_depth(variant)
        cuts = Cuts(self.outer, self.depth, self.column, self.tile.columns, self.cut, self.slab)
        self.source = plain_load(self.product.right)
        self.weights = prepack(self.b, self.product.right, cuts, chip)
        self.is_short = self._is_short()
        self.most_tiles = math.ceil(self._block_rows() * variant.block_scale / self.tile.rows)
        held = min(self.most_tiles, max(coords.bounds(ceil_div(self.height, self.tile.rows))[1], 1))
        self.tile_size = self.tile.rows * self.tile.columns
        self.sums = self.b.scratch(self.dtype, self.tile_size * (1 if self.slabs == 1 else held))
        if not (self.weights and self.weights.is_plain):
            self.panel = self.b.scratch(self.dtype, self.slab_size)
        self.packed_rows: Buffer | None = None
        if self.packs_rows:
            size = held * self.tile.rows * self.deep
            self.packed_rows = self.b.scratch(self.dtype, size)

    def _sort_axes(self, lanes: int) -> None:
        left, columns = self.product.left, self.product.n_axes
        # One column axis goes across the vectors; any others just repeat the product.
        self.column = max(
            columns,
            key=lambda v: (min(estimate(v.extent), lanes), -step_length(self.nest.offset, v)),
        )
        self.repeats = [v for v in columns if v is not self.column]
        self.outer = [*self.product.batch, *self.repeats]
        self.rows = memory_order(left, self.product.m_axes)
        self.depth = memory_order(left, self.product.k_axes)
        self.height, self.deep = (product(extents(axes)) for axes in (self.rows, self.depth))
        self.packs_rows = not isinstance(left, Load)  # Then each block is evaluated into scratch.

    def _cut_depth(self, variant: Variant) -> None:
        """Cut the longest axis of the depth into slabs, but no block that shares a scale."""
        _, scale = split_scale(self.product.right, self.depth[-1])
        blocks = [v for v in self.depth if v in scale.variables]
        self.cut = max(blocks or self.depth, key=lambda v: estimate(v.extent))
        taps = product(v.extent for v in self.depth if v is not self.cut)
        step_bytes = max(estimate(taps), 1) * self.tile.columns * self.dtype.itemsize
        most = int(self.chip.l2_bytes / 5 * variant.slab_scale) // step_bytes
        self.slab = _even_slab(self.cut.extent, most, 1 if blocks else STRIP)
        self.slabs = ceil_div(self.cut.extent, self.slab)
        self.slab_size = taps * self.slab * self.tile.columns
        self.row_length = self.deep if blocks or self.packs_rows else self.cut.extent

    def _is_short(self) -> Node:
        """Whether there are so few rows that each had better go through the weights by itself."""
        weights, is_known = self.weights, isinstance(self.height, int)
        # A tile is chosen to fit a known height, but plain weights are all that it takes directly.
        if not weights or self.pairs or not self.dtype.is_float or (weights.is_plain and is_known):
            return const(False, boolean)
        return index_value(self.height) <= _FEW_ROWS

    def _block_rows(self) -> int:
        chip = self.chip
        row_bytes = max(estimate(self.row_length), 1) * self.dtype.itemsize
        right_bytes = trip_count([*self.depth, *self.product.n_axes]) * self.dtype.itemsize
        if self.weights and self.weights.is_plain and right_bytes <= chip.l2_bytes // 4:
            # The weights stay in cache anyway. Short blocks keep the result's rows there too.
            return max(chip.l1_bytes // 4 // row_bytes, 2 * self.tile.rows)
        return max(min(chip.l2_bytes // 4 // row_bytes, 4 * _TALL_BLOCK), _TALL_BLOCK)

    def kernel(self) -> Kernel:
        b, tile = self.b, self.tile
        least = ceil_div(_PRODUCTS_FOR_A_RUN, maximum(self.tile_size * self.deep, 1))
        is_plain = self.weights and self.weights.is_plain  # Else each run fills its panel anew.
        with tasks(
            b,
            tile,
            self.most_tiles,
            least if is_plain else maximum(least, minimum(64, self.height) // tile.rows),
            batch=extents(self.product.batch),
            height=self.height,
            repeats=extents(self.repeats),
            panels=self.panels,
        ) as task:
            at = dict(zip(self.outer, task.outer))
            if self.packed_rows:
                with b.once_for(task.block):
                    row = b.placeholder(self._rows_to_pack(task))
                    place = at | self._row(minimum(task.top + row, self.height - 1))
                    value = substitute(self.product.left, place)
                    pack_rows(b, value, [row, *self.depth], self.packed_rows, tile.lanes)
            with b.loop(maximum(self.slabs, 1)) as slab:
                self._slab(at, task, slab)
        packing = "prepacked" if self.weights else "packed as it runs"
        sizes = f"{self.height} x {self.column.extent} x {self.deep}"
        pairs = " bfloat16 pairs" if self.pairs else ""
        return b.finish("gemm", f"{sizes}{pairs}, {tile} tiles, {packing}")

    def _rows_to_pack(self, task: Task) -> Index:
        whole = task.tiles * self.tile.rows
        if isinstance(self.is_short, Const):
            return whole
        rows = select(self.is_short, index_value(self.height - task.top), index_value(whole))
        return self.b.locate(rows, 1, whole)

    def _slab(self, at: Place, task: Task, slab: Index) -> None:
        b, tile = self.b, self.tile
        remaining = self.cut.extent - slab * self.slab
        is_even = self.cut.extent % self.slab == 0 and coords.bounds(self.cut.extent)[0] > 0
        step = b.placeholder(self.slab if is_even else minimum(self.slab, remaining))
        depth = [step if v is self.cut else v for v in self.depth]
        inside = {**at, self.cut: slab * self.slab + step}
        column = b.placeholder(tile.columns)
        with b.when(~self.is_short):
            right = self._right(inside, task, slab, depth, column)
        with b.loop(task.last, task.first) as t:
            rows = [self._left(inside, task, t * tile.rows + i) for i in range(tile.rows)]
            top, is_last = (
                task.top + t * tile.rows,
                index_value(slab + 1) >= index_value(self.slabs),
            )
            if self._outgrows_cache(self.product.n_axes):
                with b.when(is_last):
                    self._prefetch_results(at, top, task.panel)

            def prefetch(strip: Index) -> None:
                self._prefetch_right(at, task, slab, t, strip)
                if len(depth) == 1 and not self.packed_rows and self._outgrows_cache(self.depth):
                    self._prefetch_left(
                        {**at, self.cut: slab * self.slab + strip * STRIP}, task, t + 1
                    )

            accumulate = pair_products if self.pairs else fma
            offset = 0 if self.slabs == 1 else t * self.tile_size
            if self.is_short is not const(False, boolean):
                with b.when(self.is_short):
                    self._row_by_row(inside, task, slab, depth, t, offset)
            if self.is_short is not const(True, boolean):
                with b.when(~self.is_short):
                    for version in interior_and_border(b, rows, depth):
                        sums = multiply(
                            b, tile, version, right, column, depth, prefetch, accumulate
                        )
                        spill(b, sums, self.sums, offset, tile.columns, slab)
            with b.when(is_last):
                self._epilogue(at, top, task.panel, offset)

    def _row_by_row(
        self, at: Place, task: Task, slab: Index, depth: list[Var], t: Index, offset: Index
    ) -> None:
        b, tile, weights = self.b, self.tile, self.weights
        assert weights
        with b.loop(minimum(tile.rows, self.height - task.top - t * tile.rows)) as i:
            sums = offset + i * tile.columns
            with b.when(index_value(slab) <= 0):
                for j in range(0, tile.columns, tile.lanes):
                    b.store_whole(self.sums, sums + j, const(0, self.dtype), tile.lanes)
            row = self._left(at, task, t * tile.rows + i)
            multiply_row(
                b, tile, row, weights, self._in_panel(task, slab, depth), depth, self.sums, sums
            )

    def _row(self, row: Index) -> dict[Var, Index]:
        """The coordinates of a row: for a convolution, those of an output pixel."""
        return dict(zip(self.rows, unflatten(row, extents(self.rows))))

    def _left(self, at: Place, task: Task, row: Index) -> Node:
        if self.packed_rows:
            position = flatten([at.get(v, v) for v in self.depth], extents(self.depth))
            return load(self.packed_rows, row * self.deep + position)
        # Rows past the last repeat it, so a short tile needs no code of its own.
        row += task.top
        row = row if self.height % self.tile.rows == 0 else minimum(row, self.height - 1)
        return substitute(self.product.left, {**at, **self._row(row)})

    def _in_panel(self, task: Task, slab: Index, depth: Sequence[Var] = ()) -> dict[Var, Index]:
        """The variables of the packed weights, for one slab."""
        weights = self.weights
        assert weights
        at = dict(zip(self.outer, task.outer)) | {weights.panel: task.panel, weights.slab: slab}
        return at | ({weights.step: depth[self.depth.index(self.cut)]} if depth else {})

    def _right(self, at: Place, task: Task, slab: Index, depth: list[Var], column: Var) -> Node:
        width = self.tile.columns
        if weights := self.weights:
            place = self._in_panel(task, slab, depth) | {weights.column: column}
            value = substitute(weights.codes * weights.scale, place)
            if weights.is_plain:
                return value
            lanes = self.tile.lanes * (2 - self.tile.vectors % 2)  # Bytes widen best in pairs.
            pack_rows(self.b, value, [*depth, column], self.panel, lanes, unroll=width // lanes)
            return load(self.panel, flatten([*depth, column], extents([*depth, column])))
        # The panel keeps the source's own order of depth, so that packing reads it straight.
        value = substitute(self.product.right, at)
        order = memory_order(value, depth)
        flat = self.b.placeholder(product(extents(order)))
        value = substitute(value, dict(zip(order, unflatten(flat, extents(order)))))
        first = task.panel * width
        pack_panel(self.b, value, flat, self.column, first, width, self.panel, 0, self.tile.lanes)
        return load(self.panel, flatten(order, extents(order)) * width + column)

    def _outgrows_cache(self, axes: Sequence[Var]) -> bool:
        """Whether the rows, times `axes`, are so many that they are likely to come from memory."""
        size = trip_count([*self.product.batch, *self.rows, *axes]) * self.dtype.itemsize
        return size > _CACHES_OUTGROWN * self.chip.l2_bytes

    def _prefetch_left(self, at: Place, task: Task, t: Index) -> None:
        """A line of each row of a tile. Later panels find the rows in cache."""
        with self.b.when(index_value(task.panel) <= 0):
            for i in range(self.tile.rows):
                for read in find(Load, self._left(at, task, t * self.tile.rows + i)):
                    self.b.prefetch(read.buffer, read.offset)

    def _prefetch_results(self, at: Place, top: Index, panel: Index) -> None:
        """The lines that a tile's epilogue will store to, and those of a residual that it adds."""
        b, nest, width = self.b, self.nest, self.tile.columns
        reads = (x for x in outermost(Load, nest.value) if x.variables >= set(nest.axes))
        accesses = [(nest.buffers[0], nest.offset), *((x.buffer, x.offset) for x in reads)]
        with b.loop(self.tile.rows) as i:
            for buffer, offset in accesses:
                for j in range(0, width, CACHE_LINE // buffer.dtype.itemsize):
                    place = {**at, **self._row(top + i), self.column: panel * width + j}
                    b.prefetch(buffer, coords.substitute(offset, place))

    def _prefetch_right(self, at: Place, task: Task, slab: Index, t: Index, strip: Index) -> None:
        b, width = self.b, self.tile.columns
        if self.weights:
            start = self.weights.slab_start(self._in_panel(task, slab + 1), self.depth)
            stream = self.weights.stream.buffer
            prefetch_slab(b, stream, start, self.slab_size, task, t, strip, self.tile)
            return
        if not self.source:
            return
        # What will be packed next: if each column is one run in memory, some columns to a tile.
        order = memory_order(self.source, self.depth)
        if order[0] is self.cut and coords.stride(self.source.offset, order[-1]) == 1:
            columns = ceil_div(width, task.tiles)
            following = task.panel * self.slabs + slab + 1
            place = {**at, **dict.fromkeys(order, 0), self.cut: following % self.slabs * self.slab}
            with b.loop(columns) as j:
                place[self.column] = following // self.slabs * width + t * columns + j
                start = coords.substitute(self.source.offset, place)
                b.prefetch(self.source.buffer, start + strip * STRIP)

    def _epilogue(self, at: Place, top: Index, panel: Index, offset: Index) -> None:
        b, tile, nest = self.b, self.tile, self.nest
        is_even = self.height % tile.rows == 0
        with b.loop(tile.rows if is_even else minimum(tile.rows, self.height - top)) as i:
            for j in range(0, tile.columns, tile.lanes):
                with b.vector(panel * tile.columns + j, tile.lanes, self.column.extent) as column:
                    total = b.load_whole(
                        self.sums, offset + i * tile.columns + j, tile.lanes, column
                    )
                    place = {**at, **self._row(top + i), self.column: column}
                    store_result(b, nest, {self.product.total: total}, place)


def _even_slab(extent: Index, most: int, grain: int) -> int:
    """A slab of up to `most` steps: all of `extent`, an even part of it, or whole grains."""
    most = max(most, grain)
    if coords.at_most(extent, most):
        return max(coords.bounds(extent)[1], 1)
    sizes = range(most - most % grain, most // 2, -grain)
    if even := next((size for size in sizes if extent % size == 0), None):
        return even
    if not isinstance(extent, int):
        return sizes[0]
    # Packed weights fill their last slab with zeros, so it should be nearly as deep as the others.
    return math.ceil(extent / math.ceil(extent / sizes[0]) / grain) * grain
