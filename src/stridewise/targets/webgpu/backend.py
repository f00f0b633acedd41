"""The WebGPU target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from stridewise.coords import Index
from stridewise.ir.nests import Launch
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.ir import Kernel
from stridewise.runtime.gpu.plan import Plan
from stridewise.runtime.gpu.shaders import Shader, module
from stridewise.runtime.gpu.webgpu import WebGpuRunner
from stridewise.targets.gpu.build import Backend
from stridewise.targets.webgpu.bundles import within_bindings
from stridewise.targets.webgpu.printer import print_kernel


@dataclass(frozen=True)
class WebGpu(Backend):
    chip: Gpu
    has_64_bits = False

    def legalize(self, launch: Launch) -> list[Launch]:
        return within_bindings(launch)

    def print_kernel(self, kernel: Kernel, name: str, sizes: Sequence[Index]) -> Shader:
        return print_kernel(kernel, name, sizes)

    def finish(self, plan: Plan) -> tuple[WebGpuRunner, str]:
        return WebGpuRunner(plan), module(cast(list[Shader], plan.functions))
