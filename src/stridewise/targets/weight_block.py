"""One block of memory for a model's weights, in the order they are read."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor

from stridewise.coords.arrays import concrete
from stridewise.dtypes import Array
from stridewise.ir.stages import Weight
from stridewise.runtime.allocation import aligned, allocate
from stridewise.runtime.cpu.machine import usable_cores
from stridewise.runtime.plan import WEIGHTS, Address, Packed
from stridewise.weights.packing import Packing, pack, packed_bytes

_MOST_THREADS = 8


class Weights:
    def __init__(self) -> None:
        self._places: dict[tuple[Weight, Packing | None], slice] = {}
        self._size = 0

    def place(self, weight: Weight, packing: Packing | None) -> Address:
        if (weight, packing) not in self._places:
            plain = math.prod(concrete(weight.shape, {})) * weight.dtype.itemsize
            size = packed_bytes(packing) if packing else plain
            self._places[weight, packing] = slice(self._size, self._size + size)
            self._size += aligned(size)
        return Address(WEIGHTS, self._places[weight, packing].start)

    def packed(self) -> Array:
        block = allocate(self._size)

        def copy(item: tuple[Weight, Packing | None], place: slice) -> None:
            pack(item[0].data, item[1], block[place])

        with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as threads:
            list(threads.map(copy, self._places, self._places.values()))
        return block

    def contents(self, block: Array) -> tuple[Packed, ...]:
        """What lies where in the result of `packed`."""
        return tuple(
            Packed(place.start, block[place], weight.sources, packing)
            for (weight, packing), place in self._places.items()
        )
