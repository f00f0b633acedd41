"""A tile of a contraction's result, as each thread holds its part in registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Chain, Check, Index, Var, unflatten
from stridewise.coords.loops import estimate
from stridewise.dtypes import f32
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import Node, const, fma, rewrite, substitute
from stridewise.kernel.gpu.builder import GpuBuilder, guarded
from stridewise.kernel.ir import Cell
from stridewise.schedules.gpu.shared_tiles import Fragments, assembled
from stridewise.schedules.gpu.tiling import Tiling


class Place(NamedTuple):
    """Values for some axes, and for each the checks that its tile does not overhang there."""

    values: dict[Var, Index]
    checks: dict[Var, tuple[Check, ...]]

    def with_axis(self, axis: Var, tile: Chain, position: Index) -> Place:
        (value,), checks = tile.apply((position,))
        return Place({**self.values, axis: value}, {**self.checks, axis: checks})

    def of(self, node: Node) -> Node:
        """`node` at this place. A read gets only its own axes' checks, so rows can share it."""

        def guard(read: Node) -> Node | None:
            own = (x for axis, x in self.checks.items() if axis in read.variables)
            return guarded(read, sum(own, ())) if isinstance(read, Load) else None

        return substitute(rewrite(node, guard), self.values)


class Sums:
    """A thread's accumulators: a few rows by a few columns, in the layout of the instruction."""

    def __init__(self, b: GpuBuilder, tiling: Tiling, left_run: int, right_run: int) -> None:
        self.b, self.tiling, self.runs = b, tiling, (left_run, right_run)
        c = tiling.instruction.c
        self.tall, self.wide = c.shape
        self.columns = tiling.right.repeats * self.wide
        self.lane = b.lanes(0, self.columns)
        self.neighbours = self.wide * right_run
        """How many of the columns lie side by side."""
        # With no matrix unit, a whole row of sums is one vector.
        self.joined = tiling.right.repeats if tiling.is_scalar else 1
        self.cells = [
            [
                b.cell(const(0, c.dtype), c.count * self.joined)
                for _ in range(tiling.right.repeats // self.joined)
            ]
            for _ in range(tiling.left.repeats)
        ]

    @property
    def rows(self) -> list[Index]:
        """The tile's rows that the thread holds."""
        tiling, thread = self.tiling, self.b.thread
        c, member = tiling.instruction.c, tiling.member(thread)
        return [
            tiling.left.row(thread, repeat, c.at(member, i * self.wide)[0], self.runs[0])
            for repeat in range(tiling.left.repeats)
            for i in range(self.tall)
        ]

    def column(self, number: Index) -> Index:
        """The tile's column for the thread's column `number`. The two rise together."""
        tiling, thread = self.tiling, self.b.thread
        repeat, element = self._split(number)
        column = tiling.instruction.c.at(tiling.member(thread), element)[1]
        return tiling.right.row(thread, repeat, column, self.runs[1])

    def _split(self, number: Index) -> tuple[Index, Index]:
        run = self.runs[1]
        high, element, low = unflatten(number, (self.tiling.right.repeats // run, self.wide, run))
        return high * run + low, element

    def _places(self) -> Iterator[tuple[int, int, Cell, int]]:
        """Each sum's row and column among the thread's own, and its cell and lane."""
        splits = [[estimate(x) for x in self._split(j)] for j in range(self.columns)]
        for row, (cells, i) in enumerate(itertools.product(self.cells, range(self.tall))):
            for column, (repeat, element) in enumerate(splits):
                lane = repeat % self.joined + i * self.wide + element
                yield row, column, cells[repeat // self.joined], lane

    def vectors(self) -> Iterator[Node]:
        """For each of the rows, its sums along `lane`, which numbers the columns."""
        held = functools.cache(self.b.get)
        for _, places in itertools.groupby(self._places(), key=lambda place: place[0]):
            yield assembled(self.b, [(held(cell), lane) for *_, cell, lane in places], self.lane)

    def _by_cell(self, vectors: Sequence[Node]) -> dict[Cell, Node]:
        """The inverse of `vectors`. A scalar stands for a whole row."""
        lanes: dict[Cell, list[Node]] = {}
        pick = functools.cache(self.b.pick)
        for row, column, cell, _ in sorted(self._places(), key=lambda place: place[3]):
            lanes.setdefault(cell, []).append(pick(vectors[row], column))
        return {cell: self.b.join(own) for cell, own in lanes.items()}

    def scale(self, scales: Sequence[Node]) -> None:
        """Multiply each row by its scale."""
        for cell, scale in self._by_cell(scales).items():
            self.b.set(cell, self.b.get(cell) * scale)

    def add_products(self, left: Fragments, right: Fragments, scales: Sequence[Node] = ()) -> None:
        """With `scales` for the rows, the products are summed apart, and then scaled and added.

        They are also summed apart for an instruction that truncates, whose losses would pile up.
        """
        b, instruction = self.b, self.tiling.instruction
        by_cell = self._by_cell(scales) if scales else {}
        is_apart = bool(scales) or instruction.truncates_sums
        zero = b.join([const(0, f32)] * instruction.c.count) if is_apart else None
        totals = {cell: zero or b.get(cell) for cells in self.cells for cell in cells}
        for rows, columns in zip(left, right):
            if self.tiling.is_scalar:
                columns = [list(itertools.chain.from_iterable(columns))]
            vectors = [assembled(b, column) for column in columns]
            for row, cells in zip(rows, self.cells):
                x = assembled(b, row)
                for y, cell in zip(vectors, cells):
                    totals[cell] = b.hold(b.multiply_add(instruction, x, y, totals[cell]))
        for cell, total in totals.items():
            if is_apart:
                total = fma(total, by_cell[cell], b.get(cell)) if scales else total + b.get(cell)
            b.set(cell, total)

    def as_operand(self, vectors: Sequence[Node], tiling: Tiling, strip: int) -> Fragments:
        """Vectors laid out like these sums, as a strip of the left operand of `tiling`.

        The instruction must feed itself, and each thread must have the columns that it takes.
        """
        first = {self.b.thread: 0}
        lanes = {coords.substitute(self.column(j), first): j for j in range(self.columns)}
        places = [tiling.left.fragment.at(0, i) for i in range(tiling.left.fragment.count)]
        rows = list(dict.fromkeys(row for row, _ in places))
        return [
            [
                [
                    (vectors[start + rows.index(row)], lanes[tiling.k_position(strip, step, k)])
                    for row, k in places
                ]
                for start in range(0, len(vectors), self.tall)
            ]
            for step in range(tiling.steps)
        ]

    def places(self, tile: Mapping[Var, Chain]) -> Iterator[Place]:
        """For each of the thread's rows, where its sums lie along the two axes of `tile`."""
        (row, rows), (column, columns) = tile.items()
        across = Place({}, {}).with_axis(column, columns, self.column(self.lane))
        return (across.with_axis(row, rows, own) for own in self.rows)

    def store(
        self, nest: Nest, total: Node, at: Mapping[Var, Index], tile: Mapping[Var, Chain]
    ) -> None:
        """Finish the nest's expression with these sums for `total`, and store it."""
        for place, vector in zip(self.places(tile), self.vectors()):
            value = place.of(substitute(substitute(nest.value, {total: vector}), at))
            offset = coords.substitute(nest.offset, {**at, **place.values})
            self.b.store(nest.buffers[0], offset, value, sum(place.checks.values(), ()))
