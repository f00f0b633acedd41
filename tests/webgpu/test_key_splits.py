"""Attention whose keys are split across workgroups, on a real device."""

import pytest
import torch
from oracle import assert_close, assert_same_bits, kinds
from schedules.test_splits import (
    both_spellings,
    capture_paged,
    hostile_cases,
    in_f64,
    padded_rows,
    paged,
)
from torch.nn.functional import scaled_dot_product_attention as attend

import stridewise as sw
from stridewise.runtime.gpu.adapter import LOOP_BUDGET


@pytest.mark.slow
@pytest.mark.usefixtures("device")
def test_the_step_of_a_decoder() -> None:
    compiled = sw.compile(capture_paged(), target="webgpu")

    for queries, width in (1, 700), (5, 257), (1, 9), (6, 300):
        args = padded_rows(queries, width, width, 7, 0)
        assert_close(compiled(*args), in_f64(paged, *args))
        assert_same_bits(compiled(*args), compiled(*args))


@pytest.mark.slow
@pytest.mark.usefixtures("native")
def test_parts_with_no_finite_score() -> None:
    cases = hostile_cases(keys=520, depth=16)
    compiled = sw.compile(both_spellings, tuple(cases[0]), target="webgpu", check=False)

    for args in cases:
        assert_close(compiled(*args), in_f64(both_spellings, *args))


@pytest.mark.slow
@pytest.mark.usefixtures("native")
def test_a_long_context_stays_within_the_loop_budget() -> None:
    args = padded_rows(1, 70_000, 69_000, depth=128)
    compiled = sw.compile(capture_paged(depth=128), target="webgpu")

    assert_close(compiled(*args), in_f64(paged, *args))


@pytest.mark.slow
def test_a_long_static_context_is_split_however_many_queries_it_has() -> None:
    args = torch.empty(1, 1, 8192, 128), *torch.empty(2, 1, 1, 70_000, 128)
    (part,) = sw.compile(attend, args, target="webgpu", check=False).executable.walk()

    assert max(x.iterations for x in part.run.plan.code.functions) < LOOP_BUDGET


@pytest.mark.usefixtures("native")
def test_parts_that_read_more_tensors_than_can_be_bound() -> None:
    def model(query, key, *terms):
        return attend(query, key, key, sum(terms[:7])) + sum(terms[7:])

    shapes = [{2: torch.export.Dim("rows")}, None, (None,) * 15]
    terms = torch.randn(1, 1, 300, 8), *torch.randn(7, 1, 300), *torch.randn(8, 8)
    example = torch.randn(1, 1, 3, 8), *terms
    compiled = sw.compile(model, example, target="webgpu", dynamic_shapes=shapes)

    assert kinds(compiled).count("attention") == 2
    for args in example, (torch.randn(1, 1, 17, 8), *terms):
        assert_close(compiled(*args), in_f64(model, *args))
