"""From nests to machine code, and a plan that runs it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from stridewise.coords import Index, maximum
from stridewise.ir.nests import Launch, Nest, Nests
from stridewise.ir.program import Value
from stridewise.runtime.cpu.runner import MachineCode
from stridewise.runtime.llvm.codegen import build_objects
from stridewise.runtime.plan import Plan
from stridewise.runtime.report import KernelReport
from stridewise.schedules.cpu import schedule
from stridewise.schedules.cpu.variant import Variant
from stridewise.support.debug_hooks import record
from stridewise.targets.cpu.chips import Cpu
from stridewise.targets.cpu.printer import CpuFunction, print_kernel, print_module
from stridewise.targets.cpu.tied_gathers import gathered_weights, holds_all_of, reading_packed
from stridewise.targets.options import PassOptions
from stridewise.targets.plan import Emitted, build_plan
from stridewise.weights.packing import Packing


@dataclass(frozen=True)
class Planned:
    plan: Plan[MachineCode]
    kernels: tuple[KernelReport, ...]
    source: str


class Built(NamedTuple):
    function: Emitted
    scratch_bytes: Index
    code: bytes


Kernels = dict[tuple[Nest, Cpu, Variant], Built]
"""The kernels that a model's parts have so far, which later parts call too."""


def build(
    nests: Nests,
    cpu: Cpu,
    options: PassOptions,
    variants: Mapping[Nest, Variant],
    earlier: Kernels,
    prefix: str = "",
) -> Planned:
    """The new kernels are added to `earlier`, and only they are in the source."""
    functions: dict[Nest, CpuFunction] = {}
    emitted: dict[Nest, Emitted] = {}
    shared: dict[Value, Packing] = {}  # The packings that gathers can read as well.
    borrowed: dict[int, dict[Value, Packing]] = {}
    launches = list(nests.launches)

    def key(nest: Nest) -> tuple[Nest, Cpu, Variant]:
        variant = variants.get(nest, Variant())
        return nest, cpu, replace(variant, shares_panels=options.shares_panels)

    def modules() -> Iterator[str]:
        """Each distinct kernel's code. Gathers come last, to see how the GEMMs pack weights."""
        for i in sorted(range(len(launches)), key=lambda i: bool(gathered_weights(launches[i]))):
            borrowed[i] = {x: shared[x] for x in gathered_weights(launches[i]) if x in shared}
            launch = launches[i] = reading_packed(launches[i], borrowed[i])
            if launch.nest not in emitted and key(launch.nest) in earlier:
                emitted[launch.nest] = earlier[key(launch.nest)].function
            if launch.nest not in emitted:
                *_, variant = key(launch.nest)
                kernel = schedule(launch.nest, cpu.chip, options.fast_algorithms, variant)
                function = print_kernel(kernel, f"{prefix}{kernel.kind}_{len(emitted)}", cpu)
                functions[launch.nest] = function
                module = print_module([function], cpu)
                emitted[launch.nest] = Emitted(function.name, module, kernel, function.symbols)
                record(emitted[launch.nest], cpu.machine)
                yield module
            for _, source, packing in emitted[launch.nest].kernel.parameters:
                if packing and holds_all_of(packing, launch.tensors[source]):
                    shared[launch.tensors[source]] = packing

    for code, (nest, function) in zip(build_objects(modules(), cpu.machine), functions.items()):
        earlier[key(nest)] = Built(emitted[nest], function.scratch_bytes, code)
    used = [earlier[key(nest)] for nest in emitted]
    objects = tuple(x.code for x in used)
    scratch_sizes: list[Index] = [0, *(x.scratch_bytes for x in used)]
    plan, kernels = build_plan(
        replace(nests, launches=tuple(launches)),
        [_borrowing(emitted[x.nest], x, borrowed[i]) for i, x in enumerate(launches)],
        MachineCode(cpu.machine, objects, functools.reduce(maximum, scratch_sizes)),
    )
    return Planned(plan, kernels, print_module([*functions.values()], cpu))


def _borrowing(function: Emitted, launch: Launch, packings: Mapping[Value, Packing]) -> Emitted:
    """`function` as `launch` calls it: with the weights in `packings` in their packed forms."""
    parameters = tuple(
        x._replace(packing=packings.get(launch.tensors[x.source], x.packing))
        for x in function.kernel.parameters
    )
    return function._replace(kernel=replace(function.kernel, parameters=parameters))
