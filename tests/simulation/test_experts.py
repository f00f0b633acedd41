"""Products whose rows choose their matrices are right on GPUs, which have no schedule for them."""

import pytest
import torch
from ops.test_experts import Chosen, Grouped, random_ends
from oracle import assert_close

import stridewise as sw
from simulation.device import Simulated
from simulation.programs import CHIPS


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("weights", [None, "int8"])
def test_stacks_on_each_chip(chip: str, weights: str | None) -> None:
    for model, *arguments in (
        (Grouped(3, 128, 12), torch.randn(7, 128), random_ends(3, 6)),
        (Chosen(torch.matmul), torch.randn(2, 64, 17), torch.tensor([4, 1])),
    ):
        on_cpu = sw.compile(model, tuple(arguments), weights=weights)
        device = Simulated(model, tuple(arguments), chip, weights=weights)
        assert_close(device.compiled(*arguments), on_cpu(*arguments))


def test_a_reduction_in_vectors_may_have_no_terms() -> None:
    """Checking the experts that dynamic rows have chosen is one."""
    x, rows = torch.randn(3, 2), {0: torch.export.Dim("rows")}
    compiled = Simulated(lambda x: x.sum(), (x,), "webgpu", dynamic_shapes=[rows]).compiled

    for count in 3, 0:
        assert_close(compiled(x[:count]), x[:count].sum())
