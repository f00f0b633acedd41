"""Maps that rearrange their rows: flips, rolls, pads, interleavings and resizes.

A row is cut at its seams into stretches. A stretch is walked in blocks of so many vectors that each
block reads in the same pattern, and that pattern becomes plain loads and shuffles. Every store is
to consecutive elements.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index, Var, atoms, axis, ceil_div, maximum, minimum, product, stride
from stridewise.coords.expr import Div, Mod
from stridewise.coords.loops import estimate, extents, loop_variables, trip_count
from stridewise.ir.nests import Load, Nest, load
from stridewise.ir.scalar import Apply, Node, Op, const, index_value, rewrite, substitute, walk
from stridewise.ir.seams import choices, edges, pieces, seams
from stridewise.ir.stages import Lookup, find, is_map
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel, Lane, lane_in
from stridewise.kernel.shuffles import runs_of, shuffled
from stridewise.schedules.cpu.chip import Chip

_FEWEST_ELEMENTS = 1024
"""A smaller map is not worth the longer code."""
_CHUNK = 4096
"""How many elements of each stretch one task takes."""
_MOST_STRETCHES = 24
_MOST_VECTORS_IN_A_BLOCK = 16
_MOST_NODES = 2000


class Stretch(NamedTuple):
    loop: Var
    """It has the stretch's range within the row."""
    offset: Index
    value: Node
    block: int


class Rows(NamedTuple):
    outer: list[Var]
    length: Index
    stretches: list[Stretch]
    lanes: int


def as_rows(nest: Nest, chip: Chip) -> Rows | None:
    """The rows of a map, if plain vectors would need masks or gathers, and these do not."""
    if not is_map(nest.value) or trip_count(nest.axes) < _FEWEST_ELEMENTS:
        return None
    rows = _with_long_rows(nest, chip.lanes(nest.value.dtype))
    *outer, along = rows.axes
    if stride(rows.offset, along) != 1:
        return None
    lanes = _lanes(rows, chip)

    def cuts(piece: Nest, loop: Var) -> list[Index]:
        margins = *choices(piece.value), *edges(piece.value)
        return seams(margins, loop) if loop is piece.axes[-1] else []

    parts = [*itertools.islice(pieces(rows, cuts), _MOST_STRETCHES + 1)]
    stretches = [Stretch(x.axes[-1], x.offset, x.value, _block(x, lanes)) for x in parts]
    nodes = sum(len([*walk(x.value)]) * x.block // lanes for x in stretches)
    if len(stretches) > _MOST_STRETCHES or nodes > _MOST_NODES:
        return None
    longest = max(stretches, key=lambda x: estimate(x.loop.extent))
    value, lane = _typical_vector(longest.loop, longest.value, longest.block, lanes)
    reads = [x for x in find(Load, value) if _is_irregular(x, lane)]
    if not all(runs_of(x, lane) is not None or _is_loose(x, lane) for x in reads):
        return None
    gains = reads or len(stretches) > 1 or lanes > chip.lanes(nest.value.dtype)
    return Rows(outer, along.extent, stretches, lanes) if gains else None


def _lanes(rows: Nest, chip: Chip) -> int:
    """Narrow elements that are only moved, not computed with, can fill a whole register."""
    dtype = rows.value.dtype
    lanes = chip.vector_unit.bytes // dtype.itemsize
    moved = (x.dtype == dtype for x in find(Load, rows.value))
    computed = (x.dtype == dtype and x.op is not Op.SELECT for x in find(Apply, rows.value))
    is_move = all(moved) and not any(computed) and not find(Lookup, rows.value)
    is_long = estimate(rows.axes[-1].extent) >= 2 * lanes
    return lanes if is_move and is_long else chip.lanes(dtype)


def _with_long_rows(nest: Nest, lanes: int) -> Nest:
    """`nest` with its loops in stored order, and rows that are shorter than a vector joined."""
    *outer, along = nest.in_stored_order(nest.axes)
    length = along.extent
    is_short = isinstance(length, int) and 0 < length < lanes
    if not (is_short and outer and stride(nest.offset, outer[-1]) == length):
        return replace(nest, axes=(*outer, along))
    joined = axis(outer[-1].extent * length, along.name)
    at = {outer.pop(): joined // length, along: joined % length}
    offset, value = coords.substitute(nest.offset, at), substitute(nest.value, at)
    return _with_long_rows(Nest(nest.buffers, (*outer, joined), offset, value), lanes)


def _typical_vector(loop: Var, value: Node, block: int, lanes: int) -> tuple[Node, Lane]:
    """`value` in the first vector of any block."""
    start = axis(maximum(loop.extent // block, 2), "block") * block
    lane = Lane("lane", 0, lanes - 1, start, start + lanes)
    return substitute(value, {loop: loop.low + lane.position}), lane


def _block(piece: Nest, lanes: int) -> int:
    """The fewest whole vectors after which every quotient repeats its pattern, in elements."""
    for block in range(lanes, lanes * _MOST_VECTORS_IN_A_BLOCK + 1, lanes):
        value, lane = _typical_vector(piece.axes[-1], piece.value, block, lanes)
        divisions = (x for node in walk(value) for i in node.indices for x in atoms(i))
        mixed = {lane, *loop_variables(lane.start)}
        if not any(isinstance(x, Div | Mod) and x.variables >= mixed for x in divisions):
            return block
    return lanes


def _is_irregular(read: Load, lane: Lane) -> bool:
    return stride(read.offset, lane) not in (0, 1)


def _is_loose(read: Load, lane: Lane) -> bool:
    """Whether the stride is one that each call gives. Only such a gap can be negative."""
    step = stride(read.offset, lane)
    return step is not None and any(v.bounds[0] < 0 for v in coords.variables(step))


def schedule_rows(nest: Nest, rows: Rows, chip: Chip) -> Kernel:
    b, lanes = KernelBuilder(nest.buffers, chip.expand), rows.lanes
    tasks = (*extents(rows.outer), ceil_div(rows.length, _CHUNK))
    with b.parallel(product(tasks), min(estimate(rows.length), _CHUNK)) as task:
        *place, chunk = coords.unflatten(task, tasks)
        for stretch in rows.stretches:
            _walk(b, nest, stretch, dict(zip(rows.outer, place)), chunk, lanes)
    shape = " x ".join(map(str, (*extents(rows.outer), rows.length)))
    blocks = ", ".join(str(x.block) for x in rows.stretches)
    return b.finish("map", f"{shape}, in stretches with blocks of {blocks}")


def _walk(
    b: KernelBuilder,
    nest: Nest,
    stretch: Stretch,
    row: Mapping[Var, Index],
    chunk: Index,
    lanes: int,
) -> None:
    """Store a chunk of a stretch's whole blocks. The first chunk also takes what is left over."""
    loop, offset, value, block = stretch
    offset, value = coords.substitute(offset, row), _looked_up(b, substitute(value, row))

    def store(position: Index) -> None:
        at, lane = {loop: loop.low + position}, lane_in(position)
        here = _loaded(b, substitute(value, at), lane) if lane else substitute(value, at)
        b.store(nest.buffers[0], coords.substitute(offset, at), here)

    count, share = maximum(loop.extent, 0), ceil_div(_CHUNK, block)
    whole = count // block
    if whole != 0:
        with b.loop(minimum(whole, (chunk + 1) * share), chunk * share) as i:
            for start in range(0, block, lanes):
                store(b.lanes(i * block + start, lanes))
    with b.when(index_value(chunk) < 1):
        if isinstance(count, int):
            for start in range(count - count % block, count, lanes):
                width = min(lanes, 1 << (count - start - 1).bit_length())
                store(b.lanes(start, width, count))
        else:
            for position in b.vectors(count % block, lanes):
                store(whole * block + position)


def _looked_up(b: KernelBuilder, value: Node) -> Node:
    """`value`, with the positions that hold for the whole row found here."""

    def opened(node: Node) -> Node | None:
        if not (isinstance(node, Lookup) and b.can_emit(node.position)):
            return None
        place = b.locate(node.position, node.variable.low, node.variable.high)
        return substitute(node.body, {node.variable: place})

    return rewrite(value, opened)


def _loaded(b: KernelBuilder, value: Node, lane: Lane) -> Node:
    """`value`, with its irregular reads made here, where that saves a gather."""
    vectors = {}
    for read in (x for x in find(Load, value) if _is_irregular(x, lane) and b.can_emit(x)):
        if _is_loose(read, lane):
            vectors[read] = _by_stride(b, read, lane)
        elif (runs := runs_of(read, lane)) is not None:
            vectors[read] = shuffled(b, read, lane, runs)
    return substitute(value, vectors)


def _by_stride(b: KernelBuilder, read: Load, lane: Lane) -> Node:
    """A read that is a broadcast, a plain load or a gather, as the call's stride decides."""
    step, vector = stride(read.offset, lane), b.cell(const(0, read.dtype), lane.count)
    assert step is not None
    for known in (0, 1):
        with b.when(index_value(step).eq(known)):
            b.set(vector, load(read.buffer, read.offset + (known - step) * lane, read.checks))
    with b.when(index_value(step).ne(0) & index_value(step).ne(1)):
        b.set(vector, read)
    return b.get(vector, lane)
