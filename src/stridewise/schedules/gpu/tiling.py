"""How a workgroup shares out a tile of a contraction: over waves, threads and registers.

Each level is a transform chain, from the coordinates that the hardware has to those of the tile.
A chip with no matrix unit is the limiting case: a 1 x 1 x 1 instruction, in waves of one thread.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache

from stridewise.coords import Chain, Index, ceil_div
from stridewise.coords.loops import estimate
from stridewise.dtypes import DType
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.kernel.matrix import Fragment, MatrixInstruction
from stridewise.support.forking import cached_property

SIZES = (16, 32, 64, 128)
"""How many rows or columns a tile may have."""
_K_BLOCK_BYTES = (32, 64, 128, 256)
"""How many bytes of each row one K block may hold."""
_SCALAR_WAVES = ((16, 16), (8, 16), (8, 8))
_MATRIX_WAVES = ((2, 2), (1, 4), (4, 1), (2, 4), (8, 1), (1, 2), (2, 1), (1, 1))
_MOST_THREADS = 256


def in_tiles(extent: Index, size: int) -> Chain:
    """An axis as [tile][position]. Where the last tile overhangs, the chain's check fails."""
    count = ceil_div(extent, size)
    return Chain((extent,)).pad(0, 0, count * size - extent).unmerge(0, (count, size))


@dataclass(frozen=True)
class Side:
    """The rows of one operand's tile: each wave repeats the instruction along them."""

    fragment: Fragment
    span: int
    """How many rows one instruction covers."""
    waves: int
    repeats: int
    stride: int
    """How many threads apart its waves begin."""

    @cached_property
    def size(self) -> int:
        return self.waves * self.repeats * self.span

    def row(self, thread: Index, repeat: Index, row: Index, run: int) -> Index:
        """The tile's row for an instruction's `row`. Each `run` repeats take neighbouring rows."""
        wave = thread // self.stride % self.waves
        chain = Chain((self.size,)).unmerge(0, (self.repeats // run, self.waves, self.span, run))
        return chain.pass_through((1, 0, 3, 2)).merge(1, 2).apply((wave, repeat, row))[0][0]


@dataclass(frozen=True)
class Tiling:
    instruction: MatrixInstruction
    left: Side
    right: Side
    kc: int
    """How much of K is staged in workgroup memory at a time."""
    reads_matrices: bool
    """Whether waves read whole fragments at once, from tiles that are K-major."""

    @property
    def is_scalar(self) -> bool:
        return self.instruction.wave == 1

    @cached_property
    def threads(self) -> int:
        return self.left.waves * self.right.waves * self.instruction.wave

    @property
    def sums(self) -> int:
        """How many accumulators each thread holds."""
        return self.left.size * self.right.size // self.threads

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.left, self.right

    def member(self, thread: Index) -> Index:
        """A thread's number in its wave."""
        return thread % self.instruction.wave

    @property
    def steps(self) -> int:
        """How many instructions along K one wide read feeds."""
        b = self.instruction.b
        return VECTOR_BYTES // b.dtype.itemsize // b.count

    @property
    def strip(self) -> int:
        """How much of K one wide read covers."""
        return self.steps * self.instruction.k

    @property
    def kc_bytes(self) -> int:
        return self.kc * self.instruction.a.dtype.itemsize

    @property
    def strips(self) -> int:
        return self.kc // self.strip

    def run_for(self, stored: DType) -> int:
        """The run on the right at which a thread's sums are stored in whole vectors."""
        wanted = VECTOR_BYTES // stored.itemsize // self.instruction.c.shape[1]
        return min(self.right.repeats, max(wanted, 1))

    def suits(self, rows: int, columns: int) -> bool:
        """Whether the tile is not needlessly large for a result of this size. Small ones pass."""
        return all(x.size < 2 * max(n, SIZES[1]) for x, n in zip(self.sides, (rows, columns)))

    def k_position(self, strip: Index, step: Index, k: Index) -> Index:
        """The position in the K block of an instruction's `k`."""
        return self._k_positions.apply((strip, step, k))[0][0]

    @cached_property
    def _k_positions(self) -> Chain:
        if self.reads_matrices:
            return Chain((self.kc,)).unmerge(0, (self.strips, self.steps, self.instruction.k))
        # A sum may take any order, so K is ordered such that each thread's elements are adjacent.
        b = self.instruction.b
        starts = sorted({estimate(b.at(thread, 0)[1]) for thread in range(self.instruction.wave)})
        run = starts[1] if len(starts) > 1 else 1
        digits = (self.strips, len(starts), self.steps, b.count // run, run)
        return Chain((self.kc,)).unmerge(0, digits).pass_through((0, 2, 3, 1, 4)).merge(2, 3)

    def __str__(self) -> str:
        suffix = "" if self.is_scalar else f" of {self.instruction}"
        return f"{self.left.size} x {self.right.size} x {self.kc} tiles{suffix}"


@cache
def tilings(instruction: MatrixInstruction, gpu: Gpu) -> list[Tiling]:
    """Every tiling for the instruction. Whether one fits the chip is for `costs` to say."""
    wave, found = instruction.wave, []
    formations = _SCALAR_WAVES if wave == 1 else _MATRIX_WAVES
    choices = itertools.product(SIZES, SIZES, formations, _K_BLOCK_BYTES)
    for rows, columns, (tall, wide), kc_bytes in choices:
        left = Side(instruction.a, instruction.m, tall, rows // tall // instruction.m, wide * wave)
        right = Side(instruction.b, instruction.n, wide, columns // wide // instruction.n, wave)
        kc = kc_bytes // instruction.a.dtype.itemsize
        tiling = Tiling(instruction, left, right, kc, gpu.reads_matrices and wave > 1)
        if left.repeats and right.repeats and tiling.strips and tiling.threads <= _MOST_THREADS:
            found.append(tiling)
    return found
