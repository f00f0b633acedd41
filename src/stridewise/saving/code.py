"""Machine code and launch plans as JSON: a cache that only the release that wrote it reads.

Its layout may therefore change freely. Any other release compiles the portable program again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from stridewise.compiler.compilation import Compilation
from stridewise.compiler.portable import PortableProgram
from stridewise.dtypes import BY_NAME, Array
from stridewise.runtime.allocation import allocate
from stridewise.runtime.cpu import pool
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.runtime.cpu.runner import CpuRunner, MachineCode
from stridewise.runtime.executable import Choice, Executable, Part, Repeat
from stridewise.runtime.plan import Address, ErrorSlot, Plan, Step
from stridewise.runtime.report import KernelReport, NarrowingReport
from stridewise.saving.container import Data, spanned
from stridewise.saving.expressions import Reader, Writer
from stridewise.saving.mapping import MappedFile, MappedRunner
from stridewise.saving.places import without_folders
from stridewise.saving.programs import ERROR_WORDS, ERRORS
from stridewise.saving.signatures import read_layouts
from stridewise.signature import Input
from stridewise.weights.packing import Packing, pack, packed_bytes
from stridewise.weights.store import Packed, PackedStore


def write_cache(compilation: Compilation, data: Data) -> dict[str, Any] | None:
    portable = compilation.saved
    runs = (part.run for part in compilation.executable.walk())
    machine = next((x.plan.code.machine for x in runs if isinstance(x, CpuRunner)), None)
    if not machine or portable.target.partition(":")[0] != "cpu":
        return None
    w = _CacheWriter(portable, data)
    entries = {
        "machine": [machine.architecture, machine.features, machine.triple],
        "host": sorted(host()[2]),
        "driver": w.code(pool.driver_code(machine.architecture)),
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
    """The model, if the cache holds the code that compiling it here would give."""
    architecture, features, triple = cache["machine"]
    machine = Machine(architecture, tuple(features))
    if machine.missing_here() or machine.triple != triple:
        return None
    if portable.target == "cpu" and cache["host"] != sorted(host()[2]):
        from stridewise.targets.cpu.chips import find_cpu  # This imports most of the compiler.

        if find_cpu(None).machine != machine:
            return None
    r = _CacheReader(cache, machine, portable.store, data, file)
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
        assert isinstance(part.run, CpuRunner)
        plan = part.run.plan
        return {
            "operands": part.operands,
            "kernels": [*map(astuple, part.kernels)],
            "source": part.source,
            "objects": [*map(self.code, plan.code.objects)],
            "scratch_bytes": self.index(plan.code.scratch_bytes),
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
        self, cache: Any, machine: Machine, store: PackedStore, data: Array, file: MappedFile | None
    ) -> None:
        super().__init__(cache)
        self._machine, self._store, self._data, self._file = machine, store, data, file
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
        objects = tuple(map(self.code, entry["objects"]))
        plan = Plan(
            MachineCode(self._machine, objects, self.index(entry["scratch_bytes"])),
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
        )
        runner = MappedRunner(plan, self._file) if self._file and plan.weights else CpuRunner(plan)
        kernels = tuple(
            KernelReport(kind, name, schedule, tuple(ops))
            for kind, name, schedule, ops in entry["kernels"]
        )
        return Part(runner, kernels, entry["source"], plan.weights, operands)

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
