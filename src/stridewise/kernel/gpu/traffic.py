"""What one access by many threads costs: sectors of global memory, and passes over the banks.

The model is NVIDIA's: 32-byte sectors, and 32 banks of 4 bytes that serve 128 bytes in a pass.
Addresses are in bytes, one for each thread in order, and negative where a thread takes no part.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stridewise.dtypes import Array

SECTOR_BYTES, BANKS, BANK_BYTES = 32, 32, 4
_WAVE = 32


@dataclass
class Traffic:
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
        self.distinct_bytes += int((_distinct(addresses, _WAVE) >= 0).sum()) * span
        self.sectors += int((_distinct(addresses // SECTOR_BYTES, _WAVE) >= 0).sum())

    def count_shared(self, addresses: Array, span: int) -> None:
        # An aligned access of several words acts like one of a word, with fewer and wider banks.
        unit = max(span, BANK_BYTES)
        banks = BANKS * BANK_BYTES // unit
        units = _distinct(addresses // unit, banks)
        slots = np.arange(len(units))[:, None] * banks + units % banks
        demand = np.bincount(slots[units >= 0], minlength=units.size)
        passes = demand.reshape(units.shape).max(axis=1)
        self.bank_passes += int(passes.sum())
        self.bank_conflicts += int(np.maximum(passes - 1, 0).sum())


def _distinct(values: Array, together: int) -> Array:
    """A row for each `together` threads of a workgroup, with -1 in the place of repeats."""
    values = np.atleast_2d(values)
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % together)), constant_values=-1)
    rows = np.sort(padded.reshape(-1, together))
    return np.where(np.diff(rows, prepend=-1) == 0, -1, rows)
