"""What each op of `arith` and `math` computes. Integers come and go as signed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stridewise.dtypes import DType, Kind, boolean, f64, i8
from stridewise.errors import VerificationError
from stridewise.ir.scalar import Const, Node, Op, apply, const, high_product, select
from stridewise.ir.signless import convert, read_as
from stridewise.mlir.spelling import op_name, unguarded
from stridewise.mlir.syntax.formats import PREDICATES

Function = Callable[..., Node | tuple[Node, ...]]


class Rule(NamedTuple):
    operands: str
    """A letter for each operand: "f" float, "i" integer, "w" integer wider than i1, "*" any type.
    Those must all have one type. A "b" (bool) or an "e" (integer exponent) has its own."""
    function: Function


def _integer(function: Function, sign: Kind = Kind.INT) -> Function:
    """`function` on operands read with `sign`. An i1 is an integer like any other."""

    def wrapped(*operands: Node) -> Node | tuple[Node, ...]:
        def restored(x: Node) -> Node:
            return x if x.dtype == boolean else convert(read_as(x), operands[0].dtype)

        wide = (convert(x, i8, sign) if x.dtype == boolean else x for x in operands)
        results = function(*(read_as(x, sign) for x in wide))
        return tuple(map(restored, results)) if isinstance(results, tuple) else restored(results)

    return wrapped


def _plain(op: Op, kind: Kind) -> Rule:
    """The rule for an MLIR op that is named in the row of `op`."""
    function = functools.partial(apply, op)
    if kind is Kind.FLOAT:
        return Rule("f" * op.arity, function)
    # The IR orders bools as unsigned, so only a signed op has to extend them.
    keeps_bools = op.takes(boolean) and op_name(op, kind) == op_name(op, Kind.UINT)
    extended = _integer(function, kind)

    def compute(*xs: Node) -> Node | tuple[Node, ...]:
        return function(*xs) if keeps_bools and xs[0].dtype == boolean else extended(*xs)

    return Rule("i" * op.arity, compute)


def floor_divide(a: Node, b: Node) -> Node:
    remainder = apply(Op.REM, a, b)
    return a / b - (remainder.ne(0) & ((remainder ^ b) < 0)).to(a.dtype)


def ceil_divide(a: Node, b: Node) -> Node:
    remainder = apply(Op.REM, a, b)
    same_sign = (remainder ^ b) >= 0 if a.dtype.kind is Kind.INT else const(True, boolean)
    return a / b + (remainder.ne(0) & same_sign).to(a.dtype)


def _full_product(a: Node, b: Node) -> tuple[Node, Node]:
    """The lower and the upper half of the exact product, signed or unsigned."""
    high = read_as(high_product(read_as(a, Kind.UINT), read_as(b, Kind.UINT)), a.dtype.kind)
    if a.dtype.kind is Kind.INT:
        high = high - select(a < 0, b, 0) - select(b < 0, a, 0)
    return a * b, high


def _count_ones(x: Node) -> Node:
    span = 1
    while span < x.dtype.bits:
        mask = ((1 << x.dtype.bits) - 1) // ((1 << span) + 1)
        x, span = (x & mask) + (x >> span & mask), 2 * span
    return x


def _count_leading_zeros(x: Node) -> Node:
    for step in range(x.dtype.bits.bit_length() - 1):
        x |= x >> (1 << step)
    return _count_ones(~x)


def _power(base: Node, exponent: Node) -> Node:
    """`base ** exponent` by repeated squaring. The exponent must not be negative."""
    result: Node = const(1, base.dtype)
    for bit in range(exponent.dtype.bits - 1):
        result, base = select((exponent >> bit & 1).ne(0), result * base, result), base * base
    return result


def _integer_power(base: Node, exponent: Node) -> Node:
    inverse = select(abs(base).eq(1), select((exponent & 1).ne(0), base, 1), 0)
    return select(exponent < 0, inverse, _power(base, exponent))


def _float_power(base: Node, exponent: Node) -> Node:
    if isinstance(exponent, Const) and exponent.dtype.is_integer and 0 <= exponent.value <= 4:
        return _power(base, exponent)
    return apply(Op.POW, base.to(f64), convert(exponent, f64)).to(base.dtype)


def _cube_root(x: Node) -> Node:
    return apply(Op.COPYSIGN, apply(Op.POW, abs(x).to(f64), 1 / 3).to(x.dtype), x)


def ignoring_nan(op: Op) -> Callable[[Node, Node], Node]:
    return lambda a, b: select(a.ne(a), b, select(b.ne(b), a, apply(op, a, b)))


def _is_normal(x: Node) -> Node:
    least = float(x.dtype.finfo.smallest_normal)
    return (abs(x) >= least) & (abs(x) < math.inf)


RULES: dict[str, Rule] = {
    **{
        name: _plain(op, kind)
        for op in Op
        for kind in (Kind.FLOAT, Kind.UINT, Kind.INT)  # A signless op is read as signed, the last.
        if (name := op_name(op, kind))
    },
    "arith.select": Rule("b**", select),
    "arith.floordivsi": Rule("ii", _integer(floor_divide)),
    "arith.ceildivsi": Rule("ii", _integer(ceil_divide)),
    "arith.ceildivui": Rule("ii", _integer(ceil_divide, Kind.UINT)),
    "arith.addui_extended": Rule("ww", _integer(lambda a, b: (a + b, a + b < a), Kind.UINT)),
    "arith.mulsi_extended": Rule("ww", _integer(_full_product)),
    "arith.mului_extended": Rule("ww", _integer(_full_product, Kind.UINT)),
    "arith.maxnumf": Rule("ff", ignoring_nan(Op.MAX)),
    "arith.minnumf": Rule("ff", ignoring_nan(Op.MIN)),
    "math.cbrt": Rule("f", _cube_root),
    "math.clampf": Rule("fff", lambda x, low, high: apply(Op.MAX, apply(Op.MIN, x, high), low)),
    "math.ctlz": Rule("w", _integer(_count_leading_zeros, Kind.UINT)),
    "math.ctpop": Rule("w", _integer(_count_ones, Kind.UINT)),
    "math.cttz": Rule("w", _integer(lambda x: _count_ones(~x & x - 1), Kind.UINT)),
    "math.fpowi": Rule("fe", _float_power),
    "math.ipowi": Rule("ww", _integer_power),
    "math.isfinite": Rule("f", lambda x: abs(x) < math.inf),
    "math.isinf": Rule("f", lambda x: abs(x).eq(math.inf)),
    "math.isnan": Rule("f", lambda x: x.ne(x)),
    "math.isnormal": Rule("f", _is_normal),
    "math.sincos": Rule("f", lambda x: (apply(Op.SIN, x), apply(Op.COS, x))),
}

_CASTS = {
    "arith.extf": ("ff", Kind.INT),
    "arith.truncf": ("ff", Kind.INT),
    "arith.convertf": ("ff", Kind.INT),
    "arith.extsi": ("ii", Kind.INT),
    "arith.extui": ("ii", Kind.UINT),
    "arith.trunci": ("ii", Kind.INT),
    "arith.index_cast": ("ii", Kind.INT),
    "arith.index_castui": ("ii", Kind.UINT),
    "arith.sitofp": ("if", Kind.INT),
    "arith.uitofp": ("if", Kind.UINT),
    "arith.fptosi": ("fi", Kind.INT),
    "arith.fptoui": ("fi", Kind.UINT),
}

_NEGATIONS = {"ueq": "one", "ugt": "ole", "uge": "olt", "ult": "oge", "ule": "ogt", "uno": "ord"}

NAMES = frozenset([*RULES, *_CASTS, *PREDICATES, "arith.bitcast", "tensor.bitcast"])


def _compare_floats(predicate: str, a: Node, b: Node) -> Node:
    match predicate:
        case "false" | "true":
            return const(predicate == "true", boolean)
        case "une":
            return a.ne(b)
        case "one":
            return (a < b) | (b < a)
        case "ord":
            return a.eq(a) & b.eq(b)
        case _ if predicate in _NEGATIONS:
            return ~_compare_floats(_NEGATIONS[predicate], a, b)
    return _relate(predicate, a, b)


def _compare_integers(predicate: str, a: Node, b: Node) -> Node:
    sign = Kind.UINT if predicate[0] == "u" else Kind.INT
    if a.dtype == boolean and predicate[0] == "s":
        a, b = convert(a, i8), convert(b, i8)
    return _relate(predicate, read_as(a, sign), read_as(b, sign))


def _relate(predicate: str, a: Node, b: Node) -> Node:
    op = Op[predicate[-2:].replace("g", "l").upper()]
    return apply(op, b, a) if "g" in predicate else apply(op, a, b)


def _rule(name: str, predicate: int | None, target: DType | None) -> Rule:
    if name in RULES:
        return RULES[name]
    if name in PREDICATES:
        if predicate is None or not 0 <= predicate < len(PREDICATES[name]):
            raise VerificationError("it needs a valid predicate")
        compare = _compare_floats if name == "arith.cmpf" else _compare_integers
        return Rule(name[-1] * 2, functools.partial(compare, PREDICATES[name][predicate]))
    if target is None:
        raise VerificationError("it needs the type to cast to")
    if name not in _CASTS:
        return Rule("*", functools.partial(_bitcast, target))
    letters, sign = _CASTS[name]
    if target.is_float != (letters[1] == "f"):
        raise VerificationError(f"it cannot give {target}")
    return Rule(letters[0], lambda x: convert(x, target, sign))


def _bitcast(target: DType, x: Node) -> Node:
    if x.dtype.bits != target.bits:
        raise VerificationError("a bitcast must keep the width")
    return x.bitcast(target)


def compute(
    name: str, operands: Sequence[Node], predicate: int | None, target: DType | None
) -> tuple[Node, ...]:
    letters, function = _rule(name, predicate, target)
    dtypes = [x.dtype for x in operands]
    alike = {dtype for dtype, letter in zip(dtypes, letters) if letter not in "eb"}
    if len(dtypes) != len(letters) or len(alike) > 1 or not all(map(_fits, dtypes, letters)):
        raise VerificationError(f"it cannot take operands of {dtypes}")
    results = function(*operands)
    return results if isinstance(results, tuple) else (unguarded(results),)


def _fits(dtype: DType, letter: str) -> bool:
    kinds = {"f": dtype.is_float, "b": dtype == boolean, "w": dtype.is_integer, "*": True}
    return kinds.get(letter, not dtype.is_float)
