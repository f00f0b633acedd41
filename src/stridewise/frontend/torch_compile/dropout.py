"""Dropout as two ops: one takes numbers from PyTorch's generator, and one makes a mask of them.

Only the first is random. It runs before the compiled call, and gives a few states of the generator,
from which kernels can draw the mask in parallel, and again in the backward pass.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from stridewise.frontend.eager_layout import memory_order
from stridewise.frontend.torch_compile.generator import is_reproducible, take_streams
from stridewise.ir import twister
from stridewise.torch_private.compile import is_plain

aten = torch.ops.aten
_DRAWS_FOR_A_STREAM = 1 << 15
_serials = itertools.count()


@torch.library.custom_op(
    "stridewise::streams", mutates_args=(), tags=torch.Tag.nondeterministic_seeded
)
def _streams(count: int, draws: int, serial: int) -> Tensor:
    """`serial` differs between calls, or AOTAutograd would take them for one subexpression."""
    return take_streams(count, draws)


@_streams.register_fake
def _(count: int, draws: int, serial: int) -> Tensor:
    return torch.empty(count, twister.WORDS, dtype=torch.int32, device="cpu")


STREAMS = torch.ops.stridewise.streams.default


@torch.library.custom_op("stridewise::bernoulli", mutates_args=())
def _bernoulli(states: Tensor, draws: int, probability: float) -> Tensor:
    return torch.from_numpy(twister.reference(states.numpy(), draws, probability))


@_bernoulli.register_fake
def _(states: Tensor, draws: int, probability: float) -> Tensor:
    return states.new_empty(draws, dtype=torch.bool)


def streams(count: int, draws: int) -> Tensor:
    """At least `count` streams. There are two more, as tracing specializes on sizes below two."""
    states: Tensor = _streams(count + 2, draws, next(_serials))
    return states


def _mask(x: Tensor, order: list[int], probability: float) -> Tensor:
    """A mask in the shape of `x`, drawn with its dimensions in `order`."""
    states = streams(x.numel() // _DRAWS_FOR_A_STREAM, x.numel())
    mask: Tensor = _bernoulli(states, x.numel(), probability).view([x.shape[i] for i in order])
    return mask.permute([order.index(i) for i in range(x.dim())])


def _can_draw(x: Tensor, probability: float, generator: torch.Generator | None = None) -> bool:
    is_usual = generator is None and is_plain(x) and 0 <= probability <= 1 and x.numel() > 0
    return is_usual and is_reproducible()


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    """Eager's arithmetic, but with a mask of bytes to save."""
    if x.numel() == 0:
        return x.clone()
    if not (train and p and x.is_floating_point() and _can_draw(x, p)):
        return NotImplemented
    if p == 1:
        return x * x.new_zeros(())
    mask = _mask(x, memory_order(torch.empty_like(x)), 1 - p)
    return x * (mask.to(x.dtype) / (1 - p))


def _fill(x: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Any:
    return x.copy_(_mask(x, memory_order(x), p)) if _can_draw(x, p, generator) else NotImplemented


def _like(x: Tensor, p: float, *, generator: torch.Generator | None = None) -> Any:
    if not _can_draw(x, p, generator):
        return NotImplemented
    return _mask(x, [*range(x.dim())], p).to(x.dtype)


DROPOUT = {aten.dropout.default: _dropout, aten.bernoulli_.float: _fill, aten.bernoulli.p: _like}
"""What to trace in the place of these ops. Every other kind of dropout is made of them."""
