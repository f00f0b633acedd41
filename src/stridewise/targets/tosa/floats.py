"""The primitive f32 ops, built from the dozen that TOSA has. The others have default expansions.

TOSA has no division and no square root, and it cannot read the bits of a float.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from stridewise.dtypes import f32, i32
from stridewise.ir.scalar import Apply, Const, Node, Op, apply, const, polynomial, select
from stridewise.mlir.syntax.types import word
from stridewise.targets.tosa.primitives import tosa

_SHORT_LOG_2 = round(math.log(2) * 2**15) / 2**15
"""`log(2)` cut to 15 bits, so that its product with any float's exponent is exact."""


def spell(node: Apply, is_exact: bool) -> Node:
    functions = FUNCTIONS | _EXACT if is_exact else FUNCTIONS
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
    """`estimate + step`, unless the step overflowed or is zero, which would turn -0 into +0."""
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
    """The exact `fmod`, by long division of the mantissas, seven bits at a time in an i32."""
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


# Powers and logarithms


def _long_logarithm(x: Node) -> tuple[Node, Node]:
    """`log` of a positive, finite `x`, as a sum of two floats. `log(m)` is `2 * atanh(s)`."""
    exponent = apply(Op.FLOOR, apply(Op.LOG, x) * (1 / math.log(2)) + 0.5)
    half, two = apply(Op.FLOOR, exponent * 0.5), const(2, f32)
    m = x * _by_squaring(two, -half) * _by_squaring(two, half - exponent)
    s = (m - 1) * _reciprocal(m + 1)
    s_error = (_excess(m - 1, s, m + 1) - s * (m - (m + 1 - 1))) * _reciprocal(m + 1)
    tail = s * s * s * polynomial(s * s, [1 / n for n in range(3, 13, 2)])
    coarse = exponent * _SHORT_LOG_2
    high = coarse + 2 * s
    low = coarse - high + 2 * s + (2 * (s_error + tail) + exponent * (math.log(2) - _SHORT_LOG_2))
    return high + low, high - (high + low) + low


def _pow(x: Node, y: Node) -> Node:
    """TOSA's own `pow` is undefined for many operands, and loses digits as `y * log(x)` grows."""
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
    """Whole powers are multiplied out, since `exp(y * log(x))` may miss 3 ** 2 by one bit."""
    return select(_is_whole(x) & _is_whole(y) & (abs(y) < 128), _by_squaring(x, y), _pow(x, y))


def _logarithm(base: int, x: Node) -> Node:
    """The logarithm to `base`, which is exactly a whole number for a power of the base."""
    estimate = apply(Op.LOG, x) * (1 / math.log(base))
    whole = apply(Op.FLOOR, estimate + 0.5)
    is_power = (abs(whole) < 128) & _by_squaring(const(base, f32), whole).eq(x)
    return select(is_power, whole, estimate)


def _tanh(x: Node) -> Node:
    """A series serves near zero, where TOSA bounds only the absolute error: 1e-8 may give 0."""
    series = polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return select(abs(x) < 0.25, x * series, tosa("tanh", x))


def _erfc(x: Node) -> Node:
    """In the tail, a continued fraction keeps the digits that `1 - erf(x)` would lose."""
    denominator = x
    for n in range(48, 0, -1):
        denominator = x + _reciprocal(denominator) * (n / 2)
    bell = apply(Op.EXP, -(x * x))
    bell = _refined(bell, bell * _excess(x * x, x, x))
    tail = bell * _reciprocal(denominator) * (1 / math.sqrt(math.pi))
    return select(x > 1.25, tail, 1 - apply(Op.ERF, x))


_NATIVE = ["abs", "add", "ceil", "cos", "erf", "exp", "floor", "log", "mul", "rsqrt", "sin", "sub"]

FUNCTIONS: dict[Op, Callable[..., Node]] = {
    **{Op[name.upper()]: functools.partial(tosa, name) for name in _NATIVE},
    Op.NEG: functools.partial(tosa, "negate"),
    Op.COPYSIGN: _copysign,
    Op.DIV: _divide,
    Op.SQRT: _sqrt,
    Op.REM: _remainder,
    Op.POW: _pow,
    Op.LOG2: functools.partial(_logarithm, 2),
    Op.LOG10: functools.partial(_logarithm, 10),
    Op.TANH: _tanh,
    Op.ERFC: _erfc,
}
_EXACT: dict[Op, Callable[..., Node]] = {
    Op.DIV: _exact_quotient,
    Op.SQRT: _exact_sqrt,
    Op.POW: _exact_pow,
}
