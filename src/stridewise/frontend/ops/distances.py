"""Distances between rows, and the losses whose arguments eager checks."""

from __future__ import annotations

import math

import numpy as np

from stridewise.errors import InputError
from stridewise.frontend.context import Context, Declined, Rules
from stridewise.frontend.ops.elementwise import constant_power
from stridewise.frontend.ops.indexing import Selection, take
from stridewise.frontend.ops.reductions import average
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, const

rule = Rules()


def _distance(b: Context, x: Value, y: Value, p: float) -> Value:
    """The p-norm of `x - y` along the last dimension."""

    def term(u: Node, v: Node) -> Node:
        if p == 0:
            return apply(Op.MIN, apply(Op.CEIL, abs(u - v)), 1)
        return abs(u - v) if p == math.inf else constant_power(abs(u - v), const(p, u.dtype))

    terms = b.map(term, b.wide(x), b.wide(y))
    total = b.reduce(Op.MAX if p == math.inf else Op.ADD, terms, [len(terms.shape) - 1], keep=False)
    if p in (0, math.inf):
        return b.map(lambda t: apply(Op.MAX, t, 0), total)
    return b.map(lambda t: constant_power(t, const(1 / p, t.dtype)), total)


@rule("_cdist_forward")
def cdist(b: Context, x: Value, y: Value, p: float, _: int | None) -> Value:
    x = b.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))
    return _distance(b, x, b.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])), p)


@rule("_pdist_forward")
def pdist(b: Context, x: Value, p: float) -> Value:
    if not isinstance(count := x.shape[0], int):
        raise Declined
    pairs = (b.constant(rows.astype(np.int64)) for rows in np.triu_indices(count, 1))
    first, second = (take(b, x, Selection.of(b, x.shape, {0: rows}, 0)) for rows in pairs)
    return _distance(b, first, second, p)


@rule("binary_cross_entropy")
def binary_cross_entropy(
    b: Context, x: Value, target: Value, weight: Value | None, reduction: int
) -> Value:
    x, target = b.wide(x), b.wide(b.reshape(target, x.shape))
    valid = b.map(lambda p, t: (p >= 0) & (p <= 1) & (t >= 0) & (t <= 1), x, target)
    b.require(valid, 1, 2, "A probability is not between 0 and 1", InputError)

    def loss(p: Node, t: Node) -> Node:
        hit, miss = (apply(Op.MAX, log, -100) for log in (apply(Op.LOG, p), apply(Op.LOG1P, -p)))
        return (t - 1) * miss - t * hit

    losses, every = b.map(loss, x, target), set(range(len(x.shape)))
    if weight:
        losses = b.map(Node.__mul__, losses, b.cast(weight, x.dtype))
    if reduction:  # One is the mean, and two the sum.
        losses = average(b, losses, every) if reduction == 1 else b.reduce(Op.ADD, losses, every)
    return b.reshape(losses, b.shape)
