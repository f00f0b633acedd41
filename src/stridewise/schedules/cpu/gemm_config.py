"""Choosing how a contraction runs: its instruction, register tile, cache blocks and packing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stridewise import coords
from stridewise.coords import MAX_SIZE, Index, Symbol, Var, product
from stridewise.coords.loops import estimate, extents, step_length, trip_count
from stridewise.dtypes import DType, boolean
from stridewise.ir.nests import Load, Nest
from stridewise.ir.quantized import QuantizedOperand
from stridewise.ir.scalar import Node, const, index_value
from stridewise.ir.stages import find
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.kernel.words import word_type
from stridewise.passes.stages.contraction import Contraction, find_contraction, is_constant
from stridewise.schedules.cpu import amx
from stridewise.schedules.cpu.chip import CACHE_LINE, Chip
from stridewise.schedules.cpu.instructions import (
    lies_in_words,
    select_instruction,
    tile_instruction,
)
from stridewise.schedules.cpu.microkernel import STRIP, WIDTHS, Tile, best_tile
from stridewise.schedules.cpu.nibbles import word_axes
from stridewise.schedules.cpu.panels import PanelLayout, can_prepack
from stridewise.schedules.cpu.variant import Variant
from stridewise.schedules.operands import is_contiguous, memory_order, plain_load

_ANY_M = Symbol("m", 1, MAX_SIZE)
_MOST_GEMV_ROWS = 3
"""Up to this many rows, each may go through the weights by itself."""
_MOST_GEMV_PASSES = 4
"""Widening weights in registers this many times costs less than filling a panel with them."""
_TALLEST_GEMV = 4
"""For a number of rows that is not known. Taller ones gain little, and take long to compile."""
_FEW_ROWS = 32
"""Up to this many rows, each tile widens 16-bit weights for itself."""
_MIN_VECTOR_RUN = 16
"""How many consecutive elements an M axis needs before vectors may run along it."""
_TALL_BLOCK = 256
"""An M block of this many rows makes up for fetching or packing the right operand once more."""
_L2S_IN_A_BLOCK = 16
_FAR_BYTES = 256
"""Reads this far apart crowd into few of a cache's sets, and soon cross a page."""
_PANELS_FOR_A_COPY, _LONGEST_COPY = 4, 1 << 16
_ENOUGH_PANELS = 64
_SHORTEST_SLICE = 128
"""A slice of a panel with fewer steps of K is over before its prefetches arrive."""
_CACHES_OUTGROWN = 4
"""A matrix that is this many times the L2 cache is likely to come from memory."""


@dataclass(frozen=True)
class GemmConfig:
    """Every choice for one contraction. K is counted in the instruction's groups."""

    contraction: Contraction
    m_axes: tuple[Var, ...]
    """The contraction's, in the order of the left operand's memory."""
    repeats: tuple[Var, ...]
    """The N axes that vectors do not run along. They repeat the GEMM with the same rows."""
    tile: Tile
    on_tiles: MatrixInstruction | None
    """The instruction that does a whole tile in tile registers, unless there are few rows."""
    layout: PanelLayout
    block_tiles: int
    """The most tiles in an M block."""
    packs_rows: bool
    """Whether the left operand is evaluated into scratch, an M block at a time."""
    transposes_rows: bool
    """Whether that takes a transpose, because the left operand runs along M."""
    is_prepacked: bool
    fills_panel: bool
    """Whether each K block of the right operand is packed or widened into scratch."""
    most_gemv_rows: int | None
    """Up to this many rows, a GEMV takes the place of the tile."""
    gemv_heights: tuple[int, ...]
    """How many rows each version of the GEMV takes at once, the most first."""
    most_sliced_rows: int
    """Up to this many rows, threads may share a panel's columns. It is 0 if they never do."""
    prefetches_rows: bool
    prefetches_results: bool

    @property
    def m(self) -> Index:
        return product(extents(self.m_axes))

    @property
    def k(self) -> Index:
        return product(extents(self.layout.k_axes))

    def is_gemv(self, rows: Index) -> Node:
        most = self.most_gemv_rows
        return index_value(rows) <= most if most else const(False, boolean)

    def __str__(self) -> str:
        instruction = self.tile.instruction
        sizes = f"{self.m} x {self.layout.n_axis.extent} x {self.k * instruction.k}"
        if instruction.k > 1:
            sizes += f" by {(self.on_tiles or instruction).name}"
        if route := self.contraction.route:
            sizes += f", among {route.variable.extent} matrices"
        packing = "prepacked" if self.is_prepacked else "packed as it runs"
        return f"{sizes}, {self.tile} tiles, {packing}"


def as_gemm(nest: Nest) -> Contraction | None:
    """The nest's contraction. With one row and nothing to prepack, plain loops do better."""
    found = find_contraction(nest.stage)
    if found and (opened := found.opened()).route:
        return opened
    if not found or not (found.m_axes or is_constant(found.right)):
        return None
    # Between two tensors that the caller laid out, as in a lone convolution of channels-first
    # images, vectors run along the rows: packing those is cheaper than scattering the result.
    for v in found.m_axes:
        is_run = coords.stride(nest.offset, v) == 1 and estimate(v.extent) >= _MIN_VECTOR_RUN
        if is_run and all(is_contiguous(x, v, _MIN_VECTOR_RUN) for x in find(Load, found.left)):
            return found.transposed()
    return found


def configure_gemm(
    nest: Nest, contraction: Contraction, chip: Chip, variant: Variant
) -> GemmConfig:
    instruction, contraction = select_instruction(contraction, chip)
    left, right, group = contraction.left, contraction.right, instruction.k
    row_type, panel_type = word_type(left.dtype, group), word_type(right.dtype, group)

    # Vectors run along an N axis that fills them, and of those the one that is stored densest.
    n_axis = max(
        contraction.n_axes,
        key=lambda v: (min(estimate(v.extent), instruction.c.count), -step_length(nest.offset, v)),
    )
    repeats = tuple(v for v in contraction.n_axes if v is not n_axis)
    m_axes = tuple(memory_order(left, contraction.m_axes))
    group_axes = memory_order(left, contraction.group_axes)
    in_word = word_axes(right, contraction.k_axes)
    in_turn = memory_order(left, [v for v in contraction.k_axes if v not in in_word])
    k_axes = (*group_axes, *in_turn, *in_word)
    m = product(extents(m_axes))
    if route := contraction.route:  # Any number of the rows may choose the same matrix.
        m_axes = tuple(sorted(m_axes, key=lambda v: v not in route.position.variables))
        m = Symbol("m", 1, min(max(coords.bounds(m)[1], 1), MAX_SIZE))

    widths = _widths(chip, right, m, in_word)
    on_tiles = tile_instruction(chip, instruction, k_axes[-1].extent * group)
    is_short = coords.at_most(m, _MOST_GEMV_ROWS)
    if on_tiles and (variant.shares_panels or not is_short):
        widths = [amx.SQUARE // instruction.n]
    elif variant.shares_panels:
        widths = _widths(chip, right, _ANY_M, in_word)
        widths = [best_tile(chip, instruction, _ANY_M, n_axis.extent, 0, widths).vectors]
    elif is_short and is_constant(right) and not chip.has_weights_in_cache:
        widths = _in_whole_lines(widths, instruction, n_axis, k_axes)
    tile = best_tile(chip, instruction, m, n_axis.extent, variant.tile_rank, widths)
    if on_tiles := None if is_short else on_tiles:
        tile = replace(tile, mr=amx.SQUARE)

    # The longest K axis is cut into blocks, but never within elements that share a scale.
    scale = QuantizedOperand.of(right, block=k_axes[-1:]).scale
    scale_axes = group_axes or [v for v in k_axes if v in scale.variables]
    blocked = max(scale_axes or in_turn, key=lambda v: estimate(v.extent))
    step_words = max(estimate(product(v.extent for v in k_axes if v is not blocked)), 1) * tile.nr
    block_bytes = int(chip.l2_bytes / chip.k_blocks_in_l2 * variant.k_block_scale)
    most_steps = block_bytes // (step_words * panel_type.itemsize)
    kc = _k_block_length(blocked.extent, most_steps, 1 if scale_axes else STRIP)
    outer = (route.variable, *repeats) if route else (*contraction.batch, *repeats)
    layout = PanelLayout(outer, n_axis, tile.nr, k_axes, blocked, kc, group, in_word)

    # A tile register takes evenly spaced rows, also past the last.
    transposes_rows = group == 1 and not route and _lies_across(contraction, tile)
    packs_rows = transposes_rows or on_tiles is not None or not lies_in_words(left, group)
    is_prepacked = can_prepack(right, layout)
    # Each tile reads prepacked weights directly, unless widening them once for all rows is cheaper.
    read = plain_load(right)
    is_cheap = group == 1 and read is not None and read.dtype.itemsize > 1
    is_direct = is_prepacked and (right is read or (is_cheap and coords.at_most(m, _FEW_ROWS)))
    # A tile that is chosen for a known M, and reads the weights directly, is as good as a GEMV.
    tile_suffices = is_direct and isinstance(m, int)
    may_be_gemv = is_prepacked and (right.dtype.is_float or group > 1) and not tile_suffices
    heights, most_gemv_rows = [instruction.m], _MOST_GEMV_ROWS
    if instruction.m == 1 and not (is_direct or on_tiles):
        fitting = _gemv_rows(chip, tile.vectors, in_word) if group == 1 else tile.mr
        heights = _gemv_heights(fitting, tile.mr, m)
        most_gemv_rows = _MOST_GEMV_PASSES * heights[0]

    # Slices are for a single tile that reads the packed weights itself.
    sliced_rows = min(most_gemv_rows, tile.mr) if may_be_gemv else 0
    if tile_suffices and not on_tiles and coords.at_most(m, tile.mr):
        sliced_rows = tile.mr
    has_few_panels = trip_count(outer) * estimate(layout.panels) < _ENOUGH_PANELS
    is_worth_slicing = has_few_panels and trip_count(k_axes) >= _SHORTEST_SLICE and not route

    row_words = product(extents(k_axes)) if scale_axes or packs_rows else blocked.extent
    right_bytes = trip_count([*k_axes, *contraction.n_axes]) * panel_type.itemsize
    weights_stay = is_direct and not route and right_bytes <= chip.l2_bytes // 4
    row_bytes = max(estimate(row_words), 1) * row_type.itemsize
    mc = _m_block_length(chip, tile, row_bytes, weights_stay)
    # A block that has outgrown the L2 cache may as well be taller, and pack each panel less often.
    if not is_prepacked and mc * row_bytes > chip.l2_bytes:
        mc = max(mc, min(_L2S_IN_A_BLOCK * chip.l2_bytes // row_bytes, 4 * _TALL_BLOCK))

    def outgrows_cache(axes: Sequence[Var], dtype: DType) -> bool:
        size = trip_count([*contraction.batch, *m_axes, *axes]) * dtype.itemsize
        return size > _CACHES_OUTGROWN * chip.l2_bytes

    return GemmConfig(
        contraction,
        m_axes,
        repeats,
        tile,
        on_tiles,
        layout,
        block_tiles=math.ceil(mc * variant.m_block_scale / tile.mr),
        packs_rows=packs_rows,
        transposes_rows=transposes_rows,
        is_prepacked=is_prepacked,
        fills_panel=not is_direct,
        most_gemv_rows=most_gemv_rows if may_be_gemv else None,
        gemv_heights=tuple(heights),
        most_sliced_rows=sliced_rows if is_worth_slicing else 0,
        prefetches_rows=len(k_axes) == 1 and not packs_rows and outgrows_cache(k_axes, row_type),
        prefetches_results=outgrows_cache(contraction.n_axes, instruction.c.dtype),
    )


def _lies_across(contraction: Contraction, tile: Tile) -> bool:
    """Whether each step of K takes the left operand far away, and many panels would follow it."""
    reads = [x for x in find(Load, contraction.left) if x.variables]
    match contraction.m_axes, contraction.k_axes:
        case [row], k_axes if trip_count(contraction.n_axes) >= _PANELS_FOR_A_COPY * tile.nr:
            steps = (
                min(step_length(x.offset, v) for v in k_axes) * x.dtype.itemsize for x in reads
            )
            step = max(steps, default=0)
            is_plain = all(is_contiguous(x, row, tile.lanes) for x in reads)
            return (
                is_plain
                and step >= _FAR_BYTES
                and _MIN_VECTOR_RUN <= trip_count(k_axes) <= _LONGEST_COPY
            )
    return False


def _widths(chip: Chip, right: Node, m: Index, in_word: Sequence[Var]) -> Sequence[int]:
    """The tile widths to choose from. In a GEMV, FP8 weights widen fastest in pairs of vectors."""
    if in_word:
        return [width for width in WIDTHS if _gemv_rows(chip, width, in_word) > 1]
    has_float8 = any(x.buffer.fits_f16 for x in find(Load, right))
    is_few = coords.bounds(m)[0] <= _MOST_GEMV_PASSES * _TALLEST_GEMV
    return WIDTHS[1::2] if has_float8 and is_few else WIDTHS


def _in_whole_lines(
    widths: Sequence[int], instruction: MatrixInstruction, n_axis: Var, k_axes: Sequence[Var]
) -> Sequence[int]:
    """The widths that can be cut into slices, if the product is one that would have any."""
    lanes, line = instruction.c.count, CACHE_LINE // instruction.c.dtype.itemsize
    has_few_panels = line < estimate(n_axis.extent) < _ENOUGH_PANELS * max(widths) * lanes
    if has_few_panels and trip_count(k_axes) >= _SHORTEST_SLICE:
        return [x for x in widths if x * lanes % line == 0] or widths
    return widths


def _gemv_rows(chip: Chip, vectors: int, in_word: Sequence[Var]) -> int:
    """How many rows of sums fit beside the widened weights, and any words being unpacked."""
    return max((chip.vector_unit.registers - 1) // vectors - (3 if in_word else 1), 1)


def _gemv_heights(most: int, mr: int, m: Index) -> list[int]:
    """Heights of up to `most` that add up to a tile's, and short ones if the rows may be few."""
    if isinstance(m, int):
        mr, short = min(mr, max(m, 1)), set()
    else:
        most, short = min(most, _TALLEST_GEMV), {1, 2}
    tallest = math.ceil(mr / math.ceil(mr / most))
    return [n for n in range(tallest, 0, -1) if n in {tallest, mr % tallest, *short}]


def _m_block_length(chip: Chip, tile: Tile, row_bytes: int, weights_stay_in_cache: bool) -> int:
    if weights_stay_in_cache:  # Short blocks then keep the result's rows in cache too.
        return max(chip.l1_bytes // 4 // row_bytes, 2 * tile.mr)
    return max(min(chip.l2_bytes // 4 // row_bytes, 4 * _TALL_BLOCK), _TALL_BLOCK)


def _k_block_length(extent: Index, most: int, grain: int) -> int:
    """At most `most` steps: all of `extent`, a divisor of it, or else a multiple of `grain`."""
    most = max(most, grain)
    if coords.at_most(extent, most):
        return max(coords.bounds(extent)[1], 1)
    sizes = range(most - most % grain, most // 2, -grain)
    if divisor := next((size for size in sizes if extent % size == 0), None):
        return divisor
    if not isinstance(extent, int):
        return sizes[0]
    # Packed weights fill their last block with zeros, so it should be nearly as long as the others.
    blocks = math.ceil(extent / sizes[0])
    return math.ceil(extent / blocks / grain) * grain
