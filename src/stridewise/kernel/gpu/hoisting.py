"""Quotients and remainders of the thread's own numbers, computed once rather than in its loops."""

from __future__ import annotations

from dataclasses import replace

from stridewise.coords import Index, Symbol, Var, atoms
from stridewise.coords.expr import Atom, Div, Mod
from stridewise.dtypes import i32
from stridewise.kernel import ir
from stridewise.kernel.gpu.renaming import renamed
from stridewise.support.debug_hooks import compiler_pass


@compiler_pass
def hoist_divisions(kernel: ir.Kernel) -> ir.Kernel:
    assert kernel.grid
    ids = {kernel.grid.group, kernel.grid.thread}
    names: dict[Atom, Index] = {}
    body: list[ir.Statement] = []
    for statement in kernel.body:
        if isinstance(statement, ir.Bind):
            ids.add(statement.variable)
        if isinstance(statement, ir.Loop):
            indices = dict.fromkeys(ir.indices_in(statement.body, i32))
            for atom in dict.fromkeys(atom for index in indices for atom in atoms(index)):
                is_fixed = all(v in ids or isinstance(v, Symbol) for v in atom.variables)
                if isinstance(atom, Div | Mod) and is_fixed and atom not in names:
                    variable, value = Var(f"fixed{len(names)}", *atom.bounds), ir.Register(i32)
                    body += [ir.IndexToInt(atom, value), ir.Bind(variable, value)]
                    names[atom] = variable
            statement = replace(statement, body=renamed(statement.body, {}, names))
        body.append(statement)
    return replace(kernel, body=body)
