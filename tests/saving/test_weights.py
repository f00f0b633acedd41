"""Each weight is held once, in memory and in a file, and comes back with every bit."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from api.test_resources import Tied
from oracle import agrees, assert_same_bits
from torch import nn, randn

import stridewise as sw
from stridewise.coords import Chain
from stridewise.dtypes import u16
from stridewise.weights.packing import Packing, covers, pack, packed_bytes, unpack


class Siblings(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(200, 190) for _ in range(3))

    def forward(self, x):
        q, k, v = (layer(x) for layer in self.layers)
        return (q @ k.T).softmax(-1) @ v


class Slices(nn.Module):
    """Reads one weight in `count` of three pieces."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.weight, self.count = nn.Parameter(randn(576, 192) / 14), count

    def forward(self, x):
        for piece in self.weight.chunk(3)[: self.count]:
            x = (x @ piece.T).sin()
        return x


class BothWays(nn.Linear):
    def forward(self, x):
        return (x @ self.weight.T).relu() @ self.weight


MODELS = {
    "siblings": lambda: (Siblings(), randn(5, 200)),
    "tied": lambda: (Tied(1001, 96), torch.tensor([0, 1000, 7])),
    "slices": lambda: (Slices(3), randn(4, 192)),
    "both ways": lambda: (BothWays(384, 288, bias=False), randn(4, 384)),
    "bfloat16": lambda: (nn.Linear(501, 383).bfloat16(), randn(3, 501).bfloat16()),
    "convolution": lambda: (nn.Conv2d(100, 130, 3, stride=2), randn(1, 100, 7, 7)),
    "winograd": lambda: (
        nn.Sequential(nn.Conv2d(3, 96, 1), nn.Conv2d(96, 128, 3, padding=1), nn.Conv2d(128, 32, 1)),
        randn(1, 3, 24, 24),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_weights_are_stored_once_and_exactly(reloaded, path, name: str) -> None:
    model, x = MODELS[name]()
    compiled = sw.compile(model, (x,))
    originals = {
        name: w.detach().view(torch.uint8).numpy().tobytes() for name, w in model.named_parameters()
    }
    expected = model(x)
    for weight in model.parameters():
        weight.data.zero_()  # What was compiled is a snapshot.

    assert ("inograd" in str(compiled.report)) == (name == "winograd")
    read = {id(piece.data) for piece in compiled.executable.parts[0].weights}
    kept = sum(x.data.size for x in compiled.portable.store.pieces if id(x.data) not in read)
    assert kept < 100
    for loaded in reloaded(compiled):
        agrees(loaded, lambda x: expected, x)
        assert_same_bits(loaded(x), compiled(x))
        weights = loaded.portable.unpacked().weights
        assert {name: x.tobytes() for name, x in weights.items() if x.ndim} == originals
    assert path.stat().st_size < 1.15 * sum(map(len, originals.values())) + 50_000


@pytest.mark.parametrize(("weights", "size"), [("float8_e4m3fn", 1), ("int8", 1), ("bfloat16", 2)])
def test_narrow_weights_stay_narrow(reloaded, path, weights: str, size: int) -> None:
    model = nn.Sequential(nn.Embedding(1001, 96), nn.Linear(96, 1344))
    ids = torch.tensor([0, 1000, 7])
    compiled = sw.compile(model, (ids,), weights=weights)
    for loaded in reloaded(compiled):
        assert_same_bits(loaded(ids), compiled(ids))
        assert loaded.report.weight_bytes == compiled.report.weight_bytes
    assert path.stat().st_size < 1.15 * size * sum(x.numel() for x in model.parameters()) + 50_000


def test_a_weight_of_one_repeated_value(reloaded) -> None:
    def model(x, at):
        return x @ torch.full((40, 50), 0.5), torch.full((9, 20), 3.0)[at]

    args = randn(3, 40), torch.tensor([8, 1])
    for loaded in reloaded(sw.compile(model, args)):
        agrees(loaded, model, *args)


def test_the_originals_are_not_kept() -> None:
    program = sw.capture(Siblings(), (randn(5, 200),))
    originals = [weakref.ref(x) for x in program.weights.values() if x.ndim]
    compiled = sw.compile(program)
    del program
    gc.collect()
    assert [reference() for reference in originals] == [None] * 6
    assert compiled.report.weight_bytes


def random_packing(draw: random.Random, count: int) -> Packing:
    chain = Chain((count,))
    for _ in range(draw.randrange(5)):
        dim = draw.randrange(len(chain.shape))
        size, step = chain.shape[dim], draw.randint(1, 4)
        chain = draw.choice(
            [
                chain.pad(dim, draw.randrange(3), -size % step),
                chain.slice(dim, draw.randrange(min(size, 2)), size),
                chain.embed(dim, (draw.randint(1, 5), step), (draw.randrange(5), 1)),
                chain.embed(dim, (step, -(-size // step)), (1, step)),
                chain.unmerge(dim, (size // step, step)) if size % step == 0 else chain,
                chain.merge(dim, min(2, len(chain.shape) - dim)),
                chain.pass_through(draw.sample(range(len(chain.shape)), len(chain.shape))),
                chain.add_dim(dim, step),
                chain.broadcast(dim, draw.randint(1, 2 * size)),
            ]
        )
    return Packing(chain, u16)


def test_packings_are_said_to_cover_a_weight_exactly_when_they_restore_it() -> None:
    error_slots = []
    for seed in range(300):
        draw = random.Random(seed)
        weight = np.arange(1, draw.choice([2, 7, 13]), dtype=np.uint16)
        packings = [random_packing(draw, weight.size) for _ in range(draw.randint(1, 2))]
        restored, seen = np.zeros_like(weight), set()
        for packing in packings:
            packed = np.empty(packed_bytes(packing), np.uint8)
            pack(weight, packing, packed)
            unpack(packed, packing, restored.view(np.uint8))
            seen.update(packed.view(np.uint16).tolist())
        assert restored.tolist() == [x * (x in seen) for x in weight.tolist()], seed
        error_slots.append(covers(packings, weight.nbytes))
        assert error_slots[-1] == restored.all(), seed
    assert 30 < sum(error_slots) < 290
