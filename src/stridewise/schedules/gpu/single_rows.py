"""A second kernel for a product whose dynamic number of rows may be one, as in decoding.

A tile would then be nearly all padding, and there would be too few tiles to keep the memory busy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from stridewise.coords import clamp, product
from stridewise.coords.loops import extents, trip_count
from stridewise.ir.nests import Launch, Nest
from stridewise.kernel.ir import Kernel
from stridewise.passes.stages.contraction import find_contraction, is_constant

_FEWEST_WEIGHTS = 1 << 16
"""A smaller product takes about as long as its launch, whichever kernel computes it."""


def with_single_row(launch: Launch, kernel_of: Callable[[Nest], Kernel]) -> Iterator[Launch]:
    """`launch`, and if it pays, another that takes its place in the calls that have one row."""
    nest, tiled = launch.nest, kernel_of(launch.nest)
    found = find_contraction(nest.stage) if tiled.kind == "gemm" else None
    if found and is_constant(found.right) and trip_count(found.right.variables) >= _FEWEST_WEIGHTS:
        rows = product(extents(found.m_axes))
        if (is_single := clamp(rows, 0, 1) - clamp(rows - 1, 0, 1)) != 0:
            stage = nest.stage.reindexed({v: v.low for v in found.m_axes})
            row = Nest(nest.buffers, stage.axes, stage.at[0], stage.value)
            # Weights that the two kernels pack differently would be stored twice.
            if _packings(kernel_of(row)) <= _packings(tiled):
                yield replace(launch, runs=launch.runs * (1 - is_single))
                yield replace(launch, nest=row, runs=launch.runs * is_single, continues=True)
                return
    yield launch


def _packings(kernel: Kernel) -> set[object]:
    return {(x.source, x.packing) for x in kernel.parameters}
