"""Pools, resampling, padding, recurrent layers and contractions, at sizes that do not divide."""

import itertools
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from oracle import agrees, check, kinds


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pools_with_ceil_mode_and_padding(rank: int) -> None:
    average, largest = (getattr(F, f"{kind}_pool{rank}d") for kind in ("avg", "max"))

    def function(x: torch.Tensor) -> Any:
        return [
            (
                average(x, size, stride, padding, True, count_include_pad=True),
                average(x, size, stride, padding, True, count_include_pad=False),
                largest(x, size, stride, padding, ceil_mode=True, return_indices=True),
            )
            for size, stride, padding in ((3, 2, 1), (2, 3, 1), (4, 4, 0))
        ]

    check(function, torch.randn(2, 3, *(10, 7, 5)[:rank]) - 2)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_adaptive_pools_that_shrink_and_grow(rank: int) -> None:
    average, largest = (getattr(F, f"adaptive_{kind}_pool{rank}d") for kind in ("avg", "max"))

    def function(x: torch.Tensor) -> Any:
        return [(average(x, size), largest(x, size, return_indices=True)) for size in (3, 8)]

    check(function, torch.randn(2, 3, *(10, 7, 6)[:rank]))


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_pad_modes_with_uneven_and_negative_widths(mode: str) -> None:
    def function(x: torch.Tensor) -> Any:
        widths = [(3, 1, 0, 4), (-2, 3, 2, -1), (1, 2, 3, 0, 2, 2)]
        return F.pad(x[0], (18, 0), mode), [F.pad(x, width, mode) for width in widths]

    check(function, torch.randn(2, 3, 5, 19))


def test_windows_over_any_size() -> None:
    def function(x: torch.Tensor) -> Any:
        padded = [F.pad(x, (2, 1), mode) for mode in ("reflect", "replicate", "circular")]
        return padded, F.adaptive_avg_pool1d(x, 3), x.roll(2, 2)

    length = torch.export.Dim("length", min=4, max=500)
    compiled = check(function, torch.randn(2, 3, 7), dynamic_shapes=({2: length},))
    for size in (4, 33):
        agrees(compiled, function, torch.randn(2, 3, size))


@pytest.mark.parametrize(
    ("mode", "rank"),
    [("nearest", 2), ("nearest-exact", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)],
)
def test_interpolation(mode: str, rank: int) -> None:
    def function(x: torch.Tensor) -> Any:
        corners = None if "nearest" in mode else True
        grown = F.interpolate(x, scale_factor=1.7, mode=mode)
        return grown, F.interpolate(x, 4, mode=mode, align_corners=corners)

    check(function, torch.randn(2, 3, *(9, 7, 5)[:rank]))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_interpolation(mode: str) -> None:
    def function(x: torch.Tensor) -> Any:
        return (
            F.interpolate(x, (5, 40), mode=mode, antialias=True),
            F.interpolate(x, (23, 1), mode=mode, antialias=True, align_corners=True),
            F.interpolate(x, (9, 6), mode=mode, antialias=True, align_corners=True),
            F.interpolate(x, scale_factor=0.37, mode=mode, antialias=True),
        )

    check(function, torch.randn(2, 3, 23, 31))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_inside_and_outside(rank: int, padding: str) -> None:
    def function(x: torch.Tensor, grid: torch.Tensor) -> Any:
        settings = [("bilinear", False), ("nearest", True)]
        return [F.grid_sample(x, grid, mode, padding, corners) for mode, corners in settings]

    grid = torch.randn(2, *(3, 4, 5)[:rank], rank) * 1.5
    check(function, torch.randn(2, 3, *(6, 5, 4)[:rank]), grid)


@pytest.mark.parametrize("cell", [torch.nn.RNNCell, torch.nn.GRUCell, torch.nn.LSTMCell])
def test_recurrent_cells(cell: Any) -> None:
    assert "gemm" in kinds(check(cell(6, 10), torch.randn(3, 6)))


@pytest.mark.parametrize("layer", [torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM])
def test_recurrent_layers(layer: Any) -> None:
    check(layer(6, 10, bidirectional=True, batch_first=True), torch.randn(2, 3, 6))


def test_every_permutation_around_a_product() -> None:
    def function(a: torch.Tensor, b: torch.Tensor) -> Any:
        orders = list(itertools.permutations(range(3)))
        return [(a.permute(p) @ b.permute(q)).permute(p) for p, q in zip(orders, orders[::-1])]

    check(function, torch.randn(5, 5, 5), torch.randn(5, 5, 5))


def test_einsum() -> None:
    def function(a: torch.Tensor, b: torch.Tensor) -> Any:
        equations = ["bij,bjk->bik", "bii,bjk->jk", "...j,...j->...", "abc,cde->eadb", "ijk,kji"]
        return [torch.einsum(equation, a, b) for equation in equations]

    check(function, torch.randn(5, 5, 5), torch.randn(5, 5, 5))


def test_contractions_over_nothing() -> None:
    def function(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        return (
            (F.linear(x, weight, bias), x @ x.mT, torch.einsum("bik,jk->j", x, weight)),
            (x.mean(2), x.norm(dim=2), x.logsumexp(2), x.count_nonzero(2), torch.cdist(x, x)),
        )

    check(function, torch.empty(2, 3, 0), torch.empty(5, 0), torch.randn(5))


def test_a_reduction_whose_terms_do_not_depend_on_its_loops() -> None:
    def function(x: torch.Tensor) -> Any:
        return torch.ones_like(x, dtype=torch.long).sum((0, 2)), x[0, :, :1].expand(3, 4, 5).sum(
            (0, 2)
        )

    check(function, torch.randn(3, 4, 5))
