"""Schedules: each turns a nest into a kernel, with tile sizes taken from the chip's description."""

from dataclasses import replace

from stridewise.ir.nests import Nest
from stridewise.ir.stages import (
    ArgSort,
    Attend,
    AttendToPart,
    Banded,
    Drawn,
    Fold,
    InclusiveScan,
    Ranked,
    Rounded,
    Scattered,
    Stores,
    find,
)
from stridewise.kernel.ir import Kernel
from stridewise.kernel.stepping import step_indices
from stridewise.schedules.cpu.attention import schedule_attention
from stridewise.schedules.cpu.attention.bands import schedule_bands
from stridewise.schedules.cpu.attention.parts import schedule_parts
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.columns import as_columns, schedule_columns
from stridewise.schedules.cpu.dots import as_dots, schedule_dots
from stridewise.schedules.cpu.draws import schedule_draws
from stridewise.schedules.cpu.folds import schedule_fold
from stridewise.schedules.cpu.gemm import schedule_gemm
from stridewise.schedules.cpu.gemm_config import as_gemm, configure_gemm
from stridewise.schedules.cpu.loops import cheap_axis, schedule_loops
from stridewise.schedules.cpu.rounding import schedule_rounding
from stridewise.schedules.cpu.rows import as_rows, schedule_rows
from stridewise.schedules.cpu.scans import is_row_scan, schedule_row_scan
from stridewise.schedules.cpu.scatters import schedule_scatter
from stridewise.schedules.cpu.slides import as_windows
from stridewise.schedules.cpu.sorting import schedule_sort
from stridewise.schedules.cpu.transpose import as_transpose, schedule_transpose
from stridewise.schedules.cpu.updates import schedule_updates
from stridewise.schedules.cpu.variant import Variant
from stridewise.schedules.cpu.windows import schedule_windows
from stridewise.schedules.cpu.winograd import as_winograd, schedule_winograd
from stridewise.support.debug_hooks import compiler_pass


def schedule(nest: Nest, chip: Chip, fast_algorithms: bool, variant: Variant) -> Kernel:
    return step_indices(apply_schedule(nest, chip, fast_algorithms, variant))


@compiler_pass
def apply_schedule(nest: Nest, chip: Chip, fast_algorithms: bool, variant: Variant) -> Kernel:
    if isinstance(nest.value, AttendToPart):
        return schedule_parts(nest, nest.value, chip)
    if find(Attend, nest.value):
        return schedule_attention(nest, chip)
    if isinstance(nest.value, Banded):
        return schedule_bands(nest, nest.value, chip)
    if isinstance(nest.value, Drawn):
        return schedule_draws(nest, nest.value, chip)
    if isinstance(nest.value, Stores):
        return schedule_updates(nest, nest.value, chip)
    if isinstance(nest.value, Rounded):
        return schedule_rounding(nest, nest.value, chip)
    if isinstance(nest.value, ArgSort | Ranked):
        return schedule_sort(nest, nest.value, chip)
    if isinstance(nest.value, InclusiveScan) and is_row_scan(nest, nest.value, chip):
        return schedule_row_scan(nest, nest.value, chip)
    if isinstance(nest.value, Scattered):
        return schedule_scatter(nest, nest.value, chip)
    if isinstance(nest.value, Fold):
        return schedule_fold(nest, nest.value, chip)
    contraction = as_gemm(nest)
    if contraction and contraction.route:
        nest = replace(nest, value=contraction.route.opened(nest.value))
        return schedule_gemm(nest, configure_gemm(nest, contraction, chip, variant), chip)
    if contraction and fast_algorithms and (plan := as_winograd(nest, contraction, chip, variant)):
        return schedule_winograd(plan)
    if windows := as_windows(nest, chip):
        return schedule_windows(nest, *windows, chip)
    if columns := as_columns(nest, chip):
        return schedule_columns(nest, columns, chip)
    if contraction:
        return schedule_gemm(nest, configure_gemm(nest, contraction, chip, variant), chip)
    if dots := as_dots(nest, chip):
        return schedule_dots(nest, *dots, chip)
    if transpose := as_transpose(nest, chip):
        return schedule_transpose(*transpose, chip)
    if not cheap_axis(nest) and (rows := as_rows(nest, chip)):
        return schedule_rows(nest, rows, chip)
    return schedule_loops(nest, chip)
