"""The families of targets, and what a name such as "cuda:sm_90" stands for."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from stridewise.errors import InputError, NarrowingError, UnsupportedError
from stridewise.kernel.gpu.chip import Gpu
from stridewise.narrowing.policies import KEEP, Narrow
from stridewise.targets.amdgpu import AmdGpu
from stridewise.targets.cpu.chips import Cpu, find_cpu
from stridewise.targets.cuda import Cuda
from stridewise.targets.gpu.build import Backend
from stridewise.targets.gpu.chips import find_gpu
from stridewise.targets.tosa.build import Tosa, find_tosa
from stridewise.targets.webgpu.backend import WebGpu

Target: TypeAlias = Cpu | Backend | Tosa

_GPUS: dict[str, Callable[[Gpu], Backend]] = {"webgpu": WebGpu, "cuda": Cuda, "amdgpu": AmdGpu}


def find_target(target: str) -> Target:
    family, colon, chip = str(target).partition(":")
    if family in _GPUS:
        return _GPUS[family](find_gpu(target))
    if family == "tosa":
        return find_tosa(chip if colon else None)
    if family != "cpu":
        families = ", ".join(f'"{name}"' for name in ("cpu", *_GPUS, "tosa"))
        raise UnsupportedError(
            f'There is no target {target!r}. Use one of {families}, or a chip: "cpu:haswell".'
        )
    return find_cpu(chip if colon else None)


def narrowing_for(target: str, asked: Narrow | None) -> Narrow:
    """The policies that were `asked` for, if the target allows them, or else those it needs."""
    has_64_bits = find_target(target).has_64_bits
    if asked is None:
        return KEEP if has_64_bits else Narrow()
    if not isinstance(asked, Narrow):
        raise InputError(f"narrow must be a stridewise.Narrow or None, not {asked!r}.")
    kept = [case for case, policy in vars(asked).items() if policy == "keep"]
    if kept and not has_64_bits:
        raise NarrowingError(
            f'The target "{target}" has no 64-bit types, so {kept[0]} cannot be "keep". '
            'Use "safe" or "force".'
        )
    return asked
