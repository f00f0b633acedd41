"""From launches to a plan that the runtime can run: code, packed weights and addresses."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.coords import Index, Symbol, maximum, product
from stridewise.coords.arrays import view
from stridewise.dtypes import Array
from stridewise.ir.fused import Aggregate, Graph, Weight, extents, find
from stridewise.ir.program import Value
from stridewise.kernel.ir import Kernel, Packing
from stridewise.passes.memory import plan_arena
from stridewise.passes.nests import Launch, Nest
from stridewise.runtime.codegen import build_objects
from stridewise.runtime.plan import (
    ALIGNMENT,
    ARENA,
    FIRST_TENSOR,
    NOWHERE,
    WEIGHTS,
    Address,
    Plan,
    Step,
    Verdict,
    allocate,
)
from stridewise.runtime.report import KernelReport
from stridewise.schedules import schedule
from stridewise.targets.cpu.chips import Cpu
from stridewise.targets.cpu.printer import Function, print_kernel, print_module


@dataclass(frozen=True)
class Options:
    cpu: Cpu
    fast_algorithms: bool


@dataclass(frozen=True)
class Built:
    plan: Plan
    kernels: tuple[KernelReport, ...]
    source: str


def build(graph: Graph, launches: Sequence[Launch], options: Options, prefix: str = "") -> Built:
    cpu = options.cpu
    code: dict[Nest, tuple[Kernel, Function]] = {}

    def modules() -> Iterator[str]:
        for nest in dict.fromkeys(launch.nest for launch in launches):
            kernel = schedule(nest, cpu.chip, options.fast_algorithms)
            code[nest] = kernel, print_kernel(kernel, f"{prefix}{kernel.kind}_{len(code)}", cpu)
            yield print_module([code[nest][1]])

    objects = build_objects(modules(), cpu.machine)

    outside = (*graph.inputs, *graph.outputs)
    homes = {tensor: Address(FIRST_TENSOR + i, 0) for i, tensor in enumerate(outside)}
    homes |= {tensor: Address(ARENA, 8 * i) for i, tensor in enumerate(graph.verdicts)}
    reserved = _aligned(8 * len(graph.verdicts))
    arena = plan_arena(launches, homes, ALIGNMENT)
    homes |= {tensor: Address(ARENA, reserved + offset) for tensor, offset in arena.offsets.items()}

    weights = _Weights()
    steps, reports = [], []
    for launch, waits in zip(launches, arena.waits):
        kernel, function = code[launch.nest]
        tensors = [(launch.tensors[p.source], p.packing) for p in kernel.parameters]
        arguments = [
            weights.place(x, how) if isinstance(x, Weight) else homes[x] for x, how in tensors
        ]
        arguments += [Address(NOWHERE, symbol) for symbol in function.symbols]
        steps.append(Step(function.name, tuple(arguments), waits, kernel.work))
        ops = tuple(dict.fromkeys(origin.op for origin in launch.origins if origin.op))
        reports.append(KernelReport(kernel.kind, function.name, kernel.schedule, ops))

    functions = [function for _, function in code.values()]
    plan = Plan(
        machine=cpu.machine,
        objects=tuple(objects),
        steps=tuple(steps),
        weights=weights.packed(),
        arena_bytes=reserved + arena.size,
        scratch_bytes=functools.reduce(maximum, (f.scratch_bytes for f in functions), 0),
        input_count=len(graph.inputs),
        outputs=tuple((x.dtype, x.shape) for x in graph.outputs),
        verdicts=tuple(Verdict(a.error, a.message, a.low, a.high) for a in graph.verdicts.values()),
        work=sum(_work(launch.nest) for launch in launches),
    )
    return Built(plan, tuple(reports), print_module(functions))


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _work(nest: Nest) -> Index:
    loops = [(*node.variables, *node.axes) for node in find(Aggregate, nest.value)]
    return sum(
        product(extents(v for v in axes if not isinstance(v, Symbol)))
        for axes in (nest.axes, *loops)
    )


class _Weights:
    """One block of memory that holds the weights in the order they are read, each packing once."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[Weight, Packing | None], int] = {}
        self._size = 0

    def place(self, weight: Weight, packing: Packing | None) -> Address:
        if (weight, packing) not in self._offsets:
            self._offsets[weight, packing] = self._size
            count = product(packing.chain.shape if packing else weight.shape)
            if packing and packing.mixing:
                count = count * len(packing.mixing) // len(packing.mixing[0])
            assert isinstance(count, int)
            self._size += _aligned(count * weight.dtype.itemsize)
        return Address(WEIGHTS, self._offsets[weight, packing])

    def packed(self) -> Array:
        memory = allocate(self._size)
        for (weight, packing), offset in self._offsets.items():
            data = _packed(weight.data, packing) if packing else weight.data
            bits = data.view(f"u{data.itemsize}")  # NumPy copies its own types fastest.
            memory[offset : offset + data.nbytes].view(bits.dtype).reshape(data.shape)[...] = bits
        return memory


def _packed(data: Array, packing: Packing) -> Array:
    data = view(data.reshape(-1)[: packing.chain.source[0]], packing.chain)
    if not packing.mixing:
        return data
    columns = data.reshape(*data.shape[:2], -1).astype(np.float64)
    return (np.array(packing.mixing) @ columns).astype(data.dtype)
