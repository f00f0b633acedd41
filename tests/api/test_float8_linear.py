"""`Float8Linear` trains on E4M3 inputs and weights and E5M2 gradients, in eager and compiled."""

from typing import Any

import pytest
import torch
from ops.test_float8_products import E4M3, E5M2, launches
from oracle import assert_close, compile_strictly

from stridewise.dtypes import e4m3fn, e5m2
from stridewise.ir.nests import Load
from stridewise.ir.stages import find
from stridewise.nn import Float8Linear
from stridewise.passes.stages.contraction import find_contraction

pytestmark = pytest.mark.usefixtures("builds")


def rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    scale = x.detach().abs().max() / torch.finfo(dtype).max
    return (x.detach() / scale).to(dtype).float() * scale


def step(layer: Any, x: torch.Tensor, slope: torch.Tensor) -> list[torch.Tensor]:
    y = layer(x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], slope)]


@pytest.mark.parametrize(
    "prepare", [lambda x: x, lambda x: compile_strictly(x, dynamic=True)], ids=["eager", "compiled"]
)
def test_all_three_products_are_of_rounded_operands(prepare: Any) -> None:
    layer = Float8Linear(21, 13)
    fast = prepare(layer)
    for rows in (5, 9):
        x, slope = torch.randn(3, rows, 21, requires_grad=True), 1e-7 * torch.randn(3, rows, 13)
        a, w, g = rounded(x, E4M3), rounded(layer.weight, E4M3), rounded(slope, E5M2)
        expected = [a @ w.T + layer.bias, g @ w, g.flatten(0, 1).T @ a.flatten(0, 1)]
        assert_close(step(fast, x, slope), [*expected, slope.sum((0, 1))])


def test_products_read_fp8_directly() -> None:
    model = torch.nn.Sequential(Float8Linear(32, 48), torch.nn.GELU(), Float8Linear(48, 16))
    with launches() as made:
        compile_strictly(model)(torch.randn(24, 32)).square().sum().backward()

    products = [x for launch in made if (x := find_contraction(launch.nest.stage))]
    operands = [sorted((x.dtype for x in find(Load, p.total)), key=str) for p in products]
    assert operands == [[e4m3fn, e4m3fn]] * 2 + [[e4m3fn, e5m2]] * 3


def test_it_stands_in_for_linear() -> None:
    linear = torch.nn.Linear(16, 8, bias=False, dtype=torch.bfloat16)
    layer = Float8Linear.from_linear(linear)
    assert layer.weight is linear.weight and layer.state_dict().keys() == {"weight"}
    for shape in ((16,), (0, 16), (2, 3, 16)):
        x = torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
        slope = torch.randn(*shape[:-1], 8, dtype=torch.bfloat16)
        assert_close(step(layer, x, slope), step(linear, x, slope), tolerance=0.2)
    assert not layer(torch.zeros(16, dtype=torch.bfloat16)).any()
    with torch.autocast("cpu"):
        assert layer.float()(torch.randn(16)).dtype == torch.bfloat16
