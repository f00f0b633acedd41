"""Equal layers are traced once, and a program that was compiled before comes from the cache."""

import copy
import logging
from unittest import mock

import pytest
import torch
from oracle import assert_close
from torch import nn
from torch.export import Dim

import stridewise as sw
from stridewise.frontend import replay
from stridewise.support import debug_hooks
from stridewise.support.contexts import setting


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.norm, self.scale = nn.LayerNorm(12), scale
        self.q, self.k = nn.Linear(12, 12), nn.Linear(12, 12)

    def forward(self, x):
        h = self.norm(x)
        first, second = (self.q(h) * self.scale).split(6, -1)
        y = self.k(h)
        y[..., :6].add_(first.relu_())
        y.unsqueeze_(0)
        return x + y.squeeze(0) * second.sum(-1, keepdim=True).tanh()


def blocks(*scales):
    return nn.Sequential(*map(Block, scales)).eval().requires_grad_(False)


def test_replayed_layers_give_the_program_that_tracing_each_would(monkeypatch):
    model, x = blocks(1, 1, -0.0, 0.0), torch.randn(2, 5, 12)
    monkeypatch.setattr(replay, "add_copy", copies := mock.Mock(wraps=replay.add_copy))
    program = sw.capture(model, (x,), dynamic_shapes=({1: Dim.AUTO},))
    assert copies.call_count > 3 * 9
    monkeypatch.setattr(replay, "_is_torchs_own", lambda _: False)
    plain = sw.capture(model, (x,), dynamic_shapes=({1: Dim.AUTO},))
    assert str(program) == str(plain)
    assert [x.origin for x in program.operations] == [x.origin for x in plain.operations]
    assert_close(sw.interpret(program, x[:, :3]), model(x[:, :3]))


def test_a_number_is_read_again_after_a_replayed_write():
    def f(x):
        counts = x.new_zeros(2, dtype=torch.long)
        for _ in range(3):
            first = counts[0]
            before = first.item()
            counts.add_(1)
            x = x * (first.item() - before + 1)
        return x

    with pytest.warns(match="PyTorch will run"):
        assert sw.compile(f, (torch.ones(2),), check=False)(torch.ones(2)).tolist() == [8, 8]


@pytest.fixture
def is_fused(caplog, monkeypatch, tmp_path):
    """Whether any compile has run its passes since the last call. No verifier watches them."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("STRIDEWISE_DEBUG")
    caplog.set_level(logging.INFO, "stridewise")

    def since():
        found = "fusing" in caplog.messages
        caplog.clear()
        return found

    with setting(debug_hooks._observers, ()):
        yield since


def test_a_part_is_loaded_for_the_same_program_with_any_weights(is_fused, tmp_path):
    x, how = torch.randn(2, 5, 12), {"dynamic_shapes": ({1: Dim.AUTO},), "check": False}
    cold = sw.compile(blocks(2), (x,), **how)
    assert is_fused()
    warm = sw.compile(model := blocks(2), (x,), **how)
    assert not is_fused()
    assert (warm.source(), warm.report.kernels) == (cold.source(), cold.report.kernels)
    warm.save(tmp_path / "warm.sw")
    for each in warm, sw.load(tmp_path / "warm.sw"):
        assert_close(each(x[:, :3]), model(x[:, :3]))
    assert_close(sw.compile(model := blocks(3), (x,), **how)(x), model(x))
    assert is_fused()
    sw.compile(model, (x,), **how, fast_algorithms=False)
    assert is_fused()


@pytest.mark.parametrize("options", [{"compute": "int8"}, {"weights": "float8_e4m3fn"}])
def test_a_part_whose_passes_read_weights_serves_only_those(options, is_fused, monkeypatch):
    model, x = nn.Linear(64, 32, bias=False).requires_grad_(False), torch.randn(20, 64)
    other = copy.deepcopy(model)
    other.weight.neg_()
    results = [sw.compile(each, (x,), **options)(x) for each in (model, other)]
    assert is_fused()
    assert torch.equal(sw.compile(other, (x,), **options)(x), results[1])
    assert not is_fused()
    assert (results[1] - other(x)).norm() < other(x).norm() / 10


def test_the_backend_and_gpu_targets_load_their_parts_too(is_fused):
    def f(x):
        return x.sin().sum(0)

    x = torch.randn(3, 4)
    for is_cold in True, False:
        torch.compiler.reset()
        assert_close(torch.compile(f, backend="stridewise")(x), f(x))
        assert is_fused() == is_cold
    sources = [sw.compile(f, (x,), target="cuda:sm_80").source() for _ in range(2)]
    is_fused()
    assert sw.compile(f, (x,), target="cuda:sm_80").source() == sources[0]
    assert not is_fused()
