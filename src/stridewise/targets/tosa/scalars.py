"""Each scalar op in simpler ones, down to TOSA's own. Arithmetic is only ever in i32 or f32.

The IR's ops are total, where TOSA's leave overflow, a zero divisor and a long shift undefined. So
an op is guarded unless ranges show that it is safe. Operands that are never selected count too.
"""

from __future__ import annotations

from stridewise.dtypes import FLOAT8_FORMATS, DType, Kind, boolean, e4m3fn, f32, i32, u32
from stridewise.errors import UnsupportedError
from stridewise.ir.ranges import Ranges
from stridewise.ir.scalar import Apply, Const, Node, Op, apply, const, select
from stridewise.ir.signless import with_sign
from stridewise.targets.tosa import floats
from stridewise.targets.tosa.primitives import ordered, tosa

_LEAST = -(1 << 31)
_BITWISE = {Op.AND: "and", Op.OR: "or", Op.XOR: "xor"}


def fits(low: int, high: int) -> bool:
    return low >= _LEAST and high < -_LEAST


def working_type(dtype: DType) -> DType:
    return i32 if dtype.is_integer and dtype.bits < 32 else dtype.arithmetic


def spell(node: Apply, ranges: Ranges, is_exact: bool) -> Node:
    """`node` in simpler ops. `is_exact` asks for quotients and roots that are rounded once."""
    x = node.operands[-1]
    if node.op is Op.CAST:
        return _cast(x, node.dtype)
    if node.op is Op.BITCAST:
        if x.dtype.is_float or node.dtype.is_float:
            raise UnsupportedError(f"no op reads the bits of {x.dtype} as {node.dtype}")
        return x
    if node.op is Op.SELECT and x.dtype not in FLOAT8_FORMATS:
        return floats.as_clamp(node) or tosa("select", *node.operands)
    if expansion := node.expanded(legal=floats.FUNCTIONS):
        return expansion
    if (wide := working_type(x.dtype)) != x.dtype:
        operands = (y.to(wide) if y.dtype == x.dtype else y for y in node.operands)
        return apply(node.op, *operands).to(node.dtype)
    if x.dtype == boolean:
        return _logical(node.op, *node.operands)
    if x.dtype == u32:
        return _unsigned(node.op, *(y.bitcast(i32) for y in node.operands))
    return ordered(node) or (
        _signed(node, ranges) if x.dtype == i32 else floats.spell(node, is_exact)
    )


def _cast(x: Node, dtype: DType) -> Node:
    source = x.dtype
    if with_sign(source) == with_sign(dtype):
        return x
    if f32 not in (source, dtype) and (source.is_float or dtype.is_float):
        return x.to(f32).to(dtype)
    if source == f32 and dtype == boolean:
        return x.ne(0)
    if source == boolean and dtype == f32:
        return select(x, const(1, f32), 0)
    if source == f32 and dtype.is_integer:
        return _truncated(x, dtype)
    if source == u32 and dtype == f32:  # Both halves are exact, so the sum rounds once.
        return (x >> 16).to(i32).to(f32) * 65536 + (x & 0xFFFF).to(i32).to(f32)
    if source.kind is Kind.UINT and dtype.bits > source.bits:
        return (tosa("cast", x, dtype=i32) & source.extremes[1]).to(dtype)
    if dtype == e4m3fn:  # Eager saturates, where TOSA may give NaN.
        x = floats.clamp(x, *dtype.extremes)
    return tosa("cast", x, dtype=dtype)


def _truncated(x: Node, dtype: DType) -> Node:
    """TOSA's cast rounds to nearest. What i32 cannot hold gives its least value, as on x86."""
    if dtype == u32:
        x = select(x >= 2.0**31, x - 2.0**32, x)
    whole = select(abs(x) < 2.0**31, apply(Op.TRUNC, x), _LEAST)
    return tosa("cast", whole, dtype=i32).to(dtype)


def _logical(op: Op, a: Node, b: Node) -> Node:
    match op:
        case Op.XOR if isinstance(b, Const) and b.bits:
            return tosa("logical_not", a)
        case Op.EQ:
            return ~(a ^ b)
        case Op.LT:
            return ~a & b
        case Op.LE:
            return ~a | b
    op = {Op.NE: Op.XOR, Op.MAX: Op.OR, Op.MIN: Op.AND}.get(op, op)
    return tosa(f"logical_{_BITWISE[op]}", a, b)


def _signed(node: Apply, ranges: Ranges) -> Node:
    op, a, b = node.op, node.operands[0], node.operands[-1]
    (a_low, a_high), (b_low, b_high) = ranges(a), ranges(b)
    match op:
        case Op.NEG:
            return 0 - a
        case Op.ABS:
            return tosa("abs", a) if a_low > _LEAST else select(a < 0, -a, a)
        case Op.ADD if fits(a_low + b_low, a_high + b_high):
            return tosa("add", a, b)
        case Op.SUB if fits(a_low - b_high, a_high - b_low):
            return tosa("sub", a, b)
        case Op.ADD | Op.SUB:
            # Adding unlike signs, or subtracting like ones, cannot overflow. Flipping the sign bit
            # adds 2**31, and doing so twice changes nothing modulo 2**32.
            flip = (a ^ (~b if op is Op.ADD else b)) & _LEAST
            return tosa(op.name.lower(), a ^ flip, b) ^ flip
        case Op.MUL:
            return tosa("mul", a, b)  # Unlike `add`, TOSA's `mul` is defined to wrap.
        case Op.DIV | Op.REM:
            is_safe = b_low > 0 or b_high < (0 if a_low > _LEAST else -1)
            return _divided(op, a, b, is_safe)
        case Op.SHL | Op.SHR:
            is_safe = b_low >= 0 and b_high < 32
            in_range = const(True, boolean) if is_safe else (b & -32).eq(0)
            if op is Op.SHL:
                return select(in_range, tosa("logical_left_shift", a, select(in_range, b, 0)), 0)
            return tosa("arithmetic_right_shift", a, select(in_range, b, 31), round="false")
    return tosa(f"bitwise_{_BITWISE[op]}", a, b)


def _divided(op: Op, a: Node, b: Node, is_safe: bool) -> Node:
    is_trivial = const(False, boolean) if is_safe else b.eq(0) | b.eq(-1)
    divisor = select(is_trivial, 1, b)
    quotient = tosa("intdiv", a, divisor)
    if op is Op.REM:
        return tosa("sub", a, quotient * divisor)
    return select(is_trivial, a * b, quotient)


def _unsigned(op: Op, *operands: Node) -> Node:
    """`op` on the u32 that have the bits of these i32."""
    a, b = operands[0], operands[-1]

    def compare(op: Op, x: Node, y: Node) -> Node:
        return apply(op, x ^ _LEAST, y ^ _LEAST)

    match op:
        case Op.ABS:
            return a
        case Op.LT | Op.LE:
            return compare(op, a, b)
        case Op.MAX | Op.MIN:
            return compare(op, a, b) ^ _LEAST
        case Op.SHR:
            return select((b & -32).eq(0), tosa("logical_right_shift", a, b & 31), 0)
        case Op.DIV | Op.REM:
            # Half the dividend is not negative, and twice its quotient is at most one short.
            estimate = select(b < 0, 0, _unsigned(Op.SHR, a, const(1, i32)) / b << 1)
            quotient = estimate + compare(Op.LE, b, a - estimate * b).to(i32)
            return select(b.eq(0), 0, quotient if op is Op.DIV else a - quotient * b)
    return apply(op, *operands)
