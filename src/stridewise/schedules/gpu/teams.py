"""Threads of one workgroup that share a row, and how they combine what each has found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stridewise.coords import Check, Index, Shape, ceil_div, minimum, product, unflatten, unproved
from stridewise.coords.loops import estimate
from stridewise.dtypes import DType, i32
from stridewise.ir.nests import Buffer, load
from stridewise.ir.scalar import Node, Op, apply, identity, select
from stridewise.kernel.gpu.builder import GpuBuilder, below

LONG_SIZE = 2048
"""A dynamic length is taken to be this: a team that is too small costs more than one too large."""
_THREADS = 256
_RADIX = 16
"""How many values a thread combines after each barrier."""
FEW_STEPS = 8
"""A team is large enough if each member takes this many steps."""
_WINDOW, _MANY_STEPS = 64, 4096
_BUSY_THREADS = 1 << 15
"""About this many threads keep a large GPU busy."""
_COALESCED = 16


def _power_of_two(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


class Formation(NamedTuple):
    """A workgroup is `teams` teams of `size` threads."""

    size: int
    teams: int
    is_interleaved: bool
    """Whether neighbouring threads have neighbouring rows, rather than one row."""

    @staticmethod
    def choose(rows: Index, steps: int, is_interleaved: bool) -> Formation:
        """The formation for rows that would each take one thread `steps` steps."""
        count = _power_of_two(estimate(rows)) if isinstance(rows, int) else _THREADS
        size = min(_power_of_two(steps // FEW_STEPS), _THREADS)
        if is_interleaved:
            threads_a_row = _BUSY_THREADS // max(estimate(rows), 1)
            wanted = _power_of_two(threads_a_row) if steps > _WINDOW else 0
            needed = _power_of_two(steps // _MANY_STEPS)
            size = min(size, max(min(wanted, _THREADS // min(count, _COALESCED)), needed))
        return Formation(size, min(_THREADS // size, count), is_interleaved)

    def __str__(self) -> str:
        return f"{self.size} threads a row" if self.size > 1 else "a thread a row"


class Team:
    """Declares a kernel's grid. Teams past the last row repeat it, so all reach each barrier."""

    def __init__(self, b: GpuBuilder, rows: Shape, formation: Formation) -> None:
        size, teams, is_interleaved = formation
        count, teams = product(rows), max(teams, b.gpu.wave // size)  # Waves must be whole.
        group, self._thread = b.grid(ceil_div(count, teams), size * teams)
        self._b, self.size = b, size
        self._spacing = teams if is_interleaved else 1
        self.member = self._thread // self._spacing % size
        number = group * teams + (self._thread % teams if is_interleaved else self._thread // size)
        self.checks = unproved([Check(number, count)])
        """Whether the row is this team's own to store."""
        self.row = unflatten(b.bind(minimum(number, count - 1), 0, count - 1), rows)
        self._buffers: dict[DType, list[Buffer]] = {}

    def total(self, combiner: Op, value: Node) -> Node:
        """All the members' values combined, with the same bits in each."""
        total, done = value.to(_shared_type(value.dtype)), 1
        in_a_wave = self._b.gpu.wave // self._spacing if total.dtype.bits == 32 else 1
        while done < min(self.size, in_a_wave):
            total = apply(combiner, total, self._b.exchange(total, done * self._spacing))
            done *= 2
        for place, count in self._rounds(done):
            total = combined(combiner, self._gather(total, place, count))
        return total.to(value.dtype)

    def prefix(self, combiner: Op, value: Node) -> tuple[Node, Node]:
        """The values of the earlier members combined, and those of all. It may run in a loop."""
        total = value.to(_shared_type(value.dtype))
        neutral = identity(combiner, value.dtype).to(total.dtype)
        before, rounds = neutral, list(self._rounds(1))
        for place, count in rounds:
            values, digit = self._gather(total, place, count), self.member // place % count
            earlier = [select(below(i, digit), x, neutral) for i, x in enumerate(values[:-1])]
            before, total = combined(combiner, [*earlier, before]), combined(combiner, values)
        if len(rounds) % 2:  # The next time round starts on the buffer that was read last.
            self._b.barrier()
        return before.to(value.dtype), total.to(value.dtype)

    def _rounds(self, place: int) -> Iterator[tuple[int, int]]:
        """The digits of a member's number from `place` up: each one's place value and radix."""
        while place < self.size:
            yield place, min(_RADIX, self.size // place)
            place *= _RADIX

    def _gather(self, value: Node, place: int, count: int) -> list[Node]:
        """The values of the `count` members whose numbers differ only in the digit at `place`."""
        b, thread, distance = self._b, self._thread, place * self._spacing
        if value.dtype not in self._buffers:
            threads = thread.bounds[1] + 1
            self._buffers[value.dtype] = [b.shared(value.dtype, threads) for _ in range(2)]
        # With two buffers in turn, each barrier also ends the reading of the other.
        buffers = self._buffers[value.dtype]
        buffers.reverse()
        b.store(buffers[0], thread, value)
        b.barrier()
        first = thread // (distance * count) * (distance * count) + thread % distance
        return [b.hold(load(buffers[0], first + i * distance)) for i in range(count)]


def combined(combiner: Op, values: Sequence[Node]) -> Node:
    """Combine the values pairwise, which keeps a sum's error small."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return apply(combiner, combined(combiner, values[:half]), combined(combiner, values[half:]))


def _shared_type(dtype: DType) -> DType:
    return dtype.arithmetic if dtype.is_float or dtype.bits >= 32 else i32
