"""Bounds a thread's loop iterations, since some devices silently end loops past a budget."""

from __future__ import annotations

from collections.abc import Iterable

from stridewise.coords import Index, Var, bounds, maximum, minimum, product
from stridewise.coords.expr import Atom, Div, Min, Mod, terms
from stridewise.coords.loops import loop_variables
from stridewise.kernel import ir


def iterations(kernel: ir.Kernel) -> Index:
    """An upper bound on one thread's loop iterations, in terms of the size symbols."""
    return _Counter(kernel).count(kernel.body)


class _Counter:
    def __init__(self, kernel: ir.Kernel) -> None:
        every = list(ir.statements(kernel.body))
        located: dict[ir.Operand, Index] = {
            x.result: x.index for x in every if isinstance(x, ir.IndexToInt)
        }
        self._definitions = {
            x.variable: located[x.value]
            for x in every
            if isinstance(x, ir.Bind) and x.value in located
        }

    def count(self, body: Iterable[ir.Statement]) -> Index:
        """Threads run in lockstep: no branch is skipped, and leaving a loop is one more pass."""
        total: Index = 0
        for statement in body:
            if isinstance(statement, ir.Loop):
                trips = maximum(self._extreme(statement.variable.extent, highest=True), 0)
                total += trips * (1 + self.count(statement.body))
                total += sum(isinstance(x, ir.Loop) for x in ir.statements([statement]))
            elif isinstance(statement, ir.Block):
                total += self.count(statement.body)
        return total

    def _extreme(self, index: Index, highest: bool) -> Index:
        """A bound of `index` in which only the size symbols are left."""
        total: Index = 0
        for monomial, factor in terms(index).items():
            term, rising = product(monomial) * factor, highest == (factor > 0)
            if not loop_variables(term):
                total += term
            elif len(monomial) == 1 or all(atom.bounds[0] >= 0 for atom in monomial):
                total += product(self._of_atom(atom, rising) for atom in monomial) * factor
            else:
                total += bounds(term)[highest]
        return total

    def _of_atom(self, atom: Atom, highest: bool) -> Index:
        match atom:
            case _ if not loop_variables(atom):
                return atom
            case Var(_, low, high):
                limit = high if highest else low
                sides = (
                    self._extreme(x, highest) for x in (limit, self._definitions.get(atom, limit))
                )
                return (minimum if highest else maximum)(*sides)
            case Min(left, right):
                return minimum(self._extreme(left, highest), self._extreme(right, highest))
            case Div(dividend, divisor) if not loop_variables(divisor):
                return self._extreme(dividend, highest) // divisor
            case Mod(_, divisor) if highest:
                return self._extreme(divisor, highest)
        return atom.bounds[highest]
