"""Building a plan, for a CPU or a GPU: the address of every tensor, and a step for every launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridewise.coords import Symbol
from stridewise.ir.nests import Launch, Nests
from stridewise.ir.program import Assert, Value
from stridewise.ir.stages import Weight
from stridewise.kernel.ir import Kernel
from stridewise.passes.nests.arena import plan_arena
from stridewise.runtime.allocation import ALIGNMENT
from stridewise.runtime.plan import (
    ARENA,
    ERROR_SLOT_BYTES,
    FIRST_TENSOR,
    IMMEDIATE,
    Address,
    Code,
    ErrorSlot,
    Plan,
    Step,
)
from stridewise.runtime.report import KernelReport
from stridewise.targets.weight_block import Weights


class Emitted(NamedTuple):
    """One function of the source, and the kernel behind it. A target records it for `explain`."""

    name: str
    code: str
    kernel: Kernel
    symbols: tuple[Symbol, ...]
    """The sizes that the function takes after its tensors."""


def build_plan(
    nests: Nests, functions: Sequence[Emitted], code: Code
) -> tuple[Plan[Code], tuple[KernelReport, ...]]:
    """`functions` has one entry for each launch, and `code` holds them all."""
    homes: dict[Value, Address] = {}
    for region, tensor in enumerate((*nests.inputs, *nests.outputs), FIRST_TENSOR):
        homes.setdefault(tensor, Address(region, 0))  # An input that is an output stays in place.
    homes |= {x: Address(ARENA, i * ERROR_SLOT_BYTES) for i, x in enumerate(nests.error_slots)}
    reserved = len(nests.error_slots) * ERROR_SLOT_BYTES
    arena = plan_arena(nests.launches, homes, ALIGNMENT)
    homes |= {x: Address(ARENA, reserved + offset) for x, offset in arena.offsets.items()}

    weights = Weights()
    steps, reports = [], []
    for launch, function, waits in zip(nests.launches, functions, arena.waits):
        kernel, arguments = function.kernel, _arguments(launch, function, homes, weights)
        work = kernel.work._replace(units=launch.runs * kernel.work.units)
        steps.append(Step(function.name, arguments, waits, work, *launch.amounts))
        reports.append(KernelReport(kernel.kind, function.name, kernel.schedule, launch.ops))
    plan = Plan(
        code,
        tuple(steps),
        weights=weights.shared(),
        arena_bytes=reserved + arena.size,
        input_count=len(nests.inputs),
        outputs=tuple((x.dtype, x.shape) for x in nests.outputs),
        error_slots=error_slots(nests.error_slots),
        in_place=tuple(
            (i, nests.inputs.index(x)) for i, x in enumerate(nests.outputs) if x in nests.inputs
        ),
        layouts=nests.layouts,
    )
    return plan, tuple(reports)


def error_slots(assertions: Mapping[Value, Assert]) -> tuple[ErrorSlot, ...]:
    return tuple(
        ErrorSlot(x.dtype, a.error, a.message, a.low, a.high) for x, a in assertions.items()
    )


def _arguments(
    launch: Launch, function: Emitted, homes: Mapping[Value, Address], weights: Weights
) -> tuple[Address, ...]:
    addresses = []
    for _, source, packing in function.kernel.parameters:
        tensor = launch.tensors[source]
        if isinstance(tensor, Weight):
            addresses.append(weights.place(tensor, packing))
        else:
            region, offset = homes[tensor]
            start = launch.starts.get(launch.nest.buffers[source], 0)
            addresses.append(Address(region, offset + start * tensor.dtype.itemsize))
    return *addresses, *(Address(IMMEDIATE, symbol) for symbol in function.symbols)
