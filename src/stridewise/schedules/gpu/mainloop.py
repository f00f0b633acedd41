"""The pipelined loop that multiplies two tiles, which GEMM, convolution and attention all run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from stridewise.coords import Chain, Index
from stridewise.ir.scalar import Node
from stridewise.kernel.gpu.builder import GpuBuilder
from stridewise.kernel.gpu.chip import Gpu
from stridewise.schedules.gpu.accumulators import Sums
from stridewise.schedules.gpu.shared_tiles import SharedTile
from stridewise.schedules.gpu.staging import Stager

INTERVAL = 3
"""How many units of time one round of the pipeline lasts."""


class Times(NamedTuple):
    """When each phase of an iteration runs, counted from the start of that iteration."""

    global_read: int
    shared_write: int
    shared_read: int
    multiply: int

    @staticmethod
    def of(gpu: Gpu) -> Times:
        by_stages = _BESIDE_COPIES if gpu.copies_asynchronously else _THROUGH_REGISTERS
        return by_stages[gpu.pipeline_stages]


_THROUGH_REGISTERS = {
    1: Times(0, 0, 0, 0),
    2: Times(0, 2, 4, 4),  # The next K block is read before the multiply, and written after it.
    3: Times(0, 3, 7, 7),  # The global read has a whole round to arrive.
    4: Times(0, 3, 7, 10),  # The reads of workgroup memory also have a round to arrive.
}
_BESIDE_COPIES = _THROUGH_REGISTERS | {4: Times(3, 6, 10, 10)}
"""Asynchronous copies start at time 0, and so have all rounds but the last to arrive."""


class Staged(NamedTuple):
    """A part of an operand. The chains say where its rows and its positions along K lie."""

    stager: Stager
    rows: Chain
    k: Chain


def bring(b: GpuBuilder, *parts: Staged) -> None:
    """Emit the phases of a pipelined loop that take `parts` to workgroup memory."""
    times = Times.of(b.gpu)
    copied = [x for x in parts if x.stager.is_asynchronous]
    fetched = [x for x in parts if not x.stager.is_asynchronous]
    with b.phase(0):
        for stager, rows, k in copied:
            stager.copy(rows, k)
    with b.phase(times.global_read):
        vectors = [stager.fetch(rows, k) for stager, rows, k in fetched]
    with b.phase(times.shared_write):
        for part, own in zip(fetched, vectors):
            part.stager.store(own)


def multiply(
    sums: Sums,
    left: Staged | SharedTile,
    right: Staged,
    scales: Callable[[Index], Iterable[Node]] = lambda start: (),
) -> None:
    """Add `left @ right.T` to `sums`. The operands' `k` chains are [K block][position].

    A plain tile on the left already holds all of K. `scales` may give each of the thread's
    rows a scale for the K block that begins at `start`.
    """
    b, tiling, times = sums.b, sums.tiling, Times.of(sums.b.gpu)
    staged = [x for x in (left, right) if isinstance(x, Staged)]
    with b.pipeline(right.k.shape[0], INTERVAL) as k_block:
        bring(b, *(x._replace(k=x.k.const_dim(0, k_block)) for x in staged))
        with b.phase(max(times.multiply - INTERVAL, 0)):
            row_scales = [b.hold(x) for x in scales(k_block * tiling.kc)]
        for strip in range(tiling.strips):
            with b.phase(times.shared_read):
                if isinstance(left, Staged):
                    rows = left.stager.tile.read(strip)
                else:
                    rows = left.read(strip, k_block * tiling.kc)
                columns = right.stager.tile.read(strip)
            with b.phase(times.multiply):
                sums.add_products(rows, columns, row_scales)
