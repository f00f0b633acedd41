"""Values, types and scalar operations in LLVM's spelling."""

from __future__ import annotations

import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stridewise.dtypes import DType, Kind, boolean, f16, f32, f64, i32, i64, u8, u32
from stridewise.ir.scalar import Const, Op, const

_INTRINSICS = {
    Op.ABS: "fabs",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.TRUNC: "trunc",
    Op.ROUND: "round",
    Op.ROUNDEVEN: "rint",
    Op.SQRT: "sqrt",
    Op.COPYSIGN: "copysign",
    Op.MAX: "maximum",
    Op.MIN: "minimum",
    Op.FMA: "fmuladd",
}
_FLOAT_INSTRUCTIONS = {
    Op.NEG: "fneg",
    Op.ADD: "fadd",
    Op.SUB: "fsub",
    Op.MUL: "fmul",
    Op.DIV: "fdiv",
    Op.EQ: "fcmp oeq",
    Op.NE: "fcmp une",
    Op.LT: "fcmp olt",
    Op.LE: "fcmp ole",
}
_INTEGER_INSTRUCTIONS = {  # A question mark stands for the signedness.
    Op.ADD: "add",
    Op.SUB: "sub",
    Op.MUL: "mul",
    Op.AND: "and",
    Op.OR: "or",
    Op.XOR: "xor",
    Op.EQ: "icmp eq",
    Op.NE: "icmp ne",
    Op.LT: "icmp ?lt",
    Op.LE: "icmp ?le",
}


def element_type(dtype: DType) -> str:
    """LLVM's type for `dtype`. A low-precision float is held as an integer with its bits."""
    return {f32: "float", f64: "double"}.get(dtype, f"i{dtype.bits}")


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Typed(NamedTuple):
    """An LLVM value. It prints with its type, as an operand does."""

    text: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_of(element_type(self.dtype), self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def literal(value: Const, lanes: int = 1) -> Typed:
    if value.dtype in (f32, f64):
        text = "0x" + struct.pack(">d", value.value).hex()  # LLVM writes even an f32 as a double.
    else:
        sign = 1 << value.dtype.bits - 1
        text = str((value.bits ^ sign) - sign)
    scalar = Typed(text, value.dtype)
    return scalar if lanes == 1 else Typed(f"splat ({scalar})", value.dtype, lanes)


class Instructions(ABC):
    """The lines of a function's body, and the declarations that they need."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._numbers = itertools.count()

    def name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = self.name()
        self.do(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Typed:
        return Typed(self.assign(instruction), dtype, lanes)

    def splat(self, x: Typed, lanes: int) -> Typed:
        if x.lanes == lanes:
            return x
        vector = vector_of(x.type, lanes)
        first = self.assign(f"insertelement {vector} poison, {x}, i32 0")
        spread = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.value(spread, x.dtype, lanes)

    def extract(self, x: Typed, lane: int) -> Typed:
        return x if x.lanes == 1 else self.value(f"extractelement {x}, i32 {lane}", x.dtype)

    def intrinsic(self, name: str, *operands: Typed) -> Typed:
        x = operands[0]
        arguments = ", ".join(map(str, operands))
        return self.value(f"call {x.type} @llvm.{name}({arguments})", x.dtype, x.lanes)

    def instruction(self, opcode: str, x: Typed, *others: Typed) -> Typed:
        text = ", ".join([f"{opcode} {x}", *(other.text for other in others)])
        return self.value(text, boolean if "cmp" in opcode else x.dtype, x.lanes)

    def convert(self, opcode: str, x: Typed, dtype: DType) -> Typed:
        return self.value(f"{opcode} {x} to {Typed('', dtype, x.lanes).type}", dtype, x.lanes)

    def select(self, condition: Typed, a: Typed, b: Typed) -> Typed:
        return self.value(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def compute(self, op: Op, dtype: DType, operands: Sequence[Typed]) -> Typed:
        x = operands[0]
        if op is Op.SELECT:
            return self.select(*operands)
        if op is Op.BITCAST:
            return self.convert("bitcast", x, dtype)
        if op is Op.CAST:
            return self.cast(x, dtype)
        if not x.dtype.is_float:
            return self._integer(op, *operands)
        if op in _FLOAT_INSTRUCTIONS:
            return self.instruction(_FLOAT_INSTRUCTIONS[op], *operands)
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], *operands)
        return self.library_call(op, operands)

    def cast(self, x: Typed, dtype: DType) -> Typed:
        source, half = x.dtype, vector_of("half", x.lanes)
        if source == f16:
            bits = self.assign(f"bitcast {x} to {half}")
            return self.value(f"fpext {half} {bits} to {vector_of('float', x.lanes)}", f32, x.lanes)
        if dtype == f16:
            rounded = self.assign(f"fptrunc {x} to {half}")
            code = vector_of("i16", x.lanes)
            return self.value(f"bitcast {half} {rounded} to {code}", f16, x.lanes)
        if dtype == boolean:
            return self.compute(Op.NE, boolean, [x, _like(x, 0)])
        if source.is_float and dtype.is_float:
            return self.convert("fpext" if dtype.bits > source.bits else "fptrunc", x, dtype)
        if dtype.is_float:
            return self.convert("sitofp" if source.kind is Kind.INT else "uitofp", x, dtype)
        if source.is_float:
            # As in C++, small integers are reached through a larger one. Out of range the result
            # is whatever the chip gives: frozen, so that it cannot poison an index.
            through = i64 if dtype in (u8, u32) else dtype if dtype.bits == 64 else i32
            opcode = "fptosi" if through.kind is Kind.INT else "fptoui"
            return self.cast(self.instruction("freeze", self.convert(opcode, x, through)), dtype)
        if dtype.bits == source.bits:
            return x._replace(dtype=dtype)
        extend = "sext" if source.kind is Kind.INT else "zext"
        return self.convert(extend if dtype.bits > source.bits else "trunc", x, dtype)

    def _integer(self, op: Op, x: Typed, y: Typed | None = None) -> Typed:
        sign = "s" if x.dtype.kind is Kind.INT else "u"
        zero = _like(x, 0)
        if y is None:
            negated = self.instruction("sub", zero, x)
            if op is Op.NEG:
                return negated
            return self.intrinsic("smax", x, negated) if sign == "s" else x  # The op is ABS.
        if op in _INTEGER_INSTRUCTIONS:
            return self.instruction(_INTEGER_INSTRUCTIONS[op].replace("?", sign), x, y)
        if op in (Op.MAX, Op.MIN):
            return self.intrinsic(sign + op.name.lower(), x, y)
        if op in (Op.SHL, Op.SHR):
            last = _like(x, x.dtype.bits - 1)
            if op is Op.SHR and sign == "s":
                return self.instruction("ashr", x, self.intrinsic("umin", y, last))
            shifted = self.instruction("shl" if op is Op.SHL else "lshr", x, y)
            return self.select(self.instruction("icmp ule", y, last), shifted, zero)
        # Dividing by zero, or the least integer by -1, would raise a signal.
        by_zero = self.instruction("icmp eq", y, zero)
        negates = self.instruction("icmp eq", y, _like(x, -1)) if sign == "s" else by_zero
        divisor = self.select(self.instruction("or", by_zero, negates), _like(x, 1), y)
        if op is Op.REM:
            return self.instruction(f"{sign}rem", x, divisor)
        dividend = self.select(negates, self.instruction("sub", zero, x), x)
        dividend = self.select(by_zero, zero, dividend)
        return self.instruction(f"{sign}div", dividend, divisor)

    @abstractmethod
    def library_call(self, op: Op, operands: Sequence[Typed]) -> Typed:
        """A function that is neither an instruction nor an intrinsic on every chip."""

    def lane_by_lane(self, function: Callable[..., Typed], *operands: Typed) -> Typed:
        """Apply a function of scalars, whose result has the type of its first operand."""
        x = operands[0]
        if x.lanes == 1:
            return function(*operands)
        result = x._replace(text="poison")
        for lane in range(x.lanes):
            element = function(*(self.extract(v, lane) for v in operands))
            result = self.value(f"insertelement {result}, {element}, i32 {lane}", x.dtype, x.lanes)
        return result


def _like(x: Typed, value: int) -> Typed:
    return literal(const(value, x.dtype), x.lanes)
