"""How an argument lies in memory, where that is not row-major. It never changes a result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridewise.coords import MAX_SIZE, Index, Symbol


class ArgumentLayout(NamedTuple):
    """A permutation of the dimensions, each of which lies just around the next, or is loose.

    A loose dimension has a gap after each step, which each call gives. A slice has a positive
    gap, a dense tensor has none, and an expanded dimension has one that makes its stride zero.
    """

    order: tuple[int, ...]
    """The dimensions, from the outermost to the innermost."""
    loose: tuple[int, ...]

    @staticmethod
    def of(order: Sequence[int], shape: Sequence[int], strides: Sequence[int]) -> ArgumentLayout:
        """The layout in this `order` that fits a tensor, and has the fewest loose dimensions."""
        loose, dense = [], 1
        for dim in (dim for dim in reversed(order) if shape[dim] > 1):
            if strides[dim] != dense:
                loose.append(dim)
            dense = strides[dim] * shape[dim]
        return ArgumentLayout(tuple(order), tuple(loose))

    def gaps(self, position: int) -> dict[int, Symbol]:
        """The symbol for the gap of each loose dimension, in the input at `position`."""
        return {dim: Symbol(f"gap{position}_{dim}", -MAX_SIZE, MAX_SIZE) for dim in self.loose}

    def strides(self, shape: Sequence[Index], gaps: Mapping[int, Index]) -> tuple[Index, ...]:
        strides: dict[int, Index] = {}
        dense: Index = 1
        for dim in reversed(self.order):
            strides[dim] = dense + gaps.get(dim, 0)
            dense = strides[dim] * shape[dim]
        return tuple(strides[dim] for dim in range(len(shape)))

    def gaps_of(self, shape: Sequence[int], strides: Sequence[int]) -> dict[int, int] | None:
        """The gaps that give a tensor its strides, or None if it has another layout."""
        gaps, dense = {}, 1
        for dim in reversed(self.order):
            if dim in self.loose and 0 <= strides[dim] <= MAX_SIZE and dense <= MAX_SIZE:
                gaps[dim] = strides[dim] - dense
            elif dim in self.loose or (shape[dim] > 1 and strides[dim] != dense):
                return None
            dense = (dense + gaps.get(dim, 0)) * shape[dim]
        return gaps
