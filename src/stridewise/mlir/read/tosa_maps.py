"""TOSA's elementwise ops. Each becomes one generic op."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from stridewise.coords import dims
from stridewise.dtypes import DType, Kind, boolean, i8, i16, i32, i64
from stridewise.errors import VerificationError
from stridewise.ir.builder import Read, broadcast_shape
from stridewise.ir.named import letter
from stridewise.ir.program import Value
from stridewise.ir.scalar import Arg, Const, Node, Op, apply, const, select
from stridewise.ir.signless import read_as
from stridewise.mlir.read import arith
from stridewise.mlir.read.importer import Importer, Reader
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.read.tosa import ignores_nan, ranked, single
from stridewise.mlir.syntax.types import ELEMENTS, Literal


def mapped(im: Importer, body: Callable[..., Node], *inputs: Value) -> Value:
    """`body` of the elements of `inputs`, whose dimensions of size one broadcast."""
    if len({len(x.shape) for x in inputs}) > 1:
        raise VerificationError("its operands' ranks differ")
    shape = broadcast_shape(*(x.shape for x in inputs))
    loops, operands = dims(shape), []
    for x in inputs:
        im.equate([n if size == 1 else size for size, n in zip(x.shape, shape)], shape)
        at = (0 if size == 1 != loop.extent else loop for size, loop in zip(x.shape, loops))
        operands.append((x, tuple(at)))
    root = body(*(Arg(x.dtype, i) for i, x in enumerate(inputs)))
    return im.structured(loops, operands, [(Value(root.dtype, shape), loops)], [root])[0]


def require_alike(kinds: str, *operands: Value) -> None:
    """`kinds` has a letter for each of bools, integers and floats that the op takes."""
    dtypes = [x.dtype for x in operands]
    if len(set(dtypes)) != 1 or letter(dtypes[0]) not in kinds:
        raise VerificationError(f"it cannot take operands of {dtypes}")


def saturated(x: Node, dtype: DType) -> Node:
    """The nearest value of `dtype` to a wider integer."""
    least, greatest = dtype.extremes
    return apply(Op.MIN, apply(Op.MAX, x, least), greatest).to(dtype)


def scaled(x: Node, multiplier: Node, shift: Node, rounds_twice: bool = False) -> Node:
    """`x * multiplier / 2**shift` in i64, with halves rounded up."""
    x, shift = x.to(i64), shift.to(i64)
    half = const(1, i64) << shift >> 1
    if rounds_twice:
        half += select(shift > 31, select(x < 0, const(-1 << 30, i64), 1 << 30), 0)
    return x * multiplier.to(i64) + half >> shift


def _plain(arity: int, kinds: str, body: Callable[..., Node] | Op) -> Reader:
    def read(im: Importer, site: Site) -> Sequence[Datum]:
        operands = ranked(im, site, *[None] * arity)
        require_alike(kinds, *operands)
        element = functools.partial(apply, body) if isinstance(body, Op) else body
        return [mapped(im, element, *operands)]

    return read


def _sigmoid(x: Node) -> Node:
    return (1 / (1 + apply(Op.EXP, -x.to(x.dtype.arithmetic)))).to(x.dtype)


def _logical_right_shift(x: Node, count: Node) -> Node:
    return read_as(read_as(x, Kind.UINT) >> read_as(count, Kind.UINT))


def _arithmetic_right_shift(im: Importer, site: Site) -> Sequence[Datum]:
    def rounded(x: Node, count: Node) -> Node:
        return (x >> count) + select(count > 0, x >> count - 1 & 1, 0)

    return _plain(2, "i", rounded if site.attribute("round", bool) else Op.SHR)(im, site)


def _extremum(op: Op, im: Importer, site: Site) -> Sequence[Datum]:
    return _plain(2, "if", arith.ignoring_nan(op) if ignores_nan(site) else op)(im, site)


def _clamp(im: Importer, site: Site) -> Sequence[Datum]:
    dtype, limits = site.tensor(0).dtype, []
    for name in ("min_val", "max_val"):
        given = site.attribute(name, Literal)
        if given.type.shape is not None or letter(given.type.dtype) != letter(dtype):
            raise VerificationError(f"its attribute '{name}' must be a number of its type")
        limits.append(const(given.data, dtype))
    (low, high), skips = limits, ignores_nan(site)

    def body(x: Node) -> Node:
        x = select(x >= low, x, low) if skips else select(x < low, low, x)
        return x if high.value == dtype.extremes[1] else select(x > high, high, x)

    return _plain(1, "if", body)(im, site)


def _mul(im: Importer, site: Site) -> Sequence[Datum]:
    a, b, given = ranked(im, site, None, None, None)
    require_alike("if", a, b)
    require_alike("i", given)
    shift, dtype = single(im, given), site.type.dtype
    require_alike(letter(a.dtype), Value(dtype, ()))
    if a.dtype != i32 or (isinstance(shift, Const) and not shift.bits):
        return [mapped(im, lambda x, y: x.to(dtype) * y.to(dtype), a, b)]
    return [mapped(im, lambda x, y: scaled(x, y, shift).to(dtype), a, b)]


def _negate(im: Importer, site: Site) -> Sequence[Datum]:
    x, *zero_points = ranked(im, site, None, None, None)
    require_alike("if", x, *zero_points)
    if x.dtype not in (i8, i16):
        return [mapped(im, operator.neg, x)]
    before, after = (single(im, zero).to(i32) for zero in zero_points)
    return [mapped(im, lambda v: saturated(before - v.to(i32) + after, x.dtype), x)]


def _select(im: Importer, site: Site) -> Sequence[Datum]:
    condition, *sides = ranked(im, site, None, None, None)
    require_alike("b", condition)
    require_alike("bif", *sides)
    return [mapped(im, select, condition, *sides)]


def _sign(site: Site, flag: str) -> Kind:
    return Kind.UINT if site.op.attributes.get(flag) is True else Kind.INT


def _cast(im: Importer, site: Site) -> Sequence[Datum]:
    (x,), dtype = ranked(im, site, None), ELEMENTS[site.type.element]
    is_unsigned = site.op.operand_types[0].element.startswith("ui")
    sign = Kind.UINT if is_unsigned else _sign(site, "input_unsigned")

    def to_integer(v: Node) -> Node:
        whole, (least, greatest) = apply(Op.ROUNDEVEN, v.to(v.dtype.arithmetic)), dtype.extremes
        below = whole < greatest + 1.0  # Unlike the greatest integer, this is a float.
        return select(whole > float(least), select(below, whole.to(dtype), greatest), least)

    if x.dtype.is_float and dtype.is_integer:
        return [mapped(im, lambda v: read_as(to_integer(v)), x)]
    return [mapped(im, lambda v: read_as(read_as(v, sign).to(dtype)), x)]


def _table(im: Importer, site: Site) -> Sequence[Datum]:
    x, table = ranked(im, site, None, 1)
    if x.dtype not in (i8, i16) or table.dtype != x.dtype:
        raise VerificationError("it needs elements and a table of i8, or of i16")
    im.equate(table.shape, [256 if x.dtype == i8 else 513])

    def entry(position: Node) -> Node:
        return Read(table.dtype, table, (position.to(i64),))

    def interpolated(v: Node) -> Node:
        position, fraction = (v.to(i32) >> 7) + 256, v.to(i32) & 127
        base, following = entry(position).to(i32), entry(position + 1).to(i32)
        return (base << 7) + (following - base) * fraction

    return [mapped(im, interpolated if x.dtype == i16 else lambda v: entry(v.to(i32) + 128), x)]


def _rescale(im: Importer, site: Site) -> Sequence[Datum]:
    x, multipliers, shifts, *zero_points = operands = ranked(im, site, None, 1, 1, None, None)
    dtype = site.type.dtype
    for operand in (*operands, Value(dtype, ())):
        require_alike("i", operand)
    rounding = site.choice("rounding_mode", "SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND")
    signs = _sign(site, "input_unsigned"), _sign(site, "output_unsigned")
    before, after = (read_as(single(im, x), sign).to(i64) for x, sign in zip(zero_points, signs))
    channels = x.shape[-1:] if site.attribute("per_channel", bool) else (1,)
    for factor in (multipliers, shifts):
        im.equate(factor.shape, channels)
    shape = (*(1 for _ in x.shape[1:]), *channels[: len(x.shape)])

    def body(v: Node, multiplier: Node, shift: Node) -> Node:
        v = read_as(v, signs[0]).to(i64) - before
        total = scaled(v, multiplier, shift, rounding == "DOUBLE_ROUND") + after
        return read_as(saturated(total, DType(signs[1], dtype.bits)))

    return [mapped(im, body, x, im.b.reshape(multipliers, shape), im.b.reshape(shifts, shape))]


_FLOAT_FUNCTIONS = ["ceil", "cos", "erf", "exp", "floor", "log", "rsqrt", "sin", "tanh"]
_BITWISE = {"and": Op.AND, "or": Op.OR, "xor": Op.XOR}

READERS: dict[str, Reader] = {
    **{f"tosa.{name}": _plain(1, "f", Op[name.upper()]) for name in _FLOAT_FUNCTIONS},
    **{f"tosa.bitwise_{name}": _plain(2, "i", op) for name, op in _BITWISE.items()},
    **{f"tosa.logical_{name}": _plain(2, "b", op) for name, op in _BITWISE.items()},
    "tosa.abs": _plain(1, "if", Op.ABS),
    "tosa.add": _plain(2, "if", Op.ADD),
    "tosa.arithmetic_right_shift": _arithmetic_right_shift,
    "tosa.bitwise_not": _plain(1, "i", operator.invert),
    "tosa.cast": _cast,
    "tosa.clamp": _clamp,
    "tosa.clz": _plain(1, "i", lambda x: arith.compute("math.ctlz", [x], None, None)[0]),
    "tosa.equal": _plain(2, "bif", Op.EQ),
    "tosa.greater": _plain(2, "if", operator.gt),
    "tosa.greater_equal": _plain(2, "if", operator.ge),
    "tosa.intdiv": _plain(2, "i", Op.DIV),
    "tosa.logical_left_shift": _plain(2, "i", Op.SHL),
    "tosa.logical_not": _plain(1, "b", lambda x: x ^ const(True, boolean)),
    "tosa.logical_right_shift": _plain(2, "i", _logical_right_shift),
    "tosa.maximum": functools.partial(_extremum, Op.MAX),
    "tosa.minimum": functools.partial(_extremum, Op.MIN),
    "tosa.mul": _mul,
    "tosa.negate": _negate,
    "tosa.pow": _plain(2, "f", Op.POW),
    "tosa.reciprocal": _plain(1, "f", lambda x: 1 / x),
    "tosa.rescale": _rescale,
    "tosa.select": _select,
    "tosa.sigmoid": _plain(1, "f", _sigmoid),
    "tosa.sub": _plain(2, "if", Op.SUB),
    "tosa.table": _table,
}
