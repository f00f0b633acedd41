"""The threads that all compiled models share.

Workers live in `driver.ll` and never run Python. After a job they spin for about half a
millisecond, in case another follows, and then sleep on a lock. The threads and the locks come from
the interpreter's C API, which exists on every system. Those of `threading` would not do: gevent and
eventlet make them coroutines, and a worker would never give control back.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from importlib import resources
from typing import Any

from stridewise.errors import InputError
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.runtime.llvm.codegen import build_objects
from stridewise.runtime.llvm.library import Library
from stridewise.support import forking

MAX_THREADS = 1024

_INSTRUCTIONS = {
    "x86_64": {
        "PAUSE": "call void @llvm.x86.sse2.pause()",
        "REFETCH": "",
        "RECORD_MODE": "call void @llvm.x86.sse.stmxcsr(ptr %mode)",
        "ADOPT_MODE": "call void @llvm.x86.sse.ldmxcsr(ptr %mode)",
    },
    "aarch64": {
        "PAUSE": "call void @llvm.aarch64.isb(i32 15)",  # Most cores take no time over `yield`.
        "REFETCH": "call void @llvm.aarch64.isb(i32 15)",
        "RECORD_MODE": "%fpcr = call i64 @llvm.aarch64.get.fpcr()\nstore i64 %fpcr, ptr %mode",
        "ADOPT_MODE": "%fpcr = load i64, ptr %mode\ncall void @llvm.aarch64.set.fpcr(i64 %fpcr)",
    },
}
_FUNCTIONS, _MEMBERS = 48, 64  # Word offsets in the driver's `%Pool`.
_MEMBER_WORDS, _LOCK = 32, 17  # The size of its `%Member`, and an offset there.
_word, _pointer = ctypes.c_int64, ctypes.c_void_p
_MEMMOVE = ctypes.cast(ctypes.memmove, _pointer).value


def check_threads(threads: object) -> None:
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MAX_THREADS):
        raise InputError(
            f"threads must be None or an int from 1 to {MAX_THREADS}, not {threads!r}."
        )


def driver_source(architecture: str) -> str:
    text = resources.files(__package__).joinpath("driver.ll").read_text()
    for name, instructions in _INSTRUCTIONS[architecture].items():
        text = text.replace(name, instructions)
    return text


_driver_codes: dict[str, bytes] = {}


def driver_code(architecture: str) -> bytes:
    if architecture not in _driver_codes:
        (code,) = build_objects([driver_source(architecture)], Machine(architecture))
        _driver_codes[architecture] = code
    return _driver_codes[architecture]


def adopt_driver(code: bytes) -> None:
    """Take the driver from a saved model, so that loading one need not start LLVM."""
    _driver_codes.setdefault(host()[0], code)


@functools.cache
def _driver() -> Library:
    library = Library([driver_code(host()[0])])
    library.keep_forever()
    return library


def _python_function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _start_thread(member: int) -> bool:
    """Whether the system had a thread to give."""
    start = _python_function("PyThread_start_new_thread", ctypes.c_long, _pointer, _pointer)
    return bool(start(_driver().address("become_member"), member) != -1)


class Pool:
    def __init__(self) -> None:
        self._run: Callable[[int, int], int] = ctypes.CFUNCTYPE(_word, _pointer, _pointer)(
            _driver().address("run")
        )
        self._perform: Callable[..., int] = ctypes.CFUNCTYPE(
            _word, _pointer, _pointer, _word, _word, _pointer, _pointer
        )(_driver().address("perform"))
        self._spawning = threading.RLock()
        self._size = 1
        # Never freed: the workers outlive everything that Python could tie it to.
        allocate = _python_function("PyMem_RawCalloc", _pointer, ctypes.c_size_t, ctypes.c_size_t)
        words = _MEMBERS + MAX_THREADS * _MEMBER_WORDS
        self._address: int = -(-allocate(words + 16, 8) // 128) * 128
        self._words = (_word * words).from_address(self._address)
        if sys.platform == "win32":
            yield_core = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_core = ctypes.CDLL(None).sched_yield
        api = ctypes.pythonapi
        for i, function in enumerate(
            (yield_core, api.PyThread_acquire_lock, api.PyThread_release_lock)
        ):
            self._words[_FUNCTIONS + i] = ctypes.cast(function, _pointer).value or 0

    def run(self, job: int, threads: int) -> int:
        """Run a job with the GIL released. A caller that finds the pool busy works alone.

        The driver locks and unlocks the pool, because in Python a Ctrl-C could leave it locked.
        """
        if self._size < threads:
            self._grow(threads)
        return self._run(self._address, job)

    def perform(self, script: int, start: int, end: int, registers: int, threads: int) -> int:
        """Like `run`, for the instructions of a script. Returns where it stopped."""
        if self._size < threads:
            self._grow(threads)
        return self._perform(self._address, script, start, end, registers, _MEMMOVE)

    def _grow(self, threads: int) -> None:
        """Start workers. If the system refuses one, the others steal its share."""
        with self._spawning:
            while self._size < threads and _start_thread(self._member(self._size)):
                self._size += 1

    def _member(self, number: int) -> int:
        """The address of a member, filled in for a thread to become it."""
        start = _MEMBERS + number * _MEMBER_WORDS
        if not self._words[lock_word := start + _LOCK]:
            lock = _python_function("PyThread_allocate_lock", _pointer)()
            _python_function("PyThread_acquire_lock", ctypes.c_int, _pointer, ctypes.c_int)(lock, 1)
            self._words[lock_word : lock_word + 3] = [lock, self._address, number]
        return self._address + 8 * start


@functools.cache
def shared_pool() -> Pool:
    return Pool()


forking.in_child(shared_pool.cache_clear)
