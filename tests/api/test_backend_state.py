"""What lies around a `torch.compile` graph: saved tensors, state, aliases, modes and draws."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import stridewise as sw

pytestmark = [
    pytest.mark.usefixtures("builds"),
    pytest.mark.filterwarnings("ignore:Stridewise cannot compile"),
]


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="stridewise", dynamic=dynamic, options=options)


def as_in_eager(scenario, **options):
    """`scenario` takes what to wrap its functions in. The generator must end up alike too."""
    outcomes = []
    for wrap in (lambda f: compiled(f, **options), lambda f: f):
        torch.manual_seed(0)
        outcomes.append((scenario(wrap), torch.rand(1)))
    assert_close(*outcomes)


def leaf(*shape):
    return randn(shape, requires_grad=True)


@pytest.mark.parametrize("victim", ["argument", "weight", "result"])
def test_overwriting_a_saved_tensor_raises(victim):
    layer = nn.Conv2d(3, 4, 1).to(memory_format=torch.channels_last)

    def model(x):
        image = layer(x.transpose(2, 3))
        return image, image[0, 0].t() @ image[0, 1]

    x = leaf(1, 3, 5, 5) * 1
    image, y = compiled(model)(x)
    with torch.no_grad():
        {"argument": x, "weight": layer.weight, "result": image}[victim].add_(1)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_what_eager_does_not_save_may_be_overwritten():
    def model(x, w):
        hidden = w @ w
        return hidden, (hidden + 1).sin() * (x + 1).cos()

    def scenario(wrap):
        x, w = randn(3), leaf(3, 3)
        hidden, y = wrap(model)(x, w)
        x.zero_()
        (hidden.relu_() + y).sum().backward()
        return w.grad

    as_in_eager(scenario)


def test_a_write_through_a_view_of_a_saved_result_spoils_no_gradient():
    def model(x):
        return (x @ x).relu().flatten()

    x = leaf(3, 3)
    gradients = (torch.autograd.grad(y.sum(), x) for y in (compiled(model)(x).neg_(), -model(x)))
    assert_close(*gradients)


def test_as_strided_counts_from_the_start_of_the_storage():
    def scenario(wrap):
        function, memory = wrap(lambda x: x.as_strided((2,), (1,), 1) * 2), randn(8)
        return function(memory[:4]), function(memory[4:])

    with pytest.warns(UserWarning, match="storage offset"):
        as_in_eager(scenario)


def test_unused_results_add_nothing_to_the_gradients():
    def scenario(wrap):
        function, gradients = wrap(lambda x, w: (x.exp(), len(x), x.sqrt() * w)), []
        for used in (0, 2, 0):
            x, w = torch.arange(3.0, requires_grad=True), leaf(3)
            function(x, w)[used].sum().backward()
            gradients += [x.grad, w.grad]
        return gradients

    as_in_eager(scenario)


class Stateful(nn.Module):
    """Reads its state in graphs of their own, before and after `write`."""

    def __init__(self, write):
        super().__init__()
        self.write, self.layer = write, nn.Linear(3, 3)
        self.gain = nn.Parameter(torch.ones(3), requires_grad=False)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        y = self.layer(x) * self.total + self.gain
        torch._dynamo.graph_break()
        self.write(self, x)
        torch._dynamo.graph_break()
        return y * self.total + self.gain


WRITES = {
    "buffer": lambda self, x: self.total[1:].add_(1),
    "parameter": lambda self, x: self.gain.data.add_(x),
    "assignment": lambda self, x: setattr(self, "total", self.total + x),
    "outside any graph": torch.compiler.disable(lambda self, x: self.total.add_(x)),
}


@pytest.mark.parametrize("name", WRITES)
def test_freezing_leaves_state_alone(name, builds):
    counts = []

    @torch.no_grad()
    def scenario(wrap):
        model, results = wrap(Stateful(WRITES[name])), []
        for _ in range(5):
            results.append(model(torch.ones(3)))
            counts.append(len(builds))
        return results

    as_in_eager(scenario, freeze=True)
    assert counts[2] == counts[4]
    assert any(x.report.weight_bytes >= 9 * 4 for x in builds[counts[0] :])


def test_a_snapshot_outlives_a_step_in_eager():
    model, x = nn.Linear(3, 3), randn(3)
    with torch.no_grad():
        fast = compiled(model, freeze=True)
        before = fast(x)
        model.weight.mul_(2)
        assert fast(x).equal(before)


@pytest.mark.parametrize("starts", [(4, 2, 5), (1, 4, 2)])
def test_arguments_may_overlap_on_any_call(starts, builds):
    def model(x, y):
        return x.mul_(3) + y, y[1:]

    def scenario(wrap):
        function, results = wrap(model), []
        for start in starts:
            w = leaf(9)
            memory = w * 1
            results += [*function(memory[:4], memory[start : start + 4]), memory]
            (results[-3].sum() + memory.square().sum()).backward()
            results.append(w.grad)
        return results

    with pytest.warns(UserWarning, match="shares memory with another"):
        as_in_eager(scenario)
    assert len(builds) == 2


def test_interleaved_arguments_do_not_overlap():
    def scenario(wrap):
        pairs = randn(4, 2)
        return wrap(lambda x, y: x.add_(1) * y)(*pairs.unbind(1)), pairs

    with warnings.catch_warnings(action="error", category=UserWarning):
        as_in_eager(scenario)


def test_a_region_with_autocast_off_keeps_its_gradients_wide():
    def model(x, w):
        hidden = (x @ w).float()
        with torch.autocast("cpu", enabled=False):
            return hidden @ (w * 1.001)

    def scenario(wrap):
        w = torch.eye(4, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            y = wrap(model)(torch.ones(2, 4), w)
        (y * 1.003).sum().backward()
        return w.grad

    as_in_eager(scenario)


def noisy(x):
    torch.rand(2)
    return F.dropout(F.dropout(x @ x, 0.5).sin() * torch.randn(8), 0.3).tanh()


@pytest.mark.parametrize("budget", [None, 0.0, 0.2])
def test_recomputing_draws_nothing_again(budget):
    def scenario(wrap):
        x = leaf(8, 8)
        function = (
            (lambda x: checkpoint(noisy, x, use_reentrant=False)) if budget is None else noisy
        )
        wrap(function)(x).sum().backward()
        return x.grad

    with torch._functorch.config.patch(activation_memory_budget=1.0 if budget is None else budget):
        as_in_eager(scenario)


def test_a_size_that_is_a_rounded_float(builds):
    def scenario(wrap):
        function, results = wrap(lambda x: F.interpolate(x, scale_factor=1.7, mode="linear")), []
        for length in (11, 10, 30):  # In floats, 1.7 * 10 and 1.7 * 30 are whole.
            x = leaf(1, 1, length)
            y = function(x)
            results += [y, *torch.autograd.grad(y.square().sum(), x)]
        return results

    as_in_eager(scenario, dynamic=True, strict=True)
    assert len(builds) == 2


def test_an_op_that_checks_its_result():
    fast = compiled(lambda x: torch.linalg.cholesky(x) + 1)
    assert_close(fast(4 * torch.eye(2)), 2 * torch.eye(2) + 1)
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-torch.eye(2))


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: gradient * 3)


def test_a_custom_backward_under_func_grad():
    slope = torch.func.grad(lambda x: StraightThrough.apply(x).sum())
    with pytest.warns(UserWarning, match="backward of StraightThrough"):
        assert compiled(lambda x: slope(x))(randn(2)).tolist() == [3, 3]


def test_an_assignment_to_data():
    def model(x, state):
        state.data = state + x
        return state * 2

    def scenario(wrap):
        function, state = wrap(model), torch.zeros(2)
        return [function(randn(2), state) for _ in range(2)], state

    with pytest.warns(UserWarning, match=r"\.data"):
        as_in_eager(scenario)


def test_a_range_must_name_a_variable():
    def model(x, ids, **more):
        x = x.sin()
        torch._dynamo.graph_break()
        return x + ids + more["mask"]

    x, ids = randn(1), torch.tensor([5])
    with warnings.catch_warnings(action="error", category=UserWarning):
        fast = compiled(model, ranges={"ids": (0, 9), "mask": (0, 1)})
        with pytest.raises(Exception, match="found 5"):
            fast(x, ids, mask=ids.clone())
    with pytest.warns(UserWarning, match="'idz'"):
        compiled(lambda ids: ids + 1, ranges={"idz": (0, 9)})(ids)


@pytest.mark.parametrize("observe", [torch.Tensor.retain_grad, lambda x: x.register_hook(print)])
def test_a_gradient_is_never_seen_in_part(observe):
    def model(x, splits):
        hidden = x.sin()
        if splits:
            torch._dynamo.graph_break()
        return hidden, hidden.exp().sum()

    torch.compiler.reset()
    fast, x = torch.compile(model, backend="stridewise"), torch.randn(3, requires_grad=True)
    hidden, loss = fast(x, splits=False)
    observe(hidden)
    hidden.sum().backward(retain_graph=True)
    with pytest.raises(sw.UnsupportedError, match="graph_break"):
        loss.backward()

    hidden, loss = fast(x, splits=True)
    hidden.retain_grad()
    loss.backward()
    torch.testing.assert_close(hidden.grad, hidden.exp())
