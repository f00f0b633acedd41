"""Simulated memory, which remembers who touched each element and so notices what could go wrong.

Two accesses race if different threads make them, one writes, and no barrier lies between. That
holds or fails whatever order the threads run in, so one run speaks for all orders.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from stridewise.dtypes import Array
from stridewise.kernel.gpu.banks import bank_conflicts, bank_passes, distinct

_NOBODY, _SEVERAL = -1, -2
SECTOR_BYTES, _WAVE = 32, 32


class Fault(AssertionError):
    """A kernel did what a GPU does not define. `kind` says what, in a word or two."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Memory:
    """A flat buffer. Accesses come as arrays: the places, and the thread that goes to each."""

    def __init__(self, name: str, data: Array, is_written_to: bool = True) -> None:
        self.name, self.data, self.size = name, data, len(data)
        self._is_written_to = is_written_to
        self._writer, self._reader = np.full((2, len(data) * is_written_to), _NOBODY, np.int32)

    def read(self, places: Array, threads: Array) -> Array:
        if self._is_written_to:
            self._alone(self._writer, places, threads, "reads what another has written")
            is_first = (self._reader[places] == _NOBODY) | (self._reader[places] == threads)
            self._reader[places] = np.where(is_first, threads, _SEVERAL)
            self._reader[places[self._reader[places] != threads]] = _SEVERAL
        return self.data[places]

    def write(self, places: Array, threads: Array, values: Array) -> None:
        self._alone(self._writer, places, threads, "overwrites what another has written")
        self._alone(self._reader, places, threads, "overwrites what another has read")
        self._writer[places] = threads
        self._alone(self._writer, places, threads, "writes where another does")
        self.data[places] = values

    def _alone(self, earlier: Array, places: Array, threads: Array, deed: str) -> None:
        others = (earlier[places] != _NOBODY) & (earlier[places] != threads)
        if others.any():
            self._fail("race", deed, others, places, threads)

    def _fail(self, kind: str, deed: str, where: Array, places: Array, threads: Array) -> NoReturn:
        i = where.argmax()
        element = f"{self.name}[{places[i] % self.size}]"
        raise Fault(kind, f"thread {threads[i]} of the launch {deed}, at {element}")


class SharedMemory(Memory):
    """One workgroup buffer for each of several workgroups, end to end."""

    def __init__(self, name: str, data: Array, size: int) -> None:
        super().__init__(name, data)
        self.size = size
        self._is_defined = np.zeros(len(data), bool)
        self._copier = np.full(len(data), _NOBODY, np.int32)
        self._batch = np.zeros(len(data), np.int32)

    def read(self, places: Array, threads: Array) -> Array:
        self._settled(places, threads)
        if not (defined := self._is_defined[places]).all():
            self._fail("unwritten", "reads what none has written", ~defined, places, threads)
        return super().read(places, threads)

    def write(self, places: Array, threads: Array, values: Array) -> None:
        self._settled(places, threads)
        super().write(places, threads, values)
        self._is_defined[places] = True

    def start_copy(self, places: Array, threads: Array, values: Array, batches: Array) -> None:
        """A copy may land at once, or only at its wait. So it counts as a write at both."""
        self.write(places, threads, values)
        self._copier[places], self._batch[places] = threads, batches

    def finish_copies(self, first_thread: int, finished: Array) -> None:
        """Land the batches that each thread has waited for: those numbered below `finished`."""
        places = np.flatnonzero(self._copier != _NOBODY)
        places = places[self._batch[places] < finished[self._copier[places] - first_thread]]
        self._writer[places], self._copier[places] = self._copier[places], _NOBODY

    def synchronize(self, groups: Array) -> None:
        for marks in (self._writer, self._reader):
            marks.reshape(-1, self.size)[groups] = _NOBODY

    def _settled(self, places: Array, threads: Array) -> None:
        if (moving := self._copier[places] != _NOBODY).any():
            self._fail("race", "touches what a copy has yet to fill", moving, places, threads)


@dataclass
class Traffic:
    """What accesses cost: 32-byte sectors of global memory, and passes over the banks."""

    bytes_read: int = 0
    bytes_written: int = 0
    distinct_bytes: int = 0
    """The bytes of global memory asked for. Those that a wave's threads share count once."""
    sectors: int = 0
    bank_passes: int = 0
    bank_conflicts: int = 0
    """The passes that are only needed because threads want different words of one bank."""

    @property
    def coalescing(self) -> float:
        """The share of the bytes moved to and from global memory that some thread asked for."""
        return self.distinct_bytes / max(self.sectors * SECTOR_BYTES, 1)

    def count_global(self, addresses: Array, span: int, is_write: bool) -> None:
        moved = int((addresses >= 0).sum()) * span
        self.bytes_written += moved if is_write else 0
        self.bytes_read += 0 if is_write else moved
        self.distinct_bytes += int((distinct(addresses, _WAVE) >= 0).sum()) * span
        self.sectors += int((distinct(addresses // SECTOR_BYTES, _WAVE) >= 0).sum())

    def count_shared(self, addresses: Array, span: int) -> None:
        self.bank_passes += int(bank_passes(addresses, span).sum())
        self.bank_conflicts += bank_conflicts(addresses, span)
