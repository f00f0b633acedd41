"""The comparison with eager that a new build passes: what it catches, and what it lets through."""

import random
import time
from unittest import mock

import numpy as np
import pytest
import torch
from oracle import assert_close
from torch import nn, randn
from torch.export import Dim

import stridewise as sw
from stridewise.frontend.ops import RULES


def test_the_report_has_the_error_or_the_reason():
    model, x = nn.Sequential(nn.Linear(256, 256), nn.GELU()), randn(4, 256)
    assert sw.compile(model, (x,)).report.error < 1e-6
    assert sw.compile(torch.export.export(model, (x,))).report.error < 1e-6

    rounded = sw.compile(model, (x,), weights="float8_e4m3fn")
    error = (rounded(x) - model(x)).norm() / model(x).norm()
    assert error > 0.01
    assert rounded.report.error == pytest.approx(error.item(), rel=1e-3)
    assert rounded.report.unchecked is None

    for reason, report in {
        "turned off": sw.compile(model, (x,), check=False).report,
        "no eager form": sw.compile(sw.capture(model, (x,))).report,
        "does not run on the CPU": sw.compile(model, (x,), target="cuda:sm_80").report,
        "Eager cannot run": sw.compile(nn.Embedding(3, 2), (torch.tensor([7]),)).report,
    }.items():
        assert report.error is None
        assert reason in report.unchecked
        assert reason in str(report)


def test_a_wrong_op_is_named():
    def model(x):
        return (x * 2).sin().exp()

    with mock.patch.dict(RULES, sin=RULES["cos"]):
        with pytest.raises(sw.MismatchError, match=r"diverges is sin at .*test_check\.py"):
            sw.compile(model, (randn(8),))
        assert sw.compile(model, (randn(8),), check=False)


def test_wrong_indices_are_no_tie():
    def backward(b, x, *args, **kwargs):
        return sort(b, x, *args[:-1], True, **kwargs)

    sort = RULES["sort"]
    with mock.patch.dict(RULES, sort=backward), pytest.raises(sw.MismatchError, match="sort"):
        sw.compile(lambda x: x.sort().indices, (torch.tensor([3, 1, 1, 2, 3]),))


def test_a_model_that_behaves_otherwise_when_traced():
    def model(x):
        return x.exp() if torch.compiler.is_compiling() else x.exp() + 0.1

    with pytest.raises(sw.MismatchError, match="on the examples"):
        sw.compile(model, (randn(8),))


def test_a_clock_is_caught():
    clock = time.perf_counter_ns
    with pytest.raises(sw.MismatchError):
        sw.compile(lambda x: x + clock() % 1000003, (randn(8),))


def test_padding_in_pytorchs_own_encoder_is_no_alarm():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    padding = {"src_key_padding_mask": torch.arange(4) >= torch.tensor([[4], [2]])}
    assert (
        sw.compile(nn.TransformerEncoder(layer, 1).eval(), (randn(2, 4, 8),), padding).report.error
        < 1e-5
    )


def test_state_that_only_eager_has_shows_on_the_second_call():
    class Model(nn.Module):
        calls = 0

        def forward(self, x):
            if torch.compiler.is_compiling():
                return x + 0
            self.calls += 1
            return x + (self.calls - 1)

    model = Model()
    with pytest.raises(sw.MismatchError, match="call 2 in a row"):
        sw.compile(model, (randn(3),))
    assert model.calls == 0


def test_another_size_is_tried():
    def model(x):
        return x * (5 if torch.compiler.is_compiling() else x.shape[0])

    assert sw.compile(model, (randn(5),)).report.error == 0
    with pytest.raises(sw.MismatchError, match=r"shapes \[\[4\]\]"):
        sw.compile(model, (randn(5),), dynamic_shapes=[{0: Dim("n")}])


def test_a_size_at_which_eager_raises_is_no_disagreement():
    at, shapes = torch.tensor([4]), [{0: Dim("n")}, None]
    assert sw.compile(lambda x, at: x[at], (randn(5), at), dynamic_shapes=shapes).report.error == 0


HARMLESS = {
    "random": lambda x: nn.functional.dropout(x, 0.5) + torch.rand_like(x),
    "tied floats": lambda x: x.round().topk(9).indices,
    "tied integers": lambda x: x.flatten()[(x > 0).long().topk(9).indices],
    "unsorted": lambda x: x.topk(9, sorted=False),
    "cancelling": lambda x: (x - x.mean()).sum(),
    "chaotic": lambda x: ((x.softmax(1) * 1e6).sin() * 1e4).sin(),
    "near ties": lambda x: x.softmax(1).sum(1).argmax(),
    "uninitialized": lambda x: torch.empty_like(x),
    "half": lambda x: (x.bfloat16() @ x.bfloat16().T).softmax(1).cumsum(0).float(),
}


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
@pytest.mark.parametrize("name", HARMLESS)
def test_no_false_alarm(name):
    assert sw.compile(HARMLESS[name], (randn(40, 64),)).report.unchecked is None


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
def test_the_check_leaves_everything_as_it_was():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())

    model, x = make(), randn(6, 4)
    before, states = x.clone(), (torch.get_rng_state(), random.getstate(), np.random.get_state()[2])

    assert sw.compile(model, (x,), dynamic_shapes=[{0: Dim.AUTO}]).report.error < 1e-5

    assert torch.equal(torch.get_rng_state(), states[0])
    assert (random.getstate(), np.random.get_state()[2]) == states[1:]
    assert_close((x, model.state_dict()), (before, make().state_dict()), tolerance=0)
