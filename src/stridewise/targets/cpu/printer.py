"""Kernels as LLVM IR.

Each is `void(ptr arguments, ptr scratch, i64 begin, i64 end)`. `arguments` holds the address
of each parameter, then the value of each size symbol.
"""

from __future__ import annotations

import struct
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass

from stridewise.coords import Index, Symbol, atoms, product, round_up
from stridewise.coords.expr import Div, Mod, terms
from stridewise.dtypes import DType, bf16, boolean, f16, f32, i32, i64
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import Op, const
from stridewise.kernel import ir
from stridewise.kernel.matrix import Fragment, MatrixInstruction
from stridewise.schedules.cpu.chip import AVX2, AVX512, CACHE_LINE, NEON
from stridewise.targets.cpu.chips import Cpu
from stridewise.targets.llvm.instructions import Typed, element_type, literal, vector_of
from stridewise.targets.llvm.printer import Printer, fits_32_bits, stored

_LOW_PRECISION_TYPES = {bf16: "bfloat", f16: "half"}
_SHUFFLES = {
    ("x86_64", "<16 x i8>"): ((AVX2, AVX512), "x86.ssse3.pshuf.b.128"),
    ("x86_64", "<32 x i8>"): ((AVX2, AVX512), "x86.avx2.pshuf.b"),
    ("x86_64", "<64 x i8>"): ((AVX512,), "x86.avx512.pshuf.b.512"),
    ("x86_64", "<16 x i32>"): ((AVX512,), "x86.avx512.permvar.si.512"),
    ("aarch64", "<8 x i8>"): ((NEON,), "aarch64.neon.tbl1.v8i8"),
    ("aarch64", "<16 x i8>"): ((NEON,), "aarch64.neon.tbl1.v16i8"),
}
"""For a type of positions: the units that can look those up in a register, and the intrinsic."""
# AMX's configuration: the palette, then each tile's bytes in a row, then each one's rows.
_TILE_BYTES = struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8)
_TILE_SHAPES = (
    f"@tile_shapes = internal constant [64 x i8] [{', '.join(f'i8 {x}' for x in _TILE_BYTES)}]"
)


@dataclass(frozen=True)
class CpuFunction:
    name: str
    text: str
    declarations: tuple[str, ...]
    symbols: tuple[Symbol, ...]
    scratch_bytes: Index


def print_kernel(kernel: ir.Kernel, name: str, cpu: Cpu) -> CpuFunction:
    return _Printer(name, cpu).function(kernel)


def print_module(functions: list[CpuFunction], cpu: Cpu) -> str:
    declarations = dict.fromkeys(line for function in functions for line in function.declarations)
    return "\n".join(
        [
            f'target triple = "{cpu.machine.triple}"',
            *declarations,
            *(function.text for function in functions),
        ]
    )


class _Printer(Printer):
    def __init__(self, name: str, cpu: Cpu) -> None:
        super().__init__()
        self._name, self._cpu = name, cpu
        self._variables |= {v: Typed(f"%{v.name}", i64) for v in (ir.BEGIN, ir.END)}
        self._zero_bytes = 0

    def function(self, kernel: ir.Kernel) -> CpuFunction:
        buffers = [p.buffer for p in kernel.parameters] + [buffer for buffer, _ in kernel.scratch]
        self._pointers = {buffer: f"%{buffer.name}" for buffer in buffers}
        uses_tiles = any(isinstance(x, ir.TileStatement) for x in ir.statements(kernel.body))
        if uses_tiles:  # Other libraries configure the same thread's tiles in their own ways.
            self.declarations[_TILE_SHAPES] = None
            self._x86("ldtilecfg", "ptr @tile_shapes")
        self._statements(kernel.body)
        if uses_tiles:
            self._x86("tilerelease")
        body, self.lines = self.lines, []
        cells = [
            f"  {name} = alloca {vector_of(element_type(cell.dtype), cell.lanes)}"
            for cell, name in self._cells.items()
        ]
        scratch_bytes = self._unpack(kernel)

        # The entry point unpacks the arguments for a body whose pointers are known not to alias.
        name, bits, span = self._name, self._cpu.chip.vector_unit.bytes * 8, "i64 %begin, i64 %end"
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
        return CpuFunction(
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

    def _statement(self, statement: ir.Statement) -> Typed | None:
        match statement:
            case ir.Read():
                return self._read(statement)
            case ir.Write():
                self._write(statement)
            case ir.Window(index, buffer, valid, span, window):
                address = self._address(buffer, index)
                self._pointers[window] = self._or_zeros(valid, address, buffer, span)
            case ir.Compute(result, Op.CHOOSE, (code, *entries)):
                table = [self._operand(x, 1) for x in entries]
                return self._choose(self._operand(code, result.lanes), table)
            case ir.Reinterpret(result, value):
                kind = vector_of(element_type(result.dtype), result.lanes)
                text = f"bitcast {self._registers[value]} to {kind}"
                return self.value(text, result.dtype, result.lanes)
            case ir.MoveTile(index, buffer, stride, tile):
                name = "tileloadd64" if isinstance(statement, ir.LoadTile) else "tilestored64"
                address, step = self._address(buffer, index), stride * buffer.dtype.itemsize
                self._x86(name, f"i8 {tile}", f"ptr {address}", str(self._index(step)))
            case ir.ZeroTile(tile):
                self._x86("tilezero", f"i8 {tile}")
            case ir.TileProduct(instruction, c, a, b):
                self._x86(instruction.name, *(f"i8 {tile}" for tile in (c, a, b)))
            case ir.Prefetch(index, buffer):
                address = self._address(buffer, index)
                self.do(f"call void @llvm.prefetch(ptr {address}, i32 0, i32 2, i32 1)")
            case _:
                return super()._statement(statement)
        return None

    def _choose(self, code: Typed, entries: Sequence[Typed]) -> Typed:
        """An entry of a constant table for each lane, by one shuffle if the chip has it."""
        unit = self._cpu.chip.vector_unit
        units, intrinsic = _SHUFFLES.get((unit.architecture, code.type), ((), ""))
        is_native = unit in units
        code = self.instruction("and", code, literal(const(15, code.dtype), code.lanes))
        # Wider shuffles of bytes work on each sixteen by themselves.
        repeated = [*entries] * (max(code.lanes // 16, 1) if is_native else 1)
        table = Typed(f"<{', '.join(map(str, repeated))}>", code.dtype, len(repeated))
        if is_native:
            call = f"call {code.type} @llvm.{intrinsic}({table}, {code})"
            return self.value(call, code.dtype, code.lanes)
        return self.lane_by_lane(
            lambda i: self.value(f"extractelement {table}, {i}", i.dtype), code
        )

    def _x86(self, intrinsic: str, *arguments: str) -> None:
        self.do(f"call void @llvm.x86.{intrinsic}({', '.join(arguments)})")

    def _matrix_product(
        self, instruction: MatrixInstruction, a: Typed, b: Typed, c: Typed
    ) -> Typed:
        def elements(words: Typed, fragment: Fragment) -> str:
            element = _LOW_PRECISION_TYPES.get(fragment.dtype) or element_type(fragment.dtype)
            kind = vector_of(element, fragment.count)
            return f"{kind} {self.assign(f'bitcast {words} to {kind}')}"

        left, right = elements(self.splat(a, b.lanes), instruction.a), elements(b, instruction.b)
        last = ""
        for line in instruction.spelling:
            last = self.assign(line.format(a=left, b=right, c=c, sums=c.type, last=last))
        return c._replace(text=last)

    def library_call(self, op: Op, operands: Sequence[Typed]) -> Typed:
        """The C library's function."""
        dtype = operands[0].dtype
        scalar = element_type(dtype)
        name = ("fmod" if op is Op.REM else op.name.lower()) + "f" * (dtype == f32)
        signature = ", ".join([scalar] * len(operands))
        self.declarations[f"declare {scalar} @{name}({signature}) nounwind memory(none)"] = None

        def call(*arguments: Typed) -> Typed:
            return self.value(f"call {scalar} @{name}({', '.join(map(str, arguments))})", dtype)

        return self.lane_by_lane(call, *operands)

    def _address(self, buffer: Buffer, index: Index) -> str:
        """Never `inbounds`: a masked access may start outside its buffer."""
        base, offsets = self._base_and_offsets(buffer, index)
        return self._moved(buffer, base, offsets) if offsets else base

    def _addresses(self, buffer: Buffer, index: Index) -> list[str]:
        """An address for each lane of `index`.

        LLVM takes a gather apart only after its loop passes, and from a vector of pointers. Scalar
        offsets instead fold into addressing modes, or leave the loop.
        """
        base, offsets = self._base_and_offsets(buffer, index)
        assert offsets
        self.do("; gather or scatter, lane by lane")
        return [self._moved(buffer, base, offset) for offset in self.elements(offsets)]

    def _base_and_offsets(self, buffer: Buffer, index: Index) -> tuple[str, Typed | None]:
        varying = sum(product(m) * c for m, c in terms(index).items() if ir.lane_in(product(m)))
        # A plain sum folds into the addressing mode, which an extension from 32 bits can prevent.
        fixed = index - varying
        divides = any(isinstance(atom, Div | Mod) for atom in atoms(fixed))
        start = self._index(fixed, self._word(fixed) if divides else i64)
        base = self._moved(buffer, self._pointers[buffer], start)
        if varying == 0:
            return base, None
        return base, self._index(varying, i32 if fits_32_bits(varying) else i64)

    def _moved(self, buffer: Buffer, address: str, offset: Typed) -> str:
        element = element_type(stored(buffer.dtype))
        return self.assign(f"getelementptr {element}, ptr {address}, {offset}")

    def _goes_by_lane(self, access: ir.Read | ir.Write, lanes: int) -> bool:
        is_spread = lanes > 1 and ir.lane_in(access.index) is not None
        return is_spread and not access.mask and self._cpu.chip.vector_unit is not AVX512

    def _or_zeros(self, valid: ir.Register, address: str, buffer: Buffer, count: int) -> str:
        """`address` if `valid`, or else that of `count` zeros of the buffer's type."""
        self._zero_bytes = max(self._zero_bytes, count * buffer.dtype.itemsize)
        zeros = f"@{self._name}.zeros"
        return self.assign(f"select {self._registers[valid]}, ptr {address}, ptr {zeros}")

    def _mask(self, mask: ir.Register | None, dtype: DType, lanes: int) -> Typed:
        active = self._operand(mask or const(True, boolean), lanes)
        is_split = self._cpu.chip.vector_unit is AVX2 and lanes * dtype.itemsize > AVX2.bytes
        if not (mask and is_split and dtype.bits >= 32):
            return active
        # When LLVM 22 splits an access for AVX2, a part whose mask turns out to be all false may
        # lose the mask instead of the access. A fence keeps it from finding out.
        fenced = self.convert("bitcast", self.convert("sext", active, i32), f32)
        signs = self.convert("bitcast", self.intrinsic("arithmetic.fence", fenced), i32)
        return self.instruction("icmp slt", signs, literal(const(0, i32), lanes))

    def _read(self, read: ir.Read) -> Typed:
        value = self._loaded(read, stored(read.result.dtype), read.result.lanes)
        return self.cast(value, boolean) if read.result.dtype == boolean else value

    def _loaded(self, read: ir.Read, dtype: DType, lanes: int) -> Typed:
        if self._goes_by_lane(read, lanes):
            loads = (
                f"load {element_type(dtype)}, ptr {address}, align {dtype.itemsize}"
                for address in self._addresses(read.buffer, read.index)
            )
            return self.vector([self.value(text, dtype) for text in loads])
        zero, address = literal(const(0, dtype), lanes), self._address(read.buffer, read.index)
        gathers = lanes > 1 and ir.lane_in(read.index)
        if gathers or (read.mask and read.mask.lanes > 1):
            pointer = _pointers(address, dtype, lanes if gathers else 1)
            call = f"@llvm.masked.{'gather' if gathers else 'load'}"
            mask = self._mask(read.mask, dtype, lanes)
            text = f"call {zero.type} {call}({pointer}, {mask}, {zero})"
        else:
            if read.mask:
                address = self._or_zeros(read.mask, address, read.buffer, lanes)
            text = f"load {zero.type}, ptr {address}, align {dtype.itemsize}"
        return self.value(text, dtype, lanes)

    def _write(self, write: ir.Write) -> None:
        dtype, lanes = stored(write.buffer.dtype), write.lanes
        value = self._operand(write.value, lanes)
        value = self.cast(value, dtype) if value.dtype == boolean else value
        if self._goes_by_lane(write, lanes):
            for x, address in zip(self.elements(value), self._addresses(write.buffer, write.index)):
                self.do(f"store {x}, ptr {address}, align {dtype.itemsize}")
            return
        address = self._address(write.buffer, write.index)
        scatters = lanes > 1 and ir.lane_in(write.index)
        if scatters or write.mask:
            pointer = _pointers(address, dtype, lanes if scatters else 1)
            call = f"@llvm.masked.{'scatter' if scatters else 'store'}"
            self.do(f"call void {call}({value}, {pointer}, {self._mask(write.mask, dtype, lanes)})")
        else:
            self.do(f"store {value}, ptr {address}, align {dtype.itemsize}")


def _pointers(address: str, dtype: DType, count: int) -> str:
    return f"{vector_of('ptr', count)} align {dtype.itemsize} {address}"
