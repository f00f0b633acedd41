"""What runs in PyTorch between compiled parts, and how the user is told."""

import inspect
from typing import Any

import pytest
import torch
from oracle import assert_close, kinds

import stridewise as sw

pytestmark = pytest.mark.filterwarnings("ignore:Stridewise cannot compile")


@torch.library.custom_op("stridewise_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


@torch.library.custom_op("stridewise_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor, amount: float) -> None:
    x.add_(amount)


triple.register_fake(lambda x: torch.empty_like(x))


def sizes_from_data(x: torch.Tensor) -> Any:
    kept = x[x > 0]
    places = (x < 0).nonzero()
    return kept.exp().sum(), kept.sort()[0] * 2, places + 1, torch.ones(kept.shape[0] + 1)


def unique_counts(x: torch.Tensor) -> Any:
    values, counts = x.round().unique(return_counts=True)
    return values * counts


def an_integer_from_data(x: torch.Tensor) -> Any:
    count = (x > 0).sum().item()
    torch._check(count >= 0)
    return torch.arange(count) * 2, x * count, count + 1, x[:, : x.argmin().item() - 9].sum()


def floats_from_data(x: torch.Tensor) -> Any:
    peak = x.max().item()
    return x / (peak + 1.5), x.clamp(max=peak / 2), peak, (x > 0).any().item()


def through_complex_numbers(x: torch.Tensor) -> Any:
    spectrum = torch.fft.rfft(x * 2) * torch.tensor(1j)
    return spectrum.conj(), spectrum.abs() + 1, torch.view_as_real(spectrum).sum(-1)


def custom(x: torch.Tensor) -> torch.Tensor:
    y = triple(x + 1)
    bump(y[1], 2.0)
    return y.sin()


def random(x: torch.Tensor) -> Any:
    torch.rand(3)  # Unused, yet it moves the generator.
    return x + torch.randn_like(x), torch.dropout(x.t() * 2, 0.5, True), x.clone().uniform_()


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (sizes_from_data, "aten.nonzero"),
        (unique_counts, "aten._unique2"),
        (an_integer_from_data, "aten.item"),
        (floats_from_data, "aten.item"),
        (through_complex_numbers, "aten.fft_rfft"),
        (custom, "stridewise_tests.bump"),
        (random, "aten.randn_like"),
    ],
)
def test_fallbacks_give_eagers_results(function: Any, named: str) -> None:
    program = sw.capture(function, (torch.randn(3, 8),))
    compiled = sw.compile(program)

    assert named in compiled.report.fallbacks
    assert compiled.report.kernels
    for x in (torch.randn(3, 8), torch.rand(3, 8), -torch.rand(3, 8)):
        results = []
        for engine in (function, compiled, lambda x: sw.interpret(program, x)):
            torch.manual_seed(1)
            results.append(engine(x))
        assert_close(results[1:], [results[0]] * 2)


def test_an_integer_from_data_keeps_all_its_bits() -> None:
    def function(x: torch.Tensor) -> Any:
        return x - x[0].item(), x[1].item()

    x = torch.tensor([1_700_000_000_123_456_789, -(2**63)])
    assert_close(sw.compile(function, (x,))(x), function(x))


def test_a_bound_that_tracing_gets_wrong_is_refused() -> None:
    with pytest.raises(sw.UnsupportedError, match="Expand it first"):
        sw.compile(torch.masked_select, (torch.randn(3), torch.ones(3, 3, dtype=torch.bool)))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resized_bytes_are_exact(mode: str) -> None:
    def function(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.interpolate(x, (5, 9), mode=mode, align_corners=True)

    x = torch.randint(256, (2, 3, 4, 4), dtype=torch.uint8)
    assert_close(sw.compile(function, (x,))(x), function(x))


def test_complex_arguments() -> None:
    def function(z: torch.Tensor) -> Any:
        return z, z * z, z.real.relu()

    z = torch.randn(5, dtype=torch.complex128)
    torch.testing.assert_close(sw.compile(function, (z,))(z.conj()), function(z.conj()))


@pytest.mark.parametrize("claim", [lambda n: n <= 3, lambda n: n == 3, lambda n: n != 5])
def test_what_the_model_assumes_of_data_is_checked(claim: Any) -> None:
    def function(n: torch.Tensor) -> torch.Tensor:
        count = n.item()
        torch._check(count >= 0)
        torch._check(claim(count))
        return torch.ones(count) * 2

    compiled = sw.compile(function, (torch.tensor(3),))

    assert_close(compiled(torch.tensor(3)), torch.full((3,), 2.0))
    with pytest.raises(sw.InputError):
        compiled(torch.tensor(5))


def test_strict_lists_every_op_with_its_line() -> None:
    def helper(x: torch.Tensor) -> torch.Tensor:
        return triple(x)

    def function(x: torch.Tensor) -> torch.Tensor:
        x = helper(x) + torch.rand(4)
        return x.nonzero()

    with pytest.raises(sw.UnsupportedError) as raised:
        sw.compile(function, (torch.randn(4),), strict=True)

    first = inspect.getsourcelines(helper)[1]
    for op, offset in (("stridewise_tests.triple", 1), ("aten.rand", 4), ("aten.nonzero", 5)):
        assert f"{op} at {__file__}:{first + offset}" in str(raised.value)


def test_one_warning_names_the_fallbacks() -> None:
    with pytest.warns(UserWarning) as caught:
        sw.compile(lambda x: triple(triple(x)).nonzero(), (torch.randn(4),))
    assert [str(warning.message) for warning in caught] == [
        "Stridewise cannot compile stridewise_tests.triple, aten.nonzero: PyTorch will run them."
    ]


def test_a_fallback_holds_a_snapshot_of_its_weights() -> None:
    matrix, x = torch.randn(4, 4) + 4 * torch.eye(4), torch.randn(4)
    compiled = sw.compile(lambda x: torch.linalg.solve(matrix, x), (x,))
    expected = torch.linalg.solve(matrix, x)
    matrix.zero_()

    assert_close(compiled(x), expected)
    assert not compiled.report.kernels


def test_cond_runs_only_the_branch_that_is_taken() -> None:
    table = torch.randn(4, 3)

    def function(x: torch.Tensor, ids: torch.Tensor) -> Any:
        def looked_up(x: torch.Tensor) -> Any:
            inner = torch.cond(x[0] > 1, torch.sin, torch.cos, (x,))
            return table[ids] @ inner, x.clone()

        a, b = torch.cond(x.sum() > 0, looked_up, lambda x: (x[:2] * 2, -x), (x,))
        return a + 1, b

    good, bad = torch.tensor([3, 0]), torch.tensor([9, 0])
    compiled = sw.compile(function, (torch.randn(3), good), strict=True)

    for x, ids in ((torch.rand(3), good), (torch.rand(3) + 1, good)):
        inner = x.sin() if x[0] > 1 else x.cos()
        assert_close(compiled(x, ids), (table[ids] @ inner + 1, x))
    assert_close(compiled(-torch.ones(3), bad), (-torch.ones(2), torch.ones(3)))
    with pytest.raises(IndexError):
        compiled(torch.ones(3), bad)
    assert "map" in kinds(compiled)


def test_a_fallback_inside_a_branch_is_reported() -> None:
    def function(x: torch.Tensor) -> torch.Tensor:
        return torch.cond(x.sum() > 0, lambda x: triple(x) + 1, torch.neg, (x,))

    x = torch.ones(3)
    compiled = sw.compile(function, (x,))

    assert compiled.report.fallbacks == ("stridewise_tests.triple",)
    assert_close([compiled(x), compiled(-x)], [x * 4, x])
    with pytest.raises(sw.UnsupportedError, match="triple"):
        sw.compile(function, (x,), strict=True)
