"""The fields of f32 and f64, and arithmetic that keeps its rounding errors.

Integers become floats, and floats integers, by addition: AVX2 cannot convert 64-bit ones.
"""

from __future__ import annotations

import math
from decimal import Decimal
from fractions import Fraction

from stridewise.dtypes import DType, Kind
from stridewise.ir.scalar import Const, Node, Op, apply, const, fma, select


def mantissa_bits(dtype: DType) -> int:
    return int(dtype.finfo.nmant)


def bias(dtype: DType) -> int:
    return int(dtype.finfo.maxexp) - 1


def roundoff(dtype: DType) -> float:
    """The greatest relative error of one rounding."""
    return 0.5 ** (mantissa_bits(dtype) + 1)


def bits_of(x: Node) -> Node:
    return x.bitcast(DType(Kind.UINT, x.dtype.bits))


def is_negative(x: Node) -> Node:
    """Unlike `x < 0`, this is true of -0."""
    return x.bitcast(DType(Kind.INT, x.dtype.bits)) < 0


def negated_by(x: Node, bits: Node) -> Node:
    """`-x` where the top bit of `bits` is set, and `x` elsewhere."""
    return (bits_of(x) ^ bits & 1 << x.dtype.bits - 1).bitcast(x.dtype)


def with_sign(size: Node, x: Node) -> Node:
    return apply(Op.COPYSIGN, size, x)


def at_most(x: Node, limit: float) -> Node:
    """The minimum, in the form that takes one instruction. It keeps a NaN."""
    return select(x > limit, limit, x)


def at_least(x: Node, limit: float) -> Node:
    return select(x < limit, limit, x)


def rounder(dtype: DType) -> Node:
    """Adding this to a smaller float rounds that to an integer, which it leaves in the low bits."""
    return const(1.5 * 2.0 ** mantissa_bits(dtype), dtype)


def nearest(x: Node, factor: float = 1) -> tuple[Node, Node]:
    """`x * factor` rounded to an integer: as a float, and as bits that end in it."""
    total = x + rounder(x.dtype) if factor == 1 else fma(x, factor, rounder(x.dtype))
    return total - rounder(x.dtype), bits_of(total)


def as_float(n: Node, dtype: DType) -> Node:
    """An integer that is as wide as `dtype`, and under a third of its `rounder`."""
    return (bits_of(n) + bits_of(rounder(dtype))).bitcast(dtype) - rounder(dtype)


def as_integer(x: Node) -> Node:
    """The inverse of `as_float`."""
    return (nearest(x)[1] - bits_of(rounder(x.dtype))).bitcast(DType(Kind.INT, x.dtype.bits))


def power_of_two(bits: Node, dtype: DType) -> Node:
    """The normal float `2**n`, from bits that end in `n`."""
    return (bits + bias(dtype) << mantissa_bits(dtype)).bitcast(dtype)


def scaled(x: Node, bits: Node) -> Node:
    """`x * 2**n`, from the bits of `nearest`. Two factors reach the subnormals and infinity."""
    half = bits >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(bits - half, x.dtype)


def parts(value: Decimal, dtype: DType, count: int = 2) -> list[Node]:
    """Floats that add up to `value`, each holding what those before it could not."""
    found: list[Node] = []
    rest = Fraction(value)
    for _ in range(count):
        found.append(part := const(float(rest), dtype))
        rest -= Fraction(part.value)
    return found


def fused(a: Node, b: Node, c: Node) -> Node:
    """`a*b + c` in one rounding, even of constants, which folding an `fma` would round twice."""
    values = [x.value for x in (a, b, c) if isinstance(x, Const) and math.isfinite(x.value)]
    if len(values) < 3:
        return fma(a, b, c)
    x, y, z = map(Fraction, values)
    return const(float(x * y + z), c.dtype)


def exact_product(a: Node, b: Node) -> tuple[Node, Node]:
    """The rounded product, and what the rounding lost."""
    return a * b, fused(a, b, -(a * b))


def exact_sum(larger: Node, smaller: Node) -> tuple[Node, Node]:
    """The rounded sum, and what the rounding lost."""
    total = larger + smaller
    return total, larger - total + smaller
