"""How the IR's scalar ops are spelled in `arith` and `math`, for reading and for writing.

The IR's ops are total where MLIR's give poison or trap. `guarded` closes that gap on the way out,
and `unguarded` recognises its work on the way back in.
"""

from __future__ import annotations

from stridewise.coords import Index, at_most, within
from stridewise.dtypes import Kind, boolean, f32, f64
from stridewise.ir.scalar import Apply, Node, Op, apply, as_index, index_value, rewrite, select
from stridewise.ir.signless import bits_of, read_as, same, sign_of


def op_name(op: Op, kind: Kind) -> str | None:
    """The MLIR op that the row of `op` gives for operands of this kind, if it gives one."""
    letters = [letter for letter in "fi" if letter in op.kinds]
    name = dict(zip(letters, op.mlir.split())).get("f" if kind is Kind.FLOAT else "i")
    return name and name.replace("?", "s" if kind is Kind.INT else "u")


def opcode(node: Apply) -> str:
    """The op, with its predicate if it is a comparison. `node` must have been legalized."""
    source, target, sign = node.operands[-1].dtype, node.dtype, sign_of(node)
    letter = "s" if sign is Kind.INT else "u"
    match node.op:
        case Op.SELECT | Op.BITCAST:
            return f"arith.{node.op.name.lower()}"
        case Op.EQ | Op.NE | Op.LT | Op.LE:
            relation = node.op.name.lower()
            if source.is_float:
                return f"arith.cmpf {'u' if node.op is Op.NE else 'o'}{relation},"
            return f"arith.cmpi {letter if sign else ''}{relation},"
        case Op.CAST if source.is_float != target.is_float:
            return f"arith.fpto{letter}i" if source.is_float else f"arith.{letter}itofp"
        case Op.CAST if source.is_float:
            return "arith.extf" if target.bits > source.bits else "arith.truncf"
        case Op.CAST:
            return f"arith.ext{letter}i" if sign else "arith.trunci"
    name = op_name(node.op, source.kind)
    assert name, f"{node.op!r} has neither an MLIR op nor an expansion"
    return name


def legalized(root: Node) -> Node:
    """`root` in ops that MLIR has, and that mean the same there."""
    return rewrite(rewrite(root, _expanded), _legal)


def _expanded(node: Node) -> Node | None:
    if not isinstance(node, Apply) or op_name(node.op, node.dtype.kind):
        return None
    expansion = node.expanded()
    return expansion and rewrite(expansion, _expanded)


def _legal(node: Node) -> Node:
    if not isinstance(node, Apply):
        return node
    x, dtype = node.operands[0], node.dtype
    match node.op:
        case Op.NEG if dtype.is_integer:
            return 0 - x
        case Op.ABS if dtype.kind is Kind.UINT:
            return x
        case Op.CAST if dtype == boolean:
            return x.ne(0)
        case Op.CAST if x.dtype.is_float and dtype != dtype.arithmetic:
            if x.dtype == f64 or x.dtype.bits <= dtype.bits:
                return x.to(f32).to(dtype)
    return guarded(node)


def guarded(node: Apply) -> Node:
    if not node.dtype.is_integer or node.op not in (Op.DIV, Op.REM, Op.SHL, Op.SHR):
        return node
    a, b = node.operands
    is_signed = node.dtype.kind is Kind.INT
    if node.op in (Op.DIV, Op.REM):
        if (divisor := as_index(b)) is not None and at_most(1, divisor):
            return node
        traps = b.eq(0) | b.eq(-1) if is_signed else b.eq(0)
        safe = apply(node.op, a, select(traps, 1, b))
        return select(traps, a * b, safe) if node.op is Op.DIV else safe
    amount, widest = read_as(b, Kind.UINT), node.dtype.bits - 1
    if node.op is Op.SHR and is_signed:
        return a >> read_as(apply(Op.MIN, amount, widest))
    return select(amount <= widest, node, 0)


def unguarded(node: Node) -> Node:
    """The bare division or shift, if `node` is a guarded one."""
    for core in map(bits_of, (node, *bits_of(node).children[1:])):
        if isinstance(core, Apply) and core.dtype.is_integer and len(core.operands) == 2:
            a, b = core.operands
            for original in (*bits_of(b).children, b):
                if original.dtype.is_integer and original.dtype.bits == b.dtype.bits:
                    bare = Apply(core.dtype, core.op, (a, read_as(original, b.dtype.kind)))
                    if (whole := guarded(bare)) is not bare and same(whole, node, depth=6):
                        return read_as(bare)
    return node


def clamped(coordinate: Node, size: Index) -> Node:
    """A gather's coordinate, kept inside its dimension as the IR keeps it."""
    if (index := as_index(coordinate)) is not None and within(index, size):
        return coordinate
    return apply(Op.MAX, apply(Op.MIN, coordinate, index_value(size - 1, coordinate.dtype)), 0)


def unclamped(coordinate: Node, size: Index) -> Node | None:
    match coordinate:
        case Apply(_, Op.MAX, (Apply(_, Op.MIN, (inner, last)), zero)):
            return inner if (last, zero) == (index_value(size - 1), index_value(0)) else None
    return None
