"""New weights, computed from expressions of the weights that a graph has."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.coords import Index, Symbol, Var
from stridewise.coords.arrays import concrete, on_grid
from stridewise.coords.loops import extents
from stridewise.dtypes import BY_NAME, Array
from stridewise.ir.scalar import Apply, Const, IndexValue, Node, walk
from stridewise.ir.stages import Element, Weight
from stridewise.weights.store import generated_name

_CHUNK = 1 << 20
"""About this many elements are evaluated at once, which bounds the temporaries."""


def can_evaluate(node: Node) -> bool:
    """Whether `node` is plain arithmetic on weights, over loops of fixed lengths."""

    def is_known(x: Node) -> bool:
        if isinstance(x, Element):
            return isinstance(x.tensor, Weight) and not x.checks
        return isinstance(x, Const | IndexValue | Apply)

    is_static = all(isinstance(v.extent, int) and not isinstance(v, Symbol) for v in node.variables)
    return is_static and all(map(is_known, walk(node)))


def evaluate(node: Node, axes: Sequence[Var], summed: Sequence[Var] = ()) -> Array:
    """`node` at each point of `axes`, summed over the axes `summed` in 32-bit integers."""
    loops = [*axes, *summed]
    shape = concrete(extents(loops), {})
    result = np.empty(shape[: len(axes)], np.int32 if summed else node.dtype.numpy)
    steps = list(shape)
    for dim in range(len(axes)):
        steps[dim] = min(max(_CHUNK * shape[dim] // math.prod(steps), 1), shape[dim])
    for corner in itertools.product(*(range(0, n, step) for n, step in zip(shape, steps))):
        spans = [range(i, min(i + step, n)) for i, step, n in zip(corner, steps, shape)]
        chunk = np.broadcast_to(_on_grid(node, dict(zip(loops, spans))), [*map(len, spans)])
        if summed:
            chunk = chunk.sum(tuple(range(len(axes), len(loops))), np.int32)
        result[tuple(slice(x.start, x.stop) for x in spans[: len(axes)])] = chunk
    return result


def new_weight(data: Array, at: Sequence[Index]) -> Node:
    """A read of a weight that holds `data`."""
    dtype = BY_NAME[data.dtype.name]
    weight = Weight(dtype, data.shape, arrays=(data,), sources=(generated_name(data),))
    return Element(dtype, weight, tuple(at))


def _on_grid(root: Node, spans: Mapping[Var, range]) -> Array:
    points = dict(zip(spans, np.ix_(*spans.values())))
    values: dict[Node, Any] = {}
    for node in walk(root):
        match node:
            case Const():
                values[node] = node.array
            case IndexValue(dtype, index):
                values[node] = np.asarray(on_grid(index, points)).astype(dtype.numpy)
            case Element(_, Weight() as weight, at):
                values[node] = weight.data[tuple(on_grid(index, points) for index in at)]
            case Apply(dtype, op, operands):
                values[node] = op.compute(dtype, *(values[x] for x in operands))
    return np.asarray(values[root])
