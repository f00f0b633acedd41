"""The vectorized elementary functions keep the bounds that the manual states."""

import functools
import math
import re
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch
from oracle import TARGETS

import stridewise as sw

MANUAL = Path(__file__).parents[2] / "docs/reference/numerics.md"
UNARY = [
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
]
BINARY = ["pow", "atan2"]
EXPONENTS = [1.5, -2.5, 4, 7, -3, 31.5, 0.3, 33]
FLOATS = [torch.float32, torch.float64]
COUNT = 10_000
"""How many samples of each kind there are."""


def stated_bound(name, dtype):
    (row,) = (x for x in MANUAL.read_text().splitlines() if re.match(rf"\|[^|]*`{name}`", x))
    return float(row.split("|")[2 + FLOATS.index(dtype)])


def exact(name, *operands):
    """The function in a wider type, as NumPy or mpmath computes it."""
    if operands[0].dtype == torch.float32:
        return getattr(torch, name)(*(x.double() for x in operands)).numpy()
    if name in ("erf", "erfc"):
        with mpmath.workprec(70):
            values = (getattr(mpmath, name)(x) for x in operands[0].clamp(-30, 30).tolist())
            return np.array([np.longdouble(str(value)) for value in values])
    return getattr(np, name)(*(x.numpy().astype(np.longdouble) for x in operands))


def worst_error(name, actual, *operands):
    """In units of the type's spacing at the true value. A wrong NaN or sign counts as infinite."""
    if name in ("erf", "erfc") and actual.dtype == torch.float64:  # Their oracle is slow.
        actual, operands = actual[::37], [x[::37] for x in operands]
    with np.errstate(all="ignore"):
        actual, truth = actual.numpy(), exact(name, *operands)
        kind, rounded = np.finfo(actual.dtype), truth.astype(actual.dtype)
        exponent = np.frexp(np.maximum(abs(truth), kind.smallest_normal))[1] - kind.nmant - 1
        errors = np.where(np.isinf(actual) & (actual == rounded), 0, abs(actual - truth))
        errors = np.ldexp(errors, -np.where(np.isfinite(truth), exponent, 0))
    errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(truth))] = np.inf
    return errors[~(np.isnan(actual) & np.isnan(truth))].max()


def uniform(low, high):
    return torch.empty(COUNT, dtype=torch.float64).uniform_(low, high)


def special(dtype):
    kind = torch.finfo(dtype)
    sizes = [0, kind.tiny * kind.eps, kind.tiny / 3, kind.tiny, 0.5, 1, 2, 2.5, 3, 1 / kind.eps + 1]
    sizes = torch.tensor([*sizes, kind.max / 2, kind.max, math.inf, math.nan], dtype=dtype)
    return torch.cat([sizes, -sizes])


@functools.cache
def samples(dtype):
    """Bit patterns from all over, the ranges where the functions bend or end, zeros of sines."""
    torch.manual_seed(0)
    patterns = torch.randint(256, (8 * COUNT,), dtype=torch.uint8).view(dtype)
    top = math.log(torch.finfo(dtype).max)
    ranges = [uniform(-end, end) for end in (0.6, 1.2, 3, 10, 30, 1.7 * top)]
    near = uniform(-40, 0).exp()
    turns = uniform(0, 30).exp().round() * math.pi / 2
    others = [*ranges, near, -near, 1 + near, 1 - near, near - 1, turns, uniform(top - 1, top + 1)]
    return torch.cat([special(dtype), patterns, torch.cat(others).to(dtype)])


@functools.cache
def pairs(dtype):
    """Every two special values, unrelated samples, and powers that span the type's range."""
    x = samples(dtype)
    span = torch.empty_like(x).uniform_(-1.2, 1.1) * math.log(torch.finfo(dtype).max)
    left, right = torch.cartesian_prod(special(dtype), special(dtype)).T
    exponents = x[torch.randperm(len(x))], span / x.abs().log(), (span / x.abs().log()).round()
    return torch.cat([left, x, x.abs(), x]), torch.cat([right, *exponents])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_errors_are_within_the_stated_bounds(dtype, target):
    calls = [(name, lambda x, y, z: (x,)) for name in UNARY]
    calls += [(name, lambda x, y, z: (y, z)) for name in BINARY]

    def everything(*arguments):
        return [getattr(torch, name)(*pick(*arguments)) for name, pick in calls]

    arguments = samples(dtype), *pairs(dtype)
    compiled = sw.compile(everything, arguments, target=target, strict=True, check=False)
    results = zip(calls, compiled(*arguments))
    errors = {
        name: worst_error(name, result, *pick(*arguments)) for (name, pick), result in results
    }

    assert {name: x for name, x in errors.items() if x > stated_bound(name, dtype)} == {}
    called = re.findall(r"declare \w+ @(\w+?)f?\(", compiled.source())
    assert set(called) == {"sin", "cos", "tan"}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_powers_with_a_constant(dtype):
    def powers(x):
        return [x**y for y in EXPONENTS], 1.37**x

    x = samples(dtype)
    by_exponent, by_base = sw.compile(powers, (x,), strict=True, check=False)(x)

    bound = stated_bound("pow", dtype)
    assert worst_error("pow", by_base, torch.full_like(x, 1.37), x) <= bound
    for y, result in zip(EXPONENTS, by_exponent):
        assert worst_error("pow", result, x, torch.full_like(x, y)) <= bound, y


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_whole_results_are_exact(dtype):
    """Programs truncate these, so an error of one unit would change an integer."""
    kind = torch.finfo(dtype)
    twos = range(round(math.log2(kind.tiny * kind.eps)), round(math.log2(kind.max)))
    tens = range(11 if dtype == torch.float32 else 23)
    whole = [(x, y, x**y) for x in range(-99, 100) for y in range(40) if abs(x**y) < 2 / kind.eps]
    columns = twos, [2.0**n for n in twos], tens, [10.0**n for n in tens], *zip(*whole)
    n, two_to_n, m, ten_to_m, x, y, x_to_y = (torch.tensor(c, dtype=dtype) for c in columns)

    def functions(n, two_to_n, ten_to_m, x, y):
        return n.exp2(), 2**n, two_to_n.log2(), ten_to_m.log10(), x**y

    arguments = n, two_to_n, ten_to_m, x, y
    actual = sw.compile(functions, arguments, strict=True, check=False)(*arguments)
    torch.testing.assert_close(actual, (two_to_n, two_to_n, n, m, x_to_y), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_remainders_and_floored_quotients_are_exact(dtype):
    x, y = pairs(dtype)
    multiples = (uniform(0, 40).exp().round() * 0.7).to(dtype)
    x, y = torch.cat([x, multiples]), torch.cat([y, torch.full_like(multiples, 0.7)])
    compiled = sw.compile(lambda x, y: (x.fmod(y), x % y, x // y), (x, y), strict=True, check=False)
    rest, floored_rest, quotient = (z.numpy() for z in compiled(x, y))

    with np.errstate(all="ignore"):
        expected = np.fmod(x.numpy(), y.numpy())
        np.testing.assert_array_equal(floored_rest, np.remainder(x.numpy(), y.numpy()))
    np.testing.assert_array_equal(rest, expected)
    assert (np.signbit(rest) == np.signbit(expected))[~np.isnan(rest)].all()
    # Eager's scalar loop, which takes strided tensors, is right even where the quotient overflows.
    np.testing.assert_array_equal(quotient, torch.stack([x, x], 1)[:, 0] // y)


def test_integer_division_is_exact():
    def operands(dtype):
        kind = torch.iinfo(dtype)
        sizes = {(1 << n) + step for n in range(kind.bits) for step in (-1, 0, 1)} | {7, 1000003}
        values = [x for size in sizes for x in (size, -size) if kind.min <= x <= kind.max]
        x, y = torch.cartesian_prod(*[torch.tensor(sorted(values), dtype=dtype)] * 2).T
        return x[y != 0], y[y != 0]

    def divide(arguments):
        return [(x // y, x % y, x.fmod(y)) for x, y in arguments]

    arguments = [*map(operands, (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))]
    results = sw.compile(divide, (arguments,), strict=True, check=False)(arguments)

    for (x, y), actual in zip(arguments, results):
        with np.errstate(over="ignore"):  # The least integer over -1 wraps.
            expected = *np.divmod(x.numpy(), y.numpy()), np.fmod(x.numpy(), y.numpy())
        np.testing.assert_array_equal(actual, expected)
