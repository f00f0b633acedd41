"""Schedules: each turns a nest into a kernel, with tile sizes taken from the chip's description."""

from stridewise.ir.fused import Attend, find
from stridewise.kernel.ir import Kernel
from stridewise.kernel.stepping import step_indices
from stridewise.passes.nests import Nest
from stridewise.schedules.attention import schedule_attention
from stridewise.schedules.chip import Chip
from stridewise.schedules.gemm import as_gemm, schedule_gemm
from stridewise.schedules.loops import schedule_loops


def schedule(nest: Nest, chip: Chip) -> Kernel:
    if find(Attend, nest.value):
        kernel = schedule_attention(nest, chip)
    elif product := as_gemm(nest):
        kernel = schedule_gemm(nest, product, chip)
    else:
        kernel = schedule_loops(nest, chip)
    return step_indices(kernel)
