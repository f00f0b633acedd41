"""Modules: several entry points over one store of weights and one state."""

import copy
import pickle
import platform
import random
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import stridewise as sw
from stridewise.cli import main

WIDTH, CAPACITY = 128, 24
ROWS = 4096
"""State with this many rows of 8 is too large to be updated through a copy."""


class Decoder(nn.Module):
    """One layer of attention over a cache. `pool` only reads the state, and `reset` only writes."""

    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, 5 * WIDTH)
        self.register_buffer("cache", torch.zeros(CAPACITY, WIDTH))
        self.register_buffer("length", torch.zeros((), dtype=torch.long))

    def prefill(self, x):
        queries, keys = self.project(x).chunk(2, -1)
        positions = self.length + torch.arange(x.shape[0])
        self.cache.index_copy_(0, positions, keys)
        self.length += x.shape[0]
        is_visible = torch.arange(CAPACITY) <= positions[:, None]
        scores = (queries @ self.cache.T).masked_fill(~is_visible, -torch.inf)
        return self.out(scores.softmax(-1) @ self.cache)

    def step(self, token):
        return self.prefill(token[None])[0]

    def pool(self, *, scale):
        return self.cache.sum(0) / self.length * scale

    def reset(self):
        self.cache.zero_()
        self.length.zero_()


def decoder(**options):
    torch.manual_seed(0)
    model = Decoder().eval().requires_grad_(False)
    module = sw.compile_module(
        model,
        {"prefill": (torch.randn(5, WIDTH),), "step": (torch.randn(WIDTH),), "reset": ()},
        {"pool": {"scale": torch.ones(1)}},
        dynamic_shapes={"prefill": [{0: Dim("tokens", max=CAPACITY)}]},
        state=["cache", "len*"],
        **options,
    )
    return model, module


def conversation(model):
    tokens = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(1))
    results = [model.prefill(tokens[:7]), model.step(tokens[7]), model.pool(scale=torch.ones(1))]
    model.reset()
    return [*results, model.step(tokens[8]), model.prefill(tokens[9:])]


def pieces(entry):
    """The addresses and sizes of the large packed weights."""
    packed = (x.data for part in entry.executable.walk() for x in part.weights)
    return {(x.ctypes.data, x.nbytes) for x in packed if x.nbytes >= 1 << 14}


@pytest.fixture(scope="module")
def built():
    return decoder()


@pytest.fixture
def fresh(built):
    built[0].reset()
    return built


def test_the_entry_points_share_the_models_state(fresh):
    model, module = fresh
    eager, address = copy.deepcopy(model), model.cache.data_ptr()
    torch.testing.assert_close(conversation(module), conversation(eager))
    torch.testing.assert_close(dict(module.state), dict(eager.named_buffers()))
    assert module.state["cache"] is model.cache and model.cache.data_ptr() == address
    assert all(x.report.error is not None for x in module.entries.values())


def test_compiling_leaves_the_state_alone():
    model, _ = decoder()
    assert model.length == 0 and not model.cache.any()


def test_a_step_allocates_no_copy_of_the_cache(fresh):
    (part,) = fresh[1].step.executable.parts
    assert "cache" in [fresh[1].step.inputs[i].name for _, i in part.run.plan.in_place]


def test_a_write_past_the_end_is_an_error_that_changes_nothing(fresh):
    model, module = fresh
    model.length += CAPACITY
    with pytest.raises(IndexError):
        module.step(torch.ones(WIDTH))
    assert model.length == CAPACITY and not model.cache.any()


@pytest.mark.parametrize("target", ["cpu", "cpu:haswell", "cpu:skylake-avx512"])
@pytest.mark.parametrize("weights", [None, "int8", "float8_e4m3fn"])
def test_one_row_and_many_read_the_same_packed_weights(target, weights):
    _, module = decoder(target=target, weights=weights, check=False)
    assert len(pieces(module.step)) == 2 and pieces(module.step) == pieces(module.prefill)


@pytest.mark.parametrize("how", ["file", "another chip", "pickle"])
def test_a_stored_module_has_one_copy_of_the_weights_and_of_the_state(fresh, how, tmp_path):
    model, module = fresh
    module.step(torch.ones(WIDTH))
    if how == "pickle":
        size, loaded = len(content := pickle.dumps(module)), pickle.loads(content)
    else:
        module.save(path := tmp_path / "module.sw")
        baseline = "cpu:x86-64" if platform.machine() == "x86_64" else "cpu:cortex-a72"
        size, loaded = (
            path.stat().st_size,
            sw.load(path, target=None if how == "file" else baseline),
        )
    assert size < 1.5 * sum(x.nbytes for x in model.parameters())
    assert pieces(loaded.step) == pieces(loaded.prefill)
    assert loaded.state["length"] == 1
    torch.testing.assert_close(conversation(loaded), conversation(copy.deepcopy(model)))
    assert model.length == 1


def test_a_saved_module_runs_without_torch(fresh, tmp_path):
    model, module = fresh
    module.save(tmp_path / "module.sw")
    script = f"""
import sys, numpy as np, stridewise as sw
sys.modules["torch"] = None
module = sw.load("module.sw", threads=1)
module.prefill(np.ones((3, {WIDTH}), "float32"))
module.reset()
module.step(np.ones({WIDTH}, "float32"))
np.save("pooled.npy", module.pool(scale=np.ones(1, "float32")))
assert module.threads == 1 and "stridewise.compiler.pipeline" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    model.step(torch.ones(WIDTH))
    expected = model.pool(scale=torch.ones(1))
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "pooled.npy")), expected)


def test_commands_say_that_a_file_holds_a_module(fresh, tmp_path, capsys):
    fresh[1].save(tmp_path / "module.sw")
    assert main(["bench", str(tmp_path / "module.sw")]) != 0
    assert "several entry points" in capsys.readouterr().err


class Pair(nn.Module):
    """`write` is the function that a test gives, and `read` reads all that it may write."""

    def __init__(self, write):
        super().__init__()
        self.register_buffer("total", torch.zeros(ROWS, 8))
        self.register_buffer("late", None)
        self.kept, self.log, self.count, self._write = torch.zeros(8), [], 0, write

    def write(self, x):
        self._write(self, x)
        return x + 1

    def read(self, x):
        late = 0 if self.late is None else self.late
        return self.total + x + self.kept + len(self.log) + self.count + late


def pair(write, state="total", **options):
    model, x = Pair(write), torch.ones(8)
    examples = {"write": (x,), "read": (x,)}
    return model, sw.compile_module(model, examples, state=state, check=False, **options)


def by_index(m, x):
    m.total[torch.tensor([1])] = x


def by_slice(m, x):
    m.total[1] = x


def within_a_view(m, x):
    m.total[1, torch.tensor([2])] = x[0]


def by_rows(m, x):
    m.total[-7::3, 2:] = x[:6]


def within_a_slice(m, x):
    m.total[5:9].index_add_(0, torch.tensor([3, 3]), x.expand(2, 8))


def adding_to_old_rows(m, x):
    m.total[torch.tensor([1, 2])] += x


def shifting(m, x):
    m.total[:-1] = m.total[1:].clone()
    m.total[-1] = x


def by_mask(m, x):
    m.total[m.total < x] = 3


def after_clearing(m, x):
    m.total.zero_()
    m.total[1] = x


def before_a_fallback(m, x):
    m.total.index_copy_(0, torch.tensor([1]), x[None] + torch.linalg.det(x.expand(8, 8)))


@pytest.mark.parametrize(
    "write",
    [
        by_index,
        by_slice,
        by_rows,
        within_a_view,
        within_a_slice,
        shifting,
        by_mask,
        after_clearing,
        lambda m, x: m.total.add_(x),
        lambda m, x: m.total.view(-1).copy_(x.repeat(ROWS)),
        lambda m, x: m.total.index_add_(0, torch.tensor([0, 0]), x.expand(2, 8)),
        lambda m, x: m.total.scatter_(0, x[None].long(), x[None]),
    ],
)
def test_a_reader_sees_each_write(write):
    (_, module), eager, x = pair(write), Pair(write), torch.ones(8)
    for model in (module, eager, module, eager):
        model.write(x)
    torch.testing.assert_close(module.read(x), eager.read(x))


@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (adding_to_old_rows, r"'total' would be copied whole for .*test_modules.py:\d+"),
        (before_a_fallback, "'total' would be copied whole"),
        (lambda m, x: setattr(m, "total", m.total + x), "assigns a new tensor to the state"),
        (lambda m, x: setattr(m, "kept", x * 2), "'write' changes 'kept' in Python, and 'read'"),
        (lambda m, x: setattr(m, "late", x * 2), "changes 'late' in Python"),
        (lambda m, x: setattr(m, "count", 1), "changes 'count' in Python"),
        (lambda m, x: m.log.append(1), "changes 'log' in Python"),
    ],
)
def test_state_that_is_not_updated_in_place_is_refused(write, message):
    with pytest.raises(sw.UnsupportedError, match=message):
        pair(write)


@pytest.mark.parametrize("write", [adding_to_old_rows, before_a_fallback])
@pytest.mark.filterwarnings("ignore:Stridewise cannot compile")
def test_small_state_may_be_written_in_any_way(write, monkeypatch):
    monkeypatch.setitem(globals(), "ROWS", 4)
    test_a_reader_sees_each_write(write)


class Layers(nn.Module):
    """A cache for all layers in one tensor, written by slices and then by position."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 3, 512, 8))
        self.register_buffer("length", torch.zeros(1, dtype=torch.long))
        self.register_buffer("table", torch.randn(5))

    def prefill(self, x):
        for layer in range(2):
            self.cache[layer, :, : x.shape[1]] = x
            x = x + self.cache[layer].sum(1, keepdim=True)
        self.length.fill_(x.shape[1])
        return x

    def step(self, x, token):
        for layer in range(2):
            self.cache[layer].index_copy_(1, self.length, x)
            x = x + self.cache[layer].sum(1, keepdim=True)
        self.length += 1
        return x * self.table[token]


def test_slices_of_a_stacked_cache_are_written_in_place_or_after_an_error_not_at_all():
    model, x, token = Layers(), torch.randn(3, 7, 8), torch.tensor([2])
    eager = copy.deepcopy(model)
    module = sw.compile_module(
        model,
        {"prefill": (x,), "step": (x[:, :1], token)},
        dynamic_shapes={"prefill": [{1: Dim("tokens", max=512)}]},
        state=["cache", "length"],
    )
    assert all(x.signature.in_place for x in module.entries.values())
    for length in (7, 1, 4):
        torch.testing.assert_close(module.prefill(x[:, :length]), eager.prefill(x[:, :length]))
        torch.testing.assert_close(module.step(x[:, :1], token), eager.step(x[:, :1], token))
        with pytest.raises(IndexError):
            module.step(x[:, :1], token + 5)
        torch.testing.assert_close(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("rows", [4, ROWS])
def test_a_slice_may_have_a_dynamic_step(rows):
    class Stepping(nn.Module):
        def forward(self, x):
            self.total[1 :: x.shape[0]] = x.sum()

    model = Stepping()
    model.register_buffer("total", torch.zeros(rows * 4, 8))
    eager, shapes = copy.deepcopy(model), {"forward": [{0: Dim.AUTO}]}
    module = sw.compile_module(
        model, {"forward": (torch.ones(5),)}, state="*", dynamic_shapes=shapes
    )
    for step in (5, 3, 7):
        module(torch.ones(step))
        eager(torch.ones(step))
        torch.testing.assert_close(model.total, eager.total)


class Configured(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(), nn.Dropout())
        self.normed = nn.utils.weight_norm(nn.Linear(2, 2))
        self.written = self.read_as = {"scale": 1}
        self.last, self._change = None, change

    def write(self, x):
        self._change(self)
        self.last = self.normed(x)
        return self.last

    def read(self, x):
        return self.normed(self.layers(x)) * self.read_as["scale"]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: m.layers[2].train(), "layers.2.training"),
        (lambda m: setattr(m.layers[1], "negative_slope", 0.5), "layers.1.negative_slope"),
        (lambda m: setattr(m.layers[0], "bias", None), "layers.0.bias"),
        (lambda m: m.layers.append(nn.ReLU()), "layers.3"),
        (lambda m: m.written.update(scale=2), r"\w+\['scale'\]"),
    ],
)
def test_a_setting_that_a_peer_reads_without_naming_it_is_refused(change, name):
    examples = dict.fromkeys(["write", "read"], (torch.ones(2),))
    with pytest.raises(sw.UnsupportedError, match=f"'write' changes '{name}' in Python"):
        sw.compile_module(Configured(change).eval(), examples, check=False)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_change_that_no_peer_reads_is_allowed():
    model, x = Configured(lambda _: None).eval(), torch.ones(2)
    module = sw.compile_module(model, {"write": (x,), "read": (x,)})
    torch.testing.assert_close([module.write(x), module.read(x)], [model.write(x), model.read(x)])


def test_a_peer_that_lists_attributes_may_read_any():
    class Listing(Pair):
        def read(self, x):
            return x * sum(vars(self.kept).values())

    model, x = Listing(lambda m, _: setattr(m.kept, "scale", 2)), torch.ones(8)
    model.kept = types.SimpleNamespace(scale=1)
    with pytest.raises(sw.UnsupportedError, match=r"changes 'kept\.scale' in Python"):
        sw.compile_module(model, {"write": (x,), "read": (x,)}, check=False)


@pytest.mark.parametrize("name", ["late", "kept"])
def test_state_that_is_aliased_through_numpy_is_refused(name):
    model = Pair(by_index)
    view = model.total.numpy()[1]
    setattr(model, name, torch.from_numpy(view) if name == "late" else view)
    with pytest.raises(sw.UnsupportedError, match="shares memory with the state"):
        sw.compile_module(model, {"read": (torch.ones(8),)}, state="*", check=False)


def test_a_range_applies_to_the_methods_that_take_its_argument():
    model, x, token = Layers(), torch.ones(3, 1, 8), torch.tensor([2])
    examples = {"prefill": (x,), "step": (x, token)}
    module = sw.compile_module(model, examples, state=["cache", "len*"], ranges={"token": (0, 2)})
    with pytest.raises(sw.InputError, match="token"):
        module.step(x, token + 1)


def test_a_module_is_no_tosa_file(fresh, tmp_path):
    with pytest.raises(sw.InputError, match="holds one function"):
        fresh[1].save(tmp_path / "module.tosa")


def test_a_written_buffer_must_be_declared():
    with pytest.raises(sw.UnsupportedError, match="'write' writes to 'total', which is not decl"):
        pair(by_index, state=())


def test_a_target_that_would_copy_the_state_refuses_it_also_on_loading(tmp_path):
    with pytest.raises(sw.UnsupportedError, match="would be copied whole"):
        pair(by_index, target="tosa")
    pair(by_index)[1].save(tmp_path / "module.sw")
    with pytest.raises(sw.UnsupportedError, match="would be copied whole"):
        sw.load(tmp_path / "module.sw", target="tosa")


def test_a_view_of_the_state_is_not_frozen():
    model = Pair(by_index)
    model.kept = model.total[1]
    with pytest.raises(sw.UnsupportedError, match="shares memory"):
        sw.compile_module(model, {"read": (torch.ones(8),)}, state="total", check=False)


def test_a_variant_for_other_strides_reads_the_live_state():
    class Strided(Pair):
        def read(self, x):
            return self.total + x.stride(0)

    model, x = Strided(by_index), torch.ones(16)
    module = sw.compile_module(model, {"write": (x[:8],), "read": (x[:8],)}, state="total")
    module.read(x[::2])
    module.write(x[:8])
    torch.testing.assert_close(module.read(x[::2]), model.read(x[::2]))


def test_forward_runs_its_hooks_and_makes_the_module_callable():
    model, x = nn.Linear(3, 3), torch.ones(3)
    model.register_forward_hook(lambda _, __, y: y * 2)
    torch.testing.assert_close(sw.compile_module(model, {"forward": (x,)})(x), model(x))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((torch.ones(8),), {}, "by the names of the methods"),
        ({}, {}, "by the names of the methods"),
        ({"raed": ()}, {}, "no method 'raed'"),
        ({"total": ()}, {}, "no method 'total'"),
        ({"read": (torch.ones(8),)}, {"dynamic_shapes": {"x": {}}}, "no method 'x'. Give args"),
        ({"read": (torch.ones(8),)}, {"ranges": {"i": (0, 1)}}, "'i', which no method takes"),
        ({"save": ()}, {}, "has its own 'save'"),
        ({"read": torch.ones(8)}, {}, "must be a tuple"),
        ({"read": (torch.ones(8),)}, {"state": ["totl"]}, "'totl', which names no buffer"),
        ({"read": (torch.ones(8),)}, {"wieghts": "int8"}, "Unknown options"),
    ],
)
def test_bad_arguments_are_named(args, options, message):
    with pytest.raises(sw.InputError, match=message):
        sw.compile_module(Pair(by_index), args, **options)


def test_an_unknown_entry_point_lists_the_others(fresh):
    with pytest.raises(AttributeError, match=r"no 'stpe'.*'prefill', 'step'"):
        fresh[1].stpe()


def random_write(draw):
    """A write to a part of a tensor of 6 x 7 x 512, through up to two views."""

    def window(size):
        start, stop = sorted(draw.sample(range(size + 1), 2))
        return slice(draw.choice([start, start - size]), stop, draw.choice([1, 1, 2, 3]))

    first = draw.choice([draw.randrange(-6, 6), slice(draw.randrange(6), None, 6)])
    second = (..., draw.choice([draw.randrange(-7, 7), window(7), slice(None)]), window(512))
    how = draw.choice(["fill_", "copy_", "index_fill_", "index_add_", "index_put_"])
    last = draw.choice([0, -1])

    def write(total, x):
        view = total[first][second]
        index = torch.tensor([view.shape[last] - 1, 0])
        rows = (x + torch.arange(view.numel()).view(view.shape)).index_select(last, index)
        arguments = {
            "fill_": (x,),
            "copy_": (x + torch.arange(view.shape[-1]),),
            "index_fill_": (last, index, x),
            "index_add_": (last, index, rows),
            "index_put_": ((torch.tensor([-1]),), x),
        }
        getattr(view, how)(*arguments[how])

    return write


@pytest.mark.parametrize("seed", range(8))
def test_random_writes_through_views_are_in_place(seed):
    draw = random.Random(seed)
    writes = [random_write(draw) for _ in range(2)]

    class Writer(nn.Module):
        def forward(self, x):
            for write in writes:
                write(self.total, x)
            return self.total.sum(-1)

    model, x = Writer(), torch.tensor(3.0)
    model.register_buffer("total", torch.randint(9, (6, 7, 512)).float())
    eager = copy.deepcopy(model)
    module = sw.compile_module(model, {"forward": (x,)}, state="total", check=False)
    assert module.forward.signature.in_place
    for scale in (1, 2):
        torch.testing.assert_close(module(x * scale), eager(x * scale))
        torch.testing.assert_close(model.total, eager.total)
