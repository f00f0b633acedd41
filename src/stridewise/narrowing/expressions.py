"""Translates a scalar expression with 64-bit integers in it to 32-bit nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stridewise.coords import Index
from stridewise.dtypes import DType, Kind, boolean, i32, i64, u64
from stridewise.ir.builder import Read
from stridewise.ir.program import Value
from stridewise.ir.ranges import Range, Ranges
from stridewise.ir.scalar import COMPARISONS, Apply, Const, Node, Op, apply, const, select, walk
from stridewise.ir.stages import Element
from stridewise.narrowing.limbs import GREATEST, LEAST, Limbs, choose

WIDE = (i64, u64)
WORD = Range.of(i32)
INNER = Range(LEAST + 1, GREATEST - 1)
"""The values that cannot be mistaken for one that has saturated."""

_RING = {Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul}
_BITWISE = (Op.AND, Op.OR, Op.XOR)
_WRAPPING = (Op.NEG, *_RING, *_BITWISE)
"""The ops whose lower limb depends only on those of their operands."""


def saturated(x: Node) -> Node:
    """The i32 that is nearest to a 64-bit node."""
    x = apply(Op.MIN, x, GREATEST)
    return (apply(Op.MAX, x, LEAST) if x.dtype.kind is Kind.INT else x).to(i32)


def _truncated(x: Node) -> Node:
    """The i32 that is nearest to what `Limbs.from_float` gives."""
    x = x.to(x.dtype.arithmetic)
    beyond = select((x > 0) & (x < 2.0**63), const(GREATEST, i32), LEAST)
    return select(abs(x) < 2.0**31, x.to(i32), beyond)


class Forms(NamedTuple):
    """The i32 tensors that stand for a 64-bit one."""

    low: Value
    high: Value | None = None
    """None if `low` holds the whole value."""
    nearest: Value | None = None
    """The value saturated, if that can be had without `high`."""


@dataclass(frozen=True)
class Integer:
    """The i32 nodes that stand for a 64-bit one. The fields mean what those of `Forms` do."""

    low: Node
    high: Node | None = None
    nearest: Node | None = None

    @staticmethod
    def read(forms: Forms, read: Callable[[Value], Node]) -> Integer:
        return Integer(read(forms.low), *(read(x) if x else None for x in forms[1:]))

    @staticmethod
    def split(x: Node) -> Integer:
        limbs = Limbs.of(x)
        return Integer(limbs.low, limbs.high, saturated(x))

    @property
    def cheap(self) -> Node | None:
        """The value saturated, if that takes no emulation."""
        return self.nearest or (None if self.high else self.low)

    @property
    def word(self) -> Node:
        """The value, if it is known to fit."""
        return self.nearest or self.low

    def saturated(self, dtype: DType) -> Node:
        return self.cheap or self.limbs(Range.of(dtype)).saturated(dtype.kind is Kind.INT)

    def limbs(self, held: Range) -> Limbs:
        if held.low >> 32 == held.high >> 32:
            return Limbs(self.low, const(held.low >> 32, i32))
        return Limbs(self.low, self.high or self.low >> 31)


class Context(NamedTuple):
    """What an expression needs to know of the program around it."""

    forms: Mapping[Value, Forms]
    as_float: Callable[[Value, DType], Value | None]
    """A tensor cast to a float, if the host can do that."""
    is_word: Callable[[Index], bool]
    """Whether a size is known to fit 32 bits."""
    is_forced: bool


class Translator:
    """Translates the nodes of one opened body."""

    def __init__(
        self, context: Context, ranges: Ranges, leaves: Mapping[Node, Node | Integer] = {}
    ) -> None:
        self._context, self.ranges = context, ranges
        self._done: dict[Node, Node | Integer] = dict(leaves)
        self.upper: set[Node] = {
            x.high for x in leaves.values() if isinstance(x, Integer) and x.high
        }
        """The nodes that only 64-bit emulation needs, such as upper limbs. The report uses them."""

    def node(self, root: Node) -> Node:
        result = self._translate(root)
        assert isinstance(result, Node)
        return result

    def integer(self, root: Node) -> Integer:
        result = self._translate(root)
        assert isinstance(result, Integer)
        return result

    def limbs(self, root: Node) -> Limbs:
        return self.integer(root).limbs(self.ranges(root))

    def _translate(self, root: Node) -> Node | Integer:
        for node in walk(root) if root not in self._done else ():
            if node not in self._done:
                is_wide = node.dtype in WIDE
                self._done[node] = self._fitted(node) if is_wide else self._other(node)
        return self._done[root]

    def _fitted(self, node: Node) -> Integer:
        held = self.ranges(node)
        is_fixed = held.low == held.high
        x = Integer.split(const(held.low, node.dtype)) if is_fixed else self._wide(node)
        if held.within(WORD):
            return Integer(x.word)
        if self._context.is_forced:
            return Integer(x.low, None, x.nearest)
        return Integer(x.low, self._emulating(x.limbs(held).high), x.nearest)

    def _positions(self, node: Read) -> tuple[Node, ...]:
        def position(x: Node, size: Index) -> Node:
            if x.dtype not in WIDE:
                return self.node(x)
            if self._context.is_word(size) or not self.integer(x).high:
                return self.integer(x).saturated(x.dtype)
            return self.limbs(x).joined(i64)

        return tuple(map(position, node.at, node.tensor.shape))

    def _other(self, node: Node) -> Node:
        """Translate a node that is not a 64-bit integer itself, though its operands may be."""
        match node:
            case Read(dtype, tensor):
                return Read(dtype, tensor, self._positions(node))
            case Apply(_, op, (a, b)) if a.dtype in WIDE:
                return self._compared(op, a, b)
            case Apply(dtype, Op.BITCAST, (x,)) if x.dtype in WIDE:
                return self.limbs(x).joined(x.dtype).bitcast(dtype)
            case Apply(dtype, Op.CAST, (x,)) if x.dtype in WIDE:
                return self._cast(x, dtype)
        return node.rebuilt([*map(self.node, node.children)], {})

    def _cast(self, x: Node, dtype: DType) -> Node:
        value = self.integer(x)
        if dtype == boolean:
            return self._compared(Op.NE, x, const(0, x.dtype))
        if not dtype.is_float:
            return value.low.to(dtype)
        is_read = isinstance(x, Element) and not self.ranges(x).within(WORD)
        if is_read and (cast := self._context.as_float(x.fields[1], dtype)):
            return Element(dtype, cast, x.indices)
        if not value.high:
            return value.word.to(dtype)
        return self._emulating(self.limbs(x).to_float(dtype, x.dtype == i64))

    def _compared(self, op: Op, a: Node, b: Node) -> Node:
        assert op in COMPARISONS
        x, y = self.integer(a), self.integer(b)
        is_decided = any(self.ranges(side).within(INNER) for side in (a, b))
        if x.cheap and y.cheap and (is_decided or not (x.high or y.high)):
            return apply(op, x.cheap, y.cheap)
        first, second = self.limbs(a), self.limbs(b)
        if op in (Op.EQ, Op.NE):
            return self._emulating(first.equals(second) if op is Op.EQ else ~first.equals(second))
        if op is Op.LE:
            return self._emulating(~second.is_less(first, a.dtype == i64))
        return self._emulating(first.is_less(second, a.dtype == i64))

    def _emulating(self, node: Node) -> Node:
        if not isinstance(node, Const):
            self.upper.add(node)
        return node

    def _wide(self, node: Node) -> Integer:
        match node:
            case Element(_, tensor, at):
                return Integer.read(self._context.forms[tensor], lambda x: Element(i32, x, at))
            case Read(_, tensor):
                where = self._positions(node)
                return Integer.read(self._context.forms[tensor], lambda x: Read(i32, x, where))
            case Apply(_, Op.CAST | Op.BITCAST, (x,)):
                return self._extended(node, x)
            case Apply(_, Op.SELECT, (condition, a, b)):
                return self._selected(self.node(condition), a, b)
            case Apply(_, Op.MIN | Op.MAX as op, (a, b)):
                return self._extremum(op, a, b)
            case Apply() if expansion := node.expanded():
                return self.integer(expansion)
            case Apply(_, op, operands):
                values = [*map(self.integer, operands)]
                fits = self._context.is_forced or self.ranges(node).within(WORD)
                if fits and not any(x.high for x in values):
                    wraps = [op in _WRAPPING or op is Op.SHL, op in _WRAPPING]  # For each operand.
                    words = (x.low if is_low else x.word for x, is_low in zip(values, wraps))
                    return Integer(apply(op, *words))
                limbs = self._emulated(op, operands)
                if op in (Op.DIV, Op.REM, Op.SHR):
                    self._emulating(limbs.low)
                return Integer(limbs.low, limbs.high)
        return Integer.split(node)  # It is an index, which sizes="keep" leaves 64-bit.

    def _extended(self, node: Apply, x: Node) -> Integer:
        if x.dtype in WIDE:
            value, limbs = self.integer(x), self.limbs(x)
            is_same = self.ranges(x).within(Range.of(node.dtype))
            return value if is_same else Integer(limbs.low, limbs.high)
        source = self.node(x)
        if x.dtype.bits == 64 and node.op is Op.BITCAST:
            return Integer.split(source.bitcast(node.dtype))
        if not x.dtype.is_float:
            limbs = Limbs.of(source)
            return Integer(limbs.low, limbs.high)
        nearest = _truncated(source) if node.dtype == i64 else None
        if self._context.is_forced:
            return Integer(nearest or source.to(i32))
        limbs = Limbs.from_float(source, node.dtype == i64)
        return Integer(self._emulating(limbs.low), limbs.high, nearest)

    def _selected(self, condition: Node, a: Node, b: Node) -> Integer:
        x, y = self.integer(a).cheap, self.integer(b).cheap
        limbs = choose(condition, self.limbs(a), self.limbs(b))
        return Integer(limbs.low, limbs.high, x and y and select(condition, x, y))

    def _extremum(self, op: Op, a: Node, b: Node) -> Integer:
        x, y = self.integer(a).cheap, self.integer(b).cheap
        chosen = self._selected(self._compared(Op.LT, *((a, b) if op is Op.MIN else (b, a))), a, b)
        return Integer(chosen.low, chosen.high, x and y and apply(op, x, y))

    def _emulated(self, op: Op, operands: Sequence[Node]) -> Limbs:
        a, b = self.limbs(operands[0]), self.limbs(operands[-1])
        is_signed = operands[0].dtype == i64
        match op:
            case Op.NEG:
                return a.negated()
            case Op.ABS:
                return a.negated(a.sign) if is_signed else a
            case Op.DIV | Op.REM:
                quotient, remainder = a.divided(b, is_signed)
                return quotient if op is Op.DIV else remainder
            case Op.SHL | Op.SHR:
                amount = self.integer(operands[1]).saturated(operands[1].dtype)
                if not self.ranges(operands[1]).within(Range(0, 64)):
                    amount = select(amount < 0, 64, apply(Op.MIN, amount, 64))
                return (
                    a.shifted_left(amount) if op is Op.SHL else a.shifted_right(amount, is_signed)
                )
        result: Limbs = a.bitwise(op, b) if op in _BITWISE else _RING[op](a, b)
        return result
