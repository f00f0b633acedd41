"""`torch.while_loop` and `scan`, whose arguments include graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stridewise.dtypes import boolean
from stridewise.frontend.context import Context, Declined
from stridewise.ir.loops import build_loop
from stridewise.ir.program import Value
from stridewise.ir.verifier import shapes_agree

Graph = Callable[..., Sequence[Any]]
"""Imports a graph, given its arguments, and returns its results."""


def while_loop(
    b: Context, goes_on: Graph, body: Graph, initial: Sequence[Any], captured: Sequence[Any]
) -> Sequence[Value]:
    def with_flag(state: Sequence[Value]) -> Sequence[Value]:
        (flag,) = goes_on(*state, *captured)
        return b.reshape(b.tensor(flag, boolean), ()), *state

    def iteration(state: Sequence[Value], _: Sequence[Value]) -> Sequence[Value]:
        return with_flag(_like(b, body(*state[1:], *captured), initial))

    return build_loop(b, with_flag(_tensors(initial)), [], iteration)[1:]


def scan(
    b: Context,
    body: Graph,
    initial: Sequence[Any],
    sequences: Sequence[Any],
    captured: Sequence[Any],
) -> Sequence[Value]:
    if not _tensors(sequences):
        raise Declined
    count, carried = sequences[0].shape[0], len(initial)

    def iteration(state: Sequence[Value], rows: Sequence[Value]) -> Sequence[Value]:
        made = _tensors(body(*state, *rows, *captured))
        pairs = zip(made[carried:], expected[carried:], strict=True)
        stacked = (_shaped(b, x, Value(y.dtype, y.shape[1:])) for x, y in pairs)
        return *_like(b, made[:carried], initial), *stacked

    expected = b.results
    sequences = [_shaped(b, x, Value(x.dtype, (count, *x.shape[1:]))) for x in sequences]
    return build_loop(b, _tensors(initial), sequences, iteration)


LOOPS: dict[Any, Callable[..., Sequence[Value]]] = {
    torch.ops.higher_order.while_loop: while_loop,
    torch.ops.higher_order.scan: scan,
}


def _tensors(values: Sequence[Any]) -> Sequence[Value]:
    if not all(isinstance(x, Value) for x in values):
        raise Declined  # A Python number that is carried can become a size.
    return values


def _like(b: Context, values: Sequence[Any], types: Sequence[Value]) -> list[Value]:
    return [_shaped(b, x, y) for x, y in zip(_tensors(values), types, strict=True)]


def _shaped(b: Context, x: Value, like: Value) -> Value:
    """`x` with sizes that are spelled as those of `like`."""
    if x.dtype != like.dtype or not shapes_agree(x.shape, like.shape):
        raise Declined
    return b.expand(x, like.shape)
