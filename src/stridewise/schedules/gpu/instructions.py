"""Choosing the instruction for a product, and putting its factors in that instruction's types.

A value is never changed to suit a unit: a format that it lacks is widened, and a scale is applied
to sums of the unscaled codes, in f32.
"""

from __future__ import annotations

from stridewise.dtypes import DType, bf16, f32, u16, u32
from stridewise.ir.nests import Load
from stridewise.ir.scalar import Apply, Node, Op, const, rewrite
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.math.float8 import via_f16
from stridewise.kernel.matrix import MatrixInstruction, multiply_add


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    return wide == narrow or (wide.is_float and wide.bits >= 16 and wide.bits > narrow.bits)


def narrowest(factor: Node) -> Node:
    """`factor` less the casts that change no value."""
    match factor:
        case Apply(dtype, Op.CAST, (inner,)) if _holds(dtype, inner.dtype):
            return narrowest(inner)
    return factor


def widened(factor: Node, dtype: DType) -> Node:
    """`factor` in a type that holds all its values."""
    factor = narrowest(factor)
    if dtype == bf16 != factor.dtype:  # There is nothing to round.
        factor = (factor.to(f32).bitcast(u32) >> 16).to(u16).bitcast(bf16)
    return rewrite(factor.to(dtype), _quick_cast)


def _quick_cast(node: Node) -> Node | None:
    match node:
        case Apply(dtype, Op.CAST, (Load(_, buffer) as codes,)) if buffer.fits_f16:
            half, factor = via_f16(codes)
            return (half * factor).to(dtype)
    return None


def best_instruction(left: Node, right: Node, gpu: Gpu) -> MatrixInstruction:
    """The fastest whose types hold both factors."""
    a, b = narrowest(left).dtype, narrowest(right).dtype
    usable = [x for x in gpu.matrices if _holds(x.a.dtype, a) and _holds(x.b.dtype, b)]
    # No FP8 value is subnormal in bfloat16, so a unit that flushes those loses nothing.
    usable.sort(key=lambda x: (x.a.dtype.bits, x.a.dtype != bf16))
    return usable[0] if usable and left.dtype == f32 else multiply_add(left.dtype)


def codes_and_scale(factor: Node) -> tuple[Node, Node]:
    """Narrow values and what they are multiplied by. Any other factor has a scale of one."""
    match factor:
        case Apply(_, Op.MUL, pair):
            for codes, scale in (pair, pair[::-1]):
                if narrowest(codes).dtype.bits < 32 and codes.variables >= scale.variables:
                    return codes, scale
    return factor, const(1, factor.dtype)
