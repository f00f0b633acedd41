"""The kernel form as text, for people to read. `%0` is a register, and `$0` is a cell."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import Const
from stridewise.ir.text import buffer_text, listed, mnemonic
from stridewise.kernel import ir
from stridewise.kernel.ir import Cell, Register, Statement


def kernel_text(kernel: ir.Kernel) -> str:
    parameters = (
        buffer_text(x.buffer) + (f" packed from b{x.source}" if x.packing else "")
        for x in kernel.parameters
    )
    lines = [f"{kernel.kind}({listed(parameters)}):  # {kernel.schedule}"]
    if grid := kernel.grid:
        lines.append(f"  grid group < {grid.group.extent}, thread < {grid.thread.extent}")
        lines += [f"  shared {buffer_text(x)}[{size}]" for x, size in grid.shared]
    else:
        lines.append(f"  work 0 <= begin < end <= {kernel.work.units}")
        lines += [f"  scratch {buffer_text(x)}[{size}]" for x, size in kernel.scratch]
    return "\n".join([*lines, *_Printer().block(kernel.body, "  ")])


class _Printer:
    def __init__(self) -> None:
        self._registers: dict[Register, int] = defaultdict(itertools.count().__next__)
        self._cells: dict[Cell, int] = defaultdict(itertools.count().__next__)

    def block(self, body: Iterable[Statement], indent: str) -> Iterator[str]:
        for statement in body:
            if isinstance(statement, ir.Block):
                yield f"{indent}{self._statement(statement)}:"
                yield from self.block(statement.body, indent + "  ")
            else:
                yield indent + self._result(statement) + self._statement(statement)

    def _result(self, statement: Statement) -> str:
        match getattr(statement, "result", None):
            case Register(dtype, lanes) as result:
                return f"{self._field(result)}: {dtype}{f' x {lanes}' if lanes > 1 else ''} = "
            case Buffer() as result:
                return f"{buffer_text(result)} = "
        return ""

    def _statement(self, statement: Statement) -> str:
        match statement:
            case ir.Compute(_, op, operands):
                return f"{op.name.lower()} {self._field(operands)}"
            case ir.Bind(target, value) | ir.Set(target, value):
                return f"{self._field(target)} = {self._field(value)}"
            case ir.Loop(variable):
                return f"for {variable.low} <= {variable} < {variable.high + 1}"
        # Any other statement is its name and its fields, of which the less obvious are named.
        fields = {name: x for name, x in vars(statement).items() if name not in ("result", "body")}
        words = []
        if "buffer" in fields:
            words.append(f"{fields.pop('buffer').name}[{fields.pop('index')}]")
        for name, x in fields.items():
            if x is not None:
                is_obvious = not words or name in ("operands", "value", "second")
                words.append(self._field(x) if is_obvious else f"{name}={self._field(x)}")
        return f"{mnemonic(statement)} {listed(words)}".rstrip()

    def _field(self, x: object) -> str:
        match x:
            case Register():
                return f"%{self._registers[x]}"
            case Cell():
                return f"${self._cells[x]}"
            case Const():
                return str(x.array)
            case [int(), *_]:
                return f"[{listed(x)}]"
            case tuple():
                return listed(map(self._field, x))
        return str(getattr(x, "name", x))
