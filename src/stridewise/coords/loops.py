"""The loops of an index, and the estimates of their sizes that cost models use."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from stridewise.coords.expr import (
    Index,
    Shape,
    Symbol,
    Var,
    evaluate,
    product,
    substitute,
    terms,
    variables,
)
from stridewise.coords.strides import stride


def loop_variables(index: Index) -> frozenset[Var]:
    return frozenset(v for v in variables(index) if not isinstance(v, Symbol))


def estimate(size: Index, guess: int = 128) -> int:
    """The size for cost models to use: each symbol counts as `guess`, clamped to its range."""
    guesses = {v: min(max(guess, v.bounds[0]), v.bounds[1]) for v in variables(size)}
    return int(evaluate(size, guesses))


def static_factor(size: Index) -> int:
    """The greatest number that is known to divide `size`."""
    return math.gcd(*terms(size).values()) or 1


def extents(axes: Iterable[Var]) -> Shape:
    return tuple(axis.extent for axis in axes)


def trip_count(axes: Iterable[Var]) -> int:
    """The estimated number of points in a loop nest."""
    return estimate(product(extents(v for v in axes if not isinstance(v, Symbol))))


def step_length(offset: Index, loop: Var) -> int:
    """The estimated distance between the addresses of a loop's first two steps."""
    origin = dict.fromkeys(loop_variables(offset), 0)
    return abs(estimate(substitute(offset, origin | {loop: 1}) - substitute(offset, origin)))


def rebound(axes: Iterable[Var], values: Mapping[Var, Index]) -> tuple[Var, ...]:
    """The loops that take the place of `axes` when those are renamed, split or merged."""
    loops = []
    for old in axes:
        new = values.get(old, old)
        loops += sorted(loop_variables(new), key=lambda v: -estimate(stride(new, v) or 0))
    return tuple(loops)
