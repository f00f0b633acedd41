"""GPU schedules: each turns a nest into a kernel, with sizes taken from the chip's description."""

from stridewise.ir.nests import Nest
from stridewise.ir.stages import Attend, Fold, InclusiveScan, Merging, Scattered, find
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.gpu.hoisting import hoist_divisions
from stridewise.kernel.gpu.pipelining import pipeline_loops
from stridewise.kernel.ir import Kernel
from stridewise.kernel.stepping import step_indices
from stridewise.schedules.gpu.attention import schedule_attention
from stridewise.schedules.gpu.gemm import as_gpu_gemm, schedule_gemm
from stridewise.schedules.gpu.loops import schedule_loops
from stridewise.schedules.gpu.ordered import (
    schedule_fold,
    schedule_merge,
    schedule_scan,
    schedule_scatter,
)
from stridewise.support.debug_hooks import compiler_pass


def schedule(nest: Nest, gpu: Gpu) -> Kernel:
    kernel = apply_schedule(nest, gpu)
    kernel = pipeline_loops(kernel)
    kernel = hoist_divisions(kernel)
    return step_indices(kernel)


@compiler_pass
def apply_schedule(nest: Nest, gpu: Gpu) -> Kernel:
    if find(Attend, nest.value):
        return schedule_attention(nest, gpu)
    if isinstance(nest.value, InclusiveScan):
        return schedule_scan(nest, nest.value, gpu)
    if isinstance(nest.value, Merging):
        return schedule_merge(nest, nest.value, gpu)
    if isinstance(nest.value, Scattered):
        return schedule_scatter(nest, nest.value, gpu)
    if isinstance(nest.value, Fold):
        return schedule_fold(nest, nest.value, gpu)
    if contraction := as_gpu_gemm(nest, gpu):
        return schedule_gemm(nest, contraction, gpu)
    return schedule_loops(nest, gpu)
