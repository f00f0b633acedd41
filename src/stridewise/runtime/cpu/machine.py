"""What a piece of machine code needs, and whether this machine has it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

from stridewise.runtime.cpu.topology import linux, macos

_ARM_FEATURES = {
    "dotprod": ("asimddp", "FEAT_DotProd"),
    "i8mm": ("i8mm", "FEAT_I8MM"),
    "bf16": ("bf16", "FEAT_BF16"),
}
"""LLVM's names, with Linux's and macOS's."""
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@dataclass(frozen=True)
class Machine:
    architecture: str
    features: tuple[str, ...] = ()

    @property
    def triple(self) -> str:
        if self.architecture != host()[0]:
            return f"{self.architecture}-unknown-linux-gnu"
        triple: str = llvm.get_process_triple()
        # The loader wants ELF objects on Windows too.
        return f"{triple}-elf" if sys.platform == "win32" else triple

    def missing_here(self) -> list[str]:
        architecture, _, features = host()
        if architecture != self.architecture:
            return [self.architecture]
        return [feature for feature in self.features if feature not in features]


@functools.cache
def host() -> tuple[str, str, frozenset[str]]:
    """This machine's architecture, LLVM's name for its CPU, and the features that it has."""
    architecture = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    features = {"aarch64": {"neon"}, "x86_64": {"sse2"}}.get(architecture, set())
    # Not every system can tell. The architecture's baseline still runs there.
    with contextlib.suppress(RuntimeError):
        features |= {name for name, present in llvm.get_host_cpu_features().items() if present}
    if architecture == "aarch64":
        features |= arm_features()
    if "amx-tile" in features and not may_use_tiles():
        features = {name for name in features if not name.startswith("amx")}
    return architecture, llvm.get_host_cpu_name(), frozenset(features)


def arm_features() -> set[str]:
    """Which of Arm's matrix instructions the system reports. LLVM does not look for them."""
    if sys.platform == "darwin":
        keys = {name: f"hw.optional.arm.{key}" for name, (_, key) in _ARM_FEATURES.items()}
        return {name for name, key in keys.items() if macos.number(key)}
    listed = linux.text("proc/cpuinfo").split()
    return {name for name, (word, _) in _ARM_FEATURES.items() if word in listed}


def may_use_tiles() -> bool:
    """Ask Linux for AMX's registers. Without its consent, their first use kills the process."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)
