"""Ops that map elements, with broadcasting and PyTorch's type promotion."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from stridewise.coords import Expr
from stridewise.dtypes import FLOAT8_FORMATS, DType, boolean
from stridewise.errors import DivisionError
from stridewise.frontend.context import Context, Declined, Rules, Scalar, scalar, to_dtype
from stridewise.ir.program import Value
from stridewise.ir.scalar import Const, Node, Op, apply, const, fma, select

rule = Rules()
Body = TypeVar("Body", bound=Callable[..., Node])


def map_as(
    b: Context, dtype: DType, body: Callable[..., Node], *args: Any, **settings: Any
) -> Value:
    """Apply `body` to tensors and numbers that have been promoted to `dtype`.

    Low-precision floats are computed in f32 and rounded once. Other arguments pass through.
    """
    b.refuse_promotion([x for x in args if not isinstance(x, str | None)], dtype)
    result, last = b.dtype, args[-1]
    # Eager's kernels for these ops keep a scalar last operand in f32, without rounding it first.
    scales = body in _SCALING and len(args) > 1 and not (isinstance(last, Value) and last.size != 1)

    def element(_: Any, *elements: Node) -> Node:
        remaining = iter(elements)

        def operand(x: Any, rounds: bool = True) -> Any:
            if isinstance(x, str | None):
                return x
            number = next(remaining) if isinstance(x, Value) else x
            return scalar(number, dtype if rounds else dtype.arithmetic).to(dtype.arithmetic)

        operands = [*map(operand, args[:-1]), operand(last, not scales)]
        return body(*operands, **{k: operand(v) for k, v in settings.items()}).to(result)

    return b.generate(b.shape, element, [x for x in args if isinstance(x, Value)])


def promoted(*args: Value | Scalar) -> DType:
    """The type that PyTorch would compare `args` in."""

    def stand_in(x: Value | Scalar) -> Any:
        if isinstance(x, Value):
            return torch.empty(
                [1] * len(x.shape), dtype=getattr(torch, x.dtype.name), device="meta"
            )
        if isinstance(x, Node):
            return const(1, x.dtype).array.item()
        return 1 if isinstance(x, Expr) else x

    return to_dtype(torch.result_type(stand_in(args[0]), stand_in(args[-1])))


def arithmetic(overloads: str) -> Callable[[Body], Body]:
    """Register a function of elements, which computes in the type of the op's result."""

    def register(body: Body) -> Body:
        rule(overloads)(lambda b, *args, **settings: map_as(b, b.dtype, body, *args, **settings))
        return body

    return register


def predicate(overloads: str, body: Callable[..., Node]) -> None:
    """Register a test of elements, which computes in the operands' common type."""

    @rule(overloads)
    def lower(b: Context, *args: Value | Scalar) -> Value:
        if isinstance(first := args[0], Value) and first.dtype in FLOAT8_FORMATS:
            args = tuple(x if isinstance(x, Value) else b.tensor(x, first.dtype) for x in args)
        b.refuse_promotion(args)
        return map_as(b, promoted(*args), body, *args)


def _both(names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names.split())


def _if_float(op: Op) -> Callable[[Node], Node]:
    return lambda x: apply(op, x) if x.dtype.is_float else x


@arithmetic("clamp clamp.Tensor clamp_min clamp_min.Tensor hardtanh")
def clamp(x: Node, low: Node | float | None, high: Node | float | None = None) -> Node:
    for limit, beyond in ((low, operator.lt), (high, operator.gt)):
        if isinstance(limit, Node):
            x = select(beyond(x, limit) | limit.ne(limit), limit, x)
        elif limit is not None:
            x = select(beyond(x, limit), limit, x)
    return x


_SCALAR_OPS = (
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
_ARITHMETIC: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(apply, Op[name.upper()]) for name in _SCALAR_OPS.split()},
    "prims.fma": fma,
    "floor": _if_float(Op.FLOOR),
    "ceil": _if_float(Op.CEIL),
    "trunc": _if_float(Op.TRUNC),
    "round": _if_float(Op.ROUNDEVEN),
    "neg": operator.neg,
    "abs": operator.abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "bitwise_not": operator.invert,
    "maximum max.other": functools.partial(apply, Op.MAX),
    "minimum min.other": functools.partial(apply, Op.MIN),
    _both("mul"): operator.mul,
    _both("div true_divide"): operator.truediv,
    _both("copysign"): functools.partial(apply, Op.COPYSIGN),
    _both("bitwise_and __and__"): operator.and_,
    _both("bitwise_or __or__"): operator.or_,
    _both("bitwise_xor __xor__"): operator.xor,
    _both("__lshift__") + " bitwise_left_shift.Tensor": operator.lshift,
    _both("__rshift__") + " bitwise_right_shift.Tensor": operator.rshift,
    _both("add"): lambda x, y, alpha: x + y * alpha,
    _both("sub"): lambda x, y, alpha: x - y * alpha,
    _both("rsub"): lambda x, y, alpha: y - x * alpha,
    "sign sgn": lambda x: x if x.dtype == boolean else (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "fmax": lambda x, y: select(x.ne(x) | (x < y), y, x),
    "fmin": lambda x, y: select(x.ne(x) | (y < x), y, x),
    "angle": lambda x: select(x < 0, math.pi, select(x.ne(x), x, 0)),
    "relu": lambda x: select(x < 0, 0, x),
    "relu6": lambda x: clamp(x, 0, 6),
    "sigmoid": lambda x: 1 / (1 + apply(Op.EXP, -x)),
    "silu": lambda x: x / (1 + apply(Op.EXP, -x)),
    "hardsigmoid": lambda x: clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
    "clamp_max clamp_max.Tensor": lambda x, high: clamp(x, None, high),
}
_PREDICATES: dict[str, Callable[..., Node]] = {
    _both("eq"): Node.eq,
    _both("ne"): Node.ne,
    _both("lt"): operator.lt,
    _both("le"): operator.le,
    _both("gt"): operator.gt,
    _both("ge"): operator.ge,
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf) if x.dtype.is_float else const(False, boolean),
    "signbit": lambda x: (apply(Op.COPYSIGN, 1, x) if x.dtype.is_float else x) < 0,
    "logical_not": lambda x: x.eq(0),
    "logical_and": lambda x, y: x.ne(0) & y.ne(0),
    "logical_or": lambda x, y: x.ne(0) | y.ne(0),
    "logical_xor": lambda x, y: x.ne(0) ^ y.ne(0),
}
for _name, _body in _ARITHMETIC.items():
    arithmetic(_name)(_body)
for _name, _body in _PREDICATES.items():
    predicate(_name, _body)


@arithmetic("leaky_relu")
def leaky_relu(x: Node, slope: Node) -> Node:
    return select(x > 0, x, x * slope)


@arithmetic("hypot")
def hypot(x: Node, y: Node) -> Node:
    long, short = apply(Op.MAX, abs(x), abs(y)), apply(Op.MIN, abs(x), abs(y))
    length = long * apply(Op.SQRT, 1 + (short / long) * (short / long))
    is_infinite = abs(x).eq(math.inf) | abs(y).eq(math.inf)
    return select(is_infinite, math.inf, select(long.eq(0), 0, length))


@rule("round.decimals")
def round_decimals(b: Context, x: Value, decimals: int) -> Value:
    if not x.dtype.is_float:
        raise Declined
    scale = const(10.0 ** abs(decimals), x.dtype.arithmetic)
    there, back = operator.mul, operator.truediv
    if decimals < 0:
        there, back = back, there
    return b.map(lambda v: back(apply(Op.ROUNDEVEN, there(v, scale)), scale), b.wide(x))


@arithmetic("gelu")
def gelu(x: Node, approximate: str) -> Node:
    if approximate == "tanh":
        return x * 0.5 * (1 + apply(Op.TANH, math.sqrt(2 / math.pi) * (x + x * x * x * 0.044715)))
    return x * 0.5 * (1 + apply(Op.ERF, x * math.sqrt(0.5)))


@arithmetic("pow.Tensor_Tensor pow.Scalar")
def power(x: Node, y: Node) -> Node:
    if x.dtype.is_float:
        return apply(Op.POW, x, y)
    if x.dtype == boolean:
        return x | ~y
    result: Node = const(1, x.dtype)
    square = x
    for bit in range(x.dtype.bits):
        result, square = select((y >> bit & 1).eq(0), result, result * square), square * square
    return select((y < 0) & abs(x).ne(1), 0, result)


@arithmetic("pow.Tensor_Scalar")
def constant_power(x: Node, y: Node) -> Node:
    exponent = y.value if isinstance(y, Const) else None
    if exponent in (0, 1, 2, 3):
        return functools.reduce(operator.mul, [x] * int(exponent), const(1, x.dtype))
    if x.dtype.is_float and exponent in (-1, -2):
        return 1 / constant_power(x, -y)
    if x.dtype.is_float and exponent in (0.5, -0.5):
        return apply(Op.SQRT if exponent > 0 else Op.RSQRT, x)
    return power(x, y)


@rule("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(b: Context, condition: Value, x: Value | Scalar, y: Value | Scalar) -> Value:
    b.refuse_promotion([z for z in (x, y) if isinstance(z, Value)], b.dtype)
    return b.map(select, b.cast(condition, boolean), b.tensor(x, b.dtype), b.tensor(y, b.dtype))


@rule(_both("masked_fill"))
def masked_fill(b: Context, x: Value, mask: Value, value: Value | Scalar) -> Value:
    return where(b, mask, b.tensor(value, x.dtype), x)


def _division(overloads: str) -> Callable[[Body], Body]:
    """Like `arithmetic`, but an integer divisor of zero fails the call, as in eager."""

    def register(body: Body) -> Body:
        @rule(overloads)
        def lower(b: Context, x: Value | Scalar, y: Value | Scalar, **settings: Any) -> Value:
            if not b.dtype.is_float:
                nonzero = b.map(
                    lambda divisor: divisor.ne(0), b.expand(b.tensor(y, b.dtype), b.shape)
                )
                b.require(nonzero, 1, 2, "Integer division by zero", DivisionError)
            return map_as(b, b.dtype, body, x, y, **settings)

        return body

    return register


def _is_rounded_up(x: Node, y: Node) -> Node:
    """Whether truncating `x / y` gave more than flooring would."""
    rest = apply(Op.REM, x, y)
    return rest.ne(0) & (rest < 0).ne(y < 0)


_division(_both("fmod"))(functools.partial(apply, Op.REM))


@_division(_both("remainder") + " remainder.Scalar_Tensor")
def remainder(x: Node, y: Node) -> Node:
    return select(_is_rounded_up(x, y), apply(Op.REM, x, y) + y, apply(Op.REM, x, y))


@_division("floor_divide floor_divide.Scalar div.Tensor_mode div.Scalar_mode")
def divide(x: Node, y: Node, rounding_mode: str | None = "floor") -> Node:
    if rounding_mode != "floor":
        return _if_float(Op.TRUNC)(x / y) if rounding_mode else x / y
    if not x.dtype.is_float:
        return x / y - _is_rounded_up(x, y).to(x.dtype)
    # As Python does: `floor(x / y)` would be off by one where the quotient rounds up.
    quotient = (x - apply(Op.REM, x, y)) / y - _is_rounded_up(x, y).to(x.dtype)
    whole = apply(Op.FLOOR, quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(y.eq(0), x / y, select(quotient.eq(0), apply(Op.COPYSIGN, 0, x / y), whole))


_SCALING = (operator.mul, operator.truediv, divide, leaky_relu)
