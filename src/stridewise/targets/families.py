"""The families of targets, and what a name such as "cuda:sm_90" stands for."""

from __future__ import annotations

import pkgutil

from stridewise.errors import InputError, NarrowingError, UnsupportedError
from stridewise.narrowing.policies import KEEP, Narrow
from stridewise.targets.target import Target

FAMILIES = {
    "cpu": "cpu.target:CpuTarget",
    "webgpu": "webgpu.target:WebGpu",
    "cuda": "cuda:Cuda",
    "amdgpu": "amdgpu:AmdGpu",
    "tosa": "tosa.target:Tosa",
}
"""Each class is in this package, and is imported when it is first asked for."""


def family(name: str) -> type[Target]:
    kind: type[Target] = pkgutil.resolve_name(f"{__package__}.{FAMILIES[name]}")
    return kind


def find_target(target: str) -> Target:
    if (name := str(target).partition(":")[0]) not in FAMILIES:
        families = ", ".join(f'"{x}"' for x in FAMILIES)
        raise UnsupportedError(
            f'There is no target {target!r}. Use one of {families}, or a chip: "cpu:haswell".'
        )
    return family(name).named(str(target))


def check_compute(target: str, compute: str | None) -> None:
    if compute and compute not in find_target(target).compute_types:
        raise UnsupportedError(
            f'The target "{target}" has no compute="{compute}". '
            f'weights="{compute}" stores the matrices in that type, on every target.'
        )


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
