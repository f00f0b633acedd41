"""How the result of a contraction is cut into tasks: M blocks of tiles, times panels of columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from stridewise.coords import Index, Shape, bounds, ceil_div, maximum, minimum, product
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import index_value
from stridewise.kernel.builder import KernelBuilder
from stridewise.schedules.cpu.chip import CACHE_LINE
from stridewise.schedules.cpu.microkernel import Tile


@dataclass(frozen=True)
class Task:
    """The tiles from `first` up to `last` of one M block, against one panel."""

    outer: list[Index]
    """The coordinates of the batch, then those of the repeats."""
    panel: Index
    top: Index
    """The first row of the block."""
    bottom: Index
    """The row after the last that is multiplied by the same matrix."""
    tiles: Index
    """How many tiles a whole block has."""
    first: Index
    last: Index
    block: Index
    """A number that is equal for tasks that have the same rows."""
    tile: Tile
    left: Index = 0
    """Where the tile's columns begin in the panel, if it is only a slice of that."""

    def prefetch(
        self,
        b: KernelBuilder,
        weights: Buffer,
        start: Index,
        size: Index,
        t: Index,
        strip: Index,
        length: int,
    ) -> None:
        """While one K block is in use, each tile `t` fetches its share of the next, by strips."""
        line = CACHE_LINE // weights.dtype.itemsize
        lines = ceil_div(ceil_div(length * self.tile.nr, line), self.tiles)
        strips = ceil_div(size, length * self.tile.nr)
        with b.loop(lines) as j:
            b.prefetch(weights, start + ((t * strips + strip) * lines + j) * line)


@contextmanager
def tasks(
    b: KernelBuilder,
    tile: Tile,
    most_tiles: int,
    least_tiles: Index,
    *,
    batch: Shape = (),
    m: Index,
    repeats: Shape = (),
    panels: Index,
    slices: Index = 1,
) -> Iterator[Task]:
    """Loop over this run's tasks. The unit of work is one tile, so many threads have some.

    If there is a single tile to a panel, that may be cut into `slices`. Those are then the units,
    and what a task's `first` and `last` count.
    """
    tiles = ceil_div(m, tile.mr)
    blocks = maximum(ceil_div(tiles, most_tiles), 1)
    per_block = ceil_div(tiles, blocks)  # With no rows there is no task, which would pack one.
    units = product((*batch, blocks, *repeats, panels)) * per_block * slices
    per_block = maximum(per_block, 1)
    begin, end = b.share(units, least_tiles * slices, per_block * slices)
    tiles, blocks, per_block = b.bind(tiles), b.bind(blocks), b.bind(per_block, 1, most_tiles)
    slices = b.bind(slices)
    grain = b.bind(per_block * slices)
    shape = (*batch, blocks, *repeats, panels)
    with b.loop(b.bind(ceil_div(end, grain), 0, product(shape)), b.bind(begin // grain)) as task:
        *outer, panel = b.unflattened(task, shape)
        first_tile = outer.pop(len(batch)) * per_block
        first = b.bind(maximum(begin - task * grain, 0))
        remaining = (tiles - first_tile) * slices
        last = b.bind(minimum(end - task * grain, minimum(grain, remaining)), high=grain)
        block = task // (product(repeats) * panels)
        yield Task(outer, panel, first_tile * tile.mr, m, per_block, first, last, block, tile)


def whole_or_sliced(b: KernelBuilder, task: Task, slices: Index) -> Iterator[Task]:
    """The caller's loop body runs for the task's tiles, or else for each slice that it has."""
    if slices == 1:
        yield task
        return
    count, most = index_value(slices), bounds(slices)[1]
    is_whole = b.hold(count.eq(1) | count.eq(index_value(task.last - task.first)))
    with b.when(is_whole):
        yield replace(task, last=b.bind(minimum(task.last, task.tiles), high=task.tiles))
    narrow = replace(task.tile, vectors=task.tile.vectors // most)
    with b.when(~is_whole), b.loop(task.last, task.first) as i:
        left = b.bind(i, 0, most - 1) * narrow.nr
        yield replace(task, tiles=1, first=0, last=1, tile=narrow, left=left)


@contextmanager
def routed_tasks(
    b: KernelBuilder,
    tile: Tile,
    most_tiles: int,
    least_rows: Index,
    *,
    m: Index,
    choose: Callable[[Index], Index],
    repeats: Shape,
    panels: Index,
) -> Iterator[Task]:
    """Loop over this run's tasks, where each row will `choose` the first outer coordinate.

    An M block is a stretch of rows that make the same choice. The unit of work is one row of one
    panel, and a task goes to the run that has its first unit, so threads never move a block's ends.
    """
    height, shape = most_tiles * tile.mr, (*repeats, panels)
    width = product(shape)
    begin, end = b.share(m * width, least_rows)
    first_row = b.bind(begin // (width * height) * height)
    last_row = b.bind(minimum(ceil_div(end, width * height) * height, m), high=m)
    start = b.cell(index_value(first_row))
    with b.loop(last_row, first_row) as row:
        choice, following = choose(row), choose(minimum(row + 1, m - 1))
        is_cut = index_value((row + 1) % height).eq(0) | index_value(row + 1).eq(index_value(m))
        with b.when(is_cut | index_value(choice).ne(index_value(following))):
            top = b.locate(b.get(start), 0, row)
            b.set(start, index_value(row + 1))
            count = b.bind(row + 1 - top, 1, minimum(height, bounds(m)[1]))
            tiles = b.bind(ceil_div(count, tile.mr))
            low, high = (
                b.bind(minimum(ceil_div(maximum(x - top * width, 0), count), width), 0, width)
                for x in (begin, end)
            )
            with b.loop(high, low) as task:
                *outer, panel = b.unflattened(task, shape)
                yield Task([choice, *outer], panel, top, top + count, tiles, 0, tiles, top, tile)
