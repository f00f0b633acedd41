"""Fusion through views, and what the generated loops contain."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from oracle import TARGETS, check, kinds
from torch import nn, randn

import stridewise as sw
from stridewise.ir.scalar import Apply
from stridewise.testing import instantiate


def test_maps_fuse_through_views() -> None:
    def model(x, y):
        z = (x.exp().permute(2, 0, 1).reshape(35, 18) + y)[1::2].flip(0)
        return F.pad(z[3:9].tanh(), (1, -2), value=3.0) * torch.cat([x[0, :, :7], x[1, :, :10]], 1)

    compiled = check(model, randn(3, 6, 35), randn(18))
    assert kinds(compiled) == ["map"]


def test_views_and_maps_fuse_into_a_reduction() -> None:
    compiled = check(lambda x, y: (x.t()[2:] * y).abs().sum(1).sqrt(), randn(50, 9), randn(50))
    assert kinds(compiled) == ["reduce"]


@pytest.mark.parametrize("between", [lambda x: x, torch.neg], ids=["views", "maps"])
def test_repeated_shuffles_compile_in_linear_time(between) -> None:
    def model(x):
        for _ in range(16):
            x = between(x.reshape(6, 10).t()).reshape(4, 15).t()
        return x

    check(model, randn(60))


def test_a_long_chain_is_not_rebuilt_at_each_link() -> None:
    def model(x):
        for _ in range(100):
            x = x * 1.01 + 0.5
        return x

    with mock.patch.object(Apply, "rebuilt", autospec=True, side_effect=Apply.rebuilt) as rebuilt:
        assert kinds(check(model, randn(33))) == ["map"]
    assert rebuilt.call_count < 5000


def test_identical_layers_share_their_code() -> None:
    model = nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(32, 32), nn.Tanh())))
    kernels = check(model, randn(4, 32)).report.kernels
    assert len(kernels) == 6
    assert len({kernel.name for kernel in kernels}) == 1


def test_the_arena_is_reused() -> None:
    def arena(depth: int) -> int:
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(depth)))
        return check(model, randn(100, 64)).report.arena_bytes

    assert arena(12) == arena(4)


def test_an_index_is_checked_once_for_each_range() -> None:
    def model(short, long, at):
        same = [x.index_select(0, at[:4].view(-1)) for x in (long, long * 2, long + 1)]
        return *same, long.index_select(0, at[2:]), short.index_select(0, at[:4].view(-1))

    tables, at = (randn(5), randn(9)), torch.arange(6).flip(0).clamp(max=4)
    compiled = check(model, *tables, at)
    assert len(compiled.executable.parts[0].run.plan.error_slots) == 3
    for position, bad in (0, 9), (0, 5), (5, 9):
        with pytest.raises(IndexError, match=f"{bad}"):
            compiled(*tables, at.index_fill(0, torch.tensor(position), bad))


def test_a_scatter_in_place_costs_only_its_updates() -> None:
    def model(table, at, rows):
        table.index_copy_(0, at, rows)

    compiled = sw.compile(model, (randn(50_000, 8), torch.tensor([3, 7]), randn(2, 8)))
    assert sum(x.flops + x.bytes for x in compiled.executable.parts[0].run.plan.steps) < 1000


def test_what_depends_only_on_weights_is_folded() -> None:
    a, b = randn(20, 30), randn(30, 40)
    compiled = check(lambda x: x @ (a @ b).tanh(), randn(5, 20))
    assert kinds(compiled) == ["gemm"]


def _innermost_loops(source: str) -> list[str]:
    return re.findall(r"^loop\d+:\n((?:(?!^loop\d+:).*\n)*?)^latch\d+:", source, re.MULTILINE)


def _divides(loop: str) -> bool:
    """Whether a loop divides what changes in it, by anything but a power of two."""
    changing: set[str] = set()
    for result, instruction in re.findall(r"(%\w+) = (.*)", loop):
        if instruction.startswith(("phi", "load")) or changing & {
            *re.findall(r"%\w+", instruction)
        }:
            changing.add(result)
            divisor = instruction.split()[-1]
            is_shift = divisor.isdigit() and int(divisor).bit_count() == 1
            if re.match("[su](div|rem)", instruction) and not is_shift:
                return True
    return False


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.Conv2d(5, 20, 3, stride=2, padding=1), (3, 5, 21, 19)),
        (nn.Conv3d(6, 20, 3, padding=2, dilation=2, groups=2), (2, 6, 5, 7, 9)),
        (nn.Conv2d(20, 20, 3, padding=1, groups=20), (3, 20, 21, 19)),
        (nn.MaxPool2d(3, 2, 1), (3, 5, 21, 19)),
        (lambda x: x.transpose(0, 1).flatten(0, 1)[1:].cumsum(0), (7, 11, 32)),
        (lambda x: x.transpose(0, 1).flatten(0, 1)[1:].sum(0), (7, 11, 32)),
    ],
    ids=["conv2d", "conv3d", "depthwise", "pool", "scan", "sum"],
)
def test_inner_loops_step_their_addresses(model, shape: tuple[int, ...]) -> None:
    loops = _innermost_loops(check(model, randn(shape)).source())
    assert loops
    assert not any(map(_divides, loops))


def test_checks_that_ranges_prove_are_dropped() -> None:
    def source(padding: int) -> str:
        return sw.compile(nn.AvgPool2d(3, 1, padding), (randn(1, 2, 18, 66),)).source()

    assert source(0).count("icmp ult") < source(1).count("icmp ult")
    assert " nuw nsw " in source(0)


@instantiate(dtypes=[torch.float32, torch.float64, torch.int8, torch.bool], targets=TARGETS)
@pytest.mark.parametrize("shape", [(1, 16, 64), (3, 37, 150), (2, 129, 17)])
def test_a_transpose_turns_squares_in_registers(shape, dtype: torch.dtype, target: str) -> None:
    x = (torch.randn(shape) * 3).round().to(dtype)
    compiled = check(lambda x, y: (x * y).mT.contiguous(), x, x[0, :, :1].flip(0), target=target)
    assert "gather" not in compiled.source() and "scatter" not in compiled.source()


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_a_scan_across_the_grain_is_not_a_transpose(dim: int) -> None:
    check(lambda x: x.t().expand(3, -1, -1).cumsum(dim), randn(40, 50))
