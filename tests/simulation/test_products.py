"""GEMM and convolution: right, and free of races, for every target and depth."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, kinds

import stridewise as sw
from simulation.device import Simulated
from simulation.programs import CHIPS, DEPTHS, Case, convolution, linear
from simulation.sweep import trial
from stridewise.coords import evaluate
from stridewise.kernel import ir

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
ODD = {
    "gemm": Case(linear, [(37, 552), (43, 552), (43,)], torch.float16),
    "convolution": Case(convolution, [(2, 31, 5, 3), (19, 31, 3, 3)]),
}
DYNAMIC_GEMM = Case(lambda a, b: a @ b, [("m", "k"), ("k", "n")], torch.float16)
DYNAMIC_CONVOLUTION = Case(convolution, [("n", 8, "h", "w"), (9, 8, 3, 3)])


def factor_types(kernel: ir.Kernel) -> set[tuple[str, ...]]:
    products = (x for x in ir.statements(kernel.body) if isinstance(x, ir.MatrixProduct))
    return {tuple(operand.dtype.name for operand in x.operands[:2]) for x in products}


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", ODD)
def test_odd_sizes(name: str, chip: str, depth: int) -> None:
    device = ODD[name].on(f"{chip}+depth{depth}")

    assert kinds(device.compiled) == ["gemm"]
    ODD[name].check(device)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("chip", CHIPS)
def test_dynamic_sizes(chip: str, depth: int) -> None:
    gemm, convolving = (
        case.on(f"{chip}+depth{depth}", registers=64)  # Small tiles compile quickly.
        for case in (DYNAMIC_GEMM, DYNAMIC_CONVOLUTION)
    )

    for m, n, k in ((2, 3, 2), (19, 5, 70), (5, 18, 270)):
        DYNAMIC_GEMM.check(gemm, m=m, n=n, k=k)
    DYNAMIC_CONVOLUTION.check(convolving, n=3, h=5, w=3)


@pytest.mark.parametrize("seed", range(6))
def test_random_product_under_a_random_tiling(seed: int) -> None:
    trial(seed)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_largest_tiles(dtype: torch.dtype, chip: str) -> None:
    case = Case(linear, [(250, 104), (120, 104), (120,)], dtype)

    case.check(case.on(chip, processors=1))


@pytest.mark.parametrize("chip", CHIPS)
def test_prologue_and_epilogue_fuse_and_padding_stays_zero(chip: str) -> None:
    def function(x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        return ((x + 1) @ (weight * 2 - 1) + residual).tanh()

    case = Case(function, [(9, 5), (5, 7), (9, 7)])
    device = case.on(chip)

    assert kinds(device.compiled) == ["gemm"]
    case.check(device)


@pytest.mark.parametrize("chip", CHIPS)
def test_nan_and_infinity_stay_in_their_rows(chip: str) -> None:
    case = ODD["gemm"]
    x, weight, bias = case.arguments()
    x[36, 551], x[0, 0] = torch.nan, torch.inf

    assert_close(case.on(chip).compiled(x, weight, bias), linear(x, weight, bias))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    "case",
    [
        Case(linear, [(5, 8192), (18, 8192), (18,)]),
        Case(convolution, [(1, 512, 3, 3), (10, 512, 3, 3)]),
    ],
    ids=["gemm", "convolution"],
)
def test_a_long_sum_with_few_tiles_is_split(case: Case, chip: str) -> None:
    device = case.on(chip)

    assert kinds(device.compiled) == ["gemm", "reduce"]
    case.check(device)


def test_few_rows_keep_their_tiles_under_a_long_sum() -> None:
    model, x = torch.nn.Linear(8192, 20, dtype=torch.float16), torch.randn(3, 8192).half()

    assert "gemm" in kinds(Simulated(model, (x,), "cuda:sm_90", weights="int8").compiled)


def test_a_sum_is_not_split_if_the_rows_may_be_many() -> None:
    case = Case(linear, [("m", 8192), (600, 8192), (600,)], torch.float16)

    assert kinds(case.on("cuda:sm_90").compiled) == ["gemm"]


@pytest.mark.parametrize("chip", CHIPS)
def test_convolutions_with_weights_forward_and_transposed(chip: str) -> None:
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3, stride=2, padding=1),
        torch.nn.ReLU(),
        torch.nn.Conv2d(16, 24, 3, padding=2, dilation=2, groups=2),
        torch.nn.ConvTranspose2d(24, 5, 3, stride=2),
    )
    x = torch.randn(2, 3, 9, 7)

    assert_close(*Simulated(model, (x,), chip).answers(x))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float64], ids=str)
def test_types_that_no_unit_has(dtype: torch.dtype) -> None:
    a, b = (torch.randn(shape).mul(1000).to(dtype) for shape in ((21, 70), (70, 18)))

    assert_close(*Simulated(torch.matmul, (a, b), "cuda:sm_90").answers(a, b), tolerance=1e-14)


@pytest.mark.parametrize(
    ("target", "native"),
    [
        ("webgpu", None),
        ("cuda:sm_80", ()),
        ("cuda:sm_90", FLOAT8[:2]),
        ("amdgpu:gfx90a", ()),
        ("amdgpu:gfx942", FLOAT8[2:]),
    ],
)
@pytest.mark.parametrize("pair", [*zip(FLOAT8, FLOAT8[1:] + FLOAT8[:1])], ids="-".join)
def test_float8_is_native_or_else_widened(pair: tuple[str, str], target: str, native) -> None:
    """The result is every code's value, so a byte read as another variant would show."""
    codes = torch.arange(256, dtype=torch.uint8)
    a, b = (codes.view(getattr(torch, name)).float().nan_to_num(0, 0, 0) for name in pair)
    a = F.pad(a[:, None], (0, 71)).to(getattr(torch, pair[0]))
    b = F.pad(b[:, None], (0, 71)).to(getattr(torch, pair[1]))

    def function(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(a, b.t(), torch.ones(()), torch.ones(()), out_dtype=torch.float32)

    device = Simulated(function, (a, b), target)

    assert torch.equal(device.compiled(a, b), a.float() @ b.float().t())
    expected = {pair if set(pair) <= set(native or ()) else ("bfloat16", "bfloat16")}
    assert factor_types(device.only("gemm")) == (set() if native is None else expected)


@pytest.mark.parametrize(
    ("weights", "dtype", "depth", "chip"),
    [
        *itertools.product(["float8_e4m3fn", "int8"], [torch.float16], [192], CHIPS),
        ("float8_e5m2fnuz", torch.bfloat16, 288, "cuda:sm_90"),
        ("float8_e5m2", torch.float16, 80, "amdgpu:gfx942"),
        ("float8_e4m3fnuz", torch.float16, 50, "cuda:sm_90"),
        ("float8_e4m3fn", torch.float32, 192, "cuda:sm_90"),
        ("bfloat16", torch.float32, 50, "amdgpu:gfx942"),
    ],
    ids=str,
)
def test_narrow_weights(weights: str, dtype: torch.dtype, depth: int, chip: str) -> None:
    model, x = torch.nn.Linear(depth, 45, dtype=dtype), torch.randn(7, depth, dtype=dtype)
    program = sw.capture(model, (x,))
    device = Simulated(program, (), chip, weights=weights)

    assert kinds(device.compiled) == ["gemm"]
    assert_close(device.compiled(x), sw.compile(program, weights=weights)(x))
    if dtype.itemsize == 2 and depth != 80 and "webgpu" not in chip:
        name = str(dtype).removeprefix("torch.")
        assert factor_types(device.only("gemm")) == {(name, name)}


def test_a_unit_that_truncates_is_not_left_to_keep_a_long_sum() -> None:
    a = (torch.rand(16, 2016) + 1).to(torch.float8_e4m3fn)
    device = Simulated(lambda a: a.float() @ a.float().T, (a,), "cuda:sm_89")

    assert factor_types(device.only("gemm")) == {(FLOAT8[0],) * 2}
    torch.testing.assert_close(*device.answers(a), rtol=3e-4, atol=0)


def test_tf32_is_only_used_on_request() -> None:
    case = Case(linear, [(37, 301), (43, 301), (43,)])
    plain, requested = case.on("cuda:sm_90"), case.on("cuda:sm_90+tf32")

    assert not factor_types(plain.only("gemm"))
    case.check(requested, tolerance=1e-3)
    with pytest.raises(AssertionError, match="not close"):
        case.check(requested)


@pytest.mark.parametrize("target", ["amdgpu:tf32", "cuda:depth5", "cuda:sm_70", "cuda:"])
def test_a_bad_option_is_refused_with_the_good_ones(target: str) -> None:
    with pytest.raises(sw.UnsupportedError, match="depth1, depth2, depth3, depth4"):
        sw.compile(ODD["gemm"].program, target=target)


@pytest.mark.parametrize("weights", [None, pytest.param("int4", marks=pytest.mark.slow)])
def test_a_single_dynamic_row_has_a_kernel_of_its_own(weights: str | None) -> None:
    model, x = torch.nn.Linear(1024, 64), torch.randn(2, 1024)
    options = {"dynamic_shapes": [{0: torch.export.Dim("rows")}], "weights": weights}
    device, on_cpu = Simulated(model, (x,), "webgpu", **options), sw.compile(model, (x,), **options)
    plan = device.compiled.executable.parts[0].run.plan

    assert kinds(device.compiled) == ["gemm", "reduce"]
    assert device.compiled.report.weight_bytes < 1.2 * on_cpu.report.weight_bytes
    for rows, running in (2, [True, False]), (1, [False, True]), (0, [False, False]):
        assert_close(device.compiled(x[:rows]), on_cpu(x[:rows]))
        sizes = device.compiled.caller.latest_sizes
        assert [evaluate(step.work[0], sizes) > 0 for step in plan.steps] == running
