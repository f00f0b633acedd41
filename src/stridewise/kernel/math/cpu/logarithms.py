"""Logarithms and powers.

A number is split into `2**n * (1 + f)`. Then `log(1 + f)` is `2 * atanh(s)`, whose series
converges quickly, with `s = f / (2 + f)`.
"""

from __future__ import annotations

import math
from decimal import Decimal

from stridewise.dtypes import f32, f64
from stridewise.ir.scalar import Const, Node, Op, apply, const, fma, select
from stridewise.kernel.math.cpu.exponentials import LN2, exp2_near_zero, exp_of_sum
from stridewise.kernel.math.cpu.fitting import DIGITS, fitted, series
from stridewise.kernel.math.cpu.floats import (
    as_float,
    at_least,
    at_most,
    bias,
    bits_of,
    exact_product,
    exact_sum,
    fused,
    is_negative,
    mantissa_bits,
    nearest,
    parts,
    power_of_two,
    roundoff,
)
from stridewise.kernel.math.elementary import Unlikely

_REACH = 0.02944
"""The greatest `s * s`."""
_MULTIPLIED = range(-64, 65)
"""The exponents, in halves, for which products are quicker than a logarithm."""


def _fields(x: Node) -> tuple[Node, Node]:
    """The biased `n` of a positive, normal number, and its `f`, which is from -0.3 to 0.42."""
    width = mantissa_bits(x.dtype)
    one, least = (bits_of(const(value, x.dtype)) for value in (1, math.sqrt(0.5)))
    shifted = bits_of(x) + (one - least)
    return shifted >> width, ((shifted & (1 << width) - 1) + least).bitcast(x.dtype) - 1


def _split(x: Node) -> tuple[Node, Node]:
    """The `n` and `f` of a positive, finite number."""
    dtype, width = x.dtype, mantissa_bits(x.dtype)
    is_subnormal = x < 2.0 ** (1 - bias(dtype))
    biased, f = _fields(select(is_subnormal, x * 2.0**width, x))
    shift = select(is_subnormal, const(width, biased.dtype), 0)
    return as_float(biased - bias(dtype) - shift, dtype), f


def _with_edges(x: Node, logarithm: Node) -> Node:
    return select(x.eq(0), -math.inf, select(x < 0, math.nan, select(x < math.inf, logarithm, x)))


def _log_curve(z: Decimal) -> Decimal:
    return series(z, lambda k: Decimal(2) / (2 * k + 3))


def _logarithm(n: Node, f: Node, log_of_base: Decimal) -> Node:
    """The large terms are added last, so the logarithm of a power of the base is exact."""
    s = f / (f + 2)
    tail = s * fma(s * s, fitted(s * s, _log_curve, 0, _REACH, 8 * roundoff(f.dtype)), -f)
    step, step_tail = parts(DIGITS.divide(LN2, log_of_base), f.dtype)
    if log_of_base == 1:
        return fma(n, step, fma(n, step_tail, tail) + f)
    scale, scale_tail = parts(DIGITS.divide(1, log_of_base), f.dtype)
    return fma(n, step, fma(f, scale, fma(tail, scale, fma(f, scale_tail, n * step_tail))))


def log(x: Node) -> Node:
    return _with_edges(x, _logarithm(*_split(x), Decimal(1)))


def log2(x: Node) -> Node:
    return _with_edges(x, _logarithm(*_split(x), LN2))


def log10(x: Node) -> Node:
    return _with_edges(x, _logarithm(*_split(x), DIGITS.ln(10)))


def log1p(x: Node) -> Node:
    """Only `n` comes from the rounded sum. `f` comes from `x` itself."""
    n = _fields(x + 1)[0] - bias(x.dtype)
    scale = power_of_two(2 - n, x.dtype) * 0.25  # The last two are subnormal.
    logarithm = _logarithm(as_float(n, x.dtype), fma(x, scale, scale - 1), Decimal(1))
    return select(x.eq(0), x, _with_edges(x + 1, logarithm))


# Powers


def power(x: Node, y: Node) -> Node:
    if isinstance(y, Const) and y.value * 2 in _MULTIPLIED and x.dtype == f32:
        return _signed(_power_by_products(abs(x), y.value), x, y)
    size = select(
        abs(x).eq(1), 1, (_power_in_f64 if x.dtype == f32 else _power_in_pairs)(abs(x), y)
    )
    limit = select(x.eq(0).eq(y < 0), const(math.inf, x.dtype), 0)
    limit = select(y.eq(0), 1, select(x.ne(x) | y.ne(y), math.nan, limit))
    unusual = _signed(select(_is_regular(abs(x)), size, limit), x, y)
    return Unlikely(x.dtype, ~_is_regular(x), unusual, size)


def _is_regular(x: Node) -> Node:
    """Whether `x` is positive and finite."""
    return bits_of(x) - 1 < bits_of(const(math.inf, x.dtype)) - 1


def _signed(size: Node, x: Node, y: Node) -> Node:
    """`x**y`, given `|x|**y`."""
    is_whole = apply(Op.TRUNC, y).eq(y)
    is_odd = is_whole & apply(Op.TRUNC, y * 0.5).ne(y * 0.5)
    is_undefined = _is_regular(-x) & ~is_whole
    return select(is_undefined, math.nan, select(is_odd & is_negative(x), -size, size))


def _power_by_products(x: Node, exponent: float) -> Node:
    """An f32 to the power of a multiple of one half."""
    result = apply(Op.SQRT, x).to(f64) if exponent % 1 else const(1, f64)
    square, whole = x.to(f64), int(abs(exponent))
    for bit in range(whole.bit_length()):
        result, square = result * square if whole >> bit & 1 else result, square * square
    return (result if exponent > 0 else 1 / result).to(f32)


def _log2_slope(z: Decimal) -> Decimal:
    return (2 + z * _log_curve(z)) / LN2


def _power_in_f64(x: Node, y: Node) -> Node:
    """A power of f32. The error of its logarithm is multiplied by up to 150, so that is an f64."""
    biased, f = _fields(x.to(f64))
    s = f / (f + 2)
    slope = fitted(s * s, _log2_slope, 0, _REACH, roundoff(f32) / 512)
    n = as_float(biased - bias(f64), f64)
    exponent = at_least(at_most(fma(s, slope, n) * y.to(f64), 200), -200)
    whole, bits = nearest(exponent)
    return (exp2_near_zero(exponent - whole, roundoff(f32) / 4) * power_of_two(bits, f64)).to(f32)


def _log_far_curve(z: Decimal) -> Decimal:
    return series(z, lambda k: Decimal(2) / (2 * k + 5))


def _power_in_pairs(x: Node, y: Node) -> Node:
    """A power of f64. Each large term of its logarithm is a head and a tail, for 11 more bits."""
    n, f = _split(x)
    divisor, divisor_tail = exact_sum(const(2, f64), f)
    s = f * (inverse := 1 / divisor)
    s_tail = fma(-s, divisor_tail, fused(-s, divisor, f)) * inverse
    z, z_tail = exact_product(s, s)
    cube, cube_tail = exact_product(s, z)
    weight, weight_tail = parts(DIGITS.divide(2, 3), f64)
    second, second_tail = exact_product(cube, weight)
    step, step_tail = parts(LN2, f64)
    steps, steps_tail = exact_product(n, step)
    fraction, fraction_tail = exact_sum(s + s, second)
    head, tail = exact_sum(steps, fraction)

    tail += fraction_tail + fma(n, step_tail, steps_tail)
    tail += fma(fma(s, z_tail, cube_tail), weight, fma(cube, weight_tail, second_tail))
    tail = fma(s_tail + s_tail, fma(z, z, z + 1), tail)
    tail = fma(cube * z, fitted(z, _log_far_curve, 0, _REACH, roundoff(f64) / 4), tail)
    head, tail = exact_sum(head, tail)
    exponent, lost = exact_product(y, head)
    return exp_of_sum(exponent, fma(y, tail, lost), const(1, f64))
