"""Where to split a contraction along K, if it has too few tiles to keep the chip busy."""

from __future__ import annotations

import functools
import math

from stridewise.coords.loops import estimate, extents
from stridewise.ir.quantized import QuantizedOperand
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.passes.stages.contraction import Contraction
from stridewise.passes.stages.split_reductions import Split
from stridewise.schedules.gpu import costs
from stridewise.schedules.gpu.gemm import Sizes, cycles, suits_tiles, with_usage
from stridewise.schedules.gpu.instructions import best_instruction
from stridewise.schedules.gpu.staging import Feed
from stridewise.schedules.gpu.tiling import SIZES, tilings

_PARTS = (2, 3, 4, 6, 7, 8, 9, 12, 16, 24, 32, 64)
_GRAIN = 64
"""A part is a multiple of this long, which keeps vectors and blocks of scales whole."""


def best_k_split(found: Contraction, gpu: Gpu) -> Split | None:
    """The split that the cost model favours, if any. It must pay at the largest sizes too."""
    if not suits_tiles(found):
        return None
    sizes = Sizes.of(found, guess=math.inf)
    sums = sizes.batch * sizes.m * sizes.n
    is_static = all(isinstance(x, int) for x in extents(found.k_axes))
    if not is_static or sums >= gpu.processors * max(SIZES) ** 2:
        return None
    splits: dict[int, Split] = {}
    for loop in sorted(found.k_axes, key=lambda v: -estimate(v.extent)):
        for count in _PARTS:
            if loop.extent % count == 0 and sizes.k % (count * _GRAIN) == 0:
                splits.setdefault(count, Split(loop, count, loop.extent // count))
    left, right = (QuantizedOperand.of(x).unscaled for x in (found.left, found.right))
    instruction = best_instruction(left, right, gpu)
    return splits.get(_best_count(sizes, instruction, tuple(splits), gpu)) if splits else None


@functools.lru_cache(maxsize=256)
def _best_count(
    sizes: Sizes, instruction: MatrixInstruction, counts: tuple[int, ...], gpu: Gpu
) -> int:
    feed = Feed(VECTOR_BYTES // instruction.a.dtype.itemsize, is_plain=True)  # Layouts come later.
    options = with_usage(tilings(instruction, gpu), [feed, feed], gpu)

    def total_cycles(count: int) -> float:
        each = sizes._replace(batch=sizes.batch * count, k=sizes.k // count)
        adding = costs.streaming(each.batch * each.m * each.n * instruction.c.dtype.itemsize, gpu)
        return min(cycles(*x, each, gpu) for x in options) + adding * (count > 1)

    return min((1, *counts), key=total_cycles)
