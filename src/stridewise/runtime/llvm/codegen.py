"""Building object code, in worker processes wherever one can be started."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import itertools
import os
import pickle
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from stridewise.errors import Error
from stridewise.runtime.cpu.cores import usable_cpus
from stridewise.runtime.cpu.machine import Machine
from stridewise.runtime.llvm import worker as llvm_worker
from stridewise.support import cache, forking
from stridewise.support.processes import ending, interpreters
from stridewise.support.version import __version__

_MOST_WORKERS = 8
_JOBS_PER_WORKER = 200  # LLVM leaks a little with each.
_SECONDS_TO_START = 30

_llvm_lock = llvm.ffi.lib._lock  # llvmlite holds it around each call into LLVM.
forking.wait_before_forking(_llvm_lock)


class Accelerator(NamedTuple):
    """A GPU, by LLVM's names. Features alone do not describe one, as they do a `Machine`."""

    triple: str
    chip: str
    features: tuple[str, ...] = ()


class _Worker:
    def __init__(self, interpreter: str) -> None:
        self.jobs = 0
        self._messages = _file_for_messages()
        with _llvm_lock:  # A child forked now would hold a pipe open that `Popen` waits on.
            self._process = subprocess.Popen(
                [interpreter, "-P", llvm_worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._messages,
                env=os.environ | {"PYTHONPATH": str(Path(llvm.__file__).parents[2])},
            )

    def is_usable(self) -> bool:
        """For a new worker, this waits until it has started or has failed to."""
        is_alive = self.jobs < _JOBS_PER_WORKER and self._process.poll() is None
        return is_alive and self._has_greeted

    @forking.cached_property
    def _has_greeted(self) -> bool:
        assert self._process.stdout
        deadline = threading.Timer(_SECONDS_TO_START, self._give_up)
        deadline.start()
        try:
            return any(line.endswith(llvm_worker.GREETING) for line in self._process.stdout)
        finally:
            deadline.cancel()

    def _give_up(self) -> None:
        """A wrapper's child outlives it, and may be waiting for the answer to a prompt."""
        assert self._process.stdin
        self.kill()
        self._process.stdin.close()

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


def _file_for_messages() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError:  # In a read-only container, a worker without its messages is better than none.
        return open(os.devnull, "w+b")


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
    has_workers = True

    def build(text: str) -> bytes:
        nonlocal has_workers
        request = text, machine.triple, machine.features, assembly, chip
        key = _builder_identity(), request
        if (code := cache.read(key)) is not None:
            return code
        if has_workers and (worker := _take_worker()):
            code = build_in(worker, *request)
        else:
            has_workers = False
            code = _build_here(*request)
        cache.write(key, code)
        return code

    def build_in(worker: _Worker, *request: object) -> bytes:
        busy.add(worker)
        try:
            code = worker.build(*request)
            busy.remove(worker)  # This fails if it is about to be killed.
        except BaseException:
            worker.close()
            raise
        _idle.append(worker)
        return code

    threads = ThreadPoolExecutor(min(usable_cpus(), _MOST_WORKERS))
    try:
        return list(threads.map(build, modules))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(KeyError):
            while True:  # After Ctrl-C, the process could not exit before LLVM had finished.
                busy.pop().kill()


def start_a_worker() -> None:
    """Start one ahead of need, if that is possible. It does not wait."""
    if not _idle:
        _idle.extend(itertools.islice(_new_workers(), 1))


def _build_here(*request: Any) -> bytes:
    with _llvm_lock:
        try:
            return llvm_worker.build(*request)
        except RuntimeError as error:
            raise Error(f"LLVM could not build the generated code: {error}") from None


@functools.cache
def _builder_identity() -> object:
    """The part of a cache key that all requests share: what decides the code besides them."""
    try:
        worker = inspect.getsource(llvm_worker)
    except OSError:  # A frozen program has no source.
        worker = __version__
    return llvmlite.__version__, llvm.llvm_version_info, worker


def _take_worker() -> _Worker | None:
    for worker in itertools.chain(_idle_workers(), _new_workers()):
        if worker.is_usable():
            return worker
        worker.close()
    return None


def _idle_workers() -> Iterator[_Worker]:
    with contextlib.suppress(IndexError):
        while True:
            yield _idle.pop()


def _new_workers() -> Iterator[_Worker]:
    for interpreter in interpreters():
        with contextlib.suppress(OSError):
            yield _Worker(interpreter)
