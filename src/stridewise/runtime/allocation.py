"""Memory for weights, arenas and large results."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import math
import mmap
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from stridewise.dtypes import Array, DType

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
_TOUCHED_AT_ONCE = 8 * HUGE_PAGE


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate(size: int) -> Array:
    """Zeroed, aligned bytes: on huge pages if there are many, where the system has them."""
    return _allocate(size)[0]


class Reserve:
    """Memory that another thread faults in ahead of its use. A virtual machine is slow at that."""

    def __init__(self, size: int) -> None:
        self._memory, self._is_wanted = _allocate(size), threading.Event()
        self._thread = threading.Thread(target=self._touch, daemon=True)
        self._thread.start()

    def _touch(self) -> None:
        block = self._memory[0]
        for start in range(0, block.size, _TOUCHED_AT_ONCE):
            if not self._is_wanted.is_set():
                # Unlike NumPy's short loops, ctypes gives up the interpreter's lock.
                part = block[start : start + _TOUCHED_AT_ONCE]
                ctypes.memset(part.ctypes.data, 0, part.size)

    def take(self) -> tuple[Array, mmap.mmap | None]:
        """The memory, which the reserve then no longer holds."""
        self._is_wanted.set()
        self._thread.join()
        memory, self._memory = self._memory, _allocate(0)
        return memory


def allocate_parts(sizes: Sequence[int], reserve: Reserve | None = None) -> list[Array]:
    """Consecutive parts of one allocation, after those that fit in `reserve`.

    A huge page is freed when no part on it is left.
    """
    *starts, total = itertools.accumulate(map(aligned, sizes), initial=0)
    block, mapping = reserve.take() if reserve else _allocate(total)
    count = sum(start + size <= block.size for start, size in zip(starts, sizes))
    rest = allocate_parts(sizes[count:]) if count < len(sizes) else []
    return _parts(block, mapping, starts[:count], sizes) + rest


def _parts(
    block: Array, mapping: mmap.mmap | None, starts: Sequence[int], sizes: Sequence[int]
) -> list[Array]:
    if mapping is None:
        return [lend(block[start : start + size]) for start, size in zip(starts, sizes)]
    first = block.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    pages = [_Page(mapping, first + start) for start in range(0, block.size, HUGE_PAGE)]
    parts = []
    for start, size in zip(starts, sizes):
        parts.append(lend(block[start : start + size]))
        covered = pages[start // HUGE_PAGE : math.ceil((start + size) / HUGE_PAGE)]
        weakref.finalize(parts[-1], covered.clear).atexit = False
    return parts


def release_free_memory() -> None:
    """Return to the system what the C library has been given back. glibc would keep it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class _Page:
    """A huge page of a mapping, which goes back to the system when this object dies."""

    def __init__(self, mapping: mmap.mmap, start: int) -> None:
        def release() -> None:
            with contextlib.suppress(OSError):  # The process may have locked its memory.
                mapping.madvise(mmap.MADV_DONTNEED, start, HUGE_PAGE)

        weakref.finalize(self, release).atexit = False


def _allocate(size: int) -> tuple[Array, mmap.mmap | None]:
    mapping = None
    try:
        if size < HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
            memory, alignment = np.zeros(size + ALIGNMENT, np.uint8), ALIGNMENT
        else:
            mapping = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # A kernel may be built without them.
                mapping.madvise(mmap.MADV_HUGEPAGE)
            memory, alignment = np.frombuffer(mapping, np.uint8), HUGE_PAGE
    except (OSError, OverflowError, ValueError):  # Which it is depends on the size and the system.
        raise MemoryError(f"Cannot allocate {size:,} bytes.") from None
    start = -memory.ctypes.data % alignment
    return memory[start : start + size], mapping


def lend(memory: Array) -> Array:
    """The same bytes, as an array that lives as long as any view that NumPy derives from it."""
    return np.frombuffer(memory.data, np.uint8)


class Recycler:
    """Hands out blocks, and keeps the last one whose every view is gone for the next taker.

    The system's allocator returns large blocks to the kernel, and faulting their pages in again
    can take longer than computing what goes in them. One that has no block takes another's, or a
    build that is no longer called would keep a whole set of results, such as a model's gradients.
    """

    _all: ClassVar[weakref.WeakValueDictionary[int, Recycler]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._spare: collections.deque[Array] = collections.deque(maxlen=1)
        self._all[id(self)] = self

    def take(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if (block := self._give(size, 2 * size)) is None:
            self._spare.clear()
            others = filter(None, (x() for x in self._all.valuerefs()))
            spares = (x._give(size, size) for x in others)
            if (block := next((x for x in spares if x is not None), None)) is None:
                block = allocate(size)
        lent = np.frombuffer(block.data, dtype.numpy, math.prod(shape))  # Lent, as by `lend`.
        weakref.finalize(lent, self._spare.append, block).atexit = False
        return lent.reshape(shape)

    def _give(self, least: int, most: int) -> Array | None:
        """The spare block, if its size fits. Another thread may take or replace it meanwhile."""
        with contextlib.suppress(IndexError):
            if least <= self._spare[0].size <= most:
                block = self._spare.pop()
                return block if least <= block.size <= most else None
        return None
