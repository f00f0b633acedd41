"""The stage form: each tensor is one scalar expression, in which reads and reductions are nodes.

Here fusing is substitution. A norm is an expression with reductions that only depend on the row;
a convolution is a sum over a product of two reads. `STAGE_NODES` lists what a stage may hold.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from stridewise import coords
from stridewise.coords import Check, Index, Var, unproved
from stridewise.coords.loops import extents, rebound
from stridewise.dtypes import Array, DType, Kind, boolean, f32, i32, paired_i8, u32
from stridewise.ir.program import Assert, Origin, Value
from stridewise.ir.scalar import (
    Apply,
    Compound,
    Const,
    IndexValue,
    Node,
    Op,
    as_index,
    const,
    identity,
    select,
    substitute,
    walk,
)
from stridewise.support.contexts import setting
from stridewise.weights.store import stacked

N = TypeVar("N", bound=Node)

_LONG_ROW = 256

_read: ContextVar[set[str] | None] = ContextVar("read", default=None)


@dataclass(frozen=True, eq=False, repr=False)
class Weight(Value):
    """A tensor that is known at compile time."""

    arrays: tuple[Array, ...] = field(kw_only=True)
    sources: tuple[str, ...] = field(kw_only=True)
    """The names of the `arrays`, which lie end to end in it: several, for a stack."""

    @property
    def data(self) -> Array:
        """Passes read this, and only packing reads `arrays`, so `noting_reads` misses nothing."""
        if (names := _read.get()) is not None:
            names.update(self.sources)
        return stacked(self.arrays)


@contextlib.contextmanager
def noting_reads() -> Iterator[set[str]]:
    """Collects the names of the weights whose data passes read."""
    with setting(_read, names := set[str]()):
        yield names
    if (outer := _read.get()) is not None:
        outer.update(names)


class Element(Node):
    """An element of a tensor. Outside the tensor it is zero, so no read is out of bounds."""

    tensor: Value
    at: tuple[Index, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.at

    @property
    def checks(self) -> tuple[Check, ...]:
        return unproved(map(Check, self.at, self.tensor.shape))

    def rebuilt(self, children: Sequence[Node], values: Mapping[Var, Index]) -> Node:
        return Element(self.dtype, self.tensor, _substituted(self.at, values))


class Inside(Node):
    """Whether all the checks hold."""

    checks: tuple[Check, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(side for check in self.checks for side in check)

    def rebuilt(self, children: Sequence[Node], values: Mapping[Var, Index]) -> Node:
        return inside(unproved(self.checks, values))


class Lookup(Compound):
    """`body`, with `variable` set to `position` clamped into its range: a data-dependent index."""

    variable: Var
    position: Node
    body: Node

    @property
    def binds(self) -> tuple[Var, ...]:
        return (self.variable,)

    def rebuilt(self, children: Sequence[Node], values: Mapping[Var, Index]) -> Node:
        (variable,) = rebound(self.binds, values) or self.binds
        return lookup(variable, *children)


class Aggregate(Compound):
    """A node that loops over `axes`."""

    axes: tuple[Var, ...]

    @property
    def binds(self) -> tuple[Var, ...]:
        return self.axes


class Reduce(Aggregate):
    """`term` combined over all values of the axes, in any order."""

    combiner: Op
    term: Node

    def rebuilt(self, children: Sequence[Node], values: Mapping[Var, Index]) -> Node:
        return reduce(rebound(self.axes, values), self.combiner, children[0])


class Attend(Aggregate):
    """The sum over the axes of `softmax(score) * value`."""

    score: Node
    value: Node
    masked_is_zero: bool
    """Whether scores that are all -inf give zero, rather than softmax's NaN."""
    may_round: bool
    """Whether both products may multiply in bf16."""

    def scale(self, total: Node) -> Node:
        """What a row's sums are multiplied by, given the total of its weights."""
        return select(total.eq(0), 0, 1 / total) if self.masked_is_zero else 1 / total


class AttendToPart(Attend):
    """The sum of `exp(score - peak) * value` over one part of the keys. It is a nest's root.

    The schedule chooses which `length` keys each part has. It stores the part's peak score and the
    total of its weights too, in the two elements after the last feature.
    """

    part: Var
    length: int
    final_dtype: DType
    """The type that the merged result is stored in."""

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.part,)


class Ordered(Compound):
    """A node whose values along its `indices`, axes of the stage, are computed together.

    It is only ever a root, and those axes are never split or merged. Only a `Rounded` may hold an
    aggregate.
    """


class OrderedAlong(Ordered):
    """An ordered node that runs along one axis."""

    along: Var

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.along,)


class InclusiveScan(OrderedAlong):
    """`term` combined from the start of `along` up to its current value."""

    combiner: Op
    term: Node


class ArgSort(OrderedAlong):
    """The values of `along`, stably sorted by an integer `key`."""

    key: Node


class Ranked(Ordered):
    """What an `ArgSort` of `key` along `source` would hold, from the rank `first` on.

    The ranks run `along` one axis, or none if there is only one. Past the last, values are unknown.
    """

    along: tuple[Var, ...]
    source: Var
    first: Node
    key: Node

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.along

    @property
    def binds(self) -> tuple[Var, ...]:
        return (self.source,)


class Rounded(OrderedAlong):
    """The 8-bit codes of `term`, in steps of its greatest magnitude along a row over `GREATEST`.

    The row is first rotated in blocks. Its scale is stored too, in the elements after the last
    code, and is NaN unless the row is finite. For `paired_i8`, the sum of each pair counts among
    the magnitudes, and the sum of all the codes follows the scale.
    """

    GREATEST = 127

    term: Node
    block: int

    @property
    def zero_point(self) -> int:
        return 128 if self.dtype.kind is Kind.UINT else 0

    @property
    def row_length(self) -> Index:
        """The codes, the scale and the sum. A long row takes whole cache lines."""
        is_long = coords.at_most(_LONG_ROW, self.along.extent)
        return self.along.extent + (64 if is_long else 8) // self.dtype.itemsize

    def scale(self, tensor: Value, row: Sequence[Index]) -> Node:
        """A read of the scale of a row of `tensor`, which holds this node's values."""
        return self._word(tensor, row, 0).bitcast(f32)

    def total(self, tensor: Value, row: Sequence[Index]) -> Node | None:
        """Likewise, a read of the sum of the row's codes, if that is stored."""
        return self._word(tensor, row, 1).bitcast(i32) if self.dtype == paired_i8 else None

    def _word(self, tensor: Value, row: Sequence[Index], number: int) -> Node:
        bits: Node = const(0, u32)
        for i, shift in enumerate(range(0, 32, self.dtype.bits), number * 32 // self.dtype.bits):
            part = Element(self.dtype, tensor, (*row, self.along.extent + i))
            bits |= part.to(DType(Kind.UINT, self.dtype.bits)).to(u32) << shift
        return bits


class Merging(OrderedAlong):
    """The `item`s along a loop, after a stable merge of each `count` sorted runs of `length`.

    On a GPU, an `ArgSort` is split into several of these.
    """

    length: int
    count: int
    key: Node
    item: Node


class Scattered(Ordered):
    """`base`, with an `update` at `positions` of `along` for each of `steps` where it `lands`."""

    along: tuple[Var, ...]
    steps: tuple[Var, ...]
    combiner: Op | None
    base: Node
    update: Node
    lands: Node
    positions: tuple[Node, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.along

    @property
    def binds(self) -> tuple[Var, ...]:
        return self.steps


class Stores(Ordered):
    """Several results of one kernel. Each of `values` is stored where its target would read.

    That happens at every value of the `loops` that the target depends on, and after all the values
    there have been computed. The stage that holds this node has no axes of its own.
    """

    loops: tuple[Var, ...]
    targets: tuple[Node, ...]
    values: tuple[Node, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.loops

    @property
    def binds(self) -> tuple[Var, ...]:
        return self.loops


class Banded(Stores):
    """Sums and statistics of one matrix of scores, which is computed a band of rows at a time.

    The loops are those of the heads, then `row` and `key`, and then the sums' features. The values
    reduce over those same loops.
    """

    row: Var
    key: Var


class Drawn(Ordered):
    """The boolean at `position` among those that `ir/twister.py` draws. It may be in a `Banded`."""

    stream: Var
    word: Var
    state: Node
    """A word of the state at which a stream starts."""
    position: Index
    period: Index
    probability: float

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.state,)

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.position, self.period

    @property
    def binds(self) -> tuple[Var, ...]:
        return self.stream, self.word

    def rebuilt(self, children: Sequence[Node], values: Mapping[Var, Index]) -> Node:
        stream, word = rebound(self.binds, values)
        position, period = _substituted(self.indices, values)
        return Drawn(self.dtype, stream, word, children[0], position, period, self.probability)


class Carried(Node):
    """The value so far of one of a `Fold`'s accumulators."""

    position: int


class Fold(Ordered):
    """The first of several accumulators, once all are updated for each of `steps` in order."""

    steps: tuple[Var, ...]
    initial: tuple[Node, ...]
    updates: tuple[Node, ...]

    @property
    def binds(self) -> tuple[Var, ...]:
        return self.steps


STAGE_NODES = (Const, IndexValue, Apply, Element, Inside, Lookup, Aggregate, Ordered, Carried)


def _substituted(indices: Iterable[Index], values: Mapping[Var, Index]) -> tuple[Index, ...]:
    return tuple(coords.substitute(index, values) if values else index for index in indices)


def inside(checks: tuple[Check, ...]) -> Node:
    if checks and not any(check.never_holds for check in checks):
        return Inside(boolean, checks)
    return const(not checks, boolean)


def lookup(variable: Var, position: Node, body: Node) -> Node:
    if variable not in body.variables:
        return body
    if (index := as_index(position)) is not None:
        return substitute(body, {variable: coords.clamp(index, variable.low, variable.high)})
    return Lookup(body.dtype, variable, position, body)


def reduce(axes: tuple[Var, ...], combiner: Op, term: Node) -> Node:
    neutral = identity(combiner, term.dtype)
    if 0 in extents(axes) or (isinstance(term, Const) and term is neutral):
        return neutral
    return Reduce(term.dtype, axes, combiner, term) if axes else term


def find(kind: type[N], *roots: Node) -> list[N]:
    return [node for node in walk(*roots) if isinstance(node, kind)]


def is_map(value: Node) -> bool:
    """Whether each element of `value` is computed by itself, with no loop of its own."""
    return not any(isinstance(node, Aggregate | Ordered) for node in walk(value))


def outermost(kind: Any, root: Node) -> Iterator[Any]:
    """The nodes of `kind` that are not inside a node that binds variables."""
    seen, stack = {root}, [root]
    while stack:
        node = stack.pop()
        if isinstance(node, kind):
            yield node
        if not node.binds:
            stack += [child for child in dict.fromkeys(node.children) if child not in seen]
            seen.update(node.children)


@dataclass(frozen=True, eq=False)
class Stage:
    """For every point of `axes`, the element of `tensor` that lies `at` it is `value`."""

    tensor: Value
    axes: tuple[Var, ...]
    at: tuple[Index, ...]
    value: Node
    origins: tuple[Origin, ...] = ()

    @staticmethod
    def over(tensor: Value) -> tuple[tuple[Var, ...], tuple[Index, ...]]:
        """Fresh axes for `tensor`, and its coordinates in them. Unit dimensions get no axis."""
        at = tuple(0 if size == 1 else coords.axis(size) for size in tensor.shape)
        return tuple(index for index in at if isinstance(index, Var)), at

    def element(self, at: Sequence[Index]) -> Node:
        """The expression for one element. The axes must not have been split."""
        moved = {v: i for v, i in zip(self.at, at) if isinstance(v, Var) and v is not i}
        return substitute(self.value, moved) if moved else self.value

    def reindexed(self, values: Mapping[Var, Index]) -> Stage:
        """This stage with loops, its own or inner ones, renamed, split or merged."""
        axes, at = rebound(self.axes, values), _substituted(self.at, values)
        return replace(self, axes=axes, at=at, value=substitute(self.value, values))

    @property
    def indices(self) -> list[Index]:
        return [*self.at, *(index for node in walk(self.value) for index in node.indices)]

    @property
    def written(self) -> list[Value]:
        if isinstance(self.value, Stores):
            return [node.tensor for node in find(Element, *self.value.targets)]
        return [self.tensor]

    @property
    def reads(self) -> list[Value]:
        values = self.value.values if isinstance(self.value, Stores) else [self.value]
        return list(dict.fromkeys(node.tensor for node in find(Element, *values)))


def no_failure(dtype: DType) -> Const:
    """The value of an error slot whose assertion holds."""
    return identity(Op.MAX, dtype)


@dataclass(frozen=True)
class Graph:
    """Stages in an order they can run in."""

    inputs: tuple[Value, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[Value, ...]
    error_slots: Mapping[Value, Assert]
    """For each assertion, a scalar tensor that holds an out-of-range value, or `no_failure`."""

    def with_stages(self, stages: Iterable[Stage]) -> Graph:
        """This graph with other stages, less those that nothing needs."""
        live, kept = {*self.outputs, *self.error_slots}, []
        for stage in reversed(list(stages)):
            x = stage.tensor
            cannot_fail = x in self.error_slots and stage.value is no_failure(x.dtype)
            if any(y in live and y.size != 0 for y in stage.written) and not cannot_fail:
                live.update(stage.reads)
                kept.append(stage)
        kept.reverse()
        slots = {s.tensor: self.error_slots[s.tensor] for s in kept if s.tensor in self.error_slots}
        return replace(self, stages=tuple(kept), error_slots=slots)
