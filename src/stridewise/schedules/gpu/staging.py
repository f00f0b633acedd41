"""Bringing an operand to workgroup memory, in coalesced vectors and through its prologue."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Chain, Check, Index, Var, axis, ceil_div, unproved, vector_length
from stridewise.coords.loops import step_length, trip_count
from stridewise.ir.nests import Load
from stridewise.ir.scalar import Const, Node, const, select, substitute
from stridewise.ir.stages import Lookup, find, inside, outermost
from stridewise.kernel.gpu.builder import GpuBuilder, guarded, segments
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.kernel.ir import lane_in
from stridewise.schedules.gpu.shared_tiles import Access, Layout, SharedTile
from stridewise.schedules.gpu.tiling import Side, Tiling

_LEAST_COPY_BYTES = 4


class Feed(NamedTuple):
    """How an operand can be read from global memory."""

    length: int
    """The longest vector that one read can take."""
    is_plain: bool
    """Whether it has no prologue."""
    is_k_major: bool = True

    def width(self, tiling: Tiling, side: Side) -> int:
        """The length of the vectors in which a thread reads its share of a K block."""
        line = tiling.kc if self.is_k_major else side.size
        # Matrix units are fed in the widest reads, even if that leaves threads idle.
        share = max(side.size * tiling.kc // tiling.threads, 1) if tiling.is_scalar else line
        return min(self.length, line & -line, share & -share)

    def is_copied(self, tiling: Tiling, side: Side, gpu: Gpu) -> bool:
        """Whether it goes to workgroup memory asynchronously, through no register."""
        is_wide = self.width(tiling, side) * side.fragment.dtype.itemsize >= _LEAST_COPY_BYTES
        return gpu.copies_asynchronously and self.is_plain and is_wide


class GemmOperand(NamedTuple):
    """One side of a contraction: `value`, in terms of a row and a position along K."""

    value: Node
    row: Var
    k: Var

    def feed(self) -> Feed:
        """Vectors run along the axis that suits the largest read best."""
        main = max(find(Load, self.value), key=lambda x: trip_count(x.variables), default=None)
        if not main:
            return Feed(1, is_plain=False)
        lengths = {v: _aligned_length(main, v) for v in (self.k, self.row)}
        along = min(lengths, key=lambda v: (-lengths[v], step_length(main.offset, v) or 1 << 62))
        return Feed(lengths[along], self.value is main, along is self.k)


def _aligned_length(read: Load, along: Var) -> int:
    length = vector_length(read.offset, read.checks, along, VECTOR_BYTES // read.dtype.itemsize)
    while length > 1:
        starts = coords.substitute(read.offset, {along: axis(along.extent) * length})
        if along.extent % length == 0 and starts % length == 0:
            break
        length //= 2
    return length


class Vector(NamedTuple):
    """One of a thread's parts of a K block."""

    value: Node
    place: Index
    """Where it goes in the workgroup buffer."""
    exists: tuple[Check, ...]
    """A small K block may have no part for some threads."""


class Stager:
    """Stages the K blocks of one tile. Chains say where the tile's rows and a K block lie."""

    def __init__(
        self,
        b: GpuBuilder,
        tiling: Tiling,
        side: Side,
        operand: GemmOperand,
        at: Mapping[Var, Index],
        run: int = 0,
    ) -> None:
        """`run` says how many of a thread's rows are to lie together."""
        self.b, self.operand, self.at = b, operand, at
        feed, size = operand.feed(), side.size * tiling.kc
        layout = Layout(operand.value.dtype, side.size, tiling.kc, feed.is_k_major)
        self.width = feed.width(tiling, side)
        self.repeats = ceil_div(size, tiling.threads * self.width)
        self.is_asynchronous = feed.is_copied(tiling, side, b.gpu)

        # Neighbouring threads take neighbouring vectors of a line.
        shape = (self.repeats, tiling.threads, self.width)
        lines = Chain((side.size, tiling.kc))
        lines = lines.pass_through((0, 1) if layout.is_k_major else (1, 0)).merge(0, 2)
        self.chain = lines.pad(0, 0, coords.product(shape) - size).unmerge(0, shape)
        (row, k), _ = self.chain.apply((0, b.thread, 0))
        self.tile = SharedTile(b, tiling, side, layout, Access(row, k, self.width), run)

    def copy(self, rows: Chain, block: Chain) -> None:
        b, dtype = self.b, self.tile.layout.dtype
        for (read, place, exists), _ in self._vectors(rows, block):
            lane = lane_in(place)
            with b.when(inside(exists)):
                if isinstance(read, Load):
                    (source,) = segments(dtype, read.offset, read.checks, lane)
                    (target,) = segments(dtype, place, (), lane)
                    b.copy(read.buffer, source, self.tile.buffer, target.offset)
                else:  # It lies wholly in padding.
                    b.store(self.tile.buffer, place, read)

    def fetch(self, rows: Chain, block: Chain) -> list[Vector]:
        """Start the global reads. The prologue is left for `store`, so that nothing waits yet."""
        fetched = []
        for (value, place, exists), in_k in self._vectors(rows, block):
            value = guarded(value, exists)
            reads = list(outermost(Load | Lookup, value))
            # Past the end of K, the operand must be zero, whatever its prologue makes of a zero.
            masked = substitute(value, {x: const(0, x.dtype) for x in reads if isinstance(x, Load)})
            if not (isinstance(masked, Const) and masked.value == 0):
                value = select(inside(in_k), value, 0)
            value = substitute(value, {read: self.b.hold(read) for read in reads})
            fetched.append(Vector(value, place, exists))
        return fetched

    def store(self, fetched: list[Vector]) -> None:
        for value, place, exists in fetched:
            self.b.store(self.tile.buffer, place, value, exists)

    def _vectors(self, rows: Chain, block: Chain) -> Iterator[tuple[Vector, tuple[Check, ...]]]:
        """The thread's vectors, each with the checks that it lies within K."""
        operand, lane = self.operand, self.b.lanes(0, self.width)
        for repeat in range(coords.bounds(self.repeats)[1]):
            (row, k), exists = self.chain.apply((repeat, self.b.thread, lane))
            ((i,), in_rows), ((j,), in_k) = rows.apply((row,)), block.apply((k,))
            value = substitute(operand.value, {**self.at, operand.row: i, operand.k: j})
            value = guarded(value, unproved(in_rows + in_k))
            yield Vector(value, self.tile.layout.offset(row, k), exists), in_k
