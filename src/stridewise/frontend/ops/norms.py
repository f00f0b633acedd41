"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stridewise.coords import Shape
from stridewise.frontend.context import Context, Declined, Rules, Scalar, scalar
from stridewise.frontend.ops.reductions import average, moments
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, fma

rule = Rules()


def _reciprocal_deviation(b: Context, variance: Value, epsilon: Scalar) -> Value:
    return b.map(lambda v: apply(Op.RSQRT, v + scalar(epsilon, v.dtype)), variance)


def _affine(b: Context, x: Value, weight: Value | None, bias: Value | None, shape: Shape) -> Value:
    """`x * weight + bias`, with `weight` and `bias` reshaped to `shape`."""
    for factor, combine in ((weight, Node.__mul__), (bias, Node.__add__)):
        if factor:
            x = b.map(combine, x, b.reshape(b.cast(factor, x.dtype), shape))
    return x


def _standardized(b: Context, x: Value, over: set[int], epsilon: Scalar) -> list[Value]:
    """The result, the mean and the reciprocal of the deviation."""
    x = b.wide(x)
    mean, variance = moments(b, x, over)
    scale = _reciprocal_deviation(b, variance, epsilon)
    return [b.map(lambda v, m, s: (v - m) * s, x, mean, scale), mean, scale]


def _trailing(x: Value, shape: Sequence[Any]) -> set[int]:
    return set(range(len(x.shape) - len(shape), len(x.shape)))


@rule("native_layer_norm")
def native_layer_norm(
    b: Context, x: Value, shape: Shape, weight: Value | None, bias: Value | None, epsilon: Scalar
) -> list[Value]:
    y, mean, scale = _standardized(b, x, _trailing(x, shape), epsilon)
    return [_affine(b, y, weight, bias, x.shape[-len(shape) :]), mean, scale]


@rule("layer_norm")
def layer_norm(b: Context, *args: Any) -> Value:
    return native_layer_norm(b, *args[:5])[0]


@rule("rms_norm")
def rms_norm(
    b: Context, x: Value, shape: Shape, weight: Value | None, epsilon: Scalar | None
) -> Value:
    if epsilon is None:
        raise Declined
    wide = b.wide(x)
    power = average(b, b.map(lambda v: v * v, wide), _trailing(x, shape))
    y = b.map(Node.__mul__, wide, _reciprocal_deviation(b, power, epsilon))
    return _affine(b, y, weight, None, x.shape[-len(shape) :])


@rule("native_group_norm")
def native_group_norm(
    b: Context, x: Value, weight: Value | None, bias: Value | None, *settings: Any
) -> list[Value]:
    *_, groups, epsilon = settings
    batch, channels, *spatial = x.shape
    grouped = b.reshape(x, (batch, groups, channels // groups, *spatial))
    y, *statistics = _standardized(b, grouped, set(range(2, len(grouped.shape))), epsilon)
    y = _affine(b, y, weight, bias, (groups, channels // groups, *(1 for _ in spatial)))
    return [b.reshape(y, x.shape), *(b.reshape(s, (batch, groups)) for s in statistics)]


@rule("group_norm")
def group_norm(b: Context, *args: Any) -> Value:
    x, groups, weight, bias, epsilon = args[:5]
    return native_group_norm(b, x, weight, bias, groups, epsilon)[0]


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    b: Context,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: Any,
    epsilon: Scalar,
) -> list[Value]:
    """One multiply-add, whose scale and shift fold to constants if the weights are constants."""
    x = b.wide(x)
    scale = _reciprocal_deviation(b, b.cast(variance, x.dtype), epsilon)
    scale = _affine(b, scale, weight, None, scale.shape)
    shift = b.map(lambda m, s: -(m * s), b.cast(mean, x.dtype), scale)
    shift = _affine(b, shift, None, bias, shift.shape)
    channels = (x.shape[1], *(1 for _ in x.shape[2:]))
    y = b.map(fma, x, b.reshape(scale, channels), b.reshape(shift, channels))
    return [y, *(b.full(unused.shape, 0, unused.dtype) for unused in b.results[1:])]


@rule("batch_norm")
def batch_norm(b: Context, *args: Any) -> Value:
    *tensors, training, momentum, epsilon, _ = args
    if training:
        raise Declined
    return frozen_batch_norm(b, *[*tensors, momentum, epsilon])[0]
