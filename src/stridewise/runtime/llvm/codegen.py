"""Building object code, in worker processes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from stridewise.errors import Error
from stridewise.runtime.cpu.machine import Machine, usable_cores
from stridewise.runtime.llvm import worker as llvm_worker
from stridewise.support import cache, forking
from stridewise.support.processes import ending

_MOST_WORKERS = 8
_JOBS_PER_WORKER = 200  # LLVM leaks a little with each.

_llvm_lock = llvm.ffi.lib._lock  # llvmlite holds it around each call into LLVM.
forking.wait_before_forking(_llvm_lock)


class Accelerator(NamedTuple):
    """A GPU, by LLVM's names. Features alone do not describe one, as they do a `Machine`."""

    triple: str
    chip: str
    features: tuple[str, ...] = ()


class _Worker:
    def __init__(self) -> None:
        self.jobs = 0
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115
        with _llvm_lock:  # A child forked now would hold a pipe open that `Popen` waits on.
            self._process = subprocess.Popen(
                [sys.executable, "-P", llvm_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._messages,
                env=os.environ | {"PYTHONPATH": str(Path(llvm.__file__).parents[2])},
            )

    @property
    def is_usable(self) -> bool:
        return self.jobs < _JOBS_PER_WORKER and self._process.poll() is None

    def build(self, *request: object) -> bytes:
        assert self._process.stdin and self._process.stdout
        self.jobs += 1
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            return bytes(pickle.load(self._process.stdout))
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            self._messages.seek(0)
            message = self._messages.read().decode(errors="replace")[-2000:]
            how = ending(status, message)
            raise Error(f"LLVM could not build the generated code. Its process {how}") from None

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with contextlib.suppress(OSError), self._process, self._messages:
            self.kill()


_idle: list[_Worker] = []


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


forking.in_child(_idle.clear)


def build_objects(
    modules: Iterable[str], machine: Machine | Accelerator, assembly: bool = False
) -> list[bytes]:
    """Object code for each module. Building starts while `modules` is still being produced."""
    chip = machine.chip if isinstance(machine, Accelerator) else ""
    busy: set[_Worker] = set()

    def build(text: str) -> bytes:
        request = text, machine.triple, machine.features, assembly, chip
        key = _builder_identity(), request
        if (code := cache.read(key)) is not None:
            return code
        worker = _take_worker()
        busy.add(worker)
        try:
            code = worker.build(*request)
            busy.remove(worker)  # This fails if it is about to be killed.
        except BaseException:
            worker.close()
            raise
        _idle.append(worker)
        cache.write(key, code)
        return code

    threads = ThreadPoolExecutor(min(usable_cores(), _MOST_WORKERS))
    try:
        return list(threads.map(build, modules))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(KeyError):
            while True:  # After Ctrl-C, the process could not exit before LLVM had finished.
                busy.pop().kill()


def start_a_worker() -> None:
    if not _idle:
        _idle.append(_Worker())


@functools.cache
def _builder_identity() -> object:
    """The part of a cache key that all requests share: what decides the code besides them."""
    return llvmlite.__version__, llvm.llvm_version_info, inspect.getsource(llvm_worker)


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while not (worker := _idle.pop()).is_usable:
            worker.close()
        return worker
    return _Worker()
