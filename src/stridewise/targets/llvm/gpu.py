"""What the targets for NVIDIA and AMD share: all but the intrinsics of their LLVM IR.

A kernel takes the address of each parameter, then the value of each size symbol as an i64.
"""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

from stridewise.coords import Index
from stridewise.dtypes import FLOAT8_FORMATS, DType, boolean, f32, i32
from stridewise.errors import UnsupportedError
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import Apply, Node, Op, const
from stridewise.kernel import ir
from stridewise.kernel.math.float8 import decode_by_scaling
from stridewise.runtime.executable import Runner
from stridewise.runtime.gpu.code import GpuCode, GpuFunction
from stridewise.runtime.gpu.runners import runner_for
from stridewise.runtime.llvm.codegen import Accelerator, build_objects
from stridewise.runtime.plan import Plan
from stridewise.support.debug_hooks import record
from stridewise.targets.gpu.target import GpuTarget
from stridewise.targets.llvm.instructions import Typed, element_type, literal
from stridewise.targets.llvm.printer import Printer, stored

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
BANK_ROW = 128
"""Each workgroup buffer starts in the first bank, as its schedule assumes."""
_MOST_ARGUMENTS = 4096 // 8


class Vendor(GpuTarget):
    loads_assembly: ClassVar[bool]
    """Whether the driver takes assembly, and not object code."""

    def has_cast(self, source: DType, result: DType) -> bool:
        """A chip that multiplies a variant of FP8 can also widen it."""
        multiplied = {x.a.dtype for x in self.chip.matrices}
        return source in FLOAT8_FORMATS and source in multiplied and result == f32

    def expand(self, node: Apply) -> Node | None:
        if node.op is Op.CAST:
            (x,) = node.operands
            if self.has_cast(x.dtype, node.dtype):
                return None
            if x.dtype in FLOAT8_FORMATS and node.dtype == f32:
                return decode_by_scaling(x)
        return super().expand(node)

    @property
    @abstractmethod
    def machine(self) -> Accelerator: ...

    @abstractmethod
    def as_one(self, modules: Iterable[str]) -> str:
        """The functions' assembly, as one file that the vendor's assembler takes."""

    def finish(self, plan: Plan[GpuCode]) -> tuple[Runner, str]:
        record(self.machine)
        texts = [x.text for x in plan.code.functions]
        assembly = build_objects(texts, self.machine, assembly=True)
        binaries = assembly if self.loads_assembly else build_objects(texts, self.machine)
        functions = tuple(replace(x, binary=y) for x, y in zip(plan.code.functions, binaries))
        built = replace(plan, code=replace(plan.code, functions=functions))
        return self.runner(built), self.as_one(x.decode() for x in assembly)

    def runner(self, plan: Plan[GpuCode]) -> Runner:
        return runner_for(plan)


class GpuPrinter(Printer):
    family: ClassVar[str]
    stack: ClassVar[int]
    """The address space of an `alloca`."""
    group_id: ClassVar[str]
    thread_id: ClassVar[str]
    quick_exp2: ClassVar[str]
    """The approximate `exp2` intrinsic. Only a softmax uses it: a program's own is expanded."""

    def __init__(self, kernel: ir.Kernel, name: str, sizes: Sequence[Index]) -> None:
        """`sizes` are those of the kernel's parameters, in bytes."""
        super().__init__()
        assert kernel.grid and isinstance(kernel.grid.thread.extent, int)
        self._kernel, self._grid, self._name = kernel, kernel.grid, name
        self._threads = kernel.grid.thread.extent
        self._sizes = {p.buffer: size for p, size in zip(kernel.parameters, sizes, strict=True)}
        self._shared_bytes = 0

    def function(self) -> GpuFunction:
        self._enter()
        self._statements(self._kernel.body)
        formals = [*self._parameters(), *map(str, self._symbols.values())]
        if len(formals) > _MOST_ARGUMENTS:
            raise UnsupportedError(
                f"One op reads {len(formals)} tensors, but a kernel for {self.family!r} can take "
                f"only {_MOST_ARGUMENTS}. Split it."
            )
        text = [
            f"; {self._kernel.kind}: {self._kernel.schedule}",
            *self._preamble(),
            f"{self._definition(', '.join(formals))} {{",
            *self._declare_cells(),
            *self.lines,
            "  ret void\n}\n",
        ]
        symbols = tuple(self._symbols)
        return GpuFunction(self._name, "\n".join(text), self._threads, self._shared_bytes, symbols)

    def _enter(self) -> None:
        self._pointers = {buffer: f"%{buffer.name}" for buffer in self._sizes}
        self._variables[self._grid.group] = self.value(f"call i32 @{self.group_id}()", i32)
        self._variables[self._grid.thread] = self.value(
            f"call range(i32 0, {self._threads}) i32 @{self.thread_id}()", i32
        )
        for buffer, size in self._grid.shared:
            start = self._shared_bytes + -self._shared_bytes % BANK_ROW
            self._pointers[buffer] = self.assign(
                f"getelementptr i8, {SHARED} @{self._name}_shared, i32 {start}"
            )
            self._shared_bytes = start + size * buffer.dtype.itemsize

    def _parameters(self) -> list[str]:
        """A written buffer gets no `noalias`, which would let LLVM move accesses past a barrier."""
        parameters = self._kernel.parameters
        targets = {s.buffer for s in ir.statements(self._kernel.body) if isinstance(s, ir.Write)}
        written = {p.source for p in parameters if p.buffer in targets}
        return [
            f"{GLOBAL} {'noalias readonly ' * (p.source not in written)}align 16 %{p.buffer.name}"
            for p in parameters
        ]

    def _declare_cells(self) -> list[str]:
        lines = []
        for cell, name in self._cells.items():
            slot = f"alloca {Typed('', cell.dtype, cell.lanes).type}"
            if self.stack:
                lines.append(f"  {name}.slot = {slot}, addrspace({self.stack})")
                slot = f"addrspacecast ptr addrspace({self.stack}) {name}.slot to ptr"
            lines.append(f"  {name} = {slot}")
        return lines

    def _word(self, *indices: Index) -> DType:
        return i32

    def _statement(self, statement: ir.Statement) -> Typed | None:
        match statement:
            case ir.Read(index, buffer, mask, result):
                value = self._read(buffer, index, self._condition(mask), result.lanes)
                return self.cast(value, boolean) if result.dtype == boolean else value
            case ir.Write(index, buffer, mask, operand, lanes):
                value = self._operand(operand, lanes)
                value = self.cast(value, stored(boolean)) if value.dtype == boolean else value
                self._write(buffer, index, self._condition(mask), value)
            case ir.Barrier():
                self._barrier()
            case ir.Exchange(result, source, distance):
                bits = self._exchange(self.reinterpret(self._registers[source], i32), distance)
                return self.convert("bitcast", bits, result.dtype)
            case _:
                return super()._statement(statement)
        return None

    def library_call(self, op: Op, operands: Sequence[Typed]) -> Typed:
        if op is Op.EXP2 and operands[0].dtype == f32:
            return self.lane_by_lane(functools.partial(self.intrinsic, self.quick_exp2), *operands)
        raise UnsupportedError(
            f"The target {self.family!r} has no {op.name.lower()} of {operands[0].dtype}. "
            'Compute it in float32, or pass narrow=sw.Narrow(float_tensors="force").'
        )

    # Values

    def cast(self, x: Typed, dtype: DType) -> Typed:
        if x.dtype in FLOAT8_FORMATS:
            return self.in_pairs(self._from_float8, x)
        return super().cast(x, dtype)

    def in_pairs(self, convert: Callable[[Typed], Typed], x: Typed) -> Typed:
        """Apply an instruction that takes two lanes at a time."""
        lanes = self.elements(x)
        pairs = (self.vector(pair) for pair in zip(lanes[::2], [*lanes[1::2], lanes[-1]]))
        return self.vector([y for pair in pairs for y in self.elements(convert(pair))][: x.lanes])

    def reinterpret(self, x: Typed, dtype: DType) -> Typed:
        """The same bits, in as many lanes of `dtype` as they fill."""
        result = Typed("", dtype, x.lanes * x.dtype.bits // dtype.bits)
        return result._replace(text=self.assign(f"bitcast {x} to {result.type}"))

    # Memory

    def _condition(self, mask: ir.Register | None) -> Typed | None:
        return self._registers[mask] if mask else None

    def _pointer(self, buffer: Buffer, index: Index) -> str:
        """The address with its type. Never `inbounds`: a masked one may lie anywhere."""
        kind = GLOBAL if buffer in self._sizes else SHARED
        element, offset = element_type(stored(buffer.dtype)), self._index(index, i32)
        address = self.assign(f"getelementptr {element}, {kind} {self._pointers[buffer]}, {offset}")
        return f"{kind} {address}"

    def _read(self, buffer: Buffer, index: Index, valid: Typed | None, lanes: int) -> Typed:
        zero = literal(const(0, stored(buffer.dtype)), lanes)
        load = f"load {zero.type}, {self._pointer(buffer, index)}, align {bytes_of(zero)}"
        if not valid:
            return zero._replace(text=self.assign(load))
        start = self.name("read")
        self.do(f"br label %{start}")
        self.lines.append(f"{start}:")
        with self._branch(valid) as taken:
            value = self.assign(load)
        merged = f"phi {zero.type} [{value}, %{taken}], [{zero.text}, %{start}]"
        return zero._replace(text=self.assign(merged))

    def _write(self, buffer: Buffer, index: Index, valid: Typed | None, value: Typed) -> None:
        store = f"store {value}, {self._pointer(buffer, index)}, align {bytes_of(value)}"
        if not valid:
            return self.do(store)
        with self._branch(valid):
            return self.do(store)

    # What each vendor spells

    @abstractmethod
    def _preamble(self) -> list[str]:
        """The module's lines before the function. They define `@{name}_shared`, if it is used."""

    @abstractmethod
    def _definition(self, formals: str) -> str: ...

    @abstractmethod
    def _from_float8(self, pair: Typed) -> Typed: ...

    @abstractmethod
    def _barrier(self) -> None: ...

    @abstractmethod
    def _exchange(self, word: Typed, distance: int) -> Typed: ...


def bytes_of(x: Typed) -> int:
    return x.lanes * x.dtype.itemsize
