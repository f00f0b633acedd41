"""The rules of the program form, and those about scalars that the other forms share."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from stridewise import dtypes
from stridewise.coords import Index, Shape, Symbol, Var, bounds, dims, variables
from stridewise.dtypes import DType
from stridewise.errors import VerificationError
from stridewise.ir import named, twister
from stridewise.ir.program import (
    BODY_NODES,
    Assert,
    Bernoulli,
    Call,
    Cond,
    Constant,
    Loop,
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
    Extract,
    IndexValue,
    Node,
    Op,
    walk,
)
from stridewise.weights.store import WeightStore


def verify(program: Program) -> Program:
    """Return `program`, or raise a `VerificationError` that names the first broken rule."""
    defined, verified = set(program.inputs), set()
    for number, operation in enumerate(program.operations):
        try:
            require(defined.issuperset(operation.operands), "an operand is not defined before it")
            require(defined.isdisjoint(operation.results), "a result is defined twice")
            if (structure := operation.structure) not in verified:
                verify_operation(operation)
                verified.add(structure)
            if isinstance(operation, Constant):
                _verify_data(operation, program.weights)
        except VerificationError as error:
            name = operation.origin if any(operation.origin) else type(operation).__name__
            raise VerificationError(f"Operation {number} ({name}): {error}.") from None
        defined.update(operation.results)
    require(defined.issuperset(program.results), "A result of the program is never defined.")
    return program


def require(condition: bool, message: str) -> None:
    if not condition:
        raise VerificationError(message)


def _verify_data(constant: Constant, weights: WeightStore) -> None:
    require(constant.name in weights, f"the store has no weight named '{constant.name}'")
    data, (result,) = weights[constant.name], constant.results
    fits = (data.dtype, data.shape) == (result.dtype.numpy, result.shape)
    require(fits, f"the data of '{constant.name}' does not have the result's type")


def shapes_agree(a: Shape, b: Shape) -> bool:
    """Whether two shapes can be equal. Symbolic sizes that differ are guarded in the kernels."""
    return len(a) == len(b) and all(bounds(m - n)[0] <= 0 <= bounds(m - n)[1] for m, n in zip(a, b))


def _alike(values: Sequence[Value], others: Sequence[Value]) -> bool:
    return len(values) == len(others) and all(
        a.dtype == b.dtype and shapes_agree(a.shape, b.shape) for a, b in zip(values, others)
    )


def _are_positions(values: Sequence[Value], count: int, shape: Shape) -> bool:
    return len(values) == count and all(
        x.dtype in INDEX_TYPES and shapes_agree(x.shape, shape) for x in values
    )


def verify_operation(operation: Operation) -> None:
    for result in operation.results:
        require(all(bounds(size)[1] >= 0 for size in result.shape), "a size is negative")
    match operation:
        case Constant((), (_,)) | Call():
            pass
        case View((source,), (result,), chain, fill):
            require(source.dtype == result.dtype == fill.dtype, "a view cannot change the dtype")
            begins = shapes_agree(chain.source, source.shape)
            ends = shapes_agree(chain.shape, result.shape)
            require(
                begins and ends, "the chain does not lead from the operand's shape to the result's"
            )
            for step in chain.maps:
                for dim, (index, size) in enumerate(zip(step.results, step.lower)):
                    if dim not in step.checked and 0 not in step.upper:
                        verify_in_bounds(index, size)
        case Scan((source,), (result,), combiner, dim):
            require((source.dtype, source.shape) == (result.dtype, result.shape), "types differ")
            verify_combiner(combiner, source.dtype)
            require(0 <= dim < len(source.shape), "the dimension is out of range")
        case Sort((keys,), results, dim):
            require(_are_positions(results, 1, keys.shape), "it must yield positions")
            require(0 <= dim < len(keys.shape), "the dimension is out of range")
        case Scatter((base, updates, *coordinates), results, combiner):
            require(_alike(results, [base]) and updates.dtype == base.dtype, "types differ")
            placed = _are_positions(coordinates, len(base.shape), updates.shape)
            require(placed, "each update needs an i32 or an i64 for each dimension")
            if combiner:
                verify_combiner(combiner, base.dtype)
        case Cond((condition, *arguments), results, branches):
            require(_alike([condition], [Value(dtypes.boolean, ())]), "a condition is one bool")
            for branch in map(verify, branches):
                fits = _alike(branch.inputs, arguments) and _alike(branch.results, results)
                require(fits, "a branch has other types than the op")
        case Loop():
            _verify_loop(operation)
        case Bernoulli((states,), (mask,)):
            are_states = (states.dtype, states.shape[1:]) == (dtypes.i32, (twister.WORDS,))
            require(are_states, "each row of the operand must be a state")
            require((mask.dtype, len(mask.shape)) == (dtypes.boolean, 1), "it must yield a mask")
        case Assert((source,)):
            require(not source.dtype.is_float, "only integers and bools can be asserted on")
        case Structured():
            _verify_structured(operation)
        case _:
            raise VerificationError("no kind of operation has such operands and results")


def _verify_loop(op: Loop) -> None:
    """Sizes must be the same expressions, since no kernel stands between two iterations."""

    def types(values: Sequence[Value], *leading: Index) -> list[tuple[DType, Shape]]:
        return [(x.dtype, (*leading, *x.shape)) for x in values]

    body, (state, sequences, captured) = verify(op.body), op.split(op.operands)
    require((len(state), len(sequences)) == (op.carried, op.scanned), "it has too few operands")
    require(all(x.shape for x in sequences), "a sequence needs a dimension")
    if op.count is None:
        has_flag = types(state[:1]) == [(dtypes.boolean, ())]
        require(has_flag, "with no sequence, its state must start with one bool")
        require(len(op.results) == op.carried, "with no sequence, it cannot stack rows")
    count = 0 if op.count is None else op.count
    taken, rows, rest = op.split(body.inputs)
    given, made = body.results[: op.carried], body.results[op.carried :]
    require(types(state) == types(taken) == types(given), "the state must keep its types and sizes")
    fits = types(rows, count) == types(sequences) and _alike(rest, captured)
    fits &= types(given) + types(made, count) == types(op.results)
    require(fits, "the body has other types than the op")


def verify_in_bounds(index: Index, size: Index) -> None:
    """Only static sizes are checked, since intervals say little about symbolic ones."""
    is_static = (isinstance(v.extent, int) and not isinstance(v, Symbol) for v in variables(index))
    if isinstance(size, int) and all(is_static):
        low, high = bounds(index)
        require(low >= 0 and high < size, f"the index {index} leaves a dimension of size {size}")


def _verify_structured(op: Structured) -> None:
    extents = tuple(loop.extent for loop in op.loops)
    require(op.loops == dims(extents) and op.reduced <= set(op.loops), "the loops are malformed")
    require(len(op.maps) == len(op.operands), "each operand needs one map")
    require(len(op.result_maps) == len(op.body) == len(op.results), "each result needs one map")
    require(op.accumulates or not op.reduced, "a reduction needs initial values")
    for value, coords in zip(op.operands + op.results, op.maps + op.result_maps):
        if coords is not None:
            require(len(coords) == len(value.shape), "a map does not have its tensor's rank")
            for index, size in zip(coords, value.shape):
                _verify_scope(variables(index), op)
                if 0 not in extents:
                    verify_in_bounds(index, size)
    for value, coords, node in zip(op.results, op.result_maps, op.body):
        written = [index for index in coords if index != 0]
        parallel = set(op.loops) - op.reduced
        once = len(written) == len(set(written)) and set(written) <= parallel
        once &= all(loop.extent == 1 for loop in parallel.difference(written))
        sizes = tuple(index.extent if isinstance(index, Var) else 1 for index in coords)
        once &= shapes_agree(sizes, value.shape)
        require(once, "a result's map must cover it exactly once")
        require(node.dtype == value.dtype, f"the body yields {node.dtype} for {value.dtype}")
    if op.accumulates:
        same = _alike(op.operands[len(op.inputs) :], op.results)
        require(same and op.maps[len(op.inputs) :] == op.result_maps, "initial values must match")
    for node in walk(*op.body):
        _verify_node(node, op)
    if op.name != "generic":
        require(op.name in named.TABLE, f"there is no op named {op.name}")
        result = op.results[0]
        meant = named.instantiate(
            op.name, op.operands, result.dtype, result.shape, **dict(op.attributes)
        )
        same = (op.loops, op.maps, op.body) == (meant.loops, meant.maps, meant.body)
        require(same, f"it is not what {op.name} means")


def _verify_scope(used: frozenset[Var], op: Structured) -> None:
    unknown = [v for v in used if v not in op.loops and not isinstance(v, Symbol)]
    require(not unknown, f"{unknown} are not loops of this op")


def _operand(node: Arg | Extract, op: Structured) -> Value:
    exists = node.position < len(op.operands) and op.operands[node.position].dtype == node.dtype
    require(exists, f"operand {node.position} is missing, or is not {node.dtype}")
    return op.operands[node.position]


def _verify_node(node: Node, op: Structured) -> None:
    verify_scalar(node, BODY_NODES)
    match node:
        case Arg(_, position):
            _operand(node, op)
            require(op.maps[position] is not None, f"operand {position} has no map")
        case Extract(_, _, at):
            require(len(at) == len(_operand(node, op).shape), "a gather has the wrong rank")
            require(all(x.dtype in INDEX_TYPES for x in at), "coordinates must be i32 or i64")
        case IndexValue():
            _verify_scope(node.variables, op)


def verify_scalar(node: Node, allowed: tuple[type[Node], ...]) -> None:
    """The rules for a node in any form. `allowed` lists the kinds that the form may hold."""
    if not isinstance(node, allowed):
        raise VerificationError(f"{type(node).__name__} cannot be in this form")
    match node:
        case IndexValue(dtype):
            require(dtype in INDEX_TYPES, "an index must be i32 or i64")
        case Apply(dtype, op, operands):
            verify_types(op, tuple(x.dtype for x in operands), dtype)


@functools.cache
def verify_types(op: Op, operands: tuple[DType, ...], result: DType) -> None:
    require(len(operands) == op.arity, f"{op!r} takes {op.arity} operands")
    types = list(operands)
    if op is Op.SELECT:
        require(types.pop(0) == dtypes.boolean, "a condition must be bool")
    require(len(set(types)) == 1 and op.takes(types[0]), f"{op!r} cannot take {types}")
    if op is Op.BITCAST:
        require(result.bits == types[0].bits, "a bitcast must keep the width")
    elif op is not Op.CAST:
        expected = dtypes.boolean if op in COMPARISONS else types[0]
        require(result == expected, f"{op!r} of {types} is not {result}")


def verify_combiner(combiner: Op, dtype: DType) -> None:
    require(combiner in COMBINERS and combiner.takes(dtype), "bad combiner")
