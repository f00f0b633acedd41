"""The launches of a plan on an NVIDIA or AMD GPU, first with sizes and then with addresses."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from stridewise.runtime.gpu.code import GpuCode, GpuFunction
from stridewise.runtime.gpu.driver import Launch
from stridewise.runtime.plan import ARENA, ERROR_SLOT_BYTES, IMMEDIATE, Plan
from stridewise.runtime.sizing import SizedPlan

_WORD_BYTES = 8
_LEAST_ROOM = 4096


class Launches:
    """A plan at one set of sizes. A launch is a row of words: its arguments, then its groups."""

    def __init__(self, plan: Plan[GpuCode], sized: SizedPlan) -> None:
        self.arena_bytes, self.outputs = sized.arena_bytes, sized.outputs
        functions = {x.name: x for x in plan.code.functions}
        counts = [sized.value(step.work[0]) for step in plan.steps]
        self.steps = bytes(groups > 0 for groups in counts)
        """Which steps have work. The drivers refuse to launch the others."""
        self.kernels: list[tuple[GpuFunction, int, int]] = []
        """Each with its number of workgroups, and the position of its first word."""
        words: list[tuple[int, int]] = []
        for step, arguments, groups in zip(plan.steps, sized.arguments, counts):
            if groups > 0:
                self.kernels.append((functions[step.function], groups, len(words)))
                words += arguments
                words.append((IMMEDIATE, groups))
        self.starts = np.array([first for _, _, first in self.kernels], np.intp)
        self.regions = np.array([region for region, _ in words], np.intp)
        self.offsets = np.array([offset for _, offset in words], np.int64)
        if sized.sizes:
            self._leave_room(len(plan.error_slots) * ERROR_SLOT_BYTES)

    def _leave_room(self, reserved: int) -> None:
        """Space out the intermediates, so that one that grows a little does not move the rest.

        Otherwise each step of decoding would change the arguments of every kernel. On a GPU, an
        argument is always the start of its tensor, so the next offset is beyond that tensor's end.
        """
        is_moved = (self.regions == ARENA) & (self.offsets >= reserved)
        starts, slots = np.unique(self.offsets[is_moved], return_inverse=True)
        sizes = np.diff(starts, append=self.arena_bytes).tolist()
        *moved, self.arena_bytes = itertools.accumulate(map(_with_room, sizes), initial=reserved)
        self.offsets[is_moved] = np.array(moved, np.int64)[slots]


def _with_room(size: int) -> int:
    """Round up to four significant bits, which adds an eighth at most, and to a page."""
    unit = max(1 << size.bit_length() >> 4, _LEAST_ROOM)
    return -(-size // unit) * unit


class Call:
    """Launches with the address of each region."""

    def __init__(self, launches: Launches, addresses: list[int]) -> None:
        self.launches, self.addresses = launches, addresses
        self._words = np.array(addresses, np.int64)[launches.regions] + launches.offsets

    def differences(self, other: Call) -> list[int]:
        """The positions of the launches that are not as in `other`, which has the same steps."""
        if other is self:
            return []
        differs = np.logical_or.reduceat(self._words != other._words, self.launches.starts)
        return differs.nonzero()[0].tolist()

    def select(
        self, handles: Mapping[str, int], positions: Iterable[int] | None = None
    ) -> Iterator[Launch]:
        """Those launches, or all. Each is valid until the next is asked for."""
        kernels, start = self.launches.kernels, self._words.ctypes.data
        pointers = np.arange(start, start + self._words.nbytes, _WORD_BYTES, dtype=np.int64)
        table = pointers.ctypes.data
        chosen = kernels if positions is None else map(kernels.__getitem__, positions)
        for function, groups, first in chosen:
            yield handles[function.name], function, groups, table + _WORD_BYTES * first
