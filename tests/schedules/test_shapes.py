"""Shapes that get loops of their own: wide columns, and rows that are looked up."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import agrees, check, kinds
from torch import randint, randn
from torch.export import Dim

import stridewise as sw


def strips_in(compiled):
    return sum("strips" in kernel.schedule for kernel in compiled.report.kernels)


def test_columns():
    def model(x, few):
        return x.std(0), x.amax(0), (x > 0).sum(0), few @ x

    x = randn(37, 1301)
    x[36, 1300], x[3, 1024] = math.nan, -math.inf
    assert strips_in(check(model, x, randn(3, 37))) == 4


def test_columns_of_any_height():
    def model(x):
        return x.sum(1)

    sizes = ({1: Dim("rows")},)
    compiled = sw.compile(model, (randn(2, 20, 259),), dynamic_shapes=sizes, strict=True)
    assert strips_in(compiled) == 1
    for rows in (0, 5, 513):
        agrees(compiled, model, randn(2, rows, 259))
    tenths = torch.full((2, 40_000, 259), 0.1)
    torch.testing.assert_close(compiled(tenths), torch.full((2, 259), 4000.0), rtol=2e-6, atol=0)


def test_rows_summed_together():
    def model(matrix, vector, short):
        return (matrix @ vector).relu(), short.sum(-1)

    matrix = randn(259, 1031)
    matrix[257, 1030], matrix[3, 0] = math.nan, math.inf
    compiled = check(model, matrix, randn(1031), randn(13, 21, 19).double())
    assert all("rows at once" in kernel.schedule for kernel in compiled.report.kernels)


def test_a_left_factor_that_runs_along_its_rows():
    check(lambda a, b: a.relu().t() @ b, randn(21, 301), randn(21, 261))


@pytest.mark.parametrize("mode, width", [("sum", 128), ("mean", 35), ("max", 4)])
def test_bags(mode, width):
    def model(table, ids, offsets):
        even = F.embedding_bag(ids, table, mode=mode, padding_idx=3)
        return even, F.embedding_bag(ids.flatten(), table, offsets, mode=mode, padding_idx=3)

    table, ids, offsets = randn(9, width), randint(9, (7, 5)), torch.tensor([0, 0, 5, 10, 31, 35])
    ids[1] = 3
    compiled = check(model, table, ids, offsets)
    for bad in (9, -1, 1 << 40):
        with pytest.raises(IndexError):
            compiled(table, ids.index_fill(1, torch.tensor(4), bad), offsets)


def test_only_its_first_row_makes_a_bags_maximum_nan():
    def model(table, ids, offsets):
        return F.embedding_bag(ids, table, offsets, mode="max", padding_idx=3)

    table = torch.tensor([[1.0, -2.0], [torch.nan, 0.0], [3.0, torch.nan], [9.0, 9.0]])
    check(model, table, torch.tensor([0, 1, 2, 3, 1, 0, 3]), torch.tensor([0, 3, 6]))


def test_bags_of_one_length_need_no_scatter():
    compiled = check(
        lambda ids, table: F.embedding_bag(ids, table), randint(9, (7, 5)), randn(9, 16)
    )
    assert set(kinds(compiled)) == {"reduce"}


def test_scatters_of_rows_and_of_elements():
    def model(x, rows, each, updates):
        return x.index_add(0, rows, updates), x.scatter_reduce(0, each, updates, "amax")

    x, updates = randn(11, 300), randn(40, 300)
    rows, each = randint(11, (40,)), randint(11, (40, 300))
    compiled = check(model, x, rows, each, updates)
    with pytest.raises(IndexError):
        compiled(x, rows + (1 << 40), each - 11, updates)


def test_rows_that_each_lane_looks_up():
    def model(x):
        return F.interpolate(x, size=(7, 19), mode="bilinear", antialias=True).mT.clone()

    check(model, randn(1, 1, 45, 33))


def test_sampling_far_outside_the_image():
    grid = torch.rand(2, 5, 7, 2) * 3 - 1.5
    grid[0, 0, :3, 0] = torch.tensor([3e9, -3e9, 1e30])
    check(lambda x, grid: F.grid_sample(x, grid, align_corners=False), randn(2, 16, 6, 9), grid)
