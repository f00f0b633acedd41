"""One schedule for every matrix product: matmul, einsum and convolution differ only in their reads.

The rows of the left factor are read where they lie, through its chain: for a convolution that is
implicit GEMM, with no im2col buffer. The right factor is read from panels one tile wide, packed
ahead of time if it is a weight. A task is a block of rows times one panel:

    for task in this thread's share:
        for slab of depth:            # the slab of the panel stays in the second-level cache
            for tile in the block:    # meanwhile the next slab is prefetched
                multiply
                after the last slab: apply the epilogue and store

Threads never split the depth, so their number cannot change a result's bits.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from stridewise import coords
from stridewise.coords import (
    Index,
    Var,
    ceil_div,
    flatten,
    maximum,
    minimum,
    product,
    unflatten,
    unproved,
)
from stridewise.ir.fused import Load, extents, find, load, typical, volume
from stridewise.ir.scalar import Node, const, index_value, substitute
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.passes.contraction import Contraction, find_contraction, is_constant
from stridewise.passes.layout import step_length
from stridewise.passes.nests import Nest
from stridewise.schedules.chip import CACHE_LINE, Chip
from stridewise.schedules.packing import (
    memory_order,
    pack_panel,
    pack_rows,
    plain_load,
    weights_chain,
)
from stridewise.schedules.tiles import STRIP, multiply, spill, tiles

_FEWEST_BLOCK_ROWS = 256
"""Every block reads all the weights, so blocks are this tall even if they outgrow the cache."""


def as_gemm(nest: Nest) -> Contraction | None:
    """The nest's product, unless it has one row and nothing to prepack: plain loops do better."""
    found = find_contraction(nest.stage)
    return found if found and (found.rows or is_constant(found.right)) else None


def schedule_gemm(nest: Nest, contraction: Contraction, chip: Chip) -> Kernel:
    return _Gemm(nest, contraction, chip).kernel()


class _Gemm:
    def __init__(self, nest: Nest, contraction: Contraction, chip: Chip) -> None:
        self.k, self.nest, self.product = KernelBuilder(nest.buffers), nest, contraction
        self.dtype = contraction.total.dtype
        lanes = chip.lanes(self.dtype)

        # Axes. One column axis goes across the vectors; any others just repeat the product.
        self.column = max(
            contraction.columns,
            key=lambda v: (min(typical(v.extent), lanes), -step_length(nest.offset, v)),
        )
        self.repeats = [v for v in contraction.columns if v is not self.column]
        self.rows = memory_order(contraction.left, contraction.rows)
        padded = {
            v for x in find(Load, contraction.left) for check in x.checks for v in check.variables
        }
        self.depth = sorted(
            memory_order(contraction.left, contraction.total.axes), key=lambda v: v not in padded
        )
        self.height = product(extents(self.rows))

        # Tiles, slabs and blocks.
        self.tile = min(
            tiles(chip, self.dtype), key=lambda t: t.cost(self.height, self.column.extent)
        )
        self.panels = ceil_div(self.column.extent, self.tile.columns)
        self.cut = max(self.depth, key=lambda v: typical(v.extent))
        taps = volume(self.depth) // max(typical(self.cut.extent), 1)
        room = chip.l2_bytes // 5 // (self.tile.columns * self.dtype.itemsize * max(taps, 1))
        self.slab = _even_slab(self.cut.extent, max(room, STRIP))
        self.slabs = ceil_div(self.cut.extent, self.slab)
        row_bytes = max(typical(self.cut.extent), 1) * self.dtype.itemsize
        block_rows = max(min(chip.l2_bytes // 4 // row_bytes, 1024), _FEWEST_BLOCK_ROWS)
        self.most_tiles = math.ceil(block_rows / self.tile.rows)

    def kernel(self) -> Kernel:
        k, tile = self.k, self.tile
        self.tiles = k.bind(ceil_div(self.height, tile.rows))
        blocks = k.bind(maximum(ceil_div(self.tiles, self.most_tiles), 1))
        self.block_tiles = k.bind(maximum(ceil_div(self.tiles, blocks), 1), 1, self.most_tiles)
        held_tiles = coords.bounds(self.block_tiles)[1]
        self.sums = k.scratch(
            self.dtype, (1 if self.slabs == 1 else held_tiles) * tile.rows * tile.columns
        )
        self._allocate_left(held_tiles)
        self._allocate_right()

        outer = (*self.product.batch, *self.repeats)
        batches, repeats = extents(self.product.batch), extents(self.repeats)
        tasks = (*batches, blocks, *repeats, self.panels)
        begin, end = k.share(product(tasks) * self.block_tiles)
        last_task = k.bind(ceil_div(end, self.block_tiles), 0, product(tasks))
        with k.loop(last_task, k.bind(begin // self.block_tiles)) as task:
            place = [k.bind(i, 0, n - 1) for i, n in zip(unflatten(task, tasks), tasks)]
            panel, block = place.pop(), place.pop(len(batches))
            at = dict(zip(outer, place))
            count = minimum(self.block_tiles, self.tiles - block * self.block_tiles)
            first = k.bind(maximum(begin - task * self.block_tiles, 0))
            last = k.bind(minimum(end - task * self.block_tiles, count), high=self.block_tiles)
            self._pack_left(at, block, identity=task // (product(repeats) * self.panels))
            with k.loop(self.slabs) as slab:
                self._slab(at, block, panel, slab, first, last)
        packing = "prepacked" if self.weights else "packed as it runs"
        sizes = " x ".join(
            map(str, (self.height, self.column.extent, product(extents(self.depth))))
        )
        return k.finish("gemm", f"{sizes}, {tile} tiles, {packing}")

    def _slab(
        self,
        at: Mapping[Var, Index],
        block: Index,
        panel: Index,
        slab: Index,
        first: Index,
        last: Index,
    ) -> None:
        k, tile = self.k, self.tile
        is_even = self.cut.extent % self.slab == 0
        step = k.placeholder(
            self.slab if is_even else minimum(self.slab, self.cut.extent - slab * self.slab)
        )
        depth = [step if v is self.cut else v for v in self.depth]
        at = {**at, self.cut: slab * self.slab + step}
        column = k.placeholder(tile.columns)
        right = self._right(at, panel, slab, depth, column)
        with k.loop(last, first) as t:
            top = (block * self.block_tiles + t) * tile.rows
            rows = [self._left(at, top + i, t * tile.rows + i) for i in range(tile.rows)]
            sums = multiply(
                k,
                tile,
                rows,
                right,
                column,
                depth,
                lambda strip: self._prefetch(at, panel, slab, t, strip),
            )
            offset = 0 if self.slabs == 1 else t * tile.rows * tile.columns
            spill(k, sums, self.sums, offset, tile.columns, slab)
            with k.when(index_value(slab + 1) >= index_value(self.slabs)):
                self._epilogue(at, top, panel, offset)

    def _row(self, row: Index) -> dict[Var, Index]:
        """The coordinates of a row: Merge, seen from above."""
        return dict(zip(self.rows, unflatten(row, extents(self.rows))))

    # The left factor: read in place if it is a plain load, else evaluated once for each block.

    def _allocate_left(self, held_tiles: int) -> None:
        self.left_rows = None
        if not isinstance(self.product.left, Load):
            size = held_tiles * self.tile.rows * product(extents(self.depth))
            self.left_rows = self.k.scratch(self.dtype, size)
            self.left_identity = self.k.cell(index_value(-1))

    def _pack_left(self, at: Mapping[Var, Index], block: Index, identity: Index) -> None:
        if self.left_rows:
            k = self.k
            with k.when(k.get(self.left_identity).ne(index_value(identity))):
                k.set(self.left_identity, index_value(identity))
                row = k.placeholder(self.block_tiles * self.tile.rows)
                source = minimum(block * row.extent + row, self.height - 1)
                value = substitute(self.product.left, {**at, **self._row(source)})
                pack_rows(k, value, [row, *self.depth], self.left_rows, self.tile.lanes)

    def _left(self, at: Mapping[Var, Index], row: Index, row_in_block: Index) -> Node:
        if self.left_rows:
            place = (row_in_block, *(at.get(v, v) for v in self.depth))
            return load(self.left_rows, flatten(place, (0, *extents(self.depth))))
        # Rows past the last repeat it, so a short tile needs no code of its own.
        row = row if self.height % self.tile.rows == 0 else minimum(row, self.height - 1)
        return substitute(self.product.left, {**at, **self._row(row)})

    # The right factor: panels of `[depth][tile.columns]`.

    def _allocate_right(self) -> None:
        self.weights = None
        self.source = plain_load(self.product.right)
        self.outer = [v for v in (*self.product.batch, *self.repeats)]
        axes = [*self.outer, *self.depth, self.column]
        if self.source and (chain := weights_chain(self.source, axes)):
            last, cut = len(axes) - 1, axes.index(self.cut)
            width = self.tile.columns
            chain = chain.pad(last, 0, self.panels * width - self.column.extent)
            chain = chain.unmerge(last, (self.panels, width))
            chain = chain.pad(cut, 0, self.slabs * self.slab - self.cut.extent)
            chain = chain.unmerge(cut, (self.slabs, self.slab))
            inner = [dim for dim in range(len(self.outer), last + 1) if dim != cut]
            chain = chain.pass_through([*range(len(self.outer)), last + 1, cut, *inner, last + 2])
            self.weights = self.k.packed(self.source.buffer, chain)
        else:
            self.panel = self.k.scratch(self.dtype, self._slab_size())

    def _slab_size(self) -> Index:
        others = product(v.extent for v in self.depth if v is not self.cut)
        return others * self.slab * self.tile.columns

    def _slab_offset(self, at: Mapping[Var, Index], panel: Index, slab: Index) -> Index:
        place = (*(at[v] for v in self.outer), panel, slab)
        return flatten(place, (*extents(self.outer), self.panels, self.slabs)) * self._slab_size()

    def _right(
        self, at: Mapping[Var, Index], panel: Index, slab: Index, depth: list[Var], column: Var
    ) -> Node:
        width = self.tile.columns
        if self.weights:
            sizes = tuple(self.slab if v is self.cut else v.extent for v in self.depth)
            offset = self._slab_offset(at, panel, slab) + flatten(depth, sizes) * width + column
            return substitute(self.product.right, {self.source: load(self.weights, offset)})
        # The panel keeps the source's own order of depth, so that packing reads it straight.
        value = substitute(self.product.right, at)
        order = memory_order(value, depth)
        flat = self.k.placeholder(product(extents(order)))
        value = substitute(value, dict(zip(order, unflatten(flat, extents(order)))))
        pack_panel(
            self.k, value, flat, self.column, panel * width, width, self.panel, 0, self.tile.lanes
        )
        return load(self.panel, flatten(order, extents(order)) * width + column)

    def _prefetch(
        self, at: Mapping[Var, Index], panel: Index, slab: Index, t: Index, strip: Index
    ) -> None:
        """Each tile of the block fetches its share of the next slab, a few lines to a strip."""
        if not self.source:
            return
        k, width = self.k, self.tile.columns
        line = CACHE_LINE // self.source.dtype.itemsize
        if self.weights:
            lines = ceil_div(ceil_div(STRIP * width, line), self.block_tiles)
            strips = ceil_div(self._slab_size(), STRIP * width)
            start = self._slab_offset(at, panel, slab + 1) + (t * strips + strip) * lines * line
            with k.loop(lines) as j:
                k.prefetch(self.weights, start + j * line)
            return
        outermost, *_, innermost = 2 * memory_order(self.source, self.depth)
        if coords.stride(self.source.offset, innermost) == 1 and outermost is self.cut:
            columns = ceil_div(width, self.block_tiles)
            following = panel * self.slabs + slab + 1
            place = {
                **at,
                **dict.fromkeys(self.depth, 0),
                self.cut: following % self.slabs * self.slab,
            }
            with k.loop(columns) as j:
                place[self.column] = following // self.slabs * width + t * columns + j
                k.prefetch(
                    self.source.buffer, coords.substitute(self.source.offset, place) + strip * STRIP
                )

    def _epilogue(self, at: Mapping[Var, Index], top: Index, panel: Index, offset: Index) -> None:
        k, tile = self.k, self.tile
        is_even = self.height % tile.rows == 0
        with k.loop(tile.rows if is_even else minimum(tile.rows, self.height - top)) as i:
            for j in range(0, tile.columns, tile.lanes):
                with k.vector(panel * tile.columns + j, tile.lanes, self.column.extent) as column:
                    place = (
                        {v: at[v] for v in self.outer} | self._row(top + i) | {self.column: column}
                    )
                    total = k.load_whole(
                        self.sums, offset + i * tile.columns + j, tile.lanes, column
                    )
                    value = substitute(
                        substitute(self.nest.value, {self.product.total: total}), place
                    )
                    k.store(self.nest.buffers[0], coords.substitute(self.nest.offset, place), value)


def _even_slab(extent: Index, most: int) -> Index:
    """A slab of at most `most` steps: all of `extent`, an even part of it, or whole strips."""
    if coords.at_most(extent, most):
        return maximum(extent, 1)
    sizes = range(most - most % STRIP, most // 2, -STRIP)
    return next((size for size in sizes if extent % size == 0), most - most % STRIP)
