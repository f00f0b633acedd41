"""Fields: the values of a scalar expression at every point of the loops that it depends on.

A field's axes may lie in any order, and it is only transposed when an op needs another. So a chain
of convolutions stays channels-last, and a broadcast is only ever made where TOSA has none.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise.coords import Index, Var, variables
from stridewise.coords.arrays import concrete, grid, on_grid
from stridewise.coords.loops import extents
from stridewise.dtypes import Array, DType, i8, i32
from stridewise.ir.scalar import Node
from stridewise.targets.tosa import tensors
from stridewise.targets.tosa.tensors import MAX_RANK, Sizes, Tensor

Axes = tuple[Var, ...]


def sizes(axes: Iterable[Var]) -> Sizes:
    return concrete(extents(axes), {})


def count(axes: Iterable[Var]) -> int:
    return math.prod(sizes(axes))


def by_age(axes: Iterable[Var]) -> Axes:
    """`axes` in the order of their creation. For one stage, that is the order of its dimensions."""
    return tuple(sorted(axes, key=lambda v: (len(v.name), v.name)))


@dataclass(frozen=True, eq=False)
class Field:
    tensor: Tensor
    """The values, in row-major order over the axes. The tensor's own shape is ignored."""
    axes: Axes = ()

    def among(self, axes: Collection[Var]) -> Axes:
        """`axes` in the order that costs least: this field's own, and then any others."""
        others = by_age(set(axes).difference(self.axes))
        return (*(v for v in self.axes if v in axes), *others)

    def besides(self, axes: Collection[Var]) -> Axes:
        return tuple(v for v in self.axes if v not in axes)

    def aligned(self, *groups: Sequence[Var]) -> Tensor:
        """A dimension for each group of axes. It spans those of them that this field has."""
        present = [[v for v in group if v in self.axes] for group in groups]
        order = [self.axes.index(v) for group in present for v in group]
        x = tensors.transpose(tensors.reshape(self.tensor, sizes(self.axes)), order)
        return tensors.reshape(x, tuple(map(count, present)))

    def arranged(self, *groups: Sequence[Var]) -> Tensor:
        """A dimension for each group of axes, with copies along those that this field lacks."""
        axes = [v for group in groups for v in group]
        x, before = self.aligned(axes), 1
        for is_present, run in itertools.groupby(axes, self.axes.__contains__):
            size = count(run)
            if not is_present:
                x = tensors.repeat(tensors.reshape(x, (before, 1, x.size // before)), 1, size)
            before *= size
        return tensors.reshape(x, tuple(map(count, groups)))

    def spanning(self, axes: Axes) -> Field:
        """This field with all of `axes`, as its first."""
        others = self.besides(axes)
        return Field(self.arranged(axes, others), (*axes, *others))

    def around(self, axes: Collection[Var]) -> tuple[Axes, Axes]:
        """The other axes: those before the first of `axes`, and the rest."""
        before = tuple(itertools.takewhile(lambda v: v not in axes, self.axes))
        return before, self.besides([*before, *axes])


class Given(Node):
    """A field that is already built, for use in a scalar expression."""

    field: Field


def common_axes(fields: Sequence[Field]) -> Axes:
    """All the fields' axes, in the order of the one that would cost most to transpose."""
    axes: list[Var] = []
    for field in sorted(fields, key=lambda f: (f.tensor.data is not None, -f.tensor.size)):
        place = len(axes)
        for v in reversed(field.axes):
            if v not in axes:
                axes.insert(place, v)
            place = axes.index(v)
    return tuple(axes)


def elementwise(name: str, dtype: DType, fields: Sequence[Field], **attributes: object) -> Field:
    axes = common_axes(fields)
    groups: list[Sequence[Var]] = [[v] for v in axes]
    if len(groups) > MAX_RANK:  # The leading axes become one, which a field spans whole or not.
        groups[: 1 - MAX_RANK] = [leading := axes[: 1 - MAX_RANK]]
        fields = [f if set(leading).isdisjoint(f.axes) else f.spanning(leading) for f in fields]
    operands = [field.aligned(*groups) for field in fields]
    if name == "mul":
        operands.append(tensors.zero(i8))
    elif name == "negate":
        operands += [tensors.zero(dtype)] * 2
    return Field(tensors.op(name, dtype, [*map(count, groups)], *operands, **attributes), axes)


def gathered(table: Field, axes: Axes, position: Field) -> Field:
    """`table` where the row-major offset in `axes` is `position`, which must lie inside."""
    shared = table.among(set(table.besides(axes)).intersection(position.axes))
    rows, columns = position.besides(shared), table.besides([*shared, *axes])
    result = tensors.gather(table.arranged(shared, axes, columns), position.aligned(shared, rows))
    return Field(result, (*shared, *rows, *columns))


def enumerated(index: Index) -> tuple[Array, Axes]:
    """The values of `index`, with a dimension for each of its variables."""
    axes = by_age(variables(index))
    tensors.require_fit(i32, sizes(axes))
    return np.asarray(on_grid(index, grid(axes, {}))), axes
