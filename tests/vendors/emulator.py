"""The LLVM IR that is printed for a GPU, retargeted to the host and run by `emulator.c`."""

import ctypes
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from stridewise.runtime.llvm.codegen import build_objects
from stridewise.runtime.llvm.library import Library
from stridewise.targets.cpu.chips import find_cpu

INTRINSICS = {
    r"nvvm.read.ptx.sreg.ctaid.x|amdgcn.workgroup.id.x": "group_id",
    r"nvvm.read.ptx.sreg.tid.x|amdgcn.workitem.id.x": "thread_id",
    r"nvvm.barrier.cta.sync.aligned.all|amdgcn.s.barrier": "barrier",
    r"nvvm.cp.async.(cg.shared.global.16|ca.shared.global.(4|8|16))(.s)?": "copy_async",
    r"nvvm.cp.async.commit.group": "commit_group",
    r"nvvm.cp.async.wait.group": "wait_group",
    r"nvvm.shfl.sync.bfly.i32": "shuffle_butterfly",
    r"nvvm.ldmatrix.sync.aligned.m8n8.x4.b16": "load_matrices",
    r"nvvm.ex2.approx.ftz.f32|amdgcn.exp2.f32": "quick_exp2",
    r"nvvm.ff2bf16x2.rn": "round_to_bfloat16s",
    r"nvvm.(e4m3|e5m2)x2.to.f16x2.rn": "widen_to_halves",
    r"amdgcn.cvt.pk.f32.(fp8|bf8)": "widen_to_floats",
    r"nvvm.f2tf32.rna": "round_to_tf32",
    r"nvvm.mma.m16n8k(8.row.col.tf32|16.row.col.(f32.f32|bf16))": "mma",
    r"nvvm.mma.m16n8k32.row.col.f32(.e4m3|.e5m2){2}.f32": "mma",
    r"amdgcn.make.buffer.rsrc": "make_descriptor",
    r"amdgcn.raw.ptr.buffer.load": "buffer_load",
    r"amdgcn.raw.ptr.buffer.store": "buffer_store",
    r"amdgcn.ds.bpermute": "backward_permute",
    r"amdgcn.sched.barrier": "nothing",
    r"amdgcn.mfma.f32.16x16x(4f32|16f16|16bf16.1k|32.b?f16|32(.fp8|.bf8){2})": "mfma",
}
TYPE = r"(?:<\d+ x \w+>|\{[^}]*\}|\w+)"
CALL = re.compile(rf"call (?:range\(.*?\) )?({TYPE}) @llvm\.((?:nvvm|amdgcn)\.[\w.]+)\((.*)\)")
ACCESS = re.compile(
    rf"^  (?:%\S+ = load|store) ({TYPE}).*, ptr addrspace\(([13])\) (\S+), align (\d+)$", re.M
)


class Fault(AssertionError):
    """A kernel broke one of the hardware's rules."""


def build_library(compiler: str, source: Path, result: Path, *options: str) -> ctypes.CDLL:
    command = [compiler, "-O1", "-shared", "-fPIC", source, "-o", result, "-lm", *options]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(result))


class Emulator:
    def __init__(self, compiler: str, folder: Path) -> None:
        source = Path(__file__).with_suffix(".c")
        self._library = library = build_library(compiler, source, folder / "emulator.so")
        pointer, number = ctypes.c_void_p, ctypes.c_int
        library.run.argtypes = pointer, pointer, *[number] * 4, pointer, number, ctypes.c_char_p
        library.run.restype = ctypes.c_char_p
        for name in {*INTRINSICS.values(), "check_global", "check_shared", "emulated_shared"}:
            llvm.add_symbol(f"gpu.{name}", ctypes.cast(getattr(library, name), pointer).value)

    def run(
        self,
        kernel: "Kernel",
        arguments: Sequence[int],
        groups: int,
        added_shared_bytes: int,
        memory: Sequence[tuple[int, int]],
        chip: str,
    ) -> None:
        """`memory` has the address and the size of all that the kernel may touch.

        `chip` is the GPU that runs it, which decides what the bytes of FP8 mean.
        """
        words, ranges = np.array(arguments, np.int64), np.array(memory, np.int64)
        shape = groups, kernel.threads, kernel.wave, kernel.shared_bytes + added_shared_bytes
        why = self._library.run(
            kernel.address,
            words.ctypes.data,
            *shape,
            ranges.ctypes.data,
            len(ranges),
            chip.encode(),
        )
        if why:
            raise Fault(f"{kernel.name}: {why.decode()}")


class Kernel:
    """What a module says of its kernel, and the kernel as host code."""

    def __init__(self, text: str) -> None:
        vendor, self.name, formals = re.search(
            r"(\w+)_kernel void @(\w+)\((.*)\) \w", text
        ).groups()
        self.wave = {"ptx": 32, "amdgpu": 64}[vendor]
        self.parameters = [formal.split()[0] for formal in formals.split(", ")]
        self.threads = int(re.search(r'(?:reqntid|work-group-size)"="(\d+)', text)[1])
        declared = re.search(r"addrspace\(3\) global \[(\d+) x i8\]", text)
        self.shared_bytes = int(declared[1]) if declared else 0
        host = _retargeted(text) + _entry(self.name, self.parameters)
        self._library = Library(build_objects([host], find_cpu(None).machine))
        self.address = self._library.address("entry")


def _retargeted(text: str) -> str:
    """Only intrinsics and address spaces change, and each access is checked first."""
    text = ACCESS.sub(_checked, text)
    text = re.sub(r"^(target |!|@\w+_shared =|  fence ).*\n", "", text, flags=re.M)
    text = re.sub(r"@\w+_shared\b", "@gpu.emulated_shared", text)
    text = text.replace("ptr addrspace(8)", "i128").replace("x bfloat>", "x i16>")
    text = re.sub(r",? addrspace\(\d\)|\b(ptx|amdgpu)_kernel |, !llvm.loop !0", "", text)
    text = text.replace("addrspacecast", "bitcast")
    adapters: dict[tuple[str, ...], str] = {}

    def adapted(call: re.Match[str]) -> str:
        result, name, operands = call.groups()
        key = result, name, *re.findall(rf"(?:^|, )({TYPE}) ", operands)
        return f"call {result} @{adapters.setdefault(key, f'adapter{len(adapters)}')}({operands})"

    lines = [
        CALL.sub(adapted, text),
        "@gpu.emulated_shared = external global [0 x i8]",
        *(f"declare void @gpu.check_{space}(ptr, i32, i32)" for space in ("global", "shared")),
        *(f"declare void @gpu.{x}(ptr, ptr, ptr, i32)" for x in sorted({*INTRINSICS.values()})),
        *(_adapter(adapter, *key) for key, adapter in adapters.items()),
    ]
    return "\n".join(lines)


def _size(kind: str) -> str:
    return f"i32 ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i32)"


def _checked(access: re.Match[str]) -> str:
    kind, space, address, alignment = access.groups()
    check = "check_global" if space == "1" else "check_shared"
    return f"  call void @gpu.{check}(ptr {address}, {_size(kind)}, i32 {alignment})\n{access[0]}"


def _adapter(adapter: str, result: str, name: str, *kinds: str) -> str:
    """A function of an intrinsic's type, which hands its operands over in slots of 16 bytes."""
    (function,) = (f for pattern, f in INTRINSICS.items() if re.fullmatch(pattern, name))
    size = _size(next((kind for kind in (result, *kinds) if kind != "void"), "i8"))
    formals = ", ".join(f"{kind} %x{i}" for i, kind in enumerate(kinds))
    lines = [
        f'@{adapter}.name = internal constant [{len(name) + 1} x i8] c"{name}\\00"',
        f"define internal {result} @{adapter}({formals}) noinline {{",
        f"%slots = alloca [{len(kinds)} x i128], align 16",
        "%result = alloca i128, align 16",
    ]
    for i, kind in enumerate(kinds):
        lines += (
            f"%s{i} = getelementptr i128, ptr %slots, i32 {i}",
            f"store {kind} %x{i}, ptr %s{i}",
        )
    lines.append(f"call void @gpu.{function}(ptr %slots, ptr %result, ptr @{adapter}.name, {size})")
    if result == "void":
        return "\n".join([*lines, "ret void }\n"])
    return "\n".join([*lines, f"%y = load {result}, ptr %result", f"ret {result} %y }}\n"])


def _entry(name: str, kinds: Sequence[str]) -> str:
    lines = ["define void @entry(ptr %words) {"]
    for i, kind in enumerate(kinds):
        lines += (
            f"%p{i} = getelementptr i64, ptr %words, i32 {i}",
            f"%x{i} = load {kind}, ptr %p{i}",
        )
    operands = ", ".join(f"{kind} %x{i}" for i, kind in enumerate(kinds))
    return "\n".join([*lines, f"call void @{name}({operands}) noinline", "ret void }\n"])
