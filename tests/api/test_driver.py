"""How steps are dealt out to threads. The kernels here are Python's, so a test can hold them up."""

import _thread
import collections
import ctypes
import mmap
import random
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch

import stridewise as sw
from stridewise.runtime.cpu import phases, pool, timing
from stridewise.runtime.cpu.runner import CpuRunner
from stridewise.runtime.plan import IMMEDIATE

PATIENCE = 300
WORDS = 4
"""Of a step with one argument, which is its number."""
TICKET, UNREPORTED = 0, 16
"""Words of the driver's `%Pool`."""
Word = ctypes.c_int64
Kernel = ctypes.CFUNCTYPE(None, ctypes.POINTER(Word), ctypes.POINTER(Word), Word, Word)


def step(units, cost=1e9, *, waits=True, grain=1, least=1):
    return phases.SizedStep(waits, units, grain, least, cost, WORDS)


def random_steps(seed):
    draw = random.Random(seed)
    often = draw.choice([0.02, 0.5, 1])
    return [
        step(
            draw.choice([0, 1, 2, 3, 17, 100, 1000]),
            draw.choice([0, 0.4, 3, 1e9]),
            waits=draw.random() < often,
            grain=draw.choice([1, 4, 7]),
            least=draw.choice([1, 5, 5000]),
        )
        for _ in range(draw.randrange(1, 40))
    ]


def run(team, steps, threads, body):
    """Calls `body(step, scratch, begin, end)`. The job is unmapped as soon as it has run."""
    kernel = Kernel(lambda arguments, scratch, begin, end: body(arguments[0], scratch, begin, end))
    address = ctypes.cast(kernel, ctypes.c_void_p).value
    table = [x for i in range(len(steps)) for x in (address, 1, IMMEDIATE, i)]
    dealt, scratch = phases.table(steps, threads), np.zeros((threads, 16), np.int64)
    memory = np.frombuffer(mmap.mmap(-1, 8 * (8 + len(table) + len(dealt))), np.int64)
    job = memory.ctypes.data
    header = [job + 64, job + 64 + 8 * len(table), scratch.ctypes.data, scratch[0].nbytes, 0]
    memory[:] = [*header, 0, 0, 0, *table, *dealt]
    team.run(job, threads)


@pytest.mark.parametrize("seed", range(12))
def test_each_unit_runs_once_and_after_all_that_it_waits_for(seed):
    steps, threads, log = random_steps(seed), [1, 2, 5, 16][seed % 4], []

    def body(number, scratch, begin, end):
        log.append((number, scratch[0] in (-1, number), range(begin, end)))
        scratch[0] = number
        time.sleep(0)
        log.append((number, scratch[0] == number, range(0)))

    run(pool.shared_pool(), steps, threads, body)
    found = collections.Counter((number, unit) for number, _, units in log for unit in units)
    assert found == {(i, unit): 1 for i, x in enumerate(steps) for unit in range(x.units)}
    assert all(has_own_scratch for _, has_own_scratch, _ in log)
    barriers_passed = np.cumsum([x.waits for x in steps])[[number for number, _, _ in log]]
    assert (np.diff(barriers_passed) >= 0).all()


@pytest.mark.parametrize("threads", [2, 64, pool.MAX_THREADS])
def test_a_phase_fits_its_ticket(threads):
    steps = [step(1 << 62), *[step(100_000, waits=False)] * 9, *[step(1, 1, waits=False)] * 99]
    dealt = list(phases.phases(steps, threads))
    assert all(len(x.shares) == threads and max(map(len, x.shares)) < 32 for x in dealt)
    lengths = (x.end - x.begin for phase in dealt for share in phase.shares for x in share)
    assert sum(lengths) == sum(x.units for x in steps)


def test_a_team_is_as_large_as_its_work():
    def teams(*steps):
        return [len(phase.shares) for phase in phases.phases(steps, 64)]

    assert teams(step(500, 0.5, least=500), step(500, 6, least=500), step(500)) == [1, 6, 64]
    assert teams(step(3), step(0), step(80, 0, least=10)) == [3, 8]
    assert teams(*[step(1, 0.5, waits=False)] * 20) == [10]


def test_a_worker_that_is_preempted_with_no_work_delays_nobody():
    team, caller = pool.Pool(), threading.get_ident()
    arrived, preempted, resumed = threading.Barrier(2), threading.Event(), threading.Event()
    has_worked, runners = set(), []

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def yield_core():
        if threading.get_ident() in has_worked - {caller}:
            preempted.set()
            resumed.wait(PATIENCE)
        return 0

    def body(number, *_):
        runners.append(threading.get_ident())
        if number == 0:
            has_worked.add(threading.get_ident())
            arrived.wait(PATIENCE)
            if threading.get_ident() == caller:
                preempted.wait(PATIENCE)

    usual = team._words[pool._FUNCTIONS]
    team._words[pool._FUNCTIONS] = ctypes.cast(yield_core, ctypes.c_void_p).value
    team.kept = yield_core  # The worker may still be in it when the test ends.
    run(team, [step(2), step(2)], 2, body)
    run(team, [step(0), step(2)], 2, body)
    assert preempted.is_set() and runners[2:] == [caller] * 4

    team._words[pool._FUNCTIONS] = usual
    resumed.set()  # It wakes into a job that is gone, and must still join the next.
    run(team, [step(2)], 2, body)
    assert not arrived.broken


def test_threads_that_find_nothing_to_steal_yield_to_the_one_with_work():
    """It matters where there are more threads than cores. Here no worker ever starts."""
    team, threads, yields = pool.Pool(), 200, []
    team._size = threads

    @ctypes.CFUNCTYPE(ctypes.c_int)
    def yield_core():
        yields.append(None)
        return 0

    def take_all_but_the_last_share(number, scratch, begin, end):
        if begin == 0:
            words, others = np.ctypeslib.as_array(team._words), np.arange(1, threads - 1)
            words[pool._MEMBERS + pool._MEMBER_WORDS * others] = words[TICKET] | 31
            words[UNREPORTED] -= others.size

    team._words[pool._FUNCTIONS] = ctypes.cast(yield_core, ctypes.c_void_p).value
    run(team, [step(threads)], threads, take_all_but_the_last_share)
    assert len(yields) >= threads // 10


def test_workers_need_none_of_the_threads_that_gevent_replaces(monkeypatch):
    monkeypatch.delattr(threading, "Thread")
    monkeypatch.delattr(_thread, "start_new_thread")
    both = threading.Barrier(2)
    run(pool.Pool(), [step(2)], 2, lambda *_: both.wait(PATIENCE))
    assert not both.broken


def test_a_second_thread_for_a_member_leaves():
    """A Ctrl-C can come after a thread has started, and before it is counted."""
    team, both = pool.Pool(), threading.Barrier(2)
    run(team, [step(2)], 2, lambda *_: both.wait(PATIENCE))
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(pool._driver().address("become_member"))
    second = threading.Thread(target=start, args=[team._member(1)], daemon=True)
    second.start()
    second.join(PATIENCE)
    assert not second.is_alive()


def test_every_member_of_a_large_team_is_woken():
    team, threads = pool.Pool(), 23
    everyone = threading.Barrier(threads)
    first = pool._MEMBERS + pool._MEMBER_WORDS + pool._LOCK - 1
    for _ in range(2):
        run(team, [step(threads)], threads, lambda *_: everyone.wait(PATIENCE))
        assert not everyone.broken
        while not all(team._words[first :: pool._MEMBER_WORDS][: threads - 1]):  # Asleep.
            time.sleep(0.001)


def test_a_clock_that_stands_still_or_goes_back_gives_no_kernel_zero_time():
    """Apple's ticks every 42 ns, and a profile divides by each kernel's time."""
    x = np.ones(4, np.float32)
    (part,) = sw.compile(torch.neg, (torch.ones(4),), check=False).executable.parts
    profiler = timing.Profiler(part.run.plan)
    with mock.patch.object(CpuRunner, "__call__"):
        for profiler._stamps[:] in ([0, 5], [100, 100], [201, 200]):
            profiler.run([x], {}, 2)
    assert (profiler.seconds() > 0).all()
