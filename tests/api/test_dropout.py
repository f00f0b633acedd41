"""Dropout and attention in training: from one seed, eager's masks, results and gradients."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import (
    assert_close,
    assert_same_bits,
    check,
    compile_strictly,
    every_thread_working,
    kinds,
)
from torch import randn
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.targets.cpu.chips import find_cpu
from stridewise.targets.cpu.target import CpuTarget


def outcome(function, args, used: int = 0):
    """The results, the gradients and the generator's state, after `used` words of one seed."""
    torch.manual_seed(5)
    torch.rand(used)
    results = function(*args)
    state = torch.get_rng_state()
    leaves = [x for x in args if x.requires_grad]
    weights = [randn(y.shape).to(y.dtype) for y in results]
    return results, torch.autograd.grad(results, leaves, weights) if leaves else (), state


def follows_eager(builds, compiled, function, *args, used=0):
    found = outcome(compiled, args, used)
    assert_close(found, outcome(function, args, used))
    for build in builds:
        build.threads = 4 - build.threads  # One or three.
    with every_thread_working():
        assert_same_bits(outcome(compiled, args, used), found)


def leaf(*shape, dtype=torch.float32):
    return randn(shape, dtype=dtype, requires_grad=True)


def test_every_kind_of_dropout_has_eagers_mask_and_bits(builds: list[sw.Compiled]) -> None:
    def drop(x, images, narrow, one):
        F.dropout(x, 0.4)  # Unused, yet it moves the generator.
        return (
            F.dropout(x, 0.1),
            F.dropout(x, 0.1),
            F.dropout(images.permute(2, 0, 3, 1), 0.5),
            F.dropout(images.transpose(1, 3) * 2, 0.7, inplace=True),
            F.dropout(images[:, ::2], 1.0),
            F.dropout2d(images, 0.3),
            F.alpha_dropout(images, 0.2, training=True),
            F.dropout(narrow, 0.1),
            F.dropout(one, 1e-12),
            F.dropout(x[:0], 0.5),
            torch.bernoulli(narrow.detach().T, 0.4) * narrow.T,
        )

    args = leaf(311, 313), leaf(3, 4, 5, 6), leaf(7, 9, dtype=torch.bfloat16), leaf()
    compiled = compile_strictly(drop)
    for used in (0, 1, 623, 624):
        follows_eager(builds, compiled, drop, *args, used=used)
    assert_same_bits(outcome(compiled, args)[0][:3], outcome(drop, args)[0][:3])
    assert len(builds) == 2


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
def test_draws_keep_their_order_around_other_random_ops(builds) -> None:
    def noisy(x):
        return (F.dropout(F.dropout(x, 0.2) + torch.randn(x.shape), 0.3),)

    follows_eager(builds, torch.compile(noisy, backend="stridewise"), noisy, leaf(9, 5))


def test_pytorch_draws_where_its_stream_is_another(monkeypatch, builds) -> None:
    for module in ("attention", "dropout"):
        monkeypatch.setattr(f"stridewise.frontend.torch_compile.{module}.is_reproducible", bool)

    def attend(x):
        return (F.scaled_dot_product_attention(x, x, x, dropout_p=0.2),)

    with pytest.warns(UserWarning, match="dropout"):
        follows_eager(builds, torch.compile(attend, backend="stridewise"), attend, leaf(1, 2, 5, 4))
    assert builds[0].report.fallbacks == ("aten.native_dropout",)


def masks(rows: int, keys: int) -> dict[str, torch.Tensor]:
    added = randn(rows, keys)
    added[3], added[:, 5], added[7] = -math.inf, -math.inf, torch.finfo().min
    return {
        "added": added,
        "padding": torch.arange(keys) < torch.tensor([keys, 9]).view(2, 1, 1, 1),
    }


@pytest.mark.parametrize(
    ("dropout", "mask", "key_heads", "features"),
    [(0.3, "added", 4, 8), (0.1, "causal", 2, 21), (0, "causal", 1, 8), (0, "padding", 4, 8)],
)
def test_attention_is_one_kernel_each_way(dropout, mask, key_heads, features, builds) -> None:
    rows, keys = (301, 310) if mask == "causal" else (53, 37)
    given = masks(rows, keys).get(mask)

    def attend(*operands):
        settings = {"is_causal": given is None, "enable_gqa": True}
        return (F.scaled_dot_product_attention(*operands, given, dropout, **settings),)

    query = leaf(2, rows, 4, 8).transpose(1, 2)
    args = query, leaf(2, key_heads, keys, 8), leaf(2, key_heads, keys, features)
    follows_eager(builds, compile_strictly(attend), attend, *args, used=3)
    for build in builds:
        assert kinds(build).count("attention") == 1
        assert "gemm" not in kinds(build)


def test_a_softmax_with_several_readers_needs_no_score_matrix() -> None:
    def both_ways(x, y):
        scores = x @ y.T
        peak, again = scores.amax(1, keepdim=True), scores.amax(1)
        weights = (scores - peak).exp()
        return peak, again, weights.sum(1), weights @ y, weights.T @ x

    assert kinds(check(both_ways, randn(55, 19), randn(35, 19))).count("attention") == 1


def test_the_widest_vectors(monkeypatch, builds) -> None:
    """LLVM splits the vectors that this machine lacks."""
    cpu = dataclasses.replace(find_cpu(None), chip=find_cpu("skylake-avx512").chip)
    monkeypatch.setattr(CpuTarget, "named", lambda _: CpuTarget(cpu))

    def attend(x, key):
        return (F.dropout(F.scaled_dot_product_attention(x, key, key, None, 0.2, True), 0.1),)

    follows_eager(builds, compile_strictly(attend), attend, leaf(2, 61, 19), leaf(2, 400, 19))


def test_attentions_memory_is_linear_in_the_length(builds: list[sw.Compiled]) -> None:
    def attend(query, key, value):
        def layer(x):
            return F.scaled_dot_product_attention(x, key, value, None, 0.1, True, enable_gqa=True)

        return (checkpoint(layer, query, use_reentrant=False),)

    compiled, used, saved = compile_strictly(attend, dynamic=True), [], []
    for length in (70, 700, 1400):
        args = leaf(6, length, 4), leaf(2, length, 4), leaf(2, length, 4)
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            found = outcome(compiled, args)
        if length == 70:
            assert_close(found, outcome(attend, args))
        used.append(sum(x.report.arena_bytes for x in builds) + sum(x.nbytes for x in saved))
    assert used[2] <= 2.05 * used[1]
    assert len(builds) == 2
