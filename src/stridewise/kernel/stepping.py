"""Index diffs as a rewrite: loops count their quotients and remainders, and stop dividing."""

from __future__ import annotations

from dataclasses import replace

from stridewise.coords import Index, Var, atoms, substitute, variables
from stridewise.coords.diffs import Counter, index_diffs
from stridewise.coords.expr import Div, Mod
from stridewise.dtypes import DType, boolean, i32, i64
from stridewise.ir.scalar import Op
from stridewise.kernel import ir
from stridewise.kernel.ir import Cell, Register, Statement
from stridewise.support.debug_hooks import compiler_pass


@compiler_pass
def step_indices(kernel: ir.Kernel) -> ir.Kernel:
    return replace(kernel, body=_stepped(kernel.body, i32 if kernel.grid else i64))


def _stepped(body: list[Statement], dtype: DType) -> list[Statement]:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, ir.Block):
            statement = replace(statement, body=_stepped(statement.body, dtype))
        if isinstance(statement, ir.Loop):
            result += _with_counters(statement, dtype)
        else:
            result.append(statement)
    return result


def _with_counters(loop: ir.Loop, dtype: DType) -> list[Statement]:
    local = {s.variable for s in ir.statements(loop.body) if isinstance(s, ir.Loop | ir.Bind)}
    divisions = [
        atom
        for index in ir.indices_in(loop.body, dtype)
        for atom in atoms(index)
        if isinstance(atom, Div | Mod)
        and local.isdisjoint(atom.variables)
        and not ir.lane_of(atom.variables)
        and not (isinstance(atom.divisor, int) and atom.divisor.bit_count() == 1)  # A shift.
    ]
    counters, replaced = index_diffs(divisions, loop.variable)
    before: list[Statement] = []
    head: list[Statement] = []
    foot: list[Statement] = []
    for counter in counters:
        quotient, remainder = Cell(dtype), Cell(dtype)
        start = substitute(counter.dividend, {loop.variable: loop.variable.low})
        before += _set(quotient, start // counter.divisor)
        before += _set(remainder, start % counter.divisor)
        head += _bind(counter.quotient, quotient) + _bind(counter.remainder, remainder)
        foot += _advance(counter, quotient, remainder)

    def counted(statement: Statement) -> Statement:
        """`statement` with the counters in the place of its divisions."""
        if isinstance(statement, ir.Block):
            return replace(statement, body=[*map(counted, statement.body)])
        if not isinstance(statement, ir.Indexed):
            return statement
        moving = {name: x for name, x in statement.indices.items() if loop.variable in variables(x)}
        return replace(statement, **{name: substitute(x, replaced) for name, x in moving.items()})

    body = map(counted, loop.body) if counters else loop.body
    return [*before, replace(loop, body=[*head, *body, *foot])]


def _set(cell: Cell, index: Index) -> list[Statement]:
    value = Register(cell.dtype)
    return [ir.IndexToInt(index, value), ir.Set(cell, value)]


def _bind(variable: Var, cell: Cell) -> list[Statement]:
    value = Register(cell.dtype)
    return [ir.Get(value, cell), ir.Bind(variable, value)]


def _advance(counter: Counter, quotient: Cell, remainder: Cell) -> list[Statement]:
    total = counter.remainder + counter.remainder_step
    limit, reached, carry = (Register(quotient.dtype) for _ in range(3))
    wraps = Register(boolean)
    return [
        ir.IndexToInt(counter.divisor, limit),
        ir.IndexToInt(total, reached),
        ir.Compute(wraps, Op.LE, (limit, reached)),
        ir.Compute(carry, Op.CAST, (wraps,)),
        ir.Bind(counter.carry, carry),
        *_set(remainder, total - counter.carry * counter.divisor),
        *_set(quotient, counter.quotient + counter.quotient_step + counter.carry),
    ]
