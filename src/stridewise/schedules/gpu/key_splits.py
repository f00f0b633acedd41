"""Where attention splits its keys, because its queries and heads alone leave the chip idle.

It also does where a thread would loop over more keys than the device lets it.
"""

from __future__ import annotations

import math

from stridewise.coords import bounds, product
from stridewise.coords.loops import estimate, extents, static_factor, trip_count
from stridewise.ir.nests import Nest
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.gpu.chip import Gpu
from stridewise.passes.nests.split_keys import KeySplit
from stridewise.schedules.gpu.tiling import SIZES
from stridewise.schedules.heads import Heads

_FEW_QUERIES = min(SIZES)
_KEYS_A_PART = 2 * max(SIZES)
"""A part is a multiple of this, which is a whole number of blocks for any tile."""
_QUERIES_A_PART = 32
"""More queries get longer parts, so that the partial results stay far smaller than the keys."""
_GROUPS_A_PROCESSOR = 2
_ITERATIONS_A_KEY = 2
"""A thread's loops take about one for each key, with heads of 128."""


def best_key_split(nest: Nest, gpu: Gpu) -> KeySplit | None:
    heads = Heads(KernelBuilder(nest.buffers), nest)
    rows, repeats = heads.row.extent, static_factor(product(extents(heads.repeats)))
    most_rows = rows if isinstance(rows, int) else max(_FEW_QUERIES // repeats, static_factor(rows))
    queries = max(most_rows * repeats, 1)
    length = _KEYS_A_PART * math.ceil(queries / _QUERIES_A_PART)
    if queries <= _QUERIES_A_PART:  # This is decoding, whose batch may well be a single text.
        groups = bounds(product(extents(heads.heads)))[0]
    else:
        groups = trip_count(heads.heads + heads.repeats) * math.ceil(most_rows / max(SIZES))
    if gpu.loop_budget:
        most_keys = gpu.loop_budget // _ITERATIONS_A_KEY // _KEYS_A_PART * _KEYS_A_PART
        if estimate(heads.position.extent) > most_keys:
            return KeySplit(min(length, most_keys), heads.row, most_rows)
    is_idle = groups < _GROUPS_A_PROCESSOR * gpu.processors
    if is_idle and not heads.sees_no_key_past_its_row:
        return KeySplit(length, heads.row, most_rows)
    return None
