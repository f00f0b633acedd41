"""The TOSA target: from unfused stages with no 64-bit type to a graph that can be called."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Self

from stridewise import coords
from stridewise.coords import MAX_SIZE, Symbol, Var
from stridewise.coords.arrays import concrete
from stridewise.dtypes import f32
from stridewise.errors import UnsupportedError
from stridewise.ir.program import Value
from stridewise.ir.ranges import Range, Ranges
from stridewise.ir.scalar import Apply, Node, Op, walk
from stridewise.ir.signless import with_sign
from stridewise.ir.stages import Fold, Graph, InclusiveScan, Reduce, Scattered, Stage, find
from stridewise.runtime.executable import Part
from stridewise.runtime.report import KernelReport
from stridewise.runtime.tosa import Port, TosaGraph
from stridewise.support.debug_hooks import record
from stridewise.targets.options import PassOptions
from stridewise.targets.plan import error_slots
from stridewise.targets.target import Target
from stridewise.targets.tosa import tensors
from stridewise.targets.tosa.floats import as_clamp
from stridewise.targets.tosa.lowering import Lowering, Stored
from stridewise.targets.tosa.printer import print_module
from stridewise.targets.tosa.tensors import MAX_RANK, Sizes, Tensor

_STEPWISE = frozenset([Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND, Op.ROUNDEVEN, Op.REM])
_PRODUCTS = frozenset(["matmul", "conv2d", "conv3d"])
_KINDS: dict[type, str] = {
    Scattered: "scatter",
    InclusiveScan: "scan",
    Fold: "reduce",
    Reduce: "reduce",
}
_UNREPORTED = frozenset(["input", "const", "const_shape", "reshape"])


class Tosa(Target):
    """Version 1.0 at level 8K, with both profiles, and the extensions for bf16 and FP8."""

    has_64_bits = False
    has_kernels = False
    most_unrolled = MAX_SIZE  # A file holds one graph.

    @classmethod
    def named(cls, name: str) -> Self:
        _, colon, version = name.partition(":")
        if colon and version != "1.0":
            raise UnsupportedError(
                f'There is no TOSA version {version!r}. Use "tosa", which is 1.0.'
            )
        return cls()

    def generate(self, graph: Graph, options: PassOptions, prefix: str) -> Part:
        return _translate(graph, f"{prefix}main")


def _translate(graph: Graph, name: str) -> Part:
    _require_static_sizes(graph)
    read = {x for stage in graph.stages for x in stage.reads}
    inputs = {x: Tensor("input", with_sign(x.dtype), _shape(x)) for x in graph.inputs if x in read}
    stored = {x: Stored.whole(tensor, x.shape) for x, tensor in inputs.items()}
    held: dict[Value, Range] = {}
    ranges, exact = Ranges(held), _exact_stages(graph)
    kernels: dict[Stage, KernelReport] = {}
    seen: set[Tensor] = set()
    for stage in graph.stages:
        held[stage.tensor] = ranges(stage.value)
        with _blaming(", ".join(map(str, stage.origins)) or "a result"):
            field = Lowering(stored, ranges, stage in exact).field(stage.value)
        stored[stage.tensor] = Stored(field, stage.at)
        made = dict.fromkeys(x.op for x in tensors.postorder([field.tensor], seen))
        if ops := [op for op in made if op not in _UNREPORTED]:
            kernels[stage] = _report(stage, name, ops)
    record(tuple(kernels))
    for x, tensor in inputs.items():
        with _blaming(f"the argument '{x.name}'"):
            tensors.require_fit(x.dtype, tensor.shape)
    with _blaming("a result"):
        outputs = _outputs([(stored[x], x) for x in (*graph.outputs, *graph.error_slots) if x.size])
    module = print_module(name, {tensor: x.name for x, tensor in inputs.items()}, outputs)
    run = TosaGraph(
        module.text,
        tuple(_port(x) if x in read else None for x in graph.inputs),
        tuple(map(_port, graph.outputs)),
        error_slots(graph.error_slots),
        module.weight_bytes,
    )
    return Part(run, tuple(kernels.values()), module.text)


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(
            f"TOSA 1.0 cannot express {what}: {error}. Leave it out of the compiled model, or "
            "choose another target."
        ) from None


def _require_static_sizes(graph: Graph) -> None:
    indices = [size for x in (*graph.inputs, *graph.outputs) for size in x.shape]
    for stage in graph.stages:
        indices += *stage.indices, *stage.tensor.shape
        indices += (v.extent for node in walk(stage.value) for v in node.binds)
    indices += (end for slot in graph.error_slots.values() for end in (slot.low, slot.high))
    found = frozenset().union(*map(coords.variables, indices))
    if symbols := sorted(v.name for v in found if isinstance(v, Symbol)):
        raise UnsupportedError(
            f"TOSA 1.0 has only static sizes, but this program depends on {', '.join(symbols)}. "
            "Compile it for each shape, with no dynamic_shapes."
        )


def _shape(x: Value) -> Sizes:
    """The TOSA shape of an input or an output. One of too high a rank is passed flat."""
    return concrete(x.shape if len(x.shape) <= MAX_RANK else (x.size,), {})


def _port(x: Value) -> Port:
    return Port(x.dtype, concrete(x.shape, {}), _shape(x))


def _outputs(results: Sequence[tuple[Stored, Value]]) -> list[Tensor]:
    outputs: list[Tensor] = []
    for (field, at), result in results:
        x = field.arranged([v for v in at if isinstance(v, Var)])
        x = tensors.reshape(x, _shape(result))
        is_taken = x.op == "input" or x in outputs
        outputs.append(tensors.op("identity", x.dtype, x.shape, x) if is_taken else x)
    return outputs


def _exact_stages(graph: Graph) -> set[Stage]:
    """The stages in which a quotient's last bit can show, as in `(x / y).floor()`.

    They are the stages that round or compare, and the maps that lead to them.
    """
    stages: set[Stage] = set()
    needed: set[Value] = set()
    for stage in reversed(graph.stages):
        jumps = stage.tensor.dtype.arithmetic != f32 or stage.tensor.dtype.bits == 8
        jumps |= _has_steps(stage.value)
        if (jumps or stage.tensor in needed) and not find(Reduce, stage.value):
            stages.add(stage)
            needed.update(stage.reads)
    return stages


def _has_steps(value: Node) -> bool:
    """Whether `value` rounds or compares floats. A clamp does not count, being continuous."""
    nodes = find(Apply, value)
    clamps = {x.operands[0] for x in nodes if x.op is Op.SELECT and as_clamp(x)}
    orders = (x for x in nodes if x.op in (Op.LT, Op.LE) and x.operands[0].dtype.is_float)
    return any(x.op in _STEPWISE for x in nodes) or not clamps.issuperset(orders)


def _report(stage: Stage, name: str, ops: Sequence[str]) -> KernelReport:
    kinds = (_KINDS[type(node)] for node in walk(stage.value) if type(node) in _KINDS)
    kind = "gemm" if _PRODUCTS.intersection(ops) else next(kinds, "map")
    return KernelReport(kind, name, " ".join(ops), tuple(origin.op for origin in stage.origins))
