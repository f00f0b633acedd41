"""The CPUs that code can be built for. LLVM aborts on names it does not know, so these are all."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path

from stridewise.errors import UnsupportedError
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.schedules.cpu.chip import Chip


@dataclass(frozen=True)
class Cpu:
    machine: Machine
    tuning: str
    """LLVM's name for the pipeline to schedule instructions for."""
    chip: Chip
    has_64_bits = True


@dataclass(frozen=True)
class _Level:
    architecture: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int


_SSE2 = _Level("x86_64", ("sse2",), 16, 16)
_AVX2 = _Level("x86_64", ("avx2", "fma", "f16c", "bmi", "bmi2"), 32, 16)
_AVX512 = _Level("x86_64", (*_AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"), 64, 32)
_AVX512_BF16 = replace(_AVX512, features=(*_AVX512.features, "avx512bf16"))
_NEON = _Level("aarch64", ("neon",), 16, 32)

_NAMED = {  # The level, and the KiB of first- and second-level cache for a core.
    "x86-64": (_SSE2, 32, 256),
    "haswell": (_AVX2, 32, 256),
    "skylake": (_AVX2, 32, 256),
    "alderlake": (_AVX2, 48, 1280),
    "skylake-avx512": (_AVX512, 32, 1024),
    "cascadelake": (_AVX512, 32, 1024),
    "icelake-server": (_AVX512, 48, 1280),
    "sapphirerapids": (_AVX512_BF16, 48, 2048),
    "znver2": (_AVX2, 32, 512),
    "znver3": (_AVX2, 32, 512),
    "znver4": (_AVX512_BF16, 32, 1024),
    "znver5": (_AVX512_BF16, 48, 1024),
    "cortex-a72": (_NEON, 32, 512),
    "neoverse-n1": (_NEON, 64, 1024),
    "neoverse-v1": (_NEON, 64, 1024),
    "neoverse-v2": (_NEON, 64, 1024),
    "apple-m1": (_NEON, 128, 3072),
}


def find_cpu(name: str | None) -> Cpu:
    """The CPU called `name`, or this machine's."""
    if name is None:
        return _this_cpu()
    if name not in _NAMED:
        raise UnsupportedError(
            f"There is no chip called {name!r}. Choose from: {', '.join(_NAMED)}."
        )
    return _describe(name, *_NAMED[name])


def _describe(tuning: str, level: _Level, l1_kib: int, l2_kib: int) -> Cpu:
    chip = Chip(
        level.vector_bytes,
        level.registers,
        l1_kib << 10,
        l2_kib << 10,
        bfloat16_pairs=level is _AVX512_BF16,
        half_floats=level is not _SSE2,
    )
    return Cpu(Machine(level.architecture, level.features), tuning, chip)


@functools.cache
def _this_cpu() -> Cpu:
    architecture, name, _ = host()
    for level in (_AVX512_BF16, _AVX512, _AVX2, _SSE2, _NEON):
        if not Machine(level.architecture, level.features).missing_here():
            _, l1, l2 = _NAMED.get(name, (level, 32, 512))
            return _describe(name, level, _cache_kib(0) or l1, _cache_kib(2) or l2)
    raise UnsupportedError(f"Stridewise builds for x86-64 and AArch64, not for {architecture}.")


def _cache_kib(index: int) -> int | None:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
        return int(size.strip().removesuffix("K"))
    except (OSError, ValueError):
        return None
