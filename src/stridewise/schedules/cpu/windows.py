"""Reductions over windows that slide along an image's rows: channels-first convolutions and pools.

A task first copies a block of the image into scratch, with its padding filled in, and with each
phase of a stride in a row of its own. After that every tap is a plain vector load. In a
channels-last image, the vectors run along the channels instead, and each holds one pixel.

    for task in this run:               # a block of the image, and a few filters
        copy the block, unless the last task did
        for each few rows:
            for tile in the rows:       # filters x rows x vectors, in registers
                for channel, tap: accumulate
            apply the epilogue and store

`slides.py` recognizes such nests and makes every choice, and this module only emits.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence

from stridewise.coords import (
    MAX_SIZE,
    Check,
    Index,
    Var,
    ceil_div,
    clamp,
    flatten,
    maximum,
    minimum,
    product,
    stride,
    unflatten,
)
from stridewise.coords.loops import extents, trip_count
from stridewise.dtypes import DType, Kind
from stridewise.ir.nests import Load, Nest, load
from stridewise.ir.scalar import Node, Op, identity, rewrite, select, substitute, walk
from stridewise.ir.stages import Inside, inside
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel, lane_in
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.microkernel import store_result
from stridewise.schedules.cpu.slides import Blocking, Slide, Windows
from stridewise.schedules.operands import with_weights_along
from stridewise.schedules.reductions import combined

_Place = dict[Var, Index]


def schedule_windows(nest: Nest, windows: Windows, blocking: Blocking, chip: Chip) -> Kernel:
    return _Emitter(nest, windows, blocking, chip).kernel()


class _Emitter:
    def __init__(self, nest: Nest, windows: Windows, blocking: Blocking, chip: Chip) -> None:
        self.b = b = KernelBuilder(nest.buffers, chip.expand)
        self.nest, self.windows, self.blocking, self.tile = nest, windows, blocking, blocking.tile
        self.copy_shape = blocking.copy_shape(windows)
        self.sums_shape = self.tile.filters, self.tile.rows, blocking.width, self.tile.depth
        self.lanes = self.tile.lanes * self.tile.depth
        self.image = self._keyed(windows.image)
        # Lanes past the end of a row read on into the next, and their results are dropped.
        slack = self.tile.width * self.tile.depth
        self.copy = b.scratch(self.image.dtype, product(self.copy_shape) + slack)
        self.sums = b.scratch(self.image.dtype, product(self.sums_shape))
        self.weight = windows.weight
        if self.weight and windows.depth:
            self.weight = with_weights_along(b, self.weight, windows.depth)

    def kernel(self) -> Kernel:
        b, windows, tile = self.b, self.windows, self.tile
        height, width = self.blocking.height, self.blocking.width
        rows, columns = windows.down.position.extent, windows.across.position.extent
        filters = product(extents(windows.filters))
        groups = ceil_div(filters, tile.filters)
        batch = (ceil_div(v.extent, tile.depth if v is windows.depth else 1) for v in windows.batch)
        blocks = *batch, ceil_div(rows, height), ceil_div(columns, width)
        steps = height * width * tile.filters * trip_count(windows.total.axes)
        with b.parallel(product(blocks) * groups, steps, groups) as task:
            *outer, down, across, group = b.unflattened(task, (*blocks, groups))
            at, top, left = dict(zip(windows.batch, outer)), down * height, across * width
            first = group * tile.filters
            if depth := windows.depth:
                at[depth] = b.lanes(at[depth] * tile.depth, tile.depth, depth.extent)
            with b.once_for(task // groups) if groups != 1 else contextlib.nullcontext():
                self._copy_block(at, top, left)
            # Filters past the last repeat it, so a short tile needs no code of its own.
            own = [self._filter(at, minimum(first + i, filters - 1)) for i in range(tile.filters)]
            weights = self._weights(own)
            count = b.part(columns, left, width)
            with b.loop(ceil_div(b.part(rows, top, height), tile.rows)) as i:
                with b.loop(ceil_div(count, tile.width)) as j:
                    self._accumulate(weights, at, i * tile.rows, j * tile.width)
                row = top + i * tile.rows
                with (
                    b.loop(b.part(filters, first, tile.filters)) as f,
                    b.loop(b.part(rows, row, tile.rows)) as y,
                ):
                    place = self._filter(at, first + f) | {windows.down.position: row + y}
                    self._store(place, flatten((f, y, 0, 0), self.sums_shape), left, count)
        sizes = f"{filters} x {rows} x {columns} x {product(extents(windows.total.axes))}"
        return b.finish(
            "gemm" if windows.filters else "reduce", f"{sizes}, windows in {tile} tiles"
        )

    def _filter(self, at: _Place, number: Index) -> _Place:
        filters = self.windows.filters
        return at | dict(zip(filters, unflatten(number, extents(filters))))

    def _weights(self, filters: Sequence[_Place]) -> list[Node]:
        """The weight of each of a tile's filters, in terms of the channels and the taps."""
        b, windows = self.b, self.windows
        weights = [substitute(self.weight, own) for own in filters] if self.weight else []
        if not (weights and self.blocking.copies_weights):
            return weights
        axes = *windows.channels, windows.down.tap, windows.across.tap
        shape = *extents(axes), len(weights)
        copy = b.scratch(windows.total.dtype, product(shape))
        with b.loops(axes) as at:
            for f, weight in enumerate(weights):
                b.store(copy, flatten((*at.values(), f), shape), substitute(weight, at))
        return [load(copy, flatten((*axes, f), shape)) for f in range(len(weights))]

    def _copy_block(self, at: _Place, top: Index, left: Index) -> None:
        b, windows, lanes = self.b, self.windows, self.tile.lanes
        *_, rows, phases, pitch, _ = self.copy_shape
        row, column = b.placeholder(MAX_SIZE), b.placeholder(MAX_SIZE)
        image = _pixels(_pixels(self.image, windows.down, row), windows.across, column)
        image = substitute(image, at)
        first, step, count = left * phases, lanes * phases, pitch // lanes
        # Only the vectors at the ends of a row need masks.
        unchecked, low, high = _interior(image, column, {row, *windows.channels})
        begin = b.bind(clamp(ceil_div(low - first, step), 0, count), 0, count)
        end = b.bind(clamp((high - first) // step, begin, count), 0, count)
        with b.loops(windows.channels) as channel, b.loop(rows) as y:
            here = channel | {row: top * windows.down.stride + y}
            for value, *span in ((image, begin, 0), (unchecked, end, begin), (image, count, end)):
                with b.loop(*span) as j:
                    starts = (first + j * step + i * lanes for i in range(phases))
                    parts = [substitute(value, here | {column: b.lanes(x, lanes)}) for x in starts]
                    for phase, vector in enumerate(self._phases(parts)):
                        place = *channel.values(), y, phase, j * lanes, 0
                        b.store_whole(
                            self.copy, flatten(place, self.copy_shape), vector, self.lanes
                        )

    def _phases(self, parts: list[Node]) -> list[Node]:
        """Deal consecutive vectors of pixels out to as many phases."""
        b, count = self.b, len(parts)
        if self.windows.depth or count == 1:
            return parts
        pixels = b.join([b.get(b.cell(part, self.lanes)) for part in parts])
        return [
            b.shuffle(pixels, pixels, range(i, count * self.lanes, count)) for i in range(count)
        ]

    def _accumulate(
        self, weights: Sequence[Node], batch: _Place, row: Index, column: Index
    ) -> None:
        """Fill one tile of the sums. It begins at a `row` and a `column` of the block."""
        b, windows, tile = self.b, self.windows, self.tile
        down, across, total = windows.down, windows.across, windows.total
        spots = range(tile.filters), range(tile.rows), range(0, tile.width, tile.lanes)
        neutral = self._keyed(identity(total.combiner, total.dtype))
        cells = {(f, y, x): b.cell(neutral, self.lanes) for f, y, x in itertools.product(*spots)}
        unrolled = self.blocking.unrolled
        taps = itertools.product(*(range(trip_count([v])) for v in unrolled))
        steps = itertools.product([dict(zip(unrolled, x)) for x in taps], cells)

        def turn(step: tuple[dict[Var, int], tuple[int, int, int]]) -> tuple[Index, ...]:
            """Steps that share the more numerous operand are adjacent, so it needs one register."""
            at, (f, y, x) = step
            pixel = down.pixel(y, at.get(down.tap, 0)), x
            has_more_filters = tile.filters > tile.rows * tile.vectors
            return at.get(across.tap, 0), *((f, *pixel) if has_more_filters else (*pixel, f))

        looped = [v for v in (down.tap, across.tap, *windows.channels) if v not in unrolled]
        with b.loops(looped) as outer:
            lane = lane_in(batch[windows.depth]) if windows.depth else b.lanes(0, tile.lanes)
            for inner, (f, y, x) in sorted(steps, key=turn):
                at, cell = {**outer, **inner}, cells[f, y, x]
                term = load(self.copy, self._offset(at, row + y, column + x) + (lane or 0))
                if weights:
                    term *= substitute(weights[f], at)
                b.set(cell, combined(total.combiner, b.get(cell), term))
        for (f, y, x), cell in cells.items():
            offset = flatten((f, y, column + x, 0), self.sums_shape)
            b.store_whole(self.sums, offset, b.get(cell), self.lanes)

    def _offset(self, at: _Place, row: Index, column: Index) -> Index:
        """Where in the copy the channel and the taps `at` read, for a position in the block."""
        down, across = self.windows.down, self.windows.across
        shift = across.pixel(0, at[across.tap])
        place = (
            *(at[v] for v in self.windows.channels),
            down.pixel(row, at[down.tap]),
            shift % across.stride,
            column + shift // across.stride,
        )
        return flatten((*place, 0), self.copy_shape)

    def _keyed(self, x: Node) -> Node:
        """For a maximum, an integer that is ordered as `x` is, with NaN above all.

        Comparing those takes one instruction, where floats take five for NaN and the zeros.
        """
        if self.windows.total.combiner is not Op.MAX:
            return x
        integer = DType(Kind.INT, x.dtype.bits)
        return select(x.ne(x), integer.extremes[1], _mirrored(x.bitcast(integer)))

    def _store(self, place: _Place, offset: Index, left: Index, count: Index) -> None:
        """Finish one row of a filter's results, whose sums begin at `offset`."""
        b, windows = self.b, self.windows
        for x in b.vectors(count, self.tile.lanes, short_tail=True):
            at = place | {windows.across.position: left + x}
            lanes = lane_in(at[windows.depth]) if windows.depth else 0
            total = load(self.sums, offset + x * self.tile.depth + (lanes or 0))
            if total.dtype != windows.total.dtype:
                total = _mirrored(total).bitcast(windows.total.dtype)
            store_result(b, self.nest, {windows.total: total}, at)


def _mirrored(bits: Node) -> Node:
    """Reverse the order of the negative numbers. Doing so again undoes it."""
    return bits ^ (bits >> bits.dtype.bits - 1 & bits.dtype.extremes[1])


def _pixels(image: Node, slide: Slide, pixel: Var) -> Node:
    """`image` in terms of a `pixel`, which may lie past the last window. There it reads nothing."""
    is_needed = Check(pixel, slide.pixel(slide.position.high, slide.tap.high) + 1)
    at = dict(zip((slide.position, slide.tap), (pixel, 0) if slide.stride == 1 else (0, pixel)))

    def guarded(node: Node) -> Node | None:
        if isinstance(node, Load) and not node.variables.isdisjoint(at):
            return Load(node.dtype, node.buffer, node.offset, (*node.checks, is_needed))
        return None

    return substitute(rewrite(image, guarded), at)


def _interior(image: Node, column: Var, outer: set[Var]) -> tuple[Node, Index, Index]:
    """`image` without the checks on `column` that ignore `outer`, and the range where they hold."""
    checks = (x for node in walk(image) if isinstance(node, Load | Inside) for x in node.checks)
    plain = [
        x
        for x in checks
        if stride(x.value, column) == 1 and outer.isdisjoint(x.variables) and not lane_in(x.value)
    ]

    def unchecked(node: Node) -> Node | None:
        if not isinstance(node, Load | Inside):
            return None
        kept = tuple(x for x in node.checks if x not in plain)
        return load(node.buffer, node.offset, kept) if isinstance(node, Load) else inside(kept)

    low = functools.reduce(maximum, (column - x.value for x in plain))
    high = functools.reduce(minimum, (column - x.value + x.size for x in plain))
    return rewrite(image, unchecked), low, high
