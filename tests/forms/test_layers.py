"""The launches of one layer, repeated, are those that compiling every layer gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import stridewise as sw
from stridewise.compiler import pipeline
from stridewise.passes.nests.layers import repeat_layers
from stridewise.passes.program.layers import find_layers
from stridewise.support import debug_hooks
from stridewise.support.contexts import setting
from stridewise.targets.families import find_target
from stridewise.targets.options import PassOptions

DEPTH = 9


class Stack(nn.Module):
    """`step` takes a layer's two products, the main tensor, one beside it, and the argument."""

    def __init__(self, step, end=lambda x, side, seen: x + side):
        super().__init__()
        self.step, self.end = step, end
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(6, 6) for _ in "ab") for _ in range(DEPTH)
        )

    def forward(self, first):
        x, side, seen = first, first, []
        for a, b in self.layers:
            x, side = self.step(a, b, x, side, first)
            seen.append(x)
        return self.end(x, side, seen)


def plain(a, b, x, side, first):
    h = F.layer_norm(x, (6,))
    return x + a(h) * b(h).sigmoid() + first, side


def with_side(change):
    return lambda a, b, x, side, first: (plain(a, b, x, side, first)[0], change(a, side, x))


REPEATED = {
    "plain": Stack(plain),
    "two carried": Stack(lambda a, b, x, side, _: (a(x) + side, b(side).tanh() + x)),
    "a shared weight": Stack(
        lambda a, b, x, side, _: (x + a(x).relu() @ torch.eye(6).flip(0), side)
    ),
}
OTHERS = {
    "a chain of cheap ops": Stack(with_side(lambda a, side, x: side * 2)),
    "a chain of weights": Stack(with_side(lambda a, side, x: side + a.bias)),
    "a chain of views": Stack(with_side(lambda a, side, x: side.flip(-1))),
    "a sum over the layers": Stack(with_side(lambda a, side, x: side + x)),
    "a layer's result is kept": Stack(plain, lambda x, side, seen: (x, seen[2])),
    "products of one tensor": Stack(lambda a, b, x, side, first: (a(x) * b(first), side)),
}


def outline(nests):
    numbers = {}
    names = [
        [getattr(x, "sources", None) or numbers.setdefault(x, len(numbers)) for x in launch.tensors]
        for launch in nests.launches
    ]
    return [(x.nest, x.starts) for x in nests.launches], names, [numbers[x] for x in nests.outputs]


@pytest.mark.parametrize("name", REPEATED | OTHERS)
def test_the_nests_are_those_of_all_the_layers(name):
    model = (REPEATED | OTHERS)[name]
    program = sw.capture(model, (torch.randn(3, 6),), dynamic_shapes=({0: Dim.AUTO},))
    program, how = pipeline.folded(program), (find_target("cpu"), PassOptions())
    with setting(debug_hooks._observers, ()):
        whole = pipeline._to_nests(program, *how)
        assert outline(pipeline._each_layer_once(program, *how)) == outline(whole)
        if name in REPEATED:
            layers = find_layers(program)
            assert repeat_layers(pipeline._to_nests(layers.short, *how), layers, program.weights)


def test_quantized_layers_are_equal_too():
    model = nn.Sequential(*(x for _ in range(DEPTH) for x in (nn.Linear(32, 32), nn.Tanh())))
    compiled = sw.compile(model, (torch.randn(3, 32),), weights="int8", check=False)
    program, how = compiled.portable.unpacked(), (find_target("cpu"), PassOptions())
    with setting(debug_hooks._observers, ()):
        layers = find_layers(program)
        nests = repeat_layers(pipeline._to_nests(layers.short, *how), layers, program.weights)
        assert outline(nests) == outline(pipeline._to_nests(program, *how))
