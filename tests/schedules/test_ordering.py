"""Sorts, selections and scans give eager's answers at every length, for keys of every kind."""

import math

import pytest
import torch
from oracle import CHIPS

import stridewise as sw

LENGTHS = [12, 13, 33, 65, 81, 129, 161, 500, 4097]
"""They lie on both sides of each length at which a kernel changes its method."""
TYPES = [torch.float32, torch.float64, torch.int64, torch.uint8]


def rows(length, dtype):
    """Any bits, ties, runs, periods, outliers, and the type's special values."""
    torch.manual_seed(length)
    steps, few = torch.arange(length), torch.randint(-2, 3, (length,))
    if dtype.is_floating_point:
        special = torch.tensor([-math.inf, math.inf, math.nan, -math.nan, 0.0, -0.0], dtype=dtype)
    else:
        special = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1], dtype=dtype)
    bits = torch.randint(256, (length * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    plain = [torch.randn(length) * 99, few, few << 20, steps, -steps, steps % 8, steps * 0]
    rare = [torch.where(steps % 97 == 11, few.to(dtype), x) for x in special[:3]]
    outlier = torch.where(steps == 5, special[1], torch.randperm(length).to(dtype))
    mixed = special[torch.randint(len(special), (length,))]
    return torch.stack([bits, outlier, mixed, *rare, *(x.long().to(dtype) for x in plain)])


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def picks(x):
    middle = x.shape[1] // 2
    return (
        x.argsort(descending=True, stable=True),
        x.topk(9).indices,
        x.kthvalue(3).indices,
        x.argsort(stable=True)[:, middle : middle + 4],
        x.nanmedian(1).indices,
    )


def picks_by_sorting(x):
    """Eager's own selections may break ties in any way."""
    up, down = (x.argsort(descending=descending, stable=True) for descending in (False, True))
    middle, numbers = x.shape[1] // 2, (x == x).sum(1, keepdim=True)
    median = up.gather(1, ((numbers - 1) // 2).clamp(min=0))[:, 0]
    return down, down[:, :9], up[:, 2], up[:, middle : middle + 4], median


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_one_build_sorts_and_selects_rows_of_any_length(dtype):
    sizes = [{1: torch.export.Dim("n", min=12)}]
    compiled = sw.compile(picks, (rows(40, dtype),), dynamic_shapes=sizes, strict=True, check=False)

    for length in LENGTHS:
        x = rows(length, dtype)
        assert_same(compiled(x), picks_by_sorting(x))
    assert compiled.source().count("selecting") == 4


@pytest.mark.parametrize(("length", "target"), [(12, "cpu"), (777, CHIPS[-1]), (70, CHIPS[:2][-1])])
def test_rows_of_fixed_length_along_either_dimension(length, target):
    x = rows(length, torch.float32)
    columns = x.t().contiguous()

    def function(x, columns):
        return picks(x), columns.topk(5, 0, largest=False).indices.t(), x.median(1).values

    compiled = sw.compile(function, (x, columns), target=target, strict=True, check=False)

    expected = picks_by_sorting(x), x.argsort(stable=True)[:, :5], x.median(1).values
    for compiled.threads in (1, 3):
        assert_same(compiled(x, columns), expected)


def test_scans_of_any_length():
    def scans(x, n):
        sums = n.cumsum(1), (n > 0).cumsum(1), n.clamp(-99, 99).float().cumsum(1)
        return (
            *sums,
            n.cumprod(1),
            x.cummax(1),
            x.half().cummin(1),
            x.double().cummax(1),
            n.cummin(1),
        )

    def arguments(length):
        return rows(length, torch.float32), rows(length, torch.int64)

    sizes = [{1: torch.export.Dim("n", max=5000)}] * 2
    compiled = sw.compile(scans, arguments(40), dynamic_shapes=sizes, strict=True, check=False)

    for length in (3, 16, *LENGTHS):
        assert_same(compiled(*arguments(length)), scans(*arguments(length)))


def test_any_and_all_find_one_element_wherever_it_lies():
    def tests(x):
        return x.any(), x.any(1), (~x).all(1), x.view(-1, 8).any(0), (~x[:, 1:]).all()

    x = torch.zeros(8, 20_001, dtype=torch.bool)
    compiled = sw.compile(tests, (x,), strict=True, check=False)

    for places in ([], [0], [2047], [2048], [20_000], [160_007], range(7), range(0, 160_008, 9)):
        x.zero_().view(-1)[list(places)] = True
        assert_same(compiled(x), tests(x))


def test_isin_is_not_misled_by_nan():
    def tests(x, members):
        sets = members, members[:9], members[:0], members[None, 1::7].long()
        near = torch.isin(x[-2, 1].double() + 1e-12, x[-2])
        return [torch.isin(x, y) for y in sets], torch.isin(x, members, invert=True), near

    x = rows(99, torch.float32)[1:]
    members = torch.cat([x[1], torch.full((300,), math.nan), x[0, :60]])

    assert_same(sw.compile(tests, (x, members), strict=True)(x, members), tests(x, members))


def test_an_order_that_is_only_read_as_positions():
    def function(x, table):
        return table[x.argsort(stable=True)], x.neg().sort().values, x.quantile(0.3, 1)

    x, table = torch.randn(3, 20), torch.randn(20)

    torch.testing.assert_close(sw.compile(function, (x, table))(x, table), function(x, table))
