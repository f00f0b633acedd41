"""Exponentials, and the hyperbolic and error functions, which are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Decimal

from stridewise.dtypes import DType
from stridewise.ir.scalar import Node, const, fma, select
from stridewise.kernel.math.cpu.fitting import DIGITS, PI, fitted, series
from stridewise.kernel.math.cpu.floats import (
    at_least,
    at_most,
    bias,
    exact_product,
    fused,
    mantissa_bits,
    nearest,
    parts,
    power_of_two,
    roundoff,
    scaled,
    with_sign,
)

LN2 = DIGITS.ln(2)
_REACH = 0.347
"""No number is further than this from a multiple of `LN2`."""
_SATURATED = 40
"""From here on, `exp(-x)` is lost beside one."""


def _exponent_range(dtype: DType) -> tuple[int, int]:
    """Powers of two that round to zero and to infinity."""
    return -bias(dtype) - mantissa_bits(dtype) - 1, bias(dtype) + 1


def _reduced(x: Node) -> tuple[Node, Node, Node]:
    """`x` less its nearest multiple of `LN2`, as head and tail, and the bits of that multiple."""
    n, bits = nearest(x, 1 / math.log(2))
    high, low = parts(LN2, x.dtype)
    return fused(n, -high, x), n * -low, bits


def _exp_curve(r: Decimal) -> Decimal:
    return (r.exp() - 1 - r) / r**2


def _expm1_near_zero(head: Node, tail: Node) -> Node:
    r = head + tail
    return head + fma(r * r, fitted(r, _exp_curve, -_REACH, _REACH, 2 * roundoff(r.dtype)), tail)


def exp_of_sum(x: Node, tail: Node, factor: Node) -> Node:
    """`factor * exp(x + tail)`, where `tail` holds what `x` lost in rounding."""
    least, most = (power * math.log(2) for power in _exponent_range(x.dtype))
    vanishes, overflows = x < least, x > most + 1
    # Underflow is slow on some chips, and masks cause a lot of it.
    head, rest, bits = _reduced(select(vanishes, 0, at_most(x, most + 1)))
    excess = _expm1_near_zero(head, rest + select(overflows, -0.0, tail))
    return select(vanishes, 0, scaled(fma(factor, excess, factor), bits))


def exp(x: Node) -> Node:
    return exp_of_sum(x, const(-0.0, x.dtype), const(1, x.dtype))


def _exp2_slope(r: Decimal) -> Decimal:
    return ((r * LN2).exp() - 1) / r


def exp2_near_zero(r: Node, error: float) -> Node:
    """`2**r`, for `|r| <= 1/2`."""
    return fma(r, fitted(r, _exp2_slope, -0.5, 0.5, error), const(1, r.dtype))


def exp2(x: Node) -> Node:
    least, most = _exponent_range(x.dtype)
    tame = select(x < least, 0, at_most(x, most))
    n, bits = nearest(tame)
    return select(x < least, 0, scaled(exp2_near_zero(tame - n, roundoff(x.dtype) / 2), bits))


def _expm1_in_range(x: Node, shift: int = 0) -> Node:
    """`expm1(x) / 2**shift`, for an `x` whose power of two is then normal."""
    head, tail, bits = _reduced(x)
    scale = power_of_two(bits - shift, x.dtype)
    return fma(scale, _expm1_near_zero(head, tail), scale - 0.5**shift)


def expm1(x: Node) -> Node:
    most = (bias(x.dtype) + 1.25) * math.log(2)
    half = _expm1_in_range(at_least(at_most(x, most), -_SATURATED), shift=1)
    return select(abs(x) < roundoff(x.dtype), x, half + half)


# Hyperbolic functions


def _sinh_curve(z: Decimal) -> Decimal:
    return series(z, lambda k: Decimal(1) / math.factorial(2 * k + 3))


def _cosh_curve(z: Decimal) -> Decimal:
    return series(z, lambda k: Decimal(1) / math.factorial(2 * k + 2))


def _hyperbolic(x: Node, sign: int) -> Node:
    """`(exp(|x|) + sign * exp(-|x|)) / 2`, by the formulas for a sum, which need no division."""
    dtype, error = x.dtype, roundoff(x.dtype)
    head, tail, bits = _reduced(at_most(abs(x), (bias(dtype) + 2.25) * math.log(2)))
    r = head + tail
    sine = head + fma(r * r * r, fitted(r * r, _sinh_curve, 0, _REACH**2, error), tail)
    excess = r * r * fitted(r * r, _cosh_curve, 0, _REACH**2, error)
    # Both weights are halved, since the first may overflow where the result does not.
    rising = power_of_two(bits - 2, dtype)
    falling = select(abs(x) > _SATURATED, 0, power_of_two(-2 - bits, dtype) * sign)
    half = rising + falling + fma(rising - falling, sine, (rising + falling) * excess)
    return half + half


def sinh(x: Node) -> Node:
    return select(abs(x) < roundoff(x.dtype), x, with_sign(_hyperbolic(x, -1), x))


def cosh(x: Node) -> Node:
    return _hyperbolic(x, 1)


def tanh(x: Node) -> Node:
    excess = _expm1_in_range(at_most(abs(x) * 2, _SATURATED))
    return with_sign(excess / (excess + 2), x)


# The error function

_PIVOT = 4
_ERF_SATURATES = 6


def _scaled_erfc(a: Decimal) -> Decimal:
    """`exp(a*a) * erfc(a)`, by a power series or a continued fraction."""
    if a < 2:
        terms = series(4 * a * a, lambda k: Decimal(math.factorial(k)) / math.factorial(2 * k + 1))
        return (a * a).exp() - 2 * a * terms / PI.sqrt()
    fraction = a
    for k in range(200, 0, -1):
        fraction = a + k / (2 * fraction)
    return 1 / (fraction * PI.sqrt())


def _unfolded(t: Decimal) -> Decimal:
    return _PIVOT * (1 + t) / (1 - t)


def _fitted_far(a: Node, function: Callable[[Decimal], Decimal], most: float) -> Node:
    """A fit from zero to `most`, in a variable that crowds large arguments together."""
    t = fma(a / (a + _PIVOT), 2, const(-1, a.dtype))
    return fitted(t, function, -1, (most - _PIVOT) / (most + _PIVOT), roundoff(a.dtype) / 2)


def _erfc_curve(t: Decimal) -> Decimal:
    return _scaled_erfc(a := _unfolded(t)) * (1 + 2 * a) - 1


def erfc(x: Node) -> Node:
    most = math.sqrt(-_exponent_range(x.dtype)[0] * math.log(2)) + 0.1
    a, one = at_most(abs(x), most), const(1, x.dtype)
    excess, inverse = _fitted_far(a, _erfc_curve, most), 1 / fma(a, 2, one)
    ratio = fma(excess, inverse, inverse)
    ratio = fma(fused(a * -2, ratio, one) - ratio + excess, inverse, ratio)  # One Newton step.
    tail = exp_of_sum(*exact_product(a, -a), ratio)
    return select(x < 0, 2 - tail, tail)


def _erf_curve(t: Decimal) -> Decimal:
    return -_scaled_erfc(a := _unfolded(t)).ln() / a - 1


def erf(x: Node) -> Node:
    """`1 - erfc(x)`, by `expm1` of the logarithm of `erfc`, so that nothing cancels near zero."""
    a = at_most(abs(x), _ERF_SATURATES)
    exponent = fma(a, a + _fitted_far(a, _erf_curve, _ERF_SATURATES), a)
    return with_sign(_expm1_in_range(-exponent), x)
