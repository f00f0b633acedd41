"""The `weights` option: matrices become narrow constants, and an op that widens them.

That op is never run by itself. Fusion moves it into the loads of the products and embeddings.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stridewise.coords import Chain, Index, Var, axis, variables
from stridewise.dtypes import Array, DType, f32
from stridewise.ir.builder import Builder
from stridewise.ir.program import Constant, Operation, Program, Structured, Value, View
from stridewise.ir.rebuild import rebuild
from stridewise.ir.scalar import Apply, Arg, Extract, Node, Op, rewrite, walk
from stridewise.support.debug_hooks import compiler_pass
from stridewise.weights.formats import Quantized, quantize_all

Depths = dict[Value, frozenset[int]]


@compiler_pass
def quantize_weights(program: Program, dtype: DType) -> Program:
    makers = {x: op for op in program.every_operation() for x in op.results}
    # Each branch has a constant of its own for a matrix that they share.
    jobs: dict[str, tuple[Array, frozenset[int]]] = {}
    keys = {}
    for x, depth in _matrices(program, makers).items():
        if isinstance(constant := makers[x], Constant) and x.dtype.itemsize > dtype.itemsize:
            keys[x] = f"{constant.name}#{dtype}{sorted(depth)}"
            jobs[keys[x]] = program.weights[constant.name], depth
    done = dict(zip(jobs, quantize_all(jobs.values(), dtype)))
    stored = {x: done[key] for x, key in keys.items()}
    # Only products and embeddings read these. For any other use the constant stays as it was.
    widened: dict[Value, Value] = {}

    def rule(b: Builder, op: Operation) -> Sequence[Value] | None:
        match op:
            case Constant(results=(result,)) if quantized := stored.get(result):
                widened[result] = _widened(b, quantized, keys[result])
            case View((source,), (result,), chain, fill) if source in widened:
                widened[result] = b.view(widened[source], chain, fill.value)
            case Structured() if factors := _widened_among(_factors(op), widened):
                return b.add(_reading(op, factors))
            case Structured() if tables := _widened_among(_tables(op), widened):
                return b.add(op.reading({x: b.cast(wide, x.dtype) for x, wide in tables.items()}))
        return None

    return rebuild(program, rule)


def _matrices(program: Program, makers: Mapping[Value, Operation]) -> Depths:
    """The constant factors of products and tables of embeddings, with their rows' dimensions."""
    factors: Depths = {}
    tables: Depths = {}

    def note(into: Depths, x: Value, at: Sequence[Index], depth: frozenset[Var]) -> None:
        while isinstance(view := makers.get(x), View):
            (x,), (at, _) = view.operands, view.chain.apply(at)
        if isinstance(constant := makers.get(x), Constant) and x.dtype.is_float:
            dims = frozenset(dim for dim, index in enumerate(at) if variables(index) & depth)
            if len(x.shape) > 1 and dims and any(program.weights[constant.name].strides):
                into.setdefault(x, dims)

    for op in program.every_operation():
        if not isinstance(op, Structured):
            continue
        for x, at in zip(_factors(op), op.maps):
            note(factors, x, at or (), op.reduced)
        for table in _tables(op):
            row, column = map(axis, table.shape)
            note(tables, table, (row, column), frozenset([column]))
    return tables | factors


def _factors(op: Structured) -> Sequence[Value]:
    return op.inputs if _is_product(op) else ()


def _tables(op: Structured) -> Sequence[Value]:
    """An embedding's weight. Another table that is gathered from may hold anything: angles, say."""
    if not op.origin.op.lstrip("_").startswith("embedding"):
        return ()
    tables = (op.operands[x.position] for x in walk(*op.body) if isinstance(x, Extract))
    return [x for x in tables if len(x.shape) == 2]


def _widened_among(values: Sequence[Value], widened: Mapping[Value, Value]) -> dict[Value, Value]:
    return {x: widened[x] for x in values if x in widened}


def _is_product(op: Structured) -> bool:
    match op.reduction(0) if op.reduced else None:
        case Op.ADD, Apply(_, Op.MUL, (a, b)):
            return a is not b
    return False


def _widened(b: Builder, quantized: Quantized, name: str) -> Value:
    codes = b.constant(quantized.codes, f"{name}.codes")
    if quantized.scales is None:
        return b.cast(codes, f32)
    chain = Chain(quantized.scales.shape)
    for dim, (size, count) in enumerate(zip(codes.shape, chain.source)):
        if count != size:
            chain = chain.add_dim(dim + 1, size // count).merge(dim, 2)
    scales = b.view(b.constant(quantized.scales, f"{name}.scales"), chain)
    return b.map(lambda code, scale: code.to(f32) * scale, codes, scales)


def _reading(op: Structured, unrounded: Mapping[Value, Value]) -> Structured:
    """`op` with some factors in f32: a model in bf16 need not round what it would widen again."""
    wide = op.reading(unrounded)

    def retyped(node: Node) -> Node | None:
        if isinstance(node, Arg) and wide.operands[node.position].dtype != node.dtype:
            return Arg(f32, node.position).to(node.dtype)
        match node:
            case Apply(dtype, Op.CAST, (Apply(_, Op.CAST, (Arg() as factor,)),)):
                return factor.to(dtype) if op.operands[factor.position] in unrounded else None
        return None

    body = tuple(rewrite(node, retyped) for node in op.body)
    return replace(wide, body=body, name="generic", attributes=())
