"""Sizes and offsets: proved, checked at the call, or left 64-bit."""

import mmap
import re

import pytest
import torch
from oracle import assert_close
from torch.export import Dim

import stridewise as sw
from narrow.trial import SAFE, actions, narrowed, only


def outer_sum(x, y):
    return (x[:, None] * y).sum(1)


@pytest.mark.parametrize("policy", ["safe", "force"])
def test_dimensions_that_fit_can_have_a_product_that_does_not(policy):
    x, big, policy = torch.randn(4), torch.ones(50_000), only(sizes=policy)
    shapes = {0: Dim("n")}, {0: Dim("m")}
    compiled = narrowed(outer_sum, x, torch.randn(3), policy=policy, dynamic_shapes=shapes)
    assert actions(compiled, "sizes") == {"guarded"}
    assert_close(compiled(big, x), outer_sum(big, x))
    with pytest.raises(sw.InputError, match=r"mul .* fits 32 bits, but s0 = 50000"):
        compiled(big, big)
    with pytest.raises(sw.NarrowingError, match="2500000000 elements"):
        sw.compile(outer_sum, (big, big.clone()), narrow=policy)


def test_declared_sizes_need_no_check():
    shapes = {0: Dim("n", max=1000)}, {0: Dim("m", max=1000)}
    compiled = narrowed(outer_sum, torch.randn(4), torch.randn(3), dynamic_shapes=shapes)
    assert actions(compiled, "sizes") == {"proved"}


@pytest.mark.parametrize("size", [Dim("n"), Dim("n", max=10**5)])
def test_arithmetic_on_sizes_may_pass_32_bits(size):
    def function(x):
        n = x.shape[0]
        return x + n * n * n // 7, torch.arange(n) * 10**6 + n * n

    compiled = narrowed(function, torch.arange(4), dynamic_shapes=({0: size},))
    assert_close(compiled(torch.arange(70_000)), function(torch.arange(70_000)))


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
def test_sizes_and_numbers_that_depend_on_data():
    def function(x, y):
        return x.nonzero() * 2**40, x + x.max().item(), y * y[0].item()

    narrowed(function, torch.tensor([0, 2**40, 3]), torch.randn(3))


def test_the_cpu_counts_in_32_bits_where_ranges_allow():
    def counters(size):
        compiled = sw.compile(lambda x: x.exp(), (torch.randn(300),), dynamic_shapes=({0: size},))
        return set(re.findall(r"phi (i\d+)", compiled.source()))

    assert counters(Dim("n", max=2**30)) == {"i32"}
    assert "i64" in counters(Dim("n"))


def test_a_tensor_of_more_than_2_to_the_31_elements():
    def function(x, rows):
        return x[:, -3:] + 1, x[rows, 5], x.view(-1)[2**31 :].amax()

    # Pages that are never written take no memory.
    x = torch.frombuffer(mmap.mmap(-1, 2049 << 20, mmap.MAP_PRIVATE), dtype=torch.uint8).view(
        2049, 1 << 20
    )
    x[-1, 5], x[-1, -1], x[0, 5], rows = 7, 9, 3, torch.tensor([2048, 0])
    compiled = sw.compile(function, (x, rows), check=False)  # The check would copy `x`.
    assert_close(compiled(x, rows), function(x, rows))
    with pytest.raises(sw.NarrowingError, match="2148532224 elements"):
        sw.compile(function, (x, rows), narrow=SAFE)
