"""The f32 math library of GPUs, which have no C library and may lack f64.

It holds the primitives; the other functions are their default expansions, from `ir.scalar`.
Nothing relies on a multiply-add being fused. Where 24 bits are too few, a number is kept as a
12-bit head, whose products are exact, and a tail. The tests hold each function to the ULP bound
in `docs/reference/gpu-targets.md`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from stridewise.dtypes import f32, i32, u32
from stridewise.ir.scalar import Apply, Node, Op, apply, const, high_product, polynomial, select
from stridewise.kernel.math.elementary import INSTRUCTIONS, Unlikely, expand, sine_and_cosine

_LN2 = math.log(2)
_ERFC_FIT = (
    *(1.27697839, -0.0927639931, -0.16603108, 0.164055587, -0.0542076865, -0.00806187273),
    *(0.00864242421, 0.001320734, -0.00124077021, -0.000409181789),
)
"""A least-squares fit of `erfc(a) * exp(a*a) * (1 + 2*a)`, in powers of `(a - 2) / (a + 2)`."""


def expand_in_f32(node: Apply) -> Node | None:
    """Like `elementary.expand`, but no f32 function is left to the C library."""
    if node.dtype != f32:
        return expand(node)
    if node.op in _FUNCTIONS:
        return _FUNCTIONS[node.op](*node.operands)
    return node.expanded(INSTRUCTIONS) or expand(node)


def _head(x: Node) -> Node:
    return (x.bitcast(i32) & -4096).bitcast(f32)


def _times(head: Node, tail: Node, factor: float) -> tuple[Node, Node]:
    """The product with a constant, as an exact part and a small one."""
    mantissa, exponent = math.frexp(factor)
    leading = math.ldexp(math.trunc(mantissa * 2**12), exponent - 12)
    return head * leading, head * (factor - leading) + tail * factor


def _scaled(x: Node, power: Node) -> Node:
    """`x * 2**power`. Two factors reach the subnormals and infinity."""
    half = power >> 1
    return x * (half + 127 << 23).bitcast(f32) * (power - half + 127 << 23).bitcast(f32)


def _is_negative(x: Node) -> Node:
    return x.bitcast(i32) < 0


# Powers and logarithms


def _exp2_of_sum(head: Node, tail: Node) -> Node:
    total = head + tail
    n = apply(Op.ROUNDEVEN, total)
    leading = _head(head - n + tail)
    exact, small = _times(leading, head - n - leading + tail, _LN2)
    t, first = exact + small, exact + 1
    rest = (
        (1 - first)
        + exact
        + small
        + t * t * polynomial(t, [1 / math.factorial(k) for k in range(2, 9)])
    )
    power = _scaled(first + rest, select(abs(n) < 200, n, 0).to(i32))
    return select(total < -151, 0, select(total > 129, math.inf, power))


def _log2_as_sum(x: Node) -> tuple[Node, Node]:
    """`log2` of a positive, finite `x`, as head and tail. `log(m)` is `2 * atanh(s)`."""
    is_subnormal = x.bitcast(i32) < 1 << 23
    bits = select(is_subnormal, x.bitcast(i32).to(f32), x).bitcast(i32)
    power = bits - const(math.sqrt(0.5), f32).bitcast(i32) >> 23
    m = (bits - (power << 23)).bitcast(f32)
    n = (power - select(is_subnormal, const(149, i32), 0)).to(f32)
    s, divisor = (m - 1) / (m + 1), _head(m + 1)
    lost = (m - 1 - _head(s) * divisor - _head(s) * (m - (divisor - 1))) / (m + 1)
    rest = 2 * lost + s * s * s * polynomial(s * s, [2 / k for k in range(3, 15, 2)])
    log = _head(2 * _head(s) + rest)
    exact, small = _times(log, 2 * _head(s) - log + rest, 1 / _LN2)
    head = _head(n + exact + small)
    return head, n - head + exact + small


def _logarithm(base: float) -> Callable[[Node], Node]:
    def function(x: Node) -> Node:
        exact, small = _times(*_log2_as_sum(x), _LN2 / math.log(base))
        edge = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
        return select((x > 0) & (x < math.inf), exact + small, edge)

    return function


def _pow(x: Node, y: Node) -> Node:
    head, tail = _log2_as_sum(abs(x))
    tame = select(abs(y) > 2.0**32, apply(Op.COPYSIGN, 2.0**32, y), y)
    size = _exp2_of_sum(_head(tame) * head, (tame - _head(tame)) * head + tame * tail)
    is_edge, is_whole = x.eq(0) | abs(x).eq(math.inf), apply(Op.TRUNC, y).eq(y)
    size = select(is_edge, select(x.eq(0).eq(y < 0), const(math.inf, f32), 0), size)
    is_odd = is_whole & apply(Op.TRUNC, y * 0.5).ne(y * 0.5)
    is_undefined = x.ne(x) | y.ne(y) | (x < 0) & ~is_whole & ~is_edge
    result = select(is_undefined, math.nan, select(is_odd & _is_negative(x), -size, size))
    return select(y.eq(0) | x.eq(1), 1, result)


def _erfc(x: Node) -> Node:
    a = apply(Op.MIN, abs(x), 10.1)
    ratio = polynomial((a - 2) / (a + 2), _ERFC_FIT) / (2 * a + 1)
    head = _head(a)
    tail = ratio * apply(Op.EXP, (head - a) * (head + a)) * apply(Op.EXP, -head * head)
    return select(x < 0, 2 - tail, tail)


# Circular functions


def _two_over_pi(bits: int) -> int:
    """`2 / pi` in fixed point with `bits` bits, by Machin's formula."""
    one = 1 << bits + 32

    def arctangent(n: int) -> int:
        return sum((1 - k % 2 * 2) * (one // n ** (2 * k + 1)) // (2 * k + 1) for k in range(bits))

    return (2 * one << bits) // (16 * arctangent(5) - 4 * arctangent(239))


_TABLE_BITS = 224
_TWO_OVER_PI = _two_over_pi(_TABLE_BITS)


def _quarter_turns(x: Node) -> tuple[Node, Node]:
    """`|x|` as a count of right angles and a rest of at most half of one, for any size of `x`.

    This is Payne-Hanek reduction: only 96 bits of `2/pi` matter, and the exponent says which.
    """
    bits = abs(x).bitcast(u32)
    mantissa, shift = bits & 0x7FFFFF | 0x800000, _TABLE_BITS + 56 - (bits >> 23)
    words: list[Node] = [const(_TWO_OVER_PI >> 32 * i, u32) for i in range(8)]
    for skipped in (4, 2, 1):
        moved = (shift & 32 * skipped).ne(0)
        words = [select(moved, b, a) for a, b in zip(words, words[skipped:] + words[-skipped:])]
    low, middle, high = (
        a >> (shift & 31) | b << 32 - (shift & 31) for a, b in itertools.pairwise(words[:4])
    )
    lower = mantissa * middle + high_product(mantissa, low)
    upper = mantissa * high + high_product(mantissa, middle) + (lower < mantissa * middle).to(u32)
    # The first two bits count the right angles, and the others are a signed fraction of one.
    fraction = (upper << 2 | lower >> 30).bitcast(i32)
    sign = fraction >> 31
    head = _head((fraction ^ sign).to(f32))
    last_bits = (lower << 2 ^ sign.to(u32)).to(f32) * 2.0**-32
    tail = ((fraction ^ sign) - head.to(i32)).to(f32) + last_bits
    exact, small = _times(head, tail, math.pi / 2 * 2.0**-32)
    rest = select(abs(x) < math.inf, select(sign < 0, -(exact + small), exact + small), math.nan)
    is_small = abs(x) <= math.pi / 4
    return select(is_small, 0, upper + (1 << 29) >> 30), select(is_small, abs(x), rest)


def _sine(turns: Node, rest: Node) -> Node:
    value = select((turns & 1).eq(0), *sine_and_cosine(rest))
    return select((turns & 2).eq(0), value, -value)


def _sin(x: Node) -> Node:
    value = _sine(*_quarter_turns(x))
    return select(_is_negative(x), -value, value)


def _cos(x: Node) -> Node:
    turns, rest = _quarter_turns(x)
    return _sine(turns + 1, rest)


# The remainder


def _fmod(x: Node, y: Node) -> Node:
    """Long division of the mantissas, eight bits at a time."""

    def parts(z: Node) -> tuple[Node, Node]:
        exponent = apply(Op.MAX, abs(z).bitcast(u32) >> 23, 1)
        return abs(z).bitcast(u32) - (exponent - 1 << 23), exponent

    (dividend, top), (divisor, bottom) = parts(x), parts(y)
    gap = apply(Op.MAX, top, bottom) - bottom

    def remainder(bits: int) -> Node:
        rest, left = dividend, gap
        for _ in range(0, bits, 8):
            step = apply(Op.MIN, left, 8)
            rest, left = apply(Op.REM, rest << step, divisor), left - step
        return rest

    rest = Unlikely(u32, gap > 24, remainder(256), remainder(24))
    size = select(abs(x) < abs(y), x, _scaled(rest.to(f32), bottom.to(i32) - 150))
    return select((abs(x) < math.inf) & (abs(y) > 0), apply(Op.COPYSIGN, size, x), math.nan)


_FUNCTIONS: dict[Op, Callable[..., Node]] = {
    Op.EXP2: lambda x: _exp2_of_sum(x, const(-0.0, f32)),
    Op.LOG2: _logarithm(2),
    Op.LOG10: _logarithm(10),
    Op.POW: _pow,
    Op.ERFC: _erfc,
    Op.SIN: _sin,
    Op.COS: _cos,
    Op.REM: _fmod,
}
