"""The printed kernels give eager's results: in the emulator, and on a GPU where there is one."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from marks import slow_after
from ops import new_rows
from ops.test_int4 import rounded
from oracle import assert_close

import stridewise as sw
from stridewise.dtypes import bf16, f32, i8, i64
from stridewise.targets.gpu import chips
from stridewise.targets.llvm.gpu import GpuPrinter
from vendors.programs import EXAMPLES, FLOAT8, example

CONVOLUTION_IN_TOSA = """
func.func @main(%x: tensor<1x7x9x8xf32>, %w: tensor<11x3x3x8xf32>, %b: tensor<11xf32>)
    -> tensor<1x7x9x11xf32> {
  %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %y = "tosa.conv2d"(%x, %w, %b, %zero, %zero) <{acc_type = f32, dilation = array<i64: 1, 1>,
      pad = array<i64: 1, 1, 1, 1>, stride = array<i64: 1, 1>}>
      : (tensor<1x7x9x8xf32>, tensor<11x3x3x8xf32>, tensor<11xf32>, tensor<1xf32>, tensor<1xf32>)
      -> tensor<1x7x9x11xf32>
  return %y : tensor<1x7x9x11xf32>
}
"""


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_kind_of_kernel(name, machine):
    program, args, expected = example(name)
    assert_close(machine.call(machine.compile(program), *args), expected)


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_each_depth_of_pipeline(depth, machine):
    program, args, expected = example("gemm_f16")
    compiled = machine.compile(program, suffix=f"+depth{depth}")
    assert torch.equal(machine.call(compiled, *args), expected)


def test_a_convolution_read_from_tosa(machine):
    x, weight, bias = torch.randn(1, 7, 9, 8), torch.randn(11, 3, 3, 8), torch.randn(11)
    compiled = machine.compile(sw.parse(CONVOLUTION_IN_TOSA))

    expected = F.conv2d(x.permute(0, 3, 1, 2), weight.permute(0, 3, 1, 2), bias, padding=1)
    assert_close(machine.call(compiled, x, weight, bias), expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_finite_float8_code_keeps_its_value(dtype, machine):
    """A chip has instructions for two of the variants at most, and must widen the others."""
    values = (
        torch.arange(256, dtype=torch.uint8).view(dtype).float().nan_to_num(0, 0, 0).view(8, 32)
    )
    args = values.to(dtype), torch.eye(32).to(dtype)
    compiled = machine.compile(lambda x, y: x.float() @ y.float().T, *args)
    assert torch.equal(machine.call(compiled, *args), values)


def on_every_code(dtype, machine):
    """What a cast and a product make of a variant's codes, and what eager does."""

    def model(codes, finite, identity):
        return codes.float(), finite.float() @ identity.float().T

    codes = torch.arange(256, dtype=torch.uint8).view(8, 32).view(dtype)
    args = codes, codes.float().nan_to_num(0, 0, 0).to(dtype), torch.eye(32).to(dtype)
    return machine.call(machine.compile(model, *args, check=False), *args), model(*args)


@pytest.mark.parametrize("dtype", slow_after(2, FLOAT8[::2] + FLOAT8[1::2]), ids=str)
def test_gfx950_reads_ocp_codes_and_converts_the_others(dtype, plug_in):
    results = on_every_code(dtype, plug_in("amdgpu:gfx950"))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_the_emulator_reads_float8_as_its_chip_does(plug_in, monkeypatch):
    """A compiler that took gfx950 for gfx942 would be out by one in each exponent's bias."""
    monkeypatch.setitem(chips._GPUS, "gfx950", replace(chips._GPUS["gfx942"], name="gfx950"))
    (cast, product), (expected, _) = on_every_code(torch.float8_e4m3fnuz, plug_in("amdgpu:gfx950"))
    assert torch.equal(cast[1], 2 * expected[1]) and torch.equal(product[1], 4 * expected[1])


@pytest.mark.parametrize("name", slow_after(1, ["attention_f16", "gemm_bf16"]))
def test_the_deeper_instructions_of_gfx950(name, plug_in):
    machine, (program, args, expected) = plug_in("amdgpu:gfx950"), example(name)
    compiled = machine.compile(program)
    assert re.search(r"v_mfma_f32_16x16x32_b?f16", compiled.source())
    assert_close(machine.call(compiled, *args), expected)


def test_four_bit_weights(machine):
    linear, args = torch.nn.Linear(96, 31, False), (torch.randn(9, 96), torch.randn(1, 96))
    compiled = machine.compile(lambda *xs: [*map(linear, xs)], *args, weights="int4")
    assert compiled.report.weight_bytes < 0.7 * linear.weight.numel()
    assert_close(machine.call(compiled, *args), [*map(rounded(linear), args)])


def test_casts_between_narrow_floats(machine):
    def casts(x, codes):
        widened = [codes.view(dtype).float() for dtype in FLOAT8]
        return x.bfloat16(), x[:-1].bfloat16(), *widened, codes[1:].view(FLOAT8[0]).half()

    # Each bfloat16 of a sample, what is halfway to the next, and the floats on either side of that.
    bits = torch.arange(-(1 << 15), 1 << 15, 127)[:, None] << 16 | torch.tensor(
        [0, 32767, 32768, 32769]
    )
    args = bits.int().view(torch.float32).flatten(), torch.arange(256, dtype=torch.uint8)
    actual = machine.call(machine.compile(casts, *args), *args)
    torch.testing.assert_close(actual, casts(*args), rtol=0, atol=0, equal_nan=True)


def test_tf32_is_used_only_on_request(plug_in):
    machine = plug_in("cuda:sm_80")
    x, identity = torch.rand(16, 16) + 1, torch.eye(16)
    program = sw.capture(torch.matmul, (x, identity))

    exact, fast = (machine.compile(program, suffix=suffix) for suffix in ("", "+tf32"))

    assert torch.equal(machine.call(exact, x, identity), x)
    assert torch.equal(machine.call(fast, x, identity), (x * 1024 + 0.5).floor() / 1024)


def test_sizes_that_change_between_calls(machine):
    model = torch.nn.Sequential(torch.nn.Linear(24, 20), torch.nn.LayerNorm(20))
    shapes = [{0: torch.export.Dim("rows")}]
    compiled = machine.compile(model, torch.randn(3, 24), dynamic_shapes=shapes)
    for rows in (1, 70, 2):
        x = torch.randn(rows, 24)
        assert_close(machine.call(compiled, x), model(x))


def test_arithmetic_on_a_size_may_pass_32_bits(plug_in):
    def model(x):
        n = x.shape[0]
        return (x / (n * (n - 1) // 2)).sum(), x[:3] * (n * n % 1000003), x[:3].int() + n * n // 77

    machine, x = plug_in("cuda:sm_90"), torch.rand(70_000) * 1e6
    compiled = machine.compile(model, x[:9], dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_close(machine.call(compiled, x), model(x))


@pytest.mark.parametrize("dtype", [f32, bf16, i8, i64], ids=str)
def test_a_new_scalar_op_needs_only_its_row(dtype, machine):
    compiled = machine.compile(new_rows.program(dtype))
    new_rows.check(lambda *args: machine.call(compiled, *args), dtype)


@pytest.mark.parametrize("target", ["cuda", "amdgpu"])
def test_a_function_of_float64_is_refused(target):
    with pytest.raises(sw.UnsupportedError, match="no tan of float64"):
        sw.compile(torch.tan, (torch.rand(3, dtype=torch.float64),), target=target)


@pytest.mark.parametrize(
    ("target", "pattern", "replacement"),
    [
        ("cuda:sm_90", r"wait\.group\(i32 1\)", "wait.group(i32 2)"),
        ("cuda:sm_90", r"  call void @llvm\.nvvm\.barrier.*", ""),
        ("cuda:sm_90", r"(global\.16)\.s(.*), i32 \S+\)", r"\1\2)"),
        ("amdgpu:gfx942", r"  call void @llvm\.amdgcn\.s\.barrier.*", ""),
    ],
    ids=["early read", "no bar.sync", "unmasked copy", "no s_barrier"],
)
def test_the_emulator_catches_a_broken_kernel(target, pattern, replacement, plug_in, monkeypatch):
    def broken(printer, function=GpuPrinter.function):
        whole = function(printer)
        return replace(whole, text=re.sub(pattern, replacement, whole.text))

    monkeypatch.setattr(GpuPrinter, "function", broken)
    machine, (program, args, expected) = plug_in(target), example("gemm_f16")
    compiled = machine.compile(program)

    with pytest.raises(AssertionError, match=r"outside global memory|not close"):
        assert_close(machine.call(compiled, *args), expected)
