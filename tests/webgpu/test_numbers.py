"""Scalar arithmetic in WGSL: special values, small types, and the elementary functions."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from ops import new_rows
from oracle import assert_close, assert_same_bits

import stridewise as sw
from stridewise.dtypes import DType, bf16, f32, i8, i64

MANUAL = (Path(__file__).parents[2] / "docs/reference/gpu-targets.md").read_text()
BOUNDS = {
    name: float(bound)
    for names, bound in re.findall(r"^\| ((?:`\w+`,? )+)\| (\d+) \|", MANUAL, re.MULTILINE)
    for name in re.findall(r"\w+", names)
}
BINARY = ["pow", "atan2", "fmod"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -3.0, 1e30, -1e30, math.inf, -math.inf, math.nan]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]


def ulps(actual: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """The error of f32 results, in units of the spacing of f32 at the true values."""
    spacing = torch.exp2((torch.frexp(truth).exponent - 24).clamp(min=-149).double())
    spacing[truth == 0] = 2.0**-149
    is_exact = (actual == truth.float()) & ~actual.isfinite() | actual.isnan() & truth.isnan()
    return ((actual - truth).abs() / spacing).nan_to_num(math.inf).masked_fill(is_exact, 0)


def on_device(function: Callable[..., Any], *args: torch.Tensor) -> Any:
    return sw.compile(lambda *xs: function(*xs), args, target="webgpu", strict=True)(*args)


def pairs(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(torch.cartesian_prod(values, values).t().contiguous())


def assert_same_floats(actual: torch.Tensor, expected: torch.Tensor, rtol: float = 0) -> None:
    """With the signs of zeros, but not those of NaNs."""
    actual, expected = actual.float(), expected.float()
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("name", BOUNDS)
def test_error_is_within_the_stated_bound(name: str) -> None:
    patterns = torch.arange(-(2**31), 2**31, 65537).int().view(torch.float32)
    quarter_turns = (torch.arange(20_001, dtype=torch.float64) * math.pi / 2).float()
    x = torch.cat([patterns, torch.linspace(-10, 10, 60_001), quarter_turns, torch.rand(20_001)])
    args = [x]
    if name in BINARY:  # Half are powers that span the whole range of results.
        spanning = (torch.rand(len(x)) * 250 - 125) / x.abs().log2()
        args.append(torch.where(torch.rand(len(x)) < 0.5, spanning, x[torch.randperm(len(x))]))
    function = getattr(torch, name)

    truth = function(*(x.double() for x in args))
    assert ulps(on_device(function, *args), truth).max() <= BOUNDS[name]


@pytest.mark.usefixtures("device")
def test_elementary_functions_at_special_values() -> None:
    def every_function(x: torch.Tensor, y: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        x, y = x.to(dtype), y.to(dtype)
        return torch.stack([getattr(torch, f)(*(x, y)[: 1 + (f in BINARY)]) for f in BOUNDS])

    x, y = pairs(torch.tensor(SPECIAL))
    actual = on_device(lambda x, y: every_function(x, y, torch.float32), x, y)

    assert len(BOUNDS) == 24
    assert_same_floats(actual, every_function(x, y, torch.float64), rtol=2e-6)


@pytest.mark.usefixtures("native")
def test_whole_powers_and_their_logarithms_are_exact() -> None:
    base, power = pairs(torch.arange(25.0))
    truth = base.double() ** power.double()
    tens = torch.tensor([10.0**n for n in range(11)])

    assert torch.equal(on_device(torch.pow, base, power)[truth < 2**24], truth[truth < 2**24])
    assert torch.equal(on_device(torch.log10, tens), torch.arange(11.0))


@pytest.mark.usefixtures("device")
def test_a_driver_cannot_assume_numbers_or_regroup() -> None:
    def model(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        floats = [x + 0.0, x * 0.0, x - x, (x + 1e8) - 1e8, (x + y) - y, x * 1e30 * 1e-30, -x]
        floats += [x.ceil(), x.floor(), x.trunc(), x.round(), x.copysign(y.nan_to_num()), x * y]
        floats += [x.maximum(y) + 0.0, x.minimum(y) + 0.0, x.clamp(-1, 2), x.nan_to_num(7)]
        tests = [x < y, x <= y, x > y, x >= y, x == y, x != y, ~(x < y), x.isnan(), x.isinf()]
        return torch.stack(floats), torch.stack([*tests, x.bool()])

    args = pairs(torch.tensor(SPECIAL))
    (floats, tests), expected = on_device(model, *args), model(*args)

    assert_same_floats(floats, expected[0])
    assert torch.equal(tests, expected[1])


@pytest.mark.usefixtures("device")
def test_nan_and_infinity_spread_through_rows_as_in_eager() -> None:
    def model(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        q = x[:, :8]
        rows = *x.max(1), x.amin(1), x.softmax(1), x.sort(stable=True).indices, x.cummax(1).values
        return *rows, (q @ q.t()).relu(), F.scaled_dot_product_attention(q, q[4:], q[4:])

    x = torch.randn(9, 70)
    x[0, 7], x[1, 69], x[2, 19], x[3, 8:] = math.nan, math.nan, math.inf, -math.inf

    assert_close(on_device(model, x), model(x))


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32], ids=str)
def test_integers_wrap_in_their_own_width(dtype: torch.dtype) -> None:
    def model(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, ...]:
        divisor = torch.where((b == 0) | (b == -1), 3, b)
        results = [a + b, a - b, a * b, -a, a.abs(), ~a, a & b, a ^ b, a << b, a >> b, a.maximum(b)]
        results += [a // divisor, a % divisor, a.fmod(divisor), (a < b).to(dtype)]
        return torch.stack(results), a.float() + a.to(torch.int8) + a.to(torch.uint8)

    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    args = pairs(
        torch.tensor([0, 1, -1, 2, -3, 7, 8, 31, 32, 100, least, most, most - 1]).to(dtype)
    )

    assert_same_bits(on_device(model, *args), model(*args))


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FLOAT8], ids=str)
def test_low_precision_floats_convert_with_eagers_bits(dtype: torch.dtype) -> None:
    """Every code, and the floats at and beside each tie. One count is odd, so words are shared."""
    bits = 8 * dtype.itemsize
    codes = torch.arange(1 << bits).to(getattr(torch, f"int{bits}")).view(dtype)
    values = codes.float().nan_to_num(0, 0, 0).sort().values
    ties = values[1:] / 2 + values[:-1] / 2
    beside = (ties.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf))
    x = torch.cat([ties, *beside, torch.tensor([*SPECIAL, 65519.0, 65520.0, 464.0])])

    wide, narrow = on_device(lambda codes, x: (codes.float(), x.to(dtype)), codes, x)

    assert_same_floats(wide, codes)
    assert_same_floats(narrow, x.to(dtype))


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("dtype", [f32, bf16, i8, i64], ids=str)
def test_a_new_scalar_op_needs_only_its_row(dtype: DType) -> None:
    new_rows.check(sw.compile(new_rows.program(dtype), target="webgpu", strict=True), dtype)
