"""From launches to a plan that the runtime can run: code, packed weights and addresses."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from stridewise.coords import Index, maximum
from stridewise.ir.nests import Launch, Nest
from stridewise.ir.program import Value
from stridewise.ir.stages import Graph, Weight
from stridewise.kernel.ir import Kernel
from stridewise.passes.nests.arena import plan_arena
from stridewise.runtime.allocation import ALIGNMENT, aligned
from stridewise.runtime.llvm.codegen import build_objects
from stridewise.runtime.plan import ARENA, FIRST_TENSOR, NOWHERE, Address, ErrorSlot, Plan, Step
from stridewise.runtime.report import KernelReport
from stridewise.schedules.cpu import schedule
from stridewise.schedules.cpu.variant import Variant
from stridewise.support.debug_hooks import record
from stridewise.targets.cpu.chips import Cpu
from stridewise.targets.cpu.printer import Function, print_kernel, print_module
from stridewise.targets.cpu.tied_gathers import gathered_weights, holds_all_of, reading_packed
from stridewise.targets.interface import Emitted
from stridewise.targets.options import PassOptions
from stridewise.targets.weight_block import Weights
from stridewise.weights.packing import Packing


@dataclass(frozen=True)
class Planned:
    plan: Plan
    kernels: tuple[KernelReport, ...]
    source: str


def build(
    graph: Graph,
    launches: Sequence[Launch],
    cpu: Cpu,
    options: PassOptions,
    variants: Mapping[Nest, Variant],
    prefix: str = "",
) -> Planned:
    code: dict[Nest, tuple[Kernel, Function]] = {}
    shared: dict[Value, Packing] = {}  # The packings that gathers can read as well.
    borrowed: dict[int, dict[Value, Packing]] = {}
    launches = list(launches)

    def modules() -> Iterator[str]:
        """Each distinct kernel's code. Gathers come last, when the products have packed theirs."""
        for i in sorted(range(len(launches)), key=lambda i: bool(gathered_weights(launches[i]))):
            borrowed[i] = {x: shared[x] for x in gathered_weights(launches[i]) if x in shared}
            launch = launches[i] = reading_packed(launches[i], borrowed[i])
            if launch.nest not in code:
                variant = variants.get(launch.nest, Variant())
                kernel = schedule(launch.nest, cpu.chip, options.fast_algorithms, variant)
                function = print_kernel(kernel, f"{prefix}{kernel.kind}_{len(code)}", cpu)
                code[launch.nest] = kernel, function
                module = print_module([function], cpu)
                record(Emitted(function.name, module, kernel), cpu.machine)
                yield module
            for _, source, packing in code[launch.nest][0].parameters:
                if packing and holds_all_of(packing, launch.tensors[source]):
                    shared[launch.tensors[source]] = packing

    objects = build_objects(modules(), cpu.machine)

    outside = (*graph.inputs, *graph.outputs)
    homes = {x: Address(FIRST_TENSOR + i, 0) for i, x in reversed([*enumerate(outside)])}
    homes |= {tensor: Address(ARENA, 8 * i) for i, tensor in enumerate(graph.error_slots)}
    reserved = aligned(8 * len(graph.error_slots))
    arena = plan_arena(launches, homes, ALIGNMENT)
    homes |= {tensor: Address(ARENA, reserved + offset) for tensor, offset in arena.offsets.items()}

    weights = Weights()
    steps, reports = [], []
    for i, (launch, waits) in enumerate(zip(launches, arena.waits)):
        kernel, function = code[launch.nest]
        arguments = []
        for _, source, packing in kernel.parameters:
            if isinstance(x := launch.tensors[source], Weight):
                arguments.append(weights.place(x, borrowed[i].get(x, packing)))
            else:
                skipped = launch.starts.get(launch.nest.buffers[source], 0) * x.dtype.itemsize
                arguments.append(Address(homes[x].region, homes[x].offset + skipped))
        arguments += [Address(NOWHERE, symbol) for symbol in function.symbols]
        work = kernel.work[:]  # A plain tuple, so that loading a plan imports no compiler.
        steps.append(Step(function.name, tuple(arguments), waits, work, *launch.amounts))
        reports.append(KernelReport(kernel.kind, function.name, kernel.schedule, launch.ops))

    functions = [function for _, function in code.values()]
    scratch_sizes: list[Index] = [0, *(function.scratch_bytes for function in functions)]
    plan = Plan(
        machine=cpu.machine,
        objects=tuple(objects),
        steps=tuple(steps),
        weights=weights.shared(),
        arena_bytes=reserved + arena.size,
        scratch_bytes=functools.reduce(maximum, scratch_sizes),
        input_count=len(graph.inputs),
        outputs=tuple((x.dtype, x.shape) for x in graph.outputs),
        error_slots=tuple(
            ErrorSlot(a.error, a.message, a.low, a.high) for a in graph.error_slots.values()
        ),
        in_place=tuple(
            (i, outside.index(x)) for i, x in enumerate(graph.outputs) if x in graph.inputs
        ),
    )
    return Planned(plan, tuple(reports), print_module(functions, cpu))
