"""State between calls is kept as eager keeps it, or refused by its name and line."""

import copy
import functools
import itertools
import pickle
import random
import threading
import types

import numpy as np
import pytest
import torch
from oracle import assert_close
from torch import nn, randn
from torch.nn.utils import prune

import stridewise as sw


class Model(nn.Module):
    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        for name in buffers:
            self.register_buffer(name, torch.zeros(3))
        self.step = step
        vars(self).update(copy.deepcopy(attributes))

    def forward(self, x):
        return self.step(self, x)


def assigns(self, x):
    self.a = self.a + x
    return self.a * 2


def adds_in_place(self, x):
    self.a += x
    self.b.add_(1)
    return self.a * self.b


def writes_through_data(self, x):
    self.a.data.mul_(0.5).add_(x.data)
    self.b.data[1] += 1
    return self.a + self.b


def swaps(self, x):
    self.a, self.b = self.b + x, self.a
    return self.b


def registers(self, x):
    self.register_buffer("a", self.a.index_put((torch.tensor([1]),), x[:1]))
    return self.a * 1


def keeps_the_argument(self, x):
    change, self.a = x - self.a, x
    return change


def counts_in_a_buffer(self, x):
    self.b += 1
    return x * self.b[0].item()


KEPT = [assigns, adds_in_place, writes_through_data, swaps, registers, keeps_the_argument]
ROUTES = {
    "module": lambda model: model,
    "method": lambda model: model.forward,
    "closure": lambda model: lambda x: model(x),
    "twice": lambda model: nn.Sequential(model, model),
}


def same_steps(fast, ours, theirs, eager, count=3):
    for x in randn(count, 3):
        assert_close(fast(x), eager(x))
        assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("step", "route"),
    [
        *zip(KEPT, itertools.cycle(ROUTES)),
        *((assigns, x) for x in [*ROUTES][1:]),
        (adds_in_place, "twice"),
    ],
)
def test_buffers_behave_as_in_eager(step, route):
    ours, theirs = Model(step, "ab"), Model(step, "ab")
    fast, eager = sw.compile(ROUTES[route](ours), (randn(3),), check=False), ROUTES[route](theirs)
    assert not any(x.any() for x in ours.buffers())
    same_steps(fast, ours, theirs, eager)

    start = randn(3)
    ours.a, theirs.a = mine, yours = start.clone(), start.clone()
    same_steps(fast, ours, theirs, eager)
    assert_close(mine, yours)


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
def test_python_reads_a_written_buffer_anew_on_each_call():
    ours, theirs = Model(counts_in_a_buffer, "b"), Model(counts_in_a_buffer, "b")
    same_steps(sw.compile(ours, (randn(3),)), ours, theirs, theirs)


@pytest.mark.parametrize("step", [assigns, adds_in_place])
def test_modules_that_share_a_buffer(step):
    def make():
        first, second = Model(step, "ab"), Model(step, "ab")
        second.a = first.a
        return nn.Sequential(first, second)

    ours, theirs = make(), make()
    fast = sw.compile(ours, (randn(3),))
    assert ours[0].a is ours[1].a
    same_steps(fast, ours, theirs, theirs)


def test_a_buffer_that_is_shared_no_longer_is_refused():
    model = nn.Sequential(Model(adds_in_place, "ab"), Model(adds_in_place, "ab"))
    model[1].a = model[0].a
    fast = sw.compile(model, (randn(3),))
    model[1].a = torch.zeros(3)
    with pytest.raises(sw.InputError, match=r"'0\.a' was shared"):
        fast(randn(3))


def test_assigned_state_survives_saving_and_pickling(tmp_path):
    model, eager, x = Model(assigns, "a"), Model(assigns, "a"), randn(3)
    fast = sw.compile(model, (x,))
    fast(x), eager(x)
    fast.save(tmp_path / "model.sw")
    loaded, (twin, unpickled) = (
        sw.load(tmp_path / "model.sw"),
        pickle.loads(pickle.dumps((model, fast))),
    )
    for _ in range(2):
        assert_close([loaded(x), unpickled(x)], [eager(x)] * 2)
    assert_close((twin.a, model.a), (eager.a, x))


def counts(self, x):
    self.calls += 1
    return x * 2 if self.calls > 100 else x + 0


def starts_as_none(self, x):
    self.last = x if self.last is None else self.last + x
    return self.last * 1


def remembers_the_first(self, x):
    if self.last is None:
        self.last = x.mean()
    return x - self.last


def fills_a_lazy_tensor(self, x):
    if self.last is None:
        self.last = torch.zeros(3)
    self.last[0] += 1
    return x + self.last


def keeps_its_noise(self, x):
    if self.last is None:
        self.last = torch.rand(3)
    return x + self.last


def has_a_first_time(self, x):
    was_called, self.flag = self.flag, True
    return x + 1 if was_called else x - 1


def has_a_history(self, x):
    self.history.append(0)
    return x + (len(self.history) > 5)


def counts_in_a_dict(self, x):
    self.table["n"] = self.table.get("n", 0) + 1
    return x + 0


def counts_in_an_object(self, x):
    self.record.n += 1
    return x + self.record.n


def counts_in_an_array(self, x):
    self.array += 1
    return x + float(self.array[0])


def grows_a_buffer(self, x):
    self.a = torch.cat([self.a, x])
    return self.a.sum()


def has_a_generator(self, x):
    return x + self.generator.normal()


def advances(self, x):
    return x + next(self.ticks)


def jitters(self, x):
    return x if random.random() < 2 else -x


def draws_from_numpy(self, x):
    return x + np.random.rand()


def cycles(self, x):
    return x + next(self.wheel)


CALLS = 0


def counts_globally(self, x):
    global CALLS
    CALLS += 1
    return x + CALLS


REFUSED = {
    counts: ("calls", 1),
    starts_as_none: ("last", 1),
    remembers_the_first: ("last", 2),
    fills_a_lazy_tensor: ("last", 2),
    keeps_its_noise: ("last", 2),
    has_a_first_time: ("flag", 1),
    has_a_history: ("history", 1),
    counts_in_a_dict: ("table", 1),
    counts_in_an_object: ("record.n", 1),
    counts_in_an_array: ("array", 1),
    grows_a_buffer: ("a", 1),
    has_a_generator: ("generator", 1),
    advances: ("ticks", 1),
    cycles: ("wheel", 1),
    jitters: ("random.random", 1),
    draws_from_numpy: ("numpy.random.rand", 1),
    counts_globally: ("CALLS", 2),
}


def stateful(step):
    record, generator = types.SimpleNamespace(n=0), np.random.default_rng(0)
    return Model(
        step,
        "a",
        **{"calls": 0, "last": None, "flag": False, "history": [], "table": {}},
        **{"record": record, "array": np.zeros(1), "generator": generator},
    )


@pytest.mark.parametrize("step", REFUSED)
def test_state_in_python_is_refused_by_name_and_line(step):
    model, (name, line) = stateful(step), REFUSED[step]
    model.ticks, model.wheel = itertools.count(), itertools.cycle([1, 1, 1, 2])
    before = random.getstate()
    place = rf"'{name}.* at .*test_state\.py:{step.__code__.co_firstlineno + line}\b"

    with pytest.raises(sw.UnsupportedError, match=place):
        sw.compile(model, (randn(3),), check=False)

    del model.ticks, model.wheel
    assert repr(vars(model) | {"generator": 0}) == repr(vars(stateful(step)) | {"generator": 0})
    assert model.generator.normal() == np.random.default_rng(0).normal()
    assert (CALLS, random.getstate()) == (0, before)


def seeds(x):
    torch.manual_seed(0)
    return x + torch.rand(3)


def seeds_for_a_moment(x):
    with torch.random.fork_rng():
        torch.random.manual_seed(1)
        return x + torch.rand(3)


@pytest.mark.parametrize("model", [seeds, seeds_for_a_moment])
def test_a_seed_is_refused(model):
    x, before = randn(3), torch.get_rng_state()
    with pytest.raises(sw.UnsupportedError, match=r"seed.*test_state\.py:\d+"):
        sw.compile(model, (x,), check=False)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_write_to_a_tensor_that_is_no_buffer_is_refused_by_name():
    total = torch.zeros(3)
    with pytest.raises(sw.UnsupportedError, match=r"writes to 'total' in add_ at .*buffer"):
        sw.compile(lambda x: x + total.add_(1), (randn(3),))
    assert not total.any()


@functools.cache
def ramp(count):
    return torch.arange(count) * 0.5


RAMPS = {}


def notes_its_result(self, x):
    self.last = x.exp()
    return self.last + 1


def fills_a_cache(self, x):
    if self.last is None:
        self.last = x.new_ones(3, 3).triu_()
    if 3 not in RAMPS:
        RAMPS[3] = ramp(3) + self.a
    return x @ self.last + RAMPS[3]


def keeps_a_log(self, x):
    self.history.append(x * 2)
    return x + 1


def keeps_logs_by_name(self, x):
    self.table.setdefault("first", []).append(x * 2)
    return x + 1


def has_a_workspace(self, x):
    if self.last is None:
        self.last = torch.zeros(5)
    self.last[1:4] = x
    return self.last.cumsum(0)


def drops_layers_in_training(self, x):
    for _ in range(2):
        chance = np.random.random()
        if self.flag and chance < 0.1:
            continue
        x = x * 2
    return x


HARMLESS = [
    notes_its_result,
    fills_a_cache,
    keeps_a_log,
    keeps_logs_by_name,
    has_a_workspace,
    drops_layers_in_training,
]


def test_a_draw_that_only_rarely_matters_is_refused():
    model = stateful(drops_layers_in_training)
    model.flag = True
    with pytest.raises(sw.UnsupportedError, match="draws random numbers"):
        sw.compile(model, (randn(3),), check=False)


def test_a_generator_that_is_made_for_each_call_is_refused():
    with pytest.raises(sw.UnsupportedError, match=r"'default_rng' at .*test_state"):
        sw.compile(lambda x: x + np.random.default_rng().random(), (randn(3),), check=False)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_hooks_that_recompute_a_weight():
    model = nn.Sequential(
        prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
        nn.utils.weight_norm(nn.Linear(4, 20)),
    )
    x = randn(2, 4)
    assert_close(sw.compile(model, (x,))(x), model(x))


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
def test_a_recurrent_layer_keeps_its_dropout():
    model, x = nn.GRU(4, 4, num_layers=2, dropout=0.5), randn(3, 2, 4)
    results = []
    for function in (sw.compile(model, (x,), check=False), model):
        torch.manual_seed(1)
        results.append(function(x))
    assert_close(*results)


@pytest.mark.parametrize("step", HARMLESS)
@pytest.mark.parametrize("check", [False, True])
def test_notes_logs_and_caches_are_harmless_and_keep_no_fake(step, check):
    model, x, seen = stateful(step), randn(3), {}
    model.register_forward_hook(lambda _, args, result: seen.update(result=result))

    fast = sw.compile(model, (randn(3),), check=check)

    assert (model.last, model.history, seen) == (None, [], {})
    assert type(model(x)) is torch.Tensor
    assert_close(fast(x), model(x))


def test_a_thread_runs_the_model_undisturbed():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.GRU(16, 16)).eval()
    x, done, results = randn(4, 16), threading.Event(), []
    expected = model(x)

    def serve():
        while not done.wait(0.002):
            results.append(model(x))

    server = threading.Thread(target=serve)
    server.start()
    try:
        fast = sw.compile(model, (x,))
        assert server.is_alive()
    finally:
        done.set()
        server.join()
    assert results
    assert_close([*results, fast(x)], [expected] * (len(results) + 1))


def test_an_assertion_with_no_message_survives_a_write():
    def model(x, count):
        torch._assert_async((x > 0).all())
        count += 1
        return x + 1

    compiled = sw.compile(model, (torch.ones(2), torch.zeros(1)))
    with pytest.raises(sw.InputError, match="An assertion in the model failed"):
        compiled(-torch.ones(2), torch.zeros(1))
