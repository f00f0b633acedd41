"""The general schedule: maps, gathers, reductions, norms, pools and depthwise convolutions.

The loops that every reduction depends on are the rows. A team of threads takes a row: it shares
out each reduction, and then the row's elements. A map's rows are single vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Check, Index, Shape, Var, ceil_div, minimum, product, unflatten
from stridewise.coords.loops import estimate, extents, step_length
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import Node, identity, rewrite, select, substitute
from stridewise.ir.stages import Reduce, find, inside, reduce
from stridewise.kernel.gpu.builder import GpuBuilder, segments
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.kernel.ir import Kernel, Lane
from stridewise.schedules.gpu.teams import FEW_STEPS, LONG_SIZE, Formation, Team, combined
from stridewise.schedules.operands import memory_order, with_weights_along
from stridewise.schedules.reductions import with_reductions_done


class _Walk(NamedTuple):
    """Loops as one sequence of vectors, which run along the last."""

    loops: Sequence[Var]
    width: int = 1

    @staticmethod
    def over(loops: Sequence[Var], accesses: Sequence[Load]) -> _Walk:
        """A walk in the widest vectors that leave no tail, and are one segment in some access."""
        moving = [x for x in accesses if loops and loops[-1] in x.variables]
        widest = max((x.dtype.itemsize for x in moving), default=VECTOR_BYTES)
        width = max(VECTOR_BYTES // max(widest, 2), 2) if moving else 1
        while width > 1 and not any(_is_one_segment(x, loops[-1], width) for x in moving):
            width //= 2
        return _Walk(loops, width)

    @property
    def shape(self) -> Shape:
        return (*extents(self.loops[:-1]), *(v.extent // self.width for v in self.loops[-1:]))

    def at(self, b: GpuBuilder, place: Sequence[Index]) -> dict[Var, Index]:
        last = (i * self.width + b.lanes(0, self.width) for i in place[-1:])
        return dict(zip(self.loops, (*place[:-1], *last)))


def _is_one_segment(access: Load, along: Var, width: int) -> bool:
    if along.extent % width != 0:
        return False
    lane = Lane("lane", 0, width - 1, 0, width)
    start = coords.axis(along.extent // width) * width
    offset = coords.substitute(access.offset, {along: start + lane})
    return len(segments(access.dtype, offset, (), lane)) == 1


def schedule_loops(nest: Nest, gpu: Gpu) -> Kernel:
    b, output, value = GpuBuilder(nest.buffers, gpu), nest.buffers[0], nest.value
    totals, store = find(Reduce, value), Load(output.dtype, output, nest.offset, ())
    axes = nest.in_stored_order(nest.axes)
    rows = [v for v in axes if all(v in total.variables for total in totals)]
    elements = _Walk.over([v for v in axes if v not in rows], [store, *find(Load, value)])
    walks = [elements, *map(_walk_of, totals)]
    steps = max(estimate(product(walk.shape), LONG_SIZE) for walk in walks)
    is_interleaved = bool(totals) and _rows_are_adjacent(rows, totals)
    if any(not total.variables.isdisjoint(elements.loops) for total in totals):
        # Each element has a reduction of its own, so a member should take only one vector.
        steps = max(steps, estimate(product(elements.shape), LONG_SIZE) * FEW_STEPS)
        is_interleaved = False
    formation = Formation.choose(product(extents(rows)), steps, is_interleaved)

    across = _Walk(rows)
    if rows and formation.size == 1 and not elements.loops:
        value = with_weights_along(b, value, rows[-1])
        if is_interleaved or not totals:
            across = _Walk.over(rows, [store, *find(Load, value)])
            formation = Formation.choose(product(across.shape), 1, is_interleaved)
    team = Team(b, across.shape, formation)
    row = across.at(b, team.row)

    def settle(node: Node) -> Node | None:
        return _shared_out(b, team, node) if isinstance(node, Reduce) and b.can_emit(node) else None

    value = substitute(value, row)
    value = rewrite(value, settle) if team.size > 1 else with_reductions_done(b, value)
    count = product(elements.shape)
    with b.loop(ceil_div(count, team.size)) as i:
        number = i * team.size + team.member
        with b.when(inside(team.checks + coords.unproved([Check(number, count)]))):
            at = elements.at(b, unflatten(b.bind(number, 0, count - 1), elements.shape))
            here = with_reductions_done(b, substitute(value, at))
            b.store(output, coords.substitute(nest.offset, row | at), here)

    words = [" x ".join(str(v.extent) for v in axes) or "scalar"]
    if totals:
        words.append(str(formation))
    width = max(walk.width for walk in (across, *(walks if team.size > 1 else [elements])))
    if width > 1:
        words.append(f"vectors of {width}")
    return b.finish("reduce" if totals else "map", ", ".join(words))


def _walk_of(total: Reduce) -> _Walk:
    return _Walk.over(memory_order(total.term, total.axes), find(Load, total.term))


def _rows_are_adjacent(rows: Sequence[Var], totals: Sequence[Reduce]) -> bool:
    """Whether the next row is nearer in memory than the next term of a reduction."""

    def nearest(read: Load, loops: Sequence[Var]) -> float:
        strides = (step_length(read.offset, v) for v in loops if v in read.variables)
        return min(strides, default=float("inf"))

    reads = [(x, total.axes) for total in totals for x in find(Load, total.term)]
    if not reads:
        return False
    read, loops = max(
        reads, key=lambda x: estimate(product(extents(x[0].variables & {*rows, *x[1]})))
    )
    return nearest(read, rows[-1:]) <= nearest(read, loops)


def _shared_out(b: GpuBuilder, team: Team, total: Reduce) -> Node:
    """Each member takes every `team.size`th vector. Past the end it reads and drops the last."""
    walk, combiner = _walk_of(total), total.combiner
    count = product(walk.shape)
    step = b.placeholder(ceil_div(count, team.size))
    number = step * team.size + team.member
    term = substitute(total.term, walk.at(b, unflatten(minimum(number, count - 1), walk.shape)))
    exists = inside(coords.unproved([Check(number, count)]))
    term = select(exists, term, identity(combiner, total.dtype))
    share = substitute(term, {step: 0}) if step.extent == 1 else reduce((step,), combiner, term)
    share = with_reductions_done(b, share)
    return team.total(combiner, combined(combiner, [b.pick(share, i) for i in range(walk.width)]))
