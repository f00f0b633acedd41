"""The runner of a GPU's plan. A plan holds all that its runner needs, so no compiler is asked."""

from __future__ import annotations

from stridewise.runtime.gpu.code import GpuCode
from stridewise.runtime.gpu.cuda import Ptx
from stridewise.runtime.gpu.hip import CodeObjects
from stridewise.runtime.gpu.launcher import Launcher
from stridewise.runtime.gpu.webgpu import WebGpuRunner
from stridewise.runtime.plan import Plan


def runner_for(plan: Plan[GpuCode]) -> WebGpuRunner | Launcher:
    if plan.code.family == "webgpu":
        return WebGpuRunner(plan)
    binaries = Ptx if plan.code.family == "cuda" else CodeObjects
    return Launcher(plan, binaries(plan.code.chip))
