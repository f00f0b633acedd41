"""One schedule for every contraction: a convolution differs only in its reads' indices.

    for workgroup:                    # a tile of the result
        for K block:                  # pipelined
            bring that block of both operands to workgroup memory
            each wave multiplies its part, into registers
        apply the epilogue and store

M, N and K are each several axes merged. For a convolution that is implicit GEMM: padding is a
predicate on a read, and there is no im2col buffer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index, Var, axis, ceil_div, flatten, product
from stridewise.coords.loops import estimate, extents, trip_count
from stridewise.dtypes import DType
from stridewise.ir.nests import Load, Nest, load
from stridewise.ir.quantized import QuantizedOperand
from stridewise.ir.scalar import Node, const, rewrite, substitute
from stridewise.kernel.gpu.builder import GpuBuilder
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.kernel.ir import Kernel
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.passes.stages.contraction import Contraction, find_contraction, is_constant
from stridewise.passes.stages.split_reductions import Split
from stridewise.schedules.gpu import costs
from stridewise.schedules.gpu.accumulators import Sums
from stridewise.schedules.gpu.costs import Usage
from stridewise.schedules.gpu.instructions import best_instruction, widened
from stridewise.schedules.gpu.mainloop import Staged, multiply
from stridewise.schedules.gpu.staging import Feed, GemmOperand, Stager
from stridewise.schedules.gpu.tiling import SIZES, Tiling, in_tiles, tilings
from stridewise.schedules.operands import memory_order, weights_chain

_FEWEST_SUMS = 16
"""With fewer results, or with a single row or column, a tile would be nearly all padding."""
_GUESSES = (128, 4096)
"""A dynamic size gets the tiling that does best at both, by the geometric mean."""
_SHORTEST_K_BLOCK = 4
_K_PARTS = (2, 3, 4, 6, 7, 8, 9, 12, 16, 24, 32, 64)
_K_GRAIN = 64
"""Each part of a split K is a multiple of this, to keep vectors and blocks of scales whole."""


class _Sizes(NamedTuple):
    batch: int
    m: int
    n: int
    k: int

    @staticmethod
    def of(found: Contraction, guess: float) -> _Sizes:
        """A dynamic size is taken to be as near to `guess` as its range allows."""
        loops = found.batch, found.m_axes, found.n_axes, found.k_axes
        ranges = (coords.bounds(product(extents(axes))) for axes in loops)
        return _Sizes(*(int(min(max(guess, low), high)) for low, high in ranges))


def _suits_tiles(found: Contraction) -> bool:
    rows, columns = trip_count(found.m_axes), trip_count(found.n_axes)
    is_matrix = min(rows, columns) > 1 and rows * columns >= _FEWEST_SUMS
    return is_matrix and found.total.dtype.bits >= 32


def _with_usage(
    candidates: Iterable[Tiling], feeds: Sequence[Feed], gpu: Gpu, scales_k_blocks: bool = False
) -> list[tuple[Tiling, Usage]]:
    """The tilings that fit the chip, each with the resources that one round of its loop uses."""

    def usage(tiling: Tiling) -> Usage:
        staging = (costs.staging(tiling, *x, gpu) for x in zip(tiling.sides, feeds))
        # A K block that is scaled needs registers for its own sums, and for the scales.
        scaling = Usage(held=tiling.sums + 4 * tiling.right.repeats if scales_k_blocks else 0)
        return costs.total(*staging, costs.multiplying(tiling, gpu), costs.barrier(tiling), scaling)

    return [(x, own) for x in candidates if (own := usage(x)).fits(gpu)]


def _cycles(tiling: Tiling, usage: Usage, sizes: _Sizes, gpu: Gpu) -> float:
    tiles = math.ceil(sizes.m / tiling.left.size) * math.ceil(sizes.n / tiling.right.size)
    rounds = math.ceil(sizes.k / tiling.kc)
    return costs.cycles(usage, tiling, sizes.batch * tiles, rounds, gpu)


def best_k_split(found: Contraction, gpu: Gpu) -> Split | None:
    """Where to split K, if too few tiles would leave the chip idle even at the largest sizes."""
    if not _suits_tiles(found):
        return None
    sizes = _Sizes.of(found, guess=math.inf)
    sums = sizes.batch * sizes.m * sizes.n
    is_static = all(isinstance(x, int) for x in extents(found.k_axes))
    if not is_static or sums >= gpu.processors * max(SIZES) ** 2:
        return None
    splits: dict[int, Split] = {}
    for loop in sorted(found.k_axes, key=lambda v: -estimate(v.extent)):
        for count in _K_PARTS:
            if loop.extent % count == 0 and sizes.k % (count * _K_GRAIN) == 0:
                splits.setdefault(count, Split(loop, count, loop.extent // count))
    left, right = (QuantizedOperand.of(x).unscaled for x in (found.left, found.right))
    instruction = best_instruction(left, right, gpu)
    return splits.get(_best_count(sizes, instruction, tuple(splits), gpu)) if splits else None


@functools.lru_cache(maxsize=256)
def _best_count(
    sizes: _Sizes, instruction: MatrixInstruction, counts: tuple[int, ...], gpu: Gpu
) -> int:
    feed = Feed(VECTOR_BYTES // instruction.a.dtype.itemsize, is_plain=True)  # Layouts come later.
    options = _with_usage(tilings(instruction, gpu), [feed, feed], gpu)

    def total_cycles(count: int) -> float:
        each = sizes._replace(batch=sizes.batch * count, k=sizes.k // count)
        adding = costs.streaming(each.batch * each.m * each.n * instruction.c.dtype.itemsize, gpu)
        return min(_cycles(*x, each, gpu) for x in options) + adding * (count > 1)

    return min((1, *counts), key=total_cycles)


def as_gpu_gemm(nest: Nest, gpu: Gpu) -> Contraction | None:
    """The nest's contraction if tiles suit it, with the result's contiguous axis in N."""
    found = find_contraction(nest.stage)
    if not found or not _suits_tiles(found):
        return None
    if gpu.loop_budget and trip_count(found.k_axes) > gpu.loop_budget * _SHORTEST_K_BLOCK:
        return None
    if any(coords.stride(nest.offset, v) == 1 for v in found.m_axes):
        return found.transposed()
    return found


def schedule_gemm(nest: Nest, found: Contraction, gpu: Gpu) -> Kernel:
    b = GpuBuilder(nest.buffers, gpu)

    def in_order(operand: Node, axes: Sequence[Var]) -> list[Var]:
        """`axes` in the operand's memory order. Weights can be repacked, so take the result's."""
        stored = nest.in_stored_order(axes)
        return stored if is_constant(operand) else memory_order(operand, stored)

    rows, columns = in_order(found.left, found.m_axes), in_order(found.right, found.n_axes)
    k_axes = memory_order(found.right if is_constant(found.left) else found.left, found.k_axes)
    (row, by_row), (column, by_column), (k, by_k) = map(b.merged, (rows, columns, k_axes))
    merged = by_row | by_column
    left_codes, right_codes, scale, candidates = _operands(found, k, by_k, gpu)
    scale, instruction = substitute(scale, merged | by_k), candidates[0].instruction

    def operand(codes: Node, dtype: DType, axes: list[Var], own: Var) -> GemmOperand:
        value = _repacked(b, widened(codes, dtype), found.batch, axes, k_axes)
        return GemmOperand(substitute(value, merged | by_k), own, k)

    operands = (
        operand(left_codes, instruction.a.dtype, rows, row),
        operand(right_codes, instruction.b.dtype, columns, column),
    )
    feeds = [x.feed() for x in operands]
    options = _with_usage(candidates, feeds, gpu, scales_k_blocks=k in scale.variables)
    guesses = dict.fromkeys(_Sizes.of(found, guess) for guess in _GUESSES)

    def cost(option: tuple[Tiling, Usage]) -> float:
        return math.prod(_cycles(*option, own, gpu) for own in guesses)

    tiling, _ = min(options, key=cost)
    counts = (ceil_div(x.row.extent, side.size) for x, side in zip(operands, tiling.sides))
    tiles = *extents(found.batch), *counts
    group, _ = b.grid(product(tiles), tiling.threads)
    *batch, top, first = b.unflattened(group, tiles)
    at = dict(zip(found.batch, batch))
    runs = 0, tiling.run_for(nest.value.dtype) if feeds[1].is_k_major else 0
    left, right = (
        Staged(
            Stager(b, tiling, side, own, at, run),
            in_tiles(own.row.extent, side.size).const_dim(0, tile),
            in_tiles(k.extent, tiling.kc),
        )
        for side, own, tile, run in zip(tiling.sides, operands, (top, first), runs)
    )
    sums = Sums(b, tiling, left.stager.tile.run, right.stager.tile.run)
    tile = {row: left.rows, column: right.rows}
    total = substitute(found.total, merged)
    value = substitute(nest.value, merged)

    def scales(start: Index) -> Iterator[Node]:
        return (place.of(substitute(scale, {**at, k: start})) for place in sums.places(tile))

    if k in scale.variables:
        multiply(sums, left, right, scales)
    else:
        multiply(sums, left, right)
        value = substitute(value, {total: total * scale})
    epilogue = replace(nest, offset=coords.substitute(nest.offset, merged), value=value)
    sums.store(epilogue, total, at, tile)
    sizes = " x ".join(str(v.extent) for v in (row, column, k))
    return b.finish("gemm", f"{sizes}, {tiling}, depth {gpu.pipeline_stages}")


def _operands(
    found: Contraction, k: Var, by_k: dict[Var, Index], gpu: Gpu
) -> tuple[Node, Node, Node, list[Tiling]]:
    """The two operands, a scale for their sum, and the tilings that can multiply them.

    Scales come off the operands if a low-precision instruction can then sum whole K blocks.
    """
    a, b = QuantizedOperand.of(found.left), QuantizedOperand.of(found.right)
    left, right, scale = a.unscaled, b.unscaled, a.scale * b.scale
    instruction = best_instruction(left, right, gpu)

    @functools.cache
    def is_uniform(kc: int) -> bool:
        within = axis(kc)
        in_k_blocks = {k: axis(k.extent) * kc + within}
        return within not in substitute(substitute(scale, by_k), in_k_blocks).variables

    scalable = tilings(instruction, gpu) if instruction.a.dtype.bits < 32 else []
    if usable := [x for x in scalable if is_uniform(x.kc)]:
        return left, right, scale, usable
    instruction = best_instruction(found.left, found.right, gpu)
    return found.left, found.right, const(1, found.total.dtype), tilings(instruction, gpu)


def _repacked(
    b: GpuBuilder, operand: Node, batch: Sequence[Var], rows: list[Var], k_axes: list[Var]
) -> Node:
    """`operand` with each weight repacked as a matrix over the merged axes, unless it is one."""

    def repack(read: Node) -> Node | None:
        if not isinstance(read, Load):
            return None
        orders = ([*batch, *rows, *k_axes], [*batch, *k_axes, *rows])
        own, transposed = ([v for v in order if v in read.variables] for order in orders)
        start = coords.bounds(read.offset)[0]
        if any(read.offset == start + flatten(x, extents(x)) for x in (own, transposed)):
            return None
        chain = weights_chain(read, own)
        return load(b.packed(read.buffer, chain), flatten(own, extents(own))) if chain else None

    return rewrite(operand, repack)
