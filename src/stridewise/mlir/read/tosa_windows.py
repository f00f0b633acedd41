"""TOSA's products, convolutions and pools, which become linalg's named ops, and its `resize`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from stridewise.coords import Chain, Index, Shape, dims
from stridewise.dtypes import DType, i32, i64
from stridewise.errors import VerificationError
from stridewise.ir.builder import Read
from stridewise.ir.named import letter
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, const, identity, index_value, select
from stridewise.mlir.read import arith
from stridewise.mlir.read.importer import Importer, Reader
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.read.tosa import ignores_nan, ranked, shape_operand, single, without_nan
from stridewise.mlir.read.tosa_maps import mapped, require_alike, saturated, scaled


def _accumulator(site: Site) -> DType:
    """Sums are never kept in less than 32 bits, whatever `acc_type` would allow."""
    dtype = site.type.dtype
    require_alike(letter(site.tensor(0).dtype).replace("b", ""), Value(dtype, ()))
    return dtype.arithmetic if dtype.is_float or dtype.bits > 32 else i32


def _centered(im: Importer, site: Site, x: Value, zero_point: Value) -> Value:
    """`x` less its zero point. That of a float can only be zero."""
    dtype = _accumulator(site)
    require_alike(letter(dtype), x, zero_point)
    zero = single(im, zero_point).to(dtype)
    if dtype.is_float or zero is const(0, dtype):
        return x
    return mapped(im, lambda v: v.to(dtype) - zero, x)


def _named(
    im: Importer, site: Site, name: str, a: Value, b: Value, shape: Shape, **windows: Any
) -> Value:
    dtype = _accumulator(site)
    start = identity(Op.MAX if name.endswith("max") else Op.ADD, dtype)
    return im.b.named(name, [a, b, im.fill(shape, start)], dtype, shape, **windows)


def _matmul(im: Importer, site: Site) -> list[Datum]:
    a, b, *zero_points = ranked(im, site, 3, 3, None, None)
    im.equate(b.shape[:2], (a.shape[0], a.shape[2]))
    a, b = (_centered(im, site, x, zero) for x, zero in zip((a, b), zero_points))
    product = _named(im, site, "batch_matmul", a, b, (*a.shape[:2], b.shape[2]))
    return [im.b.cast(product, site.type.dtype)]


def _setting(site: Site, name: str, count: int, least: float = 1) -> tuple[int, ...]:
    values = site.integers(name)
    if len(values) != count or min(values) < least:
        bound = f" of at least {least}" * math.isfinite(least)
        raise VerificationError(f"its attribute '{name}' must be {count} integers{bound}")
    return values


class _Windows:
    """How a kernel slides over the spatial dimensions, which follow the batch."""

    def __init__(
        self,
        taps: Sequence[Index],
        pads: Sequence[Index],
        strides: tuple[int, ...],
        dilations: tuple[int, ...],
    ) -> None:
        self.taps, self.pads = taps, pads
        self.steps = {"strides": strides, "dilations": dilations}

    @staticmethod
    def of(site: Site, taps: Sequence[Index], is_dilated: bool = True) -> _Windows:
        count = len(taps)
        dilations = _setting(site, "dilation", count) if is_dilated else (1,) * count
        pads = _setting(site, "pad", 2 * count, least=0)
        return _Windows(taps, pads, _setting(site, "stride", count), dilations)

    def over(self, im: Importer, x: Value, fill: float = 0) -> tuple[Value, Shape]:
        """`x` with its padding, and the batch and the positions of the result."""
        chain, shape = Chain(x.shape), [x.shape[0]]
        for i, (taps, stride, dilation) in enumerate(zip(self.taps, *self.steps.values())):
            chain = chain.pad(1 + i, self.pads[2 * i], self.pads[2 * i + 1])
            travel = chain.shape[1 + i] - 1 - (taps - 1) * dilation
            im.require(taps - 1, "its kernel is empty")
            im.require(travel, "its kernel is larger than the padded input")
            shape.append(travel // stride + 1)
        return im.b.view(x, chain, fill), tuple(shape)


def _biased(im: Importer, site: Site, x: Value, bias: Value) -> list[Datum]:
    require_alike(letter(x.dtype), bias)
    bias = im.b.reshape(bias, (*(1 for _ in x.shape[1:]), *bias.shape))
    return [mapped(im, lambda v, c: (v + c.to(v.dtype)).to(site.type.dtype), x, bias)]


def _factors(im: Importer, site: Site, rank: int) -> tuple[Value, Value, Value]:
    x, weight, bias, *zero_points = ranked(im, site, rank, rank, 1, None, None)
    x, weight = (_centered(im, site, y, zero) for y, zero in zip((x, weight), zero_points))
    return x, weight, bias


def _conv(count: int, im: Importer, site: Site) -> list[Datum]:
    x, weight, bias = _factors(im, site, count + 2)
    im.equate(x.shape[-1:], weight.shape[-1:])
    windows = _Windows.of(site, weight.shape[1:-1])
    x, positions = windows.over(im, x)
    name, shape = "conv_2d_nhwc_fhwc", (*positions, weight.shape[0])
    if count == 3:  # Linalg has no op for this order of weights.
        name, weight = "conv_3d_ndhwc_dhwcf", im.b.permute(weight, [1, 2, 3, 4, 0])
    return _biased(im, site, _named(im, site, name, x, weight, shape, **windows.steps), bias)


def _depthwise_conv2d(im: Importer, site: Site) -> list[Datum]:
    x, weight, bias = _factors(im, site, 4)
    im.equate(x.shape[-1:], weight.shape[2:3])
    windows = _Windows.of(site, weight.shape[:2])
    x, positions = windows.over(im, x)
    name, shape = "depthwise_conv_2d_nhwc_hwcm", (*positions, *weight.shape[2:])
    y = _named(im, site, name, x, weight, shape, **windows.steps)
    return _biased(im, site, im.b.view(y, Chain(shape).merge(3, 2)), bias)


def _transpose_conv2d(im: Importer, site: Site) -> list[Datum]:
    """A convolution with the kernel reversed, over the input with zeros between its elements."""
    x, weight, bias = _factors(im, site, 4)
    im.equate(x.shape[-1:], weight.shape[-1:])
    extra = _setting(site, "out_pad", 4, least=-math.inf)
    spread, reverse = Chain(x.shape), Chain(weight.shape)
    pads: list[Index] = []
    for dim, stride in enumerate(_setting(site, "stride", 2), 1):
        spread = spread.add_dim(dim + 1, 1).pad(dim + 1, 0, stride - 1).merge(dim, 2)
        reverse, reach = reverse.flip(dim), weight.shape[dim] - 1
        pads += reach + extra[2 * dim - 2], reach + extra[2 * dim - 1] - (stride - 1)
    windows = _Windows(weight.shape[1:3], pads, (1, 1), (1, 1))
    x, positions = windows.over(im, im.b.view(x, spread))
    shape = (*positions, weight.shape[0])
    y = _named(im, site, "conv_2d_nhwc_fhwc", x, im.b.view(weight, reverse), shape)
    return _biased(im, site, y, bias)


def _pooled(im: Importer, site: Site, kind: str, x: Value) -> Value:
    windows = _Windows.of(site, _setting(site, "kernel", 2), is_dilated=False)
    x = im.b.cast(x, _accumulator(site))
    x, positions = windows.over(im, x, x.dtype.extremes[0] if kind == "max" else 0)
    kernel, shape = im.fill(tuple(windows.taps), const(0, x.dtype)), (*positions, x.shape[3])
    return _named(im, site, f"pooling_nhwc_{kind}", x, kernel, shape, **windows.steps)


def _max_pool2d(im: Importer, site: Site) -> list[Datum]:
    (x,) = ranked(im, site, 4)
    if not (ignores_nan(site) and x.dtype.is_float):
        return [im.b.cast(_pooled(im, site, "max", x), x.dtype)]
    parts = (_pooled(im, site, "max", part) for part in without_nan(im, Op.MAX, x))
    return [mapped(im, lambda best, found: select(found > 0, best, math.nan).to(x.dtype), *parts)]


def _avg_pool2d(im: Importer, site: Site) -> list[Datum]:
    x, before, after = ranked(im, site, 4, None, None)
    require_alike("if", x, after)
    totals = _pooled(im, site, "sum", _centered(im, site, x, before))
    counts = _pooled(im, site, "sum", im.fill((1, *x.shape[1:3], 1), const(1, totals.dtype)))

    def integer_mean(total: Node, count: Node) -> Node:
        """TOSA multiplies by a reciprocal of 31 bits."""
        count = count.to(i64)
        power = 64 - arith.compute("math.ctlz", [count - 1], None, None)[0]
        mean = scaled(total, (const(2**30 + 1, i64) << power) / count, power + 30)
        return saturated(mean + single(im, after).to(i64), x.dtype)

    mean = integer_mean if x.dtype.is_integer else lambda total, count: (total / count).to(x.dtype)
    return [mapped(im, mean, totals, counts)]


def _resize(im: Importer, site: Site) -> list[Datum]:
    x, *given = ranked(im, site, 4, 1, 1, 1)
    scales, offsets, borders = (shape_operand(im, y, n) for y, n in zip(given, (4, 2, 2)))
    im.require(min(scales) - 1, "its scales must be positive")
    sides = list(zip(x.shape[1:3], scales[::2], scales[1::2], offsets, borders))
    sizes = [((n - 1) * up - offset + border) // down + 1 for n, up, down, offset, border in sides]
    shape, dtype = (x.shape[0], *sizes, x.shape[3]), _accumulator(site)
    for size in sizes:
        im.require(size - 1, "its result is empty")
    is_nearest = site.choice("mode", "BILINEAR", "NEAREST_NEIGHBOR") != "BILINEAR"
    batch, *loops, channel = dims(shape)

    def sample(chosen: tuple[Index, ...]) -> Node:
        """Interpolate along the dimensions after those `chosen`. Reads clamp at the edges."""
        if len(chosen) == 2:
            return Read(x.dtype, x, tuple(map(index_value, (batch, *chosen, channel)))).to(dtype)
        _, up, down, offset, _ = sides[len(chosen)]
        place = loops[len(chosen)] * down + offset
        if is_nearest:
            return sample((*chosen, (2 * place + up) // (2 * up)))
        # Integers are not divided: the result keeps the factor `up`.
        unit = 1 if dtype.is_float else up
        far = apply(Op.DIV, index_value(place % up).to(dtype), up // unit)
        return (
            sample((*chosen, place // up)) * (unit - far) + sample((*chosen, place // up + 1)) * far
        )

    return [im.generate(shape, sample(()).to(site.type.dtype))]


READERS: dict[str, Reader] = {
    "tosa.avg_pool2d": _avg_pool2d,
    "tosa.conv2d": functools.partial(_conv, 2),
    "tosa.conv3d": functools.partial(_conv, 3),
    "tosa.depthwise_conv2d": _depthwise_conv2d,
    "tosa.matmul": _matmul,
    "tosa.max_pool2d": _max_pool2d,
    "tosa.resize": _resize,
    "tosa.transpose_conv2d": _transpose_conv2d,
}
