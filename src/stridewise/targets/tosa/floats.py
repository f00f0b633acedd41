"""The f32 functions, built from the dozen that TOSA has. It has no division and no square root."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from stridewise.dtypes import f32, i32
from stridewise.ir.scalar import Apply, Const, Node, Op, apply, const, select
from stridewise.mlir.syntax.types import word
from stridewise.targets.tosa.primitives import tosa

_SHORT_LOG_2 = round(math.log(2) * 2**15) / 2**15
"""Its product with any float's exponent is exact."""


def spell(node: Apply, is_exact: bool) -> Node:
    functions = _FUNCTIONS | _EXACT if is_exact else _FUNCTIONS
    return functions[node.op](*node.operands)


def clamp(x: Node, low: float, high: float) -> Node:
    least, most = (f"{word(const(limit, f32))} : f32" for limit in (low, high))
    return tosa("clamp", x, min_val=least, max_val=most)


def as_clamp(node: Apply) -> Node | None:
    """A select that is a ReLU or the like: accelerators fuse a `clamp` into the op before it."""
    match node.operands:
        case Apply(_, Op.LT, pair), Const() as limit, x if x.dtype == f32:
            if pair == (x, limit) and math.isfinite(limit.value):
                return clamp(x, limit.value, math.inf)
            if pair == (limit, x) and math.isfinite(limit.value):
                return clamp(x, -math.inf, limit.value)
    return None


def _reciprocal(x: Node) -> Node:
    return 1 / x if isinstance(x, Const) else tosa("reciprocal", x)


def _is_finite(x: Node) -> Node:
    return abs(x) < math.inf


def _is_whole(x: Node) -> Node:
    return apply(Op.FLOOR, x).eq(x)


def _has_sign(x: Node) -> Node:
    return (x < 0) | (_reciprocal(x) < 0)


def _copysign(x: Node, sign: Node) -> Node:
    return select(_has_sign(sign), -abs(x), abs(x))


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The constant term comes first."""
    first, *rest = coefficients
    return _polynomial(x, rest) * x + first if rest else const(first, f32)


# Quotients and roots


def _divide(x: Node, y: Node) -> Node:
    match y:
        case Apply(_, Op.ADD, (Apply(_, Op.EXP, (Apply(_, Op.NEG, (v,)),)), Const(value=1))):
            return x * tosa("sigmoid", v)
    return _quotient(x, y)


def _quotient(x: Node, y: Node) -> Node:
    if x is const(1, f32):
        return _reciprocal(y)
    scale = select(abs(y) < 2.0**-126, const(2.0**24, f32), 1)  # Its reciprocal would overflow.
    return x * _reciprocal(y * scale) * scale


def _sqrt(x: Node) -> Node:
    return _reciprocal(apply(Op.RSQRT, x))


def _excess(x: Node, a: Node, b: Node) -> Node:
    """`x - a * b` with no rounding, where that is small. Products of 12-bit halves are exact."""

    def halves(v: Node) -> tuple[Node, Node]:
        high = v * 4097 - (v * 4097 - v)
        return high, v - high

    (a1, a2), (b1, b2) = halves(a), halves(b)
    return (x - a * b) - (a1 * b1 - a * b + a1 * b2 + a2 * b1 + a2 * b2)


def _refined(estimate: Node, step: Node) -> Node:
    """A step that is zero would lose a zero's sign, and at the ends of the range it is NaN."""
    return select(_is_finite(step) & step.ne(0), estimate + step, estimate)


def _exact_quotient(x: Node, y: Node) -> Node:
    estimate = _quotient(x, y)
    return _refined(estimate, _excess(x, estimate, y) * _reciprocal(y))


def _exact_sqrt(x: Node) -> Node:
    return _refined(_sqrt(x), _excess(x, _sqrt(x), _sqrt(x)) * apply(Op.RSQRT, x) * 0.5)


def _decomposed(x: Node) -> tuple[Node, Node, Callable[[Node], Node]]:
    """A positive `x` as an integer below 2**24 and a power of two, and how to scale by that."""
    is_tiny, is_large = x < 2.0**-30, x >= 2.0**24
    whole = select(is_tiny, x * 2.0**96, x) * select(is_large, const(1, f32), 2.0**53)
    power = select(is_tiny, -149, select(is_large, const(0, i32), -53))
    factor: Node = const(1, f32)
    for bits in (64, 32, 16, 8, 4, 2, 1):
        has_room = whole >= 2.0 ** (23 + bits)
        whole = select(has_room, whole * 2.0**-bits, whole)
        factor = select(has_room, factor * 2.0**bits, factor)
        power += has_room.to(i32) * bits

    def scale(v: Node) -> Node:
        v = v * factor * select(is_large, const(1, f32), 2.0**-53)
        return select(is_tiny, v * 2.0**-96, v)

    return tosa("cast", whole, dtype=i32), power, scale


def _remainder(x: Node, y: Node) -> Node:
    """Exact, by long division of the mantissas. An i32 has room for seven more bits at a time."""
    is_divisor = _is_finite(y) & (abs(y) > 0)
    divides = is_divisor & _is_finite(x) & (abs(x) >= abs(y))
    rest, high, _ = _decomposed(select(divides, abs(x), 1))
    divisor, low, scale = _decomposed(select(is_divisor, abs(y), 1))
    bits = apply(Op.MAX, high - low, 0)
    most = 104 - (int(low.value) if isinstance(low, Const) else -149)
    for _step in range(most // 7 + 1):
        shift = apply(Op.MIN, bits, 7)
        rest, bits = tosa("logical_left_shift", rest, shift), tosa("sub", bits, shift)
        rest = tosa("sub", rest, tosa("intdiv", rest, divisor) * divisor)
    exact = _copysign(scale(rest.to(f32)), x)
    return select(divides, exact, select(abs(x) < abs(y), x, math.nan))


# Rounding


def _trunc(x: Node) -> Node:
    return select(x < 0, apply(Op.CEIL, x), apply(Op.FLOOR, x))


def _round_away(x: Node) -> Node:
    whole = _trunc(x)
    return select(abs(x - whole) >= 0.5, whole + select(x < 0, const(-1, f32), 1), whole)


def _round_even(x: Node) -> Node:
    return select(abs(x - _trunc(x)).eq(0.5), _round_away(x * 0.5) * 2, _round_away(x))


# Powers and logarithms


def _long_logarithm(x: Node) -> tuple[Node, Node]:
    """That of a positive, finite `x`, as a sum of two floats. `log(m)` is `2 * atanh(s)`."""
    exponent = apply(Op.FLOOR, apply(Op.LOG, x) * (1 / math.log(2)) + 0.5)
    half, two = apply(Op.FLOOR, exponent * 0.5), const(2, f32)
    m = x * _by_squaring(two, -half) * _by_squaring(two, half - exponent)
    s = (m - 1) * _reciprocal(m + 1)
    s_error = (_excess(m - 1, s, m + 1) - s * (m - (m + 1 - 1))) * _reciprocal(m + 1)
    tail = s * s * s * _polynomial(s * s, [1 / n for n in range(3, 13, 2)])
    coarse = exponent * _SHORT_LOG_2
    high = coarse + 2 * s
    low = coarse - high + 2 * s + (2 * (s_error + tail) + exponent * (math.log(2) - _SHORT_LOG_2))
    return high + low, high - (high + low) + low


def _pow(x: Node, y: Node) -> Node:
    """TOSA's is undefined for many operands, and loses digits as `y * log(x)` grows."""
    base = abs(x)
    high, low = _long_logarithm(base)
    high = select((base > 0) & _is_finite(x), high, apply(Op.LOG, base))
    power = apply(Op.EXP, y * high)
    power = _refined(power, power * (y * low - _excess(y * high, y, high)))
    is_odd = _is_whole(y) & ~_is_whole(y * 0.5)
    power = select(is_odd & _has_sign(x), -power, power)
    power = select((x < 0) & _is_finite(x) & ~_is_whole(y), math.nan, power)
    return select(y.eq(0) | x.eq(1) | (base.eq(1) & ~_is_finite(y) & y.eq(y)), 1, power)


def _by_squaring(x: Node, y: Node) -> Node:
    """`x` to a whole power `y`, with `abs(y) < 128`. It is exact if the result can be."""
    squares = [x]
    while len(squares) < 7:
        squares.append(squares[-1] * squares[-1])
    power: Node = const(1, f32)
    rest = abs(y)
    for bit, square in reversed([*enumerate(squares)]):
        is_set = rest >= 1 << bit
        power, rest = select(is_set, power * square, power), select(is_set, rest - (1 << bit), rest)
    return select(y < 0, _reciprocal(power), power)


def _exact_pow(x: Node, y: Node) -> Node:
    """An exponential may miss 3 ** 2 by one bit."""
    return select(_is_whole(x) & _is_whole(y) & (abs(y) < 128), _by_squaring(x, y), _pow(x, y))


def _logarithm(base: int, x: Node) -> Node:
    """A power of the base gives a whole number."""
    estimate = apply(Op.LOG, x) * (1 / math.log(base))
    whole = apply(Op.FLOOR, estimate + 0.5)
    is_power = (abs(whole) < 128) & _by_squaring(const(base, f32), whole).eq(x)
    return select(is_power, whole, estimate)


def _tanh(x: Node) -> Node:
    """Near zero TOSA's has only a small absolute error: it may give 0 for 1e-8."""
    series = _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return select(abs(x) < 0.25, x * series, tosa("tanh", x))


def _expm1(x: Node) -> Node:
    series = _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return select(abs(x) < 0.5, x * series, apply(Op.EXP, x) - 1)


def _log1p(x: Node) -> Node:
    """The second factor undoes the rounding of `1 + x`."""
    u = 1 + x
    correction = select(abs(x) < 2.0**24, x * _reciprocal(u - 1), 1)
    return select(u.eq(1), x, apply(Op.LOG, u) * correction)


def _cosh(x: Node) -> Node:
    root = apply(Op.EXP, abs(x) * 0.5)  # `exp(x)` overflows before half of it does.
    return root * 0.5 * root + apply(Op.EXP, -abs(x)) * 0.5


def _inverse_hyperbolic(x: Node, above_one: Node) -> Node:
    """`log(1 + above_one)`, which for a large `x` is `log(2 * x)`."""
    return select(x > 2.0**13, apply(Op.LOG, x) + math.log(2), _log1p(above_one))


def _asinh(x: Node) -> Node:
    above_one = abs(x) + x * x * _reciprocal(1 + _sqrt(1 + x * x))
    return _copysign(_inverse_hyperbolic(abs(x), above_one), x)


def _acosh(x: Node) -> Node:
    return select(x < 1, math.nan, _inverse_hyperbolic(x, x - 1 + _sqrt((x - 1) * (x + 1))))


def _atanh(x: Node) -> Node:
    return _copysign(_log1p(2 * abs(x) * _reciprocal(1 - abs(x))) * 0.5, x)


def _erfc(x: Node) -> Node:
    """In the tail, a continued fraction keeps the digits that `1 - erf(x)` would lose."""
    denominator = x
    for n in range(48, 0, -1):
        denominator = x + _reciprocal(denominator) * (n / 2)
    bell = apply(Op.EXP, -(x * x))
    bell = _refined(bell, bell * _excess(x * x, x, x))
    tail = bell * _reciprocal(denominator) * (1 / math.sqrt(math.pi))
    return select(x > 1.25, tail, 1 - apply(Op.ERF, x))


# Angles


def _atan2(y: Node, x: Node) -> Node:
    """The angle is reflected to within pi/8 of zero, where Taylor's series needs nine terms."""
    short, long = apply(Op.MIN, abs(x), abs(y)), apply(Op.MAX, abs(x), abs(y))
    t = select(long.eq(0), 0, select(short.eq(long), 1, _quotient(short, long)))
    is_far = t > math.tan(math.pi / 8)
    t = select(is_far, (t - 1) * _reciprocal(t + 1), t)
    series = _polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(9)])
    angle = select(is_far, t * series + math.pi / 4, t * series)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return _copysign(select(_has_sign(x), math.pi - angle, angle), y)


def _other_leg(x: Node) -> Node:
    return _sqrt((1 - x) * (1 + x))


_NATIVE = ["abs", "add", "ceil", "cos", "erf", "exp", "floor", "log", "mul", "rsqrt", "sin", "sub"]

_FUNCTIONS: dict[Op, Callable[..., Node]] = {
    **{Op[name.upper()]: functools.partial(tosa, name) for name in _NATIVE},
    Op.NEG: functools.partial(tosa, "negate"),
    Op.FMA: lambda a, b, c: a * b + c,
    Op.COPYSIGN: _copysign,
    Op.DIV: _divide,
    Op.SQRT: _sqrt,
    Op.REM: _remainder,
    Op.TRUNC: _trunc,
    Op.ROUND: _round_away,
    Op.ROUNDEVEN: _round_even,
    Op.POW: _pow,
    Op.EXP2: lambda x: _pow(const(2, f32), x),
    Op.EXPM1: _expm1,
    Op.LOG2: functools.partial(_logarithm, 2),
    Op.LOG10: functools.partial(_logarithm, 10),
    Op.LOG1P: _log1p,
    Op.TANH: _tanh,
    Op.SINH: lambda x: _tanh(x) * _cosh(x),
    Op.COSH: _cosh,
    Op.ASINH: _asinh,
    Op.ACOSH: _acosh,
    Op.ATANH: _atanh,
    Op.ERFC: _erfc,
    Op.TAN: lambda x: apply(Op.SIN, x) * _reciprocal(apply(Op.COS, x)),
    Op.ASIN: lambda x: _atan2(x, _other_leg(x)),
    Op.ACOS: lambda x: _atan2(_other_leg(x), x),
    Op.ATAN: lambda x: _atan2(x, const(1, f32)),
    Op.ATAN2: _atan2,
}
_EXACT: dict[Op, Callable[..., Node]] = {
    Op.DIV: _exact_quotient,
    Op.SQRT: _exact_sqrt,
    Op.POW: _exact_pow,
    Op.EXP2: lambda x: _exact_pow(const(2, f32), x),
}
