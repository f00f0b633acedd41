"""Handing arguments to code that was built for their examples' layouts."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.coords import Var
from stridewise.runtime.plan import Code, Plan
from stridewise.runtime.sizing import CACHED_SHAPES
from stridewise.runtime.tensors import Framework, strides_of, to_array
from stridewise.signature import ArgumentLayout


def arranged(
    plan: Plan[Code], inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework
) -> tuple[list[Any], dict[Var, int]]:
    """The inputs in the plan's layouts, and the sizes with their gaps. Any other is copied."""
    inputs, sizes = list(inputs), dict(sizes)
    written = {position for _, position in plan.in_place}
    for position, layout in plan.layouts:
        x = inputs[position]
        gaps = _gaps(layout, position, x.shape, strides_of(x), position in written)
        if gaps is None:
            dense = np.array(to_array(x).transpose(layout.order), order="C")
            inputs[position] = framework.from_array(dense.transpose(np.argsort(layout.order)))
            gaps = dict.fromkeys(layout.gaps(position).values(), 0)
        sizes |= gaps
    return inputs, sizes


@functools.lru_cache(maxsize=CACHED_SHAPES)
def _gaps(
    layout: ArgumentLayout,
    position: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    is_written: bool,
) -> dict[Var, int] | None:
    gaps = layout.gaps_of(shape, strides)
    # With a negative gap elements may overlap, and threads would race to write them.
    if gaps is None or (is_written and any(gap < 0 for gap in gaps.values())):
        return None
    return {symbol: gaps[dim] for dim, symbol in layout.gaps(position).items()}
