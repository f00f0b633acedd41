"""Matrix products, convolutions and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from stridewise.coords import Chain, Shape
from stridewise.dtypes import boolean, f64
from stridewise.frontend.context import Context, Declined, Rules, Scalar, per_dim, scalar
from stridewise.frontend.ops.reductions import normalized, softmax_parts
from stridewise.ir.builder import broadcast_shape
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, const, select

rule = Rules()


@rule("matmul mm bmm mv dot")
def matmul(b: Context, x: Value, y: Value) -> Value:
    batch = broadcast_shape(x.shape[:-2], y.shape[:-2])
    loops = ["b"] if len(batch) == 1 else [f"b{i}" for i in range(len(batch))]
    rows, columns = ["m"] * (len(x.shape) > 1), ["n"] * (len(y.shape) > 1)
    # An operand is spread over the batch dimensions it has; the others it simply lacks.
    x, y = (b.expand(z, (*batch[len(batch) - len(z.shape[:-2]) :], *z.shape[-2:])) for z in (x, y))
    left, right = (loops[len(loops) - len(z.shape[:-2]) :] for z in (x, y))
    parts = (
        " ".join(p) for p in ([*left, *rows, "k"], [*right, "k", *columns], loops + rows + columns)
    )
    shape = (*batch, *x.shape[-2:-1], *y.shape[-1:] * len(columns))
    return b.contract("{}, {} -> {}".format(*parts).strip(), x, y, shape)


def _biased(b: Context, x: Value, bias: Value | None, shape: Shape | None = None) -> Value:
    if not bias:
        return x
    return b.map(lambda v, c: v + c.to(v.dtype), x, b.reshape(bias, shape or bias.shape))


@rule("linear")
def linear(b: Context, x: Value, weight: Value, bias: Value | None) -> Value:
    return _biased(b, matmul(b, x, b.permute(weight, range(len(weight.shape))[::-1])), bias)


@rule("addmm baddbmm addmv")
def addmm(b: Context, bias: Value, x: Value, y: Value, beta: Scalar, alpha: Scalar) -> Value:
    product = b.map(lambda v: v * scalar(alpha, v.dtype), matmul(b, x, y))
    if beta == 0:  # The bias is then not read, so its NaNs do not spread.
        return product
    return b.map(lambda v, c: v + c.to(v.dtype) * scalar(beta, v.dtype), product, bias)


@rule("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def convolve(
    b: Context,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
) -> Value:
    filters, channels, *taps = weight.shape
    count = len(taps)
    strides, dilations = (tuple(per_dim(setting, count)) for setting in (stride, dilation))
    chain = Chain(x.shape) if len(x.shape) == count + 2 else Chain(x.shape).add_dim(0, 1)
    for i, size in enumerate(taps):
        if isinstance(padding, str):
            total = dilations[i] * (size - 1) if padding == "same" else 0
        else:
            total = 2 * per_dim(padding, count)[i]
        chain = chain.pad(2 + i, total // 2, total - total // 2)
    group, outputs = "", (filters,)
    if groups != 1:
        group, outputs = "g ", (groups, filters // groups)  # type: ignore[assignment]
        chain = chain.unmerge(1, (groups, channels))
    letters = "dhw"[-count:]
    windows, kernel, positions = (
        " ".join(f.format(x) for x in letters) for f in ("o{0}+k{0}", "k{}", "o{}")
    )
    y = b.contract(
        f"n {group}c {windows}, {group}f c {kernel} -> n {group}f {positions}",
        b.view(x, chain),
        b.reshape(weight, (*outputs, channels, *taps)),
        (chain.shape[0], *outputs, *b.shape[-count:]),
        strides=strides,
        dilations=dilations,
    )
    return b.reshape(_biased(b, y, bias, outputs + (1,) * count), b.shape)


@rule("convolution")
def convolution(b: Context, *args: Any) -> Value:
    *common, transposed, _, groups = args
    if transposed:
        raise Declined
    return convolve(b, *[*common, groups])


def _attention(
    b: Context, query: Value, key: Value, value: Value, mask: Value | None, dropout: float,
    is_causal: bool, scale: Scalar | None,
) -> list[Value]:  # fmt: skip
    """The result, and the log of each row's total weight. Fusion makes one kernel of it."""
    if dropout:
        raise Declined
    if len(query.shape) > 2:
        key, value = (_with_heads(b, x, query.shape[-3]) for x in (key, value))
    rank = len(key.shape)
    scores = matmul(b, query, b.permute(key, [*range(rank - 2), rank - 1, rank - 2]))
    dtype = scores.dtype
    factor = scalar(
        apply(Op.RSQRT, scalar(query.shape[-1], f64)) if scale is None else scale, dtype
    )
    scores = b.map(lambda s: s * factor, scores)
    if mask and mask.dtype == boolean:  # Added, as in eager, where a masked NaN still spreads.
        scores = b.map(lambda s, keep: s + select(keep, const(0, dtype), -math.inf), scores, mask)
    elif mask:
        scores = _biased(b, scores, mask)
    if is_causal:
        scores = b.generate(
            scores.shape, lambda at, s: select(at[-1] <= at[-2], s, -math.inf), [scores]
        )
    peak, weights, total = softmax_parts(b, scores, -1)
    logarithm = b.map(lambda m, t: select(m.eq(-math.inf), 0, m + apply(Op.LOG, t)), peak, total)
    result = matmul(b, normalized(b, peak, weights, total), value)
    return [result, b.reshape(logarithm, logarithm.shape[:-1])]


def _with_heads(b: Context, x: Value, heads: Any) -> Value:
    """`x` with each of its heads repeated for a group of adjacent query heads."""
    dim = len(x.shape) - 3
    if dim < 0 or heads == 1 or x.shape[dim] in (1, heads):
        return x
    return b.view(x, Chain(x.shape).add_dim(dim + 1, heads // x.shape[dim]).merge(dim, 2))


@rule("scaled_dot_product_attention")
def attention(b: Context, *args: Any, scale: Scalar | None, enable_gqa: bool) -> Value:
    return _attention(b, *[*args, scale])[0]


@rule("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    b: Context, query: Value, key: Value, value: Value, dropout: float, is_causal: bool,
    attn_mask: Value | None, scale: Scalar | None,
) -> list[Value]:  # fmt: skip
    return _attention(b, query, key, value, attn_mask, dropout, is_causal, scale)
