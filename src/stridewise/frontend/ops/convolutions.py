"""Convolution, its two gradients and its transpose. Each is a contraction over a view of windows.

Along a dimension, the output position `o` and the filter tap `k` meet the input at
`o * stride + k * dilation - left`. The three contractions differ in which of those they sum over.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stridewise.coords import Chain, Index, Shape, at_most, bounds, ceil_div, maximum
from stridewise.frontend.context import Context, Declined, Rules, per_dim
from stridewise.frontend.ops.contractions import biased
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op

rule = Rules()
Setting = Sequence[int]
_VECTOR_LENGTH = 16


class _Slide(NamedTuple):
    """How a filter moves along one dimension."""

    stride: int
    dilation: int
    left: Index
    right: Index


def _slides(
    taps: Shape, stride: Setting, padding: Setting | str, dilation: Setting
) -> list[_Slide]:
    strides, dilations = (per_dim(setting, len(taps)) for setting in (stride, dilation))
    if isinstance(padding, str):
        totals = [d * (size - 1) if padding == "same" else 0 for d, size in zip(dilations, taps)]
    else:
        totals = [2 * side for side in per_dim(padding, len(taps))]
    return [_Slide(s, d, n // 2, n - n // 2) for s, d, n in zip(strides, dilations, totals)]


class _Convolution:
    """Images are `[n, groups * channels, ...]`; weights `[groups * filters, channels, ...]`."""

    def __init__(self, b: Context, weight: Shape, groups: int, *settings: Any) -> None:
        """`settings` are the stride, the padding and the dilation."""
        if 0 in weight:
            raise Declined
        self.b, self.slides, self.weight = b, _slides(weight[2:], *settings), weight
        self.groups = (groups,) if groups != 1 else ()
        self.filters, self.channels, self.taps = weight[0] // groups, weight[1], weight[2:]

    def forward(self, x: Value, weight: Value, positions: Shape) -> Value:
        y = self._contract(
            "n g c [o+k], g f c [k] -> n g f [o]",
            self._padded(x),
            self.b.reshape(weight, (*self.groups, self.filters, self.channels, *self.taps)),
            (x.shape[0], *self.groups, self.filters, *positions),
            strides=tuple(slide.stride for slide in self.slides),
            dilations=tuple(slide.dilation for slide in self.slides),
        )
        return self.b.reshape(y, (x.shape[0], self.weight[0], *positions))

    def weight_gradient(self, x: Value, gradient: Value) -> Value:
        """The forward contraction with the roles of output positions and filter taps exchanged."""
        factors = {
            "n g c [k+o]": self._padded(x),
            "n g f [o]": self.b.view(gradient, self._grouped(gradient, self.filters)),
        }
        # The second factor is packed into vectors, which takes the padding out of the inner loop.
        first, second = reversed(factors) if at_most(_VECTOR_LENGTH, self.channels) else factors
        result = self._contract(
            f"{first}, {second} -> g f c [k]",
            factors[first],
            factors[second],
            (*self.groups, self.filters, self.channels, *self.taps),
            strides=tuple(slide.dilation for slide in self.slides),
            dilations=tuple(slide.stride for slide in self.slides),
        )
        return self.b.reshape(result, self.weight)

    def data_gradient(self, gradient: Value, weight: Value, shape: Shape) -> Value:
        """A contraction for each combination of phases. They fill disjoint parts of the result."""
        choices = map(_phases, self.slides, self.taps, shape[2:])
        parts = [self._part(gradient, weight, p, shape) for p in itertools.product(*choices)]
        if not parts:
            return self.b.full(shape, 0, gradient.dtype.arithmetic)
        return self.b.map(lambda *values: functools.reduce(Node.__add__, values), *parts)

    def _part(
        self, gradient: Value, weight: Value, phases: Sequence[_Phases], shape: Shape
    ) -> Value:
        first = 2 + len(self.groups)
        windows = self._grouped(gradient, self.filters)
        taps = Chain(weight.shape).unmerge(0, (*self.groups, self.filters))
        for i, phase in enumerate(phases):
            windows = phase.windows(windows, first + 2 * i)
            taps = phase.weights(taps, first + 2 * i)
        places = (size for phase in phases for size in (phase.end - phase.begin, phase.count))
        part = self._contract(
            "n g f [t q], g f c [q p] -> n g c [t p]",
            self.b.view(gradient, windows),
            self.b.view(weight, taps),
            (shape[0], *self.groups, self.channels, *places),
        )
        placed = Chain(part.shape).merge(1, first - 1)
        for dim, phase in enumerate(phases, 2):
            placed = phase.placed(placed, dim, shape[dim])
        return self.b.view(part, placed)

    def _grouped(self, x: Value, channels: Index) -> Chain:
        return Chain(x.shape).unmerge(1, (*self.groups, channels))

    def _padded(self, x: Value) -> Value:
        chain = self._grouped(x, self.channels)
        for dim, slide in enumerate(self.slides, 2 + len(self.groups)):
            chain = chain.pad(dim, slide.left, slide.right)
        return self.b.view(x, chain)

    def _contract(self, pattern: str, x: Value, y: Value, shape: Shape, **windows: Any) -> Value:
        """Contract by a `pattern` whose brackets repeat: in 2-D, `[o+k]` is `oh+kh ow+kw`."""
        dims = "dhw"[-len(self.slides) :]

        def for_each_dim(brackets: re.Match[str]) -> str:
            return " ".join(re.sub("[a-z]", rf"\g<0>{dim}", brackets[1]) for dim in dims)

        if not self.groups:
            pattern = pattern.replace("g ", "")
        return self.b.contract(re.sub(r"\[(.*?)\]", for_each_dim, pattern), x, y, shape, **windows)


class _Phases(NamedTuple):
    """Adjacent phases of a data gradient along one dimension, which share a contraction.

    With a stride, an input position meets only every `period`-th tap, so phase `p` has the taps
    `q * period + p`. For each step `t` it yields the position `t * stride + p * dilation - left`,
    from the output gradients at `t - q * period * dilation / stride`.
    """

    slide: _Slide
    period: int
    first: int
    count: int  # type: ignore[assignment]
    taps: Index
    begin: Index
    end: Index
    """The steps from `begin` up to `end` are those that land inside the input."""

    def windows(self, chain: Chain, dim: int) -> Chain:
        lag = self.period * self.slide.dilation // self.slide.stride
        return chain.embed(dim, (self.end, self.taps), [1, -lag]).slice(dim, self.begin, self.end)

    def weights(self, chain: Chain, dim: int) -> Chain:
        chain = chain.slice(dim, self.first, chain.shape[dim])
        return chain.embed(dim, (self.taps, self.count), [self.period, 1])

    def placed(self, chain: Chain, dim: int, size: Index) -> Chain:
        """Map the steps and phases at `dim` to input positions, with zeros at all others."""
        stride, dilation, left, _ = self.slide
        chain = chain.add_dim(dim + 2, 1).pad(dim + 2, 0, dilation - 1).merge(dim + 1, 2)
        chain = chain.pad(dim + 1, 0, stride - self.count * dilation).merge(dim, 2)
        start = self.begin * stride + self.first * dilation - left
        return chain.pad(dim, start, size - start - chain.shape[dim])


def _phases(slide: _Slide, size: Index, extent: Index) -> Iterator[_Phases]:
    """Group the phases that have equally many taps, and whose positions do not interleave."""
    stride, dilation, left, _ = slide
    period = stride // math.gcd(stride, dilation)

    def family(phase: int) -> tuple[Index, int]:
        return ceil_div(size - phase, period), phase // max(stride // dilation, 1)

    for (taps, _), members in itertools.groupby(range(min(period, bounds(size)[1])), family):
        phases = list(members)
        begin = maximum(ceil_div(left - phases[-1] * dilation, stride), 0)
        end = maximum(ceil_div(extent + left - phases[0] * dilation, stride), begin)
        if not at_most(end, begin):
            yield _Phases(slide, period, phases[0], len(phases), taps, begin, end)


@rule("convolution")
def convolution(
    b: Context,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Setting,
    padding: Setting | str,
    dilation: Setting,
    is_transposed: bool,
    _: Any,
    groups: int,
) -> Value:
    geometry = _Convolution(b, weight.shape, groups, stride, padding, dilation)
    batch = (1,) * (len(weight.shape) - len(x.shape))
    x, shape = b.reshape(x, batch + x.shape), batch + b.shape
    if is_transposed:
        y = geometry.data_gradient(x, weight, shape)
    else:
        y = geometry.forward(x, weight, shape[2:])
    return b.reshape(biased(b, y, bias, (shape[1], *(1 for _ in geometry.slides))), b.shape)


@rule("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def plain(b: Context, *args: Any) -> Value:
    x, weight, bias, stride, padding, dilation, groups = args
    return convolution(b, x, weight, bias, stride, padding, dilation, False, None, groups)


@rule("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def transposed(b: Context, *args: Any) -> Value:
    x, weight, bias, stride, padding, extra, groups, dilation = args
    return convolution(b, x, weight, bias, stride, padding, dilation, True, extra, groups)


@rule("convolution_backward")
def gradients(b: Context, gradient: Value, x: Value, weight: Value, *args: Any) -> list[Value]:
    """All three gradients. Unused ones are later dropped as dead code."""
    _, stride, padding, dilation, is_transposed, _, groups, _ = args
    geometry = _Convolution(b, weight.shape, groups, stride, padding, dilation)
    if is_transposed:
        for_data = geometry.forward(gradient, weight, x.shape[2:])
        for_weight = geometry.weight_gradient(gradient, x)
    else:
        for_data = geometry.data_gradient(gradient, weight, x.shape)
        for_weight = geometry.weight_gradient(x, gradient)
    others = {0, *range(2, len(x.shape))}
    return [for_data, for_weight, b.reduce(Op.ADD, b.wide(gradient), others, keep=False)]
