"""An operand's tile in workgroup memory: its layout, and the fragments that each thread reads.

A tile keeps the orientation that it has in global memory, so that it is copied in whole vectors.
Threads pick their rows to suit, and so read whole vectors too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stridewise import coords
from stridewise.coords import Index, Var
from stridewise.dtypes import DType
from stridewise.ir.nests import load
from stridewise.ir.scalar import Node
from stridewise.kernel.gpu.banks import BANK_BYTES, BANKS, bank_conflicts
from stridewise.kernel.gpu.builder import GpuBuilder
from stridewise.kernel.gpu.chip import VECTOR_BYTES
from stridewise.schedules.gpu.tiling import Side, Tiling

_TURNS = tuple(itertools.product((1, 2, 4, 8, 16), (1, 2, 4)))

Element = tuple[Node, int]
"""A held vector, and one of its lanes."""
Fragments = list[list[list[Element]]]
"""A thread's part of a strip of an operand, by step and by repeat."""


class Access(NamedTuple):
    """A vector that each thread has in a tile, along the dimension that is consecutive."""

    row: Index
    k: Index
    width: int


@dataclass(frozen=True)
class Layout:
    """A tile as lines, whose 16-byte chunks are rotated so that threads meet different banks."""

    dtype: DType
    rows: int
    k: int
    is_k_major: bool
    turns: tuple[tuple[int, int], ...] = ()
    """Pairs of a period and a turn: every so many lines, the chunks go so much further round."""

    @property
    def chunk(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    def offset(self, row: Index, k: Index) -> Index:
        line, position = (row, k) if self.is_k_major else (k, row)
        length, chunk = (self.k if self.is_k_major else self.rows), self.chunk
        folded = max(BANKS * BANK_BYTES // self.dtype.itemsize // length, 1)  # To span all banks.
        line, position, length = line // folded, line % folded * length + position, folded * length
        turned = sum(line // period * turn for period, turn in self.turns)
        rotated = (position // chunk + turned) % (length // chunk)
        return line * length + rotated * chunk + position % chunk

    def against_conflicts(self, thread: Var, accesses: Sequence[Access]) -> Layout:
        """This layout with the rotation under which `accesses` meet the fewest bank conflicts."""
        threads = np.arange(thread.bounds[1] + 1)
        places = [
            [coords.evaluate(x, {thread: threads}) + 0 * threads for x in (row, k)]
            for row, k, _ in accesses
        ]

        def conflicts(layout: Layout) -> int:
            total, size = 0, self.dtype.itemsize
            for place, access in zip(places, accesses):
                addresses = np.asarray(layout.offset(*place)) * size
                total += bank_conflicts(addresses, min(access.width, self.chunk) * size)
            return total

        # Each further turn is the best for those chosen so far.
        best, least = self, conflicts(self)
        while least:
            turned = [replace(best, turns=(*best.turns, turn)) for turn in _TURNS]
            counts = [conflicts(layout) for layout in turned]
            if min(counts) >= least:
                break
            best, least = turned[counts.index(min(counts))], min(counts)
        return best


class SharedTile:
    def __init__(
        self, b: GpuBuilder, tiling: Tiling, side: Side, layout: Layout, write: Access, run: int = 0
    ) -> None:
        """`write` is a typical write to it. `run` of a thread's rows are to lie together."""
        self.b, self.tiling, self.side = b, tiling, side
        self.run = run or (1 if layout.is_k_major else min(side.repeats, layout.chunk))
        self.reads_matrices = tiling.reads_matrices and layout.is_k_major
        self.width = layout.chunk if layout.is_k_major else self.run
        self.origin = self._line(0, 0, 0) if self.reads_matrices else self._first_element()
        self.layout = layout.against_conflicts(b.thread, [write, Access(*self.origin, self.width)])
        self.buffer = b.shared(layout.dtype, layout.rows * layout.k)

    def _first_element(self) -> tuple[Index, Index]:
        thread = self.b.thread
        row, k = self.side.fragment.at(self.tiling.member(thread), 0)
        return self.side.row(thread, 0, row, self.run), self.tiling.k_position(0, 0, k)

    def _line(self, repeat: int, strip: int, first: int) -> tuple[Index, Index]:
        """The line that a thread names to get a vector of a strip's elements, from `first` on."""
        thread, fragment = self.b.thread, self.side.fragment
        word, line = self.tiling.member(thread) // 8, thread % 8
        element = first + word * (self.width // 4)
        row, k = fragment.at(line * 4, element % fragment.count)
        step = element // fragment.count
        return self.side.row(thread, repeat, row, self.run), self.tiling.k_position(strip, step, k)

    def read(self, strip: int, start: Index = 0) -> Fragments:
        """The thread's fragments for a strip of the K block at `start`."""
        return (self._read_matrices if self.reads_matrices else self._read_vectors)(strip, start)

    def _read_matrices(self, strip: int, start: Index) -> Fragments:
        @functools.cache
        def vector(repeat: int, first: int) -> Node:
            row, k = self._line(repeat, strip, first)
            return self.b.read_matrices(self.buffer, self.layout.offset(row, start + k))

        count, width = self.side.fragment.count, self.width
        steps = (range(i * count, i * count + count) for i in range(self.tiling.steps))

        def fragment(repeat: int, elements: range) -> list[Element]:
            return [(vector(repeat, i - i % width), i % width) for i in elements]

        return [[fragment(repeat, x) for repeat in range(self.side.repeats)] for x in steps]

    def _read_vectors(self, strip: int, start: Index) -> Fragments:
        b, tiling, side = self.b, self.tiling, self.side
        is_k_major = self.layout.is_k_major
        lane, elements = b.lanes(0, self.width), range(side.fragment.count)
        places = [side.fragment.at(0, element) for element in elements]
        rows = [[side.row(0, i, x, self.run) for x, _ in places] for i in range(side.repeats)]
        vectors: dict[tuple[Index, ...], Node] = {}

        def element(row: Index, k: Index) -> Element:
            """The element this far from the thread's first. The distances are those of thread 0."""
            within = coords.bounds(k if is_k_major else row)[0] % self.width
            first = (row, k - within) if is_k_major else (row - within, k)
            if first not in vectors:
                row, k = self.origin[0] + first[0], self.origin[1] + first[1]
                row, k = (row, k + lane) if is_k_major else (row + lane, k)
                vectors[first] = b.hold(load(self.buffer, self.layout.offset(row, start + k)))
            return vectors[first], within

        steps = range(tiling.steps)
        k_positions = ([tiling.k_position(strip, step, k) for _, k in places] for step in steps)
        return [[list(map(element, row, k)) for row in rows] for k in k_positions]


def assembled(b: GpuBuilder, elements: Sequence[Element], at: Index = 0) -> Node:
    """One vector of the elements, whose lanes stand for the positions `at`."""
    runs = itertools.groupby(enumerate(elements), key=lambda x: (x[1][0], x[1][1] - x[0]))
    parts = ([element for _, element in run] for _, run in runs)
    return b.join([b.pick(*part[0], len(part)) for part in parts], at)
