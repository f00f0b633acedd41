"""A saved model's mapped file, which somebody may overwrite in place, as `cp` does.

The new bytes then show through the mapping, so whoever reads it checks the file before and after.
A read past the end of a file that has shrunk raises SIGBUS. The handler here maps zeros over that
file, so that the read goes on and the check after it fails.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import signal
import stat
import sys
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from stridewise.dtypes import Array
from stridewise.errors import FileError
from stridewise.runtime.cpu.runner import CpuRunner, MachineCode
from stridewise.runtime.plan import Plan
from stridewise.saving import container
from stridewise.support.files import explained

Stamp: TypeAlias = tuple[tuple[int, int], int]
"""A file's size and mtime, which writing changes, and its ctime, which no writer can set back."""

_MAP_FIXED = 0x10
_SIGACTION_BYTES = 256  # More than any system's `struct sigaction`.


class MappedFile:
    """A file's bytes, on pages that every process that maps it shares."""

    def __init__(self, path: str) -> None:
        self._path = path
        with explained(f"Cannot read {path}"):
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise OSError(0, "it is not a regular file")
            with open(path, "rb") as file:
                (size, _), _ = stamp = _stamp(file.fileno())
                memory = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b""
                self.image: Array = np.frombuffer(memory, np.uint8)
                self._pages = _Pages(os.dup(file.fileno()), self.image.ctypes.data, size, stamp)
        _mapped.add(self._pages)
        weakref.finalize(self.image, self._pages.forget).atexit = False
        if sys.platform != "win32":  # Windows lets nobody truncate a mapped file.
            _handle_bus_errors()
        self._header = self.image[: container.HEADER_BYTES].tobytes()
        self._latest = stamp, True

    def check(self, since: Stamp | None = None) -> Stamp:
        """Raises unless the bytes are the original ones, and nothing was written `since`."""
        now, (seen, is_original) = _stamp(self._pages.descriptor), self._latest
        if now != seen:  # A harmless `touch`, `chmod` or `mv` changes the stamp too.
            is_original = now[0][0] == self.image.size and self._has_original_bytes()
            self._latest = now, is_original
        if not is_original or self._pages.rescued or (since and since[0] != now[0]):
            raise FileError(
                f"{self._path} was overwritten while it was loaded. Load it again. To replace a "
                "file that is in use, rename the new one over it, as `mv` and `save` do."
            )
        return now

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises unless all that the block read from the file was the original."""
        stamp = self.check()
        try:
            yield
        finally:
            self.check(stamp)

    def _has_original_bytes(self) -> bool:
        try:
            container.checked_sections(self.image, self._path)
        except FileError:
            return False
        return self.image[: container.HEADER_BYTES].tobytes() == self._header


class MappedRunner(CpuRunner):
    """A runner whose weights lie in `file`. It checks the file around each call."""

    def __init__(self, plan: Plan[MachineCode], file: MappedFile) -> None:
        super().__init__(plan)
        self._file, self.watch = file, file.unchanged

    def __call__(self, *call: Any) -> list[Any]:
        stamp = self._file.check()  # `unchanged` would add a microsecond to each call.
        try:
            return super().__call__(*call)
        finally:
            self._file.check(stamp)


@dataclass(eq=False)
class _Pages:
    """What the signal handler knows of a mapping. It must not keep the mapping alive."""

    descriptor: int
    start: int
    size: int
    loaded: Stamp
    rescued: set[int] = field(default_factory=set)
    """The threads that have had a bus error here. A second one must have another cause."""

    def may_have_faulted(self, thread: int) -> bool:
        return thread not in self.rescued and _stamp(self.descriptor)[0] != self.loaded[0]

    def forget(self) -> None:
        _mapped.remove(self)
        os.close(self.descriptor)


_mapped: set[_Pages] = set()


def _stamp(descriptor: int) -> Stamp:
    try:
        status = os.fstat(descriptor)
    except OSError:  # A network file system drops a file that another machine has replaced.
        return (-1, 0), 0
    return (status.st_size, status.st_mtime_ns), status.st_ctime_ns


@functools.cache
def _handle_bus_errors() -> None:
    """Python's own handlers run too late, so this installs one at the level of C.

    That may call into Python, because the thread that it interrupts was only reading memory.
    """
    libc, previous = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGACTION_BYTES)

    def handle(number: int) -> None:
        thread = threading.get_ident()
        suspects = [pages for pages in _mapped.copy() if pages.may_have_faulted(thread)]
        for pages in suspects:
            pages.rescued.add(thread)
            place = ctypes.c_void_p(pages.start), ctypes.c_size_t(pages.size)
            flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANON
            libc.mmap(*place, mmap.PROT_READ, flags, -1, ctypes.c_int64(0))
        if not suspects:
            libc.sigaction(number, previous, None)
            signal.raise_signal(number)

    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(handle)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))  # It must outlive the interpreter.
    libc.sigaction(signal.SIGBUS, None, previous)
    libc.signal(signal.SIGBUS, handler)
