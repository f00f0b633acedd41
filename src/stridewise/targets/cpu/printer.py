"""Kernels as LLVM IR.

Each is `void(ptr arguments, ptr scratch, i64 begin, i64 end)`. `arguments` holds the address
of each parameter, then the value of each size symbol.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stridewise.coords import Index, Symbol, Var, atoms, bounds, product, round_up, variables
from stridewise.coords.arithmetic import last_operation
from stridewise.coords.expr import terms
from stridewise.dtypes import DType, boolean, f32, i32, i64, u8
from stridewise.ir.fused import Buffer
from stridewise.ir.scalar import Const, const
from stridewise.kernel import ir
from stridewise.schedules.chip import CACHE_LINE
from stridewise.targets.cpu.chips import Cpu
from stridewise.targets.cpu.instructions import (
    Instructions,
    Typed,
    element_type,
    literal,
    vector_of,
)

_AVX2_BYTES = 32


@dataclass(frozen=True)
class Function:
    name: str
    text: str
    declarations: tuple[str, ...]
    symbols: tuple[Symbol, ...]
    scratch_bytes: Index


def print_kernel(kernel: ir.Kernel, name: str, cpu: Cpu) -> Function:
    return _Printer(name, cpu).function(kernel)


def print_module(functions: list[Function], cpu: Cpu) -> str:
    declarations = dict.fromkeys(line for function in functions for line in function.declarations)
    return "\n".join(
        [
            f'target triple = "{cpu.machine.triple}"',
            *declarations,
            *(function.text for function in functions),
        ]
    )


def _stored(dtype: DType) -> DType:
    return u8 if dtype == boolean else dtype


def _fits_32_bits(index: Index) -> bool:
    """Whether every step of computing `index` does."""
    parts = [index, *(x for atom in atoms(index) for x in (atom, *atom.operands))]
    reach = (sum(max(map(abs, bounds(product(m) * c))) for m, c in terms(x).items()) for x in parts)
    return max(reach) < 1 << 31


class _Printer(Instructions):
    def __init__(self, name: str, cpu: Cpu) -> None:
        super().__init__()
        self._name, self._cpu = name, cpu
        self._registers: dict[ir.Register, Typed] = {}
        self._cells: dict[ir.Cell, str] = {}
        self._pointers: dict[Buffer, str] = {}
        self._symbols: dict[Symbol, Typed] = {}
        self._variables = {v: Typed(f"%{v.name}", i64) for v in (ir.BEGIN, ir.END)}
        self._indices: ChainMap[tuple[Index, DType], Typed] = ChainMap()
        self._zero_bytes = 0

    def function(self, kernel: ir.Kernel) -> Function:
        buffers = [p.buffer for p in kernel.parameters] + [buffer for buffer, _ in kernel.scratch]
        self._pointers = {buffer: f"%{buffer.name}" for buffer in buffers}
        self._statements(kernel.body)
        body, self.lines = self.lines, []
        cells = [
            f"  {name} = alloca {vector_of(element_type(cell.dtype), cell.lanes)}"
            for cell, name in self._cells.items()
        ]
        scratch_bytes = self._unpack(kernel)

        # The entry point unpacks the arguments for a body whose pointers are known not to alias.
        name, bits, span = self._name, self._cpu.chip.vector_bytes * 8, "i64 %begin, i64 %end"
        pointers = (f"ptr noalias %{buffer.name}" for buffer in buffers)
        formals = ", ".join([*pointers, *map(str, self._symbols.values()), span])
        features = ",".join(f"+{feature}" for feature in self._cpu.machine.features)
        attributes = (
            f'nounwind "no-builtins" "target-features"="{features}" '
            f'"tune-cpu"="{self._cpu.tuning}" '
            f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        )
        text = [
            f"; {kernel.kind}: {kernel.schedule}",
            f"@{name}.zeros = internal global [{self._zero_bytes} x i8] zeroinitializer, align 64",
            f"define internal void @{name}.body({formals}) alwaysinline {attributes} {{",
            *cells,
            *body,
            "  ret void\n}",
            f"define void @{name}(ptr %arguments, ptr %scratch, {span}) {attributes} {{",
            *self.lines,
            f"  call void @{name}.body({formals})",
            "  ret void\n}\n",
        ]
        return Function(
            name, "\n".join(text), tuple(self.declarations), tuple(self._symbols), scratch_bytes
        )

    def _unpack(self, kernel: ir.Kernel) -> Index:
        """Define the parameters, symbols and scratch buffers. Returns the bytes of scratch."""
        self._indices = ChainMap()
        scratch_bytes: Index = 0
        for buffer, size in kernel.scratch:
            self.do(
                f"%{buffer.name} = getelementptr i8, ptr %scratch, {self._index(scratch_bytes)}"
            )
            scratch_bytes += round_up(size * buffer.dtype.itemsize, CACHE_LINE)
        offsets, self.lines = self.lines, []  # They may have brought in more symbols.
        slots = [("ptr", f"%{parameter.buffer.name}") for parameter in kernel.parameters]
        slots += [("i64", symbol.text) for symbol in self._symbols.values()]
        for i, (kind, name) in enumerate(slots):
            slot = self.assign(f"getelementptr i64, ptr %arguments, i64 {i}")
            self.do(f"{name} = load {kind}, ptr {slot}")
        self.lines += offsets
        return scratch_bytes

    def _statements(self, body: list[ir.Statement]) -> None:
        for statement in body:
            result = self._statement(statement)
            if result:
                self._registers[statement.result] = result  # type: ignore[attr-defined]

    def _statement(self, statement: ir.Statement) -> Typed | None:
        match statement:
            case ir.Compute(result, op, operands):
                return self.compute(
                    op, result.dtype, [self._operand(x, result.lanes) for x in operands]
                )
            case ir.PairProducts(result, operands):
                return self.pair_products(*(self._operand(x, result.lanes) for x in operands))
            case ir.Shuffle(result, first, second, picks):
                a, b = self._registers[first], self._registers[second]
                if len(picks) == 1:
                    return self.value(f"extractelement {a}, i32 {picks[0]}", a.dtype)
                mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {i}' for i in picks)}>"
                return self.value(f"shufflevector {a}, {b}, {mask}", a.dtype, result.lanes)
            case ir.Locate(index, result):
                return self.splat(self._index(index), result.lanes)
            case ir.Test(index, size, result):
                narrow = result.lanes > 1 and _fits_32_bits(index) and _fits_32_bits(size)
                sides = (
                    self.splat(self._index(x, i32 if narrow else i64), result.lanes)
                    for x in (index, size)
                )
                return self.instruction("icmp ult", *sides)
            case ir.Bind(variable, value):
                lane = ir.lane_of([variable])
                self._variables[variable] = self._operand(value, lane.count if lane else 1)
            case ir.Get(result, cell):
                kind = Typed("", cell.dtype, cell.lanes).type
                return self.value(f"load {kind}, ptr {self._cells[cell]}", cell.dtype, cell.lanes)
            case ir.Set(cell, value):
                place = self._cells.setdefault(cell, self.name("%cell"))
                self.do(f"store {self._operand(value, cell.lanes)}, ptr {place}")
            case ir.Read():
                return self._read(statement)
            case ir.Write():
                self._write(statement)
            case ir.Window(index, buffer, valid, span, window):
                address = self._address(buffer, index)
                self._pointers[window] = self._or_zeros(
                    valid, address, span * buffer.dtype.itemsize
                )
            case ir.Prefetch(index, buffer):
                address = self._address(buffer, index)
                self.do(f"call void @llvm.prefetch(ptr {address}, i32 0, i32 2, i32 1)")
            case ir.Loop(variable):
                self._loop(variable, statement.body)
            case ir.If(condition):
                with self._branch(self._registers[condition]):
                    self._statements(statement.body)
        return None

    def _operand(self, operand: ir.Operand, lanes: int) -> Typed:
        if isinstance(operand, Const):
            return literal(operand, lanes)
        return self.splat(self._registers[operand], lanes)

    # Control flow

    @contextmanager
    def _branch(self, condition: Typed) -> Iterator[str]:
        """A block that runs if `condition` holds. Yields its label."""
        taken, after = self.name("then"), self.name("end")
        self.do(f"br {condition}, label %{taken}, label %{after}")
        self.lines.append(f"{taken}:")
        self._indices = self._indices.new_child()
        yield taken
        self._indices = self._indices.parents
        self.do(f"br label %{after}")
        self.lines.append(f"{after}:")

    def _loop(self, variable: Var, body: list[ir.Statement]) -> None:
        begin, end = self._index(variable.low), self._index(variable.high + 1)
        head, latch, done, following = (self.name(x) for x in ("loop", "latch", "done", "%next"))
        with self._branch(self.instruction("icmp slt", begin, end)) as entry:
            self.do(f"br label %{head}")
            self.lines.append(f"{head}:")
            i = self.value(f"phi i64 [{begin.text}, %{entry}], [{following}, %{latch}]", i64)
            self._variables[variable] = i
            self._statements(body)
            self.do(f"br label %{latch}")
            self.lines.append(f"{latch}:")
            self.do(f"{following} = add nsw {i}, 1")
            more = self.instruction("icmp slt", Typed(following, i64), end)
            self.do(f"br {more}, label %{head}, label %{done}")
            self.lines.append(f"{done}:")

    # Indices and memory

    def _index(self, index: Index, dtype: DType = i64) -> Typed:
        """The value of `index`: a vector if it depends on a lane."""
        if isinstance(index, int):
            return literal(const(index, dtype))
        if (index, dtype) not in self._indices:
            self._indices[index, dtype] = self._computed(index, dtype)
        return self._indices[index, dtype]

    def _computed(self, index: Index, dtype: DType) -> Typed:
        if isinstance(index, ir.Lane):
            numbers = ", ".join(f"i{dtype.bits} {i}" for i in range(index.count))
            return Typed(f"<{numbers}>" if index.count > 1 else "0", dtype, index.count)
        if isinstance(index, Symbol):
            return self.cast(self._symbols.setdefault(index, Typed(self.name("%size"), i64)), dtype)
        if isinstance(index, Var):
            return self.cast(self._variables[index], dtype)
        operation = last_operation(index, dtype.bits)
        sides = [self._index(x, dtype) for x in (operation.left, operation.right)]
        a, b = (self.splat(x, max(side.lanes for side in sides)) for x in sides)
        if operation.opcode == "smin":
            return self.intrinsic("smin", a, b)
        if operation.opcode in ("floordiv", "floormod"):
            remainder = self.instruction("srem", a, b)
            sign = self.instruction(
                "ashr", remainder, literal(const(dtype.bits - 1, dtype), a.lanes)
            )
            if operation.opcode == "floordiv":
                return self.instruction("add", self.instruction("sdiv", a, b), sign)
            return self.instruction("add", remainder, self.instruction("and", sign, b))
        return self.instruction(
            operation.opcode + " nuw" * operation.nuw + " nsw" * operation.nsw, a, b
        )

    def _address(self, buffer: Buffer, index: Index) -> str:
        """Never `inbounds`: a masked access may start outside its buffer."""
        element = element_type(_stored(buffer.dtype))
        varying = sum(
            product(m) * c for m, c in terms(index).items() if ir.lane_of(variables(product(m)))
        )
        base = self.assign(
            f"getelementptr {element}, ptr {self._pointers[buffer]}, {self._index(index - varying)}"
        )
        if varying == 0:
            return base
        offsets = self._index(varying, i32 if _fits_32_bits(varying) else i64)
        return self.assign(f"getelementptr {element}, ptr {base}, {offsets}")

    def _or_zeros(self, valid: ir.Register, address: str, size: int) -> str:
        self._zero_bytes = max(self._zero_bytes, size)
        return self.assign(
            f"select {self._registers[valid]}, ptr {address}, ptr @{self._name}.zeros"
        )

    def _mask(self, mask: ir.Register | None, dtype: DType, lanes: int) -> Typed:
        active = self._operand(mask or const(True, boolean), lanes)
        is_split = self._cpu.chip.vector_bytes == _AVX2_BYTES < lanes * dtype.itemsize
        if not (mask and is_split and dtype.bits >= 32):
            return active
        # When LLVM 22 splits an access for AVX2, a part whose mask turns out to be all false may
        # lose the mask instead of the access. A fence keeps it from finding out.
        fenced = self.convert("bitcast", self.convert("sext", active, i32), f32)
        signs = self.convert("bitcast", self.intrinsic("arithmetic.fence", fenced), i32)
        return self.instruction("icmp slt", signs, literal(const(0, i32), lanes))

    def _read(self, read: ir.Read) -> Typed:
        dtype, lanes = _stored(read.result.dtype), read.result.lanes
        zero, address = literal(const(0, dtype), lanes), self._address(read.buffer, read.index)
        gathers = lanes > 1 and ir.lane_of(variables(read.index))
        if gathers or (read.mask and read.mask.lanes > 1):
            pointer = (
                f"{vector_of('ptr', lanes if gathers else 1)} align {dtype.itemsize} {address}"
            )
            call = f"@llvm.masked.{'gather' if gathers else 'load'}"
            mask = self._mask(read.mask, dtype, lanes)
            text = f"call {zero.type} {call}({pointer}, {mask}, {zero})"
        else:
            if read.mask:
                address = self._or_zeros(read.mask, address, lanes * dtype.itemsize)
            text = f"load {zero.type}, ptr {address}, align {dtype.itemsize}"
        value = self.value(text, dtype, lanes)
        return self.cast(value, boolean) if read.result.dtype == boolean else value

    def _write(self, write: ir.Write) -> None:
        dtype, lanes = _stored(write.buffer.dtype), write.lanes
        value, address = self._operand(write.value, lanes), self._address(write.buffer, write.index)
        value = self.cast(value, dtype) if value.dtype == boolean else value
        scatters = lanes > 1 and ir.lane_of(variables(write.index))
        if scatters or write.mask:
            pointer = (
                f"{vector_of('ptr', lanes if scatters else 1)} align {dtype.itemsize} {address}"
            )
            call = f"@llvm.masked.{'scatter' if scatters else 'store'}"
            self.do(f"call void {call}({value}, {pointer}, {self._mask(write.mask, dtype, lanes)})")
        else:
            self.do(f"store {value}, ptr {address}, align {dtype.itemsize}")
