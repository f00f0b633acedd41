"""Memory for weights, arenas and large results."""

from __future__ import annotations

import collections
import contextlib
import math
import mmap
import weakref

import numpy as np

from stridewise.dtypes import Array, DType

ALIGNMENT = 64
HUGE_PAGE = 2 << 20


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate(size: int) -> Array:
    """Zeroed, aligned bytes: on huge pages if there are many, where the system has them."""
    try:
        return _allocate(size)
    except (OSError, OverflowError, ValueError):  # Which it is depends on the size and the system.
        raise MemoryError(f"Cannot allocate {size:,} bytes.") from None


def _allocate(size: int) -> Array:
    if size < HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory, alignment = np.zeros(size + ALIGNMENT, np.uint8), ALIGNMENT
    else:
        mapping = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # A kernel may be built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        memory, alignment = np.frombuffer(mapping, np.uint8), HUGE_PAGE
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]


class Recycler:
    """Hands out blocks, and keeps the last one whose every view is gone for the next taker.

    The system's allocator returns large blocks to the kernel, and faulting their pages in again
    can take longer than computing what goes in them.
    """

    def __init__(self) -> None:
        self._spare: collections.deque[Array] = collections.deque(maxlen=1)

    def take(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        try:
            block = self._spare.pop()
        except IndexError:
            block = allocate(size)
        if not size <= block.size <= 2 * size:
            block = allocate(size)
        # Going through a memoryview makes `lent` the base of every view that NumPy derives.
        lent = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lent, self._spare.append, block).atexit = False
        return lent.view(dtype.numpy).reshape(shape)
