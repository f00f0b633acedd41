"""Reductions, scans, scatters and folds, in a number of whole-tensor steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

from stridewise import coords
from stridewise.coords import axis
from stridewise.dtypes import DType, boolean, f32, i32
from stridewise.errors import UnsupportedError
from stridewise.ir.ranges import Ranges
from stridewise.ir.scalar import Node, Op, apply, identity, index_value, select, substitute
from stridewise.ir.stages import Carried, Fold, InclusiveScan, Reduce, Scattered, lookup, reduce
from stridewise.targets.tosa import products, tensors
from stridewise.targets.tosa.fields import Axes, Field, Given, count, sizes
from stridewise.targets.tosa.primitives import tosa
from stridewise.targets.tosa.scalars import fits, working_type
from stridewise.targets.tosa.tensors import Tensor

_RUN = 1024
"""Floats are added in runs of this many, and so are the runs, so that long sums stay accurate."""
_MOST_UNROLLED = 4096

_NATIVE = {
    f32: {Op.ADD: "sum", Op.MUL: "product", Op.MAX: "max", Op.MIN: "min"},
    i32: {Op.MAX: "max", Op.MIN: "min"},
    boolean: {Op.AND: "all", Op.MIN: "all", Op.OR: "any", Op.MAX: "any"},
}


class Reductions:
    def __init__(self, evaluate: Callable[[Node], Field], ranges: Ranges) -> None:
        self._evaluate, self._ranges = evaluate, ranges

    def reduce(self, total: Reduce) -> Node:
        if field := products.product(total, self._evaluate):
            return Given(field.tensor.dtype, field).to(total.dtype)
        combiner, dtype = total.combiner, working_type(total.dtype)
        name = _NATIVE.get(dtype, {}).get(combiner)
        if self._is_safe_sum(combiner, total.term, total.axes):
            name = "sum"
        pooled = products.pool(total, self._evaluate)
        field, axes = pooled or (self._evaluate(total.term.to(dtype)), total.axes)
        # Adjacent axes go together, and then nothing is transposed.
        order = field.among({*field.axes, *axes})
        for is_reduced, run in itertools.groupby(order, axes.__contains__):
            if is_reduced:
                before, after = field.around(adjacent := tuple(run))
                x = field.arranged(before, adjacent, after)
                x = _reduced(name, x) if name else self._halved(combiner, dtype, x)
                field = Field(x, before + after)
        return Given(dtype, field).to(total.dtype)

    def scan(self, node: InclusiveScan) -> Node:
        """A Hillis-Steele scan: each step doubles how far back an element has combined."""
        dtype, length = working_type(node.dtype), count([node.along])
        field = self._evaluate(node.term.to(dtype))
        before, after = field.around([node.along])
        x = field.arranged(before, [node.along], after)
        is_safe = self._is_safe_sum(node.combiner, node.term, (node.along,))
        combine = partial(tosa, "add") if is_safe else partial(apply, node.combiner)
        for step in range((length - 1).bit_length()):
            earlier = tensors.window(x, 1, -(1 << step), length, identity(node.combiner, dtype))
            x = self._combined(combine, dtype, earlier, x)
        return Given(dtype, Field(x, (*before, node.along, *after))).to(node.dtype)

    def fold(self, node: Fold) -> Node:
        if (steps := count(node.steps)) > _MOST_UNROLLED:
            raise UnsupportedError(
                f"its {steps} steps run in order, and at most {_MOST_UNROLLED} are unrolled"
            )
        values = node.initial
        for point in itertools.product(*map(range, sizes(node.steps))):
            so_far = {
                Carried(x.dtype, i): Given(x.dtype, self._evaluate(x)) for i, x in enumerate(values)
            }
            here = dict(zip(node.steps, point)) | so_far
            values = tuple(substitute(update, here) for update in node.updates)
        return values[0]

    def _is_safe_sum(self, combiner: Op, term: Node, axes: Axes) -> bool:
        """Whether these integers can be added in any order with no overflow."""
        if combiner is not Op.ADD or working_type(term.dtype) != i32:
            return False
        return fits(*(end * count(axes) for end in self._ranges(term)))

    def _halved(self, combiner: Op, dtype: DType, x: Tensor) -> Tensor:
        """A reduction of dimension 1 that TOSA lacks, such as a sum that wraps."""
        while (length := x.shape[1]) > 1:
            half, neutral = (length + 1) // 2, identity(combiner, dtype)
            halves = (tensors.window(x, 1, start, half, neutral) for start in (0, half))
            x = self._combined(partial(apply, combiner), dtype, *halves)
        return x

    def _combined(self, combine: Callable[..., Node], dtype: DType, *operands: Tensor) -> Tensor:
        shape = operands[0].shape
        axes = tuple(map(axis, shape))
        result = self._evaluate(combine(*(Given(dtype, Field(x, axes)) for x in operands)))
        return result.arranged(*([v] for v in axes))


def _reduced(name: str, x: Tensor) -> Tensor:
    before, length, after = x.shape
    if name == "sum" and x.dtype == f32 and length > _RUN:
        runs = -(-length // _RUN)
        x = tensors.reshape(tensors.window(x, 1, 0, runs * _RUN), (before * runs, _RUN, after))
        return _reduced(name, tensors.reshape(_reduced(name, x), (before, runs, after)))
    return tensors.op(f"reduce_{name}", x.dtype, (before, 1, after), x, axis="1 : i32")


def scatter(node: Scattered) -> Node:
    """Each element looks for its own updates: TOSA's `scatter` is undefined where two collide."""
    hits = node.lands
    for target, position in zip(node.along, node.positions):
        hits &= position.eq(index_value(target, i32))
    number = index_value(coords.flatten(node.steps, sizes(node.steps)), i32)
    last = reduce(node.steps, Op.MAX, select(hits, number, -1))
    if node.combiner:
        terms = select(hits, node.update, identity(node.combiner, node.dtype))
        updated = apply(node.combiner, node.base, reduce(node.steps, node.combiner, terms))
    else:
        step = axis(count(node.steps))
        place = dict(zip(node.steps, coords.unflatten(step, sizes(node.steps))))
        updated = lookup(step, last, substitute(node.update, place))
    return select(last < 0, node.base, updated)
