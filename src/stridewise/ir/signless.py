"""MLIR's view of integers: a type is only a width, and each op says how it reads the bits."""

from __future__ import annotations

from dataclasses import replace

from stridewise.dtypes import DType, Kind, boolean, i8
from stridewise.ir.program import Operation, Structured
from stridewise.ir.scalar import COMBINERS, Apply, Arg, Const, Node, Op

_SIGNED_OPS = frozenset([Op.ABS, Op.LT, Op.LE, *(op for op in Op if "?" in op.mlir)])
_COMMUTATIVE = COMBINERS | {Op.EQ, Op.NE}


def with_sign(dtype: DType, sign: Kind = Kind.INT) -> DType:
    return replace(dtype, kind=sign) if dtype.is_integer else dtype


def bits_of(node: Node) -> Node:
    """`node` without the casts that only change how an integer is read."""
    while isinstance(node, Apply) and node.op in (Op.CAST, Op.BITCAST):
        (source,) = node.operands
        if with_sign(source.dtype) != with_sign(node.dtype):
            break
        node = source
    return node


def read_as(node: Node, sign: Kind = Kind.INT) -> Node:
    """The same bits, as a signed or an unsigned integer. Floats and bools stay as they are."""
    return bits_of(node).bitcast(with_sign(node.dtype, sign))


def convert(node: Node, dtype: DType, sign: Kind = Kind.INT) -> Node:
    """MLIR's casts, in which an i1 is an integer too: signed, true is -1."""
    if node.dtype == dtype:
        return node
    if dtype == boolean:
        return (convert(node, i8, sign) & 1).ne(0)
    if node.dtype == boolean and sign is Kind.INT:
        return (0 - node.to(dtype if dtype.is_integer else i8)).to(dtype)
    if node.dtype.is_float:
        return node.to(with_sign(dtype, sign)).bitcast(dtype)
    return read_as(node, sign).to(dtype)


def sign_of(node: Apply) -> Kind | None:
    """How `node` reads integers, or None if that makes no difference to its bits."""
    source, target = node.operands[0].dtype, node.dtype
    if node.op is Op.CAST and source.is_float:
        source = target
    elif node.op is Op.CAST:
        if not target.is_float and target.bits <= source.bits:
            return None
    elif node.op not in _SIGNED_OPS and not node.op.expansion:
        return None
    return {Kind.FLOAT: None, Kind.BOOL: Kind.UINT}.get(source.kind, source.kind)


def same(a: Node, b: Node, depth: int = 32) -> bool:
    """Whether two expressions are one in MLIR, up to the order of commutative operands.

    Below `depth` they must be identical: between two large graphs, the search is exponential.
    """
    a, b = bits_of(a), bits_of(b)
    if a is b or not depth or with_sign(a.dtype) != with_sign(b.dtype):
        return a is b
    if isinstance(a, Const) and isinstance(b, Const):
        return a.bits == b.bits
    if isinstance(a, Apply) and isinstance(b, Apply) and (a.op, sign_of(a)) == (b.op, sign_of(b)):
        orders = [b.operands, b.operands[::-1]] if a.op in _COMMUTATIVE else [b.operands]
        return any(all(same(x, y, depth - 1) for x, y in zip(a.operands, o)) for o in orders)
    return False


def only_changes_sign(op: Operation) -> bool:
    """Whether `op` reads a tensor's integers the other way, which in MLIR takes no op at all."""
    match op:
        case Structured((source,), (result,), body=(node,), accumulates=False):
            in_place = source.shape == result.shape and op.maps == op.result_maps
            return in_place and node.dtype != source.dtype and bits_of(node) is Arg(source.dtype, 0)
    return False
