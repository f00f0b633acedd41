"""Values, types and scalar operations in WGSL's spelling.

Every value is held in 32 bits: a small integer extended, a low-precision float as its code, and an
i64, which after narrowing can only be an index, as an i32.

WGSL lets a driver assume that no float is NaN, infinite or a negative zero, and regroup arithmetic
at will. So NaN is found by its bits, and what a driver must not see through is xored with `zero`,
which comes from a uniform.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stridewise.dtypes import DType, Kind, boolean, f16, f32, i64, u32
from stridewise.errors import UnsupportedError
from stridewise.ir.scalar import COMPARISONS, Const, Op

_OPERATORS = {
    **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.REM: "%", Op.AND: "&", Op.OR: "|"},
    **{Op.XOR: "^", Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<="},
}
_ON_BOOLS = {
    **{Op.AND: "{} & {}", Op.MIN: "{} & {}", Op.OR: "{} | {}", Op.MAX: "{} | {}"},
    **{Op.XOR: "{} != {}", Op.NE: "{} != {}", Op.EQ: "{} == {}"},
    **{Op.LT: "!{} & {}", Op.LE: "!{} | {}"},
}
_ON_FLOATS = {
    Op.NEG: "bitcast<f32>(bitcast<u32>({}) ^ 0x80000000u)",
    Op.ABS: "bitcast<f32>(bitcast<u32>({}) & 0x7fffffffu)",
    Op.COPYSIGN: "bitcast<f32>(insertBits(bitcast<u32>({1}), bitcast<u32>({0}), 0u, 31u))",
    Op.FLOOR: "floor({})",
    Op.CEIL: "ceil({})",
    Op.TRUNC: "trunc({})",
    Op.ROUNDEVEN: "round({})",
    Op.SQRT: "sqrt({})",
}
_EXACT_ON_INDICES = {*COMPARISONS, Op.MIN, Op.MAX, Op.SELECT, Op.CAST}

HELPERS = {
    "is_nan": """fn is_nan(x: f32) -> bool {
  return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
}""",
    "ordinal": """fn ordinal(x: f32) -> i32 {
  let bits = bitcast<i32>(x);
  return bits ^ ((bits >> 31u) & 0x7fffffff);
}""",
    "maximum": """fn maximum(a: f32, b: f32) -> f32 {
  return select(b, a, is_nan(a) | (!is_nan(b) & (ordinal(a) > ordinal(b))));
}""",
    "minimum": """fn minimum(a: f32, b: f32) -> f32 {
  return select(b, a, is_nan(a) | (!is_nan(b) & (ordinal(a) < ordinal(b))));
}""",
    "from_half": """fn from_half(code: u32) -> f32 {
  let magnitude = code & 0x7fffu;
  let normal = (magnitude << 13u) + select(0x38000000u, 0x70000000u, magnitude >= 0x7c00u);
  let bits = select(normal, bitcast<u32>(f32(magnitude) * 0x1p-24f), magnitude < 0x400u);
  return bitcast<f32>(bits | ((code & 0x8000u) << 16u));
}""",
    "to_half": """fn to_half(x: f32) -> u32 {
  let bits = bitcast<u32>(x) & 0x7fffffffu;
  let normal = min((bits - 0x38000000u + 0xfffu + ((bits >> 13u) & 1u)) >> 13u, 0x7c00u);
  let subnormal = u32(round(bitcast<f32>(bits) * 0x1p24f));
  let code = select(select(normal, subnormal, bits < 0x38800000u), 0x7e00u, bits > 0x7f800000u);
  return code | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}""",
    "floormod": """fn floormod(a: i32, b: i32) -> i32 {
  return a - floordiv(a, b) * b;
}""",
    "floordiv": """fn floordiv(a: i32, b: i32) -> i32 {
  let sign = a >> 31u;
  return i32(u32(a ^ sign) / u32(b)) ^ sign;
}""",
}


class Scalar(NamedTuple):
    text: str
    dtype: DType
    is_rounded: bool = False
    """Whether float arithmetic made it, which a driver could merge with the next operation."""
    is_number: bool = False
    """Whether it is a constant other than NaN."""

    def __str__(self) -> str:
        return self.text


def type_of(dtype: DType) -> str:
    if dtype.bits == 64 and dtype != i64:
        raise lacks(dtype)
    return {boolean: "bool", f32: "f32"}.get(dtype, "i32" if dtype.kind is Kind.INT else "u32")


def lacks(dtype: DType) -> UnsupportedError:
    return UnsupportedError(
        f"WebGPU has no {dtype}, and narrowing has left some in a kernel. Compute in a 32-bit "
        'type, or use target="cpu".'
    )


def integer(value: int) -> str:
    """An i32, wrapped."""
    value = (value + (1 << 31)) % (1 << 32) - (1 << 31)
    return f"{value}i" if value >= 0 else f"i32({value})"


def literal(value: Const) -> Scalar:
    kind, number = type_of(value.dtype), value.value
    if kind == "f32":
        is_normal = 2.0**-126 <= abs(number) < math.inf
        text = f"{number!r}f" if is_normal else f"bitcast<f32>({value.bits:#x}u ^ zero)"
        text = f"({text})" if text.startswith("-") else text
        return Scalar(text, f32, is_number=not math.isnan(number))
    if kind == "i32" and not -(1 << 31) <= number < 1 << 31:
        raise lacks(value.dtype)
    if kind == "bool":
        return Scalar("true" if number else "false", boolean)
    return Scalar(integer(int(number)) if kind == "i32" else f"{value.bits}u", value.dtype)


def wrapped(text: str, dtype: DType) -> str:
    """The low bits of a 32-bit integer, extended as `dtype` is held."""
    return text if dtype.bits >= 32 else f"extractBits({text}, 0u, {dtype.bits}u)"


class Scalars:
    """The lines of a function's body."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()

    def name(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, statement: str) -> None:
        self.lines.append("  " * self._depth + statement)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.do(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.do("}")

    def let(self, expression: str) -> str:
        name = self.name()
        self.do(f"let {name} = {expression};")
        return name

    def compute(self, op: Op, dtype: DType, operands: list[Scalar]) -> Scalar:
        x = operands[0]
        if x.dtype == i64 and op not in _EXACT_ON_INDICES:
            raise lacks(i64)
        if op is Op.SELECT:
            text = "select({2}, {1}, {0})".format(*operands)
        elif op is Op.BITCAST:
            text = wrapped(f"bitcast<{type_of(dtype)}>({x})", dtype)
        elif op is Op.CAST:
            text = _cast(x, dtype)
        elif x.dtype == boolean:
            text = _ON_BOOLS[op].format(*operands)
        elif x.dtype.is_float:
            text = _float(op, operands)
        else:
            text = self._integer(op, *operands)
        is_rounded = dtype == f32 and (op in _OPERATORS or op is Op.FMA)
        return Scalar(self.let(text), dtype, is_rounded)

    def _integer(self, op: Op, x: Scalar, y: Scalar | None = None) -> str:
        dtype, kind = x.dtype, type_of(x.dtype)
        if y is None:
            return wrapped(f"{kind}() - {x}" if op is Op.NEG else f"abs({x})", dtype)
        if op in (Op.MAX, Op.MIN):
            return f"{op.name.lower()}({x}, {y})"
        if op in (Op.SHL, Op.SHR):
            last = dtype.bits - 1
            shifted = f"{x} {'<<' if op is Op.SHL else '>>'} min(u32({y}), {last}u)"
            if op is Op.SHR and kind == "i32":
                return shifted
            return f"select({wrapped(shifted, dtype)}, {kind}(), u32({y}) > {last}u)"
        if op in (Op.DIV, Op.REM):
            divisor = self.let(y.text)  # Dividing by a literal zero does not compile.
            quotient = f"{x} / {divisor}"
            # Some drivers give a signed remainder the wrong sign.
            result = quotient if op is Op.DIV else f"{x} - {quotient} * {divisor}"
            return f"select({wrapped(result, dtype)}, {kind}(), {divisor} == {kind}())"
        text = f"{x} {_OPERATORS[op]} {y}"
        return wrapped(text, dtype) if op in (Op.ADD, Op.SUB, Op.MUL) else text


def _float(op: Op, operands: list[Scalar]) -> str:
    if op in _ON_FLOATS:
        return _ON_FLOATS[op].format(*operands)
    if op is Op.FMA:
        # Drivers regroup `n*c + n*d` if c and d are constants, so only then is the addend hidden.
        a, b, c = operands
        return f"fma({a}, {b}, {_hidden(c, c.is_rounded and (a.is_number or b.is_number))})"
    a, b = operands
    if op in (Op.MAX, Op.MIN):
        return f"{op.name.lower()}imum({a}, {b})"
    if op in COMPARISONS:
        nans = [f"is_nan({x})" for x in dict.fromkeys(operands) if not x.is_number]
        joint = " | " if op is Op.NE else " & !"
        return joint.join([f"({a} {_OPERATORS[op]} {b})", *nans])
    # Hiding one side of `x - x` keeps it from becoming zero.
    hides_b = not a.is_rounded if a == b else b.is_rounded
    return f"{_hidden(a, a.is_rounded)} {_OPERATORS[op]} {_hidden(b, hides_b)}"


def _hidden(x: Scalar, hide: bool) -> str:
    return f"bitcast<f32>(bitcast<u32>({x}) ^ zero)" if hide else x.text


def _cast(x: Scalar, dtype: DType) -> str:
    kind = type_of(dtype)
    if f16 in (x.dtype, dtype):
        return f"{'to' if dtype == f16 else 'from'}_half({x})"
    if dtype == boolean:
        return f"(bitcast<u32>({x}) << 1u) != 0u" if x.dtype == f32 else f"bool({x})"
    if x.dtype == f32 and dtype == u32:
        return f"select(u32({x}), u32(i32({x})), {x} < 0.0)"
    if dtype == i64 and x.dtype in (f32, u32):
        raise lacks(i64)
    if x.dtype == f32:  # As in C++, small integers are reached through a larger one.
        return wrapped(f"{kind}(i32({x}))", dtype)
    return wrapped(f"{kind}({x})", dtype)
