"""Cutting an expression where a test of one axis changes its answer.

In the fused form a pad and a concatenation are both selects on a position. Within each piece the
test is settled and disappears, and joining the pieces is TOSA's `pad` or `concat`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.coords import Index, Var, axis
from stridewise.dtypes import Array, boolean
from stridewise.ir.scalar import COMPARISONS, Apply, Const, Node, Op, as_index, substitute, walk
from stridewise.ir.stages import Inside
from stridewise.targets.tosa import tensors
from stridewise.targets.tosa.fields import Axes, Field, common_axes, count, enumerated, sizes


class AxisPiece(NamedTuple):
    axis: Var
    value: Node


class Padded(NamedTuple):
    left: int
    inner: AxisPiece
    right: int


def tests(node: Node) -> Iterator[tuple[Array, Axes]]:
    """If `node` is a test of positions: the masks, over their axes, which must all hold."""
    match node:
        case Inside(_, checks):
            for value, size in checks:
                values, axes = enumerated(value)
                yield np.asarray((values >= 0) & (values < size)), axes
        case Apply(_, Op.AND, operands):
            sides = [[*tests(x)] for x in operands]
            if all(sides):
                yield from itertools.chain(*sides)
        case Apply(_, op, (left, right)) if op in COMPARISONS:
            a, b = as_index(left), as_index(right)
            if a is not None and b is not None:
                difference, axes = enumerated(a - b)
                yield op.compute(boolean, difference, 0), axes


def cuts(root: Node) -> dict[Var, set[int]]:
    """For each axis, where the tests of it alone change. One that alternates is left as a mask."""
    found: dict[Var, set[int]] = {}
    for mask, axes in (test for node in walk(root) for test in tests(node)):
        if len(axes) == 1 and 0 < len(changes := np.flatnonzero(mask[1:] != mask[:-1])) <= 2:
            found.setdefault(axes[0], set()).update((changes + 1).tolist())
    return found


def cut(root: Node, along: Var) -> list[AxisPiece]:
    ends = [0, *sorted(cuts(root).get(along, ())), *sizes([along])]
    pieces = []
    for start, end in itertools.pairwise(ends):
        part = axis(end - start)
        position: Index = start if end - start == 1 else start + part
        pieces.append(AxisPiece(part, substitute(root, {along: position})))
    return pieces


def unpadded(pieces: Sequence[AxisPiece], fill: Node) -> Padded | None:
    """The one piece that is not `fill`, and how much lies on either side of it."""
    inner = [i for i, piece in enumerate(pieces) if piece.value is not fill]
    if len(inner) != 1:
        return None
    widths = sizes(piece.axis for piece in pieces)
    return Padded(sum(widths[: inner[0]]), pieces[inner[0]], sum(widths[inner[0] + 1 :]))


def joined(pieces: Sequence[AxisPiece], fields: Sequence[Field], along: Var) -> Field:
    """The field over `along` of which `fields` are the pieces."""
    renamed = {piece.axis: along for piece in pieces}
    outlines = [Field(f.tensor, tuple(renamed.get(v, v) for v in f.axes)) for f in fields]
    before, after = Field(fields[0].tensor, common_axes(outlines)).around([along])
    parts = [f.arranged(before, [piece.axis], after) for piece, f in zip(pieces, fields)]
    axes = (*before, along, *after)
    for fill in (pieces[0].value, pieces[-1].value):
        if isinstance(fill, Const) and (padded := unpadded(pieces, fill)):
            (part,) = (x for x, piece in zip(parts, pieces) if piece is padded.inner)
            return Field(tensors.window(part, 1, -padded.left, count([along]), fill), axes)
    return Field(tensors.concat(parts, 1), axes)
