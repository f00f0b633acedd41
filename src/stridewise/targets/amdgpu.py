"""AMD's CDNA GPUs: kernels become machine code, which ROCm's linker prepares at the first call."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from stridewise.coords import Index, bounds
from stridewise.coords.expr import terms
from stridewise.dtypes import DType, bf16, e4m3fn, e4m3fnuz, e5m2, e5m2fnuz, f16, f32, i32, u8, u16
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import const
from stridewise.kernel import ir
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.runtime.gpu.code import GpuFunction
from stridewise.runtime.llvm.codegen import Accelerator
from stridewise.targets.llvm.gpu import BANK_ROW, GLOBAL, GpuPrinter, Vendor, bytes_of
from stridewise.targets.llvm.instructions import Typed, literal
from stridewise.targets.llvm.printer import stored

_TRIPLE = "amdgcn-amd-amdhsa"
_WAVE = 64
_METADATA = "\t.amdgpu_metadata\n---\namdhsa.kernels:\n"
_DESCRIPTOR = "ptr addrspace(8)"
_RAW_BUFFER = 7 << 12 | 4 << 15
"""A descriptor's last word. Untyped accesses ignore its two formats, unless they are zero."""
_OUTSIDE = 1 << 31
"""An offset beyond every buffer that has a descriptor. It reads zeros, and takes no writes."""
_FLOAT8 = {e4m3fnuz: "fp8", e5m2fnuz: "bf8", e4m3fn: "fp8", e5m2: "bf8"}
"""Which variants these words mean depends on the chip, and only its own reach an instruction."""
_MFMA_TYPES = {  # By the factors and K: the end of the intrinsic's name, and its factors' type.
    (f32, f32, 4): ("f32", "float"),
    (f16, f16, 16): ("f16", "<4 x half>"),
    (f16, f16, 32): (".f16", "<8 x half>"),
    (bf16, bf16, 16): ("bf16.1k", "<4 x i16>"),
    (bf16, bf16, 32): (".bf16", "<8 x bfloat>"),
} | {(a, b, 32): (f".{_FLOAT8[a]}.{_FLOAT8[b]}", "i64") for a in _FLOAT8 for b in _FLOAT8}


class AmdGpu(Vendor):
    loads_assembly = False

    def print_kernel(self, kernel: ir.Kernel, name: str, sizes: Sequence[Index]) -> GpuFunction:
        return _Printer(kernel, name, sizes).function()

    @property
    def machine(self) -> Accelerator:
        return Accelerator(_TRIPLE, self.chip.name)

    def as_one(self, modules: Iterable[str]) -> str:
        """It needs distinct labels, and one list of the kernels."""
        code, entries, ending = [], [], ""
        for i, text in enumerate(modules):
            text = re.sub(r"(\.LBB|\.Lfunc_end)0", rf"\g<1>{i}", text)
            text = re.sub(r"\.Lpost_getpc|amdgpu\.max_num_", rf"\g<0>{i}_", text)
            before, _, metadata = text.partition(_METADATA)
            entry, key, rest = metadata.partition("amdhsa.target:")
            code.append(before)
            entries.append(entry)
            ending = "".join([_METADATA, *entries, key, rest])
        return "".join(code) + ending


class _Printer(GpuPrinter):
    family = "amdgpu"
    stack = 5
    group_id = "llvm.amdgcn.workgroup.id.x"
    thread_id = "llvm.amdgcn.workitem.id.x"
    quick_exp2 = "amdgcn.exp2.f32"

    def _preamble(self) -> list[str]:
        shared = f"[{self._shared_bytes} x i8] poison, align {BANK_ROW}"
        return [
            f'target triple = "{_TRIPLE}"',
            *[f"@{self._name}_shared = internal addrspace(3) global {shared}"]
            * bool(self._shared_bytes),
            "!llvm.module.flags = !{!0}",
            '!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}',  # Older ROCm lacks version 6.
        ]

    def _definition(self, formals: str) -> str:
        threads = f'"amdgpu-flat-work-group-size"="{self._threads},{self._threads}"'
        attributes = f'convergent nounwind "no-builtins" "uniform-work-group-size"="true" {threads}'
        return f"define amdgpu_kernel void @{self._name}({formals}) {attributes}"

    def _enter(self) -> None:
        super()._enter()
        self._descriptors = {
            buffer: self.assign(
                f"call {_DESCRIPTOR} @llvm.amdgcn.make.buffer.rsrc({GLOBAL} %{buffer.name}, "
                f"i16 0, {self._index(size)}, i32 {_RAW_BUFFER})"
            )
            for buffer, size in self._sizes.items()
            if bounds(size)[1] <= _OUTSIDE
        }

    def _statements(self, body: list[ir.Statement]) -> None:
        """Keep a pipelined loop's products between the next tile's loads and their first use.

        LLVM would rather save registers, and so wait for the loads before it multiplies.
        """
        products = [i for i, x in enumerate(body) if isinstance(x, ir.MatrixProduct)]
        if not products:
            return super()._statements(body)
        ahead = [(i, x) for i, x in enumerate(body[: products[0]]) if isinstance(x, ir.Read)]
        start = max((i + 1 for i, read in ahead if read.buffer in self._sizes), default=0)
        if not start:
            return super()._statements(body)
        for part in (body[:start], body[start : products[-1] + 1]):
            super()._statements(part)
            self.do("call void @llvm.amdgcn.sched.barrier(i32 0)")
        return super()._statements(body[products[-1] + 1 :])

    def _place(self, buffer: Buffer, index: Index, valid: Typed | None) -> str | None:
        """The operands that locate a buffer instruction's data, if one can reach it."""
        # LLVM moves an added constant into the instruction, and the rest may then not be negative.
        may_wrap = not valid and bounds(index - terms(index).get((), 0))[0] < 0
        if buffer not in self._descriptors or may_wrap:
            return None
        offset = self._index(index * buffer.dtype.itemsize, i32)
        if valid:  # So a validity check costs no branch.
            offset = self.select(valid, offset, literal(const(_OUTSIDE, i32)))
        return f"{_DESCRIPTOR} {self._descriptors[buffer]}, {offset}, i32 0, i32 0"

    def _read(self, buffer: Buffer, index: Index, valid: Typed | None, lanes: int) -> Typed:
        if not (place := self._place(buffer, index, valid)):
            return super()._read(buffer, index, valid, lanes)
        size = lanes * buffer.dtype.itemsize
        bits = Typed("", _unit(size), max(size // 4, 1))
        loaded = self.assign(f"call {bits.type} @llvm.amdgcn.raw.ptr.buffer.load({place})")
        return self.reinterpret(bits._replace(text=loaded), stored(buffer.dtype))

    def _write(self, buffer: Buffer, index: Index, valid: Typed | None, value: Typed) -> None:
        if not (place := self._place(buffer, index, valid)):
            return super()._write(buffer, index, valid, value)
        bits = self.reinterpret(value, _unit(bytes_of(value)))
        return self.do(f"call void @llvm.amdgcn.raw.ptr.buffer.store({bits}, {place})")

    def _from_float8(self, pair: Typed) -> Typed:
        word = self.cast(self.reinterpret(pair, u16), i32)
        name = f"llvm.amdgcn.cvt.pk.f32.{_FLOAT8[pair.dtype]}"
        return self.value(f"call <2 x float> @{name}({word}, i1 false)", f32, 2)

    def _barrier(self) -> None:
        # The instruction alone does not wait for the accesses before it.
        self.do('fence syncscope("workgroup") release')
        self.do("call void @llvm.amdgcn.s.barrier()")
        self.do('fence syncscope("workgroup") acquire')

    def _exchange(self, word: Typed, distance: int) -> Typed:
        lane = self._index(self._grid.thread % _WAVE * 4, i32)  # Lanes are addressed as words are.
        other = self.instruction("xor", lane, literal(const(distance * 4, i32)))
        return self.value(f"call i32 @llvm.amdgcn.ds.bpermute({other}, {word})", i32)

    def _matrix_product(
        self, instruction: MatrixInstruction, a: Typed, b: Typed, c: Typed
    ) -> Typed:
        suffix, kind = _MFMA_TYPES[a.dtype, b.dtype, instruction.k]
        name = f"llvm.amdgcn.mfma.f32.{instruction.m}x{instruction.n}x{instruction.k}{suffix}"
        factors = ", ".join(f"{kind} {self.assign(f'bitcast {x} to {kind}')}" for x in (a, b))
        call = f"call {c.type} @{name}({factors}, {c}, i32 0, i32 0, i32 0)"
        return self.value(call, f32, c.lanes)


def _unit(size: int) -> DType:
    """What a buffer instruction moves `size` bytes as."""
    return {1: u8, 2: u16}.get(size, i32)
