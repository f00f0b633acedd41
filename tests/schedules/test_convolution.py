"""Convolutions, pools and batch norm."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import TARGETS, assert_close, check, kinds
from torch import nn, randn

import stridewise as sw

# The input's shape, the filters, their size, and the other settings.
CONVOLUTIONS = [
    ((2, 5, 40), 19, (3,), {}),
    ((1, 1, 200), 33, (10,), {"stride": 5}),
    ((2, 6, 23), 10, (4,), {"stride": 3, "padding": 5, "dilation": 2, "groups": 2}),
    ((6, 23), 7, (4,), {"padding": "same"}),
    ((1, 3, 33, 29), 20, (7, 7), {"stride": 2, "padding": 3}),
    ((2, 32, 14, 13), 48, (3, 3), {"padding": 1}),
    ((2, 17, 9, 10), 50, (1, 1), {}),
    ((2, 17, 9, 10), 50, (1, 1), {"stride": 2, "padding": 1}),
    ((1, 3, 32, 48), 24, (16, 16), {"stride": 16}),
    ((3, 12, 11, 8), 18, (2, 3), {"stride": (2, 1), "padding": (0, 4), "dilation": 3, "groups": 3}),
    ((2, 4, 3, 3), 9, (5, 5), {"padding": 1}),
    ((1, 700, 5, 5), 17, (3, 3), {"padding": 1, "stride": 2}),
    ((2, 35, 12, 19), 35, (3, 3), {"padding": 1, "groups": 35}),
    ((1, 8, 15, 15), 24, (5, 5), {"padding": 4, "stride": 2, "dilation": 2, "groups": 8}),
    ((2, 20, 50), 20, (7,), {"padding": 3, "groups": 20}),  # A whole register is masked off.
    ((2, 3, 5, 6, 7), 18, (3, 3, 3), {"padding": 1}),
    ((1, 4, 7, 6, 9), 6, (2, 1, 3), {"stride": (2, 3, 1), "dilation": (1, 1, 2), "groups": 2}),
    ((1, 5, 4, 5, 6), 5, (3, 3, 3), {"padding": 1, "groups": 5}),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("shape", "filters", "taps", "settings"), CONVOLUTIONS, ids=str)
def test_convolution(shape: tuple, filters: int, taps: tuple, settings: dict, target: str) -> None:
    convolve = getattr(F, f"conv{len(taps)}d")
    channels = shape[-len(taps) - 1] // settings.get("groups", 1)
    constant, bias = randn(filters, channels, *taps), randn(filters)

    def model(x, weight):
        return convolve(x, constant, bias, **settings), convolve(x, weight, **settings)

    check(model, randn(shape), torch.randn_like(constant), target=target)


def test_there_is_no_im2col_buffer() -> None:
    x = randn(1, 16, 96, 96)
    compiled = check(nn.Conv2d(16, 16, 7, padding=3), x)
    assert kinds(compiled).count("gemm") == 1
    assert compiled.report.arena_bytes <= 3 * x.nbytes  # Unfolded, it would be 49 times.


def test_padding_contributes_zero_whatever_comes_before() -> None:
    layer = nn.Conv2d(4, 20, 3, padding=2)
    check(lambda x: layer(x.exp() + 1), randn(2, 4, 7, 9))


def _batch_norm(channels: int) -> nn.Module:
    layer = nn.BatchNorm2d(channels).eval()
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 2)
    return layer


def test_batch_norm_and_activation_fold_into_the_convolution() -> None:
    model = nn.Sequential(nn.Conv2d(5, 20, 3, stride=2, padding=1), _batch_norm(20), nn.ReLU())
    compiled = check(model, randn(2, 5, 9, 9))
    assert kinds(compiled) == ["gemm"]
    assert "sqrt" not in compiled.source()


@pytest.mark.parametrize("target", TARGETS)
def test_layouts_need_no_transposes_between_layers(target: str) -> None:
    model = nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1),
        nn.ReLU6(),
        nn.Conv2d(24, 24, 3, padding=1, groups=24),
        _batch_norm(24),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(24, 40, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(40, 10),
    )
    compiled = check(model, randn(2, 3, 17, 15), target=target, fast_algorithms=False)
    assert "map" not in kinds(compiled)


@pytest.mark.parametrize("fast_algorithms", [True, False])
def test_batch_items_never_mix(fast_algorithms: bool) -> None:
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1))
    x = randn(3, 64, 15, 15)
    x[0], x[2] = math.nan, x[2] * 1e6
    results = sw.compile(model, (x,), fast_algorithms=fast_algorithms)(x)
    assert_close(results.unbind(), model(x).unbind())


POOLS = [
    (nn.MaxPool1d(3, 2, 1), (2, 3, 41)),
    (nn.MaxPool2d(2), (2, 19, 8, 9)),
    (nn.MaxPool2d((3, 2), (2, 1), 1, dilation=2, ceil_mode=True), (1, 5, 12, 35)),
    (nn.MaxPool2d(3, 2, 1, return_indices=True), (2, 3, 9, 10)),
    (nn.MaxPool3d(2, 2, 1), (1, 3, 5, 6, 7)),
    (nn.AvgPool1d(4, 3, 2), (3, 50)),
    (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (2, 3, 10, 37)),
    (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), (2, 3, 10, 37)),
    (nn.AvgPool3d(2, divisor_override=3), (1, 2, 4, 5, 6)),
    (nn.AdaptiveAvgPool2d((2, 3)), (2, 5, 8, 9)),
]


@pytest.mark.parametrize(("pool", "shape"), POOLS, ids=str)
def test_pool(pool: nn.Module, shape: tuple[int, ...]) -> None:
    x = randn(shape) - 3  # Padding with zeros would win a maximum.
    x.view(-1)[7] = math.nan
    check(pool, x)
