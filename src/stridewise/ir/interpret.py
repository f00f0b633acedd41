"""The NumPy reference that says what each operation means. It shares nothing with the kernels."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.coords import Var, evaluate, variables
from stridewise.coords.arrays import Sizes, concrete, on_grid, view
from stridewise.dtypes import Array, DType
from stridewise.ir import twister
from stridewise.ir.program import (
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
    View,
)
from stridewise.ir.scalar import Apply, Arg, Const, Extract, IndexValue, Node, Op, identity, walk
from stridewise.weights.store import NO_WEIGHTS, WeightStore

_BLOCK = 1 << 16
"""Operations are evaluated in blocks of this many elements, which bounds the temporaries."""

_UFUNCS: dict[Op, np.ufunc] = {
    Op.ADD: np.add,
    Op.MUL: np.multiply,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
}


def run(program: Program, arrays: Sequence[Array], sizes: Sizes) -> list[Array]:
    known = dict(zip(program.inputs, arrays))
    last_use = {x: op for op in program.operations for x in op.operands}
    for operation in program.operations:
        results = execute(operation, [known[x] for x in operation.operands], sizes, program.weights)
        known.update(zip(operation.results, results))
        for x in set(operation.operands).difference(program.results):
            if last_use[x] is operation:
                del known[x]
    return [np.array(known[x], order="C") for x in program.results]


def execute(
    operation: Operation, operands: Sequence[Array], sizes: Sizes, weights: WeightStore = NO_WEIGHTS
) -> Sequence[Array]:
    for x in operation.results if isinstance(operation, View | Structured) else ():
        if evaluate(x.size, sizes) * x.dtype.itemsize > sys.maxsize:  # NumPy gives a ValueError.
            raise MemoryError(f"Cannot allocate {x.dtype}{list(concrete(x.shape, sizes))}.")
    match operation:
        case Constant():
            return [weights[operation.name]]
        case View():
            return [view(operands[0], operation.chain, operation.fill.array, sizes)]
        case Structured():
            with np.errstate(all="ignore"):
                return _structured(operation, operands, sizes)
        case Scan():
            return [_by_rows(_scan, operation, operands[0])]
        case Sort():
            return [_by_rows(_sort, operation, operands[0])]
        case Bernoulli(results=(mask,), probability=probability):
            return [twister.reference(operands[0], evaluate(mask.size, sizes), probability)]
        case Scatter():
            return [_scatter(operation, *operands)]
        case Cond(branches=(if_true, if_false)):
            return run(if_true if operands[0] else if_false, operands[1:], sizes)
        case Loop():
            return _loop(operation, operands, sizes)
        case Assert():
            low, high = concrete((operation.low, operation.high), sizes)
            values = operands[0].astype(np.int64)
            if (bad := values[(values < low) | (values >= high)]).size:
                raise operation.error.for_range(operation.message, int(bad.max()), low, high)
            return []
    assert isinstance(operation, Call)
    assert isinstance(sizes, dict)
    return operation.function(operands, sizes)


def _loop(op: Loop, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
    """Each iteration gets a copy of the sizes, to which its fallbacks add their own."""
    state, sequences, captured = op.split(operands)
    if not sequences:
        while state[0]:
            state = run(op.body, [*state, *captured], dict(sizes))
        return state
    stacked = [np.empty(concrete(x.shape, sizes), x.dtype.numpy) for x in op.results[op.carried :]]
    for i in op.order(len(sequences[0])):
        made = run(op.body, [*state, *(x[i, ...] for x in sequences), *captured], dict(sizes))
        state = made[: op.carried]
        for whole, row in zip(stacked, made[op.carried :]):
            whole[i] = row
    return [*state, *stacked]


def _exact(dtype: DType) -> np.dtype[Any]:
    """The type to accumulate in, so that the order of a sum does not show."""
    return np.dtype(np.float64) if dtype.is_float else dtype.numpy


def _by_rows(compute: Callable[[Any, Array], Array], op: Scan | Sort, operand: Array) -> Array:
    """`compute` takes a matrix whose rows lie along `op.dim`."""
    moved = np.moveaxis(operand, op.dim, -1)
    rows = moved.reshape(math.prod(moved.shape[:-1]), moved.shape[-1])
    result = np.empty(rows.shape, op.results[0].dtype.numpy)
    count = max(1, _BLOCK // max(1, rows.shape[1]))
    for start in range(0, len(rows), count):
        wide = rows[start : start + count].astype(_exact(op.operands[0].dtype))
        result[start : start + count] = compute(op, wide)
    return np.moveaxis(result.reshape(moved.shape), -1, op.dim)


def _scan(op: Scan, rows: Array) -> Array:
    with np.errstate(all="ignore"):
        running = _UFUNCS[op.combiner].accumulate(rows, 1, rows.dtype, out=rows)
    return Op.CAST.compute(op.results[0].dtype, running)


def _sort(op: Sort, rows: Array) -> Array:
    if not op.descending:
        return np.argsort(rows, stable=True)
    return np.asarray(rows.shape[1] - 1 - np.argsort(rows[:, ::-1], stable=True)[:, ::-1])


def _scatter(op: Scatter, base: Array, updates: Array, *coordinates: Array) -> Array:
    result = np.array(base)
    for point in np.ndindex(updates.shape):
        at = tuple(int(coordinate[point]) for coordinate in coordinates)
        if all(0 <= i < size for i, size in zip(at, base.shape)):
            new, dtype = updates[point], op.results[0].dtype
            result[at] = op.combiner.compute(dtype, result[at], new) if op.combiner else new
    return result


def _structured(op: Structured, operands: Sequence[Array], sizes: Sizes) -> list[Array]:
    extents = {loop: evaluate(loop.extent, sizes) for loop in op.loops}
    if op.accumulates:
        results = [np.array(initial) for initial in operands[len(op.inputs) :]]
    else:
        results = [np.empty(concrete(x.shape, sizes), x.dtype.numpy) for x in op.results]
    if 0 in extents.values():
        return results
    reduced = {loop: n for loop, n in extents.items() if loop in op.reduced}
    parallel = {loop: n for loop, n in extents.items() if loop not in op.reduced}
    rules = [rule for i in range(len(results)) if (rule := op.reduction(i))]
    is_associative = bool(reduced) and len(rules) == len(results)
    spans = [loops for rule in rules for loops in _spans(op, *rule)] if is_associative else []
    lengths = _block_lengths(extents, [*spans, set(parallel)])
    for block in _blocks(op, parallel, lengths):
        points = {**sizes, **block}
        first = points | dict.fromkeys(reduced, 0)
        places = [tuple(on_grid(index, first) for index in coords) for coords in op.result_maps]
        if is_associative:
            for result, place, (combiner, term) in zip(results, places, rules):
                parts = (
                    _reduce(op, combiner, term, operands, points | inner)
                    for inner in _blocks(op, reduced, lengths)
                )
                total = functools.reduce(_UFUNCS[combiner], parts)
                _store(result, place, combiner.compute(term.dtype, result[place], total))
            continue
        for step in itertools.product(*map(range, reduced.values())):
            here = points | dict(zip(reduced, step))
            values = _evaluate(op, op.body, [*operands[: len(op.inputs)], *results], here)
            for result, place, value in zip(results, places, [np.array(x) for x in values]):
                _store(result, place, value)
    return results


def _spans(op: Structured, combiner: Op, term: Node) -> list[set[Var]]:
    """The loops of each array that `_reduce` makes."""

    def loops_of(factor: Node) -> set[Var]:
        maps = (op.maps[x.position] or () for x in walk(factor) if isinstance(x, Arg))
        read = {v for at in maps for index in at for v in variables(index)}
        return (read | factor.variables) & set(op.loops)

    factors = _factors(combiner, term)
    return [*map(loops_of, factors)] if factors else [set(op.loops)]


def _factors(combiner: Op, term: Node) -> tuple[Node, ...]:
    is_product = combiner is Op.ADD and isinstance(term, Apply) and term.op is Op.MUL
    return term.children if is_product else ()


def _block_lengths(extents: Mapping[Var, int], arrays: Sequence[set[Var]]) -> dict[Var, int]:
    """Lengths of loops at which no array, given as its loops, has more than `_BLOCK` elements."""
    lengths = dict(extents)
    for loops in arrays:
        while math.prod(lengths[loop] for loop in loops) > _BLOCK:
            longest = max((loop for loop in lengths if loop in loops), key=lengths.__getitem__)
            lengths[longest] = (lengths[longest] + 1) // 2
    return lengths


def _blocks(
    op: Structured, extents: Mapping[Var, int], lengths: Mapping[Var, int]
) -> Iterator[dict[Var, Array]]:
    """The values of some of `op`'s loops, block by block, each along its own dimension."""
    shapes = {loop: [-1 if x is loop else 1 for x in op.loops] for loop in extents}
    for starts in itertools.product(*(range(0, n, lengths[x]) for x, n in extents.items())):
        yield {
            loop: np.arange(start, min(start + lengths[loop], n)).reshape(shapes[loop])
            for (loop, n), start in zip(extents.items(), starts)
        }


def _store(result: Array, place: tuple[Any, ...], value: Array) -> None:
    result[place] = value if any(np.ndim(at) for at in place) else value.reshape(())


def _reduce(
    op: Structured,
    combiner: Op,
    term: Node,
    operands: Sequence[Array],
    points: Mapping[Var, Any],
) -> Array:
    extents = [points[loop].size for loop in op.loops]
    over = tuple(i for i, loop in enumerate(op.loops) if loop in op.reduced)
    wide = _exact(term.dtype)
    if factors := _factors(combiner, term):
        # einsum spares a contraction the memory of its whole loop nest.
        arguments: list[Any] = []
        for factor in _evaluate(op, factors, operands, points):
            varying = [i for i, size in enumerate(np.shape(factor)) if size > 1]
            arguments += [np.squeeze(factor).astype(wide), varying]
        seen = {*arguments[1], *arguments[3]}
        kept = sorted(seen.difference(over))
        total = np.einsum(*arguments, kept, optimize=True)
        total = total * np.asarray(math.prod(extents[i] for i in set(over) - seen)).astype(wide)
        return np.reshape(total, [n if i in kept else 1 for i, n in enumerate(extents)])
    terms = np.broadcast_to(_evaluate(op, [term], operands, points)[0].astype(wide), extents)
    start = identity(combiner, term.dtype).array.astype(wide)
    return np.asarray(_UFUNCS[combiner].reduce(terms, over, wide, keepdims=True, initial=start))


def _evaluate(
    op: Structured, roots: Sequence[Node], operands: Sequence[Array], points: Mapping[Var, Any]
) -> list[Array]:
    values: dict[Node, Any] = {}
    for node in walk(*roots):
        children = [values[child] for child in node.children]
        match node:
            case Const():
                values[node] = node.array
            case IndexValue(dtype, index):
                values[node] = np.asarray(on_grid(index, points), np.int64).astype(dtype.numpy)
            case Arg(_, position):
                at = tuple(on_grid(index, points) for index in op.maps[position] or ())
                values[node] = operands[position][at]
            case Extract(dtype, position, _):
                table = operands[position]
                at = tuple(np.clip(i, 0, n - 1) for i, n in zip(children, table.shape))
                values[node] = table[at] if table.size else np.zeros((), dtype.numpy)
            case Apply(dtype, scalar, _):
                values[node] = scalar.compute(dtype, *children)
    return [np.asarray(values[root]) for root in roots]
