"""The `weights` option: each matrix becomes codes, scales and an op that dequantizes them.

That op is never run by itself. Fusion moves it into the loads of contractions and embeddings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from stridewise.coords import Chain, Index, Var, axis, variables
from stridewise.coords.arrays import concrete
from stridewise.dtypes import Array, DType, bf16, f16, f32, i8, u8
from stridewise.ir.builder import Builder
from stridewise.ir.program import Constant, Operation, Program, Structured, Value, View
from stridewise.ir.quantized import dequantize
from stridewise.ir.rebuild import rebuild
from stridewise.ir.scalar import Apply, Arg, Extract, Node, Op, rewrite, walk
from stridewise.passes.program.routes import is_product, routers, stacks
from stridewise.support.debug_hooks import compiler_pass
from stridewise.weights import nibbles
from stridewise.weights.formats import Matrix, Quantized, Storage, WeightFormat, quantize_all
from stridewise.weights.layers import Layer, LayerKey, RoundedLayers, holders_of, innermost
from stridewise.weights.rotation import block_length, is_rotation, rotated_dim, rotation
from stridewise.weights.store import is_splat


@compiler_pass
def quantize_weights(
    program: Program, storage: Storage, keep_wide: Collection[str], decided: RoundedLayers
) -> Program:
    """Store the layers as was `decided`. A variant of the program may have others, too."""
    layers = find_layers(program, storage)
    others = {
        x.key: x for x in layers.values() if x.key not in decided and not x.is_among(keep_wide)
    }
    results = quantize_all((x.format, x.data, x.k_dims) for x in others.values())
    rounded = {**decided, **{x.key: y and (x.format, y) for x, y in zip(others.values(), results)}}
    # Only contractions and embeddings read these. Any other use keeps the original constant.
    dequantized: dict[Value, Value] = {}

    def rule(b: Builder, op: Operation) -> Sequence[Value] | None:
        match op:
            case Constant(results=(x,)) if x in layers and (stored := rounded.get(layers[x].key)):
                (weight_format, arrays), k_dims = stored, layers[x].k_dims
                name = f"{op.name}#{weight_format.name}{[*k_dims]}"
                dequantized[x] = _dequantized(b, arrays, weight_format, k_dims, name)
                if weight_format.is_rotated:
                    dequantized[x] = _unrotated(
                        b, dequantized[x], rotated_dim(arrays.codes.shape, k_dims)
                    )
            case View((source,), (result,), chain, fill) if source in dequantized:
                dequantized[result] = b.view(dequantized[source], chain, fill.value)
            case Structured(operands=(source, *_)) if _widens(op) and source in dequantized:
                dequantized[op.results[0]] = dequantized[source]
            case Structured() if factors := _among(_factors(op), dequantized):
                return b.add(_reading(op, factors))
            case Structured() if tables := _among(_tables(op), dequantized):
                return b.add(op.reading({x: _rounded(b, y, x.dtype) for x, y in tables.items()}))
        return None

    return rebuild(program, rule)


def find_layers(program: Program, storage: Storage) -> dict[Value, Layer]:
    """The constants that are factors of contractions or tables of embeddings, and would shrink.

    Each branch has a constant of its own for a matrix that they share.
    """
    makers = {x: op for op in program.every_operation() for x in op.results}
    factors: dict[Value, LayerKey] = {}
    tables: dict[Value, LayerKey] = {}
    readers: dict[str, list[str]] = defaultdict(list)
    exact = routers(program)  # They are small, and an error sends a token to another expert.

    def note(into: dict[Value, LayerKey], x: Value, at: Sequence[Index], k: frozenset[Var]) -> None:
        while isinstance(step := makers.get(x), View) or (step and _widens(step)):
            x, at = step.operands[0], step.chain.apply(at)[0] if isinstance(step, View) else at
        if isinstance(constant := makers.get(x), Constant) and x.dtype.is_float:
            data = program.weights[constant.name]
            k_dims = tuple(dim for dim, index in enumerate(at) if variables(index) & k)
            if len(x.shape) > 1 and k_dims and not (is_splat(data) or is_rotation(data)):
                into.setdefault(x, (constant.name, k_dims))
                readers[constant.name].append(op.origin.module)

    for op in program.every_operation():
        if not isinstance(op, Structured):
            continue
        if _factors(op) and op not in exact:
            for x, at in (*zip(op.inputs, op.maps), *stacks(op)):
                if at:
                    note(factors, x, [index or 0 for index in at], op.reduced)
        for table in _tables(op):
            row, column = map(axis, table.shape)
            note(tables, table, (row, column), frozenset([column]))

    uses = tables | factors
    as_factors, as_tables = set(factors.values()), {name for name, _ in tables.values()}
    matrices = {
        (name, dims): Matrix(
            program.weights[name], dims, (name, dims) in as_factors, name in as_tables
        )
        for name, dims in uses.values()
    }
    layers = {
        (name, dims): Layer(name, innermost(holders_of(name) + readers[name]), x.data, dims, own)
        for ((name, dims), x), own in zip(matrices.items(), storage.formats([*matrices.values()]))
        if own and 8 * x.data.itemsize > own.bits
    }
    return {x: layers[key] for x, key in uses.items() if key in layers}


def _widens(op: Operation) -> bool:
    """Whether `op` only casts floats of 16 bits to f32, as a model does that stores them so."""
    if not isinstance(op, Structured) or op.reduced or len(op.inputs) != 1:
        return False
    (x,), is_in_order = op.inputs, op.maps == op.result_maps == (op.loops,)
    if x.dtype not in (bf16, f16) or not is_in_order or x.shape != op.results[0].shape:
        return False
    return op.body == (dequantize(Arg(x.dtype, 0).to(f32)),)


def _factors(op: Structured) -> Sequence[Value]:
    """The operands of a contraction. Any other op has none."""
    return op.inputs if is_product(op) else ()


def _tables(op: Structured) -> Sequence[Value]:
    """An embedding's weight. Other tables may hold values that must stay exact, such as angles."""
    if not op.origin.op.lstrip("_").startswith("embedding"):
        return ()
    tables = (op.operands[x.position] for x in walk(*op.body) if isinstance(x, Extract))
    return [x for x in tables if len(x.shape) == 2]


def _among(values: Sequence[Value], dequantized: Mapping[Value, Value]) -> dict[Value, Value]:
    return {x: dequantized[x] for x in values if x in dequantized}


def _dequantized(
    b: Builder, arrays: Quantized, weight_format: WeightFormat, k_dims: Sequence[int], name: str
) -> Value:
    """The matrix in f32. Its constants get names that start with `name`."""
    codes = b.constant(arrays.codes, f"{name}.codes")
    if weight_format.is_packed:
        codes = _unpacked(b, codes, nibbles.packed_dim(arrays.codes.shape, k_dims))

    def for_each_code(data: Array, role: str) -> Value:
        chain = Chain(data.shape)
        for dim, (size, count) in enumerate(zip(codes.shape, data.shape)):
            if count != size:
                chain = chain.add_dim(dim + 1, size // count).merge(dim, 2)
        return b.view(b.constant(data, f"{name}.{role}"), chain)

    optional = {"scale": arrays.scales, "zero_point": arrays.zero_points}
    others = {role: for_each_code(x, role) for role, x in optional.items() if x is not None}

    def body(code: Node, *elements: Node) -> Node:
        given = {role: x.to(f32) for role, x in zip(others, elements)}
        return dequantize(
            weight_format.decode(code.to(i8 if weight_format.is_packed else f32)).to(f32), **given
        )

    return b.map(body, codes, *others.values())


def _unpacked(b: Builder, packed: Value, dim: int) -> Value:
    """The 4-bit codes in the bytes `packed`."""
    shape = concrete(packed.shape, {})
    halves = b.generate(
        nibbles.in_words(shape, dim, 2),
        lambda at, byte: dequantize(nibbles.nibble(byte, (at[dim + 1] * 4).to(u8))),
        [b.reshape(packed, nibbles.in_words(shape, dim, 1))],
    )
    return b.reshape(halves, nibbles.unpacked_shape(shape, dim))


def _unrotated(b: Builder, matrix: Value, dim: int) -> Value:
    """A product that never runs: `passes.stages.rotations` moves the rotation to the readers."""
    order = [*(i for i in range(len(matrix.shape)) if i != dim), dim]
    rows = b.permute(matrix, order)
    *outer, channels = concrete(rows.shape, {})
    if (length := block_length(channels)) == 1:
        return matrix
    blocks = b.reshape(rows, (*outer, channels // length, length))
    kept = " ".join(f"d{i}" for i in order)
    product = b.contract(
        f"{kept} j, i j -> {kept} i", blocks, b.constant(rotation(length)), blocks.shape
    )
    return b.permute(b.reshape(product, rows.shape), [*map(order.index, sorted(order))])


def _rounded(b: Builder, table: Value, dtype: DType) -> Value:
    """A dequantized table in the model's own type. The cast is a last step of dequantizing."""
    return table if table.dtype == dtype else b.map(lambda x: dequantize(x.to(dtype)), table)


def _reading(op: Structured, unrounded: Mapping[Value, Value]) -> Structured:
    """`op` with some factors in f32: a model in bf16 need not round what it would widen again."""
    wide = op.reading(unrounded)

    def retyped(node: Node) -> Node | None:
        if isinstance(node, Arg | Extract) and wide.operands[node.position].dtype != node.dtype:
            return type(node)(f32, *node.fields[1:]).to(node.dtype)
        match node:
            case Apply(dtype, Op.CAST, (Apply(_, Op.CAST, (Arg() | Extract() as factor,)),)):
                return factor.to(dtype) if op.operands[factor.position] in unrounded else None
        return None

    body = tuple(rewrite(node, retyped) for node in op.body)
    return wide.as_generic(body=body)
