"""Every route to a model's weights and settings is noticed, and looking at them is no change."""

import copy
import ctypes
import dataclasses
import functools
import gc
import pickle
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from stridewise.hf.attribute_guards import AttributeGuard, recording_reads
from stridewise.hf.weight_guards import WeightGuard, mark_weights

ALIASES = {
    "data": lambda w: w.data,
    "detach": lambda w: w.detach(),
    "view": lambda w: w.view(-1).data,
    "function": lambda w: torch.transpose(w, 0, 1).data,
    "parameter": lambda w: nn.Parameter(w).data,
    "numpy": lambda w: w.detach().numpy(),
    "numpy and back": lambda w: torch.from_numpy(np.asarray(w.data)),
    "storage": lambda w: w.untyped_storage(),
    "dlpack": lambda w: np.from_dlpack(w.detach()),
    "numpy of a buffer": lambda w: w.requires_grad_(False).numpy(),
    "dlpack of a buffer": lambda w: np.from_dlpack(w.requires_grad_(False)),
}
POINTERS = {"address": lambda w: (ctypes.c_float * 1).from_address(w.data_ptr())}


class Watched(WeightGuard):
    def __init__(self, tensors):
        self.tensors = {id(x): x for x in tensors}
        super().__init__(self.tensors)

    def written(self):
        return super().written(self.tensors)


def weight():
    return nn.Parameter(torch.randn(4, 4))


@pytest.mark.parametrize("route", ALIASES | POINTERS)
def test_a_write_through_a_passing_alias(route):
    w, other = weight(), weight()
    contents = Watched([w, other])
    for value in (7, 8):
        (ALIASES | POINTERS)[route](w)[0] = value
        assert contents.written() == {id(w)}
        assert not contents.written() and not contents.unmarked_bytes


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("route", ALIASES)
def test_writes_through_an_alias_that_is_kept(route, is_early):
    w, take = weight(), ALIASES[route]
    alias = take(w) if is_early else None
    contents = Watched([w])
    alias = alias if is_early else take(w)
    for value in (7, 8, 9):
        assert not contents.written()
        alias[0] = value
        assert contents.written() == {id(w)}
    del alias
    assert not contents.written() and not contents.unmarked_bytes


@pytest.mark.parametrize(
    "other", [lambda w, bank: bank[1], lambda w, bank: w.data.t(), lambda w, bank: w.data[:2]]
)
def test_data_that_is_assigned_from_watched_memory(other):
    w, bank = weight(), torch.randn(2, 4, 4)
    w.data = bank[0]
    contents = Watched([w, bank])
    w.data = other(w, bank)
    assert contents.written() == {id(w)}


def test_memory_that_is_not_pytorchs_own():
    array, shared = np.zeros(3, "f4"), torch.zeros(3).share_memory_()
    borrowed, raw = torch.from_numpy(array), (ctypes.c_float * 1).from_address(shared.data_ptr())
    contents = Watched(
        [borrowed, shared, torch.eye(2).to_sparse(), torch.ones(1, device="meta"), torch.ones(0)]
    )
    assert not contents.written()
    array[1] = raw[0] = 1  # As another process would.
    assert contents.written() == {id(borrowed), id(shared)}


def test_the_views_that_autograd_keeps_cost_nothing():
    layer, positions = nn.Linear(2, 2), torch.arange(4).expand(1, -1)
    result = layer(layer(torch.ones(2)))
    assert not Watched([*layer.parameters(), positions]).unmarked_bytes
    result.sum().backward()


def test_two_models_that_share_a_weight_both_see_a_write():
    w = weight()
    first, second = Watched([w]), Watched([w])
    w.data[0, 0] = 5
    assert first.written() == second.written() == {id(w)}


def test_reading_a_model_changes_nothing_and_costs_nothing_later(tmp_path):
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=12, num_hidden_layers=1, intermediate_size=4
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    model = transformers.BertModel.from_pretrained(tmp_path)
    mark_weights(model)
    contents, kept = Watched(model.parameters()), model.state_dict()
    assert not contents.unmarked_bytes

    result = model.to("cpu")(torch.tensor([[1, 2]]))
    result.pooler_output.sum().backward()
    copy.deepcopy(model)
    assert not contents.written() and not contents.unmarked_bytes

    del kept, result
    pickle.dumps(model), model.save_pretrained(tmp_path / "again")
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    gc.collect()
    assert not contents.written() and not contents.unmarked_bytes


SCALE = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    shift: float = 0.0


class Layer(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.inner, self.slotted, self.array = nn.Linear(2, 2), Slotted(), np.zeros(2, "f4")
        self.table, self.active = {"a": [0.0]}, []
        self.options, self.zero = types.SimpleNamespace(power=1), 0.0
        self.config = transformers.GPT2Config()
        self.register_buffer("mask", None)

    def forward(self, x):
        x = self.inner(x) * SCALE * type(self).gain + self.slotted.shift + self.array[0]
        x = x**self.options.power + self.table["a"][0] + len(self.active) + self.zero
        x = x if self.mask is None else x * self.mask
        return x * self.config.hidden_size * getattr(self, "opt" + str(1), 1)


def snapshot(model):
    names = set()
    with recording_reads(names):
        model(torch.ones(2))
    return AttributeGuard(model, None, names)


CHANGES = {
    "a number": lambda x, patch: patch.setattr(x, "zero", -0.0),
    "past __setattr__": lambda x, patch: patch.setitem(vars(x), "zero", 1.0),
    "a new attribute": lambda x, patch: patch.setattr(x, "opt1", 2, raising=False),
    "a nested dict": lambda x, patch: patch.setitem(x.table, "a", [1.0]),
    "a nested list": lambda x, patch: x.table["a"].__setitem__(0, 1.0),
    "an empty list": lambda x, patch: x.active.append("a"),
    "an array": lambda x, patch: x.array.fill(1),
    "a namespace": lambda x, patch: patch.setattr(x.options, "power", 2),
    "a slot": lambda x, patch: patch.setattr(x.slotted, "shift", 2),
    "an alias in the config": lambda x, patch: patch.setattr(x.config, "n_embd", 2),
    "a buffer": lambda x, patch: patch.setattr(x, "mask", torch.ones(2)),
    "a parameter": lambda x, patch: patch.setitem(x.inner._parameters, "bias", None),
    "a submodule": lambda x, patch: patch.setattr(x, "inner", nn.Identity()),
    "the mode": lambda x, patch: x.inner.eval(),
    "a hook": lambda x, patch: x.inner.register_forward_pre_hook(lambda *_: None),
    "a forward": lambda x, patch: patch.setattr(x.inner, "forward", torch.neg),
    "a class": lambda x, patch: setattr(x.inner, "__class__", nn.Identity),
    "a class's forward": lambda x, patch: patch.setattr(nn.Linear, "forward", nn.Identity.forward),
    "a class's number": lambda x, patch: patch.setattr(Layer, "gain", 2.0),
    "a global": lambda x, patch: patch.setitem(globals(), "SCALE", 2.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_setting(change, monkeypatch):
    model = nn.Sequential(Layer())
    attributes = snapshot(model)
    assert attributes.are_current()
    CHANGES[change](model[0], monkeypatch)
    assert not attributes.are_current() and not attributes.are_current()


def test_what_a_replaced_forward_closes_over():
    model, scale, shifts = nn.Sequential(Layer()), 1, {"now": 0}
    model[0].forward = functools.partial(lambda x, more: x * scale + more["now"], more=shifts)
    attributes = snapshot(model)
    scale = 2
    assert not attributes.are_current()
    scale = 1
    assert attributes.are_current()
    shifts["now"] = 1
    assert not attributes.are_current()


def test_what_is_no_change(monkeypatch):
    model = nn.Sequential(Layer())
    attributes, layer = snapshot(model), model[0]
    layer.note = model.note = layer.config.note = "never read"
    monkeypatch.setitem(globals(), "power", "a global that has an attribute's name")
    layer.table = {"a": [0.0]}
    layer.inner.register_forward_hook(print).remove()
    model.register_forward_hook(print)
    model.eval().train().to("cpu")
    pickle.dumps(layer)
    assert attributes.are_current()
    layer.table["a"].append(1.0)
    assert not attributes.are_current()
