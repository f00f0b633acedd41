"""Winograd's minimal filtering for 3x3 convolutions of stride one, as a single kernel.

A patch of `m + 2` by `m + 2` pixels is evaluated at that many points in each direction. At each of
the points the convolution is a plain GEMM over channels, and the `m` by `m` results follow by
interpolation. That takes 4 multiplies a result for `m = 2`, and 2.25 for `m = 4`, in place of 9.

    for task in this run:                # a block of patches, and a panel of filters
        transform the patches, unless the last task did
        for point: micro-kernel          # the same as in any GEMM
        for patch:
            interpolate
            if that rounded too much: convolve directly
            apply the epilogue and store

Every product mixes the whole patch, and what a result does not depend on must cancel out of it. A
NaN or an infinity never does, and a huge value leaves its rounding error behind. So the products
are compared with the results at each pixel, and where they dwarf them the plain sum takes over.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stridewise import coords
from stridewise.coords import Chain, Check, Index, Shape, Var, ceil_div, product, stride, unproved
from stridewise.coords.loops import estimate, extents
from stridewise.dtypes import Array, f32
from stridewise.ir.nests import Buffer, Load, Nest, load
from stridewise.ir.scalar import Node, const, fma
from stridewise.ir.stages import inside
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel, first_of
from stridewise.passes.stages.contraction import Contraction, is_constant
from stridewise.schedules.cpu.blocks import tasks
from stridewise.schedules.cpu.chip import CACHE_LINE, Chip
from stridewise.schedules.cpu.microkernel import (
    Tile,
    best_tile,
    microkernel,
    store_accumulators,
    store_result,
)
from stridewise.schedules.cpu.variant import Variant
from stridewise.schedules.operands import memory_order, transposed_vectors, weights_chain

_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""The finite points for each `m`. Near-reciprocal pairs round several times less than 1 and 2."""
_MOST_CANCELLATION = 64.0
"""The greatest ratio of the norm of a patch's products to the norm of one pixel's results."""
_FEWEST_CHANNELS = 32

_Place = dict[Var, Index]


@dataclass(frozen=True)
class Winograd:
    nest: Nest
    contraction: Contraction
    image: Load
    weights: Load
    filters: Chain
    """The weights as `[filter][tap][tap][channel]`."""
    windows: tuple[tuple[Var, Var], ...]
    """For each of the two directions, the result's axis and the tap's."""
    channel: Var
    m: int
    chip: Chip
    variant: Variant

    @property
    def points(self) -> int:
        return (self.m + 2) ** 2

    @property
    def filter(self) -> Var:
        return self.contraction.n_axes[0]

    @property
    def taps(self) -> list[Var]:
        return [tap for _, tap in self.windows]

    @property
    def axes(self) -> list[Var]:
        return memory_order(self.image, self.contraction.m_axes)

    @property
    def patches(self) -> Shape:
        tiled = dict(self.windows)
        return tuple(ceil_div(v.extent, self.m) if v in tiled else v.extent for v in self.axes)

    @property
    def tile(self) -> Tile:
        sizes = product(self.patches), self.filter.extent
        return best_tile(self.chip, self.chip.multiply_add(f32), *sizes, self.variant.tile_rank)

    @property
    def block_tiles(self) -> int:
        """How many tiles keep their transformed patches and their products in the L2 cache."""
        row_bytes = self.points * (estimate(self.channel.extent) + self.tile.nr) * f32.itemsize
        room = int(self.chip.l2_bytes * 2 / 3 * self.variant.m_block_scale)
        return max(max(room // row_bytes, 16) // self.tile.mr, 1)

    @property
    def cost(self) -> float:
        patches = estimate(product(self.patches))
        channels, filters = estimate(self.channel.extent), estimate(self.filter.extent)
        transforms = patches * self.points * (channels + filters) / self.tile.lanes * (self.m + 3)
        blocks = math.ceil(patches / self.tile.mr / self.block_tiles)
        # After the first block, the weights come from the last cache, which is quicker.
        traffic = self.points * channels * filters * (1 + (blocks - 1) / 3)
        slots = self.tile.cost(self.chip, patches, filters) * channels * self.points
        return _overlapped(self.chip, slots, traffic) + transforms


def _overlapped(chip: Chip, slots: float, weights: float) -> float:
    """The cost of multiplying while weights stream in: the two overlap, but not fully."""
    return math.hypot(slots, weights * f32.itemsize / chip.memory_bytes_per_slot)


def as_winograd(
    nest: Nest, contraction: Contraction, chip: Chip, variant: Variant
) -> Winograd | None:
    """The best plan, if the contraction is such a convolution of constant weights, and gains."""
    if is_constant(contraction.left):
        contraction = contraction.transposed()
    image, weights, k_axes = contraction.left, contraction.right, contraction.k_axes
    if not (isinstance(image, Load) and isinstance(weights, Load) and image.dtype == f32):
        return None
    if len(k_axes) != 3 or len(contraction.n_axes) != 1 or contraction.batch:
        return None
    *taps, channel = memory_order(image, k_axes)
    if is_channels_first := channel.extent == 3:
        channel, *taps = *taps, channel
    (filter_,) = contraction.n_axes

    def slides(position: Var, tap: Var) -> bool:
        strides = [(stride(index, position), stride(index, tap)) for index in image.indices]
        return tap.extent == 3 and all(x is not None and x == y for x, y in strides)

    windows = tuple((v, tap) for tap in taps for v in contraction.m_axes if slides(v, tap))
    filters = weights_chain(weights, [filter_, *taps, channel])
    if not filters or len(dict(windows)) != 2 or [tap for _, tap in windows] != taps:
        return None
    channels, columns = estimate(channel.extent), estimate(filter_.extent)
    innermost = taps[-1] if is_channels_first else channel
    if stride(image.offset, innermost) != 1 or min(channels, columns) < _FEWEST_CHANNELS:
        return None
    plans = (
        Winograd(nest, contraction, image, weights, filters, windows, channel, m, chip, variant)
        for m in _POINTS
    )
    pixels = product(extents(contraction.m_axes))
    tile = best_tile(chip, chip.multiply_add(f32), pixels, columns)
    slots = tile.cost(chip, pixels, columns) * 9 * channels
    direct = _overlapped(chip, slots, 9 * channels * columns)
    ranked = sorted([*plans, None], key=lambda plan: plan.cost if plan else direct)
    return ranked[variant.algorithm_rank]


@functools.cache
def _matrices(m: int) -> tuple[Array, Array, Array]:
    """The transforms of the patch, of the filter and of the products: Toom-Cook, transposed."""
    points = np.array(_POINTS[m], float)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Row i is the monic polynomial that vanishes at every other point. The last is for infinity.
    others = [np.delete(points, i) for i in range(len(points))]
    finite = [np.append(np.poly(roots)[::-1], 0) for roots in others]
    patch = np.array([*finite, np.poly(points)[::-1]])
    scales = [np.prod(point - roots) for point, roots in zip(points, others)] + [1]
    return patch, evaluation(3) / np.array(scales)[:, None], evaluation(m).T


def _transformed(matrix: Array, square: Sequence[Sequence[Node]]) -> list[list[Node]]:
    """`matrix @ square @ matrix.T`."""

    def combination(weights: Array, values: Sequence[Node]) -> Node:
        terms = [(x, float(w)) for w, x in zip(weights, values) if w]
        # A term of weight one goes first, where it needs no multiply.
        (first, weight), *rest = sorted(terms, key=lambda term: term[1] != 1)
        total = first * weight
        for x, weight in rest:
            total = fma(x, weight, total)
        return total

    halfway = [[combination(weights, row) for weights in matrix] for row in square]
    return [[combination(weights, column) for column in zip(*halfway)] for weights in matrix]


def schedule_winograd(plan: Winograd) -> Kernel:
    b, tile, channel = KernelBuilder(plan.nest.buffers, plan.chip.expand), plan.tile, plan.channel
    height, panels = product(plan.patches), ceil_div(plan.filter.extent, tile.nr)
    chain = plan.filters.merge(1, 2).pad(0, 0, panels * tile.nr - plan.filter.extent)
    chain = chain.unmerge(0, (panels, tile.nr)).pass_through([0, 2, 3, 1])
    mixing = np.kron(*[_matrices(plan.m)[1]] * 2)
    weights = b.packed(plan.weights.buffer, chain, tuple(map(tuple, mixing.tolist())))
    taps = b.packed(plan.weights.buffer, chain)
    k_block_size = channel.extent * tile.nr

    # Each point has a plane. An extra line keeps the planes from sharing cache sets.
    rows = min(plan.block_tiles, coords.bounds(ceil_div(height, tile.mr))[1]) * tile.mr
    line = CACHE_LINE // f32.itemsize
    patch_plane, sum_plane = rows * channel.extent + line, rows * tile.nr + line
    patches, sums = (b.scratch(f32, plan.points * plane) for plane in (patch_plane, sum_plane))
    results = b.scratch(f32, plan.m**2 * tile.nr)

    with tasks(b, tile, plan.block_tiles, 2, m=height, panels=panels) as task:
        with (
            b.once_for(task.block),
            b.loop(coords.minimum(task.tiles * tile.mr, height - task.top)) as row,
        ):
            _transform_patch(b, plan, task.top + row, patches, row * channel.extent, patch_plane)
        with b.loop(plan.points) as point, b.loop(task.last, task.first) as t:
            start = (task.panel * plan.points + point) * k_block_size
            column = b.placeholder(tile.nr)
            right = load(weights, start + channel * tile.nr + column)
            # Rows past the last hold leftovers, whose products are never read.
            top = point * patch_plane + t * tile.mr * channel.extent
            left = [load(patches, top + i * channel.extent + channel) for i in range(tile.mr)]

            def prefetch(strip: Index, length: int) -> None:
                task.prefetch(b, weights, start + k_block_size, k_block_size, t, strip, length)

            products = microkernel(b, tile, left, right, column, [channel], prefetch)
            offset = point * sum_plane + t * tile.mr * tile.nr
            store_accumulators(b, products, sums, offset, tile.nr)
        last = coords.minimum(task.last * tile.mr, height - task.top)
        with b.loop(last, task.first * tile.mr) as row:
            corner = _corner(b, plan, task.top + row)
            energy = _interpolate(b, plan, sums, row * tile.nr, sum_plane, results)
            with b.when(~_is_accurate(b, plan, corner, energy, results)):
                _convolve_directly(b, plan, corner, taps, task.panel, results)
            _store(b, plan, corner, task.panel, results)
    sizes = f"{product(extents(plan.axes))} x {plan.filter.extent} x {9 * channel.extent}"
    return b.finish("gemm", f"{sizes}, Winograd F({plan.m}x{plan.m}, 3x3), {tile} tiles, prepacked")


def _corner(b: KernelBuilder, plan: Winograd, patch: Index) -> _Place:
    """The place of a patch's first result."""
    at = b.unflattened(patch, plan.patches)
    tiled = dict(plan.windows)
    return {v: i * plan.m if v in tiled else i for v, i in zip(plan.axes, at)}


def _pixel(
    plan: Winograd, corner: _Place, shift: Sequence[Index], margin: int = 0
) -> tuple[_Place, tuple[Check, ...]]:
    """`corner` moved by `shift`, and the checks that it is at most `margin` past the results."""
    moved = {v: corner[v] + by for (v, _), by in zip(plan.windows, shift)}
    return corner | moved, unproved(Check(i, v.extent + margin) for v, i in moved.items())


def _read(plan: Winograd, place: _Place, needed: Sequence[Check]) -> Node:
    image = plan.image
    checks = unproved((*unproved(image.checks, place), *needed))
    return load(image.buffer, coords.substitute(image.offset, place), checks)


def _transform_patch(
    b: KernelBuilder, plan: Winograd, patch: Index, into: Buffer, offset: Index, plane: Index
) -> None:
    corner = _corner(b, plan, patch) | dict.fromkeys(plan.taps, 0)
    side, lanes = range(plan.m + 2), plan.tile.lanes
    is_channels_last = stride(plan.image.offset, plan.channel) == 1
    for channel in b.vectors(plan.channel.extent, lanes):
        at = corner | {plan.channel: channel}
        if is_channels_last:
            square = [[_read(plan, *_pixel(plan, at, (y, x), 2)) for x in side] for y in side]
        else:
            square = _transposed_patch(b, plan, corner, channel)
        for point, value in enumerate(itertools.chain(*_transformed(_matrices(plan.m)[0], square))):
            b.store(into, point * plane + offset + channel, value)


def _transposed_patch(
    b: KernelBuilder, plan: Winograd, corner: _Place, channel: Index
) -> list[list[Node]]:
    """A patch of a channels-first image, with a vector of channels for each pixel."""
    side, lanes = plan.m + 2, plan.tile.lanes
    pixels, column = b.scratch(f32, side * side * lanes), b.placeholder(side)
    with b.loop(side) as y:
        row = _read(plan, *_pixel(plan, corner, (y, column), margin=2))
        across = plan.channel, first_of(channel), lanes
        for x, vector in transposed_vectors(b, row, column, 0, side, *across):
            b.store_whole(pixels, (y * side + x) * lanes, vector, lanes)
    starts = ([(y * side + x) * lanes for x in range(side)] for y in range(side))
    return [[b.load_whole(pixels, start, lanes, channel) for start in row] for row in starts]


def _interpolate(
    b: KernelBuilder, plan: Winograd, sums: Buffer, offset: Index, plane: Index, results: Buffer
) -> Node:
    """Fill `results`, as `[y][x][column]`. Returns the sum of the squares of the products."""
    tile, side = plan.tile, plan.m + 2
    energy = b.cell(const(0, f32), tile.lanes)
    with b.loop(tile.vectors) as j:
        start = offset + j * tile.lanes
        products = [
            [b.load_whole(sums, (y * side + x) * plane + start, tile.lanes) for x in range(side)]
            for y in range(side)
        ]
        b.set(energy, sum(map(_sum_of_squares, products), b.get(energy)))
        for i, total in enumerate(itertools.chain(*_transformed(_matrices(plan.m)[2], products))):
            b.store_whole(results, i * tile.nr + j * tile.lanes, total, tile.lanes)
    return b.across_lanes(Node.__add__, energy)


def _sum_of_squares(values: Sequence[Node]) -> Node:
    return functools.reduce(lambda total, x: fma(x, x, total), values[1:], values[0] * values[0])


def _each_result(
    b: KernelBuilder, plan: Winograd, corner: _Place
) -> Iterator[tuple[_Place, Index]]:
    """The caller's loop body runs for each result in the image: its place, and its offset."""
    with b.loop(plan.m) as y, b.loop(plan.m) as x:
        place, needed = _pixel(plan, corner, (y, x))
        with b.when(inside(needed)):
            yield place, (y * plan.m + x) * plan.tile.nr


def _is_accurate(
    b: KernelBuilder, plan: Winograd, corner: _Place, energy: Node, results: Buffer
) -> Node:
    """Whether each pixel's results stand well above the rounding errors of the products."""
    tile = plan.tile
    floor = b.hold(energy * _MOST_CANCELLATION**-2)
    is_accurate = b.cell(energy < math.inf)
    for _, offset in _each_result(b, plan, corner):
        starts = range(0, tile.nr, tile.lanes)
        squares = _sum_of_squares([b.load_whole(results, offset + j, tile.lanes) for j in starts])
        own = b.across_lanes(Node.__add__, b.cell(squares, tile.lanes))
        b.set(is_accurate, b.get(is_accurate) & (own >= floor))
    return b.get(is_accurate)


def _convolve_directly(
    b: KernelBuilder, plan: Winograd, corner: _Place, taps: Buffer, panel: Index, results: Buffer
) -> None:
    """Fill `results` with plain sums, a row of the patch at a time."""
    tile, k_axes = replace(plan.tile, mr=plan.m), [*plan.taps, plan.channel]
    column = b.placeholder(tile.nr)
    position = coords.flatten([*k_axes, column], extents([*k_axes, column]))
    right = load(taps, panel * 9 * plan.channel.extent * tile.nr + position)
    with b.loop(plan.m) as y:
        left = [_read(plan, *_pixel(plan, corner, (y, x))) for x in range(plan.m)]
        totals = microkernel(b, tile, left, right, column, k_axes)
        store_accumulators(b, totals, results, y * plan.m * tile.nr, tile.nr)


def _store(b: KernelBuilder, plan: Winograd, corner: _Place, panel: Index, results: Buffer) -> None:
    tile = plan.tile
    for place, offset in _each_result(b, plan, corner):
        with (
            b.loop(tile.vectors) as j,
            b.vector(panel * tile.nr + j * tile.lanes, tile.lanes, plan.filter.extent) as at,
        ):
            total = b.load_whole(results, offset + j * tile.lanes, tile.lanes, at)
            store_result(b, plan.nest, {plan.contraction.total: total}, {**place, plan.filter: at})
