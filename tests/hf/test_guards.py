"""A set of guards that compares fields in memory notices whatever its probes would."""

import collections

import pytest
import torch

from stridewise.hf.guards import Guard, GuardSet
from stridewise.hf.weight_guards import is_marked, layout_guards, mark
from stridewise.torch_private import dict_version
from stridewise.torch_private.fields import dict_address, fields_of

TENSOR_CHANGES = {
    "storage": lambda x: setattr(x, "data", x.clone()),
    "sizes": lambda x: setattr(x, "data", x.data[..., :1]),
    "strides": lambda x: x.transpose_(0, -1),
    "rank": lambda x: x.unsqueeze_(-1),
    "offset": lambda x: x.as_strided_(x.shape, x.stride(), 0),
    "dtype": lambda x: setattr(x, "data", x.view(torch.int32)),
    "sign": lambda x: setattr(x, "data", torch._neg_view(x)),
    "swap": lambda x: torch.utils.swap_tensors(x, x.clone()),
}


@pytest.mark.parametrize("rank", [2, 5, 6])
@pytest.mark.parametrize("change", TENSOR_CHANGES)
def test_a_change_of_layout_is_noticed(change, rank):
    tensor = torch.zeros(2, *[3] * rank)[1].detach()
    guards = GuardSet(layout_guards(tensor))
    assert guards.hold()
    TENSOR_CHANGES[change](tensor)
    assert not guards.hold() and not guards.hold()


@pytest.mark.parametrize("write", [torch.Tensor.numpy, lambda x: x.data[1:].zero_()])
def test_a_cleared_mark_is_noticed(write):
    mark(tensor := torch.ones(4))
    guards = GuardSet([Guard.of(is_marked, tensor)])
    assert fields_of(is_marked, tensor), "this release of torch lays out its tensors differently"
    for _ in range(2):
        assert guards.hold()
        write(tensor)
        assert not guards.hold()
        mark(tensor)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
@pytest.mark.parametrize(("probe", "key"), [(len, "new"), (dict_version, "old")])
def test_a_change_to_a_dict_is_noticed(kind, probe, key):
    guards = GuardSet([Guard.of(probe, table := kind(old=1))])
    assert guards.hold()
    table[key] = 2
    assert not guards.hold()


def test_a_replaced_namespace_is_noticed():
    layer = torch.nn.ReLU()
    old, guards = vars(layer), GuardSet([Guard.of(dict_address, layer)])
    assert guards.hold()
    layer.__dict__ = dict(old)
    assert not guards.hold()


def test_a_change_of_class_is_noticed_even_if_it_came_before_the_set_was_made():
    guard = Guard.of(type, layer := torch.nn.ReLU())
    earlier = GuardSet([guard])
    layer.__class__ = torch.nn.Tanh
    assert not earlier.hold() and not GuardSet([guard]).hold()
