"""Cutting the depth of a product that has too few tiles to keep the chip busy.

The parts become a batch, and a second kernel adds them up, in order, and applies the epilogue.
So the bits are the same on every run, as they would not be with atomics.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from stridewise.coords import Var, axis
from stridewise.coords.loops import estimate, extents
from stridewise.ir.program import Value
from stridewise.ir.scalar import Op, substitute
from stridewise.ir.stages import Element, Graph, Stage, rebound, reduce
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.passes.stages.axes import split_axes
from stridewise.passes.stages.contraction import Contraction, find_contraction
from stridewise.schedules.gpu import costs
from stridewise.schedules.gpu.gemm import Sizes, cycles, suits_tiles, with_usage
from stridewise.schedules.gpu.instructions import best_instruction, codes_and_scale
from stridewise.schedules.gpu.staging import Feed
from stridewise.schedules.gpu.tiling import SIZES, tilings
from stridewise.support.debug_hooks import compiler_pass

_PARTS = (2, 3, 4, 6, 7, 8, 9, 12, 16, 24, 32, 64)
_GRAIN = 64
"""A part is a multiple of this long, which keeps vectors and blocks of scales whole."""


@compiler_pass
def split_products(graph: Graph, gpu: Gpu) -> Graph:
    return graph.with_stages(part for stage in graph.stages for part in _split(stage, gpu))


def _split(whole: Stage, gpu: Gpu) -> Sequence[Stage]:
    stage = split_axes(whole)
    found = find_contraction(stage)
    if found and suits_tiles(found) and (cut := _best_cut(found, gpu)):
        parts, rest = _in_parts(stage, found, *cut)
        if find_contraction(parts):  # A batch of very few rows may pass for a depthwise layer.
            return parts, rest
    return [whole]


def _best_cut(found: Contraction, gpu: Gpu) -> tuple[Var, int] | None:
    """An axis of the depth, and the number of parts. It must pay also at the largest sizes."""
    sizes = Sizes.of(found, guess=math.inf)
    sums = sizes.batch * sizes.m * sizes.n
    is_static = all(isinstance(x, int) for x in extents(found.k_axes))
    if not is_static or sums >= gpu.processors * max(SIZES) ** 2:
        return None
    cuts: dict[int, tuple[Var, int]] = {}
    for loop in sorted(found.k_axes, key=lambda v: -estimate(v.extent)):
        for count in _PARTS:
            if loop.extent % count == 0 and sizes.k % (count * _GRAIN) == 0:
                cuts.setdefault(count, (loop, count))
    left, right = (codes_and_scale(x)[0] for x in (found.left, found.right))
    unit = best_instruction(left, right, gpu)
    return cuts.get(_best_count(sizes, unit, tuple(cuts), gpu)) if cuts else None


@functools.lru_cache(maxsize=256)
def _best_count(sizes: Sizes, unit: MatrixInstruction, counts: tuple[int, ...], gpu: Gpu) -> int:
    feed = Feed(VECTOR_BYTES // unit.a.dtype.itemsize, is_plain=True)  # Layouts come later.
    options = with_usage(tilings(unit, gpu), [feed, feed], gpu)

    def in_all(count: int) -> float:
        each = sizes._replace(batch=sizes.batch * count, k=sizes.k // count)
        adding = costs.streaming(each.batch * each.m * each.n * unit.c.dtype.itemsize, gpu)
        return min(cycles(*x, each, gpu) for x in options) + adding * (count > 1)

    return min((1, *counts), key=in_all)


def _in_parts(stage: Stage, found: Contraction, cut: Var, count: int) -> tuple[Stage, Stage]:
    part, length = axis(count), cut.extent // count
    step = axis(length) if length != 1 else 0
    term = substitute(found.total.term, {cut: part * length + step})
    at = (part, *stage.axes)
    partials = Value(found.total.dtype, extents(at))
    inner = rebound(found.k_axes, {cut: step})
    parts = Stage(partials, at, at, reduce(inner, Op.ADD, term), stage.origins)
    which = axis(count)
    total = reduce((which,), Op.ADD, Element(partials.dtype, partials, (which, *stage.axes)))
    return parts, replace(stage, value=substitute(stage.value, {found.total: total}))
