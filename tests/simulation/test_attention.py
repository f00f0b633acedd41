"""Fused attention: right, and free of races, for every target and depth."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, kinds

from simulation.programs import CHIPS, DEPTHS, Case, attention, causal

ODD = {
    "blocks": Case(causal, [(1, 1, 141, 24), (1, 1, 141, 24), (1, 1, 141, 9)], torch.float16),
    "slabs": Case(attention, [(1, 2, 5, 125), (1, 2, 37, 125), (1, 2, 37, 9)]),
}
LITTLE_ROOM = 14 << 10
DYNAMIC = Case(causal, [("b", 2, "q", 8), ("b", 2, "k", 8), ("b", 2, "k", 8)], torch.bfloat16)
MASKED = Case(
    lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask),
    [(1, 1, 6, 8), (1, 1, 150, 8), (6, 150)],
)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", ODD)
def test_odd_sizes(name: str, chip: str, depth: int) -> None:
    room = {"shared_bytes": LITTLE_ROOM} if name == "slabs" else {}
    device = ODD[name].on(f"{chip}+depth{depth}", **room)

    assert kinds(device.compiled) == ["attention"]
    assert device.only("attention").schedule.endswith(f"over {name}")
    ODD[name].check(device)


def test_a_head_that_is_larger_than_workgroup_memory() -> None:
    case = Case(attention, [(1, 1, 5, 601), (1, 1, 9, 601), (1, 1, 9, 150)])

    case.check(case.on("webgpu"))


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("chip", CHIPS)
def test_dynamic_sizes(chip: str, depth: int) -> None:
    device = DYNAMIC.on(f"{chip}+depth{depth}", registers=96)  # Small tiles compile quickly.

    for b, q, k in ((2, 2, 3), (2, 35, 140)):
        DYNAMIC.check(device, b=b, q=q, k=k)


@pytest.mark.parametrize("chip", CHIPS)
def test_masks_and_extreme_scores(chip: str) -> None:
    q, k, mask = MASKED.arguments()
    mask[0] = -torch.inf
    mask[1, :140] = -torch.inf
    mask[2] = torch.finfo(torch.float32).min
    mask[3, 77] = torch.nan
    mask[4] *= 1e4

    assert_close(MASKED.on(chip).compiled(q, k, mask), MASKED.function(q, k, mask))


@pytest.mark.parametrize("chip", CHIPS)
def test_one_query_with_shared_keys(chip: str) -> None:
    case = Case(
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        [(1, 6, 1, 16), (1, 2, 75, 16)],
        torch.float16,
    )

    case.check(case.on(chip))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_largest_tiles_with_weights_in_registers(dtype: torch.dtype) -> None:
    case = Case(attention, [(1, 1, 125, 64), (1, 1, 200, 64), (1, 1, 200, 64)], dtype)
    device = case.on("cuda:sm_90+tf32", processors=1)

    assert len(device.only("attention").grid.shared) == 3
    case.check(device, tolerance=2e-3)
