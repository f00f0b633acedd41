"""Reductions and norms."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import TARGETS, check, kinds, run
from torch import nn, randn

import stridewise as sw


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dims", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)], ids=str)
def test_any_axes(dims: tuple[int, ...], target: str) -> None:
    def model(x):
        return x.sum(dims), x.amax(dims), x.var(dims), (x > 2).any(dims), (x > 0).sum(dims)

    check(model, randn(5, 19, 147) + 1, target=target)


@pytest.mark.parametrize("width", [1, 15, 16, 17, 129, 8200])
def test_rows_of_any_width(width: int) -> None:
    def model(x):
        return x.softmax(-1), x.log_softmax(-1), F.layer_norm(x, [width]), x.argmax(-1)

    check(model, randn(3, width) * 50)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_softmax_is_one_vector_kernel_along_any_axis(dim: int) -> None:
    compiled = check(lambda x: x.softmax(dim), randn(21, 22, 35))
    assert kinds(compiled) == ["reduce"]
    assert " x float>" in compiled.source()
    assert "gather" not in compiled.source()


@pytest.mark.parametrize(
    "norm", [nn.LayerNorm(33), nn.LayerNorm([7, 33]), nn.RMSNorm(33, 1e-6), nn.GroupNorm(2, 6)]
)
def test_a_norm_is_one_kernel(norm: nn.Module) -> None:
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    assert kinds(check(norm, randn(4, 6, 7, 33))) == ["reduce"]


@pytest.mark.parametrize("dim", [0, 1])
def test_special_values(dim: int) -> None:
    x = randn(37, 37)
    x[0, 36], x[1, 3], x[36, 5], x[7] = math.nan, math.inf, -math.inf, -math.inf
    x[20, 9:11] = 9  # A tie.
    check(lambda x: (x.amax(dim), x.amin(dim), x.sum(dim), x.softmax(dim), x.argmax(dim)), x)


def test_axes_that_nothing_varies_along() -> None:
    def model(x):
        repeated = x.repeat(2, 3)
        return repeated.sum(), repeated.amax()

    check(model, randn(1, 64))


def test_empty_reductions() -> None:
    check(lambda x: (x.sum(1), x.mean(1), x.prod(1), x.sum(0)), randn(3, 0))


@pytest.mark.parametrize(
    ("function", "shape", "offset"),
    [
        pytest.param(torch.sum, (5_000_001,), 1, id="sum"),
        pytest.param(lambda x: x.sum(0), (300_001, 17), 1, id="column sums"),
        pytest.param(lambda x: x.mean((0, 2)), (3001, 5, 301), 100, id="channel means"),
        pytest.param(lambda x: x.var(1), (3, 400_001), 1e4, id="variance"),
        pytest.param(lambda x: F.layer_norm(x, [4099]), (64, 4099), 1e3, id="layer norm"),
        pytest.param(lambda x: x.softmax(1), (2, 500_001), 0, id="softmax"),
        pytest.param(lambda x: x.cumsum(0), (200_001,), 1, id="cumsum"),
    ],
)
def test_long_and_offset_data_is_as_accurate_as_in_eager(function, shape, offset: float) -> None:
    x = randn(shape) + offset
    truth = function(x.double())
    ours, eager = (
        (result - truth).norm() / truth.norm()
        for result in (run(sw.compile(function, (x,), strict=True), x), function(x))
    )
    assert ours <= 2 * max(eager, torch.finfo(torch.float32).eps)
