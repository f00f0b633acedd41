"""Matrix products, convolutions and pools, found by structure.

A window is a position and a tap that an expression only ever sees as `position * stride + tap *
dilation`. A sum of products is a convolution if one factor has windows, and else a `matmul`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Var, axis
from stridewise.dtypes import f32, i8, i32
from stridewise.ir.scalar import Apply, Const, Node, Op, const, identity, substitute, walk
from stridewise.ir.stages import Reduce
from stridewise.mlir.syntax.types import element_name
from stridewise.passes.stages.contraction import factors
from stridewise.targets.tosa import tensors
from stridewise.targets.tosa.fields import Axes, Field, by_age, count, sizes
from stridewise.targets.tosa.pieces import cut, unpadded
from stridewise.targets.tosa.tensors import MAX_KERNEL, Tensor

Evaluate = Callable[[Node], Field]

_MOST_BYTE_PRODUCTS = (1 << 17) - 1
"""The most products of two i8 whose sum cannot overflow an i32."""


class _Window(NamedTuple):
    position: Axes
    tap: Axes
    source: Axes
    """The axis of the image that the window slides along."""
    stride: int = 1
    dilation: int = 1
    pads: tuple[int, int] = (0, 0)


_STILL = _Window((), (), ())
"""Stands in for the second window of an op that has only one."""


def product(total: Reduce, evaluate: Evaluate) -> Field | None:
    """`total` in 32 bits, if it is a sum of products that TOSA has an op for."""
    if not (pair := _operands(total)):
        return None
    for image, kernel in (pair, pair[::-1]):
        positions = image.variables - kernel.variables - set(total.axes)
        taps = image.variables & kernel.variables & set(total.axes)
        turns = {tap: tap.high - tap for tap in _backward(image, positions, taps)}
        image, windows = _windows(substitute(image, turns), positions, taps, most=3)
        if windows:
            image, windows = _unpad(image, windows, const(0, image.dtype))
            weights = evaluate(substitute(kernel, turns))
            return _convolution(evaluate(image), weights, windows, total.axes)
    if pair[0].variables == pair[1].variables:
        return None  # Nothing is used twice, so multiplying and then summing is as good.
    return _matmul(evaluate(pair[0]), evaluate(pair[1]), total.axes)


def pool(total: Reduce, evaluate: Evaluate) -> tuple[Field, Axes] | None:
    """The sums or maxima of the windows of `total`, and the axes that are still to be reduced."""
    if total.dtype.arithmetic != f32 or total.combiner not in (Op.ADD, Op.MAX):
        return None
    image, windows = _windows(total.term.to(f32), total.variables, total.axes, most=2)
    if not windows or (total.combiner is Op.MAX and any(w.dilation > 1 for w in windows)):
        return None
    image, windows = _unpad(image, windows, identity(total.combiner, f32))
    field = evaluate(image)
    windows = _in_order(windows, field)
    before, after = field.around([v for w in windows for v in w.source])
    x = field.arranged(before, *(w.source for w in windows), after)
    kernel = tuple(count(w.tap) for w in windows)
    shape = (count(before), *(count(w.position) for w in windows), count(after))
    if total.combiner is Op.MAX:
        result = tensors.op("max_pool2d", f32, shape, x, kernel=kernel, **_sliding(windows))
    else:  # `avg_pool2d` divides, and multiplying again would round a sum of whole numbers.
        ones = tensors.full(const(1, f32), (*kernel, count(after), 1))
        result = _convolved("depthwise_conv2d", x, ones, windows, count(after))
    axes = (*before, *(v for w in windows for v in w.position), *after)
    return Field(result, axes), tuple(v for v in total.axes if all(v not in w.tap for w in windows))


def _operands(total: Reduce) -> tuple[Node, ...] | None:
    """The factors in a type that TOSA multiplies. Its FP8 products would be summed in f16."""
    match factors(total):
        case (a, b) if total.dtype.is_float:
            return a.to(f32), b.to(f32)
        case (Apply(_, Op.CAST, (a,)), Apply(_, Op.CAST, (b,))) if a.dtype == b.dtype == i8:
            return (a, b) if count(total.axes) <= _MOST_BYTE_PRODUCTS else None
    return None


def _matmul(left: Field, right: Field, summed: Axes) -> Field:
    if left.tensor.data is not None:
        left, right = right, left
    k = left.among(summed)
    batch = left.among(set(left.besides(k)).intersection(right.axes))
    rows, columns = left.besides(batch + k), right.besides(batch + k)
    a, b = left.arranged(batch, rows, k), right.arranged(batch, k, columns)
    shape, zero = (*a.shape[:2], b.shape[2]), tensors.zero(a.dtype)
    result = tensors.op("matmul", i32 if a.dtype == i8 else f32, shape, a, b, zero, zero)
    return Field(result, batch + rows + columns)


# Finding windows


def _slopes(image: Node, position: Var, tap: Var) -> tuple[int, int] | None:
    """The strides of `position` and `tap` in the first index that depends on both."""
    for index in (index for node in walk(image) for index in node.indices):
        a, b = coords.stride(index, position), coords.stride(index, tap)
        if isinstance(a, int) and isinstance(b, int) and a and b:
            return a, b
    return None


def _backward(image: Node, positions: Collection[Var], taps: Collection[Var]) -> set[Var]:
    """The taps that run against a position, as in a transposed convolution."""
    pairs = itertools.product(positions, taps)
    return {tap for at, tap in pairs if math.prod(_slopes(image, at, tap) or ()) < 0}


def _windows(
    image: Node, positions: Collection[Var], taps: Collection[Var], most: int
) -> tuple[Node, list[_Window]]:
    """`image` over one new axis for each window, in place of its position and its tap."""
    candidates = []
    for position, tap in itertools.product(by_age(positions), by_age(taps)):
        if (slopes := _slopes(image, position, tap)) and math.prod(slopes) > 0:
            stride, dilation = (abs(slope) // math.gcd(*slopes) for slope in slopes)
            candidates.append((stride, dilation, position, tap))
    windows: list[_Window] = []
    overlaps = False
    for stride, dilation, position, tap in sorted(candidates, key=lambda c: c[0] * c[1]):
        steps, length = sizes([position, tap])
        is_free = {position, tap} <= image.variables and len(windows) < most
        if not is_free or max(stride, length * dilation) > MAX_KERNEL:
            continue
        source = axis((steps - 1) * stride + (length - 1) * dilation + 1)
        # By Bezout's identity these turn the window's index into `source`. Undoing that shows
        # whether the image depends on the two in any other way.
        inverse = pow(stride, -1, dilation)
        moved = {position: inverse * source, tap: (1 - inverse * stride) // dilation * source}
        whole = substitute(image, moved)
        if substitute(whole, {source: position * stride + tap * dilation}) is image:
            image = whole
            windows.append(_Window((position,), (tap,), (source,), stride, dilation))
            overlaps |= stride <= (length - 1) * dilation
    # One window that does not overlap itself is only a reshape.
    return image, windows if overlaps or len(windows) > 1 else []


def _unpad(image: Node, windows: Sequence[_Window], fill: Const) -> tuple[Node, list[_Window]]:
    """Hand the image's padding to the op, if no window lies wholly in it."""
    found = []
    for window in windows:
        padded = unpadded(cut(image, *window.source), fill)
        if padded and max(padded.left, padded.right) <= (count(window.tap) - 1) * window.dilation:
            image = padded.inner.value
            window = window._replace(source=(padded.inner.axis,), pads=(padded.left, padded.right))
        found.append(window)
    return image, found


# Emitting convolutions and pools


def _in_order(windows: Sequence[_Window], image: Field) -> list[_Window]:
    by_source = {v: window for window in windows for v in window.source}
    ordered = [by_source[v] for v in image.among(by_source)]
    return [_STILL, *ordered] if len(ordered) == 1 else ordered


def _sliding(windows: Sequence[_Window]) -> dict[str, tuple[int, ...]]:
    pads = tuple(side for window in windows for side in window.pads)
    return {"pad": pads, "stride": tuple(window.stride for window in windows)}


def _convolved(
    name: str, x: Tensor, weight: Tensor, windows: Sequence[_Window], filters: int
) -> Tensor:
    dtype, zero = i32 if x.dtype == i8 else f32, tensors.zero(x.dtype)
    shape = (x.shape[0], *(count(window.position) for window in windows), filters)
    operands = x, weight, tensors.zero(dtype), zero, zero
    steps = _sliding(windows) | {"dilation": tuple(window.dilation for window in windows)}
    return tensors.op(name, dtype, shape, *operands, acc_type=element_name(dtype), **steps)


def _convolution(image: Field, kernel: Field, windows: Sequence[_Window], summed: Axes) -> Field:
    windows = _in_order(windows, image)
    positions, taps, sources = zip(*((w.position, w.tap, w.source) for w in windows))
    channels = image.among(set(summed).difference(*taps))
    others = image.besides(sum(sources, channels))
    groups = tuple(v for v in others if v in kernel.axes)
    batch, filters = tuple(v for v in others if v not in groups), kernel.besides(groups + summed)
    axes = (*sum(positions, batch), *groups, *filters)
    x = image.arranged(batch, *sources, groups + channels)
    if groups and not channels and len(windows) == 2:
        weight = kernel.arranged(*taps, groups, filters)
        depthwise = _convolved("depthwise_conv2d", x, weight, windows, count(groups + filters))
        return Field(depthwise, axes)
    weight, last = kernel.arranged(groups + filters, *taps, channels), len(windows) + 1
    parts = []
    for group in range(count(groups)):  # TOSA has no grouped convolution.
        own_x = tensors.window(x, last, group * count(channels), count(channels))
        own_weight = tensors.window(weight, 0, group * count(filters), count(filters))
        parts.append(_convolved(f"conv{len(windows)}d", own_x, own_weight, windows, count(filters)))
    return Field(tensors.concat(parts, last), axes)
