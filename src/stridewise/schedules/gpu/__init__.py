"""GPU schedules: each turns a nest into a kernel, with sizes taken from the chip's description."""

from stridewise.ir.nests import Nest
from stridewise.ir.stages import Attend, Fold, InclusiveScan, Merging, Scattered, find
from stridewise.kernel.gpu.chip import Gpu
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


def schedule(nest: Nest, gpu: Gpu) -> Kernel:
    if find(Attend, nest.value):
        kernel = schedule_attention(nest, gpu)
    elif isinstance(nest.value, InclusiveScan):
        kernel = schedule_scan(nest, nest.value, gpu)
    elif isinstance(nest.value, Merging):
        kernel = schedule_merge(nest, nest.value, gpu)
    elif isinstance(nest.value, Scattered):
        kernel = schedule_scatter(nest, nest.value, gpu)
    elif isinstance(nest.value, Fold):
        kernel = schedule_fold(nest, nest.value, gpu)
    elif contraction := as_gpu_gemm(nest, gpu):
        kernel = schedule_gemm(nest, contraction, gpu)
    else:
        kernel = schedule_loops(nest, gpu)
    return step_indices(kernel)
