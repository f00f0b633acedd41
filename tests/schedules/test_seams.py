"""Concatenations, which are cut at their seams."""

import pytest
import torch
from oracle import agrees, check
from torch.export import Dim

import stridewise as sw


def parts(count, *shape):
    return [torch.randn(shape) for _ in range(count)]


def test_many_parts_of_one_shape_share_a_kernel_and_are_stored_once():
    fast = check(lambda *xs: torch.cat(xs), *parts(70, 2, 8))
    assert len(fast.report.kernels) == 70
    assert len({kernel.name for kernel in fast.report.kernels}) == 1
    assert fast.report.arena_bytes < 1024
    assert not any(step.waits for step in fast.executable.parts[0].run.plan.steps)


@pytest.mark.parametrize("dim", [0, 2])
def test_parts_of_any_length_and_type(dim):
    def join(x):
        cuts = x.split([1, 0, 3, 8, 9, 1, 1, 17, 2, 5, 3], dim)
        kinds = [y * 2 if i % 3 else y.to(torch.int8) for i, y in enumerate(cuts)]
        return torch.cat(kinds[::-1], dim).relu(), torch.stack(x.unbind(dim)[:20], dim - 1)

    check(join, torch.randn(50, 3, 5).movedim(0, dim).contiguous() * 9)


def test_a_reduction_does_not_try_every_part():
    fast = check(lambda *xs: torch.stack(xs).sum(0), *parts(12, 5, 9))
    (reduction,) = (x for x in fast.executable.parts[0].run.plan.steps if "reduce" in x.function)
    assert len(reduction.arguments) <= 6


def test_parts_of_dynamic_lengths():
    def join(x, y):
        return torch.cat([x, y, -x, y[:1], x * y[:1], y, x, x, y, y + 1]) + 1

    shapes = [{0: Dim("a", min=0)}, {0: Dim("b", min=2)}]
    fast = sw.compile(join, (torch.randn(3, 9), torch.randn(4, 9)), dynamic_shapes=shapes)
    for a, b in ((0, 2), (1, 7), (300, 2)):
        agrees(fast, join, torch.randn(a, 9), torch.randn(b, 9))
