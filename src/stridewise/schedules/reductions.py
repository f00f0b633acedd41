"""Reductions inside a loop nest, each computed as soon as the loops it depends on are open."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, vector_length
from stridewise.coords.loops import estimate, trip_count
from stridewise.dtypes import DType, boolean
from stridewise.ir.nests import Load
from stridewise.ir.scalar import (
    Apply,
    Node,
    Op,
    apply,
    const,
    fma,
    identity,
    rewrite,
    select,
    substitute,
)
from stridewise.ir.stages import Lookup, Reduce, find, inside, outermost
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Cell, lane_of, tail_of
from stridewise.schedules.operands import is_contiguous, memory_order

ACCUMULATORS = 4
"""How many registers a reduction runs side by side, to hide the latency of each step."""
RUN = 64
"""Floats are summed in runs of this length, and so are the runs' sums, to keep the error small."""
_MOST_LEVELS = 4
_UNROLLED = 9  # Unrolling a window's taps lets their checks leave the loop over channels.
_ACROSS_LANES_COST = 8


def vector_cost(value: Node, along: Var | None, lanes: int) -> float:
    """Roughly the instructions for one element of `value`, with vectors along a loop or without."""
    extent = max(estimate(along.extent), 1) if along else 1
    used = extent / math.ceil(extent / lanes)
    cost = len(list(outermost(Apply, value))) / used
    for node in outermost((Load, Lookup, Reduce), value):
        if isinstance(node, Load):
            is_cheap = along is None or node.buffer.is_constant or is_contiguous(node, along, 4)
            cost += 1 / used if is_cheap else 1
            continue
        if isinstance(node, Lookup):
            cost += 1 if along in node.position.variables else vector_cost(node.body, along, lanes)
            continue
        share = trip_count(node.variables) / max(trip_count(value.variables), 1)
        if along in node.variables:
            cost += share * trip_count(node.axes) * vector_cost(node.term, along, lanes)
        else:
            best = min(vector_cost(node.term, v, lanes) for v in (*node.axes, None))
            cost += share * (trip_count(node.axes) * best + _ACROSS_LANES_COST)
    return cost


def vector_width(offsets: Iterable[Index], along: Var, most: int) -> int:
    """The widest vectors that `along` fills, unless shorter ones turn a gather into plain loads."""
    most = min(most, 1 << max(along.bounds[1], 0).bit_length())
    lengths = (vector_length(offset, (), along, most) for offset in offsets)
    return min((length for length in lengths if length >= 4), default=most)


def accumulated(so_far: Node, term: Node) -> Node:
    """`so_far + term`, as one multiply-add if the term is a product."""
    if isinstance(term, Apply) and term.op is Op.MUL:
        return fma(*term.operands, so_far)  # type: ignore[call-arg]
    return so_far + term


def combined(combiner: Op, so_far: Node, term: Node) -> Node:
    is_float_sum = combiner is Op.ADD and term.dtype.is_float
    return accumulated(so_far, term) if is_float_sum else apply(combiner, so_far, term)


def with_reductions_done(
    b: KernelBuilder, value: Node, lanes_of: Callable[[DType], int] = lambda _: 1
) -> Node:
    """Emit the reductions in `value` that the open loops determine, and put in their results.

    `lanes_of` gives the vector length for a type. One thread of a GPU has no vector unit.
    """

    def settle(node: Node) -> Node | None:
        return _reduce(b, node, lanes_of) if isinstance(node, Reduce) and b.can_emit(node) else None

    return rewrite(value, settle)


def _reduce(b: KernelBuilder, total: Reduce, lanes_of: Callable[[DType], int]) -> Node:
    axes = memory_order(total.term, total.axes)
    outer_lane = lane_of(total.variables)
    along, width = None, outer_lane.count if outer_lane else 1
    if not outer_lane:
        lanes = lanes_of(total.dtype)
        along = min((*reversed(axes), None), key=lambda v: vector_cost(total.term, v, lanes))
    if along:
        axes = [*(v for v in axes if v is not along), along]
        most = lanes * (ACCUMULATORS if estimate(along.extent) >= 2 * ACCUMULATORS * lanes else 1)
        width = vector_width((x.offset for x in find(Load, total.term)), along, most)
    neutral = identity(total.combiner, total.dtype)
    rounds = total.combiner is Op.ADD and total.dtype.is_float
    settles = total.dtype == boolean and total.combiner is not Op.XOR and width > 1

    def combine(so_far: Node, term: Node) -> Node:
        return combined(total.combiner, so_far, term)

    def is_open(cell: Cell) -> Node:
        """Whether more terms could change the result. One true term settles an `any`."""
        if not settles:
            return const(True, boolean)
        unchanged = b.cell(b.get(cell).eq(neutral), width)
        return b.across_lanes(Node.__and__ if along else Node.__or__, unchanged)

    @contextmanager
    def partial_sum(cell: Cell, is_long: bool) -> Iterator[Cell]:
        """Yield the cell to accumulate in. A long sum gets a new one, which is added to `cell`."""
        inner = b.cell(neutral, width) if rounds and is_long else cell
        yield inner
        if inner is not cell:
            b.set(cell, combine(b.get(cell), b.get(inner)))

    def run(
        cell: Cell, term: Node, loops: Sequence[Var], start: Index, count: Index, level: int
    ) -> None:
        """Accumulate `count` steps of the first loop from `start` on, in `level` levels of runs."""
        loop, *rest = loops
        stride = width if loop is along else 1
        if level > 1:
            length = stride * RUN ** (level - 1)
            with b.loop(ceil_div(count, length)) as i, b.when(is_open(cell)):
                part = b.part(count, i * length, length)
                with partial_sum(cell, is_long=True) as inner:
                    run(inner, term, loops, start + i * length, part, level - 1)
            return
        is_window = not along and trip_count(loops) <= _UNROLLED and not find(Reduce, term)
        for i in b.vectors(count, stride, _UNROLLED if is_window else 0):
            here = with_reductions_done(b, substitute(term, {loop: start + i}), lanes_of)
            if rest:
                is_long = not coords.at_most(coords.product(v.extent for v in total.axes), RUN)
                with b.when(is_open(cell)), partial_sum(cell, is_long) as inner:
                    nest(inner, here, rest)
                continue
            counted = select(inside(tail_of(i)), here, neutral)
            b.set(cell, combine(b.get(cell), counted))

    def nest(cell: Cell, term: Node, loops: Sequence[Var]) -> None:
        steps = loops[0].bounds[1] // (width if loops[0] is along else 1)
        levels = 1 + sum(steps >= 2 * RUN**level for level in range(1, _MOST_LEVELS))
        run(cell, term, loops, 0, loops[0].extent, levels if rounds or settles else 1)

    cell = b.cell(neutral, width)
    nest(cell, total.term, axes)
    return b.across_lanes(combine, cell) if along else b.get(cell, outer_lane or 0)
