"""Fits polynomials to functions while compiling, so that each type gets just the terms it needs."""

from __future__ import annotations

import decimal
import functools
from collections.abc import Callable
from decimal import Decimal

from stridewise.ir.scalar import Node, const, fma, polynomial

Function = Callable[[Decimal], Decimal]

PI = Decimal("3.1415926535897932384626433832795028841971693993751058209749")
DIGITS = decimal.Context(prec=60, rounding=decimal.ROUND_HALF_EVEN, traps=[])
"""The precision in which functions are evaluated."""

_LOG2_NODES = 5
_LONG = 7


def fitted(x: Node, function: Function, low: float, high: float, error: float) -> Node:
    """A polynomial in `x` that is within `error` of `function`, from `low` to `high`."""
    first, *rest = terms = _coefficients(function, low, high, error)
    if len(terms) < _LONG:
        return polynomial(x, terms)
    # Two chains of multiply-adds run side by side. The largest term comes last, to round least.
    even, odd = (polynomial(x * x, rest[i::2]) for i in (0, 1))
    return fma(fma(odd, x, even), x, const(first, x.dtype))


def series(x: Decimal, coefficient: Callable[[int], Decimal]) -> Decimal:
    """The sum of a power series whose terms fall by a half or faster."""
    return sum((coefficient(k) * x**k for k in range(80)), Decimal(0))


@functools.cache
def _coefficients(function: Function, low: float, high: float, error: float) -> tuple[float, ...]:
    """Cut the function's Chebyshev series short, which comes close to the minimax fit."""
    with decimal.localcontext(DIGITS):
        middle, radius = (Decimal(high) + Decimal(low)) / 2, (Decimal(high) - Decimal(low)) / 2
        weights = _chebyshev_series(lambda u: function(middle + radius * u))
        dropped = abs(weights.pop())
        assert dropped < Decimal(error), "the function is not smooth enough"
        while (dropped := dropped + abs(weights[-1])) < Decimal(error):
            weights.pop()

        # Each Chebyshev polynomial of `(x - middle) / radius` follows from the two before it.
        zeros = [Decimal(0)] * len(weights)
        total, this, following = zeros, [Decimal(1), *zeros], [-middle / radius, 1 / radius, *zeros]
        for weight in weights:
            total = [so_far + weight * c for so_far, c in zip(total, this)]
            triples = zip([Decimal(0), *following], following, this)
            this, following = following, [2 * (a - middle * b) / radius - c for a, b, c in triples]
        return tuple(map(float, total))


def _chebyshev_series(function: Function) -> list[Decimal]:
    """The weights of the Chebyshev polynomials whose sum interpolates `function` from -1 to 1."""
    nodes = [Decimal(0)]
    for _ in range(_LOG2_NODES):  # The nodes are cosines, whose angles this halves.
        nodes = [sign * ((1 + u) / 2).sqrt() for u in nodes for sign in (1, -1)]
    weights = [Decimal(0)] * len(nodes)
    for u in nodes:
        share, this, following = function(u) * 2 / len(nodes), Decimal(1), u
        for k in range(len(nodes)):
            weights[k] += share * this
            this, following = following, 2 * u * following - this
    return [weights[0] / 2, *weights[1:]]
