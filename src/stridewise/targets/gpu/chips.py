"""The GPUs that code can be built for, and the options that a target's name can carry."""

from __future__ import annotations

import itertools
from collections.abc import Set
from dataclasses import replace

from stridewise.dtypes import DType, bf16, e4m3fn, e4m3fnuz, e5m2, e5m2fnuz, f16, f32
from stridewise.errors import UnsupportedError
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.matrix import mfma, mma
from stridewise.runtime.gpu.installed import best_chip

_PIPELINE_STAGES = (1, 2, 3, 4)


def _nvidia(name: str, processors: int, *float8: DType, truncates_sums: bool = False) -> Gpu:
    pairs = itertools.product(float8, repeat=2)
    low_precision = (replace(mma(*pair), truncates_sums=truncates_sums) for pair in pairs)
    return Gpu(
        family="cuda",
        name=name,
        wave=32,
        threads=1024,
        shared_bytes=96 << 10,  # What every chip from sm_80 on grants: PTX also runs on later ones.
        registers=208,
        processors=processors,
        pipeline_stages=3,
        matrices=(mma(f16, f16), mma(bf16, bf16), *low_precision),
        matrix_cycles=8,
        copies_asynchronously=True,
        reads_matrices=True,
        has_exp2=True,
    )


def _amd(
    name: str,
    processors: int,
    matrix_cycles: int,
    *float8: DType,
    half_k: int = 16,
    shared_bytes: int = 64 << 10,
) -> Gpu:
    """The FP8 instructions have one name on all chips, and each reads them as its own `float8`."""
    halves = (mfma(x, x, half_k) for x in (f16, bf16))
    low_precision = (mfma(a, b, 32) for a in float8 for b in float8)
    return Gpu(
        family="amdgpu",
        name=name,
        wave=64,
        threads=1024,
        shared_bytes=shared_bytes,
        registers=176,
        processors=processors,
        pipeline_stages=2,
        matrices=(mfma(f32, f32, 4), *halves, *low_precision),
        matrix_cycles=matrix_cycles,
        has_exp2=True,
    )


_WEBGPU = Gpu(  # The standard's default limits, and the loop budget of Mesa's lavapipe.
    family="webgpu",
    name="webgpu",
    wave=1,
    threads=256,
    shared_bytes=16 << 10,
    registers=80,
    processors=16,
    pipeline_stages=2,
    loop_budget=65_535,
)

_GPUS = {
    gpu.name: gpu
    for gpu in (
        _WEBGPU,
        _nvidia("sm_80", 108),
        _nvidia("sm_86", 82),
        _nvidia("sm_89", 128, e4m3fn, e5m2, truncates_sums=True),
        _nvidia("sm_90", 132, e4m3fn, e5m2),  # Here `ptxas` makes f16 instructions of FP8's.
        _amd("gfx90a", 104, 32),
        _amd("gfx942", 304, 16, e4m3fnuz, e5m2fnuz),
        # This is half of its LDS, since the cost model counts on room for two workgroups.
        _amd("gfx950", 256, 16, e4m3fn, e5m2, half_k=32, shared_bytes=80 << 10),
    )
}


def find_gpu(target: str) -> Gpu:
    """The chip that a target such as `"cuda:sm_90+tf32+depth4"` names.

    The default is this machine's chip, or the family's oldest if it has none.
    """
    family, colon, rest = target.partition(":")
    chips = {name: gpu for name, gpu in _GPUS.items() if gpu.family == family}
    if not chips:
        raise UnsupportedError(f'{target!r} is no GPU target. Use "webgpu", "cuda" or "amdgpu".')
    words = rest.split("+") if colon else []
    name = words.pop(0) if words and words[0] in chips else best_chip(family, chips)
    gpu = chips[name or next(iter(chips))]
    stages = {f"depth{count}": count for count in _PIPELINE_STAGES}
    for word in words:
        if word in stages:
            gpu = replace(gpu, pipeline_stages=stages[word])
        elif word == "tf32" and family == "cuda":
            gpu = replace(gpu, matrices=(*gpu.matrices, mma(f32, f32)))
        else:
            options = ", ".join(["tf32", *stages] if family == "cuda" else stages)
            raise UnsupportedError(
                f"There is no chip or option {word!r} in the target {target!r}. After the colon "
                f'comes a chip ({", ".join(chips)}), options ({options}), or both, joined by "+".'
            )
    return gpu


def can_stand_in(chip: str, target: str, dtypes: Set[DType]) -> bool:
    """Whether code for `chip` runs where `target` does, with no instruction for `dtypes` missed.

    PTX runs on later chips, whose driver compiles it for them. AMD's code runs only on its own.
    """
    built, best = _GPUS[chip], _GPUS[find_gpu(target).name]
    if built.family != "cuda":
        return built == best
    missed = {x.a.dtype for x in best.matrices} - {x.a.dtype for x in built.matrices}
    return [*_GPUS].index(chip) <= [*_GPUS].index(best.name) and missed.isdisjoint(dtypes)
