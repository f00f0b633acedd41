"""Pooling: a reduction over a view of padded, overlapping windows.

The backward ops have rules too, since PyTorch decomposes them badly or not at all.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Sequence
from typing import Any

from stridewise.coords import Chain, Index, Shape, ceil_div, dims, maximum, product
from stridewise.dtypes import Number, i64
from stridewise.frontend.context import Context, Rules, per_dim, scalar
from stridewise.frontend.ops.reductions import average
from stridewise.frontend.ops.scatters import scatter
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, identity, index_value, select

rule = Rules()


class _Windows(abc.ABC):
    """The windows of a pool over the last `count` dimensions."""

    def __init__(self, b: Context, count: int, positions: Shape = ()) -> None:
        self.b, self.count, self.positions = b, count, positions or b.shape[-count:]

    @abc.abstractmethod
    def of(self, x: Value, fill: Number) -> Value:
        """`x` with the positions of the windows as its last dimensions, and then their taps."""

    def reduce(self, combiner: Op, windows: Value) -> Value:
        rank = len(windows.shape)
        return self.b.reduce(combiner, windows, range(rank - self.count, rank), keep=False)

    def maxima(self, x: Value) -> Value:
        return self.reduce(Op.MAX, self.of(x, identity(Op.MAX, x.dtype).value))


class _Sliding(_Windows):
    def __init__(
        self, b: Context, count: int, size: Any, stride: Any, padding: Any, dilation: Any = 1
    ) -> None:
        super().__init__(b, count)
        self.sizes, self.strides, self.paddings, self.dilations = (
            per_dim(setting, count) for setting in (size, stride or size, padding, dilation)
        )

    def of(self, x: Value, fill: Number) -> Value:
        chain, first = Chain(x.shape), len(x.shape) - self.count
        for i in reversed(range(self.count)):
            steps = self.strides[i], self.dilations[i]
            reach = (self.positions[i] - 1) * steps[0] + (self.sizes[i] - 1) * steps[1] + 1
            right = maximum(reach - self.paddings[i] - x.shape[first + i], 0)
            chain = chain.pad(first + i, self.paddings[i], right)
            chain = chain.embed(first + i, (self.positions[i], self.sizes[i]), steps)
        return self._taps_last(x, chain, fill)

    def _taps_last(self, x: Value, chain: Chain, fill: Number) -> Value:
        """View `x` by a `chain` whose last dimensions alternate between positions and taps."""
        first = len(x.shape) - self.count
        pairs = range(first, len(chain.shape))
        return self.b.view(x, chain.pass_through([*range(first), *pairs[::2], *pairs[1::2]]), fill)

    def divisors(
        self, plane: Shape, positions: Shape, counts_padding: bool, divisor: int | None
    ) -> Value:
        """What an average pool divides each window by."""

        def covered(at: Node, i: int) -> Node:
            """How many taps count. Those that `ceil_mode` adds past the padding never do."""
            start = at * self.strides[i] - self.paddings[i]
            margin = self.paddings[i] if counts_padding else 0
            end = apply(Op.MIN, start + self.sizes[i], index_value(plane[i] + margin))
            return end - apply(Op.MAX, start, -margin)

        def taps(at: list[Node]) -> Node:
            return functools.reduce(Node.__mul__, map(covered, at, range(self.count)))

        return self.b.generate(positions, lambda at: scalar(divisor, i64) if divisor else taps(at))


class _Covering(_Sliding):
    """The windows that cover each input position of a pool, which make its backward a gather."""

    def __init__(self, b: Context, plane: Shape, *window: Any) -> None:
        super().__init__(b, len(plane), *window)
        self.plane = plane
        settings = zip(self.sizes, self.dilations, self.strides)
        self.overlaps = tuple(ceil_div((n - 1) * d + 1, s) for n, d, s in settings)

    def of(self, x: Value, fill: Number) -> Value:
        """The pooled `x` indexed by input position, and then by covering window, last first."""
        chain, first = Chain(x.shape), len(x.shape) - self.count
        for i in reversed(range(self.count)):
            dim, stride, end = first + i, self.strides[i], self.paddings[i] + self.plane[i]
            chain = chain.embed(dim, (ceil_div(end, stride), self.overlaps[i]), [1, -1])
            chain = chain.add_dim(dim + 1, stride).merge(dim, 2).slice(dim, self.paddings[i], end)
        return self._taps_last(x, chain, fill)

    def total(self, gradient: Value, counts: Value) -> Value:
        """For each input position, the summed gradients of the windows that `counts` selects."""
        terms = self.b.map(lambda keep, g: select(keep, g, 0), counts, self.of(gradient, 0))
        return self.reduce(Op.ADD, terms)


class _Adaptive(_Windows):
    """Windows that cover the input between them. Their lengths may differ by one."""

    def spans(self, plane: Shape, at: Sequence[Index]) -> list[tuple[Index, Index]]:
        """For each dimension, the start and the end of the window at output position `at`."""
        sides = zip(at, plane, self.positions)
        return [(i * size // count, ceil_div((i + 1) * size, count)) for i, size, count in sides]

    def of(self, x: Value, fill: Number) -> Value:
        first, plane = len(x.shape) - self.count, x.shape[-self.count :]
        taps = [ceil_div(n, m) + (n % m != 0) for n, m in zip(plane, self.positions)]
        shape = (*x.shape[:first], *self.positions, *taps)
        loops = dims(shape)
        spans = self.spans(plane, loops[first : -self.count])
        at = [index_value(start + tap) for (start, _), tap in zip(spans, loops[-self.count :])]
        inside = (i < index_value(end) for i, (_, end) in zip(at, spans))
        is_tap = functools.reduce(Node.__and__, inside)
        return self.b.generate(
            shape, lambda own, read: select(is_tap, read(*own[:first], *at), fill), tables=[x]
        )

    def maxima(self, x: Value) -> Value:
        return self.one_by_one(Op.MAX, x)

    def one_by_one(self, combiner: Op, x: Value) -> Value:
        """Reduce one dimension at a time. The outer ones go first, with whole rows in vectors."""
        rank, fill = len(x.shape), identity(combiner, x.dtype).value
        first = rank - self.count
        for positions in self.positions:
            line = _Adaptive(self.b, 1, (positions,))
            x = self.b.permute(x, [*range(first), *range(first + 1, rank), first])
            x = line.reduce(combiner, line.of(x, fill))
        return x


def _max_pool(count: int, b: Context, x: Value, *settings: Any) -> Value:
    return _Sliding(b, count, *settings[:4]).maxima(x)


def _max_pool_with_indices(count: int, b: Context, x: Value, *settings: Any) -> list[Value]:
    return _located_maxima(_Sliding(b, count, *settings[:4]), x)


def _adaptive_max_pool(count: int, b: Context, x: Value, _: Any) -> list[Value]:
    return _located_maxima(_Adaptive(b, count), x)


def _located_maxima(windows: _Windows, x: Value) -> list[Value]:
    """The maxima and their indices. An index is that of the first maximum, or of the last NaN."""
    b, count, plane = windows.b, windows.count, x.shape[-windows.count :]
    best = windows.maxima(x)
    offsets = b.reshape(b.generate((product(plane),), lambda at: at[0]), plane)
    nowhere = identity(Op.MIN, i64)

    def rank(value: Node, target: Node, offset: Node) -> Node:
        found = select(value.ne(value), ~offset, select(value.eq(target), offset, nowhere))
        return select(offset < 0, nowhere, found)

    targets = b.reshape(best, best.shape + (1,) * count)
    first = windows.reduce(Op.MIN, b.map(rank, windows.of(x, 0), targets, windows.of(offsets, -1)))
    # Some element always matches, so this clamp only informs range analysis.
    first = b.map(lambda i: apply(Op.MIN, i, index_value(product(plane) - 1)), first)
    return [best, b.map(lambda i: select(i < 0, ~i, i), first)]


def _avg_pool(
    count: int, b: Context, x: Value, size: Any, stride: Any, padding: Any, ceil_mode: bool,
    counts_padding: bool, divisor: int | None = None,
) -> Value:  # fmt: skip
    windows, plane = _Sliding(b, count, size, stride, padding), x.shape[-count:]
    taps = windows.divisors(plane, windows.positions, counts_padding, divisor)
    totals = windows.reduce(Op.ADD, windows.of(b.wide(x), 0))
    return b.map(Node.__truediv__, totals, b.cast(taps, totals.dtype))


def _adaptive_avg_pool(count: int, b: Context, x: Value, _: Any) -> Value:
    windows, x, plane = _Adaptive(b, count), b.wide(x), x.shape[-count:]
    if all(m != 0 and n % m == 0 for n, m in zip(plane, windows.positions)):
        chain, first = Chain(x.shape), len(x.shape) - count
        for dim in reversed(range(first, len(x.shape))):
            chain = chain.unmerge(dim, (b.shape[dim], x.shape[dim] // b.shape[dim]))
        taps = set(range(first + 1, len(chain.shape), 2))
        return b.reshape(average(b, b.view(x, chain), taps), b.shape)
    spans = windows.spans(plane, dims(windows.positions))
    area = scalar(product(end - start for start, end in spans), x.dtype)
    totals = windows.one_by_one(Op.ADD, x)
    return b.map(Node.__truediv__, totals, b.generate(windows.positions, lambda _: area))


def _max_pool_backward(count: int, b: Context, gradient: Value, x: Value, *settings: Any) -> Value:
    *window, _, indices = settings
    if not b.is_backward:  # The model's own indices may point outside their windows.
        return _scattered(count, b, gradient, x, indices)
    plane = x.shape[-count:]
    covering = _Covering(b, plane, *window)
    offsets = b.reshape(b.generate((product(plane),), lambda at: at[0]), plane + (1,) * count)
    return covering.total(b.wide(gradient), b.map(Node.eq, covering.of(indices, -1), offsets))


def _avg_pool_backward(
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
    taps = covering.divisors(plane, positions, counts_padding, divisor)
    return covering.total(b.map(Node.__truediv__, gradient, b.cast(taps, gradient.dtype)), counts)


def _adaptive_avg_pool_backward(count: int, b: Context, gradient: Value, x: Value) -> Value:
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


for _n in (1, 2, 3):
    rule(f"max_pool{_n}d")(functools.partial(_max_pool, _n))
    rule(f"max_pool{_n}d_with_indices")(functools.partial(_max_pool_with_indices, _n))
    rule(f"adaptive_max_pool{_n}d")(functools.partial(_adaptive_max_pool, _n))
    rule(f"avg_pool{_n}d")(functools.partial(_avg_pool, _n))
    rule(f"adaptive_avg_pool{_n}d")(functools.partial(_adaptive_avg_pool, _n))
for _n in (2, 3):
    rule(f"_adaptive_avg_pool{_n}d")(functools.partial(_adaptive_avg_pool, _n))
    rule(f"max_pool{_n}d_with_indices_backward")(functools.partial(_max_pool_backward, _n))
    rule(f"avg_pool{_n}d_backward")(functools.partial(_avg_pool_backward, _n))
    rule(f"_adaptive_avg_pool{_n}d_backward")(functools.partial(_adaptive_avg_pool_backward, _n))
    rule(f"adaptive_max_pool{_n}d_backward")(functools.partial(_scattered, _n))
