"""The nine coordinate transforms, and chains of them.

A map takes upper coordinates, which a loop sees, to lower ones, nearer memory. Each transform gives
an affine map and says which of its results can leave the tensor. That is all of its meaning: code
that looks at the `Transform` itself only does so to take a shortcut or to choose a spelling.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.coords.expr import (
    Index,
    Shape,
    Var,
    at_most,
    axis,
    digits,
    product,
    rejoin,
    substitute,
    variables,
    within,
)


class Check(NamedTuple):
    """The condition `0 <= value < size`."""

    value: Index
    size: Index

    @property
    def variables(self) -> frozenset[Var]:
        return variables(self.value) | variables(self.size)

    @property
    def never_holds(self) -> bool:
        return at_most(self.value, -1) or at_most(self.size, self.value)


def unproved(checks: Iterable[Check], values: Mapping[Any, Index] = {}) -> tuple[Check, ...]:
    """The checks that ranges cannot settle, after substituting `values`."""
    kept = []
    for check in checks:
        value, size = (substitute(side, values) for side in check)
        if not within(value, size):
            # Low digits that cannot carry do not matter, which frees the check of vector lanes.
            for factor, high, _ in digits(value, size):
                value, size = high, size // factor
                break
            kept.append(Check(value, size))
    return tuple(dict.fromkeys(kept))


def dims(shape: Shape) -> tuple[Var, ...]:
    """The variables `d0, d1, ...` that a map over `shape` is written in."""
    return tuple(axis(size, f"d{i}") for i, size in enumerate(shape))


def flatten(coords: Sequence[Index], shape: Shape) -> Index:
    """The row-major offset of `coords`."""
    offset: Index = 0
    for coord, size in zip(coords, shape, strict=True):
        offset = offset * size + coord
    return rejoin(offset)


def unflatten(offset: Index, shape: Shape) -> tuple[Index, ...]:
    """The coordinates at a row-major offset. The first does not wrap."""
    quotients = [offset // product(shape[i + 1 :]) for i in range(len(shape))]
    return (*quotients[:1], *(q % size for q, size in zip(quotients[1:], shape[1:])))


class Transform(enum.Enum):
    """The method of `Chain` that made a map. Saved files hold these names, in lower case."""

    PASS_THROUGH = "PassThrough"
    PAD = "Pad"
    SLICE = "Slice"
    EMBED = "Embed"
    UNMERGE = "Unmerge"
    MERGE = "Merge"
    ADD_DIM = "AddDim"
    BROADCAST = "Broadcast"
    CONST_DIM = "ConstDim"


LOSSLESS = {Transform.PASS_THROUGH, Transform.MERGE, Transform.UNMERGE, Transform.ADD_DIM}
"""The transforms that always show every element of the tensor below."""


@dataclass(frozen=True)
class Map:
    """One transform: the lower coordinates, in terms of `dims(upper)`."""

    transform: Transform
    upper: Shape
    lower: Shape
    results: tuple[Index, ...]
    checked: tuple[int, ...] = ()
    """The padding metadata: which results may fall outside `lower`."""


@dataclass(frozen=True)
class Chain:
    """A view of a tensor of shape `source`. Each method returns it with one more map on top."""

    source: Shape
    maps: tuple[Map, ...] = ()
    """They are listed from the source upward."""

    @property
    def shape(self) -> Shape:
        return self.maps[-1].upper if self.maps else self.source

    @property
    def pads(self) -> bool:
        """Whether a point may fall outside the source, and so show the view's fill."""
        return any(step.checked for step in self.maps)

    def apply(self, coords: Sequence[Index]) -> tuple[tuple[Index, ...], tuple[Check, ...]]:
        """The source's coordinates for `coords`, which are valid where all the checks hold."""
        lower, checks = tuple(coords), []
        for step in reversed(self.maps):
            values = dict(zip(dims(step.upper), lower, strict=True))
            lower = tuple(substitute(result, values) for result in step.results)
            checks += [Check(lower[i], step.lower[i]) for i in step.checked]
        return lower, unproved(checks)

    def pass_through(self, order: Sequence[int]) -> Chain:
        """Permute: upper dimension `i` is lower dimension `order[i]`."""
        assert sorted(order) == list(range(len(self.shape))), order
        upper = tuple(self.shape[i] for i in order)
        results = tuple(dims(upper)[order.index(i)] for i in range(len(order)))
        return self._then(Map(Transform.PASS_THROUGH, upper, self.shape, results))

    def pad(self, dim: int, left: Index, right: Index) -> Chain:
        size = left + self.shape[dim] + right
        return self._replace(Transform.PAD, dim, 1, (size,), lambda u: [u - left], may_leave=True)

    def slice(self, dim: int, begin: Index, end: Index) -> Chain:
        return self._replace(Transform.SLICE, dim, 1, (end - begin,), lambda u: [u + begin])

    def embed(self, dim: int, sizes: Shape, coefficients: Sequence[Index]) -> Chain:
        """Replace `dim` by several dimensions, whose weighted sum indexes it: windows, steps."""

        def weighted(*upper: Var) -> list[Index]:
            return [sum(c * u for c, u in zip(coefficients, upper, strict=True))]

        return self._replace(Transform.EMBED, dim, 1, sizes, weighted, may_leave=True)

    def unmerge(self, dim: int, sizes: Shape) -> Chain:
        """Split `dim` into dimensions of `sizes`."""
        return self._replace(Transform.UNMERGE, dim, 1, sizes, lambda *u: [flatten(u, sizes)])

    def merge(self, dim: int, count: int) -> Chain:
        """Join `count` dimensions, from `dim` on, into one."""
        sizes = self.shape[dim : dim + count]
        merged = (product(sizes),)
        return self._replace(Transform.MERGE, dim, count, merged, lambda u: unflatten(u, sizes))

    def add_dim(self, dim: int, size: Index) -> Chain:
        """Insert a dimension that the source ignores."""
        return self._replace(Transform.ADD_DIM, dim, 0, (size,), lambda _: [])

    def broadcast(self, dim: int, size: Index) -> Chain:
        """Repeat `dim` until it has `size` elements."""
        period = self.shape[dim]
        return self._replace(Transform.BROADCAST, dim, 1, (size,), lambda u: [u % period])

    def const_dim(self, dim: int, value: Index) -> Chain:
        """Drop `dim`, fixing it at `value`."""
        return self._replace(Transform.CONST_DIM, dim, 1, (), lambda: [value])

    def flip(self, dim: int) -> Chain:
        """Reverse `dim`."""
        size = self.shape[dim]
        return self.embed(dim, (2, size), [size - 1, -1]).const_dim(dim, 1)

    def reshape(self, shape: Shape) -> Chain:
        """Merge and unmerge the shortest runs of dimensions that have equal products."""
        chain = self
        for dim in reversed(range(len(self.shape))):
            if self.shape[dim] == 1:
                chain = chain.const_dim(dim, 0)
        wanted = tuple(size for size in shape if size != 1)
        done = 0
        while chain.shape[done:] != wanted[done:]:
            have, want = chain.shape[done:], wanted[done:]
            runs = ((i, j) for i in range(1, len(have)) for j in range(1, len(want)))
            equal = ((i, j) for i, j in runs if product(have[:i]) == product(want[:j]) != 0)
            i, j = next(equal, (len(have), len(want)))
            chain, done = chain.merge(done, i).unmerge(done, want[:j]), done + j
        for dim, size in enumerate(shape):
            if size == 1:
                chain = chain.add_dim(dim, 1)
        return self if shape == self.shape else chain

    def _replace(
        self, how: Transform, dim: int, count: int, sizes: Shape, rule: Any, may_leave: bool = False
    ) -> Chain:
        """Stack a map that turns `count` dimensions at `dim` into `sizes` and keeps the others."""
        upper = (*self.shape[:dim], *sizes, *self.shape[dim + count :])
        u, end = dims(upper), dim + len(sizes)
        results = (*u[:dim], *rule(*u[dim:end]), *u[end:])
        checked = (dim,) if may_leave and not within(results[dim], self.shape[dim]) else ()
        return self._then(Map(how, upper, self.shape, results, checked))

    def _then(self, step: Map) -> Chain:
        is_identity = step.upper == step.lower and step.results == dims(step.upper)
        return self if is_identity else Chain(self.source, (*self.maps, step))
