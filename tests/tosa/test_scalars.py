"""Elementwise ops keep eager's meaning where TOSA's own is different, or undefined."""

import math

import pytest
import torch
from ops import new_rows
from oracle import assert_same_bits

import stridewise as sw
from stridewise.dtypes import bf16, f32, i8, i64
from tosa.trial import ops, validate

MAGNITUDES = [0, 1e-42, 1e-20, 1e-4, 0.3, 0.5, 0.99, 1, 1.2, 1.3, 1.5, 2, 2.5, 3, 8, 49, 89.2, 1000]
MAGNITUDES += [2**23 + 1, 3e9, 1e30, 3e38, math.inf]
FLOATS = torch.tensor([*MAGNITUDES, *(-float(x) for x in MAGNITUDES), math.nan])
WORDS = [0, 1, 2, 3, 7, 31, 32, 33, 65535, 65536, 2**30, 2**31 - 1]
WORDS = torch.tensor([*WORDS, *(~x for x in WORDS)], dtype=torch.int32)

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor log
log10 log1p log2 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh
trunc""".split()  # noqa: SIM905


def run(function, *args):
    compiled = sw.compile(function, args, target="tosa", strict=True)
    validate(compiled)
    return compiled(*args)


def assert_accurate(name, actual, expected):
    """To a few units of the last place, with eager's NaNs, infinities and signs of zero."""
    torch.testing.assert_close(
        actual, expected, rtol=2e-6, atol=1e-38, equal_nan=True, msg=lambda said: f"{name}: {said}"
    )
    is_zero = expected == 0
    assert torch.equal(actual[is_zero].signbit(), expected[is_zero].signbit()), name


def test_functions_of_one_float(check) -> None:
    x = torch.cat([FLOATS, torch.randn(300) * 2])
    results = run(lambda x: [getattr(torch, name)(x) for name in UNARY], x)
    for name, actual in zip(UNARY, results, strict=True):
        assert_accurate(name, actual, getattr(torch, name)(x.double()).float())


def test_functions_of_two_floats(check) -> None:
    names = ["div", "pow", "atan2", "fmod", "remainder", "hypot"]
    x, y = FLOATS[:, None], FLOATS.clone()
    results = run(lambda x, y: [getattr(torch, name)(x, y) for name in names], x, y)
    for name, actual in zip(names, results, strict=True):
        # Eager's vector code has no remainder of a huge quotient. Strided tensors do not use it.
        wide = (torch.stack([z, z], -1).double()[..., 0] for z in torch.broadcast_tensors(x, y))
        assert_accurate(name, actual, getattr(torch, name)(*wide).float())


def test_a_large_power_keeps_its_digits(check) -> None:
    x = torch.cat([torch.rand(2000) * 2, torch.randn(2000).mul(20).exp()])
    y = (torch.rand(4000) * 160 - 80) / x.log()
    exact = (x.double() ** y.double()).float()
    torch.testing.assert_close(run(torch.pow, x, y), exact, rtol=5e-7, atol=0)


def test_a_quotient_or_a_root_that_is_rounded_or_compared_is_exact(check) -> None:
    def model(x, y):
        steps = (x / y).floor(), (x * x).sqrt().ceil(), (x / 7).trunc(), x // y, x % 0.7
        return *steps, x / y >= 1, (x * y / y).int(), (2 ** y[:9]).log2().floor()

    x, y = torch.arange(-120.0, 120)[:, None], torch.arange(1.0, 100)
    assert_same_bits(run(model, x, y), model(x, y))
    assert not run(lambda x, y: (x / y - 1).sign(), y, y.clone()).any()
    cheap = sw.compile(lambda x, y: (x / y).relu(), (x, y), target="tosa")
    assert "sub" not in ops(cheap)


def test_a_power_of_whole_numbers_that_is_rounded_is_exact(check) -> None:
    def model(x, y, n):
        return (x**y).int(), n.exp2().int(), (10 ** y[:7]).int(), (-n).exp2() >= 2**-20

    check(model, torch.arange(-7.0, 8)[:, None], torch.arange(9.0), torch.arange(31.0))


def test_casts_truncate_and_wrap(check) -> None:
    def model(x, small, words):
        narrow = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.uint32, torch.bool]
        there = [y.to(dtype) for y in (small, words) for dtype in narrow]
        back = [y.to(dtype) for y in there[6:] for dtype in (torch.float32, torch.int32)]
        return x.int(), x.bool(), *there, *back

    x = FLOATS[FLOATS.abs() < 2**31]
    check(model, x, torch.tensor([0, 0.5, 0.9, 1.5, 2.5, 127.9]), WORDS, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.uint8, torch.int16])
def test_integers_wrap_with_no_undefined_step(check, dtype) -> None:
    def model(a, b):
        divisor = torch.where((b == 0) | (b == -1) & (a == torch.iinfo(dtype).min), 5, b)
        quotients = (
            a // divisor,
            a % divisor,
            a.fmod(divisor),
            a.div(divisor, rounding_mode="trunc"),
        )
        sums = (a * b).sum(1, dtype=dtype), (a | 1).prod(0, dtype=dtype), b.cumsum(0, dtype=dtype)
        bits = a << b, a >> b, a & b, a | b, a ^ ~b
        return (
            a + b,
            a - b,
            a * b,
            -a,
            a.abs(),
            a < b,
            a.maximum(b),
            a.amax(),
            *quotients,
            *sums,
            *bits,
        )

    check(model, WORDS.to(dtype)[:, None].clone(), WORDS.to(dtype).clone())


def test_every_op_of_the_ir_is_total(check) -> None:
    """MLIR reaches what PyTorch does not: unsigned words, and a zero divisor that is no error."""
    names = "divsi remsi divui remui shrui minui maxui".split()  # noqa: SIM905
    stated = f"tensor<{len(WORDS) ** 2}xi32>"
    lines = [f"%r{i} = arith.{name} %a, %b : {stated}" for i, name in enumerate(names)]
    results, types = (
        ", ".join(f"%r{i}" for i in range(len(names))),
        ", ".join([stated] * len(names)),
    )
    program = sw.parse(
        f"func.func @main(%a: {stated}, %b: {stated}) -> ({types}) {{\n"
        + "\n".join([*lines, f"return {results} : {types} }}"])
    )
    a, b = (x.flatten() for x in torch.meshgrid(WORDS, WORDS, indexing="ij"))
    check_against = sw.interpret(program, a, b)
    compiled = sw.compile(program, target="tosa")
    validate(compiled)
    assert_same_bits(compiled(a, b), check_against)


def test_bools(check) -> None:
    def model(a, b):
        logic = a & b, a | b, a ^ b, ~a, a == b, a != b, a < b, a <= b, a.maximum(b)
        return *logic, (a & b).any(0), (a | b).all(1), a.float(), (a ^ b).cummax(1).values

    check(model, torch.tensor([[False], [True]]), torch.tensor([False, True]))


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (torch.float8_e4m3fn, "f8E4M3FN"),
        (torch.float8_e5m2, "f8E5M2"),
        (torch.bfloat16, "bf16"),
        (torch.float16, "f16"),
    ],
)
def test_low_precision_floats_go_in_and_out(check, dtype, name) -> None:
    def model(x, stored, rows):
        moved = torch.cat([stored.t()[1::2], stored.t()[rows]])
        return x.to(dtype), stored.float(), moved, moved.float() * 2

    codes = torch.arange(256).to(torch.uint8).repeat(dtype.itemsize).view(dtype).view(16, 16)
    grid = codes.float().flatten().sort().values
    x = torch.cat([FLOATS, grid, (grid[1:] + grid[:-1]) / 2, torch.tensor([464, 465, 61440.0])])
    args = x, codes, torch.tensor([3, 0, 3], dtype=torch.int32)
    compiled = sw.compile(model, args, target="tosa", strict=True)

    validate(compiled)
    assert f"tensor<16x16x{name}>" in compiled.source()
    for actual, expected in zip(compiled(*args), model(*args), strict=True):
        assert actual.dtype == expected.dtype
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("check")
@pytest.mark.parametrize("dtype", [f32, bf16, i8, i64], ids=str)
def test_a_new_scalar_op_needs_only_its_row(dtype) -> None:
    compiled = sw.compile(new_rows.program(dtype), target="tosa", strict=True)
    validate(compiled)
    new_rows.check(compiled, dtype)
