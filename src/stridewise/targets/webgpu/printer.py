"""Kernels as WGSL compute shaders.

Binding 0 is a uniform that holds a zero and then each size symbol. The parameters follow. A thread
has no vector unit, so a register of several lanes is as many scalars.
"""

from __future__ import annotations

import re
from collections import ChainMap, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

from stridewise.coords import Index, Symbol, Var, bounds, variables
from stridewise.coords.arithmetic import last_operation, saturated
from stridewise.dtypes import boolean, i64
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import Const
from stridewise.kernel import ir
from stridewise.runtime.gpu.shaders import BINDING_BYTES, MOST_GROUPS, Binding, Shader
from stridewise.targets.webgpu.iterations import iterations
from stridewise.targets.webgpu.memory import Array, count_pieces
from stridewise.targets.webgpu.scalars import (
    HELPERS,
    Scalar,
    Scalars,
    integer,
    lacks,
    literal,
    type_of,
    wrapped,
)

_INDEX_OPERATIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "udiv": "i32(u32({}) / u32({}))",
    "urem": "i32(u32({}) % u32({}))",
    "floordiv": "floordiv({}, {})",
    "floormod": "floormod({}, {})",
    "smin": "min({}, {})",
}
_BUILTINS = (
    "@builtin(workgroup_id) place: vec3<u32>",
    "@builtin(num_workgroups) grid: vec3<u32>",
    "@builtin(local_invocation_index) member: u32",
)


def print_kernel(kernel: ir.Kernel, name: str, sizes: Sequence[Index]) -> Shader:
    return _Printer(name).shader(kernel, sizes)


def _helpers(text: str) -> list[str]:
    """The functions that `text` calls, and those that they call."""
    called = [x for name, x in HELPERS.items() if re.search(rf"(?<!fn )\b{name}\(", text)]
    return list(dict.fromkeys(x for helper in called for x in (*_helpers(helper), helper)))


class _Printer(Scalars):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._arrays: dict[Buffer, Array] = {}
        self._registers: dict[ir.Register, list[Scalar]] = {}
        self._cells: dict[ir.Cell, list[str]] = {}
        self._symbols: dict[Symbol, str] = {}
        self._indices: ChainMap[Index, str] = ChainMap()

    def shader(self, kernel: ir.Kernel, sizes: Sequence[Index]) -> Shader:
        assert kernel.grid
        name, (group, thread, shared) = self._name, kernel.grid
        accesses = defaultdict(list)
        for statement in ir.statements(kernel.body):
            if isinstance(statement, ir.Read | ir.Write):
                accesses[statement.buffer].append(statement)
        declarations: list[str] = []
        bindings: list[Binding] = []
        for i, ((buffer, *_), size) in enumerate(zip(kernel.parameters, sizes)):
            pieces = count_pieces(size)
            array = Array.of(f"{name}_{buffer.name}", accesses[buffer], pieces)
            self._arrays[buffer] = array
            access = "read_write" if array.is_written else "read"
            for piece, binding in enumerate(array.bindings):
                start = piece * BINDING_BYTES
                length = BINDING_BYTES if piece < pieces - 1 else size - start
                bindings.append(Binding(i, start, length, array.is_written))
                declarations.append(
                    f"@group(0) @binding({len(bindings)}) "
                    f"var<storage, {access}> {binding}: array<{array.element}>;"
                )
        shared_bytes = 0
        for buffer, count in (x for x in shared if x[0] in accesses):
            array = self._arrays[buffer] = Array.of(f"{name}_{buffer.name}", accesses[buffer])
            units = -(-count * buffer.dtype.itemsize // array.unit_bytes)
            declarations.append(f"var<workgroup> {array.name}: array<{array.element}, {units}>;")
            shared_bytes += units * array.unit_bytes

        self.do(f"let zero = {name}_sizes.zero;")
        self._indices[group] = self.let("i32(place.y * grid.x + place.x)")
        self._indices[thread] = self.let("i32(member)")
        if bounds(group.extent)[1] > MOST_GROUPS:  # The last row of the dispatch may overhang.
            self.do(f"if {self._indices[group]} >= {self._index(group.extent)} {{ return; }}")
        self._statements(kernel.body)

        threads = thread.bounds[1] + 1
        fields = ", ".join(["zero: u32", *(f"s{i}: i32" for i in range(len(self._symbols)))])
        cells = [f"  var {x}: {type_of(c.dtype)};" for c, xs in self._cells.items() for x in xs]
        lines = [
            f"// {kernel.kind}: {' '.join(kernel.schedule.split())}",
            f"struct {name}_Sizes {{ {fields} }}",
            f"@group(0) @binding(0) var<uniform> {name}_sizes: {name}_Sizes;",
            *declarations,
            f"@compute @workgroup_size({threads})",
            f"fn {name}(",
            *(f"  {builtin}," for builtin in _BUILTINS),
            ") {",
            *cells,
            *self.lines,
            "}\n",
        ]
        text = "\n".join(lines)
        return Shader(
            *(name, text, threads, shared_bytes, tuple(self._symbols)),
            helpers=tuple(_helpers(text)),
            bindings=tuple(bindings),
            iterations=iterations(kernel),
        )

    def _statements(self, body: list[ir.Statement]) -> None:
        for statement in body:
            if result := self._statement(statement):
                self._registers[statement.result] = result  # type: ignore[attr-defined]

    def _statement(self, statement: ir.Statement) -> list[Scalar] | None:
        match statement:
            case ir.Compute(result, op, operands):
                columns = zip(*(self._operand(x, result.lanes) for x in operands))
                return [self.compute(op, result.dtype, list(column)) for column in columns]
            case ir.Shuffle(_, first, second, picks):
                both = self._registers[first] + self._registers[second]
                return [both[i] for i in picks]
            case ir.Join(_, operands):
                return [lane for x in operands for lane in self._operand(x)]
            case ir.IndexToInt(index, result):
                is_static = not any(isinstance(v, Symbol) for v in variables(index))
                if result.dtype == i64 and is_static and max(map(abs, bounds(index))) >= 1 << 31:
                    raise lacks(i64)
                text = wrapped(f"{type_of(result.dtype)}({self._index(index)})", result.dtype)
                return [Scalar(self.let(text), result.dtype)] * result.lanes
            case ir.InBounds(index, size, result):
                test = f"u32({self._index(index)}) < u32({self._index(saturated(size, 32))})"
                return [Scalar(self.let(test), boolean)] * result.lanes
            case ir.Bind(variable, value):
                self._indices[variable] = self.let(self._operand(value)[0].text)
            case ir.Get(_, cell):
                return [Scalar(self.let(name), cell.dtype) for name in self._cell(cell)]
            case ir.Set(cell, value):
                for name, lane in zip(self._cell(cell), self._operand(value, cell.lanes)):
                    self.do(f"{name} = {lane};")
            case ir.Read(index, buffer, mask, result):
                valid = self._registers[mask][0] if mask else None
                return self._arrays[buffer].read(self, self._index(index), result.lanes, valid)
            case ir.Write(index, buffer, mask, value, lanes):
                at, values = self._index(index), self._operand(value, lanes)
                with self.block(f"if {self._registers[mask][0]}") if mask else nullcontext():
                    self._arrays[buffer].write(self, at, values)
            case ir.Barrier():
                self.do("workgroupBarrier();")
            case ir.Loop(variable):
                i, begin, end = self.name("n"), *map(self._index, (variable.low, variable.high + 1))
                self._block(
                    f"for (var {i} = {begin}; {i} < {end}; {i}++)", statement, {variable: i}
                )
            case ir.If(condition):
                self._block(f"if {self._registers[condition][0]}", statement, {})
            case _:
                raise AssertionError(f"WGSL has no {type(statement).__name__}")
        return None

    def _block(self, head: str, block: ir.Block, bound: dict[Index, str]) -> None:
        self._indices = self._indices.new_child(bound)
        with self.block(head):
            self._statements(block.body)
        self._indices = self._indices.parents

    def _operand(self, operand: ir.Operand, lanes: int = 1) -> list[Scalar]:
        values = [literal(operand)] if isinstance(operand, Const) else self._registers[operand]
        return values * lanes if len(values) == 1 else values

    def _cell(self, cell: ir.Cell) -> list[str]:
        if cell not in self._cells:
            self._cells[cell] = [self.name("c") for _ in range(cell.lanes)]
        return self._cells[cell]

    def _index(self, index: Index) -> str:
        """`index` as an i32. Its sums and products may wrap, which is harmless if it fits."""
        if isinstance(index, int):
            return integer(index)
        if isinstance(index, Symbol):
            return self._symbols.setdefault(index, f"{self._name}_sizes.s{len(self._symbols)}")
        if index not in self._indices:
            assert not isinstance(index, Var), f"{index} is not bound"
            operation = last_operation(index, 32)
            sides = map(self._index, operation.sides(32))
            self._indices[index] = self.let(_INDEX_OPERATIONS[operation.opcode].format(*sides))
        return self._indices[index]
