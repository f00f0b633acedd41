"""What all the models on one NVIDIA or AMD GPU share: an arena for each stream, and clean-up."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from stridewise.dtypes import Array
from stridewise.errors import Error
from stridewise.runtime.gpu.driver import DEFAULT_STREAM, Device
from stridewise.runtime.gpu.tensors import is_torch_capturing

MOST_ARENAS = 8
"""For how many streams a GPU keeps an arena."""
_MOST_SLACK = 64 << 20

_driver_owner: int | None = None
"""The process that first used a GPU. The drivers do not survive a fork."""


class Memory(Protocol):
    """A torch tensor or a `Block`. Either may be dropped while its stream still uses it."""

    def data_ptr(self) -> int: ...


@dataclass(eq=False)
class Block:
    """Memory from the driver, for work on the default stream."""

    address: int

    def data_ptr(self) -> int:
        return self.address


@dataclass(eq=False)
class Arena:
    """The intermediates of every call on one stream. The stream runs one call at a time."""

    stream: int
    memory: Memory
    size: int
    owner: object
    """Stands for the model that needed this much. The arena goes when that model does."""
    last_use: int = 0


class Gpu:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._turns: dict[int, threading.Lock] = {}
        self._arenas: dict[int, Arena] = {}
        self._clock = itertools.count(1)
        self._garbage: collections.deque[Callable[[], object]] = collections.deque()

    def turn(self, stream: int) -> threading.Lock:
        """A call holds this while it uses the stream's arena, so that no other's work cuts in."""
        return self._turns.get(stream) or self._turns.setdefault(stream, threading.Lock())

    def arena(
        self, stream: int, size: int, allocate: Callable[[int], Memory], owner: object
    ) -> Arena:
        """The stream's arena, which is replaced if it has less than `size` bytes."""
        if self._garbage:
            self._clean_up()
        arena = self._arenas.get(stream)
        if arena is None or arena.size < size:
            if arena:  # Graphs go with their arena, so sizes that creep up should seldom move it.
                size += min(size, _MOST_SLACK)
            del arena
            self._make_room(stream)
            arena = self._arenas[stream] = Arena(stream, allocate(size), size, owner)
        arena.last_use = next(self._clock)
        return arena

    def _make_room(self, stream: int) -> None:
        self._arenas.pop(stream, None)
        newest_first = sorted(self._arenas.copy().values(), key=lambda x: -x.last_use)
        for arena in newest_first[MOST_ARENAS - 1 :]:
            self._arenas.pop(arena.stream, None)

    def drop_arenas(self, owner: object) -> None:
        for arena in self._arenas.copy().values():
            if arena.owner is owner:
                self._arenas.pop(arena.stream, None)

    def allocate(self, size: int) -> Block:
        device = self.device
        with device.current():
            address = device.allocate(max(size, 1))

        def free() -> None:
            device.synchronize(DEFAULT_STREAM)
            device.free(address)

        self.after(block := Block(address), free)
        return block

    def after(self, thing: object, release: Callable[[], object]) -> None:
        """Call `release` once `thing` is gone. It must take no lock: any code may be under way."""
        weakref.finalize(thing, self._discard, release).atexit = False

    def _discard(self, release: Callable[[], object]) -> None:
        if _driver_owner == os.getpid():
            self._garbage.append(release)
            self._clean_up()

    def _clean_up(self) -> None:
        if is_torch_capturing():  # To wait or to free would spoil the capture. A later call does.
            return
        while self._garbage:
            # Another thread may take the last one. After a kernel's fault, every call fails.
            with contextlib.suppress(IndexError, Error), self.device.current():
                self._garbage.popleft()()


class Mirror:
    """The memory of a `DeviceArray`. Any stream may use it, so it waits for the others."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._device = device = gpu.device
        self._streams: set[int] = set()  # Those on which work may still be queued.
        with device.current():
            self._address = address = device.allocate(max(size, 1))

        def free() -> None:
            device.drain()
            device.free(address)

        gpu.after(self, free)

    def data_ptr(self) -> int:
        return self._address

    @contextlib.contextmanager
    def used_by(self, stream: int) -> Iterator[Mirror]:
        if others := self._streams - {stream}:
            with self._device.current():
                self._device.drain()
            self._streams -= others
        self._streams.add(stream)  # Ctrl-C can skip the end.
        try:
            yield self
        finally:
            self._streams.add(stream)  # Another thread may have waited before the work was queued.

    def upload(self, data: Array) -> None:
        self._copy(data, lambda: self._device.upload(self._address, data, DEFAULT_STREAM))

    def download(self, data: Array) -> None:
        self._copy(data, lambda: self._device.download(data, self._address, DEFAULT_STREAM))

    def _copy(self, data: Array, queue: Callable[[], None]) -> None:
        refuse_forked()
        if data.size:
            with self.used_by(DEFAULT_STREAM), self._device.current():
                queue()
                self._device.synchronize(DEFAULT_STREAM)


def refuse_forked() -> None:
    if _driver_owner not in (None, os.getpid()):
        raise Error(
            "A GPU cannot be used after a fork from a process that has used one. "
            'Start workers with the "spawn" method.'
        )


@functools.cache
def shared_gpu(device: Device) -> Gpu:
    global _driver_owner
    _driver_owner = os.getpid()
    return Gpu(device)
