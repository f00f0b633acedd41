"""From a fused graph to a plan for a GPU, whichever language its kernels are printed in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stridewise.coords import Index, product, substitute, variables
from stridewise.coords.arithmetic import unwrapped_parts
from stridewise.coords.loops import estimate, extents, loop_variables
from stridewise.ir.nests import Launch, Nest
from stridewise.ir.program import Value
from stridewise.ir.scalar import Apply, IndexValue, Node, walk
from stridewise.ir.stages import Graph, Weight
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.ir import Kernel
from stridewise.kernel.math.f32 import expand_in_f32
from stridewise.passes.nests.arena import plan_arena
from stridewise.passes.nests.bufferize import to_launches
from stridewise.passes.stages.split_kernels import split_phases
from stridewise.runtime.allocation import ALIGNMENT
from stridewise.runtime.executable import Runner
from stridewise.runtime.gpu.plan import Assertion, Function, Plan, Span, Step
from stridewise.runtime.plan import ARENA, FIRST_TENSOR, ErrorSlot
from stridewise.runtime.report import KernelReport
from stridewise.schedules.gpu import schedule
from stridewise.schedules.gpu.split_k import split_products
from stridewise.support.debug_hooks import record
from stridewise.targets.interface import Built, Emitted
from stridewise.targets.weight_block import Weights
from stridewise.weights.packing import Packing, packed_bytes


class Backend(ABC):
    """One kind of GPU: its description, its printer and its runtime."""

    chip: Gpu
    has_64_bits = True

    def expand(self, node: Apply) -> Node | None:
        """`node` in simpler ops, or None if the printer spells it."""
        return expand_in_f32(node)

    def legalize(self, launch: Launch) -> list[Launch]:
        """Launches with the same effect, each of which the target can make."""
        return [launch]

    @abstractmethod
    def print_kernel(self, kernel: Kernel, name: str, sizes: Sequence[Index]) -> Function:
        """`sizes` are those of the kernel's parameters, in bytes."""

    @abstractmethod
    def finish(self, plan: Plan) -> tuple[Runner, str]:
        """The plan ready to be called, and its source. This must not need the device."""


def build_for_gpu(graph: Graph, backend: Backend, prefix: str = "") -> Built:
    gpu = replace(backend.chip, expand=backend.expand)
    graph = split_products(graph, gpu)
    graph = split_phases(graph, gpu.loop_budget and gpu.loop_budget * 3 // 4)
    launches = [x for launch in to_launches(graph) for x in backend.legalize(launch)]
    outside = (*graph.inputs, *graph.outputs)
    homes = {x: Span(FIRST_TENSOR + i, 0, _bytes(x)) for i, x in enumerate(outside)}
    homes |= {x: Span(ARENA, ALIGNMENT * i, _bytes(x)) for i, x in enumerate(graph.error_slots)}
    reserved = ALIGNMENT * len(graph.error_slots)
    arena = plan_arena(launches, homes, ALIGNMENT)
    homes |= {x: Span(ARENA, reserved + offset, _bytes(x)) for x, offset in arena.offsets.items()}
    weights = Weights()

    def span(tensor: Value, packing: Packing | None) -> Span:
        if not isinstance(tensor, Weight):
            return homes[tensor]
        size = packed_bytes(packing) if packing else _bytes(tensor)
        return Span(*weights.place(tensor, packing), size)

    kernels: dict[Nest, Kernel] = {}
    functions: dict[tuple[Nest, tuple[Index, ...]], Function] = {}
    steps, reports = [], []
    for launch in launches:
        if launch.nest not in kernels:
            kernels[launch.nest] = schedule(launch.nest, gpu)
        kernel = kernels[launch.nest]
        arguments = tuple(span(launch.tensors[p.source], p.packing) for p in kernel.parameters)
        key = launch.nest, tuple(x.size for x in arguments)
        if key not in functions:
            name = f"{prefix}{kernel.kind}_{len(functions)}"
            functions[key] = backend.print_kernel(kernel, name, key[1])
            record(Emitted(name, functions[key].text, kernel))
        steps.append(Step(functions[key], arguments, kernel.work.units))
        reports.append(KernelReport(kernel.kind, functions[key].name, kernel.schedule, launch.ops))

    block, pieces = weights.contiguous()
    plan = Plan(
        chip=gpu.name,
        steps=tuple(steps),
        weights=block,
        arena_bytes=reserved + arena.size,
        input_count=len(graph.inputs),
        outputs=tuple((x.dtype, x.shape) for x in graph.outputs),
        assertions=tuple(
            Assertion(homes[x], x.dtype, ErrorSlot(a.error, a.message, a.low, a.high))
            for x, a in graph.error_slots.items()
        ),
        counts=tuple(dict.fromkeys(count for launch in launches for count in _counts(launch))),
    )
    plan.check_sizes({v: estimate(v, guess=0) for count in plan.counts for v in variables(count)})
    native, source = backend.finish(plan)
    return Built(native, tuple(reports), source, pieces)


def _counts(launch: Launch) -> Iterator[Index]:
    """What the launch's 32-bit indices count up to."""
    nest, nodes = launch.nest, list(walk(launch.nest.value))
    points = [product(extents(loops)) for loops in (nest.axes, *(node.binds for node in nodes))]
    yield from (*(x.size for x in launch.tensors), *points)
    # A position may be the remainder of something far larger. A value has its own type.
    positions = (x for node in nodes if not isinstance(node, IndexValue) for x in node.indices)
    parts = (x for index in (nest.offset, *points, *positions) for x in unwrapped_parts(index))
    for part in dict.fromkeys(parts):
        yield substitute(part, {v: v.high for v in loop_variables(part)})


def _bytes(tensor: Value) -> Index:
    return tensor.size * tensor.dtype.itemsize
