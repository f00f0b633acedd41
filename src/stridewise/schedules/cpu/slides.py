"""Recognizing windows that slide along an image's rows, and choosing their tiles and blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import MAX_SIZE, Index, Var, at_most, axis, bounds
from stridewise.coords.loops import estimate, loop_variables, step_length, trip_count
from stridewise.dtypes import f32, f64
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import Node, substitute, walk
from stridewise.ir.stages import Lookup, Ordered, Reduce, find
from stridewise.passes.stages.contraction import factors, sole_reduction
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.operands import is_contiguous, plain_load

_LONGEST_STRIDE = 8
_FEW = 4
_VECTORS_FOR_WEIGHTS = 32
"""A block of this many vectors makes up for copying its weights."""
_USES_FOR_A_COPY = 25
"""Plain loops read a channels-last image well enough, unless each pixel has this many uses."""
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
    depth: Var | None
    """In a channels-last image, the batch axis that vectors run along instead of the rows."""


class WindowTile(NamedTuple):
    filters: int
    rows: int
    vectors: int
    lanes: int
    """The positions in a vector."""
    depth: int
    """The lanes of one position. It is one, or else `lanes` is."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.filters}x{self.rows}x{self.width}" + f"x{self.depth}" * (self.depth > 1)


class Blocking(NamedTuple):
    tile: WindowTile
    height: int
    width: int
    """A task's block of positions, which is made of whole tiles."""
    unrolled: tuple[Var, ...]
    copies_weights: bool
    """Whether a task copies its weights, which lie too far apart to stay in the first cache."""

    def copy_shape(self, windows: Windows) -> tuple[int, ...]:
        """The block of the image in scratch: `[channels][row][phase][column][depth]`."""
        across, lanes = windows.across, self.tile.lanes
        columns = min(self.width, across.position.bounds[1] + 1)
        pitch = math.ceil(across.span(columns) / across.stride / lanes) * lanes
        channels = (trip_count([v]) for v in windows.channels)
        return *channels, windows.down.span(self.height), across.stride, pitch, self.tile.depth


def as_windows(nest: Nest, chip: Chip) -> tuple[Windows, Blocking] | None:
    """The nest's windows and their blocking, if that is the best way to run it."""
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
    read = max(find(Load, image), key=lambda x: trip_count(x.variables), default=None)
    steps = _steps(read.offset if read else 0)

    def outermost_first(axes: Iterable[Var]) -> list[Var]:
        return sorted(axes, key=lambda v: -abs(steps.get(v, 0)))

    shared = weight.variables if weight else frozenset()
    positions, taps = outermost_first(v for v in nest.axes if v not in shared), [*total.axes]
    if not positions or not steps.get(positions[-1]):
        return None
    # The taps of a transposed convolution run backwards.
    flips = {v: v.high - v for v in taps if steps.get(v, 0) < 0}
    image, weight = substitute(image, flips), weight and substitute(weight, flips)
    slides = []
    for position in (*positions[::-1], axis(1))[:2]:
        slides.append(_slide(image, steps, position, outermost_first(taps)[::-1]))
        taps = [v for v in taps if v is not slides[-1].tap]
    across, down = slides
    others = nest.in_stored_order(v for v in nest.axes if v not in positions[-2:])
    filters = tuple(v for v in others if v not in image.variables)
    batch = tuple(v for v in others if v not in filters)
    depth = None
    if steps[across.position] != across.stride:
        inner = (v for v in batch if v in shared and 0 < steps.get(v, 0) < steps[across.position])
        depth = next(inner, None)
        if not depth:
            return None
    if down.taps * across.taps == 1:
        return None
    channels = tuple(outermost_first(taps))
    return Windows(total, image, weight, down, across, channels, filters, batch, depth)


def _steps(offset: Index) -> dict[Var, int]:
    """How far each loop moves `offset` in the middle of the image, where no padding bends it."""
    middle = {v: (estimate(v.extent) - 1) // 2 for v in loop_variables(offset)}
    here = coords.substitute(offset, middle)
    return {
        v: estimate(coords.substitute(offset, middle | {v: i + 1}) - here)
        for v, i in middle.items()
    }


def _slide(image: Node, steps: Mapping[Var, int], position: Var, taps: Sequence[Var]) -> Slide:
    """`position` with the first of `taps` that it slides with, if there is one."""
    indices = [index for node in walk(image) for index in node.indices]
    shift = Var("shift", -MAX_SIZE, MAX_SIZE)
    for tap in taps:
        step, spacing = (abs(steps.get(v, 0)) for v in (position, tap))
        if not (unit := min(step, spacing)):
            continue
        slide = Slide(position, tap, step // unit, spacing // unit)
        is_dense = slide.dilation == 1 or at_most(slide.dilation + 1, position.extent)
        if is_dense and slide.stride <= min(slide.taps, _LONGEST_STRIDE):
            moved = {position: position + shift * slide.dilation, tap: tap - shift * slide.stride}
            if all(coords.substitute(index, moved) == index for index in indices):
                return slide
    return Slide(position, axis(1))


def _pays(nest: Nest, windows: Windows, blocking: Blocking, chip: Chip) -> bool:
    position, lanes = windows.across.position, chip.lanes(windows.total.dtype)
    columns, step = estimate(position.extent), step_length(nest.offset, position)
    copied = math.prod(blocking.copy_shape(windows)) * windows.image.dtype.itemsize
    if columns < _FEW or copied > chip.l2_bytes:
        return False
    # A GEMM's vectors would run along one axis of the filters.
    filters = max(windows.filters, key=lambda v: estimate(v.extent), default=axis(1))
    fills_gemm = at_most(lanes, filters.extent)
    down, across = windows.down, windows.across
    uses = down.taps * across.taps * trip_count(windows.filters)
    if across.taps == 1 and uses <= _FEW * down.stride:
        return False  # Plain loops need no masks or gathers here, so a copy would gain nothing.
    if windows.depth:
        reads = find(Load, windows.weight) if windows.weight else []
        if not all(x.buffer.is_constant or is_contiguous(x, windows.depth, lanes) for x in reads):
            return False
        return not fills_gemm and uses >= _USES_FOR_A_COPY and at_most(lanes, windows.depth.extent)
    is_narrow = windows.filters and estimate(filters.extent) <= _FEW
    if step > 1 and trip_count(windows.total.axes) < _SUM_FOR_A_SCATTER and not is_narrow:
        return False
    fills_rows = columns / math.ceil(columns / blocking.tile.lanes) / lanes >= _LEAST_LANE_USE
    return not fills_gemm or (fills_rows and step < step_length(nest.offset, filters))


def _blocking(windows: Windows, chip: Chip) -> Blocking:
    down, across, tile = windows.down, windows.across, _best_tile(windows, chip)
    planes = trip_count(windows.channels)
    # With one plane, copying is much of the work, and must not leave the first cache.
    room = (chip.l1_bytes // 2 if planes == 1 else chip.l2_bytes // 4) // planes
    room //= windows.image.dtype.itemsize * tile.depth
    most_columns = (room // down.span(tile.rows) - across.span(1)) // across.stride
    width = _block_length(across, max(most_columns, 2 * across.span(1)), tile.width)
    most_rows = (room // across.span(width) - down.span(1)) // down.stride + 1
    height = _block_length(down, most_rows, tile.rows)
    reads = find(Load, windows.weight) if windows.weight else []
    gaps = (step_length(x.offset, v) for x in reads for v in windows.channels[-1:])
    is_spread = any(gap > 2 * down.taps * across.taps for gap in gaps)
    is_large = height * width >= _VECTORS_FOR_WEIGHTS * tile.lanes
    copies_weights = is_spread and is_large and not windows.depth
    return Blocking(tile, height, width, _unrolled(windows, tile), copies_weights)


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
    lanes, depth = chip.lanes(windows.total.dtype), 1
    if windows.depth:
        lanes, depth = depth, lanes
    lanes = min(lanes, 1 << max(across.position.bounds[1], 1).bit_length())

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
        in_flight = min(chip.accumulators_in_flight, _MOST_TILE_SIDE)
        slots = max(sums, chip.load_slots * loads, in_flight)
        tiles = (math.ceil(n / m) for n, m in zip(sizes, (tile.filters, tile.rows, tile.width)))
        overhead = chip.load_overhead * loads + chip.panel_load_overhead * tile.rows * tile.vectors
        return math.prod(tiles) * (slots + overhead)

    sides = (range(1, min(size, _MOST_TILE_SIDE) + 1) for size in sizes)
    tiles = (WindowTile(f, y, x, lanes, depth) for f, y, x in itertools.product(*sides))
    return min(filter(fits, tiles), key=cost)
