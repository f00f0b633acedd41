"""The backward ops of pools and attention, which PyTorch decomposes badly or not at all."""

from __future__ import annotations

import functools
from typing import Any

from stridewise.coords import Chain, Index, Shape, ceil_div, product
from stridewise.dtypes import Number
from stridewise.frontend.context import Context, Declined, Rules, Scalar, per_dim
from stridewise.frontend.ops.contractions import (
    attention_scale,
    attention_scores,
    matmul,
    transposed,
    with_heads,
)
from stridewise.frontend.ops.pools import divisors
from stridewise.frontend.ops.scatters import scatter
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, index_value, select

rule = Rules()


class _Covering:
    """The windows that cover each input position of a pool, which make its backward a gather."""

    def __init__(
        self, b: Context, plane: Shape, size: Any, stride: Any, padding: Any, dilation: Any = 1
    ) -> None:
        self.b, self.plane = b, plane
        self.sizes, self.strides, self.paddings, dilations = (
            per_dim(setting, len(plane)) for setting in (size, stride or size, padding, dilation)
        )
        self.overlaps = tuple(
            ceil_div((n - 1) * d + 1, s) for n, d, s in zip(self.sizes, dilations, self.strides)
        )

    def of(self, pooled: Value, fill: Number) -> Value:
        """`pooled` indexed by input position, and then by covering window, last first."""
        chain, first = Chain(pooled.shape), len(pooled.shape) - len(self.plane)
        for i in reversed(range(len(self.plane))):
            dim, stride, end = first + i, self.strides[i], self.paddings[i] + self.plane[i]
            chain = chain.embed(dim, (ceil_div(end, stride), self.overlaps[i]), [1, -1])
            chain = chain.add_dim(dim + 1, stride).merge(dim, 2).slice(dim, self.paddings[i], end)
        pairs = range(first, len(chain.shape))
        order = [*range(first), *pairs[::2], *pairs[1::2]]
        return self.b.view(pooled, chain.pass_through(order), fill)

    def total(self, gradient: Value, counts: Value) -> Value:
        """For each input position, the summed gradients of the windows that `counts` selects."""
        terms = self.b.map(lambda keep, g: select(keep, g, 0), counts, self.of(gradient, 0))
        rank = len(terms.shape)
        return self.b.reduce(Op.ADD, terms, range(rank - len(self.plane), rank), keep=False)


def _max_pool(count: int, b: Context, gradient: Value, x: Value, *settings: Any) -> Value:
    *window, _, indices = settings
    if not b.is_backward:  # The model's own indices may point outside their windows.
        return _scattered(count, b, gradient, x, indices)
    plane = x.shape[-count:]
    covering = _Covering(b, plane, *window)
    offsets = b.reshape(b.generate((product(plane),), lambda at: at[0]), plane + (1,) * count)
    return covering.total(b.wide(gradient), b.map(Node.eq, covering.of(indices, -1), offsets))


def _avg_pool(
    count: int, b: Context, gradient: Value, x: Value, size: Any, stride: Any, padding: Any,
    ceil_mode: bool, counts_padding: bool, divisor: int | None,
) -> Value:  # fmt: skip
    plane = x.shape[-count:]
    covering = _Covering(b, plane, size, stride, padding)

    def is_in_window(at: list[Node], i: int) -> Node:
        step, position = covering.strides[i], at[i] + covering.paddings[i]
        return apply(Op.REM, position, step) + at[count + i] * step < covering.sizes[i]

    counts = b.generate(
        plane + covering.overlaps,
        lambda at: functools.reduce(Node.__and__, (is_in_window(at, i) for i in range(count))),
    )
    gradient, positions = b.wide(gradient), gradient.shape[-count:]
    taps = divisors(b, plane, positions, size, stride, padding, counts_padding, divisor)
    return covering.total(b.map(Node.__truediv__, gradient, b.cast(taps, gradient.dtype)), counts)


def _adaptive_avg_pool(count: int, b: Context, gradient: Value, x: Value) -> Value:
    gradient = b.wide(gradient)
    for dim in range(len(x.shape) - count, len(x.shape)):
        gradient = _shared_out(b, gradient, dim, x.shape[dim])
    return gradient


def _shared_out(b: Context, gradient: Value, dim: int, size: Index) -> Value:
    """Give each of `size` positions along `dim` its share of the adaptive windows that hold it."""
    windows, positions = index_value(gradient.shape[dim]), index_value(size)

    def share(at: list[Node], total: Node) -> Node:
        start, end, here = at[dim] * positions, (at[dim] + 1) * positions, at[dim + 1] * windows
        length = (end + windows - 1) / windows - start / windows
        return select((start < here + windows) & (here < end), total / length.to(total.dtype), 0)

    pairs = b.view(gradient, Chain(gradient.shape).add_dim(dim + 1, size))
    return b.reduce(Op.ADD, b.generate(pairs.shape, share, [pairs]), [dim], keep=False)


def _scattered(count: int, b: Context, gradient: Value, x: Value, indices: Value) -> Value:
    """Each gradient goes where its index says. Eager skips an index of -1."""
    gradient, indices, zeros = (
        b.view(z, Chain(z.shape).merge(len(z.shape) - count, count))
        for z in (gradient, indices, b.full(x.shape, 0, x.dtype))
    )
    gradient = b.map(lambda g, i: select(i.eq(-1), 0, g), gradient, indices)
    indices = b.map(lambda i: select(i.eq(-1), 0, i), indices)
    return b.reshape(scatter(b, zeros, -1, indices, gradient, reduce="add"), x.shape)


for _n in (2, 3):
    rule(f"max_pool{_n}d_with_indices_backward")(functools.partial(_max_pool, _n))
    rule(f"avg_pool{_n}d_backward")(functools.partial(_avg_pool, _n))
    rule(f"_adaptive_avg_pool{_n}d_backward")(functools.partial(_adaptive_avg_pool, _n))
    rule(f"adaptive_max_pool{_n}d_backward")(functools.partial(_scattered, _n))


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention(
    b: Context, gradient: Value, query: Value, key: Value, value: Value, result: Value,
    logarithm: Value, dropout: float, is_causal: bool, attn_mask: Value | None,
    scale: Scalar | None,
) -> list[Value]:  # fmt: skip
    """Attention's backward. The softmax is recomputed from each row's log-sum-exp."""
    if dropout:
        raise Declined
    heads = query.shape[1]
    gradient, query, result = map(b.wide, (gradient, query, result))
    keys, values = (with_heads(b, b.wide(x), heads) for x in (key, value))
    scores = attention_scores(b, query, keys, attn_mask, is_causal, scale)
    row = (*logarithm.shape, 1)
    weights = b.map(lambda s, log: apply(Op.EXP, s - log), scores, b.reshape(logarithm, row))
    mean = b.reduce(Op.ADD, b.map(Node.__mul__, gradient, result), [3])
    factor = attention_scale(query, scale)
    for_scores = b.map(
        lambda g, m, w: (g - m) * w * factor,
        matmul(b, gradient, transposed(b, values)),
        mean,
        weights,
    )

    def for_shared_heads(left: Value, right: Value) -> Value:
        batch, groups = left.shape[0], (key.shape[1], heads // key.shape[1])
        left, right = (b.reshape(x, (batch, *groups, *x.shape[2:])) for x in (left, right))
        shape = batch, groups[0], left.shape[-1], right.shape[-1]
        return b.contract("n h g q k, n h g q d -> n h k d", left, right, shape)

    return [
        matmul(b, for_scores, keys),
        for_shared_heads(for_scores, query),
        for_shared_heads(weights, gradient),
    ]
