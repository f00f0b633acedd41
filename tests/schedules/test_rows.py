"""Maps that rearrange elements, which need no gather and no mask."""

import re

import pytest
import torch
import torch.nn.functional as F
from oracle import TARGETS, agrees, check
from torch.export import Dim

import stridewise as sw


def rearranged(x):
    """`x` has four channels."""
    return (
        x.flip(-1),
        x.roll((1, -5), (2, 3)),
        *(F.pad(x, (3, 2, 1, 0), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(x, (9, -2), value=3),
        torch.cat([x[..., 7:], x[..., :3], x], -1),
        F.pixel_shuffle(x, 2),
        x.repeat_interleave(3, -1),
        torch.stack([x, x.flip(2), x], -1),
        x[..., 1::3].clone(),
        x[:, :3].permute(0, 2, 3, 1).flip(-1),
    )


def resized(x):
    return (
        F.interpolate(x, scale_factor=(1, 1.5)),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, (20, 21), mode="bicubic"),
        F.interpolate(x, (20, 21), mode="bilinear", antialias=True),
    )


def check_without_gathers(model, x):
    """Which reads are worth shuffling depends on the vectors' length, so the chip is fixed."""
    program = sw.capture(model, (x,))
    haswell = sw.compile(program, target="cpu:haswell")
    assert not re.search("gather|scatter", haswell.source())
    agrees(haswell if "cpu:haswell" in TARGETS else sw.compile(program), model, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_rearrangements(dtype):
    check_without_gathers(rearranged, (torch.rand(2, 4, 9, 71) * 255).to(dtype))


def test_rearrangements_of_dynamic_rows():
    shapes = [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC(min=12)}]
    compiled = sw.compile(rearranged, (torch.randn(2, 4, 9, 71),), dynamic_shapes=shapes)
    for height, width in ((2, 12), (3, 33), (2, 4101)):
        agrees(compiled, rearranged, torch.randn(2, 4, height, width))


def test_resizes_at_an_even_rate():
    x = torch.randn(1, 4, 30, 48)
    x[0, 0, 7, 9], x[0, 1, 0, 47] = torch.inf, torch.nan
    check_without_gathers(resized, x)


def test_a_table_that_is_nearly_even_stays_a_table():
    positions = torch.arange(90) * 2 // 3
    wrong = positions.index_fill(0, torch.tensor(40), 25)
    x = torch.randn(20, 60)
    check_without_gathers(lambda x: x[:, positions], x)
    check(lambda x: (x[:, wrong], x[:, positions.flip(0)]), x)


@pytest.mark.parametrize("width", [37, 256])
def test_transposes(width):
    def transposed(x, y):
        return x.t().contiguous(), x.t().tanh() * y + x.t()[:, :1], x.rot90() + 1

    compiled = check(transposed, torch.randn(width, 70), torch.randn(70, width), check=False)
    assert all("transposed" in kernel.schedule for kernel in compiled.report.kernels)
