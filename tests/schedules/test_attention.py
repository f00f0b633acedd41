"""Attention, which never stores the scores. It is one kernel, unless its keys are split."""

import math

import pytest
import torch
from oracle import TARGETS, agrees, check, kinds
from torch import randn
from torch.nn.functional import scaled_dot_product_attention as attend

import stridewise as sw
from stridewise.testing import instantiate

LOWEST = torch.finfo(torch.float32).min


def operands(queries: int, keys: int, depth: int = 16, features: int = 16) -> list[torch.Tensor]:
    return [randn(2, 3, queries, depth), randn(2, 3, keys, depth), randn(2, 3, keys, features)]


def check_fused(model, *args, **options) -> sw.Compiled:
    compiled = check(model, *args, **options)
    are_parts = ["in parts" in x.schedule for x in compiled.report.kernels]
    merge = ["reduce"] if any(are_parts) else []
    assert kinds(compiled) in (["attention", *merge], ["attention"] * (1 + len(merge)) + merge)
    return compiled


def written_out(query, key, value, mask):
    return (query @ key.transpose(-1, -2) / math.sqrt(query.shape[-1]) + mask).softmax(-1) @ value


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 40, 64, 64),
        (7, 7, 5, 3),
        (9, 20, 8, 1),
        (33, 17, 32, 50),
        (45, 700, 24, 24),
        (601, 601, 8, 8),
    ],
)
def test_any_size(sizes: tuple[int, ...], is_causal: bool, target: str) -> None:
    check_fused(lambda *x: attend(*x, is_causal=is_causal), *operands(*sizes), target=target)


def test_one_key() -> None:
    check(attend, *operands(5, 1))


def test_a_dynamic_number_of_keys_may_be_zero() -> None:
    keys = {2: torch.export.Dim("keys", min=0)}
    shapes = [None, keys, keys, None]
    compiled = check_fused(written_out, *operands(5, 9), randn(5, 1), dynamic_shapes=shapes)

    assert torch.equal(compiled(*operands(5, 0), randn(5, 1)), torch.zeros(2, 3, 5, 16))


@pytest.mark.parametrize("shape", [(20, 600), (2, 1, 1, 600), (2, 3, 20, 600), (20, 1)], ids=str)
@pytest.mark.parametrize("is_additive", [False, True])
def test_masks(shape: tuple[int, ...], is_additive: bool) -> None:
    check_fused(attend, *operands(20, 600), randn(shape) if is_additive else randn(shape) > 0)


@pytest.mark.parametrize("model", [attend, written_out])
@pytest.mark.parametrize("hidden", [-math.inf, LOWEST])
def test_masked_rows_and_blocks(model, hidden: float) -> None:
    """A row that sees nothing gives zeros, NaN or the mean of the values, each as in eager."""
    mask = torch.zeros(6, 700)
    mask[0], mask[1, :650], mask[2, 1:], mask[3, 100:600] = hidden, hidden, hidden, hidden
    check_fused(model, *operands(6, 700), mask)


def test_a_row_that_a_bool_mask_hides_is_zero() -> None:
    mask = torch.ones(6, 300, dtype=torch.bool)
    mask[4] = False
    check_fused(attend, *operands(6, 300), mask)


def test_masked_fill_written_out() -> None:
    def model(query, key, value):
        future = torch.ones(37, 37, dtype=torch.bool).triu(1)
        scores = torch.einsum("bhqd,bhkd->bhqk", query, key) * 0.25
        return scores.masked_fill(future, -math.inf).softmax(-1) @ value

    check_fused(model, *operands(37, 37))


@pytest.mark.parametrize("key_heads", [1, 2])
def test_grouped_heads(key_heads: int) -> None:
    query, key, value = randn(2, 6, 19, 16), *randn(2, 2, key_heads, 35, 16)
    check_fused(
        lambda *x: attend(*x, enable_gqa=True, is_causal=True, scale=0.3), query, key, value
    )


def test_heads_are_split_and_joined_in_the_kernel() -> None:
    def model(packed):
        heads = packed.view(2, 21, 3, 4, 8).permute(2, 0, 3, 1, 4)
        return attend(*heads).transpose(1, 2).reshape(2, 21, 32)

    check_fused(model, randn(2, 21, 96))


def test_scores_that_would_overflow_exp() -> None:
    query, key, value = operands(9, 600)
    check_fused(attend, (query * 30).round(), key.round(), value)  # Exact scores, in the hundreds.


def test_nan_spreads_as_in_eager() -> None:
    query, key, value = operands(9, 300)
    query[0, 0, 2, 1], key[0, 1, 280, 0], value[1, 2, 5, 3] = math.nan, math.nan, math.nan
    check_fused(written_out, query, key, value, torch.zeros(300))


def test_weights_that_are_returned_too() -> None:
    def model(query, key, value):
        weights = (query @ key.mT).softmax(-1)
        return weights @ value, weights

    check(model, *operands(9, 20))


@instantiate(dtypes=[torch.float64, torch.bfloat16])
def test_other_floats(dtype: torch.dtype) -> None:
    check(attend, *(x.to(dtype) for x in operands(9, 20)))


def test_the_arena_is_linear_in_length() -> None:
    def model(x):
        return attend(x, x, x, is_causal=True)

    length = torch.export.Dim("length", max=8192)
    compiled = check_fused(model, randn(1, 1, 50, 16), dynamic_shapes=[{2: length}])
    arenas = []
    for tokens in (2048, 4096, 8192):
        agrees(compiled, model, randn(1, 1, tokens, 16))
        arenas.append(compiled.report.arena_bytes)
    assert arenas[2] <= 2 * arenas[1] <= 4 * arenas[0]
    assert arenas[2] < 8192 * 8192 * 4 / 100


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (1, 17)])
def test_few_queries_read_the_keys_in_place(queries: int, keys: int, target: str) -> None:
    args = randn(2, 4, queries, 32), randn(2, 2, keys, 32), randn(2, 2, keys, 32)

    def model(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return attend(q, k, v, enable_gqa=True)

    assert "llvm.prefetch" in check(model, *args, target=target).source()


def banded(queries: int, keys: int, width: int) -> torch.Tensor:
    """Each query sees the latest keys. The queries are those of the last ones."""
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (distance >= 0) & (distance < width)


@pytest.mark.parametrize("target", TARGETS)
def test_keys_that_a_bool_mask_hides_are_skipped_unless_they_would_spread_a_nan(target) -> None:
    args, mask = operands(70, 700), banded(70, 700, 300).repeat(2, 1, 1, 1)
    compiled = check_fused(attend, *args, mask, target=target)
    ragged = torch.arange(700) < torch.tensor([1, 413]).view(2, 1, 1, 1)
    for other in ragged, ragged.flip(-1), mask & False, mask | True, torch.rand(700) < 0.004:
        agrees(compiled, attend, *args, other.expand_as(mask).contiguous())
    for position, value in (1, math.nan), (1, math.inf), (2, math.nan), (2, -math.inf):
        spoiled = [x.clone() for x in args]
        spoiled[position][1, 2, 3, 4] = value
        assert attend(*spoiled, mask).isnan().any()
        agrees(compiled, attend, *spoiled, mask)


@pytest.mark.parametrize(("heads", "queries"), [(2, 1), (6, 2), (16, 1), (22, 1)])
def test_padding_in_a_table_of_slots(heads: int, queries: int) -> None:
    def model(query, pools, table, mask):
        keys, values = (x[:, table].transpose(0, 1) for x in pools)
        return attend(query, keys, values, mask[:, None, None], enable_gqa=True)

    query, pools = randn(3, heads, queries, 32), randn(2, 2, 400, 32)
    table, columns = torch.randint(2, 400, (3, 300)), torch.arange(300)
    mask = torch.stack([columns >= 290, columns < 77, columns >= 0])
    table[~mask] = 0
    compiled = check(model, query, pools, table, mask)
    assert "attention" in kinds(compiled)
    agrees(compiled, model, query, pools, table, mask & False)
    pools[1, 0, 1], table[0, 5], table[1, 200] = math.nan, 1, 1  # Among the padding.
    agrees(compiled, model, query, pools, table, mask)
    pools[0, 1, 0] = math.nan  # The padding itself.
    agrees(compiled, model, query, pools, table * mask, mask)
