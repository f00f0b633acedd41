"""Casts between f32 and FP8 or f16, in arithmetic that vectorizes. They give torch's bits."""

from __future__ import annotations

import math

from stridewise import dtypes
from stridewise.dtypes import FLOAT8_FORMATS, DType, e5m2, f16, f32, i8, i16, i32, u8, u16
from stridewise.ir.scalar import Node, Op, apply, const, select

_MANTISSA_BITS, _BIAS, _SIGN = 23, 127, -1 << 31
_HALF = dtypes.Float8Format(10, 15, greatest=0x7BFF, overflow=0x7C00, nan=0x7E00)
_FORMATS = FLOAT8_FORMATS | {f16: _HALF}


def decode(x: Node) -> Node:
    """An FP8 or an f16 as an f32."""
    mantissa_bits, bias, greatest, _, nan = _FORMATS[x.dtype]
    code, sign = x.bitcast(u16 if x.dtype == f16 else u8).to(i32), 1 << x.dtype.bits - 1
    magnitude = code & sign - 1
    normal = (magnitude << _MANTISSA_BITS - mantissa_bits) + (_BIAS - bias << _MANTISSA_BITS)
    subnormal = magnitude.to(f32) * 2.0 ** (1 - bias - mantissa_bits)
    value = select(magnitude < 1 << mantissa_bits, subnormal, normal.bitcast(f32))
    value = select(code.eq(nan) | (magnitude > greatest), math.nan, value)
    if x.dtype.extremes[1] == math.inf:
        value = select(magnitude.eq(greatest + 1), math.inf, value)
    return select(code < sign, value, -value)


def decode_by_scaling(x: Node) -> Node:
    """`decode` of FP8 in fewer steps, for chips that multiply subnormals exactly and quickly."""
    code = x.bitcast(u8)
    if x.dtype == e5m2:  # It is the upper half of an f16.
        return (code.to(u16) << 8).bitcast(f16).to(f32)
    mantissa_bits, bias, _, _, nan = FLOAT8_FORMATS[x.dtype]
    shift, word = _MANTISSA_BITS - mantissa_bits, x.bitcast(i8).to(i32)
    value = (word << shift & (_SIGN | 0x7F << shift)).bitcast(f32) * 2.0 ** (_BIAS - bias)
    return select(code.eq(nan) if nan == 0x80 else (word & nan).eq(nan), math.nan, value)


def via_f16(x: Node) -> tuple[Node, float]:
    """`x` as an f32 and a factor to scale that by. `x` must be finite and below `F16_BITS_LIMIT`.

    The bits are only moved into an f16's places, so subnormals need no case of their own.
    """
    mantissa_bits, bias, *_ = FLOAT8_FORMATS[x.dtype]
    # With a shorter exponent, the sign extends into the top bit of f16's, which is cleared again.
    bits = x.bitcast(i8).to(i16)
    bits = bits << 8 if mantissa_bits == 2 else bits << 7 & ~0x4000
    return bits.bitcast(f16).to(f32), 2.0 ** (_HALF.bias - bias)


def encode(x: Node, dtype: DType) -> Node:
    """An f32 as an FP8 or an f16, rounded to nearest with ties to even."""
    mantissa_bits, bias, _, overflow, nan = _FORMATS[dtype]
    dropped, bits = _MANTISSA_BITS - mantissa_bits, abs(x).bitcast(i32)
    rebiased = bits - (_BIAS - bias << _MANTISSA_BITS)
    normal = rebiased + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped
    # The floats around this one are as far apart as the subnormals, so adding it rounds to those.
    rounder = const(2.0 ** (1 - bias + dropped), f32)
    subnormal = (abs(x) + rounder).bitcast(i32) - rounder.bitcast(i32)
    code = select(abs(x) < 2.0 ** (1 - bias), subnormal, normal)
    code = select(x.ne(x), nan, apply(Op.MIN, code, overflow))
    signed = code | x.bitcast(i32) >> 32 - dtype.bits & 1 << dtype.bits - 1
    if nan == 0x80:  # This variant has no -0: that code is its NaN.
        signed = select(code.eq(0), 0, signed)
    return signed.to(u16 if dtype == f16 else u8).bitcast(dtype)
