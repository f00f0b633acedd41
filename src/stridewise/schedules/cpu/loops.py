"""The general schedule: maps, norms, pools, depthwise convolutions and scans, as plain loop nests.

Loops that a reduction depends on go outermost, so that it runs once for each row. Vectors run
along whichever loop makes the most accesses contiguous, which may be one of a reduction's own.
"""

from __future__ import annotations

from collections.abc import Sequence

from stridewise import coords
from stridewise.coords import Index, Var, axis, ceil_div, minimum, product, unflatten
from stridewise.coords.loops import estimate, step_length, trip_count
from stridewise.dtypes import f64
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import Apply, Node, apply, identity, substitute
from stridewise.ir.stages import InclusiveScan, Lookup, Reduce, find, is_map
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel, lane_in
from stridewise.kernel.math.cpu import ELEMENTARY
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.cpu.lookahead import with_lookahead
from stridewise.schedules.cpu.reuse import with_row_kept
from stridewise.schedules.operands import is_contiguous, with_weights_along
from stridewise.schedules.reductions import (
    ACCUMULATORS,
    vector_cost,
    vector_width,
    with_reductions_done,
)

_CHUNK = 2048
"""How many elements of the vector loop one task takes."""
_STRIDED_CHUNK = 64
"""A transpose takes fewer, because it comes back to each cache line that it gathers from."""
_WORTH_HOISTING = 16
_REPEATS = 8
"""So many share hoisted work. With more, what they gather from would outgrow the cache."""
_DEEP_LOOKUP = 3
"""A lookup that waits for this many others, as in a bisection, leaves the chip idle."""


def schedule_loops(nest: Nest, chip: Chip) -> Kernel:
    nest, repeat = _with_cheap_axis(nest)
    b, output = KernelBuilder(nest.buffers, chip.expand), nest.buffers[0]
    scan = nest.value if isinstance(nest.value, InclusiveScan) else None
    value = scan.term if scan else nest.value
    totals = find(Reduce, value)
    row_sets = [set(nest.axes) & total.variables for total in totals]
    if scan:
        row_sets.append(set(nest.axes) - {scan.along})
    if repeat:
        row_sets.append(set(nest.axes) - {repeat})
    axes = sorted(
        nest.axes,
        key=lambda v: (-sum(v in rows for rows in row_sets), -step_length(nest.offset, v)),
    )
    shared = [v for v in axes if all(v in rows for rows in row_sets)]
    serial = axes[len(shared) :]

    lanes = chip.lanes(value.dtype)
    store = Load(output.dtype, output, nest.offset, ())
    candidates = [
        v for v in reversed(shared[-1:] if repeat else axes) if not (scan and v is scan.along)
    ]
    along = min(
        (*candidates, None),
        key=lambda v: vector_cost(value, v, lanes) + vector_cost(store, v, lanes),
    )
    width = chunk = 1
    if along:
        value = with_weights_along(b, value, along)
        accesses = find(Load, value, store)
        spanning = [total for total in totals if along in total.variables]
        most_lanes = lanes * (ACCUMULATORS if spanning else _side_by_side(nest, along, lanes))
        width = vector_width((x.offset for x in accesses), along, most_lanes)
        is_strided = not all(is_contiguous(x, along, min(width, 4)) for x in accesses)
        work = trip_count(serial) * max((trip_count(total.axes) for total in spanning), default=1)
        elements = _STRIDED_CHUNK if is_strided else _CHUNK // max(work, 1)
        chunk = max(elements // width, 1) * width
        if is_strided and along in shared and not repeat:
            shared.sort(key=lambda v: v is not along)
        if outer := [v for v in shared if v is not along]:
            value = with_lookahead(value, outer[-1], along)

    def descend(loops: Sequence[tuple[Var, Index, Index]], value: Node, offset: Index) -> None:
        """Open `loops`, each a variable with its start and its count, and store at the bottom."""
        if loops and loops[0][0] in serial:
            value = with_row_kept(b, value, loops[0][0], chip)
        value = with_reductions_done(b, value, chip.lanes)
        if not loops:
            b.store(output, offset, value)
            return
        (loop, start, count), *rest = loops
        if scan and loop is scan.along:
            lane = lane_in(offset)
            # Eager keeps the running total of floats in f64.
            wide = f64 if value.dtype.is_float else value.dtype
            running = b.cell(identity(scan.combiner, wide), lane.count if lane else 1)
        for i in b.vectors(count, width if loop is along else 1, short_tail=True):
            here = substitute(value, {loop: start + i})
            if scan and loop is scan.along:
                term = with_reductions_done(b, here, chip.lanes).to(wide)
                b.set(running, apply(scan.combiner, b.get(running), term))
                here = b.get(running, offset).to(value.dtype)
            descend(rest, here, coords.substitute(offset, {loop: start + i}))

    tasks = tuple(ceil_div(v.extent, chunk) if v is along else v.extent for v in shared)
    points = trip_count(axes) + sum(trip_count({*total.variables, *total.axes}) for total in totals)
    steps = points // max(estimate(product(tasks)), 1)
    with b.parallel(product(tasks), steps) as task:
        at = dict(zip(shared, unflatten(task, tasks)))
        loops: list[tuple[Var, Index, Index]] = [(v, 0, v.extent) for v in serial]
        if along in shared and along:
            start = at.pop(along) * chunk
            loops.insert(0, (along, start, _chunk_length(b, along.extent, start, chunk, width)))
        descend(loops, substitute(value, at), coords.substitute(nest.offset, at))
    kind = "scan" if scan else "reduce" if totals else "map"
    shape = " x ".join(str(v.extent) for v in axes) or "scalar"
    return b.finish(kind, f"{shape}, vectors of {width}" if along else shape)


def cheap_axis(nest: Nest) -> Var | None:
    """An outer axis that most of a gather's work ignores, such as a sampled image's channels.

    As the innermost loop, it lets LLVM do that work once.
    """
    work = find(Apply, nest.value) if is_map(nest.value) and nest.gathered else []
    for v in reversed(nest.in_stored_order(nest.axes)[:-1]):
        if sum(v not in x.variables for x in work) >= max(_WORTH_HOISTING, len(work) / 2):
            return v
    return None


def _with_cheap_axis(nest: Nest) -> tuple[Nest, Var | None]:
    """`nest`, with a short part split off its cheap axis, and that part."""
    whole = cheap_axis(nest)
    if not whole or whole.extent == _REPEATS or whole.extent % _REPEATS != 0:
        return nest, whole
    repeat = axis(_REPEATS)
    stage = nest.stage.reindexed({whole: axis(whole.extent // _REPEATS) * _REPEATS + repeat})
    return Nest(nest.buffers, stage.axes, stage.at[0], stage.value), repeat


def _side_by_side(nest: Nest, along: Var, lanes: int) -> int:
    """How many registers a step takes, so that their long chains of instructions overlap."""
    if estimate(along.extent) < 4 * ACCUMULATORS * lanes:
        return 1
    depths = (len(find(Lookup, x.position)) for x in find(Lookup, nest.value))
    if isinstance(nest.value, InclusiveScan) or max(depths, default=0) >= _DEEP_LOOKUP:
        return ACCUMULATORS
    return 2 if any(x.op in ELEMENTARY for x in find(Apply, nest.value)) else 1


def _chunk_length(b: KernelBuilder, extent: Index, start: Index, chunk: int, width: int) -> Index:
    """The length of a chunk that may be the last, in a form that shows when it has no tail."""
    if extent % chunk == 0:
        return chunk
    if extent % width == 0:
        return b.bind(minimum(chunk // width, (extent - start) // width), 1) * width
    return b.bind(minimum(chunk, extent - start), 1)
