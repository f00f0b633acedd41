"""Convolutions and pools of channels-first images, whose vectors run along the rows."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import agrees, assert_same_bits, check, run
from torch import nn, randn
from torch.export import Dim

import stridewise as sw


class Each(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


def windows_in(compiled):
    return sum("windows" in kernel.schedule for kernel in compiled.report.kernels)


def test_convolutions():
    model = Each(
        nn.Conv2d(6, 6, 7, padding=3, groups=6),
        nn.Conv2d(6, 12, 3, 2, 1, groups=6),
        nn.Conv2d(6, 7, (2, 5), (1, 3), (0, 4)),
        nn.Conv2d(6, 4, 3, padding=2, dilation=2, groups=2),
        nn.Conv2d(6, 1, (5, 1), padding=(2, 0)),
        nn.Conv2d(6, 2, 3, padding=1, padding_mode="reflect"),
    )
    assert windows_in(check(model, randn(2, 6, 19, 29))) == 6


def test_other_ranks_and_types():
    def model(line, volume, image, short, cube, square):
        return (
            F.conv1d(line, short, stride=2, padding=20),
            F.conv3d(volume, cube, padding=1),
            F.conv_transpose2d(image, square, stride=2, padding=1).relu(),
        )

    images = randn(2, 1, 9001), randn(1, 2, 3, 5, 14).double(), randn(1, 9, 5, 14)
    weights = randn(1, 1, 33), randn(3, 2, 3, 3, 3).double(), randn(9, 2, 4, 4)
    assert windows_in(check(model, *images, *weights)) == 3


def test_channels_last():
    layers = nn.Conv2d(38, 38, 5, 2, 2, groups=38), nn.Conv2d(38, 57, 3, padding=1, groups=19)

    def model(x):
        return [layer(x.movedim(-1, 1)).movedim(1, -1) for layer in layers]

    assert windows_in(check(model, randn(2, 9, 11, 38))) == 2


def test_an_image_of_any_size():
    model = Each(nn.Conv2d(2, 3, 3, padding=1), nn.AvgPool2d(3, 2, 1))
    sizes = {2: Dim("h", min=3), 3: Dim("w", min=3)}
    compiled = sw.compile(model, (randn(1, 2, 20, 30),), dynamic_shapes=(sizes,), strict=True)
    assert windows_in(compiled) == 2
    for size in [(3, 3), (9, 17), (70, 1301)]:
        agrees(compiled, model, randn(1, 2, *size))


def test_special_values_stay_in_their_windows():
    x = randn(3, 11, 21)
    x[0, 0, 0], x[0, 5, 20], x[1, 10, 7], x[2, :4] = math.nan, -math.nan, math.inf, -math.inf
    check(Each(nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.Conv2d(3, 3, 3, 1, 1, groups=3)), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_maximum_keeps_its_bits(dtype):
    x = (randn(2, 6, 16) - 2).to(dtype)
    x[0, :2, :2], x[0, 2, 2] = -0.0, torch.finfo(dtype).min
    compiled = sw.compile(nn.MaxPool2d(2), (x,))
    assert_same_bits(run(compiled, x), F.max_pool2d(x, 2))


def test_winograd_reads_channels_first():
    compiled = check(nn.Conv2d(35, 32, 3, padding=1), randn(2, 35, 17, 22))
    assert "Winograd" in compiled.report.kernels[0].schedule
