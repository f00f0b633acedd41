"""Where a product of few rows is split along K, because its columns alone leave threads idle."""

from __future__ import annotations

import math

from stridewise.coords.loops import estimate, extents, trip_count
from stridewise.ir.stages import Element, find
from stridewise.passes.stages.contraction import Contraction, is_constant
from stridewise.passes.stages.split_reductions import Split

_MOST_ROWS = 4
_UNIT_COLUMNS = 16
"""Threads share columns out in about this many, which fill a cache line."""
_UNIT_DOTS = 4
"""Likewise, where each column is a run of memory. Those are slower to read in short pieces."""
_ENOUGH_UNITS, _WANTED_UNITS = 32, 64
_LEAST_BYTES = 1 << 21
"""With a smaller matrix, one or two threads would notice the further step."""
_LEAST_UNIT_BYTES = 1 << 16
"""A thread reads this in the time of a few barriers."""
_K_GRAIN = 16


def best_k_split(found: Contraction) -> Split | None:
    loops = *found.batch, *found.m_axes, *found.n_axes, *found.k_axes
    is_static = all(isinstance(x, int) for x in extents(loops))
    # Sums of groups are scaled before they are added up, and routed rows have their own blocks.
    if not is_static or found.groups or found.opened().route:
        return None
    loop, reads = max(found.k_axes, key=lambda v: estimate(v.extent)), find(Element, found.right)
    are_dots = not is_constant(found.right) and all(x.at[-1:] == (loop,) for x in reads)
    width = _UNIT_DOTS if are_dots else _UNIT_COLUMNS
    units = trip_count(found.batch) * math.ceil(trip_count(found.n_axes) / width)
    size = sum(trip_count(x.variables) * x.dtype.itemsize for x in reads)
    if trip_count(found.m_axes) > _MOST_ROWS or units >= _ENOUGH_UNITS or size < _LEAST_BYTES:
        return None
    most = min(math.ceil(_WANTED_UNITS / units), size // units // _LEAST_UNIT_BYTES)
    k = trip_count(found.k_axes)
    counts = (n for n in range(most, 1, -1) if loop.extent % n == 0 and k % (n * _K_GRAIN) == 0)
    return next((Split(loop, n, loop.extent // n) for n in counts), None)
