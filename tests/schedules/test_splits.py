"""Decoding's work for many threads: parts of the keys, parts of K, and slices of a panel."""

import math

import pytest
import torch
from marks import slow_after
from oracle import assert_close, assert_same_bits, every_thread_working, kinds, run
from torch import nn, randn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils import _pytree as pytree

import stridewise as sw
from schedules.test_attention import LOWEST, written_out
from stridewise.coords import evaluate, variables
from stridewise.schedules.cpu import gemm_config, k_splits

_INT4, _INT8 = {"weights": "int4"}, {"compute": "int8"}


def in_f64(model, *args):
    wide = pytree.tree_map(lambda x: x.double() if x.is_floating_point() else x, args)
    return pytree.tree_map(torch.Tensor.float, model(*wide))


def on_any_threads(compiled, *args):
    alone = run(compiled, *args)
    with every_thread_working():
        for compiled.threads in 2, 16:
            assert_same_bits(compiled(*args), alone)
    return alone


def units(compiled, *sizes: int) -> list[int]:
    """Those of each step, given the values of the symbols in the order of their names."""
    counts = [step.work[0] for part in compiled.executable.walk() for step in part.run.plan.steps]
    symbols = sorted({v for x in counts for v in variables(x)}, key=lambda v: v.name)
    return [evaluate(x, dict(zip(symbols, sizes, strict=True))) for x in counts]


def paged(query, pools, table, mask):
    """Attention as the generation engine has it, with an epilogue."""
    keys, values = (x[:, table].transpose(0, 1) for x in pools)
    columns = torch.arange(mask.shape[1])
    latest = torch.arange(query.shape[2])[:, None] + mask.shape[1] - query.shape[2]
    shown = mask[:, None, None] & (columns <= latest)
    return attend(query, keys, values, shown, enable_gqa=True) * 2 + query


def padded_rows(queries: int, width: int, *lengths: int, depth: int = 64) -> list[torch.Tensor]:
    mask = torch.arange(width, 0, -1) <= torch.tensor(lengths, dtype=torch.int64)[:, None]
    table = torch.randint(1, 50, mask.shape) * mask
    return [randn(len(lengths), 6, queries, depth), randn(2, 2, 50, depth), table, mask]


def capture_paged(depth: int = 64) -> sw.Program:
    batch, queries, keys = Dim("batch"), Dim("queries"), Dim("keys")
    shapes = [{0: batch, 2: queries}, None, {0: batch, 1: keys}, {0: batch, 1: keys}]
    example = tuple(padded_rows(3, 9, 9, 4, depth=depth))
    return sw.capture(paged, example, dynamic_shapes=shapes)


def causal_from(past: int):
    def model(query, key, value):
        future = torch.arange(key.shape[1]) > torch.arange(query.shape[1])[:, None] + past
        return (query @ key.mT / 8).masked_fill(future, -math.inf).softmax(-1) @ value

    return model


def hostile_cases(keys: int, depth: int) -> list[list[torch.Tensor]]:
    """Queries, keys, values and masks that leave some parts, or all, with no finite score.

    With a `depth` that is a power of 4, the large scores are exact.
    """
    query, key, value = randn(2, 4, 1, depth), randn(2, 4, keys, depth), randn(2, 4, keys, depth)
    cases, mask = [], torch.zeros(2, 4, 1, keys)
    for row, hidden in zip(mask[:, :, 0], (-math.inf, LOWEST)):
        row[0], row[1, :-1], row[2, 1:], row[3, 9:-9] = hidden, hidden, hidden, hidden
    cases.append([query, key, value, mask])
    cases.append([(query * 30).round(), key.round(), value, torch.full_like(mask, 1024)])
    spoiled = [x.clone() for x in (query, key, value, torch.zeros_like(mask))]
    spoiled[0][0, 0, 0, 1], spoiled[1][0, 1, 3, 0], spoiled[3][0, 2, 0, -2] = (math.nan,) * 3
    spoiled[2][0, 3, 5, 3], spoiled[2][1, 0, -1, :2] = math.nan, math.inf
    spoiled[2][1, 0, 0, 0], spoiled[3][1, 1, 0, 7] = -math.inf, math.inf
    spoiled[3][1, 2, 0, :-2], spoiled[2][1, 2, 1, 4] = -math.inf, math.inf  # Zero times infinity.
    return [*cases, spoiled]


def both_spellings(*args):
    """For a row that sees nothing, one gives zeros and the other NaN."""
    return attend(*args), written_out(*args)


@pytest.fixture(scope="module")
def decoder():
    return sw.compile(capture_paged())


def test_only_few_queries_with_many_keys_are_split(decoder) -> None:
    def attending(*sizes: int) -> list[int]:
        return [n for n, kind in zip(units(decoder, *sizes), kinds(decoder)) if kind == "attention"]

    assert attending(1, 1, 1000) == [0, 2 * 8]
    assert attending(1, 1, 128)[1] == attending(1, 3, 1000)[1] == 0


@pytest.mark.parametrize("queries", [1, 2, 3])
def test_parts_of_the_keys(decoder, queries: int) -> None:
    for width in 1, 128, 129, 256, 700:
        args = padded_rows(queries, width, width, width // 2, 1, 0)
        assert_close(on_any_threads(decoder, *args), in_f64(paged, *args))
    args[1][1, 0, 0, 5] = math.nan  # The padding.
    assert_close(run(decoder, *args), in_f64(paged, *args))
    assert run(decoder, *padded_rows(queries, 700)).shape == (0, 6, queries, 64)


@pytest.mark.parametrize("length", [40, 127, 300])
def test_a_text_has_the_same_bits_beside_any_other(decoder, length: int) -> None:
    query, pools, table, mask = padded_rows(1, 9000, length, 9000)
    results = [
        decoder(query[:rows], pools, table[:rows, -width:].clone(), mask[:rows, -width:].clone())[0]
        for rows, width in ((1, length + 1), (2, length + 30), (2, 640), (2, 9000))
    ]
    assert_same_bits(results[1:], results[:1] * 3)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [4, 6, 16])
def test_so_has_a_text_whose_step_takes_one_token(heads: int) -> None:
    query, (_, pools, table, mask) = randn(2, heads, 1, 64), padded_rows(1, 700, 40, 700)
    shapes = [None, None, *[{1: Dim("keys")}] * 2]
    compiled = sw.compile(paged, (query, pools, table, mask), dynamic_shapes=shapes, check=False)
    narrow = query, pools, table[:, -64:].clone(), mask[:, -64:].clone()

    assert_close(on_any_threads(compiled, *narrow), in_f64(paged, *narrow))
    assert_same_bits(compiled(query, pools, table, mask)[0], compiled(*narrow)[0])


def test_parts_with_no_finite_score() -> None:
    cases = hostile_cases(keys=300, depth=64)
    compiled = sw.compile(both_spellings, tuple(cases[0]), strict=True, check=False)
    assert kinds(compiled) == ["attention", "reduce"] * 2
    for args in cases:
        assert_close(on_any_threads(compiled, *args), in_f64(both_spellings, *args))


def test_a_causal_mask_may_end_before_the_last_part() -> None:
    model, args = causal_from(142), (randn(2, 5, 64), *randn(2, 2, 400, 64))
    compiled = sw.compile(model, args, strict=True, check=False)
    assert "in parts" in compiled.report.kernels[-2].schedule
    assert_close(on_any_threads(compiled, *args), in_f64(model, *args))


@pytest.mark.slow
def test_heads_that_share_keys_and_a_mask_count_as_one_query() -> None:
    def model(query, key, value):
        return attend(query, key, value, enable_gqa=True)

    keys, shapes = randn(2, 1, 2, 200, 64).unbind(), [{2: Dim("queries")}, None, None]
    compiled = sw.compile(model, (randn(1, 8, 3, 64), *keys), dynamic_shapes=shapes, check=False)
    assert [units(compiled, n)[0] > 0 for n in (1, 2, 3)] == [False, False, True]
    for args in ((randn(1, 8, n, 64), *keys) for n in (0, 1, 2, 3)):
        assert_close(on_any_threads(compiled, *args), in_f64(model, *args))


def test_a_row_times_few_columns_is_split_along_k() -> None:
    linear = nn.Linear(1 << 15, 20).requires_grad_(False)

    def model(x, matrix):
        weight, bias = (y.to(x.dtype) for y in linear.parameters())
        return (x @ weight.T + bias).relu(), x @ matrix, matrix.T @ x[0]

    args = randn(1, 1 << 15), randn(1 << 15, 24)
    compiled = sw.compile(model, args, strict=True, check=False)
    assert sum(n >= 16 for n in units(compiled)) == 3
    assert_close(on_any_threads(compiled, *args), in_f64(model, *args))


@pytest.mark.slow
@pytest.mark.parametrize("options", [_INT8, _INT4, {"weights": "int8"}], ids=str)
def test_rounded_weights_are_split_along_k(monkeypatch, options) -> None:
    linear, x = nn.Linear(1 << 16, 64), randn(2, 1 << 16)
    split = sw.compile(linear, (x,), check=False, **options)
    monkeypatch.setattr(k_splits, "_MOST_ROWS", 0)
    whole = sw.compile(linear, (x,), check=False, **options)
    assert max(units(split)) >= 4 * max(units(whole))
    assert_close(on_any_threads(split, x), whole(x))


def test_one_row_has_a_unit_for_each_cache_line_of_a_wide_panel() -> None:
    options = {"dynamic_shapes": [{0: Dim("rows")}], "target": "cpu:cascadelake", "check": False}
    compiled = sw.compile(nn.Linear(128, 576), (randn(3, 128),), **options)
    assert units(compiled, 1) == [36]
    assert units(compiled, 1000)[0] < 1000 * 9  # A unit is then several rows of a whole panel.


_SLICED = [(False, {}), (True, {}), (True, _INT8), (False, _INT8), (True, _INT4 | _INT8)]
_SLICED += [(False, _INT4), (True, _INT4), (False, _INT4 | _INT8)]


@pytest.mark.parametrize("case", slow_after(3, _SLICED), ids=str)
def test_slices_have_the_bits_of_the_whole_panel(monkeypatch, case) -> None:
    is_dynamic, options = case
    shapes = [{0: Dim("rows")}] if is_dynamic else None
    monkeypatch.setattr(
        gemm_config, "_widths", lambda chip, *_: [max(128 // chip.vector_unit.bytes, 4)]
    )
    linear = nn.Linear(1024, 150)

    def build():
        return sw.compile(linear, (randn(2, 1024),), dynamic_shapes=shapes, check=False, **options)

    sliced, sizes = build(), [2] if shapes else []
    monkeypatch.setattr(gemm_config, "_ENOUGH_PANELS", 0)
    whole = build()
    assert units(sliced, *sizes)[-1] > units(whole, *sizes)[-1]
    for rows in (1, 2, 19) if shapes else (2,):
        x = randn(rows, 1024)
        assert_same_bits(on_any_threads(sliced, x), whole(x))
        assert_close(whole(x), linear(x).detach(), 0.2 if options else 1e-5)
