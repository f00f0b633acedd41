"""Predicting a call's time on more cores than this machine has.

One core runs the very slices that the driver would deal out, and times each. The driver's claims
and thefts are then replayed on those times. Cores are taken not to slow each other: memory never
saturates, and the clock never drops. Calls follow each other at the same sizes, so no worker has to
be woken, and no table is made for new sizes.
"""

from __future__ import annotations

import ctypes
import heapq
import itertools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias
from unittest import mock

import numpy as np

from stridewise.runtime.allocation import allocate
from stridewise.runtime.cpu.machine import Machine, host
from stridewise.runtime.cpu.pool import driver_source, shared_pool
from stridewise.runtime.llvm.codegen import build_objects
from stridewise.runtime.llvm.library import Library
from stridewise.targets.cpu.chips import find_cpu

BARRIER = 1e-6
VISIT = 0.4e-6
"""Looking at a neighbour's share, with the pause after an empty one."""

# Runs the slices [%begin, %end) of a phase as a thread that is new to it, and times each in ticks.
_TIMER = """
define void @time_slices(ptr %job, ptr %phase, i64 %begin, i64 %end, ptr %ticks) {
entry:
  %latest = alloca ptr
  store ptr null, ptr %latest
  br label %next
next:
  %i = phi i64 [%begin, %entry], [%j, %next]
  %before = call i64 @llvm.readcyclecounter()
  call void @run_slice(ptr %job, ptr %phase, i64 %i, i64 0, ptr %latest)
  %after = call i64 @llvm.readcyclecounter()
  %taken = sub i64 %after, %before
  %place = getelementptr i64, ptr %ticks, i64 %i
  store i64 %taken, ptr %place
  %j = add i64 %i, 1
  %more = icmp ult i64 %j, %end
  br i1 %more, label %next, label %done
done:
  ret void
}

define i64 @now() {
  %ticks = call i64 @llvm.readcyclecounter()
  ret i64 %ticks
}
"""

_Seconds: TypeAlias = Sequence[Sequence[float]]
"""Of each slice of a phase, by member."""


class _Phase(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("steps", "slices", "team", "length"))


class Costs(NamedTuple):
    in_turn: _Seconds
    """When one thread runs the whole share."""
    stolen: _Seconds
    """When the thread has packed and cached nothing for it."""


def replay(costs: Costs) -> float:
    """The seconds that a team takes over a phase, by the rules of the driver's `take_part`."""
    team, length = len(costs.in_turn), len(costs.in_turn[0])
    if team == 1:
        return sum(costs.in_turn[0])
    claimed, last_taker, end = [0] * team, [*range(team)], 0.0
    ready = [(0.0, thread, 0) for thread in range(team)]
    while ready:
        now, thread, distance = heapq.heappop(ready)
        owner = (thread + distance) % team
        if (number := claimed[owner]) < length:
            now += (costs.in_turn if last_taker[owner] == thread else costs.stolen)[owner][number]
            claimed[owner], last_taker[owner], end = number + 1, thread, max(end, now)
            heapq.heappush(ready, (now, thread, distance))
        elif distance + 1 < team:
            heapq.heappush(ready, (now + VISIT, thread, distance + 1))
    return end + BARRIER


class Simulator:
    def __init__(self) -> None:
        machine = Machine(host()[0])
        self._library = Library(build_objects([driver_source(host()[0]) + _TIMER], machine))
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        kind = ctypes.CFUNCTYPE(None, pointer, pointer, word, word, pointer)
        self._time_slices = kind(self._library.address("time_slices"))
        now = ctypes.CFUNCTYPE(word)(self._library.address("now"))
        began, first = time.perf_counter(), now()
        time.sleep(0.1)
        self._tick = (time.perf_counter() - began) / (now() - first)
        self._ballast = allocate(2 * find_cpu(None).chip.l2_bytes).view(np.int64)
        self._ballast[:] = 1

    def phases(self, call: Callable[[], object]) -> list[Costs]:
        """The costs of a call's phases. Its model must be set to the number of threads.

        Each cost has a call of its own. A phase that ran twice would find its weights cached.
        """
        return [*map(Costs, self._call(call, are_stolen=False), self._call(call, are_stolen=True))]

    def _call(self, call: Callable[[], object], are_stolen: bool) -> list[_Seconds]:
        found: list[_Seconds] = []

        def run(job: int, threads: int) -> int:
            found.extend(self._phase(job, phase, are_stolen) for phase in _phases_of(job))
            return (ctypes.c_int64 * 5).from_address(job)[4]  # No assertion has failed.

        with mock.patch.object(shared_pool(), "run", run):
            call()
        return found

    def _phase(self, job: int, phase: _Phase, are_stolen: bool) -> _Seconds:
        ticks = np.zeros((phase.team, phase.length), np.int64)
        length = 1 if are_stolen and phase.team > 1 else phase.length
        # Backwards, and after emptying the core's own caches: a member gets its operands from
        # other cores, and no share prefetches for the next.
        for begin in reversed(range(0, ticks.size, length)):
            self._ballast.sum()
            end = begin + length
            self._time_slices(job, ctypes.addressof(phase), begin, end, ticks.ctypes.data)
        seconds: _Seconds = (ticks * self._tick).tolist()
        return seconds


def _phases_of(job: int) -> list[_Phase]:
    """A team's, or else the one for working alone."""
    table = ctypes.cast((ctypes.c_int64 * 2).from_address(job)[1], ctypes.POINTER(_Phase))
    together = itertools.takewhile(lambda x: x.team, (table[i] for i in itertools.count(1)))
    return [*together] or [table[0]]


def python_seconds(call: Callable[[], object]) -> float:
    """The part of a call that is spent outside the driver, which no thread shares."""
    pool, native = shared_pool(), 0.0
    original = pool.run

    def run(job: int, threads: int) -> int:
        nonlocal native
        began = time.perf_counter()
        failed = original(job, threads)
        native += time.perf_counter() - began
        return failed

    with mock.patch.object(pool, "run", run):
        began = time.perf_counter()
        call()
        return time.perf_counter() - began - native
