"""How a kernel reaches memory: its views, its addresses, and the vectors that it moves."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stridewise.coords import Chain, Check, Index, Var, dims, stride, variables
from stridewise.coords.loops import estimate, loop_variables
from stridewise.coords.strides import vector_length
from stridewise.dtypes import DType
from stridewise.ir.nests import Buffer, Load, Nest
from stridewise.ir.program import Operation, Origin, Program, Value, View
from stridewise.ir.scalar import walk
from stridewise.ir.stages import find
from stridewise.ir.text import listed, type_text
from stridewise.kernel import ir

Json = dict[str, Any]

_WIDEST_VECTOR_BYTES = 64


class Views:
    """Finds the views that lowering folded into a kernel's addresses, through its origins."""

    def __init__(self, program: Program) -> None:
        self._views = {op.results[0]: op for op in program.operations if isinstance(op, View)}
        # The key is an origin's identity: layers have equal origins, but each op has its own.
        self._operations: defaultdict[int, list[Operation]] = defaultdict(list)
        for op in program.operations:
            if not isinstance(op, View):
                self._operations[id(op.origin)].append(op)

    def read_by(self, origins: Iterable[Origin], also: Sequence[Value]) -> list[Json]:
        """The chains in front of the operands of some source ops, and those that end in `also`."""
        operations = [op for origin in origins for op in self._operations.get(id(origin), ())]
        reads = [(op.origin.op, x) for op in operations for x in op.operands]
        chains = {}
        for reader, value in (*reads, *(("the result", x) for x in also)):
            views: list[View] = []
            while view := self._views.get(value):
                views.insert(0, view)
                (value,) = view.operands
            if views and value.size != 1:  # A broadcast number is not worth a line.
                chain = Chain(value.shape, tuple(step for x in views for step in x.chain.maps))
                chains[reader, chain] = chain_data(f"read by {reader}", value.dtype, chain)
        return list(chains.values())


def chain_data(title: str, dtype: DType, chain: Chain) -> Json:
    steps = [
        {
            "transform": step.transform.value,
            "shape": str(list(step.upper)),
            "map": f"({listed(dims(step.upper))}) → ({listed(step.results)})",
            "checked": bool(step.checked),
        }
        for step in chain.maps
    ]
    return {"title": title, "source": type_text(dtype, chain.source), "steps": steps}


def loops(nest: Nest) -> list[Json]:
    inner = dict.fromkeys(v for node in walk(nest.value) for v in node.binds)
    return [
        {"name": str(v), "extent": str(v.extent), "inner": v in inner} for v in (*nest.axes, *inner)
    ]


def operands(nest: Nest, kernel: ir.Kernel | None) -> list[Json]:
    """For each of the nest's buffers, its addresses, and what the schedule made of them."""
    reads = find(Load, nest.value)
    moves = _moves(kernel) if kernel else {}
    found = []
    for position, buffer in enumerate(nest.buffers):
        places = [(x.offset, x.checks) for x in reads if x.buffer == buffer]
        if position == 0:
            places.insert(0, (nest.offset, ()))
        parameters = [x for x in kernel.parameters if x.source == position] if kernel else []
        packings = (x.packing for x in parameters if x.packing)
        counts = sum((moves[x.buffer] for x in parameters), Counter[str]())
        operand = {
            "addresses": [_address(buffer, *place) for place in places],
            "moves": [{"move": move, "count": count} for move, count in counts.most_common()],
            "packings": [chain_data("packed ahead of time", x.dtype, x.chain) for x in packings],
        }
        found.append(operand)
    return found


def _address(buffer: Buffer, offset: Index, checks: Sequence[Check]) -> Json:
    limit = max(_WIDEST_VECTOR_BYTES // buffer.dtype.itemsize, 1)
    dense: list[Var] = [v for v in loop_variables(offset) if stride(offset, v) in (1, None)]
    lengths = {v: min(vector_length(offset, checks, v, limit), estimate(v.extent)) for v in dense}
    along = max(sorted(lengths, key=str), key=lengths.__getitem__, default=None)
    return {
        "offset": str(offset),
        "checks": [f"0 ≤ {check.value} < {check.size}" for check in checks],
        "vector_length": lengths[along] if along else 1,
        "along": str(along) if along else None,
    }


def _moves(kernel: ir.Kernel) -> defaultdict[Buffer, Counter[str]]:
    moves: defaultdict[Buffer, Counter[str]] = defaultdict(Counter)
    windows: dict[Buffer, Buffer] = {}
    for statement in ir.statements(kernel.body):
        if isinstance(statement, ir.Window):
            windows[statement.result] = statement.buffer
        elif isinstance(statement, ir.Read | ir.Write | ir.Copy):
            moves[windows.get(statement.buffer, statement.buffer)][" ".join(_words(statement))] += 1
    return moves


def _words(move: ir.Read | ir.Write | ir.Copy) -> Iterator[str]:
    lanes = move.result.lanes if isinstance(move, ir.Read) else move.lanes
    is_scattered = ir.lane_of(variables(move.index)) is not None
    if move.mask:
        yield "masked"
    yield f"{lanes}-lane" if lanes > 1 else "scalar"
    if isinstance(move, ir.Write):
        yield "scatter" if is_scattered else "store"
    else:
        yield "copy" if isinstance(move, ir.Copy) else "gather" if is_scattered else "load"
