"""Measuring the two limits of this machine: arithmetic, and reading from memory."""

from __future__ import annotations

from dataclasses import dataclass

from stridewise.coords import Index
from stridewise.dtypes import f32
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import Node, const, fma
from stridewise.kernel.builder import KernelBuilder
from stridewise.runtime.allocation import allocate
from stridewise.runtime.cpu.runner import MachineCode
from stridewise.runtime.cpu.timing import Profiler
from stridewise.runtime.llvm.codegen import build_objects
from stridewise.runtime.plan import FIRST_TENSOR, Address, Plan, Step
from stridewise.targets.cpu.chips import Cpu
from stridewise.targets.cpu.printer import print_kernel, print_module

_BYTES = 512 << 20  # Well past any cache.
_TASKS = 1024
_STEPS = 1 << 8  # For each thread. A few milliseconds, so that some runs go uninterrupted.
_BURSTS = 16
_COST = 1 << 13  # Of a task: enough for every thread to be woken.
_STREAMS = 4
_RUNS = 8


@dataclass(frozen=True)
class Limits:
    flops_per_second: float
    bytes_per_second: float


def measure_limits(cpu: Cpu, threads: int) -> Limits:
    """The best of a few runs of a loop of multiply-adds, and of one that sums a large array."""
    lanes, chains = cpu.chip.lanes(f32), cpu.chip.vector_unit.registers * 3 // 4
    data, totals = Buffer("data", f32), Buffer("totals", f32)
    stream: Index = _BYTES // f32.itemsize // _TASKS // _STREAMS
    steps, functions, length = [], [], _STEPS * threads
    for name in ("multiply", "read"):
        k = KernelBuilder([data, totals])
        with k.parallel(_TASKS, _COST) as task:
            count = chains if name == "multiply" else _STREAMS
            cells = [k.cell(const(i, f32), lanes) for i in range(count)]
            factor = k.load_whole(data, 0, lanes)
            with k.loop(length if name == "multiply" else stream // lanes) as i:
                for j, cell in enumerate(cells):
                    offset = (task * _STREAMS + j) * stream + i * lanes
                    term: Node = factor if name == "multiply" else k.load_whole(data, offset, lanes)
                    k.set(cell, fma(term, factor, k.get(cell)))
            k.store_whole(totals, task * lanes, sum(map(k.get, cells[1:]), k.get(cells[0])), lanes)
        kernel = k.finish(name, "")
        functions.append(print_kernel(kernel, name, cpu))
        arguments = Address(FIRST_TENSOR, 0), Address(FIRST_TENSOR + 1, 0)
        steps.append(Step(name, arguments, True, kernel.work, flops=_BYTES))
    steps[:1] *= _BURSTS
    objects = tuple(build_objects([print_module(functions, cpu)], cpu.machine))
    code = MachineCode(cpu.machine, objects, functions[0].scratch_bytes)
    outputs = ((f32, (_TASKS * lanes,)),)
    plan = Plan(code, tuple(steps), weights=(), arena_bytes=0, input_count=1, outputs=outputs)
    profiler = Profiler(plan)
    memory = allocate(_BYTES).view(f32.numpy)
    memory[:] = 0.5  # Untouched pages would all be one page of zeros.
    for _ in range(_RUNS):
        profiler.run([memory], {}, threads)
    *multiplying, reading = profiler.seconds().min(0)
    return Limits(2 * _TASKS * length * chains * lanes / min(multiplying), _BYTES / reading)
