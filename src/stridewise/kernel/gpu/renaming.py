"""Statements with other registers and variables in the place of their own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from stridewise.coords import Expr, Index, Var, substitute
from stridewise.kernel import ir
from stridewise.kernel.ir import Register, Statement


def registers(statement: Statement) -> Iterator[Register]:
    """The registers that the statement itself reads or defines."""
    for field in vars(statement).values():
        parts = field if isinstance(field, tuple) else (field,)
        yield from (part for part in parts if isinstance(part, Register))


def renamed(
    body: list[Statement],
    new: Mapping[Register, Register],
    values: Mapping[Any, Index] = {},
    suffix: str = "",
) -> list[Statement]:
    """`body` with `new` registers, `values` for atoms, and a suffix on the variables it binds."""
    values = dict(values)

    def visit(field: Any) -> Any:
        match field:
            case Register():
                return new.get(field, field)
            case Expr():
                return substitute(field, values)
            case tuple() | list():
                return type(field)(map(visit, field))
            case Statement():
                if isinstance(field, ir.Loop | ir.Bind):
                    old = field.variable
                    variable = Var(old.name + suffix, visit(old.low), visit(old.high))
                    if variable is not old:
                        values[old] = variable
                return type(field)(**{name: visit(x) for name, x in vars(field).items()})
        return field

    return [visit(statement) for statement in body]


def copied(body: list[Statement], name: str) -> list[Statement]:
    """A copy that can stand beside `body`: it defines registers and variables of its own."""
    results = (getattr(statement, "result", None) for statement in ir.statements(body))
    return renamed(body, {x: replace(x) for x in results if x}, suffix=f"_{name}")
