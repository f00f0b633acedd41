"""TOSA's elementwise ops, as scalar nodes."""

from __future__ import annotations

from stridewise.dtypes import DType, boolean
from stridewise.ir.scalar import Apply, Compound, Node, Op


class Primitive(Compound):
    """One op, with TOSA's meaning. Whoever makes it keeps its operands where that is defined."""

    name: str
    operands: tuple[Node, ...]
    attributes: tuple[tuple[str, str], ...]


def tosa(name: str, *operands: Node, dtype: DType | None = None, **attributes: str) -> Node:
    return Primitive(dtype or operands[-1].dtype, name, operands, tuple(attributes.items()))


def ordered(node: Apply) -> Node | None:
    """A comparison or an extremum. They are alike for i32 and f32."""
    match node.op, node.operands:
        case Op.EQ, (a, b):
            return tosa("equal", a, b, dtype=boolean)
        case Op.NE, (a, b):
            return ~a.eq(b)
        case Op.LT, (a, b):
            return tosa("greater", b, a, dtype=boolean)
        case Op.LE, (a, b):
            return tosa("greater_equal", b, a, dtype=boolean)
        case Op.MAX, (a, b):
            return tosa("maximum", a, b)
        case Op.MIN, (a, b):
            return tosa("minimum", a, b)
    return None
