"""Bringing a factor to workgroup memory, in coalesced vectors and through its prologue."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Chain, Check, Index, Var, axis, ceil_div, unproved, vector_length
from stridewise.coords.loops import step_length, trip_count
from stridewise.ir.nests import Load
from stridewise.ir.scalar import Const, Node, const, select, substitute
from stridewise.ir.stages import Lookup, find, inside, outermost
from stridewise.kernel.gpu.builder import GpuBuilder, guarded, pieces
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.kernel.ir import lane_of
from stridewise.schedules.gpu.shared_tiles import Access, Layout, SharedTile
from stridewise.schedules.gpu.tiling import Side, Tiling

_LEAST_COPY_BYTES = 4


class Feed(NamedTuple):
    """How a factor can be read from global memory."""

    length: int
    """The longest vector."""
    is_plain: bool
    """Whether it has no prologue."""
    runs_along_depth: bool = True

    def width(self, tiling: Tiling, side: Side) -> int:
        """The vectors that a thread takes of a slab."""
        line = tiling.slab if self.runs_along_depth else side.size
        # Matrix units are fed in the widest reads, even if that leaves threads idle.
        share = max(side.size * tiling.slab // tiling.threads, 1) if tiling.is_scalar else line
        return min(self.length, line & -line, share & -share)

    def is_copied(self, tiling: Tiling, side: Side, gpu: Gpu) -> bool:
        """Whether it goes to workgroup memory asynchronously, through no register."""
        is_wide = self.width(tiling, side) * side.fragment.dtype.itemsize >= _LEAST_COPY_BYTES
        return gpu.copies_asynchronously and self.is_plain and is_wide


class Factor(NamedTuple):
    """One side of a product: `value`, in terms of a row and a position in the depth."""

    value: Node
    row: Var
    depth: Var

    def feed(self) -> Feed:
        """Vectors run along the axis on which the largest read is best made."""
        main = max(find(Load, self.value), key=lambda x: trip_count(x.variables), default=None)
        if not main:
            return Feed(1, is_plain=False)
        lengths = {v: _aligned_length(main, v) for v in (self.depth, self.row)}
        along = min(lengths, key=lambda v: (-lengths[v], step_length(main.offset, v) or 1 << 62))
        return Feed(lengths[along], self.value is main, along is self.depth)


def _aligned_length(read: Load, along: Var) -> int:
    length = vector_length(read.offset, read.checks, along, VECTOR_BYTES // read.dtype.itemsize)
    while length > 1:
        starts = coords.substitute(read.offset, {along: axis(along.extent) * length})
        if along.extent % length == 0 == starts % length:
            break
        length //= 2
    return length


class Vector(NamedTuple):
    """One of a thread's parts of a slab."""

    value: Node
    place: Index
    """Where it goes in the workgroup buffer."""
    exists: tuple[Check, ...]
    """A small slab may have no part for some threads."""


class Stager:
    """Stages the slabs of one tile. Chains say where the tile's rows and a slab's steps lie."""

    def __init__(
        self,
        b: GpuBuilder,
        tiling: Tiling,
        side: Side,
        factor: Factor,
        at: Mapping[Var, Index],
        run: int = 0,
    ) -> None:
        """`run` is as for `SharedTile`."""
        self.b, self.factor, self.at = b, factor, at
        feed, size = factor.feed(), side.size * tiling.slab
        layout = Layout(factor.value.dtype, side.size, tiling.slab, feed.runs_along_depth)
        self.width = feed.width(tiling, side)
        self.turns = ceil_div(size, tiling.threads * self.width)
        self.is_asynchronous = feed.is_copied(tiling, side, b.gpu)

        # Neighbouring threads take neighbouring vectors of a line.
        shape = (self.turns, tiling.threads, self.width)
        lines = Chain((side.size, tiling.slab))
        lines = lines.pass_through((0, 1) if layout.runs_along_depth else (1, 0)).merge(0, 2)
        self.chain = lines.pad(0, 0, coords.product(shape) - size).unmerge(0, shape)
        (row, depth), _ = self.chain.apply((0, b.thread, 0))
        self.tile = SharedTile(b, tiling, side, layout, Access(row, depth, self.width), run)

    def copy(self, rows: Chain, steps: Chain) -> None:
        b, dtype = self.b, self.tile.layout.dtype
        for (read, place, exists), _ in self._vectors(rows, steps):
            lane = lane_of(coords.variables(place))
            with b.when(inside(exists)):
                if isinstance(read, Load):
                    (source,) = pieces(dtype, read.offset, read.checks, lane)
                    (target,) = pieces(dtype, place, (), lane)
                    b.copy(read.buffer, source, self.tile.buffer, target.offset)
                else:  # It lies wholly in padding.
                    b.store(self.tile.buffer, place, read)

    def fetch(self, rows: Chain, steps: Chain) -> list[Vector]:
        """Start the global reads. The prologue is left for `store`, so that nothing waits yet."""
        fetched = []
        for (value, place, exists), in_depth in self._vectors(rows, steps):
            value = guarded(value, exists)
            reads = list(outermost(Load | Lookup, value))
            # Past the end of the depth, the factor must be zero whatever its prologue makes of one.
            masked = substitute(value, {x: const(0, x.dtype) for x in reads if isinstance(x, Load)})
            if not (isinstance(masked, Const) and masked.value == 0):
                value = select(inside(in_depth), value, 0)
            value = substitute(value, {read: self.b.hold(read) for read in reads})
            fetched.append(Vector(value, place, exists))
        return fetched

    def store(self, fetched: list[Vector]) -> None:
        for value, place, exists in fetched:
            self.b.store(self.tile.buffer, place, value, exists)

    def _vectors(self, rows: Chain, steps: Chain) -> Iterator[tuple[Vector, tuple[Check, ...]]]:
        """Each with the checks that it lies within the depth."""
        factor, lane = self.factor, self.b.lanes(0, self.width)
        for turn in range(coords.bounds(self.turns)[1]):
            (row, step), exists = self.chain.apply((turn, self.b.thread, lane))
            ((i,), in_rows), ((j,), in_depth) = rows.apply((row,)), steps.apply((step,))
            value = substitute(factor.value, {**self.at, factor.row: i, factor.depth: j})
            value = guarded(value, unproved(in_rows + in_depth))
            yield Vector(value, self.tile.layout.offset(row, step), exists), in_depth
