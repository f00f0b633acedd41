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
"""The units of time in a round."""


class Times(NamedTuple):
    """When an iteration does what."""

    global_read: int
    shared_write: int
    shared_read: int
    multiply: int

    @staticmethod
    def of(gpu: Gpu) -> Times:
        return (_BESIDE_COPIES if gpu.copies_asynchronously else _THROUGH_REGISTERS)[gpu.depth]


_THROUGH_REGISTERS = {
    1: Times(0, 0, 0, 0),
    2: Times(0, 2, 4, 4),  # The next slab is read before the multiply, and written after it.
    3: Times(0, 3, 7, 7),  # The read has a whole round to arrive.
    4: Times(0, 3, 7, 10),  # So have the fragments.
}
_BESIDE_COPIES = _THROUGH_REGISTERS | {4: Times(3, 6, 10, 10)}
"""Asynchronous copies start at time 0, and so have all rounds but the last to arrive."""


class Staged(NamedTuple):
    """A part of a factor. The chains say where its rows and its steps of the depth lie."""

    stager: Stager
    rows: Chain
    steps: Chain


def bring(b: GpuBuilder, *slabs: Staged) -> None:
    """The phases of a pipelined loop that take `slabs` to workgroup memory."""
    times = Times.of(b.gpu)
    copied = [x for x in slabs if x.stager.is_asynchronous]
    fetched = [x for x in slabs if not x.stager.is_asynchronous]
    with b.phase(0):
        for stager, rows, steps in copied:
            stager.copy(rows, steps)
    with b.phase(times.global_read):
        vectors = [stager.fetch(rows, steps) for stager, rows, steps in fetched]
    with b.phase(times.shared_write):
        for slab, own in zip(fetched, vectors):
            slab.stager.store(own)


def multiply(
    sums: Sums,
    left: Staged | SharedTile,
    right: Staged,
    scales: Callable[[Index], Iterable[Node]] = lambda start: (),
) -> None:
    """Add the product to `sums`. The factors' steps are [slab][step].

    A plain tile on the left already holds all of the depth. `scales` may give each of the thread's
    rows a factor for the slab that begins at `start`.
    """
    b, tiling, times = sums.b, sums.tiling, Times.of(sums.b.gpu)
    staged = [x for x in (left, right) if isinstance(x, Staged)]
    with b.pipeline(right.steps.shape[0], INTERVAL) as slab:
        bring(b, *(x._replace(steps=x.steps.const_dim(0, slab)) for x in staged))
        with b.phase(max(times.multiply - INTERVAL, 0)):
            factors = [b.hold(x) for x in scales(slab * tiling.slab)]
        for strip in range(tiling.strips):
            with b.phase(times.shared_read):
                left_fragments, right_fragments = (
                    x.stager.tile.read(strip)
                    if isinstance(x, Staged)
                    else x.read(strip, slab * tiling.slab)
                    for x in (left, right)
                )
            with b.phase(times.multiply):
                sums.add_products(left_fragments, right_fragments, factors)
