"""The memory of a build's packed weights: one block, in the order that kernels read them.

Builds share the pieces that are equal. A piece is found by its weights' names and its packing, and
is shared only if every byte matches, so an edit to the model can never leave a build stale.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from stridewise.dtypes import Array
from stridewise.ir.stages import Weight
from stridewise.runtime.allocation import aligned, allocate_parts
from stridewise.runtime.cpu.machine import usable_cores
from stridewise.runtime.plan import WEIGHTS, Address
from stridewise.weights.packing import Packing, pack, packed_bytes
from stridewise.weights.store import Packed

_MOST_THREADS = 8
_FEWEST_SHARED_BYTES = 1 << 14
"""A smaller piece is copied: sharing it would keep a whole huge page of another build alive."""
_SAMPLES = 64

_live: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
"""The pieces that builds hold. Each is complete when it is added, and is never written again.
There is no lock, which a fork could leave held: builds that race only miss a chance to share."""


class _Slot(NamedTuple):
    weight: Weight
    packing: Packing | None
    offset: int
    size: int

    @property
    def key(self) -> Hashable:
        """A sample of the data tells most models apart, which spares comparing their bytes."""
        data = self.weight.data
        sample = data.flat[:: max(data.size // _SAMPLES, 1)].tobytes()
        return self.weight.sources, self.packing, self.size, sample

    def fill(self, memory: Array) -> None:
        pack(self.weight.data, self.packing, memory)

    def live_copy(self) -> Array | None:
        """Another build's piece that has exactly this slot's bytes."""
        if (candidate := _live.get(self.key)) is None:
            return None
        self.fill(own := np.empty(self.size, np.uint8))
        return candidate if np.array_equal(own, candidate) else None


class Weights:
    def __init__(self) -> None:
        self._slots: dict[tuple[tuple[str, ...], Packing | None], _Slot] = {}
        self._size = 0

    def place(self, weight: Weight, packing: Packing | None) -> Address:
        key = weight.sources, packing
        if key not in self._slots:
            size = packed_bytes(packing) if packing else weight.data.nbytes
            self._slots[key] = _Slot(weight, packing, self._size, size)
            self._size += aligned(size)
        return Address(WEIGHTS, self._slots[key].offset)

    def shared(self) -> tuple[Packed, ...]:
        """The pieces, each where a live build has it already, or else in one new block."""
        slots = [*self._slots.values()]
        large = [slot for slot in slots if slot.size >= _FEWEST_SHARED_BYTES]
        with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
            copies = zip(large, threads.map(_Slot.live_copy, large))
            memory = {slot: copy for slot, copy in copies if copy is not None}
            new = [slot for slot in slots if slot not in memory]
            parts = allocate_parts([slot.size for slot in new])
            list(threads.map(_Slot.fill, new, parts))
        memory.update(zip(new, parts))
        _live.update({slot.key: memory[slot] for slot in large})
        return tuple(Packed(x.offset, memory[x], x.weight.sources, x.packing) for x in slots)
