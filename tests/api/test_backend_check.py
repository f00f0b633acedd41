"""The backend compares each forward graph with eager, at its first call."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close
from torch import nn, randn

import stridewise as sw
from stridewise.frontend.ops import RULES

pytestmark = pytest.mark.usefixtures("builds")


@pytest.fixture
def wrong_cosine(monkeypatch):
    monkeypatch.setitem(RULES, "cos", RULES["sin"])


class Wave(nn.Linear):
    def forward(self, x):
        return super().forward(x).cos().exp()


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="stridewise", dynamic=dynamic, options=options)


@pytest.mark.usefixtures("wrong_cosine")
@pytest.mark.parametrize("mode", ["training", "frozen", "dynamic"])
def test_a_disagreement_names_the_op(mode):
    fast = compiled(Wave(4, 3), dynamic=mode == "dynamic", freeze=mode == "frozen")
    for _ in range(2):
        with (
            torch.set_grad_enabled(mode == "training"),
            pytest.raises(sw.MismatchError, match=r"cos at \S*test_backend_check.py"),
        ):
            fast(randn(5, 4))


@pytest.mark.usefixtures("wrong_cosine")
def test_with_errors_suppressed_it_runs_in_eager():
    model, x = Wave(4, 3), randn(5, 4)
    with torch._dynamo.config.patch(suppress_errors=True), pytest.warns(UserWarning, match="cos"):
        fast = compiled(model)
        assert_close([fast(x), fast(x)], [model(x)] * 2)


@pytest.mark.usefixtures("wrong_cosine")
def test_it_can_be_turned_off(builds):
    x = randn(3)
    assert_close(compiled(lambda x: x.cos(), check=False)(x), x.sin())
    assert "turned off" in builds[0].report.unchecked


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
def test_draws_and_ties_are_no_disagreement(builds):
    def model(x):
        return F.dropout(x, 0.5), x.round().topk(20).indices

    compiled(model)(randn(3, 90))
    assert builds[0].report.error == 0


def test_rounding_that_was_asked_for_is_measured(builds):
    with torch.no_grad():
        compiled(Wave(64, 32), freeze=True, weights="float8_e5m2")(randn(2, 64))
    assert 1e-3 < builds[0].report.error < 0.2
