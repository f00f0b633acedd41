"""Code and launch plans as JSON: a cache that only the release that wrote it reads.

Its layout may therefore change freely. Any other release compiles the portable program again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any, cast

import numpy as np

from stridewise.compiler.compilation import Compilation
from stridewise.compiler.portable import PortableProgram
from stridewise.coords import Symbol
from stridewise.dtypes import BY_NAME, Array
from stridewise.runtime.allocation import allocate
from stridewise.runtime.cpu import pool
from stridewise.runtime.cpu.machine import Machine
from stridewise.runtime.cpu.runner import CpuRunner, MachineCode
from stridewise.runtime.executable import Choice, Executable, Part, Repeat, Runner
from stridewise.runtime.gpu.code import GpuCode, GpuFunction
from stridewise.runtime.gpu.shaders import Binding, Shader
from stridewise.runtime.plan import Address, ErrorSlot, Plan, Step
from stridewise.runtime.report import KernelReport, NarrowingReport
from stridewise.runtime.sizing import PlanRunner
from stridewise.saving.container import Data, spanned
from stridewise.saving.expressions import Reader, Writer
from stridewise.saving.hardware import describe_cpu, describe_gpu, suits_cpu, suits_gpu
from stridewise.saving.mapping import MappedFile, MappedRunner
from stridewise.saving.places import without_folders
from stridewise.saving.programs import ERROR_WORDS, ERRORS
from stridewise.saving.signatures import read_layouts
from stridewise.signature import Input
from stridewise.weights.packing import Packing, pack, packed_bytes
from stridewise.weights.store import Packed, PackedStore


def write_cache(compilation: Compilation, data: Data) -> dict[str, Any] | None:
    """Only plans are kept. A TOSA graph is made again on loading."""
    portable = compilation.saved
    runs = [part.run for part in compilation.executable.walk() if not part.regions]
    codes = [x.plan.code for x in runs if isinstance(x, PlanRunner)]
    if len(codes) < len(runs):
        return None
    # A model for a GPU may have parts for the CPU too, which narrow its arguments.
    cpu = next((x.machine for x in codes if isinstance(x, MachineCode)), None)
    gpu = next((x for x in codes if isinstance(x, GpuCode)), None)
    w = _CacheWriter(portable, data)
    entries = {
        "cpu": cpu and describe_cpu(cpu),
        "gpu": gpu and describe_gpu(gpu, portable.target),
        "driver": cpu and w.code(pool.driver_code(cpu.architecture)),
        "inputs": w.inputs(compilation.inputs),
        # Narrowing adds conditions, and leaves the rest of the signature as the manifest has it.
        "conditions": [
            [w.index(index), without_folders(meaning)]
            for index, meaning in compilation.signature.conditions
        ],
        "narrowing": [
            [without_folders(x) if isinstance(x, str) else x for x in astuple(entry)]
            for entry in compilation.narrowing
        ],
        "executable": w.executable(compilation.executable),
    }
    return entries | {"pieces": w.pieces, **w.tables}


def read_cache(
    cache: Any, portable: PortableProgram, data: Array, file: MappedFile | None
) -> Compilation | None:
    """The model, if the cache's code suits this machine."""
    cpu, gpu = cache["cpu"], cache["gpu"]
    if (cpu and not suits_cpu(cpu, portable)) or (gpu and not suits_gpu(gpu, portable)):
        return None
    r = _CacheReader(cache, portable.store, data, file)
    if cpu:
        pool.adopt_driver(r.code(cache["driver"]))
    conditions = tuple((r.index(index), meaning) for index, meaning in cache["conditions"])
    return Compilation(
        replace(portable.signature, conditions=conditions),
        r.inputs(cache["inputs"]),
        r.executable(cache["executable"]),
        tuple(
            NarrowingReport(value, case, action, bounds and tuple(bounds), *rest)
            for value, case, action, bounds, *rest in cache["narrowing"]
        ),
        portable,
    )


class _CacheWriter(Writer):
    def __init__(self, portable: PortableProgram, data: Data) -> None:
        super().__init__()
        self.pieces: list[Any] = []
        """The packed weights that the manifest lacks. They are numbered after the manifest's."""
        self._data, self._store = data, portable.store
        self._numbers = {(x.sources, x.packing): i for i, x in enumerate(portable.store.pieces)}

    def code(self, code: bytes) -> list[int]:
        return self._data.add(np.frombuffer(code, np.uint8))

    def inputs(self, inputs: Sequence[Input]) -> list[Any]:
        return [[x.name, x.dtype.name, self.indices(x.shape)] for x in inputs]

    def executable(self, executable: Executable) -> list[Any]:
        return [executable.input_count, [*map(self._part, executable.parts)], executable.results]

    def _part(self, part: Part) -> dict[str, Any]:
        if isinstance(part.run, Choice):
            return {
                "operands": part.operands,
                "branches": [*map(self.executable, part.run.branches)],
            }
        if isinstance(part.run, Repeat):
            return {
                "operands": part.operands,
                "body": self.executable(part.run.body),
                "state": part.run.state,
                "types": [self.inputs(part.run.sequences), self.inputs(part.run.results)],
                "reverse": part.run.reverse,
            }
        assert isinstance(part.run, PlanRunner)
        plan = part.run.plan
        return {
            "operands": part.operands,
            "kernels": [*map(astuple, part.kernels)],
            "source": part.source,
            **self._plan_code(plan.code),
            "steps": [*map(self._step, plan.steps)],
            "weights": [[x.offset, self._piece(x)] for x in plan.weights],
            "arena_bytes": self.index(plan.arena_bytes),
            "outputs": [[dtype.name, self.indices(shape)] for dtype, shape in plan.outputs],
            "error_slots": [
                [x.name, ERROR_WORDS[error], without_folders(message), self.indices(bounds)]
                for x, error, message, *bounds in plan.error_slots
            ],
            "in_place": plan.in_place,
            "layouts": plan.layouts,
        }

    def _plan_code(self, code: MachineCode | GpuCode) -> dict[str, Any]:
        if isinstance(code, GpuCode):
            functions = [*map(self._function, code.functions)]
            return {"gpu": [code.family, code.chip, functions, self.indices(code.counts)]}
        objects, (architecture, features) = [*map(self.code, code.objects)], astuple(code.machine)
        return {"cpu": [architecture, features, objects, self.index(code.scratch_bytes)]}

    def _function(self, function: GpuFunction) -> dict[str, Any]:
        entry = {
            "kernel": [function.name, function.text, function.threads, function.shared_bytes],
            "symbols": self.indices(function.symbols),
        }
        if not isinstance(function, Shader):
            return entry | {"binary": self.code(function.binary)}
        bindings = [[i, start, self.index(size), x] for i, start, size, x in function.bindings]
        return entry | {"shader": [function.helpers, bindings, self.index(function.iterations)]}

    def _step(self, step: Step) -> list[Any]:
        arguments = [[region, self.index(offset)] for region, offset in step.arguments]
        amounts = self.indices((*step.work, step.flops, step.bytes))
        return [step.function, arguments, step.waits, amounts]

    def _piece(self, piece: Packed) -> int:
        key = piece.sources, piece.packing
        if key not in self._numbers:
            self._numbers[key] = len(self._store.pieces) + len(self.pieces)
            # Another packing of weights that the file already holds is made again on loading.
            is_held = self._store.types.keys() >= set(piece.sources)
            span, packing = None if is_held else self._data.add(piece.data), piece.packing
            layout = packing and [self.chain(packing.chain), packing.dtype.name, packing.mixing]
            self.pieces.append([span, piece.sources, layout])
        return self._numbers[key]


class _CacheReader(Reader):
    def __init__(
        self, cache: Any, store: PackedStore, data: Array, file: MappedFile | None
    ) -> None:
        super().__init__(cache)
        self._store, self._data, self._file = store, data, file
        self._pieces = [*store.pieces, *(self._piece(*entry) for entry in cache["pieces"])]

    def code(self, span: Any) -> bytes:
        with self._store.unchanged():
            return spanned(self._data, span).tobytes()

    def inputs(self, entries: Any) -> tuple[Input, ...]:
        return tuple(Input(name, BY_NAME[x], self.indices(shape)) for name, x, shape in entries)

    def executable(self, entry: Any) -> Executable:
        input_count, parts, results = entry
        return Executable(input_count, tuple(map(self._part, parts)), tuple(results))

    def _part(self, entry: Any) -> Part:
        operands = tuple(entry["operands"])
        if "branches" in entry:
            return Part(Choice(tuple(map(self.executable, entry["branches"]))), operands=operands)
        if "body" in entry:
            body, state = self.executable(entry["body"]), tuple(entry["state"])
            sequences, results = map(self.inputs, entry["types"])
            repeat = Repeat(body, state, sequences, results, entry["reverse"])
            return Part(repeat, operands=operands)
        plan: Plan[Any] = Plan(
            self._gpu_code(*entry["gpu"]) if "gpu" in entry else self._machine_code(*entry["cpu"]),
            steps=tuple(self._step(*step) for step in entry["steps"]),
            weights=tuple(self._pieces[i]._replace(offset=at) for at, i in entry["weights"]),
            arena_bytes=self.index(entry["arena_bytes"]),
            input_count=len(operands),
            outputs=tuple((BY_NAME[x], self.indices(shape)) for x, shape in entry["outputs"]),
            error_slots=tuple(
                ErrorSlot(BY_NAME[x], ERRORS[error], message, *self.indices(bounds))
                for x, error, message, bounds in entry["error_slots"]
            ),
            in_place=tuple(map(tuple, entry["in_place"])),
            layouts=read_layouts(entry["layouts"]),
            unchanged=self._store.unchanged,
        )
        kernels = tuple(
            KernelReport(kind, name, schedule, tuple(ops))
            for kind, name, schedule, ops in entry["kernels"]
        )
        return Part(self._runner(plan), kernels, entry["source"], plan.weights, operands)

    def _runner(self, plan: Plan[Any]) -> Runner:
        if isinstance(plan.code, GpuCode):
            from stridewise.runtime.gpu.runners import runner_for  # A CPU's model starts sooner.

            return runner_for(plan)
        return MappedRunner(plan, self._file) if self._file and plan.weights else CpuRunner(plan)

    def _machine_code(
        self, architecture: str, features: Any, objects: Any, scratch_bytes: Any
    ) -> MachineCode:
        machine = Machine(architecture, tuple(features))
        return MachineCode(machine, tuple(map(self.code, objects)), self.index(scratch_bytes))

    def _gpu_code(self, family: str, chip: str, functions: Any, counts: Any) -> GpuCode:
        return GpuCode(family, chip, tuple(map(self._function, functions)), self.indices(counts))

    def _function(self, entry: Any) -> GpuFunction:
        name, text, threads, shared_bytes = entry["kernel"]
        symbols = cast(tuple[Symbol, ...], self.indices(entry["symbols"]))
        kernel = name, text, threads, shared_bytes, symbols
        if "binary" in entry:
            return GpuFunction(*kernel, binary=self.code(entry["binary"]))
        helpers, bindings, iterations = entry["shader"]
        bound = (Binding(i, start, self.index(size), x) for i, start, size, x in bindings)
        return Shader(*kernel, tuple(helpers), tuple(bound), self.index(iterations))

    def _step(self, function: str, arguments: Any, waits: bool, amounts: Any) -> Step:
        addresses = tuple(Address(region, self.index(offset)) for region, offset in arguments)
        units, grain, least, flops, size = self.indices(amounts)
        return Step(function, addresses, waits, (units, grain, least), flops, size)

    def _piece(self, span: Any, sources: Any, layout: Any) -> Packed:
        packing = None
        if layout:
            chain, dtype, mixing = layout
            packing = Packing(self.chain(chain), BY_NAME[dtype], tuple(map(tuple, mixing)))
        if span:
            return Packed(0, spanned(self._data, span), tuple(sources), packing)
        weights = self._store.joined(sources)
        memory = allocate(packed_bytes(packing) if packing else weights.size)
        pack(weights, packing, memory)
        return Packed(0, memory, tuple(sources), packing)
