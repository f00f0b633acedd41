"""Matrix products."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import TARGETS, assert_close, assert_same_bits, check, kinds
from torch import randn

import stridewise as sw
from stridewise.testing import instantiate

# Either side of a vector, of a register tile, of a K block and of an M block.
SHAPES = [
    (1, 1, 1),
    (1, 100, 33),
    (2, 3, 5),
    (7, 15, 16),
    (8, 48, 64),
    (9, 49, 17),
    (31, 17, 1),
    (33, 1, 40),
    (61, 131, 259),
    (13, 50, 4096),
    (13, 50, 9001),
    (1100, 20, 35),
]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rows", "columns", "depth"), SHAPES)
def test_tails_of_any_size(rows: int, columns: int, depth: int, target: str) -> None:
    constant = randn(columns, depth)

    def products(x, weight, transposed):
        return F.linear(x, constant), x @ weight, F.linear(x, transposed)

    check(products, randn(rows, depth), randn(depth, columns), randn(columns, depth), target=target)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 9, 20), (3, 20, 17)),
        ((2, 1, 9, 20), (3, 20, 17)),
        ((9, 20), (2, 3, 20, 17)),
        ((5, 1, 20), (5, 20, 33)),
        ((20,), (3, 20, 17)),
        ((3, 9, 20), (20,)),
        ((70,), (70,)),
        ((4, 0), (0, 5)),
        ((0, 4), (4, 5)),
    ],
    ids=str,
)
def test_batches_and_vectors(left: tuple[int, ...], right: tuple[int, ...]) -> None:
    a, b = randn(left), randn(right)
    check(lambda x, y: (x @ y, x @ b, a @ y), randn(left), randn(right))


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("km,kn->mn", (21, 19), (21, 35)),
        ("mk,kn->nm", (19, 21), (21, 35)),
        ("bmhk,bnhk->bhmn", (2, 9, 3, 8), (2, 17, 3, 8)),
        ("amk,akn->mn", (3, 9, 10), (3, 10, 17)),
    ],
)
def test_einsum_is_one_product(equation: str, left: tuple, right: tuple) -> None:
    compiled = check(lambda x, y: torch.einsum(equation, x, y), randn(left), randn(right))
    assert kinds(compiled) == ["gemm"]


@pytest.mark.parametrize("depth", [37, 5003])
def test_an_epilogue_runs_once_in_the_same_kernel(depth: int) -> None:
    layer = torch.nn.Linear(depth, 53)

    def model(x, residual):
        return (F.gelu(layer(x)) + residual).view(3, 7, 53).transpose(0, 1) * 2

    assert kinds(check(model, randn(21, depth), randn(21, 53))) == ["gemm"]


@pytest.mark.parametrize("depth", [37, 5003])
def test_prologues_join_the_kernel(depth: int) -> None:
    def model(x, y):
        return (x.t() * 2).relu() @ y.float()[:, 1::2]

    assert kinds(check(model, randn(depth, 21), randn(depth, 106).bfloat16())) == ["gemm"]


def test_padding_is_applied_after_a_prologue() -> None:
    weight = randn(24, 19)
    check(lambda x: F.pad(x.exp(), (1, 3, 2, 0)) @ weight, randn(9, 20))


@instantiate(dtypes=[torch.float64, torch.bfloat16, torch.float16])
def test_other_floats(dtype: torch.dtype) -> None:
    weight = randn(70, 35).to(dtype)
    x, y = randn(9, 70).to(dtype), randn(70, 35).to(dtype)
    check(lambda x, y: (x @ weight, x @ y), x, y)


@instantiate(dtypes=[torch.int32, torch.int64])
def test_integers_are_exact(dtype: torch.dtype) -> None:
    x, y = (torch.randint(-(10**6), 10**6, shape, dtype=dtype) for shape in ((9, 70), (70, 35)))
    check(torch.matmul, x, y)


def test_products_of_one_input_keep_their_own_weights() -> None:
    layers = [torch.nn.Linear(24, 40) for _ in range(3)]
    check(lambda x: layers[0](x) * layers[1](x) - layers[2](x), randn(5, 24))


def test_rows_never_mix() -> None:
    layer, x = torch.nn.Linear(70, 50), randn(11, 70)
    compiled = sw.compile(layer, (x,))
    spoiled = x.clone()
    spoiled[3], spoiled[10] = math.nan, x[10] * 1e6
    others = [0, 1, 2, 4, 5, 6, 7, 8, 9]

    assert_same_bits(compiled(spoiled)[others], compiled(x)[others])
    assert_close(compiled(spoiled), layer(spoiled))


def test_infinities_spread_as_in_eager() -> None:
    weight, x = randn(21, 19), randn(9, 21)
    weight[20, 18], x[8, 0], x[2, 20] = math.inf, -math.inf, 0
    check(lambda x, y: (x @ weight, x @ y), x, weight.clone())
