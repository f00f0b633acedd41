"""The trigonometric functions and their inverses."""

from __future__ import annotations

import math
from decimal import Decimal

from stridewise.dtypes import f32, f64
from stridewise.ir.scalar import Node, Op, apply, const, fma, select
from stridewise.kernel.math.cpu.fitting import DIGITS, PI, fitted, series
from stridewise.kernel.math.cpu.floats import (
    bits_of,
    exact_product,
    exact_sum,
    fused,
    is_negative,
    nearest,
    negated_by,
    parts,
    roundoff,
    with_sign,
)
from stridewise.kernel.math.elementary import Native, Unlikely

_HUGE = {f32: 2.0**20, f64: 2.0**40}
"""Larger angles need more than three floats of pi, and are left to the C library."""
_REACH = 0.83
"""Half a right angle, and the error in counting the right angles of a large one."""


def _sine_curve(z: Decimal) -> Decimal:
    return -series(-z, lambda k: Decimal(1) / math.factorial(2 * k + 3))


def _cosine_curve(z: Decimal) -> Decimal:
    return series(-z, lambda k: Decimal(1) / math.factorial(2 * k + 4))


def _reduced(x: Node) -> tuple[Node, Node, Node]:
    """Bits that end in the count of right angles in `|x|`, and the sine and cosine of the rest."""
    n, turns = nearest(abs(x), 2 / math.pi)
    first, second, third = (-part for part in parts(DIGITS.divide(PI, 2), x.dtype, 3))
    correction, correction_tail = exact_product(n, second)
    head, tail = exact_sum(fused(n, first, abs(x)), correction)
    tail += fma(n, third, correction_tail)
    r, error = head + tail, roundoff(x.dtype)
    z = r * r
    sine = head + fma(r * z, fitted(z, _sine_curve, 0, _REACH**2, error / 2), tail)
    bend = fma(z, fitted(z, _cosine_curve, 0, _REACH**2, error / 2), const(-0.5, x.dtype))
    return turns, sine, fma(z, bend, const(1, x.dtype))


def _bit(bits: Node, position: int) -> Node:
    """One of the bits, moved to the place of the sign."""
    return bits << bits.dtype.bits - 1 - position


def _unless_huge(op: Op, x: Node, value: Node) -> Node:
    return Unlikely(x.dtype, abs(x) > _HUGE[x.dtype], Native(x.dtype, op, (x,)), value)


def sin(x: Node) -> Node:
    turns, sine, cosine = _reduced(x)
    value = select(is_negative(_bit(turns, 0)), cosine, sine)
    return _unless_huge(Op.SIN, x, negated_by(value, _bit(turns, 1) ^ bits_of(x)))


def cos(x: Node) -> Node:
    turns, sine, cosine = _reduced(x)
    value = select(is_negative(_bit(turns, 0)), sine, cosine)
    return _unless_huge(Op.COS, x, negated_by(value, _bit(turns + 1, 1)))


def tan(x: Node) -> Node:
    turns, sine, cosine = _reduced(x)
    is_odd = is_negative(_bit(turns, 0))
    ratio = select(is_odd, cosine, sine) / select(is_odd, sine, cosine)
    return _unless_huge(Op.TAN, x, negated_by(ratio, _bit(turns, 0) ^ bits_of(x)))


# Inverses


def _arcsine_curve(z: Decimal) -> Decimal:
    return series(z, lambda k: Decimal(math.comb(2 * k + 2, k + 1)) / (4 ** (k + 1) * (2 * k + 3)))


def _arcsine(x: Node) -> tuple[Node, Node]:
    """Whether `|x|` is over one half; and if so half of its arccosine, or else its arcsine."""
    is_steep = abs(x) > 0.5
    z = select(is_steep, fma(abs(x), -0.5, const(0.5, x.dtype)), x * x)
    s = select(is_steep, apply(Op.SQRT, z), abs(x))
    return is_steep, fma(s * z, fitted(z, _arcsine_curve, 0, 0.25, roundoff(x.dtype)), s)


def asin(x: Node) -> Node:
    is_steep, angle = _arcsine(x)
    return with_sign(select(is_steep, fma(angle, -2, const(math.pi / 2, x.dtype)), angle), x)


def acos(x: Node) -> Node:
    is_steep, angle = _arcsine(x)
    signed = with_sign(angle, x)
    near_axis = fma(signed, 2, select(x < 0, const(math.pi, x.dtype), 0))
    return select(is_steep, near_axis, math.pi / 2 - signed)


def _arctangent_curve(z: Decimal) -> Decimal:
    """By Euler's series, since Taylor's hardly converges near one."""
    total = series(z / (1 + z), lambda k: Decimal(4**k) / (math.comb(2 * k, k) * (2 * k + 1)))
    return (total / (1 + z) - 1) / z


def _arctangent(slope: Node, is_steep: Node) -> Node:
    """The angle of a `slope` from zero to one, or of its inverse if `is_steep`."""
    z = slope * slope
    angle = fma(slope * z, fitted(z, _arctangent_curve, 0, 1, roundoff(z.dtype) / 2), slope)
    return select(is_steep, math.pi / 2 - angle, angle)


def atan(x: Node) -> Node:
    is_steep = abs(x) > 1
    return with_sign(_arctangent(select(is_steep, 1 / abs(x), abs(x)), is_steep), x)


def atan2(y: Node, x: Node) -> Node:
    is_steep = abs(y) > abs(x)
    rise, run = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    # Two zeros and two infinities have no quotient.
    slope = select(rise.eq(run), select(run.eq(0), run, 1), rise / run)
    angle = _arctangent(slope, is_steep)
    return with_sign(select(is_negative(x), math.pi - angle, angle), y)
