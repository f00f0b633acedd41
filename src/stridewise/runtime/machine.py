"""What a piece of machine code needs, and whether this machine has it."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Machine:
    architecture: str
    features: tuple[str, ...] = ()

    @property
    def triple(self) -> str:
        if self.architecture != host()[0]:
            return f"{self.architecture}-unknown-linux-gnu"
        # The loader wants ELF objects on Windows too.
        return str(llvm.get_process_triple()) + "-elf" * (sys.platform == "win32")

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
    try:
        features |= {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:
        pass  # Not every system can tell. The architecture's baseline still runs.
    return architecture, llvm.get_host_cpu_name(), frozenset(features)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
