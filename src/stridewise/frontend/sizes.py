"""Translates PyTorch's `SymInt`, `SymFloat` and `SymBool` into indices and scalar nodes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from stridewise.coords import (
    MAX_SIZE,
    Index,
    Shape,
    Symbol,
    at_most,
    ceil_div,
    maximum,
    minimum,
    product,
    variables,
)
from stridewise.coords.expr import terms
from stridewise.dtypes import boolean, f64
from stridewise.errors import UnsupportedError
from stridewise.ir.scalar import Node, Op, apply, const, index_value
from stridewise.torch_private.export import FloatTrueDiv, IntTrueDiv

Condition: TypeAlias = tuple[Index, str]
"""A guard: an index that must not be negative, called its margin, and its meaning in words."""

_FINEST_STEP = 1 << 10
"""The largest denominator of a float constant whose product with any size is exact in f64."""


class Sizes:
    """Translates the expressions of one shape environment."""

    def __init__(
        self, ranges: Mapping[Any, tuple[Any, Any]] = {}, facts: Iterable[Any] = ()
    ) -> None:
        """`ranges` override those of the environment, and `facts` are further guards."""
        self._ranges, self.facts = ranges, [*facts]
        self._environment: Any = None
        self.symbols: dict[Any, Symbol] = {}
        self._restated: dict[Any, Symbol] = {}
        self.assumed: list[Condition] = []
        """The preconditions of the ops that have been imported so far."""

    @property
    def is_checked_by_calls(self) -> bool:
        """False under `torch.compile`, which guards sizes itself and specializes on 0 and 1."""
        return bool(self._ranges)

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.size, tensor.shape))

    def size(self, size: int | torch.SymInt) -> Index:
        if isinstance(size, int):
            return size
        self._environment = size.node.shape_env
        index = self._index(size.node.expr)
        # Rules broadcast only a literal 1, and a guard may have fixed `n - 2` or `n // 2` at 1.
        if size.node.hint == 1 and not isinstance(index, int) and statically_known_true(size == 1):
            self.assumed.append((minimum(index - 1, 1 - index), f"{index} == 1"))
            return 1
        return index

    def real(self, number: torch.SymFloat) -> Node:
        self._environment = number.node.shape_env
        return self._real(number.node.expr)

    def truth(self, fact: torch.SymBool) -> Node:
        margin = self.margin(fact)
        return const(margin >= 0, boolean) if isinstance(margin, int) else index_value(margin) >= 0

    def margin(self, fact: torch.SymBool) -> Index:
        """An index that is nonnegative exactly where `fact` holds."""
        self._environment, expr = fact.node.shape_env, fact.node.expr
        if not expr.free_symbols:
            return 0 if expr else -1
        return self._margin(expr)

    def conditions(self) -> tuple[Condition, ...]:
        """The guards that each call checks on its arguments' sizes."""
        meanings: dict[Index, str] = {}
        for margin, meaning in (*self.translated(self.facts), *self.assumed):
            meanings.setdefault(margin, meaning)
        return tuple(item for item in meanings.items() if not at_most(0, item[0]))

    def translated(self, facts: Iterable[Any]) -> list[Condition]:
        """`facts` as conditions. The graph itself asserts those that depend on data."""
        known = {theirs for theirs in self.symbols if not free_unbacked_symbols(theirs)}
        # Unlike PyTorch's symbols, these may be zero, so SymPy does not simplify `n != 0` away.
        plain = {x: sympy.Symbol(self.symbols[x].name, integer=True) for x in known}
        replacements = self._environment.replacements if known else {}
        plain |= {old: self._environment.replace(old).xreplace(plain) for old in replacements}
        restated = (fact.xreplace(plain) for fact in dict.fromkeys(facts) if fact.free_symbols)
        ours = self._restated = {plain[theirs]: self.symbols[theirs] for theirs in known}
        kept = (fact for fact in restated if fact.free_symbols and fact.free_symbols <= ours.keys())
        return [(self._margin(fact), str(fact)) for fact in kept]

    def depends_on_data(self, index: Index) -> bool:
        given = (ours for theirs, ours in self.symbols.items() if not free_unbacked_symbols(theirs))
        return not variables(index).issubset(given)

    def _symbol(self, symbol: Any) -> Symbol:
        if symbol in self._restated:
            return self._restated[symbol]
        if symbol not in self.symbols:
            known = self._environment.var_to_range[symbol]
            low, high = self._ranges.get(symbol, (known.lower, known.upper))
            low, high = int(max(low, -MAX_SIZE)), int(min(high, MAX_SIZE))
            self.symbols[symbol] = Symbol(f"s{len(self.symbols)}", low, high)
        return self.symbols[symbol]

    def _index(self, expr: Any) -> Index:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return self._symbol(expr)
        name = type(expr).__name__
        if name in ("CeilToInt", "FloorToInt", "TruncToInt"):
            a, b = self._ratio(expr.args[0])
            up, down = ceil_div(a, b), a // b
            toward_zero = maximum(down, 0) + minimum(up, 0)
            return {"CeilToInt": up, "FloorToInt": down}.get(name, toward_zero)
        if name not in _INTEGER_RULES:
            raise UnsupportedError(
                f"The size {expr} is not a polynomial, quotient or extremum of sizes."
            )
        return functools.reduce(_INTEGER_RULES[name], map(self._index, expr.args))

    def _ratio(self, expr: Any) -> tuple[Index, Index]:
        """A float as a fraction, if it is computed with no rounding before the last step."""
        name = type(expr).__name__
        if expr.is_Float and (fraction := Fraction(float(expr))).denominator <= _FINEST_STEP:
            return fraction.numerator, fraction.denominator
        if expr.is_integer or name == "ToFloat":
            return self._index(expr.args[0] if name == "ToFloat" else expr), 1
        is_rounded = any(x.has(IntTrueDiv, FloatTrueDiv) for x in expr.args)
        if name in ("Mul", "IntTrueDiv", "FloatTrueDiv") and not is_rounded:
            ratios = [self._ratio(x) for x in expr.args]
            if name != "Mul":
                ratios[1] = ratios[1][::-1]
            numerators, denominators = zip(*ratios)
            return product(numerators), product(denominators)
        raise UnsupportedError(
            f"A size depends on how the float {expr} is rounded. Compute it with integers."
        )

    def _real(self, expr: Any) -> Node:
        if expr.is_Number:
            return const(float(expr), f64)
        if expr.is_integer:
            return _as_float(self._index(expr))
        name, operands = type(expr).__name__, [self._real(x) for x in expr.args]
        if name == "ToFloat":
            return operands[0]
        if name not in _REAL_RULES:
            raise UnsupportedError(f"The number {expr} cannot be computed from the sizes.")
        op = _REAL_RULES[name]
        if op.arity == 1:
            return apply(op, *operands)
        return functools.reduce(functools.partial(apply, op), operands)

    def _margin(self, fact: Any) -> Index:
        if isinstance(fact, sympy.Not):
            return -1 - self._margin(fact.args[0])
        if isinstance(fact, sympy.And | sympy.Or):
            join = minimum if isinstance(fact, sympy.And) else maximum
            return functools.reduce(join, map(self._margin, fact.args))
        (a, b), (c, d) = self._ratio(fact.lhs), self._ratio(fact.rhs)
        lead = a * d - c * b
        distance = maximum(lead, -lead)
        margins = {
            ">=": lead,
            ">": lead - 1,
            "<=": -lead,
            "<": -lead - 1,
            "==": -distance,
            "!=": distance - 1,
        }
        return margins[fact.rel_op]


def is_about_indices(fact: Any) -> bool:
    """Whether each number in `fact` is a polynomial, quotient or extremum of integers."""

    def is_index(x: Any) -> bool:
        rule = _INTEGER_RULES.get(type(x).__name__)
        if rule is _power:
            return bool(x.args[1].is_Integer and x.args[1] >= 0)
        return bool(rule or (x.is_Atom and x.is_integer))

    return all(is_index(x) for x in sympy.preorder_traversal(fact) if isinstance(x, sympy.Expr))


def _as_float(index: Index) -> Node:
    """A polynomial is evaluated in floats, since one such as `n**3` can overflow 64 bits."""
    if all(len(monomial) <= 2 for monomial in terms(index)):
        return index_value(index).to(f64)
    total: Node = const(0, f64)
    for monomial, factor in terms(index).items():
        total += functools.reduce(operator.mul, map(_as_float, monomial), const(factor, f64))
    return total


def _power(base: Index, exponent: Index) -> Index:
    if not isinstance(exponent, int) or exponent < 0:
        raise UnsupportedError(f"The size {base} ** {exponent} needs a constant, natural exponent.")
    return product([base] * exponent)


_INTEGER_RULES: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": minimum,
    "Max": maximum,
    "Pow": _power,
    "PowByNatural": _power,
}
_REAL_RULES = {
    "Add": Op.ADD,
    "Mul": Op.MUL,
    "IntTrueDiv": Op.DIV,
    "FloatTrueDiv": Op.DIV,
    "Pow": Op.POW,
    "FloatPow": Op.POW,
    "OpaqueUnaryFn_sqrt": Op.SQRT,
    "OpaqueUnaryFn_log": Op.LOG,
    "OpaqueUnaryFn_log2": Op.LOG2,
}
