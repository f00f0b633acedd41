"""Random arguments for a graph: their sizes, their strides, and the memory that they share."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from oracle import fenced

from fuzz.graphs import WORLDS, Graph, Size, varies


class Argument(NamedTuple):
    storage: int
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class Call(NamedTuple):
    storages: list[torch.Tensor]
    arguments: list[Argument]
    is_plain: bool
    """Whether the arguments are contiguous, and share no memory."""

    def made(self, dtype: torch.dtype) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """New arguments with floats of `dtype`, and their storages, which end at a fence."""
        types = (dtype if x.is_floating_point() else x.dtype for x in self.storages)
        copies = (fenced(x.shape, t, at_end=True).copy_(x) for x, t in zip(self.storages, types))
        storages = [torch.from_numpy(x.numpy()) for x in copies]  # The fences are no part of them.
        return [storages[i].as_strided(*layout) for i, *layout in self.arguments], storages

    def __str__(self) -> str:
        return "\n".join(map(str, self.arguments))


def random_calls(g: Graph, rng: random.Random, is_strided: bool) -> Iterator[Call]:
    """The examples' sizes, the other worlds', and then some that are 1 or 0."""
    symbols = list(dict.fromkeys(size for x in g.inputs for size in x.shape if varies(size)))
    for world in range(WORLDS):
        yield _call(g, rng, world, {}, is_strided and rng.random() < 0.6)
    for small in (1, 1, 0) if symbols else ():
        chosen = rng.sample(symbols, rng.choice([1, 1, rng.randint(1, len(symbols))]))
        yield _call(g, rng, 0, dict.fromkeys(chosen, small), is_strided=False)


def _call(
    g: Graph, rng: random.Random, world: int, changed: dict[Size, int], is_strided: bool
) -> Call:
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    call = Call([], [], not is_strided)
    for x in g.inputs:
        example = g.worlds[world][x.name]
        shape = [changed.get(size, size[world]) for size in x.shape]
        is_float = example.is_floating_point()
        strides, span = _layout(rng, shape, is_strided)
        floats = [i for i, s in enumerate(call.storages) if s.is_floating_point()]
        roomy = [i for i in floats if len(call.storages[i]) >= span]
        if is_strided and is_float and roomy and rng.random() < 0.6:
            twins = [a for a in call.arguments if a.shape == shape and a.storage in roomy]
            storage = rng.choice(roomy)
            offset = rng.randint(0, len(call.storages[storage]) - span)
            overlapping = Argument(storage, shape, strides, offset)
            call.arguments.append(rng.choice([overlapping, *twins]))
            continue
        offset = rng.choice([0, 3]) if is_strided else 0
        call.arguments.append(Argument(len(call.storages), shape, strides, offset))
        if is_float:
            call.storages.append(torch.randn(offset + span, generator=generator))
        else:
            limit = 1 if changed else int(example.max()) + 1
            call.storages.append(torch.randint(limit, (offset + span,), generator=generator))
    return call


def _layout(rng: random.Random, shape: Sequence[int], is_strided: bool) -> tuple[list[int], int]:
    """Strides, with the dimensions in any order and gaps between them, and the room they take."""
    order, strides, span = list(reversed(range(len(shape)))), [0] * len(shape), 1
    if is_strided and rng.random() < 0.5:
        rng.shuffle(order)
    gap = rng.choice([None, *order]) if is_strided else None
    for dim in order:
        strides[dim] = span * (2 if dim == gap else 1)
        span = strides[dim] * max(shape[dim], 1)
    return strides, span
