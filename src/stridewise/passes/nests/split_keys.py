"""Splitting attention's keys into parts, so that a few queries can keep many processors busy.

One launch attends to each part by itself, and another merges the parts. A call with many queries or
few keys runs the original launch instead of those two. Only sizes decide that, and the parts have a
fixed length, so the bits of the result do not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from stridewise.coords import (
    Index,
    Var,
    at_most,
    axis,
    ceil_div,
    clamp,
    flatten,
    minimum,
    product,
    round_up,
    substitute,
    unflatten,
)
from stridewise.coords.loops import extents, static_factor
from stridewise.dtypes import f32
from stridewise.ir import scalar
from stridewise.ir.nests import Buffer, Launch, Nest, Nests, load
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, select
from stridewise.ir.stages import Attend, AttendToPart, find, reduce
from stridewise.passes.nests.pieces import tidied
from stridewise.passes.stages.attention import AttentionAxes
from stridewise.support.debug_hooks import compiler_pass

_LINE = 16
"""Each row of partial results is padded to a multiple of this, so threads share no cache line."""
_PARTIALS = Buffer("partials", f32)


class KeySplit(NamedTuple):
    """Parts of `length` keys, for the calls in which the axis `row` has at most `most_rows`."""

    length: int
    row: Var
    most_rows: int


KeySplitter: TypeAlias = Callable[[Nest], KeySplit | None]


@compiler_pass
def split_keys(nests: Nests, choose: KeySplitter) -> Nests:
    return replace(nests, launches=tuple(x for y in nests.launches for x in _split(y, choose)))


def _split(whole: Launch, choose: KeySplitter) -> Iterator[Launch]:
    found = find(Attend, whole.nest.value)
    split = choose(whole.nest) if found else None
    is_split = _is_split(whole.nest, found[0], split) if split else 0
    if is_split != 1:
        yield replace(whole, runs=1 - is_split)
    if not split or is_split == 0:
        return
    partials, parts, merge = _in_two_nests(_with_few_rows(whole.nest, split), split.length)
    continues = whole.continues or is_split != 1
    yield tidied(Launch(parts, (partials, *whole.tensors), whole.origins, runs=is_split))
    yield tidied(Launch(merge, (*whole.tensors, partials), whole.origins, {}, continues, is_split))


def _is_split(nest: Nest, attend: Attend, split: KeySplit) -> Index:
    """1 at the sizes at which the keys are split, and 0 at the others."""
    rows, keys = split.row.extent, product(extents(attend.axes))
    # Where there is a query for each key, as in an encoder, few queries never have many keys.
    if at_most(keys, rows) and split.most_rows <= split.length:
        return 0
    features = AttentionAxes.of(nest.axes, attend).features
    if len(features) != 1 or static_factor(rows) > split.most_rows:
        return 0
    return clamp(split.most_rows + 1 - rows, 0, 1) * clamp(keys - split.length, 0, 1)


def _with_few_rows(nest: Nest, split: KeySplit) -> Nest:
    """`nest`, saying that its rows are few. That bounds the partial results and the tiles."""
    rows, factor = split.row.extent, static_factor(split.row.extent)
    few = factor * minimum(rows // factor, split.most_rows // factor)
    stage = nest.stage.reindexed({} if few == rows else {split.row: axis(few)})
    return Nest(nest.buffers, stage.axes, stage.at[0], stage.value)


def _in_two_nests(nest: Nest, length: int) -> tuple[Value, Nest, Nest]:
    """The tensor of partial results, the nest that writes it, and the one that merges them."""
    (attend,) = find(Attend, nest.value)
    heads, queries, (feature,) = AttentionAxes.of(nest.in_stored_order(nest.axes), attend)
    # All the queries that share keys make one axis. Static extents go last, to divide by.
    queries = sorted(queries, key=lambda v: isinstance(v.extent, int))
    rows, keys = product(extents(queries)), product(extents(attend.axes))
    part, row = axis(ceil_div(keys, length)), axis(rows) if queries else 0
    shape = *extents(heads), part.extent, rows, round_up(feature.extent + 2, _LINE)

    fields = attend.axes, attend.score, attend.value, attend.masked_is_zero, attend.may_round
    each = AttendToPart(attend.dtype, *fields, part, length, nest.value.dtype)
    each_row = scalar.substitute(each, dict(zip(queries, unflatten(row, extents(queries)))))
    at = *heads, part, row, feature
    axes = tuple(v for v in at if isinstance(v, Var))
    parts = Nest((_PARTIALS, *nest.buffers), axes, flatten(at, shape), each_row)

    offset = flatten((*heads, part, flatten(queries, extents(queries)), feature), shape)
    value = scalar.substitute(nest.value, {attend: _merged(attend, offset, part, feature)})
    merge = replace(nest, buffers=(*nest.buffers, _PARTIALS), value=value)
    return Value(f32, shape), parts, merge


def _merged(attend: Attend, offset: Index, part: Var, feature: Var) -> Node:
    """The value of `attend`, from those of its parts, which lie at `offset`."""

    def over_parts(combiner: Op, term: Node) -> Node:
        which = axis(part.extent)
        return reduce((which,), combiner, scalar.substitute(term, {part: which}))

    peak_offset = substitute(offset, {feature: feature.extent})
    sums, peak, total = (load(_PARTIALS, x) for x in (offset, peak_offset, peak_offset + 1))
    highest = over_parts(Op.MAX, peak)
    # If every score is -inf, subtracting their maximum would give NaN.
    weight = apply(Op.EXP, peak - select(highest.eq(-math.inf), 0, highest))
    return over_parts(Op.ADD, weight * sums) * attend.scale(over_parts(Op.ADD, weight * total))
