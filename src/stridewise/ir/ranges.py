"""The values that an integer expression can take. `coords` answers the same for indices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index
from stridewise.dtypes import DType, boolean
from stridewise.ir.program import Value
from stridewise.ir.scalar import Apply, Const, IndexValue, Node, Op, identity, walk
from stridewise.ir.stages import Element, InclusiveScan, Lookup, Reduce


class Range(NamedTuple):
    """The integers from `low` to `high`, inclusive."""

    low: int
    high: int

    @staticmethod
    def of(dtype: DType) -> Range:
        """Every value of `dtype`. Floats are not tracked, so theirs is only a placeholder."""
        return Range(*map(int, dtype.extremes)) if dtype.is_integer else Range(0, 1)

    @staticmethod
    def around(values: Iterable[int]) -> Range:
        ends = sorted(values)
        return Range(ends[0], ends[-1])

    def within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high

    def __or__(self, other: Range) -> Range:
        return Range.around((*self, *other))

    def __and__(self, other: Range) -> Range:
        """The intersection. If it is empty then no value is possible, so any answer is sound."""
        return Range(*(min(max(end, self.low), self.high) for end in other))

    def wrapped(self, dtype: DType) -> Range:
        """The range after wrapping to `dtype`: a result that can overflow can be any value."""
        return self if self.within(Range.of(dtype)) else Range.of(dtype)


class Ranges:
    """The ranges of nodes, given those of the tensors that they read."""

    def __init__(self, tensors: Mapping[Value, Range], known: Mapping[Node, Range] = {}) -> None:
        self._tensors, self._known = tensors, dict(known)

    def __call__(self, root: Node) -> Range:
        if root not in self._known:
            for node in walk(root):
                if node not in self._known:
                    self._known[node] = self._computed(node)
        return self._known[root]

    def _computed(self, node: Node) -> Range:
        whole, known = Range.of(node.dtype), self._known
        match node:
            case _ if node.dtype.is_float:
                return whole
            case Const():
                return Range(int(node.value), int(node.value))
            case IndexValue(_, index):
                return whole & Range(*coords.bounds(index))
            case Element(_, tensor):
                held = self._tensors.get(tensor, whole)
                return held | Range(0, 0) if node.checks else held
            case Lookup(body=body):
                return known[body]
            case Reduce(dtype, axes, combiner, term):
                count = coords.product(v.extent for v in axes)
                return combined(combiner, dtype, known[term], _counts(count))
            case InclusiveScan(dtype, along=along, combiner=combiner, term=term):
                return combined(combiner, dtype, known[term], _counts(along + 1))
            case Apply(_, Op.SELECT, (condition, if_true, if_false)):
                taken = self._given(condition, True, if_true)
                return taken | self._given(condition, False, if_false)
            case Apply() if expansion := node.expanded():
                return self(expansion)
            case Apply(operands=operands):
                return transfer(node, [known[x] for x in operands])
        return whole

    def _given(self, condition: Node, holds: bool, node: Node) -> Range:
        """The range of `node` where a comparison of it, or of its operands, `holds` or not."""
        known, facts = self._known, {}
        match condition:
            case Apply(_, Op.LT | Op.LE as op, (a, b)) if a.dtype.is_integer:
                a, b = (a, b) if holds else (b, a)
                gap = int(holds == (op is Op.LT))  # It is 1 where the order is strict.
                facts[a] = known[a] & Range(known[a].low, known[b].high - gap)
                facts[b] = known[b] & Range(known[a].low + gap, known[b].high)
        if node not in facts and isinstance(node, Apply):
            return known[node] & transfer(node, [facts.get(x, known[x]) for x in node.operands])
        return facts.get(node, known[node])


def _counts(count: Index) -> Range:
    return Range(*(max(end, 0) for end in coords.bounds(count)))


def transfer(node: Apply, operands: Sequence[Range]) -> Range:
    """The range of `node`, given those of its operands."""
    if node.dtype == boolean or node.operands[-1].dtype.is_float:
        return Range.of(node.dtype)
    return applied(node.op, node.dtype, *operands)


def applied(op: Op, dtype: DType, *operands: Range) -> Range:
    return _unwrapped(op, dtype, *operands).wrapped(dtype)


def combined(combiner: Op, dtype: DType, term: Range, count: Range) -> Range:
    """The range of a reduction over any `count` of terms."""
    neutral = int(identity(combiner, dtype).value)
    if combiner is Op.ADD:
        return _corners(operator.mul, term, count).wrapped(dtype)
    if combiner is Op.MUL:
        most = max(1, -term.low, term.high) ** min(count.high, dtype.bits)
        return Range(0 if term.low >= 0 else -most, most).wrapped(dtype)
    some = term if combiner in (Op.MIN, Op.MAX) else _same_width(term)
    return some if count.low else some | Range(neutral, neutral)


def _corners(function: Callable[[int, int], int], a: Range, b: Range) -> Range:
    return Range.around(function(x, y) for x in a for y in b)


def _same_width(*ranges: Range) -> Range:
    """The integers that need no more bits than `ranges` do. Bitwise ops stay within them."""
    low, high = functools.reduce(operator.or_, ranges)
    limit = 1 << max(high, ~low).bit_length()
    return Range(0 if low >= 0 else -limit, limit - 1)


def _quotient(x: int, y: int) -> int:
    return x // y if x * y >= 0 else -(-x // y)


def _unwrapped(op: Op, dtype: DType, *operands: Range) -> Range:
    a, b = operands[0], operands[-1]
    match op:
        case Op.CAST | Op.BITCAST:
            return a
        case Op.SELECT:
            return operands[1] | b
        case Op.NEG:
            return Range(-a.high, -a.low)
        case Op.ABS:
            return Range(max(a.low, -a.high, 0), max(-a.low, a.high))
        case Op.ADD | Op.SUB | Op.MUL:
            return _corners(getattr(operator, op.name.lower()), a, b)
        case Op.MIN | Op.MAX:
            return Range(*map(min if op is Op.MIN else max, a, b))
        case Op.DIV:
            divisors = [y for y in (*b, -1, 0, 1) if b.low <= y <= b.high]
            return Range.around(_quotient(x, y) if y else 0 for x in a for y in divisors)
        case Op.REM:
            most = max(-b.low, b.high, 1) - 1
            return Range(max(min(a.low, 0), -most), min(max(a.high, 0), most))
        case Op.SHL | Op.SHR:
            # A negative amount shifts all bits out, as one beyond the width does.
            amounts = Range(0, dtype.bits) & b if b.low >= 0 else Range(0, dtype.bits)
            return _corners(operator.lshift if op is Op.SHL else operator.rshift, a, amounts)
        case Op.AND if masks := [x.high for x in operands if x.low >= 0]:
            return Range(0, min(masks))
        case Op.AND | Op.OR | Op.XOR:
            return _same_width(a, b)
    return Range.of(dtype)
