"""The vectorized elementary functions keep the bounds that the manual states."""

import math
import re
from pathlib import Path

import pytest
import torch
from oracle import TARGETS

import stridewise as sw

MANUAL = Path(__file__).parents[2] / "docs/reference/numerics.md"
FUNCTIONS = ["exp", "log", "sin", "cos", "tanh", "erf"]
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-45, 1e-39, 3.4e38, -3.4e38, 1.0]


def stated_bound(name: str) -> float:
    (bound,) = re.findall(rf"^\| `{name}` \| ([\d.]+) \|", MANUAL.read_text(), re.MULTILINE)
    return float(bound)


def ulps(actual: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """The error of f32 results, in units of the spacing of f32 at the true values."""
    spacing = torch.exp2((torch.frexp(truth).exponent - 24).clamp(min=-149).double())
    spacing[truth == 0] = 2.0**-149
    is_exact = (actual == truth.float()) & ~actual.isfinite() | actual.isnan() & truth.isnan()
    return ((actual - truth).abs() / spacing).nan_to_num(math.inf).masked_fill(is_exact, 0)


@pytest.fixture(scope="module")
def samples() -> torch.Tensor:
    """Bit patterns from all over f32, the range where the functions bend, and zeros of sines."""
    patterns = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    quarter_turns = (torch.arange(200_000, dtype=torch.float64) * math.pi / 2).float()
    return torch.cat([patterns, torch.linspace(-10, 10, 1_000_001), quarter_turns])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_is_within_the_stated_bound(name: str, target: str, samples: torch.Tensor) -> None:
    function = getattr(torch, name)
    compiled = sw.compile(lambda x: function(x), (samples,), target=target, strict=True)

    assert ulps(compiled(samples), function(samples.double())).max() <= stated_bound(name)
    assert f"@{name}f(" not in compiled.source()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values(name: str) -> None:
    function, x = getattr(torch, name), torch.tensor(SPECIAL)
    actual, expected = sw.compile(lambda x: function(x), (x,), strict=True)(x), function(x)

    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)
    numbers = ~expected.isnan()
    assert torch.equal(actual[numbers].signbit(), expected[numbers].signbit())
