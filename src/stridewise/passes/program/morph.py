"""Morphs between linalg's three forms. They change how an op is written, never what it means."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stridewise.errors import UnsupportedError
from stridewise.ir.builder import Builder
from stridewise.ir.named import TABLE, form
from stridewise.ir.program import Operation, Origin, Program, Structured, Value
from stridewise.ir.rebuild import rebuild
from stridewise.ir.scalar import Arg, Const
from stridewise.ir.signless import only_changes_sign
from stridewise.ir.specialize import specialize, why_not
from stridewise.ir.unfold import unfold
from stridewise.mlir import program as mlir

FORMS = ("named", "category", "generic")
"""The forms, from the most special to the most general."""

_STEPS = {"generalize": "generic", "specialize": "named"}
_ROWS = {rung: [name for name, row in TABLE.items() if row.form == rung] for rung in FORMS}
_DECOMPOSED = ["map", "pack", "softmax", "unpack"]
"""These ops are parsed as other ops, which their names therefore select."""
_NAMES = [*TABLE, "generic", *_DECOMPOSED]


class Stayed(NamedTuple):
    """An op that did not reach the form that was asked for."""

    op: str
    reason: str
    origin: Origin

    def __str__(self) -> str:
        where = f" (from {self.origin})" if any(self.origin) else ""
        return f"{self.op}{where} stayed: {self.reason}"


@dataclass(frozen=True, eq=False, repr=False)
class Morphed(mlir.Program):
    stayed: tuple[Stayed, ...] = ()


def morph(
    program: Program,
    *,
    to: str | Mapping[str, str] | None = None,
    step: str | None = None,
    only: Collection[str] | None = None,
    strict: bool = False,
) -> Morphed:
    """A program with the same results, whose linalg ops are in other forms.

    Args:
        to: "named", "category" or "generic", or a mapping from op names to those. Ops take steps
            toward that form until none is left, and never step past it.
        step: "generalize" or "specialize". Each op moves once, to the next form that it has.
        only: The names of the ops to move, with or without "linalg.". By default, all move.
        strict: Raise an `UnsupportedError` rather than leave ops behind in `.stayed`.
    """
    if not isinstance(program, Program):
        raise UnsupportedError(f"morph takes a Program, not a {type(program).__name__}.")
    goals = _goals(to, step, only)
    stayed: list[Stayed] = []

    def move(b: Builder, op: Operation) -> Sequence[Value] | None:
        if not isinstance(op, Structured) or only_changes_sign(op):
            return None
        source = op.origin.op.removeprefix("linalg.")
        goal = goals.get(source if source in _DECOMPOSED and source in goals else op.name)
        if goal is None:
            return None
        if goal == "named" and op.name == "generic":
            op = _as_fill(b, op)
        while form(op) != goal:
            if not (moved := _step(op, goal)):
                stayed.append(Stayed(f"linalg.{op.name}", why_not(op, goal), op.origin))
                break
            op = moved
            if step:
                break
        return b.add(op)

    result = rebuild(unfold(program), move)
    if strict and stayed:
        lines = "".join(f"\n  {entry}" for entry in stayed)
        raise UnsupportedError(f"{len(stayed)} of the ops have no such form:{lines}")
    return replace(Morphed(**vars(result)), stayed=tuple(stayed))


def _step(op: Structured, goal: str) -> Structured | None:
    """`op` in the next form that it has on the way to `goal`."""
    here, there = FORMS.index(form(op)), FORMS.index(goal)
    direction = 1 if there > here else -1
    for rung in range(here + direction, there + direction, direction):
        if FORMS[rung] == "generic":
            return op.as_generic()
        if moved := specialize(op, _ROWS[FORMS[rung]]):
            return moved
    return None


def _as_fill(b: Builder, op: Structured) -> Structured:
    """A generic op that yields a constant, as one that copies it from an operand."""
    match op:
        case Structured(body=(Const() as value,), accumulates=False):
            if op.result_maps == (op.loops,):
                operands = (b.constant(value.array),)
                return replace(op, operands=operands, maps=((),), body=(Arg(value.dtype, 0),))
    return op


def _goals(
    to: str | Mapping[str, str] | None, step: str | None, only: Collection[str] | None
) -> dict[str, str]:
    """The form that each kind of op is to move toward."""
    if (to is None) == (step is None):
        raise UnsupportedError("morph needs either to= or step=, and not both.")
    if isinstance(to, Mapping):
        goals = {_op_name(name): _choice(goal, FORMS, "form") for name, goal in to.items()}
    else:
        goal = _choice(to, FORMS, "form") if step is None else _STEPS[_choice(step, _STEPS, "step")]
        goals = dict.fromkeys(_NAMES, goal)
    if only is None:
        return goals
    chosen = {_op_name(name) for name in ([only] if isinstance(only, str) else only)}
    return {name: goal for name, goal in goals.items() if name in chosen}


def _choice(given: object, choices: Collection[str], what: str) -> str:
    if not isinstance(given, str) or given not in choices:
        raise UnsupportedError(f"There is no {what} {given!r}. Choose from {', '.join(choices)}.")
    return given


def _op_name(given: str) -> str:
    name = str(given).removeprefix("linalg.")
    if name not in _NAMES:
        hints = [f" Did you mean linalg.{x}?" for x in difflib.get_close_matches(name, _NAMES, 1)]
        raise UnsupportedError(f"{given!r} is not an op that morphs.{''.join(hints)}")
    return name
