"""Index diffs: stepping quotients and remainders along a loop, with carries instead of division."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from stridewise.coords.expr import (
    Atom,
    Div,
    Index,
    Mod,
    Var,
    at_most,
    atoms,
    axis,
    bounds,
    substitute,
    variables,
)


@dataclass(frozen=True)
class Counter:
    """A quotient and a remainder that a loop keeps up to date. One step is:

    ```
    carry = remainder + remainder_step >= divisor
    remainder += remainder_step - carry * divisor
    quotient += quotient_step + carry
    ```

    The steps may mention the carries of earlier counters, as in counting with several digits.
    """

    dividend: Index
    divisor: Index
    quotient: Var
    remainder: Var
    carry: Var
    quotient_step: Index
    remainder_step: Index


def index_diffs(indices: Iterable[Index], loop: Var) -> tuple[list[Counter], dict[Atom, Index]]:
    """Counters for the divisions in `indices` that follow `loop`, and the atoms they replace.

    Every variable but `loop` is taken to be fixed. A division whose dividend does not advance
    evenly enough for a single carry is left as it is.
    """
    counters: list[Counter] = []
    replaced: dict[Atom, Index] = {}
    advanced: dict[Var, Index] = {loop: loop + 1}
    for atom in dict.fromkeys(atom for index in indices for atom in atoms(index)):
        if not isinstance(atom, Div | Mod) or atom in replaced or loop not in atom.variables:
            continue
        dividend, divisor = substitute(atom.dividend, replaced), atom.divisor
        step = substitute(dividend, advanced) - dividend
        if loop in variables(divisor) or not variables(step).isdisjoint(advanced):
            continue
        # Splitting the step by floor division makes the carry 0 or 1, for negative steps too.
        whole = bounds(step)[0] // divisor
        rest = step - whole * divisor
        if not (bounds(divisor)[0] > 0 and at_most(0, rest) and at_most(rest, divisor)):
            continue
        exact = Div(atom.dividend, divisor)
        name = f"{loop.name}.{len(counters)}"  # The same in every process, as the cache needs.
        quotient = Var(f"{name}q", *exact.bounds)
        remainder, carry = axis(divisor, f"{name}r"), axis(2, f"{name}c")
        counter = Counter(atom.dividend, divisor, quotient, remainder, carry, whole, rest)
        counters.append(counter)
        replaced |= {exact: quotient, Mod(atom.dividend, divisor): counter.remainder}
        advanced[quotient] = quotient + whole + counter.carry
        advanced[counter.remainder] = counter.remainder + rest - counter.carry * divisor
    return counters, replaced
