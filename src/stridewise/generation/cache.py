"""What a batch of texts has computed so far.

Keys and values lie in pools of slots, one slot for each token, and a row is a list of slot numbers.
So rows share their prefixes, and selecting or cropping them copies nothing. On a GPU the pools stay
there, and pass through the host only to grow or to be filled from it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from stridewise.dtypes import BY_NAME, Array
from stridewise.generation.layout import CacheLayout, PoolLayout, StateLayout
from stridewise.runtime.gpu.arrays import DeviceArray

PADDING = 0
"""The slot that a table is padded with. It holds zeros."""
_SPARE_SLOTS = 32
_SLACK = 32
"""A window keeps this many more tokens than it needs, so that a short tail can be cropped."""
_NO_SLOTS = np.zeros(0, np.int64)

State: TypeAlias = Array | DeviceArray


class Row(NamedTuple):
    length: int
    slots: tuple[Array, ...]
    """For each window, the slots of the latest tokens, in order."""
    states: Sequence[State]
    """The recurrent states of some batch."""
    position: int
    """Where this row is in that batch."""


class Cache:
    def __init__(self, layout: CacheLayout, count: int) -> None:
        self.layout = layout
        self.pools = [_pool(x, 1) for x in layout.pools]
        self._capacities = [1 for _ in layout.windows]
        self._free = [_NO_SLOTS for _ in layout.windows]
        zeros = [np.zeros((1, *x.shape), BY_NAME[x.dtype].numpy) for x in layout.states]
        self.empty = Row(0, tuple(_NO_SLOTS for _ in layout.windows), zeros, 0)
        self.rows = [self.empty] * count

    def select(self, indices: Sequence[int]) -> None:
        self.rows = [self.rows[i] for i in indices]

    def cropped(self, row: Row, length: int) -> Row | None:
        """`row` as it was at `length`, or None if a window or a state has moved on from there."""
        if length in (0, row.length):
            return row if length else self.empty
        slots = tuple(x[: max(len(x) - (row.length - length), 0)] for x in row.slots)
        needed = (min(length, x - 1) if x else length for x in self.layout.windows)
        if row.states or any(len(x) < n for x, n in zip(slots, needed)):
            return None
        return row._replace(length=length, slots=slots)

    def trim(self) -> None:
        """Let go of the slots that have left their windows."""
        if any(windows := self.layout.windows):
            for i, row in enumerate(self.rows):
                slots = (x[-(n + _SLACK) :] if n else x for x, n in zip(row.slots, windows))
                self.rows[i] = row._replace(slots=tuple(slots))

    def take(self, table: int, count: int) -> Array:
        """Slots that no row has. They are taken back unless a row has them by the next call."""
        if len(self._free[table]) < count:
            self._collect(table, count)
        taken, self._free[table] = self._free[table][:count], self._free[table][count:]
        return taken

    def store(self, table: int, blocks: Sequence[Array]) -> Array:
        """The slots `[row, token]` of copies of `[plane, head, row, token, feature]` arrays."""
        shape = blocks[0].shape[2:4]
        slots = self.take(table, math.prod(shape)).reshape(shape)
        pools = (x for x, layout in zip(self.pools, self.layout.pools) if layout.table == table)
        for pool, block in zip(pools, blocks, strict=True):
            pool.numpy()[:, :, slots] = block
        return slots

    def writable_states(self, which: Sequence[int], length: int, may_reuse: bool) -> list[State]:
        """The states of the rows `which` as one batch, which no other row has."""
        rows = [self.rows[i] for i in which]
        is_own = may_reuse and sum(x.states is rows[0].states for x in self.rows) == len(rows)
        stacked = stacked_states(rows, self.layout.states, length)
        return [
            x if is_own and isinstance(x, DeviceArray) else DeviceArray(np.asarray(x))
            for x in stacked
        ]

    def _collect(self, table: int, needed: int) -> None:
        """Find the free slots by marking the others, and grow the pools unless plenty are free."""
        old = self._capacities[table]
        is_used = np.zeros(old, bool)
        is_used[PADDING] = True
        for row in self.rows:
            is_used[row.slots[table]] = True
        used, free = int(is_used.sum()), np.flatnonzero(~is_used)
        if len(free) < needed + used // 8:
            new = used + needed + max(used // 2, _SPARE_SLOTS * len(self.rows))
            pools = [*self.pools]
            for i, layout in enumerate(self.layout.pools):
                if layout.table == table:
                    pools[i] = _pool(layout, new)
                    pools[i].numpy()[:, :, :old] = self.pools[i].numpy()
            free = np.concatenate([free, np.arange(old, new)])
            self.pools, self._capacities[table] = pools, new
        self._free[table] = free

    def reserve(self, count: int) -> None:
        """Make room for `count` more tokens at once, instead of growing several times."""
        for table, free in enumerate(self._free):
            if len(free) < count:
                self._collect(table, count)


def stacked_states(rows: Sequence[Row], layouts: Sequence[StateLayout], length: int) -> list[State]:
    """The states of `rows` as one batch, with room for `length` tokens."""
    batch, positions = rows[0].states, [x.position for x in rows]
    is_one_batch = all(x.states is batch for x in rows)
    stacked: list[State] = []
    for i, layout in enumerate(layouts):
        shape = layout.shape
        if layout.group:
            entries = max(shape[0], layout.entries(length))
            shape = entries + -entries % _SPARE_SLOTS, *shape[1:]
        if is_one_batch and batch[i].shape[1:] == shape:
            is_whole = positions == [*range(batch[i].shape[0])]
            stacked.append(batch[i] if is_whole else np.asarray(batch[i])[positions])
            continue
        stacked.append(joined := np.zeros((len(rows), *shape), batch[i].dtype))
        for j, row in enumerate(rows):
            own = np.asarray(row.states[i])[row.position]
            if layout.group:
                joined[j, : len(own)] = own[: shape[0]]
            else:
                joined[j] = own
    return stacked


def _pool(layout: PoolLayout, slots: int) -> DeviceArray:
    shape = layout.planes, layout.heads, slots, layout.features
    return DeviceArray.zeros(shape, BY_NAME[layout.dtype].numpy)
