"""The WebGPU target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from stridewise.coords import Index
from stridewise.errors import Error
from stridewise.ir.nests import Launch
from stridewise.kernel.ir import Kernel
from stridewise.runtime.gpu.adapter import shared_device
from stridewise.runtime.gpu.code import GpuCode
from stridewise.runtime.gpu.shaders import Shader, module
from stridewise.runtime.gpu.webgpu import WebGpuRunner
from stridewise.runtime.plan import Plan
from stridewise.targets.gpu.target import GpuTarget
from stridewise.targets.webgpu.bundles import within_bindings
from stridewise.targets.webgpu.printer import print_kernel


class WebGpu(GpuTarget):
    has_64_bits = False

    def runs_in_software(self) -> bool:
        try:
            return shared_device().is_software
        except Error:  # There is no device at all.
            return False

    def legalize(self, launch: Launch) -> list[Launch]:
        return within_bindings(launch)

    def print_kernel(self, kernel: Kernel, name: str, sizes: Sequence[Index]) -> Shader:
        return print_kernel(kernel, name, sizes)

    def finish(self, plan: Plan[GpuCode]) -> tuple[WebGpuRunner, str]:
        return WebGpuRunner(plan), module(cast(Sequence[Shader], plan.code.functions))
