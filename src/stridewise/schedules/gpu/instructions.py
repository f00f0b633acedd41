"""Choosing the instruction for a contraction, and putting its operands in that instruction's types.

A value is never changed to suit an instruction: a format that it lacks is widened, and a scale is
applied to sums of the unscaled codes, in f32.
"""

from __future__ import annotations

from stridewise.dtypes import DType, bf16, f32, u16, u32
from stridewise.ir.nests import Load
from stridewise.ir.scalar import Apply, Node, Op, rewrite
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.math.float8 import via_f16
from stridewise.kernel.matrix import MatrixInstruction, multiply_add


def _holds(wide: DType, other: DType) -> bool:
    """Whether every value of `other` is one of `wide`."""
    return wide == other or (wide.is_float and wide.bits >= 16 and wide.bits > other.bits)


def unwidened(operand: Node) -> Node:
    """`operand` without the casts that change no value."""
    match operand:
        case Apply(dtype, Op.CAST, (inner,)) if _holds(dtype, inner.dtype):
            return unwidened(inner)
    return operand


def widened(operand: Node, dtype: DType) -> Node:
    """`operand` in a type that holds all its values."""
    operand = unwidened(operand)
    if dtype == bf16 and operand.dtype != bf16:  # The value is exact, so truncating is enough.
        operand = (operand.to(f32).bitcast(u32) >> 16).to(u16).bitcast(bf16)
    return rewrite(operand.to(dtype), _quick_cast)


def _quick_cast(node: Node) -> Node | None:
    match node:
        case Apply(dtype, Op.CAST, (Load(_, buffer) as codes,)) if buffer.fits_f16:
            half, correction = via_f16(codes)
            return (half * correction).to(dtype)
    return None


def best_instruction(left: Node, right: Node, gpu: Gpu) -> MatrixInstruction:
    """The fastest instruction whose types hold both operands."""
    a, b = unwidened(left).dtype, unwidened(right).dtype
    usable = [x for x in gpu.matrices if _holds(x.a.dtype, a) and _holds(x.b.dtype, b)]
    # No FP8 value is subnormal in bfloat16, so an instruction that flushes those loses nothing.
    usable.sort(key=lambda x: (x.a.dtype.bits, x.a.dtype != bf16))
    return usable[0] if usable and left.dtype == f32 else multiply_add(left.dtype)
