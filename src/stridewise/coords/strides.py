"""What one step along a dimension does to an address: its stride, and its safe vector length.

Both are read off the composed and simplified offset. There is no rule for each transform to get
wrong: a vector length is safe exactly when splitting the dimension by it leaves the lane in the
offset with stride one, and in no check.
"""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.coords.expr import Index, Var, axis, ceil_div, linear_in, substitute, variables
from stridewise.coords.transforms import Check, unproved


def stride(offset: Index, dim: Var) -> Index | None:
    """How far `offset` moves for each step of `dim`, or None if that varies along `dim`."""
    slope, rest = linear_in(offset, dim)
    return None if dim in variables(slope) | variables(rest) else slope


def vector_length(offset: Index, checks: Sequence[Check], dim: Var, limit: int) -> int:
    """The longest power of two, up to `limit`, by which `dim` can be accessed in plain vectors.

    Each group of that many steps, counted from where `dim` starts, is at consecutive addresses,
    and all valid or all invalid. A last group that overhangs the extent is the caller's to mask.
    """
    length = 1 << limit.bit_length() - 1
    while length > 1:
        lane = axis(length)
        split = {dim: dim.low + axis(ceil_div(dim.extent, length)) * length + lane}
        uniform = all(lane not in check.variables for check in unproved(checks, split))
        if uniform and stride(substitute(offset, split), lane) == 1:
            break
        length //= 2
    return length
