"""The graph of kernels, put together from the events that were recorded during a compile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from stridewise.coords import Index, Var, substitute
from stridewise.coords.loops import estimate
from stridewise.explanation.accesses import Json, Views, loops, operands
from stridewise.explanation.assembly import assembly_data
from stridewise.ir.nests import Launch, Nest
from stridewise.ir.program import Call, Cond, Loop, Origin, Program, Value, source_text
from stridewise.ir.stages import Graph, Stage, Weight
from stridewise.ir.text import type_text
from stridewise.passes.nests.arena import Arena
from stridewise.passes.program.partition import Piece
from stridewise.profiling import Timed
from stridewise.runtime.cpu.machine import Machine
from stridewise.runtime.executable import Fallback, Part
from stridewise.runtime.llvm.codegen import Accelerator, build_objects
from stridewise.runtime.report import KernelReport
from stridewise.support.debug_hooks import PassRun
from stridewise.targets.plan import Emitted

T = TypeVar("T")


class Flow:
    """Nodes in the order they run: inputs, kernels, fallbacks, and regions after their ops."""

    def __init__(self, program: Program, sizes: Mapping[Var, int]) -> None:
        self.nodes: list[Json] = []
        self.functions: dict[str, Json] = {}
        self.blocks: list[Json] = []
        """The memory plan. Each part has an arena of its own, drawn above the last."""
        self._sizes, self._arena_top = sizes, 0
        self._writers: dict[Value, int] = {}
        self._aliases: dict[Value, Value] = {}
        for x in program.inputs:
            self._add({"kind": "input", "name": x.name}, (), (), (x,))

    def add_pieces(self, records: Sequence[object], timed: Iterable[Timed]) -> None:
        times = {
            id(x.run.function if isinstance(x.run, Fallback) else x.run): (took, count)
            for x, took, count in timed
        }
        for piece, made in _by_piece(records):
            first = len(self.nodes)
            runs: object = getattr(piece, "function", None)
            if isinstance(piece, Program):
                part = _of(Part, made)[0]
                runs = part.run
                self._add_kernels(piece, part.kernels, made)
            elif isinstance(piece, Loop):
                node: Json = {"kind": "loop", "name": ""}
                self._add(node, (piece.origin,), piece.operands, piece.results)
                self._aliases |= zip(piece.body.inputs, piece.operands)
            else:
                kind, name = ("fallback", piece.name) if isinstance(piece, Call) else ("cond", "")
                node = {"kind": kind, "name": name}
                self._add(node, (piece.origin,), piece.operands, piece.results)
                for branch in piece.branches if isinstance(piece, Cond) else ():
                    self._aliases |= zip(branch.inputs, piece.operands[1:])
            took, count = times.get(id(runs), ((), 1))
            for node, seconds in zip(self.nodes[first:], took):
                node["seconds"] = seconds
                node |= {key: count * node[key] for key in ("flops", "bytes") if key in node}

    def _add_kernels(
        self, piece: Program, kernels: Sequence[KernelReport], made: Sequence[object]
    ) -> None:
        """The last tuple in `made` holds each kernel's launch, or on TOSA its stage."""
        emitted = {x.name: x for x in _of(Emitted, made)}  # Tuning's attempts are overwritten.
        sources: Sequence[Launch | Stage] = [x for x in made if type(x) is tuple][-1]
        graph = _of(Graph, (run.after for run in _of(PassRun, made)))[-1]
        views, first = Views(piece), len(self.nodes)
        results = dict(zip(graph.outputs, piece.results))
        self._aliases |= {x: y for x, y in zip(graph.inputs, piece.inputs) if x is not y}
        if not _of(Launch, sources):  # A stage that only rearranges a tensor has no kernel there.
            self._aliases |= {stage.tensor: x for stage in graph.stages for x in stage.reads[:1]}
        self._aliases |= {x: output for output, x in results.items() if x not in graph.inputs}
        for kernel, source in zip(kernels, sources, strict=True):
            node: Json = {"kind": kernel.kind, "name": kernel.name, "schedule": kernel.schedule}
            if isinstance(source, Launch):
                written, *read = source.tensors
                node["flops"], node["bytes"] = map(self._number, source.amounts)
                if kernel.name not in self.functions:
                    self.functions[kernel.name] = _function(source.nest, emitted.get(kernel.name))
            else:
                written, read = source.tensor, source.reads
            returned = [results[written]] if written in results else []
            node["chains"] = views.read_by(source.origins, returned)
            node["is_result"] = bool(returned)
            self._add(node, source.origins, read, (written,))
        for machine in [x for x in made if isinstance(x, Machine | Accelerator)][-1:]:
            self._add_assembly([*dict.fromkeys(x.name for x in kernels)], machine)
        for arena in _of(Arena, made)[-1:]:
            self._add_arena(arena, _of(Launch, sources), first)

    def _add_assembly(self, names: Sequence[str], machine: Machine | Accelerator) -> None:
        functions = [self.functions[name] for name in names]
        texts = build_objects((x["code"] for x in functions), machine, assembly=True)
        for function, text in zip(functions, texts):
            function |= assembly_data(text.decode())

    def _add_arena(self, arena: Arena, launches: Sequence[Launch], first: int) -> None:
        uses: dict[Value, list[int]] = {}
        for i, (launch, waits) in enumerate(zip(launches, arena.waits), first):
            self.nodes[i]["waits"] = waits
            for x in launch.tensors:
                uses.setdefault(x, []).append(i)
        self.blocks += [
            {
                "first": uses[x][0],
                "last": uses[x][-1],
                "offset": self._arena_top + self._number(offset),
                "bytes": self._number(x.size) * x.dtype.itemsize,
            }
            for x, offset in arena.offsets.items()
            if x in uses
        ]
        self._arena_top += self._number(arena.size)

    def _add(
        self, node: Json, origins: Iterable[Origin], read: Iterable[Value], written: Sequence[Value]
    ) -> None:
        node["origins"] = [_origin(x) for x in dict.fromkeys(origins) if x.op]
        node["reads"] = [
            {"type": self._type(x), "node": self._writer(x), "is_weight": isinstance(x, Weight)}
            for x in read
        ]
        node["writes"] = [self._type(x) for x in written]
        self._writers |= dict.fromkeys(written, len(self.nodes))
        self.nodes.append(node)

    def _writer(self, x: Value) -> int | None:
        while x not in self._writers and x in self._aliases:
            x = self._aliases[x]
        return self._writers.get(x)

    def _type(self, x: Value) -> str:
        return type_text(x.dtype, tuple(map(self._number, x.shape)))

    def _number(self, index: Index) -> int:
        return estimate(substitute(index, self._sizes))


def _origin(origin: Origin) -> Json:
    return origin._asdict() | {"source": source_text(origin.line)}


def _function(nest: Nest, emitted: Emitted | None) -> Json:
    kernel, code = (emitted.kernel, emitted.code) if emitted else (None, None)
    return {"loops": loops(nest), "operands": operands(nest, kernel), "code": code}


def _by_piece(records: Sequence[object]) -> Iterator[tuple[Piece, Sequence[object]]]:
    starts = [i for i, x in enumerate(records) if isinstance(x, Piece)]
    for start, end in zip(starts, [*starts[1:], len(records)]):
        piece = records[start]
        assert isinstance(piece, Piece)
        yield piece, records[start + 1 : end]


def _of(kind: type[T], records: Iterable[object]) -> list[T]:
    return [x for x in records if isinstance(x, kind)]
