"""What an imported program's dynamic sizes are, and what they must be.

MLIR computes sizes with ordinary scalar ops, and does not say how one `?` relates to another. Here
those scalars become index expressions, and the ops' demands on them are collected. The importer
then reads the function again with what it has learnt, until the arguments' shapes stop changing.
"""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index, Symbol, Var, at_most, bounds, clamp, maximum, substitute
from stridewise.coords.expr import terms
from stridewise.coords.loops import loop_variables
from stridewise.dtypes import boolean, f64
from stridewise.errors import VerificationError
from stridewise.ir.scalar import Apply, Const, IndexValue, Node, Op
from stridewise.mlir.syntax.affine import is_simple


class Implied(str):
    """The meaning of a condition that follows from the ops, and so need not be printed."""


class _Ratio(NamedTuple):
    """Exporters compute some sizes in f64, such as `ceil((end - start) / step)`."""

    numerator: Index
    denominator: int = 1


class Evaluator:
    """Finds the index that a scalar computes, with bools as 0 and 1."""

    def __init__(self) -> None:
        self._known: dict[Node, _Ratio | None] = {}

    def __call__(self, root: Node) -> Index | None:
        stack = [root]
        while stack:
            node = stack.pop()
            if pending := [child for child in node.children if child not in self._known]:
                stack += [node, *pending]
            elif node not in self._known:
                self._known[node] = _evaluate(node, [self._known[x] for x in node.children])
        ratio = self._known[root]
        return ratio.numerator if ratio and not root.dtype.is_float else None


def _evaluate(node: Node, operands: list[_Ratio | None]) -> _Ratio | None:
    known = [x for x in operands if x]
    result: _Ratio | None = None
    if isinstance(node, IndexValue):
        return _Ratio(node.index)
    if isinstance(node, Const) and abs(node.value) <= (1 << 31 if node.dtype.is_float else 1 << 63):
        exact = Fraction(node.value)
        return _Ratio(exact.numerator, exact.denominator) if exact.denominator <= 1024 else None
    if isinstance(node, Apply) and len(known) == len(operands):
        if node.dtype.is_float or node.operands[0].dtype.is_float:
            result = _on_floats(node, *known)
        elif (index := _on_integers(node, *(x.numerator for x in known))) is not None:
            result = _Ratio(index)
    return result if result and _is_exact(node, result.numerator) else None


def _is_exact(node: Node, index: Index) -> bool:
    """Whether `index` cannot wrap around. Products of real tensors' sizes do not."""
    least, greatest = (-(1 << 53), 1 << 53) if node.dtype.is_float else node.dtype.extremes
    low, high = bounds(index)
    is_size = node.dtype.bits == 64 and any(isinstance(v, Symbol) for v in coords.variables(index))
    if is_size and all(abs(scale) < 1 << 24 for scale in terms(index).values()):
        low, high = max(low, -1), 0
    return least <= low and high <= greatest and is_simple(index)


def _on_floats(node: Apply, a: _Ratio, b: _Ratio | None = None, *_: _Ratio) -> _Ratio | None:
    if any(x.dtype.is_float and x.dtype != f64 for x in (node, *node.operands)):
        return None
    match node.op, b:
        case Op.FLOOR, _:
            return _Ratio(a.numerator // a.denominator)
        case Op.CEIL, _:
            return _Ratio(coords.ceil_div(a.numerator, a.denominator))
        case Op.CAST, _ if node.dtype != boolean:
            return _Ratio(_truncated(a.numerator, a.denominator))
        case Op.ADD | Op.SUB, _Ratio(other, 1) if a.denominator == 1:
            return _Ratio(a.numerator + other if node.op is Op.ADD else a.numerator - other)
        case Op.MUL, _Ratio(int(scale), denominator) if a.denominator == 1:
            return _Ratio(a.numerator * scale, denominator)
        case Op.DIV, _Ratio(int(divisor), scale) if a.denominator == 1 and divisor > 0:
            return _Ratio(a.numerator * scale, divisor)
    return None


def _truncated(a: Index, b: Index) -> Index:
    return a if b == 1 else maximum(a, 0) // b - maximum(-a, 0) // b


def _holds(slack: Index) -> Index:
    """1 where `slack` is not negative, else 0."""
    return 1 if at_most(0, slack) else clamp(slack + 1, 0, 1)


def _on_integers(node: Apply, a: Index, b: Index = 0, c: Index = 0) -> Index | None:
    if node.dtype == boolean and node.op in (Op.AND, Op.OR, Op.XOR):
        return {Op.AND: a * b, Op.OR: a + b - a * b, Op.XOR: a + b - 2 * a * b}[node.op]
    match node.op:
        case Op.CAST | Op.BITCAST if node.dtype != boolean:
            return a
        case Op.NEG:
            return -a
        case Op.ABS:
            return maximum(a, -a)
        case Op.ADD | Op.SUB:
            return a + b if node.op is Op.ADD else a - b
        case Op.MUL:
            return a * b
        case Op.MIN | Op.MAX:
            return coords.minimum(a, b) if node.op is Op.MIN else maximum(a, b)
        case Op.DIV | Op.REM if at_most(1, b):
            return _truncated(a, b) if node.op is Op.DIV else a - _truncated(a, b) * b
        case Op.LT | Op.LE:
            return _holds(b - a - (node.op is Op.LT))
        case Op.EQ | Op.NE:
            equal = _holds(a - b) * _holds(b - a)
            return equal if node.op is Op.EQ else 1 - equal
        case Op.SELECT:
            return c if b == 0 and _is_broadcast(node.operands[0], c) else c + a * (b - c)
    return None


def _is_broadcast(condition: Node, index: Index) -> bool:
    """Whether `condition` is `size == 1` for a size above `index`, which then must be 0."""
    match condition:
        case Apply(_, Op.EQ, (IndexValue(_, size), Const(value=1))):
            return coords.within(index, size)
    return False


class Demands:
    """Conditions on the size symbols."""

    def __init__(self) -> None:
        self.conditions: dict[Index, str] = {}
        """Indices that must not be negative, which each call checks."""
        self._asserted: dict[Index, None] = {}
        """Indices that must not be negative, which the program checks itself."""

    def require(self, slack: Index, what: str, where: str) -> None:
        if at_most(slack, -1):
            raise VerificationError(what)
        if not at_most(0, slack):
            self.conditions.setdefault(slack, Implied(f"{slack} >= 0, or else {where}: {what}"))

    def learn(self, condition: Node, evaluate: Evaluator) -> None:
        """Note a condition that is asserted by other means, so the program fails without it."""
        if isinstance(condition, Apply) and condition.op in (Op.EQ, Op.LT, Op.LE):
            a, b = map(evaluate, condition.operands)
            if a is not None and b is not None and not loop_variables(b - a):
                self._asserted[b - a - (condition.op is Op.LT)] = None
                if condition.op is Op.EQ:
                    self._asserted[a - b] = None

    def refinements(self, free: set[Var]) -> dict[Var, Index]:
        """Replacements for symbols among `free` that settle some conditions: a symbol that equals
        another or a number, or one with a tighter range."""
        slacks = [*self.conditions, *self._asserted]
        known, values = set(slacks), dict[Var, Index]()
        for slack in slacks:
            current = substitute(slack, values)
            symbols = sorted(free & coords.variables(current), key=lambda v: (len(v.name), v.name))
            change = _solved(current, symbols) if -slack in known else {}
            change = change or {s: t for s in symbols if (t := _tightened(s, current)) is not s}
            free = free.union(*map(coords.variables, change.values())) if change else free
            values = {**change, **{old: substitute(new, change) for old, new in values.items()}}
        return values


def _solved(zero: Index, symbols: list[Var]) -> Mapping[Var, Index]:
    """The latest of `symbols` that `zero == 0` gives in a form that a call can solve for."""
    is_linear = all(isinstance(a, Var) for a in coords.atoms(zero)) and len(terms(zero)) <= 3
    if is_linear and len(symbols) == len(coords.variables(zero)) <= 2:
        for symbol in reversed(symbols):
            slope = coords.stride(zero, symbol)
            if isinstance(slope, int) and all(scale % slope == 0 for scale in terms(zero).values()):
                value = symbol - (zero if slope > 0 else -zero) // abs(slope)
                if bounds(value)[1] >= 0:
                    return {symbol: value}
    return {}


def _tightened(symbol: Var, slack: Index) -> Index:
    """`symbol` without the values, at either end of its range, that make `slack` negative."""
    low, high = symbol.bounds

    def fails(first: int, last: int) -> bool:
        return at_most(substitute(slack, {symbol: Symbol(symbol.name, first, last)}), -1)

    steps = [1 << bit for bit in reversed(range(high.bit_length()))]
    if fails(low, low):
        for step in steps:
            if low + step <= high and fails(low, low + step - 1):
                low += step
    if fails(high, high):
        for step in steps:
            if high - step >= low and fails(high - step + 1, high):
                high -= step
    return Symbol(symbol.name, low, high) if low < high else low
