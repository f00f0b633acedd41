"""Attention and its gradients. Fusion makes one kernel of each, with no score matrix in memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from stridewise.coords import Chain, Index
from stridewise.dtypes import boolean, f64
from stridewise.frontend.context import Context, Declined, Rules, Scalar, scalar
from stridewise.frontend.ops.contractions import biased, matmul, transposed
from stridewise.frontend.ops.creation import bernoulli
from stridewise.frontend.ops.reductions import normalized, softmax_parts
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, const, select

rule = Rules()


def _attention_scale(query: Value, scale: Scalar | None) -> Node:
    default = apply(Op.RSQRT, scalar(query.shape[-1], f64))
    return scalar(default if scale is None else scale, query.dtype.arithmetic)


def _attention_scores(
    b: Context, query: Value, key: Value, mask: Value | None, is_causal: bool, scale: Scalar | None
) -> Value:
    factor = _attention_scale(query, scale)
    scores = b.map(lambda s: s * factor, matmul(b, query, transposed(b, key)))
    if mask and mask.dtype == boolean:  # Added as in eager, so a masked NaN still spreads.
        zero = const(0, scores.dtype)
        scores = b.map(lambda s, keep: s + select(keep, zero, -math.inf), scores, mask)
    else:
        scores = biased(b, scores, mask)
    if not is_causal:
        return scores
    return b.generate(scores.shape, lambda at, s: select(at[-1] <= at[-2], s, -math.inf), [scores])


def _with_heads(b: Context, x: Value, heads: Index) -> Value:
    """`x` with each of its heads repeated for a group of adjacent query heads."""
    dim = len(x.shape) - 3
    if dim < 0 or heads == 1 or x.shape[dim] in (1, heads):
        return x
    return b.view(x, Chain(x.shape).add_dim(dim + 1, heads // x.shape[dim]).merge(dim, 2))


@rule("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    b: Context, query: Value, key: Value, value: Value, dropout: float, is_causal: bool,
    attn_mask: Value | None, scale: Scalar | None,
) -> list[Value]:  # fmt: skip
    """Attention's result, which fusion makes one kernel of, and each row's log-sum-exp."""
    if dropout:
        raise Declined
    if len(query.shape) > 2:
        key, value = (_with_heads(b, x, query.shape[-3]) for x in (key, value))
    scores = _attention_scores(b, query, key, attn_mask, is_causal, scale)
    peak, weights, total = softmax_parts(b, scores, -1)
    logarithm = b.map(lambda m, t: select(m.eq(-math.inf), 0, m + apply(Op.LOG, t)), peak, total)
    result = matmul(b, normalized(b, peak, weights, total), value)
    return [result, b.reshape(logarithm, logarithm.shape[:-1])]


@rule("scaled_dot_product_attention")
def attention(b: Context, *args: Any, scale: Scalar | None, enable_gqa: bool) -> Value:
    query, key, value, mask, dropout, is_causal = args
    return flash_attention(b, query, key, value, dropout, is_causal, mask, scale)[0]


@rule("stridewise.attention")
def attention_with_dropout(
    b: Context, query: Value, key: Value, value: Value, mask: Value | None, states: Value | None,
    dropout: float, is_causal: bool, scale: Scalar | None,
) -> list[Value]:  # fmt: skip
    """The result, and each row's greatest score and total weight."""
    key, value = (_with_heads(b, x, query.shape[-3]) for x in (key, value))
    scores = _attention_scores(b, query, key, mask, is_causal, scale)
    peak, weights, total = softmax_parts(b, scores, -1)
    kept = _dropping(b, scores, states, dropout)(normalized(b, peak, weights, total))
    return [matmul(b, kept, value), peak, total]


def _dropping(
    b: Context, scores: Value, states: Value | None, dropout: float
) -> Callable[[Value], Value]:
    """A function that applies one dropout mask to tensors like `scores`."""
    if not states:
        return lambda x: x
    mask = b.reshape(bernoulli(b, states, scores.size, 1 - dropout), scores.shape)
    factor = const(1 / (1 - dropout), scores.dtype)
    return lambda x: b.map(lambda v, is_kept: v * select(is_kept, factor, 0), x, mask)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_gradients(
    b: Context, gradient: Value, query: Value, key: Value, value: Value, result: Value,
    logarithm: Value, dropout: float, is_causal: bool, attn_mask: Value | None,
    scale: Scalar | None,
) -> list[Value]:  # fmt: skip
    """With each row's log-sum-exp for its greatest score, its total weight is one."""
    if dropout:
        raise Declined
    peak = b.reshape(logarithm, (*logarithm.shape, 1))
    operands = query, key, value, attn_mask, None
    return attention_gradients(b, gradient, result, peak, None, *operands, 0, is_causal, scale)


@rule("stridewise.attention_backward")
def attention_gradients(
    b: Context, gradient: Value, result: Value, peak: Value, total: Value | None,
    query: Value, key: Value, value: Value, mask: Value | None, states: Value | None,
    dropout: float, is_causal: bool, scale: Scalar | None,
) -> list[Value]:  # fmt: skip
    """The softmax and the dropout mask are made again."""
    *batch, heads, rows, _ = query.shape
    shared = key.shape[-3]

    def grouped(x: Value) -> Value:
        """`x` with a dimension for the keys' heads, and one for the queries' that share each."""
        group = 1 if x.shape[-3] == shared else heads // shared
        return b.reshape(x, (*batch, shared, group, *x.shape[-2:]))

    mask = mask and grouped(b.expand(mask, (*batch, heads, rows, key.shape[-2])))
    gradient, result, queries, keys, values = (
        grouped(b.wide(x)) for x in (gradient, result, query, key, value)
    )
    scores = _attention_scores(b, queries, keys, mask, is_causal, scale)
    if total:
        inverse = b.map(lambda m, t: select(m.eq(-math.inf), 0, 1 / t), peak, total)
        peak = b.map(lambda m: select(m.eq(-math.inf), 0, m), peak)
    weights = b.map(lambda s, m: apply(Op.EXP, s - m), scores, grouped(peak))
    if total:
        weights = b.map(Node.__mul__, weights, grouped(inverse))
    kept = _dropping(b, scores, states, dropout)(weights)
    mean = b.reduce(Op.ADD, b.map(Node.__mul__, gradient, result), [len(scores.shape) - 1])
    factor = _attention_scale(query, scale)
    for_weights = matmul(b, gradient, transposed(b, values))
    if states:
        terms = b.map(lambda g, k, m, w: g * k - m * w, for_weights, kept, mean, weights)
    else:
        terms = b.map(lambda g, m, w: (g - m) * w, for_weights, mean, weights)
    for_scores = b.map(lambda term: term * factor, terms)

    def by_key(left: Value, right: Value) -> Value:
        outer = " ".join(f"b{i}" for i in range(len(batch) + 1))
        pattern = f"{outer} g q k, {outer} g q d -> {outer} k d"
        return b.contract(pattern, left, right, (*key.shape[:-1], right.shape[-1]))

    for_query = b.reshape(matmul(b, for_scores, keys), query.shape)
    return [for_query, by_key(for_scores, queries), by_key(kept, gradient)]
