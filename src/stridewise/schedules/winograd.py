"""Winograd's minimal filtering for 3x3 convolutions of stride one, as a single kernel.

A patch of `m + 2` by `m + 2` pixels is evaluated at that many points in each direction. At each of
the points the convolution is a plain product over channels, and the `m` by `m` results follow by
interpolation. That takes 4 multiplies a result for `m = 2`, and 2.25 for `m = 4`, in place of 9.

    for task in this run:                # a block of patches, and a panel of filters
        transform the patches, unless the last task did
        for point: multiply              # the same tiles as any GEMM
        interpolate, apply the epilogue and store
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stridewise import coords
from stridewise.coords import (
    Chain,
    Check,
    Index,
    Shape,
    Var,
    ceil_div,
    product,
    stride,
    unflatten,
    unproved,
)
from stridewise.dtypes import Array, f32
from stridewise.ir.fused import Buffer, Load, extents, inside, load, typical
from stridewise.ir.scalar import Node, fma
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.passes.contraction import Contraction
from stridewise.passes.nests import Nest
from stridewise.schedules.blocks import Task, prefetch_slab, tasks
from stridewise.schedules.chip import CACHE_LINE, Chip
from stridewise.schedules.packing import memory_order, weights_chain
from stridewise.schedules.tiles import Tile, best_tile, multiply, spill, store_result
from stridewise.schedules.variant import Variant

_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
"""With infinity. Near-reciprocal pairs round several times less than the usual 1 and 2."""
_FEWEST_CHANNELS = 32
_BYTES_PER_SLOT = 4
"""What memory delivers to a core in the time of one vector multiply-add."""


@dataclass(frozen=True)
class Winograd:
    nest: Nest
    product: Contraction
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
        return self.product.columns[0]

    @property
    def axes(self) -> list[Var]:
        return memory_order(self.image, self.product.rows)

    @property
    def patches(self) -> Shape:
        tiled = dict(self.windows)
        return tuple(ceil_div(v.extent, self.m) if v in tiled else v.extent for v in self.axes)

    @property
    def tile(self) -> Tile:
        return best_tile(
            self.chip, f32, product(self.patches), self.filter.extent, self.variant.tile_rank
        )

    @property
    def block_tiles(self) -> int:
        """As many as keep the transformed patches and the products in the second-level cache."""
        row_bytes = self.points * (typical(self.channel.extent) + self.tile.columns) * f32.itemsize
        return (
            max(int(self.chip.l2_bytes * 2 / 3 * self.variant.block_scale) // row_bytes, 16)
            // self.tile.rows
            or 1
        )

    @property
    def cost(self) -> float:
        patches, channels, filters = map(
            typical, (product(self.patches), *extents([self.channel, self.filter]))
        )
        transforms = patches * self.points * (channels + filters) / self.tile.lanes * (self.m + 3)
        blocks = math.ceil(patches / self.tile.rows / self.block_tiles)
        # After the first block, the weights come from the last cache, which is quicker.
        traffic = self.points * channels * filters * (1 + (blocks - 1) / 3)
        return (
            _overlapped(self.tile.cost(patches, filters) * channels * self.points, traffic)
            + transforms
        )


def _overlapped(slots: float, weights: float) -> float:
    """The cost of multiplying while weights stream in: the two overlap, but not fully."""
    return math.hypot(slots, weights * f32.itemsize / _BYTES_PER_SLOT)


def as_winograd(
    nest: Nest, contraction: Contraction, chip: Chip, variant: Variant
) -> Winograd | None:
    """The best plan, if the product is such a convolution of constant weights, and gains by it."""
    image, weights, depth = contraction.left, contraction.right, contraction.depth
    if not (isinstance(image, Load) and isinstance(weights, Load) and image.dtype == f32):
        return None
    if len(depth) != 3 or len(contraction.columns) != 1 or contraction.batch:
        return None
    *taps, channel = memory_order(image, depth)
    (filter_,) = contraction.columns

    def slides(position: Var, tap: Var) -> bool:
        steps = [(stride(index, position), stride(index, tap)) for index in image.indices]
        return tap.extent == 3 and all(a is not None and a == b for a, b in steps)

    windows = tuple((v, tap) for tap in taps for v in contraction.rows if slides(v, tap))
    filters = weights_chain(weights, [filter_, *taps, channel])
    if not filters or len(dict(windows)) != 2 or [tap for _, tap in windows] != taps:
        return None
    channels, columns = typical(channel.extent), typical(filter_.extent)
    if stride(image.offset, channel) != 1 or min(channels, columns) < _FEWEST_CHANNELS:
        return None
    plans = (
        Winograd(nest, contraction, image, weights, filters, windows, channel, m, chip, variant)
        for m in _POINTS
    )
    pixels = product(extents(contraction.rows))
    slots = best_tile(chip, f32, pixels, columns).cost(pixels, columns) * 9 * channels
    direct = _overlapped(slots, 9 * channels * columns)
    ranked = sorted([*plans, None], key=lambda plan: plan.cost if plan else direct)
    return ranked[variant.algorithm_rank]


@functools.cache
def _matrices(m: int) -> tuple[Array, Array, Array]:
    """The transforms of the patch, of the filter and of the products: Toom-Cook, transposed."""
    points = np.array(_POINTS[m], float)

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Row i is the monic polynomial that vanishes at every other point; the last, at all of them.
    others = [np.delete(points, i) for i in range(len(points))]
    patch = np.array(
        [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    )
    scales = [np.prod(point - roots) for point, roots in zip(points, others)] + [1]
    return patch, evaluation(3) / np.array(scales)[:, None], evaluation(m).T


def _transformed(matrix: Array, square: Sequence[Sequence[Node]]) -> list[list[Node]]:
    """`matrix @ square @ matrix.T`."""

    def combination(weights: Array, values: Sequence[Node]) -> Node:
        (unit, total), *rest = sorted(
            ((float(w), x) for w, x in zip(weights, values) if w), key=lambda p: p[0] != 1
        )
        return functools.reduce(lambda sum_, term: fma(term[1], term[0], sum_), rest, total * unit)

    halfway = [[combination(weights, row) for weights in matrix] for row in square]
    return [[combination(weights, column) for column in zip(*halfway)] for weights in matrix]


def schedule_winograd(plan: Winograd) -> Kernel:
    k, tile, channel = KernelBuilder(plan.nest.buffers), plan.tile, plan.channel
    height, panels = product(plan.patches), ceil_div(plan.filter.extent, tile.columns)
    chain = plan.filters.merge(1, 2).pad(0, 0, panels * tile.columns - plan.filter.extent)
    chain = chain.unmerge(0, (panels, tile.columns)).pass_through([0, 2, 3, 1])
    mixing = np.kron(*[_matrices(plan.m)[1]] * 2)
    weights = k.packed(plan.weights.buffer, chain, tuple(map(tuple, mixing.tolist())))
    slab_size = channel.extent * tile.columns

    # Each point has a plane. An extra line keeps the planes from sharing cache sets.
    rows = min(plan.block_tiles, coords.bounds(ceil_div(height, tile.rows))[1]) * tile.rows
    patch_plane, sum_plane = (
        rows * n + CACHE_LINE // f32.itemsize for n in (channel.extent, tile.columns)
    )
    patches, sums = (k.scratch(f32, plan.points * plane) for plane in (patch_plane, sum_plane))

    with tasks(k, tile, plan.block_tiles, 2, height=height, panels=panels) as task:
        with (
            k.once_for(task.block),
            k.loop(coords.minimum(task.tiles * tile.rows, height - task.top)) as row,
        ):
            _transform_patch(k, plan, task.top + row, patches, row * channel.extent, patch_plane)
        with k.loop(plan.points) as point, k.loop(task.last, task.first) as t:
            start, column = (
                (task.panel * plan.points + point) * slab_size,
                k.placeholder(tile.columns),
            )
            right = load(weights, start + channel * tile.columns + column)
            # Rows past the last hold leftovers, whose products are never read.
            top = point * patch_plane + t * tile.rows * channel.extent
            left = [load(patches, top + i * channel.extent + channel) for i in range(tile.rows)]

            def prefetch(strip: Index) -> None:
                prefetch_slab(k, weights, start + slab_size, slab_size, task, t, strip, tile)

            products = multiply(k, tile, left, right, column, [channel], prefetch)
            spill(k, products, sums, point * sum_plane + t * tile.rows * tile.columns, tile.columns)
        last = coords.minimum(task.last * tile.rows, height - task.top)
        with k.loop(last, task.first * tile.rows) as row:
            _interpolate(k, plan, task, row, sums, sum_plane)
    sizes = f"{product(extents(plan.axes))} x {plan.filter.extent} x {9 * channel.extent}"
    return k.finish("gemm", f"{sizes}, Winograd F({plan.m}x{plan.m}, 3x3), {tile} tiles, prepacked")


def _pixels(
    k: KernelBuilder, plan: Winograd, patch: Index, side: int
) -> list[list[tuple[dict[Var, Index], tuple[Check, ...]]]]:
    """For a square from the corner of `patch`: each pixel's place, and whether it is needed."""
    corner = dict(
        zip(
            plan.axes,
            (k.bind(i, 0, n - 1) for i, n in zip(unflatten(patch, plan.patches), plan.patches)),
        )
    )

    def pixel(*steps: int) -> tuple[dict[Var, Index], tuple[Check, ...]]:
        moved = {v: corner[v] * plan.m + step for (v, _), step in zip(plan.windows, steps)}
        return corner | moved, unproved(
            Check(i, v.extent + side - plan.m) for v, i in moved.items()
        )

    return [[pixel(y, x) for x in range(side)] for y in range(side)]


def _transform_patch(
    k: KernelBuilder, plan: Winograd, patch: Index, into: Buffer, offset: Index, plane: Index
) -> None:
    image, first_tap = plan.image, dict.fromkeys((tap for _, tap in plan.windows), 0)
    pixels = _pixels(k, plan, patch, plan.m + 2)
    for channel in k.vectors(plan.channel.extent, plan.tile.lanes):

        def read(
            place: dict[Var, Index], needed: tuple[Check, ...], channel: Index = channel
        ) -> Node:
            place = {**place, **first_tap, plan.channel: channel}
            checks = unproved((*unproved(image.checks, place), *needed))
            return load(image.buffer, coords.substitute(image.offset, place), checks)

        square = _transformed(
            _matrices(plan.m)[0], [[read(*pixel) for pixel in row] for row in pixels]
        )
        for point, value in enumerate(itertools.chain(*square)):
            k.store(into, point * plane + offset + channel, value)


def _interpolate(
    k: KernelBuilder, plan: Winograd, task: Task, row: Index, sums: Buffer, plane: Index
) -> None:
    tile, side = plan.tile, plan.m + 2
    pixels = _pixels(k, plan, task.top + row, plan.m)
    with (
        k.loop(tile.vectors) as j,
        k.vector(
            task.panel * tile.columns + j * tile.lanes, tile.lanes, plan.filter.extent
        ) as column,
    ):
        offset = row * tile.columns + j * tile.lanes
        products = [
            [
                k.load_whole(sums, (y * side + x) * plane + offset, tile.lanes, column)
                for x in range(side)
            ]
            for y in range(side)
        ]
        totals = [k.hold(x) for x in itertools.chain(*_transformed(_matrices(plan.m)[2], products))]
        for total, (place, needed) in zip(totals, itertools.chain(*pixels)):
            with k.when(inside(needed)):
                store_result(
                    k, plan.nest, {plan.product.total: total}, {**place, plan.filter: column}
                )
