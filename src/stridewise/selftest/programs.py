"""Small programs that between them reach every schedule. Their sizes leave partial tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from stridewise.coords import Chain, dims
from stridewise.dtypes import Array, DType, boolean, f32, f64, i32, i64
from stridewise.ir import twister
from stridewise.ir.builder import Builder
from stridewise.ir.program import Bernoulli, Loop, Program, Scan, Scatter, Sort, Structured, Value
from stridewise.ir.scalar import Arg, Op, apply
from stridewise.signature import Signature


class Sketch(Builder):
    """A builder that draws a program's weights and its arguments as it goes."""

    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[Value, Array] = {}
        self.overwritten: list[Value] = []
        """The inputs that the first results replace."""
        self.random = np.random.default_rng(0)

    def given(self, data: Array, dtype: DType) -> Value:
        value = Value(dtype, data.shape, f"x{len(self.arguments)}")
        self.arguments[value] = data.astype(dtype.numpy)
        return value

    def floats(self, *shape: int, dtype: DType = f32) -> Value:
        return self.given(self.random.standard_normal(shape), dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: DType = i32) -> Value:
        return self.given(self.random.integers(low, high, shape), dtype)

    def weight(self, *shape: int) -> Value:
        return self.constant(self.random.standard_normal(shape, np.float32))

    def matmul(self, a: Value, b: Value) -> Value:
        return self.contract("m k, k n -> m n", a, b, (a.shape[0], b.shape[1]))

    def program(self, results: Sequence[Value]) -> Program:
        inputs = tuple(self.arguments)
        signature = Signature.plain([x.name for x in inputs], len(results))
        writes = tuple(enumerate(map(inputs.index, self.overwritten)))
        parts = inputs, tuple(self.operations), tuple(results)
        return Program(*parts, replace(signature, writes=writes), self.weights)


Writer: TypeAlias = Callable[[Sketch], Sequence[Value]]
"""It adds a program's operations to a sketch, and returns the results."""


def elementwise(b: Sketch) -> list[Value]:
    x, y, n = b.floats(7, 53), b.floats(53), b.integers(-999, 999, 7, 53)
    return [
        b.map(lambda x, y: apply(Op.TANH, x) * apply(Op.EXP, y) + apply(Op.ERF, x), x, y),
        b.map(lambda n: apply(Op.DIV, n * n, (n & 7) + 1) ^ n, n),
    ]


def c_library(b: Sketch) -> list[Value]:
    """Huge angles are beyond the vector code, which passes them on."""
    angles = b.given(10.0 ** np.arange(-3, 30), f64)
    return [b.map(lambda x: apply(Op.SIN, x), angles)]


def transpose(b: Sketch) -> list[Value]:
    return [b.permute(b.floats(70, 45), (1, 0))]


def flip(b: Sketch) -> list[Value]:
    return [b.view(b.floats(9, 301), Chain((9, 301)).flip(1))]


def gather(b: Sketch) -> list[Value]:
    rows, table = b.integers(0, 50, 9, 1), b.floats(50, 37)
    return [b.generate((9, 37), lambda at, row, read: read(row, at[1]), [rows], [table])]


def _softmax(b: Sketch, x: Value) -> list[Value]:
    """With each row's maximum and total."""
    last = [len(x.shape) - 1]
    peak = b.reduce(Op.MAX, x, last)
    weights = b.map(lambda v, m: apply(Op.EXP, v - m), x, peak)
    total = b.reduce(Op.ADD, weights, last)
    return [b.map(lambda w, t: w / t, weights, total), peak, total]


def softmax(b: Sketch) -> list[Value]:
    return _softmax(b, b.floats(11, 301))[:1]


def column_sums(b: Sketch) -> list[Value]:
    return [b.reduce(Op.ADD, b.floats(67, 2051), [0])]


def row_products(b: Sketch) -> list[Value]:
    return [b.contract("m k, k -> m", b.floats(515, 43), b.floats(43), (515,))]


def product(b: Sketch) -> list[Value]:
    return [b.matmul(b.floats(37, 75), b.floats(75, 53))]


def linear(b: Sketch, rows: int = 53) -> list[Value]:
    return [b.matmul(b.floats(rows, 256), b.weight(256, 72))]


def exact_product(b: Sketch, left: DType, right: DType) -> list[Value]:
    """Any order gives the same sums: the floats are small integers, and integers never round."""

    def factor(dtype: DType, *shape: int) -> Value:
        low, high = (-3, 3) if dtype.is_float else map(int, dtype.extremes)
        return b.integers(low, high + 1, *shape, dtype=dtype)

    operands, sums = [factor(left, 53, 192), factor(right, 192, 72)], f32 if left.is_float else i32
    return [b.named("matmul", [*operands, b.full((53, 72), 0, sums)], sums, (53, 72))]


def _convolution(b: Sketch, name: str, image: Value, filters: Value, *shape: int) -> list[Value]:
    return [b.named(name, [image, filters, b.full(shape, 0, f32)], f32, shape)]


def convolution(b: Sketch) -> list[Value]:
    """It is one that Winograd's algorithm suits."""
    image = b.view(b.floats(1, 15, 15, 64), Chain((1, 15, 15, 64)).pad(1, 1, 1).pad(2, 1, 1))
    return _convolution(b, "conv_2d_nhwc_hwcf", image, b.weight(3, 3, 64, 64), 1, 15, 15, 64)


def depthwise(b: Sketch) -> list[Value]:
    image, filters = b.floats(1, 3, 41, 45), b.weight(3, 5, 5)
    return _convolution(b, "depthwise_conv_2d_nchw_chw", image, filters, 1, 3, 37, 41)


def attention(
    b: Sketch, queries: int = 37, keys: int = 75, keeps_statistics: bool = False
) -> list[Value]:
    query, key, value = b.floats(2, queries, 16), b.floats(2, keys, 16), b.floats(2, keys, 24)
    scores = b.contract("h q d, h k d -> h q k", query, key, (2, queries, keys))
    weights, *statistics = _softmax(b, scores)
    result = b.contract("h q k, h k d -> h q d", weights, value, (2, queries, 24))
    return [result, *statistics] if keeps_statistics else [result]


def scan(b: Sketch) -> list[Value]:
    x = b.floats(5, 301)
    return [*b.add(Scan((x,), (Value(f32, x.shape),), Op.ADD, 1))]


def sort(b: Sketch) -> list[Value]:
    """A whole order, and the first few of another."""
    keys = b.floats(3, 301), b.floats(3, 301)
    whole, other = (b.add(Sort((x,), (Value(i64, x.shape),), 1, True))[0] for x in keys)
    return [b.cast(x, i32) for x in (whole, b.view(other, Chain(other.shape).slice(1, 0, 5)))]


def scatter(b: Sketch) -> list[Value]:
    operands = b.floats(19), b.floats(75), b.cast(b.integers(0, 19, 75), i64)
    return [*b.add(Scatter(operands, (Value(f32, (19,)),), Op.ADD))]


def fold(b: Sketch) -> list[Value]:
    """A reduction whose order matters."""
    operands, (row, step) = (b.floats(19, 23), b.floats(19)), dims((19, 23))
    loops, kept, result = (row, step), (row,), Value(f32, (19,))
    body, reduced = Arg(f32, 1) * 0.5 + Arg(f32, 0), frozenset([step])
    b.add(Structured(operands, (result,), loops, reduced, (loops, kept), (kept,), (body,), True))
    return [result]


def loop(b: Sketch) -> list[Value]:
    step = Sketch()
    state = step.map(lambda h, x: apply(Op.TANH, h + x), step.floats(21), step.floats(21))
    operands = b.floats(21), b.floats(5, 21)
    return [*b.add(Loop(operands, (Value(f32, (21,)),), step.program([state]), 1, 1))]


def updates(b: Sketch) -> list[Value]:
    """A step of gradient descent with momentum, in place."""
    weight, velocity, gradient = (b.floats(5003) for _ in range(3))
    b.overwritten += weight, velocity
    return [
        b.map(lambda w, v, g: w - (v * 0.9 + g) * 0.1, weight, velocity, gradient),
        b.map(lambda v, g: v * 0.9 + g, velocity, gradient),
    ]


def draws(b: Sketch) -> list[Value]:
    states = b.integers(-(1 << 31), 1 << 31, 2, twister.WORDS)
    return [*b.add(Bernoulli((states,), (Value(boolean, (1501,)),), 0.7))]
