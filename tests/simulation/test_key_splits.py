"""Attention whose keys are split across workgroups: right, and free of races."""

import pytest
import torch
from marks import slow_after
from oracle import assert_close, kinds
from schedules.test_splits import (
    both_spellings,
    capture_paged,
    causal_from,
    hostile_cases,
    in_f64,
    padded_rows,
    paged,
    units,
)

from simulation.device import Simulated
from simulation.programs import CHIPS, DEPTHS, Case, attention


@pytest.mark.parametrize("chip", slow_after(1, CHIPS[::-1]))
def test_the_step_of_a_decoder(chip: str) -> None:
    compiled = Simulated(capture_paged(depth=16), (), chip, {"registers": 96}).compiled

    def workgroups(*sizes: int) -> list[int]:
        pairs = zip(units(compiled, *sizes), kinds(compiled))
        return [count for count, kind in pairs if kind == "attention"]

    assert workgroups(1, 1, 1000) == [0, 2 * 4]
    assert workgroups(1, 1, 256)[1] == workgroups(1, 6, 1000)[1] == 0
    for queries, width in (1, 257), (5, 530), (1, 9), (6, 257):
        args = padded_rows(queries, width, width, 7, 0, depth=16)
        assert_close(compiled(*args), in_f64(paged, *args))


@pytest.mark.parametrize("chip", slow_after(1, CHIPS))
def test_parts_with_no_finite_score(chip: str) -> None:
    cases = hostile_cases(keys=520, depth=16)
    compiled = Simulated(both_spellings, tuple(cases[0]), chip, check=False).compiled

    assert kinds(compiled) == ["attention", "reduce"] * 2
    for args in cases:
        assert_close(compiled(*args), in_f64(both_spellings, *args))


@pytest.mark.slow
@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize("chip", CHIPS)
def test_a_causal_mask_may_leave_a_part_empty(chip: str, depth: int) -> None:
    case = Case(causal_from(253), [(2, 5, 24), (2, 800, 24), (2, 800, 9)])
    device = case.on(f"{chip}+depth{depth}")

    assert "in parts" in device.only("attention").schedule
    case.check(device)


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
def test_several_tiles_of_rows_and_features_in_16_bits(chip: str) -> None:
    case = Case(attention, [(1, 1, 35, 16), (1, 1, 601, 16), (1, 1, 601, 150)], torch.float16)
    device = case.on(chip)

    schedule = device.only("attention").schedule
    assert "in parts of 512" in schedule
    assert schedule.count("tiles of") == (0 if "webgpu" in chip else 2)  # Matrix instructions.
    case.check(device)
