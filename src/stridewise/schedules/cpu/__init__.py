"""Schedules: each turns a nest into a kernel, with tile sizes taken from the chip's description."""

from stridewise.ir.nests import Nest
from stridewise.ir.stages import ArgSort, Attend, Fold, Scattered, find
from stridewise.kernel.ir import Kernel
from stridewise.kernel.stepping import step_indices
from stridewise.schedules.cpu.attention import schedule_attention
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.gemm import schedule_gemm
from stridewise.schedules.cpu.gemm_config import as_gemm, configure_gemm
from stridewise.schedules.cpu.loops import schedule_loops
from stridewise.schedules.cpu.ordered import schedule_fold, schedule_scatter, schedule_sort
from stridewise.schedules.cpu.transpose import as_transpose, schedule_transpose
from stridewise.schedules.cpu.variant import Variant
from stridewise.schedules.cpu.winograd import as_winograd, schedule_winograd


def schedule(nest: Nest, chip: Chip, fast_algorithms: bool, variant: Variant) -> Kernel:
    if find(Attend, nest.value):
        kernel = schedule_attention(nest, chip)
    elif isinstance(nest.value, ArgSort):
        kernel = schedule_sort(nest, nest.value)
    elif isinstance(nest.value, Scattered):
        kernel = schedule_scatter(nest, nest.value, chip)
    elif isinstance(nest.value, Fold):
        kernel = schedule_fold(nest, nest.value, chip)
    elif contraction := as_gemm(nest):
        if fast_algorithms and (winograd := as_winograd(nest, contraction, chip, variant)):
            kernel = schedule_winograd(winograd)
        else:
            config = configure_gemm(nest, contraction, chip, fast_algorithms, variant)
            kernel = schedule_gemm(nest, config, chip)
    elif axes := as_transpose(nest, chip):
        kernel = schedule_transpose(nest, *axes, chip)
    else:
        kernel = schedule_loops(nest, chip)
    return step_indices(kernel)
