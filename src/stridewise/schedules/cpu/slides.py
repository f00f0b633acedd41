"""Recognizing windows that slide along an image's rows, and choosing their tiles and blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.coords import Index, Var, at_most, axis, bounds, stride
from stridewise.coords.loops import estimate, step_length, trip_count
from stridewise.dtypes import f32, f64
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import Node, substitute, walk
from stridewise.ir.stages import Lookup, Ordered, Reduce, find
from stridewise.passes.stages.contraction import factors, sole_reduction
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.operands import memory_order, plain_load

_LONGEST_STRIDE = 8
_LONGEST_SUM = 1 << 13
"""A result has one accumulator, whose rounding error grows with the number of terms."""
_SUM_FOR_A_SCATTER = 32
"""This many terms hide the cost of storing a vector of results lane by lane."""
_LEAST_LANE_USE = 0.7
"""With less, vectors along the filters do better, if there are enough of those."""
_MOST_TILE_SIDE = 8
_MOST_UNROLLED_STEPS = 96
_UNALIGNED_LOAD = 1.5
"""Every other vector straddles two cache lines, and takes two loads."""


class Slide(NamedTuple):
    """Two loops that an image depends on only through `stride * position + dilation * tap`.

    The stride or the dilation is one. A loop that the nest lacks has an extent of one.
    """

    position: Var
    tap: Var
    stride: int = 1
    dilation: int = 1

    @property
    def taps(self) -> int:
        return trip_count([self.tap])

    def pixel(self, position: Index, tap: Index) -> Index:
        return self.stride * position + self.dilation * tap

    def span(self, positions: int) -> int:
        """How many pixels the windows at so many positions cover."""
        return self.stride * (positions - 1) + self.dilation * (self.taps - 1) + 1


@dataclass(frozen=True)
class Windows:
    """A `total` of `image`, or of its product with `weight`, over channels and taps."""

    total: Reduce
    image: Node
    weight: Node | None
    down: Slide
    across: Slide
    channels: tuple[Var, ...]
    """The reduction's other loops."""
    filters: tuple[Var, ...]
    """The axes along which only the weight varies."""
    batch: tuple[Var, ...]


class WindowTile(NamedTuple):
    filters: int
    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.filters}x{self.rows}x{self.width}"


class Blocking(NamedTuple):
    tile: WindowTile
    height: int
    width: int
    """A task's block of positions, which is made of whole tiles."""
    unrolled: tuple[Var, ...]

    def copy_shape(self, windows: Windows) -> tuple[int, ...]:
        """The block of the image in scratch: `[channels][row][phase][column]`."""
        across, lanes = windows.across, self.tile.lanes
        columns = min(self.width, across.position.bounds[1] + 1)
        pitch = math.ceil(across.span(columns) / across.stride / lanes) * lanes
        channels = (trip_count([v]) for v in windows.channels)
        return *channels, windows.down.span(self.height), across.stride, pitch


def as_windows(nest: Nest, chip: Chip) -> tuple[Windows, Blocking] | None:
    """The nest's windows and their blocking, if vectors do best along the image's rows."""
    total = None if isinstance(nest.value, Ordered) else sole_reduction(nest.value)
    if not total or total.dtype not in (f32, f64) or find(Lookup, total):
        return None
    is_static = all(isinstance(v.extent, int) for v in total.axes)
    if not is_static or trip_count(total.axes) > _LONGEST_SUM:
        return None
    pair = factors(total)
    for image, weight in (*(itertools.permutations(pair) if pair else ()), (total.term, None)):
        if windows := _windows(nest, total, image, weight):
            blocking = _blocking(windows, chip)
            return (windows, blocking) if _pays(nest, windows, blocking, chip) else None
    return None


def _windows(nest: Nest, total: Reduce, image: Node, weight: Node | None) -> Windows | None:
    if not total.variables.issuperset(nest.axes) or (weight and not plain_load(weight)):
        return None
    shared = weight.variables if weight else frozenset()
    positions = memory_order(image, [v for v in nest.axes if v not in shared])
    read = max(find(Load, image), key=lambda x: trip_count(x.variables), default=None)
    if not (positions and read):
        return None
    # The taps of a transposed convolution run backwards.
    flips = {v: v.high - v for v in total.axes if estimate(stride(read.offset, v) or 0) < 0}
    image, weight = substitute(image, flips), weight and substitute(weight, flips)
    offset, taps = read.offset, memory_order(image, total.axes)[::-1]
    across = _slide(image, offset, positions.pop(), taps)
    if not across or stride(offset, across.position) != across.stride:
        return None
    taps = [v for v in taps if v is not across.tap]
    down = _slide(image, offset, positions[-1], taps) if positions else None
    down = down or Slide(axis(1), axis(1))
    channels = tuple(v for v in reversed(taps) if v is not down.tap)
    others = [
        v for v in nest.in_stored_order(nest.axes) if v not in (down.position, across.position)
    ]
    filters = tuple(v for v in others if v not in image.variables)
    batch = tuple(v for v in others if v not in filters)
    if down.taps * across.taps == 1:
        return None
    return Windows(total, image, weight, down, across, channels, filters, batch)


def _slide(image: Node, offset: Index, position: Var, taps: Sequence[Var]) -> Slide | None:
    """`position` with the first of `taps` that it slides with. `offset` suggests the steps."""
    indices = [index for node in walk(image) for index in node.indices]
    slopes = [stride(index, position) for index in indices]
    if None in slopes:
        return None
    for tap in taps:
        step, spacing = (step_length(offset, v) for v in (position, tap))
        if not (unit := min(step, spacing)):
            continue
        slide = Slide(position, tap, step // unit, spacing // unit)
        has_gaps = slide.stride > min(slide.taps, _LONGEST_STRIDE)
        if has_gaps or slide.dilation >= estimate(position.extent):
            continue
        pairs = ((slope, stride(index, tap)) for slope, index in zip(slopes, indices))
        if all(
            x is not None and y is not None and x * slide.dilation == y * slide.stride
            for x, y in pairs
        ):
            return slide
    return Slide(position, axis(1))


def _pays(nest: Nest, windows: Windows, blocking: Blocking, chip: Chip) -> bool:
    position, lanes = windows.across.position, blocking.tile.lanes
    columns, step = estimate(position.extent), step_length(nest.offset, position)
    copied = math.prod(blocking.copy_shape(windows)) * windows.image.dtype.itemsize
    if columns < 4 or copied > chip.l2_bytes:
        return False
    if step > 1 and trip_count(windows.total.axes) < _SUM_FOR_A_SCATTER:
        return False
    whole = chip.lanes(windows.total.dtype)
    if not (long := [v for v in windows.filters if at_most(whole, v.extent)]):
        return True
    is_channels_first = all(step < step_length(nest.offset, v) for v in long)
    return is_channels_first and columns / math.ceil(columns / lanes) / whole >= _LEAST_LANE_USE


def _blocking(windows: Windows, chip: Chip) -> Blocking:
    down, across, tile = windows.down, windows.across, _best_tile(windows, chip)
    planes = trip_count(windows.channels)
    # With one plane, copying is much of the work, and must not leave the first cache.
    room = (chip.l1_bytes // 2 if planes == 1 else chip.l2_bytes // 4) // planes
    room //= windows.image.dtype.itemsize
    most_columns = (room // down.span(tile.rows) - across.span(1)) // across.stride
    width = _block_length(across, max(most_columns, 2 * across.span(1)), tile.width)
    most_rows = (room // across.span(width) - down.span(1)) // down.stride + 1
    height = _block_length(down, most_rows, tile.rows)
    return Blocking(tile, height, width, _unrolled(windows, tile))


def _block_length(slide: Slide, most: int, grain: int) -> int:
    """A multiple of `grain`, up to `most` if it can be, that cuts the positions evenly."""
    extent = slide.position.extent
    grains = math.ceil(max(min(bounds(extent)[1], estimate(extent, guess=1 << 10)), 1) / grain)
    blocks = math.ceil(grains / max(most // grain, 1))
    return math.ceil(grains / blocks) * grain


def _unrolled(windows: Windows, tile: WindowTile) -> tuple[Var, ...]:
    """The taps that get no loop. With one filter, the tile's rows then share their loads."""
    slides = (windows.down, windows.across) if tile.filters == 1 else (windows.across,)
    unrolled, steps = [], tile.filters * tile.rows * tile.vectors
    for slide in slides:
        if steps * slide.taps <= _MOST_UNROLLED_STEPS:
            unrolled.append(slide.tap)
            steps *= slide.taps
    return tuple(unrolled)


def _best_tile(windows: Windows, chip: Chip) -> WindowTile:
    down, across = windows.down, windows.across
    sizes = [max(trip_count(x), 1) for x in (windows.filters, [down.position], [across.position])]
    lanes = min(
        chip.lanes(windows.total.dtype), 1 << max(across.position.bounds[1], 1).bit_length()
    )

    def fits(tile: WindowTile) -> bool:
        vectors = tile.rows * tile.vectors
        held = tile.filters * vectors + min(tile.filters, vectors)
        return vectors <= _MOST_TILE_SIDE and held < chip.vector_unit.registers

    def cost(tile: WindowTile) -> float:
        rows: float = tile.rows
        if down.tap in _unrolled(windows, tile):
            rows = min(rows, down.span(tile.rows) / down.taps)
        loads = tile.filters + _UNALIGNED_LOAD * rows * tile.vectors
        sums = tile.filters * tile.rows * tile.vectors
        slots = max(
            sums, chip.load_slots * loads, min(chip.accumulators_in_flight, _MOST_TILE_SIDE)
        )
        tiles = (math.ceil(n / m) for n, m in zip(sizes, (tile.filters, tile.rows, tile.width)))
        overhead = chip.load_overhead * loads + chip.panel_load_overhead * rows * tile.vectors
        return math.prod(tiles) * (slots + overhead)

    sides = (range(1, min(size, _MOST_TILE_SIDE) + 1) for size in sizes)
    tiles = (WindowTile(f, y, x, lanes) for f, y, x in itertools.product(*sides))
    return min(filter(fits, tiles), key=cost)
