"""Exact remainders and integer quotients, by the one division that vectors have: that of floats."""

from __future__ import annotations

from stridewise.dtypes import Kind, f32, f64
from stridewise.ir.scalar import Apply, Const, Node, Op, apply, select
from stridewise.kernel.ir import lane_of
from stridewise.kernel.math.cpu.floats import (
    as_float,
    as_integer,
    bits_of,
    fused,
    mantissa_bits,
    roundoff,
    with_sign,
)
from stridewise.kernel.math.elementary import Native, Unlikely


def fmod(x: Node, y: Node) -> Node:
    """While floats can count the quotient, it is right or one too large, and the rest is exact."""
    a, b = abs(x), abs(y)
    quotient = apply(Op.TRUNC, a / b)
    rest = fused(-quotient, b, a)
    rest = with_sign(select(a < b, a, select(rest < 0, rest + b, rest)), x)
    is_huge = quotient >= 1 / roundoff(x.dtype)
    return Unlikely(x.dtype, is_huge, Native(x.dtype, Op.REM, (x, y)), rest)


def of_integers(node: Apply) -> Node | None:
    """The quotient of two integers that floats hold exactly never rounds up to a whole number."""
    dtype, (x, y) = node.dtype, node.operands
    if isinstance(y, Const) or not lane_of(node.variables):
        return None  # LLVM multiplies by a constant's inverse, and a scalar has an instruction.
    wide = f32 if dtype.bits < 32 else f64
    a, b = (z.to(wide) if dtype.bits < 64 else as_float(z, wide) for z in (x, y))
    quotient = apply(Op.TRUNC, a / b)
    exact = quotient if node.op is Op.DIV else fused(-quotient, b, a)
    result = as_integer(select(b.eq(0), 0, exact)).to(dtype)
    if dtype.bits < 64:
        return result
    limit = 1 << mantissa_bits(wide) - 1
    offset = limit // 2 if dtype.kind is Kind.INT else 0
    is_huge = (bits_of(x + offset | y + offset) & -limit).ne(0)
    return Unlikely(dtype, is_huge, Native(dtype, node.op, (x, y)), result)
