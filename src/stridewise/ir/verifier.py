"""The rules that every program obeys."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise import dtypes
from stridewise.coords import Index, Shape, Symbol, Var, bounds, dims, variables
from stridewise.errors import VerificationError
from stridewise.ir import named
from stridewise.ir.program import (
    Assert,
    Cond,
    Constant,
    Operation,
    Program,
    Scan,
    Scatter,
    Sort,
    Structured,
    Value,
    View,
)
from stridewise.ir.scalar import (
    COMBINERS,
    COMPARISONS,
    INDEX_TYPES,
    Apply,
    Arg,
    Const,
    Extract,
    IndexValue,
    Node,
    Op,
    walk,
)
from stridewise.weights.store import WeightStore


def verify(program: Program) -> Program:
    """Return `program`, or raise a `VerificationError` that names the first broken rule."""
    defined = set(program.inputs)
    for number, operation in enumerate(program.operations):
        try:
            _require(defined.issuperset(operation.operands), "an operand is not defined before it")
            _require(defined.isdisjoint(operation.results), "a result is defined twice")
            verify_operation(operation)
            if isinstance(operation, Constant):
                _verify_data(operation, program.weights)
        except VerificationError as error:
            name = operation.origin if any(operation.origin) else type(operation).__name__
            raise VerificationError(f"Operation {number} ({name}): {error}.") from None
        defined.update(operation.results)
    _require(defined.issuperset(program.results), "A result of the program is never defined.")
    return program


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise VerificationError(message)


def _verify_data(constant: Constant, weights: WeightStore) -> None:
    _require(constant.name in weights, f"the store has no weight named '{constant.name}'")
    data, (result,) = weights[constant.name], constant.results
    fits = (data.dtype, data.shape) == (result.dtype.numpy, result.shape)
    _require(fits, f"the data of '{constant.name}' does not have the result's type")


def _agree(a: Shape, b: Shape) -> bool:
    """Whether two shapes can be equal. Symbolic sizes that differ are guarded in the kernels."""
    return len(a) == len(b) and all(bounds(m - n)[0] <= 0 <= bounds(m - n)[1] for m, n in zip(a, b))


def _alike(values: Sequence[Value], others: Sequence[Value]) -> bool:
    return len(values) == len(others) and all(
        a.dtype == b.dtype and _agree(a.shape, b.shape) for a, b in zip(values, others)
    )


def _are_positions(values: Sequence[Value], count: int, shape: Shape) -> bool:
    return len(values) == count and all(
        x.dtype in INDEX_TYPES and _agree(x.shape, shape) for x in values
    )


def verify_operation(operation: Operation) -> None:
    for result in operation.results:
        _require(all(bounds(size)[1] >= 0 for size in result.shape), "a size is negative")
    match operation:
        case Constant((), (_,)):
            pass
        case View((source,), (result,), chain, fill):
            _require(source.dtype == result.dtype == fill.dtype, "a view cannot change the dtype")
            ends = _agree(chain.source, source.shape) and _agree(chain.shape, result.shape)
            _require(ends, "the chain does not lead from the operand's shape to the result's")
            for step in chain.maps:
                for dim, (index, size) in enumerate(zip(step.results, step.lower)):
                    if dim not in step.checked and 0 not in step.upper:
                        _verify_in_bounds(index, size)
        case Scan((source,), (result,), combiner, dim):
            _require((source.dtype, source.shape) == (result.dtype, result.shape), "types differ")
            _require(combiner in COMBINERS and combiner.takes(source.dtype), "bad combiner")
            _require(0 <= dim < len(source.shape), "the dimension is out of range")
        case Sort((keys,), results, dim):
            _require(_are_positions(results, 1, keys.shape), "it must yield positions")
            _require(0 <= dim < len(keys.shape), "the dimension is out of range")
        case Scatter((base, updates, *coordinates), results, combiner):
            _require(_alike(results, [base]) and updates.dtype == base.dtype, "types differ")
            placed = _are_positions(coordinates, len(base.shape), updates.shape)
            _require(placed, "each update needs an i32 or an i64 for each dimension")
            if combiner:
                _require(combiner in COMBINERS and combiner.takes(base.dtype), "bad combiner")
        case Cond((condition, *arguments), results, branches):
            _require(_alike([condition], [Value(dtypes.boolean, ())]), "a condition is one bool")
            for branch in map(verify, branches):
                fits = _alike(branch.inputs, arguments) and _alike(branch.results, results)
                _require(fits, "a branch has other types than the op")
        case Assert((source,)):
            _require(not source.dtype.is_float, "only integers and bools can be asserted on")
        case Structured():
            _verify_structured(operation)


def _verify_in_bounds(index: Index, size: Index) -> None:
    if isinstance(size, int) and all(isinstance(v.extent, int) and not isinstance(v, Symbol)
                                     for v in variables(index)):  # fmt: skip
        low, high = bounds(index)
        _require(low >= 0 and high < size, f"the index {index} leaves a dimension of size {size}")


def _verify_structured(op: Structured) -> None:
    extents = tuple(loop.extent for loop in op.loops)
    _require(op.loops == dims(extents) and op.reduced <= set(op.loops), "the loops are malformed")
    _require(len(op.maps) == len(op.operands), "each operand needs one map")
    _require(len(op.result_maps) == len(op.body) == len(op.results), "each result needs one map")
    _require(op.accumulates or not op.reduced, "a reduction needs initial values")
    for value, coords in zip(op.operands + op.results, op.maps + op.result_maps):
        if coords is not None:
            _require(len(coords) == len(value.shape), "a map does not have its tensor's rank")
            for index, size in zip(coords, value.shape):
                _verify_scope(variables(index), op)
                if 0 not in extents:
                    _verify_in_bounds(index, size)
    for value, coords, node in zip(op.results, op.result_maps, op.body):
        written = [index for index in coords if index != 0]
        parallel = set(op.loops) - op.reduced
        once = len(written) == len(set(written)) and set(written) <= parallel
        once &= all(loop.extent == 1 for loop in parallel.difference(written))
        sizes = tuple(index.extent if isinstance(index, Var) else 1 for index in coords)
        _require(once and _agree(sizes, value.shape), "a result's map must cover it exactly once")
        _require(node.dtype == value.dtype, f"the body yields {node.dtype} for {value.dtype}")
    if op.accumulates:
        same = _alike(op.operands[len(op.inputs) :], op.results)
        _require(same and op.maps[len(op.inputs) :] == op.result_maps, "initial values must match")
    for node in walk(*op.body):
        _verify_node(node, op)
    if op.name != "generic":
        _require(op.name in named.TABLE, f"there is no op named {op.name}")
        result = op.results[0]
        meant = named.instantiate(
            op.name, op.operands, result.dtype, result.shape, **dict(op.attributes)
        )
        same = (op.loops, op.maps, op.body) == (meant.loops, meant.maps, meant.body)
        _require(same, f"it is not what {op.name} means")


def _verify_scope(used: frozenset[Var], op: Structured) -> None:
    unknown = [v for v in used if v not in op.loops and not isinstance(v, Symbol)]
    _require(not unknown, f"{unknown} are not loops of this op")


def _operand(node: Arg | Extract, op: Structured) -> Value:
    exists = node.position < len(op.operands) and op.operands[node.position].dtype == node.dtype
    _require(exists, f"operand {node.position} is missing, or is not {node.dtype}")
    return op.operands[node.position]


def _verify_node(node: Node, op: Structured) -> None:
    match node:
        case Arg(_, position):
            _operand(node, op)
            _require(op.maps[position] is not None, f"operand {position} has no map")
        case Extract(_, _, at):
            _require(len(at) == len(_operand(node, op).shape), "a gather has the wrong rank")
            _require(all(x.dtype in INDEX_TYPES for x in at), "coordinates must be i32 or i64")
        case IndexValue(dtype):
            _require(dtype in INDEX_TYPES, "an index must be i32 or i64")
            _verify_scope(node.variables, op)
        case Apply(dtype, scalar, operands):
            _require(len(operands) == scalar.arity, f"{scalar!r} takes {scalar.arity} operands")
            types = [x.dtype for x in operands]
            if scalar is Op.SELECT:
                _require(types.pop(0) == dtypes.boolean, "a condition must be bool")
            _require(
                len(set(types)) == 1 and scalar.takes(types[0]), f"{scalar!r} cannot take {types}"
            )
            if scalar is Op.BITCAST:
                _require(dtype.bits == types[0].bits, "a bitcast must keep the width")
            elif scalar is not Op.CAST:
                expected = dtypes.boolean if scalar in COMPARISONS else types[0]
                _require(dtype == expected, f"{scalar!r} of {types} is not {dtype}")
        case _:
            _require(isinstance(node, Const), f"{type(node).__name__} cannot be in a body")
