"""Products of FP8 operands: every pair of variants, summed in f32, with no wide copy."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, assert_same_bits, check, kinds, run
from torch.export import Dim
from torch.utils import _pytree as pytree

import stridewise as sw
from stridewise.ir.nests import Launch
from stridewise.support.debug_hooks import recording
from stridewise.testing import float8_dtypes, float_math_dtypes, instantiate, make_tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def scales(*shape: int) -> torch.Tensor:
    return make_tensor(shape, low=0.5, high=2)


@contextmanager
def launches() -> Iterator[list[Launch]]:
    """Filled, on leaving, with those of all that was compiled meanwhile."""
    found: list[Launch] = []
    with recording() as records:
        yield found
    found += (x for x in pytree.tree_leaves(records) if isinstance(x, Launch))
    assert found


@instantiate(dtypes=float8_dtypes)
def test_every_pair_of_variants(dtype: torch.dtype) -> None:
    def function(a: torch.Tensor, others: list[torch.Tensor], s: Any, t: Any, bias: Any) -> Any:
        return [torch._scaled_mm(a, b, s, t, bias, out_dtype=torch.float32) for b in others]

    others = [make_tensor((37, 19), dtype=other) for other in float8_dtypes]
    a = make_tensor((7, 37), dtype=dtype)
    assert kinds(check(function, a, others, scales(), scales(1), scales(19))) == ["gemm"] * 4


@instantiate(dtypes=float8_dtypes)
@pytest.mark.parametrize("is_weight", [False, True])
def test_every_code_reaches_the_sum(dtype: torch.dtype, is_weight: bool) -> None:
    """NaN, infinities, subnormals and the top binade are where quick ways to widen go wrong."""
    codes = torch.zeros(256, 9, dtype=torch.uint8)
    codes[range(256), torch.arange(256) % 9] = torch.arange(256, dtype=torch.uint8)
    codes, ones, one = codes.view(dtype), torch.ones(5, 9).to(dtype), torch.ones(())

    def function(x: torch.Tensor, given: torch.Tensor) -> Any:
        y = codes if is_weight else given
        pairs = (x, y.t()), (y, x.t())
        return [torch._scaled_mm(*pair, one, one, out_dtype=torch.float32) for pair in pairs]

    compiled = sw.compile(function, (ones, codes), strict=True)
    expected = codes.float().sum(1).expand(5, 256)
    actual = run(compiled, ones, codes)
    torch.testing.assert_close(actual, [expected, expected.t()], rtol=0, atol=0, equal_nan=True)


def test_every_type_of_result() -> None:
    """Small integers and powers of two keep the sums exact, so the bits must be eager's."""

    def function(a: Any, b: Any, s: Any, t: Any, bias: Any, last: Any) -> Any:
        types = (None, *float8_dtypes, *float_math_dtypes)
        return [torch._scaled_mm(a, b, s, t, bias, last, dtype) for dtype in types]

    a, b = torch.randint(-8, 8, (5, 24)).to(E4M3), torch.randint(-8, 8, (24, 9)).to(E5M2)
    s, t = (2.0 ** torch.randint(-1, 3, shape) for shape in ((5, 1), (1, 9)))
    arguments = a, b, s, t, torch.arange(9).bfloat16(), torch.tensor(4.0)
    compiled = sw.compile(function, arguments, strict=True)
    assert_same_bits(run(compiled, *arguments), function(*arguments))


def test_symbolic_rows_and_the_public_function() -> None:
    weight, t, recipe = make_tensor((19, 32), dtype=E5M2), scales(1, 19), F.ScalingType.RowWise

    def function(a: torch.Tensor, s: torch.Tensor) -> Any:
        return F.scaled_mm(a, weight.t(), s, recipe, t, recipe, output_dtype=torch.float32)

    def arguments(rows: int) -> Any:
        return make_tensor((rows, 32), dtype=E4M3), scales(rows, 1)

    shapes = [{0: Dim("rows", max=99)}] * 2
    compiled = sw.compile(function, arguments(4), dynamic_shapes=shapes, strict=True)
    for given in map(arguments, (1, 13)):
        assert_close(run(compiled, *given), function(*given))


def test_sizes_that_do_not_fit_are_refused() -> None:
    a, one = make_tensor((4, 6), dtype=E4M3), torch.ones(())
    with pytest.raises(sw.Error):
        sw.compile(lambda a: torch._scaled_mm(a, a, one, one), (a,), strict=True)


@pytest.mark.parametrize(("left", "right"), [*itertools.product(float8_dtypes, repeat=2)], ids=str)
def test_linalg_matmul(left: torch.dtype, right: torch.dtype) -> None:
    a, b = make_tensor((5, 21), dtype=left), make_tensor((21, 9), dtype=right)
    x, y = (f"f8{str(dtype).rpartition('_')[2].upper()}" for dtype in (left, right))
    program = sw.parse(f"""
        func.func @main(%a: tensor<5x21x{x}>, %b: tensor<21x9x{y}>) -> tensor<5x9xf32> {{
          %zero = arith.constant dense<0.0> : tensor<5x9xf32>
          %c = linalg.matmul ins(%a, %b : tensor<5x21x{x}>, tensor<21x9x{y}>)
                             outs(%zero : tensor<5x9xf32>) -> tensor<5x9xf32>
          return %c : tensor<5x9xf32>
        }}""")
    compiled = sw.compile(program)
    assert kinds(compiled) == ["gemm"]
    for result in (run(compiled, a, b), sw.interpret(program, a, b)):
        assert_close(result, a.float() @ b.float())


USES = {
    "product": lambda x, w: x @ w.float(),
    "scaled": lambda x, w: x @ (w.float() * torch.arange(64.0)).t(),
    "shared": lambda x, w: (x @ (wide := w.float())).relu() @ wide.t(),
    "shared and divided": lambda x, w: (x @ (wide := w.float() / x[0].exp())).relu() @ wide.t(),
    "blocks": lambda x, w: x @ (w.view(8, 8, 8, 8).float() * x[:, None, :8, None]).view(64, 64),
    "joined": lambda x, w: x @ torch.cat([w[:, 9:].float(), w[:, :9].float()], 1),
    "siblings": lambda x, w: (
        (x @ w[:, :32].float()).exp().clamp(max=1) @ (x @ w[:, 32:].float()).t()
    ),
    "gather": lambda x, w: w.float()[x[:, 0].long().abs()],
    "convolution": lambda x, w: F.conv2d(
        x.view(1, 16, 4, 8), w[:63].view(28, 16, 3, 3).float(), padding=1
    ),
    "attention": lambda x, w: F.scaled_dot_product_attention(x, w.float(), w.float(), scale=0.01),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("is_weight", [False, True])
def test_no_pass_makes_a_wide_copy(name: str, is_weight: bool) -> None:
    x, w = make_tensor((8, 64), low=-1, high=1), make_tensor((64, 64), dtype=E4M3)
    with launches() as made:
        compiled = check(lambda x, given: USES[name](x, w if is_weight else given), x, w)
    assert compiled.report.weight_bytes < 3 * w.numel()  # Each of two products packs its own.
    results = (launch.tensors[0] for launch in made)
    assert not [z for z in results if z.size >= w.numel() and z.dtype.bits > 8]


def test_winograd_does_not_transform_fp8_weights() -> None:
    x, w = torch.randn(1, 3, 28, 28), make_tensor((64, 64, 3, 3), dtype=E4M3)
    first = torch.nn.Conv2d(3, 64, 1)  # It makes the image channels-last.

    def report(weight: torch.Tensor) -> str:
        return str(check(lambda x: F.conv2d(first(x), weight.float(), padding=1), x).report)

    assert "Winograd" in report(w.float())
    assert "Winograd" not in report(w)
