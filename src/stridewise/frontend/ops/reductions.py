"""Reductions and scans."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from stridewise.coords import product
from stridewise.dtypes import DType, boolean
from stridewise.frontend.context import Context, Rules, Scalar, scalar, wrap
from stridewise.ir.program import Scan, Value
from stridewise.ir.scalar import Node, Op, apply, identity, index_value, select

rule = Rules()
Dims = int | Sequence[int] | None


def reduced_dims(x: Value, dims: Dims) -> set[int]:
    """The dimensions to reduce. None and the empty list both mean all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return {wrap(dim, x) for dim in listed if x.shape}


def combiner_for(combiner: Op, dtype: DType) -> Op:
    if dtype != boolean:
        return combiner
    return Op.OR if combiner in (Op.ADD, Op.MAX, Op.OR) else Op.AND


def _reduction(combiner: Op, b: Context, x: Value, dims: Dims = None, *_: Any, **__: Any) -> Value:
    terms = b.wide(b.cast(x, b.dtype))
    total = b.reduce(combiner_for(combiner, b.dtype), terms, reduced_dims(x, dims))
    return b.reshape(total, b.shape)


rule("sum sum.dim_IntList")(functools.partial(_reduction, Op.ADD))
rule("prod prod.dim_int")(functools.partial(_reduction, Op.MUL))
rule("amax max")(functools.partial(_reduction, Op.MAX))
rule("amin min")(functools.partial(_reduction, Op.MIN))


def _logical(combiner: Op, b: Context, x: Value, dims: Dims = None, *_: Any) -> Value:
    over = set() if dims == [] else reduced_dims(x, dims)
    return b.reshape(b.reduce(combiner, b.cast(x, boolean), over), b.shape)


rule("any any.dim any.dims")(functools.partial(_logical, Op.OR))
rule("all all.dim all.dims")(functools.partial(_logical, Op.AND))


def average(b: Context, x: Value, over: set[int], correction: Scalar = 0) -> Value:
    count = scalar(product(x.shape[dim] for dim in over), x.dtype)
    if correction != 0:
        count = apply(Op.MAX, count - scalar(correction, x.dtype), 0)
    return b.map(lambda total: total / count, b.reduce(Op.ADD, x, over))


def moments(b: Context, x: Value, over: set[int], correction: Scalar = 0) -> tuple[Value, Value]:
    """The mean and the variance, in two passes, which stay accurate for a mean far from 0."""
    mean = average(b, x, over)
    return mean, average(b, b.map(lambda v, m: (v - m) * (v - m), x, mean), over, correction)


@rule("mean mean.dim")
def mean(b: Context, x: Value, dims: Dims = None, *_: Any, **__: Any) -> Value:
    return b.reshape(average(b, b.wide(b.cast(x, b.dtype)), reduced_dims(x, dims)), b.shape)


@rule("var_mean.correction")
def var_mean(b: Context, x: Value, dims: Dims, correction: Scalar | None, **_: Any) -> list[Value]:
    both = moments(b, b.wide(x), reduced_dims(x, dims), 1 if correction is None else correction)
    return [b.reshape(moment, b.shape) for moment in reversed(both)]


@rule("var.correction")
def var(b: Context, *args: Any, **kwargs: Any) -> Value:
    return var_mean(b, *args, **kwargs)[0]


def _extremum(combiner: Op, b: Context, x: Value, dim: int | None, *_: Any) -> list[Value]:
    """The extreme values, and where each first occurs. NaN is the most extreme of all."""
    if dim is None or not x.shape:
        x, dim = b.reshape(x, (x.size,)), 0
    dim = wrap(dim, x)
    best = b.reduce(combiner, x, [dim])

    def candidate(at: list[Node], value: Node, target: Node) -> Node:
        return select(value.eq(target) | value.ne(value), at[dim], identity(Op.MIN, at[dim].dtype))

    first = b.reduce(Op.MIN, b.generate(x.shape, candidate, [x, best]), [dim])
    # Some element always matches, so this clamp only informs range analysis.
    first = b.map(lambda i: apply(Op.MIN, i, index_value(x.shape[dim] - 1)), first)
    return [b.reshape(best, b.shape), b.reshape(first, b.shape)]


rule("max.dim")(functools.partial(_extremum, Op.MAX))
rule("min.dim")(functools.partial(_extremum, Op.MIN))
rule("argmax")(lambda *args: _extremum(Op.MAX, *args)[1])
rule("argmin")(lambda *args: _extremum(Op.MIN, *args)[1])


def running(b: Context, combiner: Op, x: Value, dim: int) -> Value:
    scan = Scan((x,), (Value(x.dtype, x.shape),), combiner_for(combiner, x.dtype), wrap(dim, x))
    return b.add(scan)[0] if x.shape else x


def _scan(combiner: Op, b: Context, x: Value, dim: int, **_: Any) -> Value:
    return running(b, combiner, b.wide(b.cast(x, b.dtype)), dim)


def _running_extremum(combiner: Op, b: Context, x: Value, dim: int) -> list[Value]:
    """The extreme values so far, and where each last occurred."""
    best = running(b, combiner, x, dim)

    def candidate(at: list[Node], value: Node, target: Node) -> Node:
        here = at[wrap(dim, x)] if at else index_value(0)
        return select(value.eq(target) | value.ne(value), here, 0)

    return [best, running(b, Op.MAX, b.generate(x.shape, candidate, [x, best]), dim)]


rule("cummax")(functools.partial(_running_extremum, Op.MAX))
rule("cummin")(functools.partial(_running_extremum, Op.MIN))
rule("cumsum")(functools.partial(_scan, Op.ADD))
rule("cumprod")(functools.partial(_scan, Op.MUL))


def softmax_parts(b: Context, x: Value, dim: int) -> tuple[Value, Value, Value]:
    """The maximum, the exponentials of the distances below it, and their sum."""
    over = reduced_dims(x, dim)
    peak = b.reduce(Op.MAX, x, over)
    weights = b.map(lambda v, m: apply(Op.EXP, v - m), x, peak)
    return peak, weights, b.reduce(Op.ADD, weights, over)


def normalized(b: Context, peak: Value, weights: Value, total: Value) -> Value:
    """A softmax that gives zeros for a row that is all -inf."""
    return b.map(lambda m, w, t: select(m.eq(-math.inf), 0, w / t), peak, weights, total)


@rule("softmax.int _softmax")
def softmax(b: Context, x: Value, dim: int, _: Any) -> Value:
    _, weights, total = softmax_parts(b, b.wide(b.cast(x, b.dtype)), dim)
    return b.map(lambda w, t: w / t, weights, total)


@rule("_safe_softmax")
def safe_softmax(b: Context, x: Value, dim: int, _: Any) -> Value:
    return normalized(b, *softmax_parts(b, b.wide(b.cast(x, b.dtype)), dim))


@rule("log_softmax.int _log_softmax")
def log_softmax(b: Context, x: Value, dim: int, _: Any) -> Value:
    x = b.wide(b.cast(x, b.dtype))
    peak, _, total = softmax_parts(b, x, dim)
    return b.map(lambda v, m, log: v - m - log, x, peak, b.map(lambda t: apply(Op.LOG, t), total))
