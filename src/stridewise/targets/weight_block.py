"""The memory of a build's packed weights: one block, in the order that kernels read them.

Builds share the pieces that are equal. A piece is found by its weights' names and its packing, and
is shared only if every byte matches, so an edit to the model can never leave a build stale.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.dtypes import Array
from stridewise.ir.stages import Weight
from stridewise.runtime.allocation import Reserve, aligned, allocate_parts
from stridewise.runtime.cpu.cores import usable_cpus
from stridewise.runtime.plan import WEIGHTS, Address
from stridewise.support.contexts import setting
from stridewise.weights.packing import Packing, pack, packed_bytes
from stridewise.weights.store import Packed, WeightStore, stacked, without_repeats

_MOST_THREADS = 8
_FEWEST_SHARED_BYTES = 1 << 14
"""A smaller piece is copied: sharing it would keep a whole huge page of another build alive."""
_FEWEST_RESERVED_BYTES = 1 << 25
_SAMPLES = 64

_live: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
"""The pieces that builds hold. Each is complete when it is added, and is never written again.
There is no lock, which a fork could leave held: builds that race only miss a chance to share."""


_reserve: ContextVar[Reserve | None] = ContextVar("reserve", default=None)


@contextlib.contextmanager
def memory_reserved(weights: WeightStore) -> Iterator[None]:
    """Have an idle core fault in the memory for these weights, while they cannot be packed yet."""
    keys: Any = [x.key for x in _live.valuerefs()]
    shared = {name for sources, *_ in keys for name in sources}
    size = sum(without_repeats(x).nbytes for name, x in weights.items() if name not in shared)
    reserve = Reserve(size) if size >= _FEWEST_RESERVED_BYTES and usable_cpus() > 1 else None
    try:
        with setting(_reserve, reserve):
            yield
    finally:
        if reserve:
            reserve.take()


@dataclass(frozen=True, eq=False)
class Slot:
    """A piece that is yet to be packed."""

    arrays: tuple[Array, ...]
    sources: tuple[str, ...]
    packing: Packing | None
    offset: int
    size: int

    @property
    def key(self) -> Hashable:
        """A sample of the data tells most models apart, which spares comparing their bytes."""
        samples = (x.flat[:: max(x.size // _SAMPLES, 1)].tobytes() for x in self.arrays)
        return self.sources, self.packing, self.size, *samples

    def fill(self, memory: Array) -> None:
        pack(stacked(self.arrays), self.packing, memory)

    def live_copy(self) -> Array | None:
        """Another build's piece that has exactly this slot's bytes."""
        if (candidate := _live.get(self.key)) is None:
            return None
        self.fill(own := np.empty(self.size, np.uint8))
        return candidate if np.array_equal(own, candidate) else None


class Weights:
    def __init__(self) -> None:
        self._slots: dict[tuple[tuple[str, ...], Packing | None], Slot] = {}
        self._size = 0

    def place(self, weight: Weight, packing: Packing | None) -> Address:
        key = weight.sources, packing
        if key not in self._slots:
            size = packed_bytes(packing) if packing else sum(x.nbytes for x in weight.arrays)
            self._slots[key] = Slot(weight.arrays, weight.sources, packing, self._size, size)
            self._size += aligned(size)
        return Address(WEIGHTS, self._slots[key].offset)

    def shared(self) -> tuple[Packed, ...]:
        return filled([*self._slots.values()])


def filled(slots: Sequence[Slot]) -> tuple[Packed, ...]:
    """The pieces, each where a live build has it already, or else in one new block."""
    large = [slot for slot in slots if slot.size >= _FEWEST_SHARED_BYTES]
    with ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS)) as threads:
        copies = zip(large, threads.map(Slot.live_copy, large))
        memory = {slot: copy for slot, copy in copies if copy is not None}
        new = [slot for slot in slots if slot not in memory]
        parts = allocate_parts([slot.size for slot in new], _reserve.get())
        list(threads.map(Slot.fill, new, parts))
    memory.update(zip(new, parts))
    _live.update({slot.key: memory[slot] for slot in large})
    return tuple(Packed(x.offset, memory[x], x.sources, x.packing) for x in slots)
