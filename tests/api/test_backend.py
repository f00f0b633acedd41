"""The `torch.compile` backend."""

import subprocess
import sys

import pytest
import torch
from oracle import assert_close
from torch import nn, randn

import stridewise as sw

pytestmark = pytest.mark.usefixtures("no_grad", "builds")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def network() -> nn.Module:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)
    return nn.Sequential(*layers).eval()


def compile_strictly(model, dynamic=None, **options):
    options = {"strict": True, **options}
    return torch.compile(model, backend="stridewise", dynamic=dynamic, options=options)


def test_it_is_found_with_no_import() -> None:
    script = """
import torch
print(torch.compile(lambda x: x * 2 + 1, backend="stridewise")(torch.ones(2)).tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[3.0, 3.0]\n"


def test_changes_to_weights_are_seen(builds: list[sw.Compiled]) -> None:
    model, x = network(), randn(2, 3, 6, 6)
    fast = compile_strictly(model)
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[4].weight.data.normal_(),
        lambda: setattr(model[4].bias, "data", randn(5)),
        lambda: model[1].running_var.data.fill_(3),
        lambda: model.load_state_dict(network().state_dict()),
    ]
    for change in changes:
        change()
        assert_close(fast(x), model(x))
    (compiled,) = builds
    assert compiled.report.weight_bytes == 0


def test_freezing_takes_a_snapshot(builds: list[sw.Compiled]) -> None:
    model, x = network(), randn(2, 3, 6, 6)
    fast, before = compile_strictly(model, freeze=True), model(x)
    assert_close(fast(x), before)

    model[4].weight.data.normal_()

    assert_close(fast(x), before)
    assert builds[0].report.weight_bytes >= model[4].weight.nbytes


def test_frozen_modules_of_one_class_keep_their_own_weights() -> None:
    x = randn(2, 3, 6, 6)
    for _ in range(3):  # Each may get the addresses of the one before.
        model = network()
        assert_close(compile_strictly(model, freeze=True)(x), model(x))


def test_options_reach_the_compiler(builds: list[sw.Compiled]) -> None:
    compile_strictly(lambda x: x.exp(), threads=3)(randn(4))
    assert builds[0].threads == 3
    with pytest.raises(Exception, match=r"Unknown options \['speed'\]"):
        compile_strictly(lambda x: x.sin(), speed=11)(randn(4))


def test_graph_breaks(builds: list[sw.Compiled]) -> None:
    def model(x):
        y = x.t().exp()
        return y.t().view(-1) + 1 if x.sum() > 0 else y - 1

    fast = compile_strictly(model)
    for x in (randn(3, 4).abs(), -randn(3, 4).abs()):
        assert_close(fast(x), model(x))
    assert len(builds) == 3


def test_results_have_eagers_strides() -> None:
    layer = nn.Conv2d(3, 8, 3)

    def model(x):
        return layer(x), x.transpose(1, 3) + 1, x[:, :1].sin().expand(2, 4, 6, 7), (x * 2)[..., ::2]

    x = randn(2, 3, 6, 7).to(memory_format=torch.channels_last)
    results = compile_strictly(model)(x)

    assert_close(results, model(x))
    assert [y.stride() for y in results] == [y.stride() for y in model(x)]


def test_writes_and_aliases() -> None:
    def model(x, y):
        x[1:].add_(y[1:])
        z = x * 2
        return x.view(-1), z, z[0]

    x, y = randn(2, 3, 4)
    ours, theirs = x.clone(), x.clone()
    results, expected = compile_strictly(model)(ours, y), model(theirs, y)
    for view, whole, _ in (results, expected):
        view.add_(1)
        whole.neg_()

    assert_close((ours, results), (theirs, expected))


@pytest.mark.parametrize("dynamic", [None, True])
def test_python_numbers_that_change(dynamic: bool | None) -> None:
    def model(x, scale, count):
        return x[:count] * scale + count, count // 2, x.shape[0] / 2

    fast = compile_strictly(model, dynamic)
    for args in ((randn(9), 0.5, 3), (randn(9), 1.5, 4), (randn(12), -2.25, 7), (randn(5), 3.0, 0)):
        assert_close(fast(*args), model(*args))


def test_an_index_out_of_range_raises() -> None:
    fast = compile_strictly(nn.Embedding(4, 3))
    with pytest.raises(IndexError, match="found 4"):
        fast(torch.tensor([0, 4]))
