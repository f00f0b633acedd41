"""NVIDIA GPUs: kernels become PTX, which the driver compiles for the device when it loads them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from stridewise.coords import Index, Var
from stridewise.dtypes import DType, bf16, e4m3fn, e5m2, f16, f32, i32, u16, u32
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import const
from stridewise.kernel import ir
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.runtime.gpu.code import GpuFunction
from stridewise.runtime.llvm.codegen import Accelerator
from stridewise.targets.llvm.gpu import BANK_ROW, SHARED, GpuPrinter, Vendor
from stridewise.targets.llvm.instructions import Typed, element_type, literal

_TRIPLE = "nvptx64-nvidia-cuda"
_VERSION = "ptx84"  # The first with FP8 in `mma`. It needs the driver of CUDA 12.4.
_WAVE = 32
_END_OF_HEADER = ".address_size 64\n"
_NO_UNROLLING = '!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'
_FLOAT8 = {e4m3fn: "e4m3", e5m2: "e5m2"}
_MMA_TYPES = {(f32, f32): "tf32", (f16, f16): "f32.f32", (bf16, bf16): "bf16"} | {
    (a, b): f"f32.{_FLOAT8[a]}.{_FLOAT8[b]}.f32" for a in _FLOAT8 for b in _FLOAT8
}


class Cuda(Vendor):
    loads_assembly = True

    def has_cast(self, source: DType, result: DType) -> bool:
        return (source, result) == (f32, bf16) or super().has_cast(source, result)

    def print_kernel(self, kernel: ir.Kernel, name: str, sizes: Sequence[Index]) -> GpuFunction:
        return _Printer(kernel, name, sizes).function()

    @property
    def machine(self) -> Accelerator:
        return Accelerator(_TRIPLE, self.chip.name, (_VERSION,))

    def as_one(self, modules: Iterable[str]) -> str:
        """A file of PTX may have only one header."""
        return "".join(
            text.partition(_END_OF_HEADER)[2].replace("$L__BB0_", f"$L__BB{i}_") if i else text
            for i, text in enumerate(modules)
        )


class _Printer(GpuPrinter):
    family = "cuda"
    stack = 0
    group_id = "llvm.nvvm.read.ptx.sreg.ctaid.x"
    thread_id = "llvm.nvvm.read.ptx.sreg.tid.x"
    quick_exp2 = "nvvm.ex2.approx.ftz.f32"

    def _preamble(self) -> list[str]:
        # The launch gives the size, since a declared one cannot exceed 48 KiB.
        shared = f"@{self._name}_shared = external addrspace(3) global [0 x i8], align {BANK_ROW}"
        return [f'target triple = "{_TRIPLE}"', *[shared] * bool(self._shared_bytes), _NO_UNROLLING]

    def _definition(self, formals: str) -> str:
        attributes = f'convergent nounwind "no-builtins" "nvvm.reqntid"="{self._threads}"'
        if self._kernel.kind in ("gemm", "attention"):  # Or `ptxas` spills, to fit more workgroups.
            attributes += ' "nvvm.minctasm"="1"'
        return f"define ptx_kernel void @{self._name}({formals}) {attributes}"

    def _statement(self, statement: ir.Statement) -> Typed | None:
        match statement:
            case ir.Copy():
                self._copy(statement)
            case ir.ReadMatrices(index, buffer, _, result):
                name = "llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16"
                words = self._call_for_four(i32, name, [self._pointer(buffer, index)])
                return self.reinterpret(words, result.dtype)
            case ir.Commit():
                self.do("call void @llvm.nvvm.cp.async.commit.group()")
            case ir.Wait(pending):
                self.do(f"call void @llvm.nvvm.cp.async.wait.group(i32 {pending})")
            case _:
                return super()._statement(statement)
        return None

    def _loop(self, variable: Var, body: list[ir.Statement]) -> None:
        """A loop over tiles is unrolled enough: `ptxas` would copy its body many times over."""
        super()._loop(variable, body)
        if any(isinstance(x, ir.Barrier | ir.Copy) for x in ir.statements(body)):
            repeat = max(i for i, line in enumerate(self.lines) if line.startswith("  br i1"))
            self.lines[repeat] += ", !llvm.loop !0"

    def _write(self, buffer: Buffer, index: Index, valid: Typed | None, value: Typed) -> None:
        if valid:  # LLVM would move a whole sum into the branch, and keep all its factors for it.
            for element in self.elements(value):
                self.do(f"call void (...) @llvm.fake.use({element})")
        super()._write(buffer, index, valid, value)

    def _copy(self, copy: ir.Copy) -> None:
        size = copy.lanes * copy.buffer.dtype.itemsize
        # Tiles are read once, so they bypass the first-level cache. Only 16 bytes at a time can.
        name = f"llvm.nvvm.cp.async.{'cg' if size == 16 else 'ca'}.shared.global.{size}"
        operands = [self._pointer(copy.into, copy.place), self._pointer(copy.buffer, copy.index)]
        assert operands[0].startswith(SHARED)
        if valid := self._condition(copy.mask):
            # It reads this many bytes of the source, and fills up with zeros.
            read = self.select(valid, *(literal(const(count, i32)) for count in (size, 0)))
            name, operands = f"{name}.s", [*operands, str(read)]
        self.do(f"call void @{name}({', '.join(operands)})")

    def cast(self, x: Typed, dtype: DType) -> Typed:
        return self.in_pairs(self._to_bfloat16, x) if dtype == bf16 else super().cast(x, dtype)

    def _to_bfloat16(self, pair: Typed) -> Typed:
        low, high = self.elements(pair)
        both = self.assign(f"call <2 x bfloat> @llvm.nvvm.ff2bf16x2.rn({high}, {low})")
        return self.value(f"bitcast <2 x bfloat> {both} to <2 x i16>", bf16, 2)

    def _from_float8(self, pair: Typed) -> Typed:
        name = f"llvm.nvvm.{_FLOAT8[pair.dtype]}x2.to.f16x2.rn"
        halves = self.assign(f"call <2 x half> @{name}({self.reinterpret(pair, u16)})")
        return self.value(f"fpext <2 x half> {halves} to <2 x float>", f32, 2)

    def _barrier(self) -> None:
        self.do("call void @llvm.nvvm.barrier.cta.sync.aligned.all(i32 0)")

    def _exchange(self, word: Typed, distance: int) -> Typed:
        members = literal(const((1 << min(self._threads, _WAVE)) - 1, u32))
        operands = f"{members}, {word}, i32 {distance}, i32 {_WAVE - 1}"
        return self.value(f"call i32 @llvm.nvvm.shfl.sync.bfly.i32({operands})", i32)

    def _matrix_product(
        self, instruction: MatrixInstruction, a: Typed, b: Typed, c: Typed
    ) -> Typed:
        shape = f"m{instruction.m}n{instruction.n}k{instruction.k}"
        name = f"llvm.nvvm.mma.{shape}.row.col.{_MMA_TYPES[a.dtype, b.dtype]}"
        operands = [*self._fragment(a), *self._fragment(b), *map(str, self.elements(c))]
        return self._call_for_four(f32, name, operands)

    def _call_for_four(self, dtype: DType, name: str, operands: Sequence[str]) -> Typed:
        """Call an intrinsic of the whole wave, and make its four results a vector.

        LLVM does not itself declare `mma` convergent, which keeps it out of divergent branches.
        """
        kind = f"{{{', '.join([element_type(dtype)] * 4)}}}"
        result = self.assign(f"call {kind} @{name}({', '.join(operands)}) convergent")
        return self.vector(
            [self.value(f"extractvalue {kind} {result}, {i}", dtype) for i in range(4)]
        )

    def _fragment(self, x: Typed) -> list[str]:
        """An operand of `mma`, as the 32-bit registers that the intrinsic takes."""
        if x.dtype == f32:  # The instruction itself would drop the low bits, and not round.
            rounded = (f"call i32 @llvm.nvvm.f2tf32.rna({element})" for element in self.elements(x))
            return [f"i32 {self.assign(call)}" for call in rounded]
        kind = "<2 x half>" if x.dtype == f16 else "i32"
        words = self.elements(self.reinterpret(x, i32))
        return [f"{kind} {self.assign(f'bitcast {word} to {kind}')}" for word in words]
