"""Constant folding: what depends only on weights is computed once, by the interpreter."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from stridewise.coords import Index, Symbol, at_most, variables
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.ir import interpret
from stridewise.ir.program import (
    Assert,
    Constant,
    Operation,
    Program,
    Structured,
    Value,
    View,
    sources,
)
from stridewise.ir.quantized import is_dequantize
from stridewise.ir.scalar import walk
from stridewise.passes.program.trim import trim_weights
from stridewise.support.debug_hooks import compiler_pass
from stridewise.weights.store import derived_name, generated_name

_SMALL_BYTES = 1 << 18
"""Folding may grow a tensor up to this size."""
_MOST_STEPS = 1 << 26
"""Longer loop nests run faster as kernels on every call than once in the interpreter."""


@compiler_pass
def fold_constants(program: Program) -> Program:
    operations, computed, folded = _plan(program)
    rest = program.with_operations(op for op in operations if op not in folded).operations
    staying = {*program.results, *(x for op in rest for x in op.operands)}
    # A view that only kernels read is not computed.
    needed = sources(
        computed,
        (x for op in computed if _is_wanted(op, folded) for x in (*op.operands, *op.results)),
    )
    computed = [
        op for op in computed if isinstance(op, Assert) or not needed.isdisjoint(op.results)
    ]
    last_use = {x: op for op in computed for x in op.operands}
    known: dict[Value, Array] = {}
    replacements: dict[Operation, list[Operation]] = {}
    weights: dict[str, Array] = {}
    # A result is named after the matrices behind it, so that `keep_wide` can find their modules.
    matrices: dict[Value, dict[str, None]] = {}

    def constant(operation: Operation, x: Value) -> Constant:
        data = _compact(known[x])
        if isinstance(operation, Constant):
            name = operation.name
        elif matrices[x]:
            name = derived_name(data, matrices[x])
        else:
            name = generated_name(data, operation.origin.module)
        weights[name] = data
        return Constant((), (x,), name, origin=operation.origin)

    for operation in computed:
        operands = [known[x] for x in operation.operands]
        if isinstance(operation, Assert):
            # An assertion that fails stays, so that the call raises, as it does in eager.
            replacements[operation] = [] if _holds(operation, *operands) else [operation]
        else:
            results = interpret.execute(operation, operands, {}, program.weights)
            known.update(zip(operation.results, results))
            behind = dict.fromkeys(name for x in operation.operands for name in matrices[x])
            if isinstance(operation, Constant) and results[0].ndim > 1:
                behind[operation.name] = None
            matrices |= dict.fromkeys(operation.results, behind)
            if operation in folded:
                kept = (x for x in operation.results if x in staying)
                replacements[operation] = [constant(operation, x) for x in kept]
        # Intermediates are freed at once, since each may be as large as a weight.
        for x in {*operation.operands, *operation.results}:
            if last_use.get(x, operation) is operation:
                del known[x]
    body = (new for op in operations for new in replacements.get(op, [op]))
    return trim_weights(program.with_operations(body, weights))


class _Plan(NamedTuple):
    operations: list[Operation]
    computed: list[Operation]
    """The operations that the interpreter runs."""
    folded: set[Operation]
    """The computed operations that are replaced by their results."""


def _plan(program: Program) -> _Plan:
    plan = _Plan([], [], set())
    footprint: dict[Value, Index] = {}  # The bytes of weights behind each known value.
    asserted: set[object] = set()
    for operation in program.operations:
        operation = operation.with_regions(fold_constants)
        if isinstance(operation, Assert):
            claim = operation.operands, operation.low, operation.high
            if claim in asserted:
                continue
            asserted.add(claim)
        plan.operations.append(operation)
        stored = sum(footprint.get(x, 0) for x in operation.operands)
        if not _can_fold(operation, footprint, stored):
            continue
        plan.computed.append(operation)
        # Views stay views, and arithmetic on positions stays visible to range analysis.
        if isinstance(operation, View) or _is_positional(operation, stored):
            footprint |= dict.fromkeys(operation.results, stored)
        else:
            plan.folded.add(operation)
            footprint |= {x: x.size * x.dtype.itemsize * (x.size != 1) for x in operation.results}
    return plan


def _is_wanted(operation: Operation, folded: Container[Operation]) -> bool:
    return operation in folded or isinstance(operation, Assert)


def _holds(operation: Assert, values: Array) -> bool:
    try:
        interpret.execute(operation, [values], {})
    except InputError:
        return False
    return True


def _can_fold(operation: Operation, known: Container[Value], stored: Index) -> bool:
    if isinstance(operation, Constant):
        return True
    if operation.cuts_program or not all(x in known for x in operation.operands):
        return False
    body = operation.body if isinstance(operation, Structured) else ()
    if _has_symbols(operation) or any(map(is_dequantize, walk(*body))):
        return False
    loops = operation.loops if isinstance(operation, Structured) else ()
    if math.prod(loop.bounds[1] + 1 for loop in loops) > _MOST_STEPS:
        return False
    size = sum(x.size * x.dtype.itemsize for x in operation.results)
    return at_most(size, stored) or at_most(size, _SMALL_BYTES)


def _has_symbols(operation: Operation) -> bool:
    indices: list[Index] = [size for x in operation.results for size in x.shape]
    match operation:
        case View(chain=chain):
            indices += [index for step in chain.maps for index in step.upper + step.results]
        case Structured(loops=loops, maps=maps, body=body):
            indices += [loop.extent for loop in loops]
            indices += [index for coords in maps for index in coords or ()]
            indices += [v for node in body for v in node.variables]
        case Assert(low=low, high=high):
            indices += [low, high]
    return any(isinstance(v, Symbol) for index in indices for v in variables(index))


def _is_positional(operation: Operation, stored: Index) -> bool:
    is_map = isinstance(operation, Structured) and not operation.reduced
    return is_map and stored == 0 and not any(x.dtype.is_float for x in operation.results)


def _compact(array: Array) -> Array:
    """A small array whose elements all have the same bits becomes one element, broadcast."""
    if 1 < array.size <= _SMALL_BYTES and array.dtype.kind != "c":
        bits = array.view(f"u{array.itemsize}")
        if (bits == bits.flat[0]).all():
            return np.broadcast_to(array.flat[0], array.shape)
    return array
