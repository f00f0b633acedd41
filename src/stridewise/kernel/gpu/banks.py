"""Bank conflicts in shared memory, by NVIDIA's model: 32 banks of 4 bytes serve a pass."""

from __future__ import annotations

import numpy as np

from stridewise.dtypes import Array

BANKS, BANK_BYTES = 32, 4


def bank_passes(addresses: Array, span: int) -> Array:
    """The passes that each group of threads needs to access `span` bytes a thread.

    `addresses` are in bytes, one for each thread in order, and negative for an inactive thread.
    """
    # An aligned access of several words acts like one of a word, with fewer and wider banks.
    unit = max(span, BANK_BYTES)
    banks = BANKS * BANK_BYTES // unit
    units = distinct(addresses // unit, banks)
    slots = np.arange(len(units))[:, None] * banks + units % banks
    demand = np.bincount(slots[units >= 0], minlength=units.size)
    return np.asarray(demand.reshape(units.shape).max(axis=1))


def bank_conflicts(addresses: Array, span: int) -> int:
    """The extra passes that are needed because threads want different words of one bank."""
    return int(np.maximum(bank_passes(addresses, span) - 1, 0).sum())


def distinct(values: Array, together: int) -> Array:
    """A row for each `together` threads of a workgroup, with -1 in the place of repeats."""
    values = np.atleast_2d(values)
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % together)), constant_values=-1)
    rows = np.sort(padded.reshape(-1, together))
    return np.where(np.diff(rows, prepend=-1) == 0, -1, rows)
