"""How kernels expand scalar ops, and the f32 functions that are vector code on every target.

The polynomials are minimax fits of the relative error. The tests hold each function to the bound
in `docs/reference/numerics.md`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from stridewise.dtypes import FLOAT8_FORMATS, bf16, f16, f32, f64, i32, u16, u32
from stridewise.ir.scalar import Apply, Compound, Node, Op, apply, const, fma, polynomial, select
from stridewise.kernel.math.float8 import decode, encode

Expander = Callable[[Apply], Node | None]
"""Spells the scalar ops that a target's printer does not."""
INSTRUCTIONS = frozenset([Op.TRUNC, Op.ROUNDEVEN, Op.FMA])
"""The ops with a default expansion that every kernel's printer has an instruction for."""
_LEGAL = INSTRUCTIONS | {
    *(Op.ROUND, Op.EXP2, Op.EXPM1, Op.LOG1P, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2),
    *(Op.SINH, Op.COSH, Op.ASINH, Op.ACOSH, Op.ATANH),
}
"""Those, and the ones that are left to LLVM and the C library."""


class Unlikely(Compound):
    """`unusual` where `condition` holds, else `usual`. The first is skipped if no lane needs it."""

    condition: Node
    unusual: Node
    usual: Node


class Native(Compound):
    """An op that is not expanded: the printer uses an instruction, or the C library."""

    op: Op
    operands: tuple[Node, ...]


def expand(node: Apply) -> Node | None:
    """`node` in simpler ops, or None if the printer takes it as it is."""
    op, (x, *_) = node.op, node.operands
    if op in (Op.SELECT, Op.BITCAST):
        return None
    if op is Op.CAST and {x.dtype, node.dtype} == {bf16, f32}:
        return _from_bfloat16(x) if x.dtype == bf16 else _to_bfloat16(x)
    if op is Op.CAST and x.dtype in FLOAT8_FORMATS and node.dtype == f32:
        return decode(x)
    if op is Op.CAST and x.dtype == f32 and node.dtype in FLOAT8_FORMATS:
        return encode(x, node.dtype)
    if op is Op.CAST:
        types = x.dtype, node.dtype
        is_low_precision = any(t.arithmetic != t for t in types)
        return x.to(f32).to(node.dtype) if is_low_precision and f32 not in types else None
    if x.dtype.arithmetic != x.dtype:
        return apply(op, *(operand.to(f32) for operand in node.operands)).to(node.dtype)
    if x.dtype == f32 and op in _FUNCTIONS:
        return _FUNCTIONS[op](x)
    return node.expanded(_LEGAL)


def expand_without_f16(node: Apply) -> Node | None:
    """`expand` for a chip that cannot convert f16. LLVM would call functions that libc lacks."""
    x = node.operands[0]
    if node.op is Op.CAST and {x.dtype, node.dtype} == {f16, f32}:
        return decode(x) if x.dtype == f16 else encode(x, f16)
    return expand(node)


def _from_bfloat16(x: Node) -> Node:
    return (x.bitcast(u16).to(u32) << 16).bitcast(f32)


def _to_bfloat16(x: Node) -> Node:
    bits = x.bitcast(u32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return select(x.ne(x), 0x7FC0, nearest_even).to(u16).bitcast(bf16)


_LN2_HIGH = 0.693359375  # Nine bits, so that its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves an integer, biased as an exponent, in the low bits.


def _exp_parts(x: Node) -> tuple[Node, Node]:
    """`exp(x)` as a fraction near one, and bits that end in a biased power of two."""
    rounded = fma(x, 1 / math.log(2), const(_ROUNDER, f32))
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    terms = (1, 1, 0.499999934, 0.1666652, 0.0416683958, 0.0083687965, 0.00138144329)
    return polynomial(r, terms), rounded.bitcast(i32)


def _exp(x: Node) -> Node:
    vanishes = x < -104  # Underflow is slow on some chips, and attention masks cause a lot of it.
    fraction, bits = _exp_parts(select(vanishes, 0, select(x > 89, 89, x)))
    # Two factors reach the subnormals and infinity, which one biased exponent cannot.
    twice = bits - const(_ROUNDER - 254, f32).bitcast(i32)
    half = twice >> 1
    scaled = fraction * (half << 23).bitcast(f32) * (twice - half << 23).bitcast(f32)
    return select(vanishes, 0, scaled)


def softmax_exp(x: Node) -> Node:
    """`exp(x)` for `x <= 0`, with results below 2e-38 taken as zero."""
    fraction, bits = _exp_parts(x)
    return select(x < -87, 0, fraction * (bits << 23).bitcast(f32))


def _log(x: Node) -> Node:
    is_subnormal = x < 2.0**-126
    bits = select(is_subnormal, x * 2.0**23, x).bitcast(i32)
    power = bits - const(math.sqrt(0.5), f32).bitcast(i32) >> 23
    m = (bits - (power << 23)).bitcast(f32) - 1
    n = power.to(f32) - select(is_subnormal, const(23, f32), 0)
    terms = [-0.5, 0.333333317, -0.25000821, 0.200012268, -0.166233577, 0.142017596]
    terms += [-0.131601804, 0.127615638, -0.0763448518]
    result = fma(n, _LN2_HIGH, fma(m * m, polynomial(m, terms), n * _LN2_LOW) + m)
    edge = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, edge)


def _odd_rational(
    numerator: Sequence[float], denominator: Sequence[float], saturation: float
) -> Callable[[Node], Node]:
    """An S-shaped function that rounds to one from `saturation` on."""

    def function(x: Node) -> Node:
        ratio = x * polynomial(x * x, numerator) / polynomial(x * x, denominator)
        saturates = (abs(x) >= saturation) | (abs(ratio) > 1)
        return select(saturates, apply(Op.COPYSIGN, 1, x), ratio)

    return function


_HALF_PI_HIGH = math.floor(math.pi / 2 * 2**32) / 2**32  # Its multiples up to 2**20 are exact.
_HALF_PI_LOW = math.pi / 2 - _HALF_PI_HIGH + 6.123233995736766e-17  # Adds the error of `math.pi`.


def sine_and_cosine(r: Node) -> tuple[Node, Node]:
    """The sine and the cosine of an angle with `|r| <= pi / 4`."""
    sine = fma(r * r * r, polynomial(r * r, (-0.166666542, 0.00833213298, -0.000195114591)), r)
    return sine, polynomial(r * r, (1, -0.5, 0.0416666449, -0.00138872786, 2.44287874e-05))


def _sinusoid(op: Op, quarter_turns: int) -> Callable[[Node], Node]:
    def function(x: Node) -> Node:
        wide = x.to(f64)
        n = (wide * (2 / math.pi) + 1.5 * 2**52) - 1.5 * 2**52
        sine, cosine = sine_and_cosine(fma(n, -_HALF_PI_LOW, fma(n, -_HALF_PI_HIGH, wide)).to(f32))
        quadrant = n.to(i32) + quarter_turns
        value = select((quadrant & 1).eq(0), select(x.eq(0), x, sine), cosine)
        value = select((quadrant & 2).eq(0), value, -value)
        return Unlikely(f32, abs(x) > 2.0**20, apply(op, wide).to(f32), value)

    return function


_FUNCTIONS: dict[Op, Callable[[Node], Node]] = {
    Op.EXP: _exp,
    Op.LOG: _log,
    Op.SIN: _sinusoid(Op.SIN, 0),
    Op.COS: _sinusoid(Op.COS, 1),
    Op.ERF: _odd_rational(
        (1.12837915, 0.190406545, 0.0527487428, 0.00376562267, 0.000284883258, 2.05009209e-06),
        (1, 0.502076148, 0.114109153, 0.014969228, 0.00116253763, 3.80917924e-05),
        saturation=3.92,
    ),
    Op.TANH: _odd_rational(
        (1, 0.133797217, 0.00349403889, 2.05835488e-05, 1.33191587e-08),
        (1, 0.467130369, 0.0258710899, 0.000328309976, 7.76205642e-07),
        saturation=9.02,
    ),
}
