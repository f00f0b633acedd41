"""The register tile at the heart of GEMM and attention: choosing its shape, and its loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stridewise import coords
from stridewise.coords import Check, Index, Var, at_most, stride, unproved
from stridewise.coords.loops import estimate
from stridewise.dtypes import DType
from stridewise.ir.nests import Buffer, Load, Nest, load
from stridewise.ir.scalar import Node, const, fma, index_value, substitute
from stridewise.ir.stages import inside
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Cell
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.operands import plain_load

STRIP = 16
"""Steps of the innermost loop between two rounds of prefetches."""
_UNROLLED = 4
_SHORT = 16
_MOST_ROWS = 10  # Each may need a pointer, and those must stay in registers too.
_LONGEST_WINDOW = 1 << 14
_IN_FLIGHT = 10  # Independent accumulators that keep two multiply-add units busy.


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    def cost(self, rows: Index, columns: Index) -> float:
        """Issue slots for one step of depth over a whole result, overhang included."""
        products, loads = self.rows * self.vectors, self.rows + self.vectors
        # The right operand comes from the second-level cache, so its loads weigh more.
        step = max(products, 1.3 * loads, _IN_FLIGHT) + 0.1 * loads + 0.3 * self.vectors
        # A height that is not known may well be short, where overhang costs the most.
        low, high = (max(end, 1) for end in coords.bounds(rows))
        heights = [min(max(low, _SHORT), high), max(estimate(rows), 1)]
        tiles_per_row = sum(math.ceil(n / self.rows) / n for n in heights) / len(heights)
        return estimate(rows) * tiles_per_row * math.ceil(estimate(columns) / self.columns) * step

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


def tiles(chip: Chip, dtype: DType) -> Iterator[Tile]:
    """The shapes whose accumulators, right operand and one broadcast all fit in registers."""
    for rows in range(1, _MOST_ROWS + 1):
        for vectors in range(1, 9):
            if (rows + 1) * vectors + 1 <= chip.registers:
                yield Tile(rows, vectors, chip.lanes(dtype))


def best_tile(
    chip: Chip, dtype: DType, rows: Index, columns: Index, rank: int = 0, grain: int = 1
) -> Tile:
    """Its width is a multiple of `grain` vectors."""
    fitting = (tile for tile in tiles(chip, dtype) if tile.vectors % grain == 0)
    return sorted(fitting, key=lambda tile: tile.cost(rows, columns))[rank]


def multiply(
    b: KernelBuilder,
    tile: Tile,
    rows: Sequence[Node],
    right: Node,
    column: Var,
    depth: Sequence[Var],
    prefetch: Callable[[Index], None] | None = None,
    accumulate: Callable[[Node, Node, Node], Node] = fma,
) -> list[list[Cell]]:
    """Sum `rows[i] * right` over `depth`, for the first `tile.columns` values of `column`.

    `prefetch` is called with the number of each strip of the innermost loop.
    """
    dtype = right.dtype
    sums = [[b.cell(const(0, dtype), tile.lanes) for _ in range(tile.vectors)] for _ in rows]
    *outer, inner = depth

    def step(rows: Sequence[Node], right: Node, d: Index) -> None:
        with b.vector(0, tile.lanes, tile.lanes) as lane:
            columns = [j * tile.lanes + lane for j in range(tile.vectors)]
            vectors = [b.hold(substitute(right, {inner: d, column: j})) for j in columns]
        for row, cells in zip(rows, sums):
            factor = b.hold(substitute(row, {inner: d}))
            for vector, cell in zip(vectors, cells):
                b.set(cell, accumulate(factor, vector, b.get(cell)))

    def nest(rows: Sequence[Node], right: Node, at: tuple[Index, ...]) -> None:
        if len(at) < len(outer):
            loop = outer[len(at)]
            with b.loop(loop.extent) as i:
                moved = [substitute(x, {loop: i}) for x in (*rows, right)]
                nest(moved[:-1], moved[-1], (*at, i))
            return
        rows = [_with_checks_outside(b, row, inner) for row in rows]
        if isinstance(inner.extent, int) and inner.extent <= _UNROLLED:
            for position in range(inner.extent):
                step(rows, right, position)
        elif prefetch and inner.extent % STRIP == 0:
            with b.loop(strips := inner.extent // STRIP) as strip:
                prefetch(coords.flatten((*at, strip), (*(v.extent for v in outer), strips)))
                with b.loop(STRIP) as d:
                    step(rows, right, strip * STRIP + d)
        else:
            with b.loop(inner.extent) as d:
                step(rows, right, d)

    nest(rows, right, ())
    return sums


def interior_and_border(
    b: KernelBuilder, rows: Sequence[Node], depth: Sequence[Var]
) -> Iterator[Sequence[Node]]:
    """Where checks cannot leave the innermost loop, tiles that pass them all get their own code."""
    checks = [check for row in rows if isinstance(row, Load) for check in row.checks]
    steps = [{v: stride(check.value, v) for v in depth} for check in checks]
    is_linear = all(isinstance(step, int) for each in steps for step in each.values())
    if not is_linear or not any(each[depth[-1]] for each in steps):
        yield rows
        return
    corners = [
        Check(coords.substitute(check.value, corner), check.size)
        for check, each in zip(checks, steps)
        for sign in (1, -1)
        for corner in [
            {v: v.high if at_most(1, sign * (step or 0)) else 0 for v, step in each.items()}
        ]
    ]
    is_interior = b.hold(inside(unproved(corners)))
    with b.when(is_interior):
        yield [load(row.buffer, row.offset) if isinstance(row, Load) else row for row in rows]
    with b.when(~is_interior):
        yield rows


def _with_checks_outside(b: KernelBuilder, row: Node, inner: Var) -> Node:
    """Where padding covers the whole innermost loop or none of it, read zeros or data unchecked."""
    read = plain_load(row)
    if not read or not read.checks or any(inner in check.variables for check in read.checks):
        return row
    step = stride(read.offset, inner)
    if not isinstance(step, int) or not 0 <= step * inner.bounds[1] < _LONGEST_WINDOW:
        return row
    first = Load(read.dtype, read.buffer, coords.substitute(read.offset, {inner: 0}), read.checks)
    window = b.window(first, step * inner.bounds[1] + 1)
    return substitute(row, {read: load(window, inner * step)})


def spill(
    b: KernelBuilder,
    sums: Sequence[Sequence[Cell]],
    into: Buffer,
    offset: Index,
    row_stride: Index,
    round_number: Index = 0,
) -> None:
    """Store a tile, adding it to what is there from the second round on."""
    places = [
        (cell, offset + i * row_stride + j * cell.lanes)
        for i, cells in enumerate(sums)
        for j, cell in enumerate(cells)
    ]
    with b.when(index_value(round_number) > 0):
        for cell, place in places:
            b.set(cell, b.get(cell) + b.load_whole(into, place, cell.lanes))
    for cell, place in places:
        b.store_whole(into, place, b.get(cell), cell.lanes)


def store_result(
    b: KernelBuilder, nest: Nest, known: Mapping[Node, Node], place: Mapping[Var, Index]
) -> None:
    """Finish the nest's expression at `place`, given the value of its sum, and store it."""
    value = substitute(substitute(nest.value, known), place)
    b.store(nest.buffers[0], coords.substitute(nest.offset, place), value)
