"""The CPUs that code can be built for. LLVM aborts on names it does not know, so these are all."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from stridewise.errors import UnsupportedError
from stridewise.runtime.cpu.cores import performance_caches
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.schedules.cpu.chip import AVX2, AVX512, NEON, SSE2, Chip, VectorUnit


@dataclass(frozen=True)
class Cpu:
    machine: Machine
    """What the code requires of the machine that runs it."""
    tuning: str
    """LLVM's name for the pipeline to schedule instructions for."""
    chip: Chip


def _chip(unit: VectorUnit, l1_kib: int, l2_kib: int, *more_features: str) -> Chip:
    return Chip(frozenset((*unit.features, *more_features)), l1_kib << 10, l2_kib << 10)


_AMX = ("amx-tile", "amx-int8", "amx-bf16")
_NAMED = {
    "x86-64": _chip(SSE2, 32, 256),
    "haswell": _chip(AVX2, 32, 256),
    "skylake": _chip(AVX2, 32, 256),
    "alderlake": _chip(AVX2, 48, 1280, "avxvnni"),
    "skylake-avx512": _chip(AVX512, 32, 1024),
    "cascadelake": _chip(AVX512, 32, 1024, "avx512vnni"),
    "icelake-server": _chip(AVX512, 48, 1280, "avx512vnni"),
    "sapphirerapids": _chip(AVX512, 48, 2048, "avx512vnni", "avx512bf16", "avxvnni", *_AMX),
    "znver2": _chip(AVX2, 32, 512),
    "znver3": _chip(AVX2, 32, 512),
    "znver4": _chip(AVX512, 32, 1024, "avx512vnni", "avx512bf16"),
    "znver5": _chip(AVX512, 48, 1024, "avx512vnni", "avx512bf16", "avxvnni"),
    "cortex-a72": _chip(NEON, 32, 512),
    "neoverse-n1": _chip(NEON, 64, 1024, "dotprod"),
    "neoverse-v1": _chip(NEON, 64, 1024, "dotprod", "i8mm", "bf16"),
    "neoverse-v2": _chip(NEON, 64, 1024, "dotprod", "i8mm", "bf16"),
    "apple-m1": _chip(NEON, 128, 3072, "dotprod"),
    "apple-m2": _chip(NEON, 128, 4096, "dotprod", "i8mm", "bf16"),
}
_SLOW = {
    "vdpbf16ps": ("cooperlake", "sapphirerapids", "emeraldrapids", "graniterapids"),
    "bfmmla": ("apple",),
}
"""For each instruction, how the names begin of the CPUs that do no better with it than in f32."""
_UNLISTED = Chip(frozenset(), 32 << 10, 512 << 10)
"""The constants for a host that has no row above."""


def find_cpu(name: str | None) -> Cpu:
    """The CPU called `name`, or this machine's."""
    if name is None:
        return _this_cpu()
    if name not in _NAMED:
        raise UnsupportedError(
            f"There is no chip called {name!r}. Choose from: {', '.join(_NAMED)}."
        )
    return _cpu(name, _NAMED[name])


def other_chips_that_run_here() -> list[str]:
    """A name for each set of features that this machine has, other than its own."""
    names = {find_cpu(name).machine: name for name in reversed(_NAMED)}
    return [name for x, name in names.items() if not x.missing_here() and x != _this_cpu().machine]


def _cpu(name: str, chip: Chip) -> Cpu:
    chip = replace(chip, slow=tuple(x for x, names in _SLOW.items() if name.startswith(names)))
    return Cpu(Machine(chip.vector_unit.architecture, chip.used_features), name, chip)


@functools.cache
def _this_cpu() -> Cpu:
    """The features are those detected: a virtual machine may hide some that its model has."""
    architecture, name, features = host()
    if architecture not in ("x86_64", "aarch64"):
        raise UnsupportedError(f"Stridewise builds for x86-64 and AArch64, not for {architecture}.")
    model, caches = _NAMED.get(name, _UNLISTED), performance_caches()
    l1_bytes, l2_bytes = caches.l1_bytes or model.l1_bytes, caches.l2_bytes or model.l2_bytes
    return _cpu(name, replace(model, features=features, l1_bytes=l1_bytes, l2_bytes=l2_bytes))
