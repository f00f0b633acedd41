"""Interpolation and sampling spread an infinity exactly as far as eager does."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, check, compile_strictly


def masked(*plane):
    x = torch.randn(1, 3, *plane)
    x[0, 0].view(-1)[1:3], x[0, 1].view(-1)[0], x[0, 2].view(-1)[-1] = -math.inf, math.inf, math.nan
    return x


@pytest.mark.parametrize(
    ("plane", "how"),
    [
        ((7,), {"mode": "linear", "scale_factor": 3}),
        ((7,), {"mode": "linear", "size": 1, "align_corners": True}),
        ((5, 6), {"mode": "bilinear", "scale_factor": (1.05, 2)}),
        ((3, 4, 5), {"mode": "trilinear", "size": (5, 4, 3), "align_corners": True}),
        ((8, 9), {"mode": "bilinear", "size": (3, 13), "antialias": True}),
    ],
    ids=str,
)
def test_interpolation(plane, how):
    check(lambda x: F.interpolate(x, **how), masked(*plane))


@pytest.mark.usefixtures("builds")
def test_interpolation_and_its_gradient_under_torch_compile():
    layer = torch.nn.Upsample(scale_factor=2, mode="bilinear")
    x, seed = masked(4, 5).requires_grad_(), masked(8, 10)
    outcomes = [
        (y, torch.autograd.grad(y, x, seed)) for y in (compile_strictly(layer)(x), layer(x))
    ]
    assert_close(*outcomes)


@pytest.mark.parametrize(
    ("mode", "padding"), [("bilinear", "zeros"), ("nearest", "border"), ("bicubic", "reflection")]
)
def test_a_grid_that_leaves_the_image(mode, padding):
    grid = torch.randn(1, 6, 7, 2)
    grid[0, 0, :3, 0] = torch.tensor([math.inf, -math.inf, math.nan])
    check(lambda x, grid: F.grid_sample(x, grid, mode, padding, False), masked(5, 6), grid)
