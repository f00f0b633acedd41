"""Scans, merges, scatters and folds. An element has one writer, so all runs give the same bits."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stridewise import coords
from stridewise.coords import Check, Index, Shape, ceil_div, minimum, product, unflatten, unproved
from stridewise.coords.loops import estimate, extents
from stridewise.dtypes import i32
from stridewise.ir.nests import Nest, load
from stridewise.ir.scalar import Node, Op, apply, const, identity, index_value, select, substitute
from stridewise.ir.stages import Carried, Fold, InclusiveScan, Merging, Scattered, inside
from stridewise.kernel.gpu.builder import GpuBuilder, below
from stridewise.kernel.gpu.chip import Gpu
from stridewise.kernel.ir import Kernel
from stridewise.schedules.gpu.teams import LONG_SIZE, Formation, Team

_RUN = 4
"""How many consecutive elements of a scan a thread takes at a time."""
_LEAST_SHARE, _MOST_SHARE = 8, 1024
"""How many elements of a scatter's row one thread may own."""
_SCATTER_THREADS = 256
_UNROLLED = 16
_LONG_FOLD = 1 << 12


@contextmanager
def _thread_for_each(b: GpuBuilder, shape: Shape) -> Iterator[Sequence[Index]]:
    team = Team(b, shape, Formation.choose(product(shape), 1, is_interleaved=False))
    with b.when(inside(team.checks)):
        yield team.row


def schedule_scan(nest: Nest, scan: InclusiveScan, gpu: Gpu) -> Kernel:
    """A team goes along its row a tile at a time, and carries the total from one to the next."""
    b = GpuBuilder(nest.buffers, gpu)
    axes, length = nest.in_stored_order(nest.axes), scan.along.extent
    rows, combiner = [v for v in axes if v is not scan.along], scan.combiner
    wide = scan.dtype.arithmetic
    neutral, rounds = identity(combiner, wide), wide.is_float and combiner is Op.ADD
    steps = estimate(length, LONG_SIZE) // _RUN
    if wide.is_float and combiner is Op.MUL:
        steps //= 1 << 10  # Regrouping may give zero times infinity, so only long rows are shared.
    formation = Formation.choose(product(extents(rows)), steps, axes[-1] is not scan.along)
    team = Team(b, extents(rows), formation)
    row = dict(zip(rows, team.row))
    join = functools.partial(apply, combiner)
    carry, lost = b.cell(neutral), b.cell(neutral)
    with b.loop(ceil_div(length, team.size * _RUN)) as tile:
        places = [(tile * team.size + team.member) * _RUN + i for i in range(_RUN)]
        # What is read past the end reaches no element that is stored.
        terms = (substitute(scan.term, row | {scan.along: minimum(i, length - 1)}) for i in places)
        running = [*map(b.hold, itertools.accumulate((x.to(wide) for x in terms), join))]
        before, total = team.prefix(combiner, running[-1])
        so_far, error = b.get(carry), b.get(lost)
        for i, value in zip(places, running):
            offset = coords.substitute(nest.offset, row | {scan.along: i})
            value = join(so_far, join(join(error, before) if rounds else before, value))
            checks = team.checks + unproved([Check(i, length)])
            b.store(nest.buffers[0], offset, value.to(scan.dtype), checks)
        if rounds:  # Eager's running total is an f64. Kahan's compensation stands in for it.
            total += error
            missing = total - ((so_far + total) - so_far)
            b.set(lost, select(abs(missing) < math.inf, missing, 0))
        b.set(carry, join(so_far, total))
    return b.finish("scan", f"{product(extents(rows))} rows of {length}, {formation}")


def schedule_merge(nest: Nest, merge: Merging, gpu: Gpu) -> Kernel:
    """Each item finds its place: a binary search in every run counts the items before it."""
    b = GpuBuilder(nest.buffers, gpu)
    axes, size = nest.in_stored_order(nest.axes), merge.along.extent
    span = merge.length * merge.count
    with _thread_for_each(b, extents(axes)) as place:
        at = dict(zip(axes, place))
        me = at[merge.along]
        first = b.bind(me // span * span)
        key, rank = b.hold(substitute(merge.key, at)), b.cell(_position(first))
        with b.loop(minimum(merge.count, ceil_div(size, merge.length))) as run:
            start = first + run * merge.length
            end = _position(start + minimum(merge.length, size - start))
            found = b.cell(_position(start))
            with b.loop(merge.length.bit_length()) as level:
                probe = b.hold(b.get(found) + (const(merge.length, i32) >> _position(level)) - 1)
                other = substitute(merge.key, at | {merge.along: b.locate(probe, 0, size - 1)})
                precedes = select(probe < _position(me), other <= key, other < key)
                b.set(found, select((probe < end) & precedes, probe + 1, b.get(found)))
            b.set(rank, b.get(rank) + b.get(found) - _position(start))
        item = b.hold(substitute(merge.item, at))
        at[merge.along] = b.locate(b.get(rank), 0, size - 1)
        b.store(nest.buffers[0], coords.substitute(nest.offset, at), item)
    return b.finish("sort", f"rows of {size}, merging {merge.count} runs of {merge.length}")


def _position(index: Index) -> Node:
    return index_value(index, i32)


def schedule_scatter(nest: Nest, scatter: Scattered, gpu: Gpu) -> Kernel:
    """A thread owns a share of a row, which it copies unless the scatter is in place.

    It looks at all of the row's updates in order, and applies those that land in its share.
    """
    b = GpuBuilder(nest.buffers, gpu)
    output, axes = nest.buffers[0], nest.in_stored_order(nest.axes)
    targets = [v for v in axes if v in scatter.along]
    rows = [v for v in axes if v not in targets]
    size, steps = (product(extents(loops)) for loops in (targets, scatter.steps))
    if is_in_place := nest.scatters_in_place:
        # The work must not grow with the tensor, so there are only enough owners for a workgroup.
        spare = _SCATTER_THREADS // max(estimate(product(extents(rows))), 1)
        owner = b.placeholder(max(min(spare, estimate(steps), estimate(size)), 1))
    else:
        # Every owner looks at every update, so shares grow with those, as long as threads remain.
        spare = estimate(size * product(extents(rows))) // _SCATTER_THREADS
        share = min(max(min(estimate(steps), spare), _LEAST_SHARE), _MOST_SHARE)
        owner = b.placeholder(ceil_div(size, share))
    threads = [*rows, owner] if axes and axes[-1] in targets else [owner, *rows]
    with _thread_for_each(b, extents(threads)) as place:
        row = dict(zip(threads, place))
        me, owners = row.pop(owner), owner.extent
        if not is_in_place:
            with b.loop(minimum(share, size)) as i, b.when(below(i * owners + me, size)):
                element = b.bind(i * owners + me, 0, size - 1)
                at = row | dict(zip(targets, unflatten(element, extents(targets))))
                b.store(output, coords.substitute(nest.offset, at), substitute(scatter.base, at))
        with b.loop(steps) as i:
            at = row | dict(zip(scatter.steps, unflatten(i, extents(scatter.steps))))
            for v, position in zip(scatter.along, scatter.positions):
                at = at | {v: b.locate(substitute(position, at), v.low, v.high)}
            element = coords.flatten([at[v] for v in targets], extents(targets))
            is_mine = inside(unproved([Check(element % owners - me, 1)]))
            with b.when(is_mine), b.when(substitute(scatter.lands, at)):
                offset, new = coords.substitute(nest.offset, at), substitute(scatter.update, at)
                if scatter.combiner:
                    new = apply(scatter.combiner, load(output, offset), new)
                b.store(output, offset, new)
    how = f"{steps} updates a row in order, {owners} threads a row"
    return b.finish("scatter", how + ", in place" * is_in_place)


def schedule_fold(nest: Nest, fold: Fold, gpu: Gpu) -> Kernel:
    """The steps run in order, so a result has one thread."""
    b = GpuBuilder(nest.buffers, gpu)
    axes, shape = nest.in_stored_order(nest.axes), extents(fold.steps)
    steps = product(shape)
    unrolled = _UNROLLED if coords.bounds(steps)[1] > _LONG_FOLD else 1
    with _thread_for_each(b, extents(axes)) as place:
        row = dict(zip(axes, place))
        cells = [b.cell(substitute(node, row)) for node in fold.initial]

        def step(number: Index) -> None:
            at = row | dict(zip(fold.steps, unflatten(number, shape)))
            so_far = {Carried(cell.dtype, i): b.get(cell) for i, cell in enumerate(cells)}
            for cell, update in zip(cells, fold.updates):
                b.set(cell, substitute(substitute(update, at), so_far))

        with b.loop(steps // unrolled) as i:
            for j in range(unrolled):
                step(i * unrolled + j)
        with b.loop(steps % unrolled) as i:
            step(steps // unrolled * unrolled + i)
        b.store(nest.buffers[0], coords.substitute(nest.offset, row), b.get(cells[0]))
    return b.finish("fold", f"{steps} steps in order")
