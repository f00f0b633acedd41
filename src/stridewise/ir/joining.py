"""Concatenation, which is a choice by position among padded views of the pieces."""

from __future__ import annotations

from collections.abc import Sequence

from stridewise.coords import Chain, Index, Shape
from stridewise.ir.builder import Builder
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, index_value, select

_MOST_PIECES = 8


def joined(b: Builder, pieces: Sequence[Value], dim: int, shape: Shape | None = None) -> Value:
    """Pieces of one type, end to end along `dim`. `shape` spells the result's sizes.

    Every element tries every piece, so many pieces are joined as a tree.
    """

    def shape_of(some: Sequence[Value]) -> Shape:
        others = shape or pieces[0].shape
        return (*others[:dim], sum(x.shape[dim] for x in some), *others[dim + 1 :])

    shape = shape or shape_of(pieces)
    if len(pieces) > _MOST_PIECES:
        halves = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        pieces = [joined(b, half, dim, shape_of(half)) for half in halves]
    padded, ends = [], []
    end: Index = 0
    for x in pieces:
        start, end = end, end + x.shape[dim]
        padded.append(b.view(x, Chain(x.shape).pad(dim, start, shape[dim] - end)))
        ends.append(index_value(end))

    def element(position: list[Node], *candidates: Node) -> Node:
        chosen = candidates[-1]
        for candidate, limit in reversed(list(zip(candidates[:-1], ends))):
            chosen = select(position[dim] < limit, candidate, chosen)
        return chosen

    return b.generate(shape, element, padded)
