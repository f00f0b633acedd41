"""Affine expressions: read as formulas that can be applied to any indices, and written."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from stridewise import coords
from stridewise.coords import Expr, Index
from stridewise.coords.expr import Atom, Div, Min, Mod, terms
from stridewise.errors import VerificationError
from stridewise.mlir.syntax.scanner import WORD, Scanner

MAX_TERMS = 64
_MAX_DEGREE, _MAX_DEPTH, _MAX_PARTS = 16, 48, 3000
"""Limits on one index, whose algebra would otherwise let a short text take exponential time."""

_INTEGER = re.compile(r"0x[0-9A-Fa-f]{1,16}|\d{1,19}(?!\d)", re.ASCII)
_SUM = re.compile(r"\+|-(?!>)")
_PRODUCT = re.compile(r"\*|(?:floordiv|ceildiv|mod)\b")


@dataclass(frozen=True)
class Variable:
    position: int


Formula: TypeAlias = tuple[int | Variable | str, ...]
"""Operands and binary operators, in postfix order."""


@dataclass(frozen=True)
class AffineMap:
    arity: int
    """The dimensions and the symbols together."""
    results: tuple[Formula, ...]


def plain(formula: Formula) -> int | None:
    """The position of the variable that is the whole formula."""
    return formula[0].position if len(formula) == 1 and isinstance(formula[0], Variable) else None


def read_map(s: Scanner) -> AffineMap:
    s.expect("<")
    names = s.enclosed("()", lambda: s.token(WORD, "a dimension"))
    if s.sees("["):
        names += s.enclosed("[]", lambda: s.token(WORD, "a symbol"))
    positions = {name: i for i, name in enumerate(names)}
    s.expect("->")
    results = s.enclosed("()", lambda: read_formula(s, positions))
    s.expect(">")
    return AffineMap(len(names), tuple(results))


def read_formula(s: Scanner, positions: dict[str, int]) -> Formula:
    """MLIR's grammar, plus the `min(a, b)` that sizes in `stridewise.*` attributes can need."""
    postfix: list[int | Variable | str] = []

    def chain(operators: re.Pattern[str], operand: Callable[[], None]) -> None:
        operand()
        while found := s.match(operators):
            operand()
            postfix.append(found[0])

    def expression() -> None:
        chain(_SUM, lambda: chain(_PRODUCT, factor))

    def factor() -> None:
        start = s.position
        if number := s.match(_INTEGER):
            postfix.append(int(number[0], 16 if "x" in number[0] else 10))
        elif s.accept("-"):
            with s.nested():
                factor()
            postfix.extend([-1, "*"])
        elif s.sees("("):
            if len(s.enclosed("()", expression)) != 1:
                raise s.error("expected one expression in parentheses", start)
        elif (name := s.token(WORD, "an affine expression")) in positions:
            postfix.append(Variable(positions[name]))
        elif name == "min" and len(s.enclosed("()", expression)) == 2:
            postfix.append("min")
        else:
            raise s.error(f"'{name}' is not a dimension or a symbol here", start)

    expression()
    return tuple(postfix)


def evaluate(
    formula: Formula, values: Sequence[Any], combine: Callable[[str, Any, Any], Any]
) -> Any:
    stack: list[Any] = []
    for item in formula:
        if isinstance(item, str):
            stack[-2:] = [combine(item, *stack[-2:])]
        else:
            stack.append(values[item.position] if isinstance(item, Variable) else item)
    return stack[0]


_OPERATORS: dict[str, Callable[[Index, Index], Index]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "ceildiv": coords.ceil_div,
    "min": coords.minimum,
    "max": coords.maximum,
}


def combine(name: str, a: Index, b: Index) -> Index:
    if name in ("floordiv", "ceildiv", "mod") and coords.bounds(b)[1] <= 0:
        raise VerificationError(f"an index is divided by {b}")
    return limited(_OPERATORS[name](a, b))


def is_simple(index: Index) -> bool:
    """Whether `index` is within the limits. Written out, it can be far larger than its graph."""
    parts = [index]
    for part in parts:
        if isinstance(part, Expr) and not isinstance(part, coords.Var):
            parts += part.operands
            if len(parts) > _MAX_PARTS or part.rank[0] > _MAX_DEPTH:
                return False
    summands = terms(index)
    small = all(
        len(monomial) <= _MAX_DEGREE and abs(c) <= 1 << 63 for monomial, c in summands.items()
    )
    return small and len(summands) <= MAX_TERMS


def limited(index: Index) -> Index:
    if not is_simple(index):
        raise VerificationError("an index expression is larger than the limit")
    return index


def to_index(formula: Formula, values: Sequence[Index]) -> Index:
    index: Index = evaluate(formula, values, combine)
    return index


def write(index: Index, leaf: Callable[[Atom], str | None]) -> str:
    """`index` in affine syntax. `leaf` names the variables, and may name other atoms too."""

    def factor(x: Index) -> str:
        if not isinstance(x, Atom):
            return str(x) if isinstance(x, int) else f"({write(x, leaf)})"
        if name := leaf(x):
            return name
        if isinstance(x, Min):
            return f"min({write(x.left, leaf)}, {write(x.right, leaf)})"
        assert isinstance(x, Div | Mod), x
        word = "floordiv" if isinstance(x, Div) else "mod"
        return f"({factor(x.dividend)} {word} {factor(x.divisor)})"

    text = ""
    for monomial, scale in reversed(terms(index).items()):
        factors = [*map(factor, monomial)]
        if abs(scale) != 1 or not factors:
            factors.append(str(abs(scale)))
        minus, plus = (" - ", " + ") if text else ("-", "")
        sign = minus if scale < 0 else plus
        text += sign + " * ".join(factors)
    return text or "0"
