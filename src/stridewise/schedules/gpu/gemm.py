"""One schedule for every matrix product: a convolution differs only in its reads' indices.

    for workgroup:                    # a tile of the result
        for slab of depth:            # pipelined
            bring the slab of both factors to workgroup memory
            each wave multiplies its part, into registers
        apply the epilogue and store

Rows, columns and depth are each several axes merged. For a convolution that is implicit GEMM:
padding is a predicate on a read, and there is no im2col buffer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index, Var, axis, ceil_div, flatten, product
from stridewise.coords.loops import extents, trip_count
from stridewise.dtypes import DType
from stridewise.ir.nests import Load, Nest, load
from stridewise.ir.scalar import Node, const, rewrite, substitute
from stridewise.kernel.gpu.builder import GpuBuilder
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.ir import Kernel
from stridewise.passes.stages.contraction import Contraction, find_contraction, is_constant
from stridewise.schedules.gpu import costs
from stridewise.schedules.gpu.accumulators import Sums
from stridewise.schedules.gpu.costs import Usage
from stridewise.schedules.gpu.instructions import best_instruction, codes_and_scale, widened
from stridewise.schedules.gpu.mainloop import Staged, multiply
from stridewise.schedules.gpu.staging import Factor, Feed, Stager
from stridewise.schedules.gpu.tiling import Tiling, in_tiles, tilings
from stridewise.schedules.operands import memory_order, weights_chain

_FEWEST_SUMS = 16
"""With fewer, or with a single row or column, a tile would be nearly all padding."""
_GUESSES = (128, 4096)
"""A dynamic size gets the tiling that does best at both, by the geometric mean."""
_SHORTEST_SLAB = 4


class Sizes(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int

    @staticmethod
    def of(found: Contraction, guess: float) -> Sizes:
        """A dynamic size is taken to be as near to `guess` as its range allows."""
        loops = found.batch, found.m_axes, found.n_axes, found.k_axes
        ranges = (coords.bounds(product(extents(axes))) for axes in loops)
        return Sizes(*(int(min(max(guess, low), high)) for low, high in ranges))


def suits_tiles(found: Contraction) -> bool:
    rows, columns = trip_count(found.m_axes), trip_count(found.n_axes)
    is_matrix = min(rows, columns) > 1 and rows * columns >= _FEWEST_SUMS
    return is_matrix and found.total.dtype.bits >= 32


def with_usage(
    candidates: Iterable[Tiling], feeds: Sequence[Feed], gpu: Gpu, scales_slabs: bool = False
) -> list[tuple[Tiling, Usage]]:
    """Those that fit the chip, each with what a round of its loop takes."""

    def usage(tiling: Tiling) -> Usage:
        staging = (costs.staging(tiling, *x, gpu) for x in zip(tiling.sides, feeds))
        # A slab's own sums, and their scales.
        scaling = Usage(held=(tiling.sums + 4 * tiling.right.repeats) * scales_slabs)
        return costs.total(*staging, costs.multiplying(tiling, gpu), costs.barrier(tiling), scaling)

    return [(x, own) for x in candidates if (own := usage(x)).fits(gpu)]


def cycles(tiling: Tiling, usage: Usage, sizes: Sizes, gpu: Gpu) -> float:
    tiles = math.ceil(sizes.rows / tiling.left.size) * math.ceil(sizes.columns / tiling.right.size)
    rounds = math.ceil(sizes.depth / tiling.slab)
    return costs.cycles(usage, tiling, sizes.batch * tiles, rounds, gpu)


def as_gpu_gemm(nest: Nest, gpu: Gpu) -> Contraction | None:
    """The nest's product if tiles suit it, with the axis that the result runs along as a column."""
    found = find_contraction(nest.stage)
    if not found or not suits_tiles(found):
        return None
    if gpu.loop_budget and trip_count(found.k_axes) > gpu.loop_budget * _SHORTEST_SLAB:
        return None
    if any(coords.stride(nest.offset, v) == 1 for v in found.m_axes):
        return found.transposed()
    return found


def schedule_gemm(nest: Nest, found: Contraction, gpu: Gpu) -> Kernel:
    b = GpuBuilder(nest.buffers, gpu)

    def in_order(factor: Node, axes: Sequence[Var]) -> list[Var]:
        """As the factor lies in memory. Weights can be rearranged, and so follow the result."""
        stored = nest.in_stored_order(axes)
        return stored if is_constant(factor) else memory_order(factor, stored)

    rows, columns = in_order(found.left, found.m_axes), in_order(found.right, found.n_axes)
    depth = memory_order(found.right if is_constant(found.left) else found.left, found.k_axes)
    (row, by_row), (column, by_column), (step, by_step) = map(b.merged, (rows, columns, depth))
    merged = by_row | by_column
    left_codes, right_codes, scale, candidates = _operands(found, step, by_step, gpu)
    scale, unit = substitute(scale, merged | by_step), candidates[0].instruction

    def factor(codes: Node, dtype: DType, axes: list[Var], own: Var) -> Factor:
        value = _repacked(b, widened(codes, dtype), found.batch, axes, depth)
        return Factor(substitute(value, merged | by_step), own, step)

    factors = (
        factor(left_codes, unit.a.dtype, rows, row),
        factor(right_codes, unit.b.dtype, columns, column),
    )
    feeds = [x.feed() for x in factors]
    options = with_usage(candidates, feeds, gpu, scales_slabs=step in scale.variables)
    guesses = dict.fromkeys(Sizes.of(found, guess) for guess in _GUESSES)

    def cost(option: tuple[Tiling, Usage]) -> float:
        return math.prod(cycles(*option, own, gpu) for own in guesses)

    tiling, _ = min(options, key=cost)
    tiles = (
        *extents(found.batch),
        *(ceil_div(x.row.extent, side.size) for x, side in zip(factors, tiling.sides)),
    )
    group, _ = b.grid(product(tiles), tiling.threads)
    *batch, top, first = b.unflattened(group, tiles)
    at = dict(zip(found.batch, batch))
    runs = 0, tiling.run_for(nest.value.dtype) if feeds[1].runs_along_depth else 0
    left, right = (
        Staged(
            Stager(b, tiling, side, own, at, run),
            in_tiles(own.row.extent, side.size).const_dim(0, tile),
            in_tiles(step.extent, tiling.slab),
        )
        for side, own, tile, run in zip(tiling.sides, factors, (top, first), runs)
    )
    sums = Sums(b, tiling, left.stager.tile.run, right.stager.tile.run)
    tile = {row: left.rows, column: right.rows}
    total = substitute(found.total, merged)
    value = substitute(nest.value, merged)

    def scales(start: Index) -> Iterator[Node]:
        return (place.of(substitute(scale, {**at, step: start})) for place in sums.places(tile))

    if step in scale.variables:
        multiply(sums, left, right, scales)
    else:
        multiply(sums, left, right)
        value = substitute(value, {total: total * scale})
    sums.store(
        replace(nest, offset=coords.substitute(nest.offset, merged), value=value), total, at, tile
    )
    sizes = " x ".join(str(v.extent) for v in (row, column, step))
    return b.finish("gemm", f"{sizes}, {tiling}, depth {gpu.depth}")


def _operands(
    found: Contraction, step: Var, by_step: dict[Var, Index], gpu: Gpu
) -> tuple[Node, Node, Node, list[Tiling]]:
    """The two factors, a scale for their product, and the tilings that can multiply them.

    Scales come off the factors if a narrow unit can then sum whole slabs of the codes.
    """
    (left, left_scale), (right, right_scale) = map(codes_and_scale, (found.left, found.right))
    unit, scale = best_instruction(left, right, gpu), left_scale * right_scale

    @functools.cache
    def is_uniform(slab: int) -> bool:
        within = axis(slab)
        in_slabs = {step: axis(step.extent) * slab + within}
        return within not in substitute(substitute(scale, by_step), in_slabs).variables

    if unit.a.dtype.bits < 32 and (usable := [x for x in tilings(unit, gpu) if is_uniform(x.slab)]):
        return left, right, scale, usable
    unit = best_instruction(found.left, found.right, gpu)
    return found.left, found.right, const(1, found.total.dtype), tilings(unit, gpu)


def _repacked(
    b: GpuBuilder, factor: Node, batch: Sequence[Var], rows: list[Var], depth: list[Var]
) -> Node:
    """`factor` with its weights as matrices over the merged axes, where they are not yet."""

    def repack(read: Node) -> Node | None:
        if not isinstance(read, Load):
            return None
        orders = ([*batch, *rows, *depth], [*batch, *depth, *rows])
        own, transposed = ([v for v in order if v in read.variables] for order in orders)
        start = coords.bounds(read.offset)[0]
        if any(read.offset == start + flatten(x, extents(x)) for x in (own, transposed)):
            return None
        chain = weights_chain(read, own)
        return load(b.packed(read.buffer, chain), flatten(own, extents(own))) if chain else None

    return rewrite(factor, repack)
