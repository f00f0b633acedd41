"""The vendors' assemblers, and what they report of each kernel."""

import re
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import stridewise as sw

_NVIDIA = Path(sysconfig.get_path("platlib"), "nvidia/cu13")
"""Where NVIDIA's wheels put the toolkit, off the PATH."""
CHIPS = ["cuda:sm_80", "cuda:sm_90", "amdgpu:gfx90a", "amdgpu:gfx942", "amdgpu:gfx950"]
MATRIX_PRODUCT = r"[HQ]MMA|v_mfma"
_BRANCH = r"BRA.*\((\.L_x_\d+)\)|s_c?branch\w* (L\d+)"
_LABEL = r"^(\.L_x_\d+):|<(L\d+)>:"


class Built(NamedTuple):
    """One kernel in machine code."""

    registers: int
    spilled_bytes: int
    """With all else that a thread keeps in memory."""
    assembly: str

    @property
    def main_loop(self) -> str:
        """The longest run of code that has matrix instructions and ends in a jump to its start."""
        starts = {x[x.lastindex]: x.end() for x in re.finditer(_LABEL, self.assembly, re.M)}
        jumps = re.finditer(_BRANCH, self.assembly)
        loops = (self.assembly[starts[x[x.lastindex]] : x.end()] for x in jumps)
        return max((x for x in loops if re.search(MATRIX_PRODUCT, x)), key=len)


class Toolkits:
    def __init__(self, tool: Callable[[str], str]) -> None:
        self._tool = tool

    def _find(self, name: str) -> Path:
        return path if (path := _NVIDIA / "bin" / name).exists() else Path(self._tool(name))

    def run(self, name: str, *arguments: object) -> str:
        """What the program prints. It must not fail, or warn."""
        done = subprocess.run([self._find(name), *arguments], capture_output=True, text=True)
        assert not done.returncode and "warning" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    def cuda_header(self) -> str:
        return (self._find("ptxas").parents[1] / "include/cuda.h").read_text()

    def build(self, compiled: sw.Compiled, disassemble: bool = True) -> dict[str, Built]:
        """Every kernel, by name. NVIDIA's go through ptxas, and AMD's through LLVM and ld.lld."""
        found: dict[str, Built] = {}
        with tempfile.TemporaryDirectory() as folder:
            for part in (x for x in compiled.executable.walk() if x.source):
                how = self._for_amd if part.run.binaries.is_for_rocm else self._for_nvidia
                found |= how(part, Path(folder), disassemble)
        assert found.keys() == {kernel.name for kernel in compiled.report.kernels}
        return found

    def _for_nvidia(self, part, folder: Path, disassemble: bool) -> dict[str, Built]:
        (source := folder / "all.ptx").write_text(part.source)
        binary = folder / "all.cubin"
        log = self.run("ptxas", "-v", f"-arch={part.run.plan.code.chip}", source, "-o", binary)
        listing = self.run("nvdisasm", "-c", binary) if disassemble else ""
        sections = re.split(r"^\.text\.(\w+):$", listing, flags=re.M)
        code = dict(zip(sections[1::2], sections[2::2]))
        pattern = r"entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers"
        return {
            name: Built(int(registers), int(stack), code.get(name, ""))
            for name, stack, registers in re.findall(pattern, log, re.S)
        }

    def _for_amd(self, part, folder: Path, disassemble: bool) -> dict[str, Built]:
        self._tool("ld.lld-22")
        functions, found = part.run.plan.code.functions, {}
        for function, image in zip(functions, part.run.binaries.images(functions)):
            (path := folder / "kernel.hsaco").write_bytes(image)
            notes = dict(
                re.findall(r"(?m)\.(\w+): +(\d+)$", self.run("llvm-readelf-22", "-n", path))
            )
            spills = 4 * (int(notes["vgpr_spill_count"]) + int(notes["sgpr_spill_count"]))
            options = "-d", "--symbolize-operands", path
            found[function.name] = Built(
                int(notes["vgpr_count"]),
                max(spills, int(notes["private_segment_fixed_size"])),
                self.run("llvm-objdump-22", *options) if disassemble else "",
            )
        return found
