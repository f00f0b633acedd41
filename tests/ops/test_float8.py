"""The four FP8 variants: torch's bits through every cast, and no promotion."""

from typing import Any

import pytest
import torch
from oracle import TARGETS, assert_same_bits, run

import stridewise as sw

VARIANTS = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
WIDER = [torch.float16, torch.bfloat16, torch.float32, torch.float64]

pytestmark = pytest.mark.parametrize("variant", VARIANTS, ids=str)


def every_code(variant: torch.dtype) -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8).view(variant)


def every_result(function: Any, *args: torch.Tensor) -> list[Any]:
    program = sw.capture(function, args)
    compiled = (sw.compile(program, target=target, strict=True) for target in TARGETS)
    return [sw.interpret(program, *args), *(run(x, *args) for x in compiled)]


def test_every_code_widens_exactly(variant: torch.dtype) -> None:
    def function(x: torch.Tensor) -> Any:
        return [x.to(dtype) for dtype in WIDER]

    for results in every_result(function, every_code(variant)):
        for actual, expected in zip(results, function(every_code(variant))):
            assert torch.equal(actual.isnan(), expected.isnan())
            assert_same_bits(actual[~actual.isnan()], expected[~expected.isnan()])


def test_every_half_and_every_rounding_boundary_narrows_to_torchs_bits(
    variant: torch.dtype,
) -> None:
    def around(x: torch.Tensor) -> torch.Tensor:
        both = torch.cat([x, x.nextafter(x * 2 + 1), x.nextafter(x * 0)])
        return torch.cat([both, -both])

    grid = every_code(variant)[:128].double()
    grid = grid[grid.isfinite()]
    grid = torch.cat([grid, 2 * grid[-1:] - grid[-2:-1]])  # The first value that is too large.
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2, torch.tensor([1e-40, 3e38, torch.inf])])
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    arguments = [halves.view(torch.float16), halves.view(torch.bfloat16)]
    arguments = [x.clone().masked_fill(x.isnan(), torch.nan) for x in arguments]
    arguments += [around(points.float()), around(points), halves, halves > 0]

    def function(*xs: torch.Tensor) -> Any:
        return [x.to(variant) for x in xs]

    for results in every_result(function, *arguments):
        assert_same_bits(results, function(*arguments))


def test_moving_elements_keeps_their_bits(variant: torch.dtype) -> None:
    table = every_code(variant).view(16, 16)

    def function(x: torch.Tensor, ids: torch.Tensor) -> Any:
        chosen = torch.where(ids[:, None] > 3, x[:3], table[ids])
        return x.t().clone(), torch.cat([x, table], 1), x[ids], chosen

    arguments = table.t().contiguous(), torch.tensor([15, 0, 7])
    for results in every_result(function, *arguments):
        assert_same_bits(results, function(*arguments))


@pytest.mark.parametrize(
    "function",
    [lambda x, y: x * 2.0, lambda x, y: x + y, lambda x, y: x.sum(), lambda x, y: x > y],
    ids=["number", "tensor", "sum", "comparison"],
)
def test_arithmetic_never_promotes(variant: torch.dtype, function: Any) -> None:
    with pytest.raises(sw.PromotionError, match=r"x\.to\(torch\.float32\)"):
        sw.compile(function, (every_code(variant), torch.ones(256)))
