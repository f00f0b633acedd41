"""The `compute` option: what it rounds, what it keeps apart, and where it is refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import CHIPS, TARGETS, assert_close, assert_same_bits, kinds, run
from torch import nn
from torch.export import Dim

import stridewise as sw
from stridewise.weights.rotation import rotation

TYPES = {"int8": 0.025, "bfloat16": 0.008}
"""The relative L2 error that a few random layers may have in each."""


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.double() - expected.detach()).norm() / expected.detach().double().norm()).item()


def integer_products(compiled: sw.Compiled) -> int:
    return sum(x.kind == "gemm" and " by " in x.schedule for x in compiled.report.kernels)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(90, 64), nn.Linear(64, 90, bias=False)
        self.head.weight = self.table.weight
        self.norm, self.out = nn.LayerNorm(64), nn.Linear(96, 64)
        self.q, self.k, self.v = (nn.Linear(64, 96) for _ in range(3))

    def forward(self, ids, mask):
        x = self.table(ids)
        y = self.norm(x)
        heads = (f(y).unflatten(-1, (2, 48)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(*heads, mask[:, None, None])
        return self.head(x + F.gelu(self.out(y.transpose(1, 2).flatten(2))))


@pytest.mark.parametrize("length", [8, 16, 32, 64])
def test_the_rotation_is_a_hadamard_matrix_that_spreads_a_mean(length) -> None:
    matrix = torch.from_numpy(rotation(length)).double()
    assert_close(matrix @ matrix.T, torch.eye(length).double())
    assert_close(matrix.abs(), torch.full_like(matrix, length**-0.5))
    assert matrix.sum(0).abs().max() < 1.42


def test_the_rotation_is_the_one_that_saved_models_use() -> None:
    signs = "".join("+" if x > 0 else "-" for x in rotation(64)[45])
    assert signs == "--++++----++++----++++----++++----++++----++++----++++----++++--"


@pytest.mark.parametrize("target", CHIPS)
def test_int8_is_rotated_rows_times_rotated_channels(target) -> None:
    layer, x = nn.Linear(192, 50), torch.randn(13, 192) * torch.logspace(-9, 9, 13)[:, None]
    x[:, 7] *= 40

    def rounded(rows, in_pairs=False):
        blocks = rows.unflatten(1, (-1, 64)).double()
        rows = (blocks @ torch.tensor(rotation(64)).double()).flatten(1)
        bounded = torch.cat([rows, rows[:, ::2] + rows[:, 1::2]], 1) if in_pairs else rows
        step = bounded.abs().amax(1, keepdim=True) / 127
        return (rows / step).round() * step

    compiled = sw.compile(layer, (x,), target=target, compute="int8")
    in_pairs = "pmaddubsw" in str(compiled.report)
    expected = F.linear(rounded(x, in_pairs), rounded(layer.weight), layer.bias.double())
    assert max(map(distance, run(compiled, x), expected)) < 1e-5
    assert kinds(compiled) == ["round", "gemm"] and integer_products(compiled) == 1


@pytest.mark.parametrize("compute", TYPES)
@pytest.mark.parametrize("target", TARGETS)
def test_a_text_depends_on_neither_its_batch_nor_its_padding(compute, target) -> None:
    model, ids = Encoder(), torch.randint(90, (3, 45))
    mask = torch.arange(45) < torch.tensor([[45], [19], [33]])
    shapes = [{0: Dim("batch"), 1: Dim("length")}] * 2
    compiled = sw.compile(model, (ids, mask), dynamic_shapes=shapes, target=target, compute=compute)
    together = run(compiled, ids, mask)
    assert distance(together, model(ids, mask)) < TYPES[compute]
    assert_close(run(compiled, ids[1:2, :19], mask[1:2, :19]), together[1:2, :19], 1e-6)
    for length in (1, 2):
        few = ids[:1, :length], mask[:1, :length]
        assert distance(run(compiled, *few), model(*few)) < TYPES[compute]


def test_an_activation_is_rounded_once_by_the_kernel_that_makes_it() -> None:
    args = torch.randint(90, (2, 9)), torch.ones(2, 9, dtype=torch.bool)
    model = Encoder()
    report = sw.compile(model, args, compute="int8").report
    rounding = [kernel for kernel in report.kernels if kernel.kind == "round"]
    assert len(rounding) == 3 and "layer_norm" in rounding[0].ops


@pytest.mark.parametrize(("compute", "size"), [("int8", 1), ("bfloat16", 2)])
def test_a_tied_table_is_stored_once(compute, size) -> None:
    table, ids = torch.randn(2000, 256), torch.randint(2000, (9,))

    def model(ids):
        return F.linear(F.embedding(ids, table).tanh(), table)

    compiled = sw.compile(model, (ids,), compute=compute)
    assert distance(run(compiled, ids), model(ids)) < TYPES[compute]
    assert compiled.report.weight_bytes < 1.15 * size * table.numel()


@pytest.mark.parametrize("compute", TYPES)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_survives_and_stays_in_its_place(compute, bad) -> None:
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 16, 1))
    x = torch.randn(2, 32, 6, 6)
    compiled = sw.compile(model, (x,), compute=compute)
    clean = compiled(x)
    x[1, 5, 0, 2] = bad
    result, is_finite = compiled(x), model(x).isfinite()
    assert result.isfinite().equal(is_finite)
    assert_close(result[is_finite], clean[is_finite])


def test_rows_of_zeros_and_of_tiny_values() -> None:
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(4, 64)
    x[0], x[1], x[2] = 0, x[1] * 1e-30, x[2] * 1e-42
    result = sw.compile(layer, (x,), compute="int8")(x)
    assert not result[0].any() and distance(result[1], layer(x)[1]) < TYPES["int8"]
    assert result[2].abs().max() < 1e-37


CONVOLUTIONS = {
    "strided": (nn.Conv2d(32, 24, 3, 2, 1), (2, 32, 9, 8), 1),
    "dilated": (nn.Conv2d(16, 24, 3, padding=2, dilation=2), (1, 16, 7, 9), 1),
    "strided 1x1": (nn.Conv2d(40, 24, 1, 2), (2, 40, 5, 5), 1),
    "patches": (nn.Conv2d(16, 24, 4, 4), (1, 16, 8, 12), 1),
    "grouped": (nn.Conv2d(64, 48, 3, groups=2), (1, 64, 6, 6), 1),
    "reflected": (nn.Conv2d(16, 24, 3, padding=1, padding_mode="reflect"), (1, 16, 6, 6), 1),
    "coprime steps": (nn.Conv2d(16, 24, 3, 2, dilation=3), (1, 16, 12, 12), 0),
    "1d": (nn.Conv1d(48, 20, 5, padding=4), (2, 48, 11), 1),
    "3d": (nn.Conv3d(16, 20, (2, 3, 1), padding=1), (1, 16, 3, 4, 3), 1),
    "transposed": (nn.ConvTranspose2d(32, 24, 4, 2, 1), (1, 32, 5, 5), 1),
    "few channels": (nn.Conv2d(3, 24, 3), (1, 3, 8, 8), 0),
    "depthwise": (nn.Conv2d(16, 16, 8, groups=16), (1, 16, 10, 10), 0),
    "odd channels": (nn.Conv2d(27, 24, 3), (1, 27, 5, 5), 0),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name) -> None:
    layer, shape, products = CONVOLUTIONS[name]
    x = torch.randn(shape)
    program = sw.capture(layer, (x,))
    for compute, bound in TYPES.items():
        compiled = sw.compile(program, compute=compute, strict=True)
        assert distance(run(compiled, x), layer(x)) < bound
        assert compute != "int8" or integer_products(compiled) == products


def test_a_convolution_of_any_size_has_a_scale_for_each_position() -> None:
    layer, x = nn.Conv1d(32, 16, 3, padding=1), torch.randn(2, 32, 20)
    shapes = [{0: Dim("batch"), 2: Dim("length")}]
    compiled = sw.compile(layer, (x,), dynamic_shapes=shapes, compute="int8")
    loud = torch.cat([x, 1e6 * x], 2)
    assert integer_products(compiled) == 1
    assert_same_bits(run(compiled, loud)[:1, :, :19], run(compiled, x[:1])[:, :, :19])


@pytest.mark.parametrize("weights", ["int8", "int4", "float8_e4m3fn", "float16", "float32"])
@pytest.mark.parametrize("compute", TYPES)
def test_with_weights_in_another_type(compute, weights) -> None:
    model = nn.Sequential(nn.Linear(256, 96), nn.Tanh(), nn.Linear(96, 40))
    x = torch.randn(9, 256)
    x[:, 3] *= 20
    program = sw.capture(model, (x,), dynamic_shapes=[{0: Dim("rows")}])
    stored = sw.compile(program, weights=weights)
    compiled = sw.compile(program, weights=weights, compute=compute)
    assert compute != "int8" or integer_products(compiled) == 2
    assert distance(run(compiled, x), stored(x)) < 1.5 * TYPES[compute]
    assert_close(run(compiled, x[:1]), compiled(x)[:1], 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("compute", TYPES)
def test_arguments_and_results_keep_their_types(compute, dtype) -> None:
    model, x = nn.Linear(64, 32).to(dtype), torch.randn(5, 64, dtype=dtype)
    compiled = sw.compile(model, (x,), compute=compute)
    assert compiled(x).dtype == dtype and distance(compiled(x), model(x)) < TYPES[compute]
    assert compute != "int8" or integer_products(compiled) == 1


def test_a_rotated_matrix_serves_its_other_readers() -> None:
    weight, bag = torch.randn(48, 64), torch.randint(48, (3, 4))

    def model(x, y, bag):
        products = F.linear(x, weight), y @ weight, x[:, :32] @ weight[:20, 16:48].t()
        return *products, F.embedding_bag(bag, weight), F.embedding(bag, weight)[..., 5:9]

    args = torch.randn(5, 64), torch.randn(5, 48), bag
    results = run(sw.compile(model, args, compute="int8", strict=True), *args)
    assert max(map(distance, results, model(*args))) < TYPES["int8"]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys", "depth"), [(37, 37, 32), (9, 300, 80), (50, 17, 6)])
def test_attention_in_pairs(queries, keys, depth, is_causal) -> None:
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    q, k, v = (torch.randn(1, 2, n, depth) for n in (queries, keys, keys))
    program = sw.capture(model, (q, k, v))
    assert "vdpbf16ps" in str(sw.compile(program, target="cpu:znver4", compute="int8").report)
    compiled = sw.compile(program, compute="int8")
    assert distance(run(compiled, q, k, v), model(q, k, v)) < TYPES["bfloat16"]
    v.view(torch.int32)[0, 0, 0, 1], k[0, 1, 0, 0] = -1, math.nan
    assert compiled(q, k, v).isnan().equal(model(q, k, v).isnan())


@pytest.mark.parametrize("compute", TYPES)
def test_a_saved_model_picks_its_instructions_where_it_is_loaded(compute, tmp_path) -> None:
    model, args = Encoder(), (torch.randint(90, (2, 9)), torch.ones(2, 9, dtype=torch.bool))
    sw.compile(model, args, target="cpu:neoverse-v1", compute=compute).save(tmp_path / "arm.sw")
    here, loaded = (
        sw.compile(model, args, compute=compute),
        sw.load(tmp_path / "arm.sw", target="cpu"),
    )
    here.save(tmp_path / "here.sw")
    assert loaded.report.kernels == here.report.kernels
    for again in (loaded, sw.load(tmp_path / "here.sw")):
        assert_same_bits(again(*args), here(*args))
    with pytest.raises(sw.UnsupportedError, match=f'"webgpu" has no compute="{compute}"'):
        sw.load(tmp_path / "here.sw", target="webgpu")


def test_refusals() -> None:
    layer, x = nn.Linear(64, 8), torch.randn(2, 64)
    for target in ("webgpu", "tosa", "cuda:sm_90", "amdgpu:gfx942"):
        with pytest.raises(sw.UnsupportedError, match=f'"{target}" has no compute="int8"'):
            sw.compile(layer, (x,), target=target, compute=torch.int8)
    with pytest.raises(sw.InputError, match=r"compute cannot be 'int4'\. Choose from: int8, bf"):
        sw.compile(layer, (x,), compute="int4")


def test_the_backend_needs_frozen_weights(builds) -> None:
    layer, x = nn.Linear(64, 32), torch.randn(2, 64)
    with torch.no_grad():
        with pytest.raises(Exception, match='"compute" needs a snapshot'):
            torch.compile(layer, backend="stridewise", options={"compute": "int8"})(x)
        options = {"compute": "int8", "freeze": True}
        result = torch.compile(layer, backend="stridewise", options=options)(x)
    assert distance(result, layer(x)) < TYPES["int8"] and integer_products(builds[-1]) == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("weights", [None, "int4"])
def test_extreme_codes_do_not_saturate(target, weights) -> None:
    """Rotated, a one-hot row has only extreme codes. Unrotated, a row of signs has."""
    signs = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [-1, 1]]).repeat(1, 64)
    x = torch.cat([torch.eye(128), -torch.eye(128), signs])
    model = nn.Linear(128, len(x), bias=False)
    model.weight.data = x.clone()
    compiled = sw.compile(model, (x,), compute="int8", weights=weights, target=target)
    assert integer_products(compiled) == 1
    assert_close(run(compiled, x), model(x).detach(), 0.02)
