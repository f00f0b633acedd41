"""The nest form: a loop nest for each kernel, over flat buffers, and the launches that run them.

A nest may hold what a stage may, with `Load` in the place of `Element`: see `NEST_NODES`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from stridewise import coords
from stridewise.coords import Check, Index, Symbol, Var, minimum, product, unproved
from stridewise.coords.loops import extents, step_length
from stridewise.dtypes import DType
from stridewise.ir.program import Assert, Origin, Value
from stridewise.ir.scalar import Node, const
from stridewise.ir.stages import (
    STAGE_NODES,
    Aggregate,
    AttendToPart,
    Element,
    Lookup,
    Scattered,
    Stage,
    Stores,
    find,
    is_map,
)
from stridewise.signature import ArgumentLayout
from stridewise.support.forking import cached_property


@dataclass(frozen=True)
class Buffer:
    """Flat memory that a kernel reads or writes."""

    name: str
    dtype: DType
    is_constant: bool = False
    fits_f16: bool = False
    """Whether it holds FP8 constants that are quick to widen. See `weights.formats.fits_f16`."""


class Load(Node):
    """What an `Element` becomes once layouts are chosen. It is zero where a check fails."""

    buffer: Buffer
    offset: Index
    checks: tuple[Check, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.offset, *(side for check in self.checks for side in check)

    def rebuilt(self, children: Sequence[Node], values: Mapping[Var, Index]) -> Node:
        offset = coords.substitute(self.offset, values)
        return load(self.buffer, offset, unproved(self.checks, values))


NEST_NODES = (*(kind for kind in STAGE_NODES if kind is not Element), Load)


def load(buffer: Buffer, offset: Index, checks: tuple[Check, ...] = ()) -> Node:
    if any(check.never_holds for check in checks):
        return const(0, buffer.dtype)
    return Load(buffer.dtype, buffer, offset, checks)


@dataclass(frozen=True)
class Nest:
    """For every point of `axes`, store `value` in the first of `buffers`, at `offset`.

    A map that updates its result in place reads it at `offset`, so no point may be run twice.
    """

    buffers: tuple[Buffer, ...]
    axes: tuple[Var, ...]
    offset: Index
    value: Node

    @cached_property
    def gathered(self) -> frozenset[Buffer]:
        """The buffers that are read at data-dependent positions."""
        return frozenset(x.buffer for at in find(Lookup, self.value) for x in find(Load, at.body))

    @property
    def scatters_in_place(self) -> bool:
        own = load(self.buffers[0], self.offset)
        return isinstance(self.value, Scattered) and self.value.base is own

    def in_stored_order(self, axes: Iterable[Var]) -> list[Var]:
        """`axes` from the one with the longest steps in the result to that with the shortest."""
        return sorted(axes, key=lambda v: -step_length(self.offset, v))

    @property
    def stage(self) -> Stage:
        return Stage(Value(self.value.dtype, ()), self.axes, (self.offset,), self.value)


@dataclass(frozen=True)
class Launch:
    """One run of a nest, on particular tensors."""

    nest: Nest
    tensors: tuple[Value, ...]
    """There is one for each of the nest's buffers."""
    origins: tuple[Origin, ...]
    starts: Mapping[Buffer, Index] = field(default_factory=dict)
    """The buffers that begin some way into their tensors, and how many elements."""
    continues: bool = False
    """Whether it writes another piece of what an earlier launch began, and need not wait for it."""
    runs: Index = 1
    """1 at the sizes at which it runs, and 0 at those at which other launches take its place."""

    @property
    def written(self) -> tuple[Value, ...]:
        value = self.nest.value
        return self.tensors[: len(value.targets) if isinstance(value, Stores) else 1]

    @property
    def begun(self) -> tuple[Value, ...]:
        """The tensors that it writes, unless an earlier piece has begun them."""
        return () if self.continues else self.written

    @property
    def ops(self) -> tuple[str, ...]:
        """The program's ops that it stands for."""
        return tuple(dict.fromkeys(origin.op for origin in self.origins if origin.op))

    @property
    def amounts(self) -> tuple[Index, Index]:
        """Estimates of how many operations it does, and of how many bytes it touches."""

        def points(loops: Iterable[Var]) -> Index:
            return product(extents(v for v in loops if not isinstance(v, Symbol)))

        nest = self.nest
        # The parts of the keys add up to the axes that they are cut from.
        parts = {x.part for x in find(AttendToPart, nest.value)}
        loops = ((*x.variables - parts, *x.axes) for x in find(Aggregate, nest.value))
        inner = sum(map(points, loops))
        visited: Iterable[Var] = nest.axes
        if nest.scatters_in_place:  # It goes through the updates, and not through their target.
            visited = *(v for v in nest.axes if v not in nest.value.indices), *nest.value.binds
        steps = points(visited) + inner
        sparse = nest.buffers if is_map(nest.value) or nest.scatters_in_place else nest.gathered
        sizes = (
            (minimum(x.size, steps) if buffer in sparse else x.size) * x.dtype.itemsize
            for buffer, x in zip(nest.buffers, self.tensors)
        )
        return self.runs * (steps + inner), self.runs * sum(sizes)


@dataclass(frozen=True)
class Nests:
    """The launches of a whole graph, in the order in which they run."""

    inputs: tuple[Value, ...]
    launches: tuple[Launch, ...]
    outputs: tuple[Value, ...]
    """An output that is also an input is updated in place."""
    error_slots: Mapping[Value, Assert]
    layouts: tuple[tuple[int, ArgumentLayout], ...] = ()
    """The inputs that are not read as row-major, by position."""
