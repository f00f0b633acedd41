"""Software pipelining and multi-buffering, on loops that have nothing to do with products."""

import random
from typing import NamedTuple

import numpy as np
import pytest

from simulation.simulator import simulate
from stridewise.coords import Index, Symbol
from stridewise.dtypes import i32
from stridewise.ir.nests import Buffer, load
from stridewise.ir.scalar import const
from stridewise.kernel import ir
from stridewise.kernel.gpu.builder import GpuBuilder, Segment
from stridewise.kernel.gpu.hoisting import hoist_divisions
from stridewise.kernel.gpu.pipelining import pipeline_loops
from stridewise.kernel.stepping import step_indices
from stridewise.targets.gpu.chips import find_gpu

GPU, THREADS = find_gpu("cuda:sm_80"), 8
COUNT = Symbol("count", 0, 100)
OUTPUT, INPUT = Buffer("output", i32), Buffer("input", i32)


class Relay(NamedTuple):
    """A loop that passes each row on by one thread, twice, and folds it into a checksum.

    Its six phases read, write, read, write, read and fold. The checksum tells any order apart.
    """

    interval: int
    times: tuple[int, ...]
    is_asynchronous: bool = False
    runs: int = 1

    def kernel(self, count: Index) -> ir.Kernel:
        k = GpuBuilder([OUTPUT, INPUT], GPU)
        _, thread = k.grid(1, THREADS)
        first, second = k.shared(i32, THREADS), k.shared(i32, THREADS)
        total, times = k.cell(const(1, i32)), iter(self.times)
        with k.loop(self.runs), k.pipeline(count, self.interval) as i:
            with k.phase(next(times)):
                if self.is_asynchronous:
                    k.copy(INPUT, Segment(0, 1, i * THREADS + thread, ()), first, thread)
                else:
                    own = k.hold(load(INPUT, i * THREADS + thread))
            with k.phase(next(times)):
                if not self.is_asynchronous:
                    k.store(first, thread, own)
            with k.phase(next(times)):
                once = k.hold(load(first, (thread + 1) % THREADS))
            with k.phase(next(times)):
                k.store(second, thread, once)
            with k.phase(next(times)):
                twice = k.hold(load(second, (thread + 1) % THREADS))
            with k.phase(next(times)):
                k.set(total, k.get(total) * 31 + twice - once * 7)
        k.store(OUTPUT, thread, k.get(total))
        return step_indices(hoist_divisions(pipeline_loops(k.finish("relay", ""))))

    def check(self, kernel: ir.Kernel, count: int) -> None:
        rows = np.random.default_rng(count).integers(1000, size=(count, THREADS), dtype=np.int32)
        actual, expected = np.zeros(THREADS, np.int32), np.ones(THREADS, np.int32)
        arrays = actual, rows.ravel()

        simulate(kernel, [arrays[p.source] for p in kernel.parameters], {COUNT: count}, GPU)

        for row in [*rows] * self.runs:
            expected = expected * 31 + np.roll(row, -2) - np.roll(row, -1) * 7
        assert np.array_equal(actual, expected), f"{self} over {count}"


def in_stages(interval: int) -> Relay:
    return Relay(interval, (0, 1, 2, 3, 4, 5))


def count_of(kind: type, body: list[ir.Statement]) -> int:
    return sum(isinstance(statement, kind) for statement in ir.statements(body))


def steady_state(kernel: ir.Kernel) -> list[ir.Statement]:
    (loop,) = (x for x in kernel.body if isinstance(x, ir.Loop) and "steady" in x.variable.name)
    return loop.body


@pytest.mark.parametrize("is_asynchronous", [False, True])
@pytest.mark.parametrize("interval", range(1, 7))
def test_any_trip_count_gives_the_plain_loops_result(interval: int, is_asynchronous: bool) -> None:
    relay = in_stages(interval)._replace(is_asynchronous=is_asynchronous)
    for_any_count = relay.kernel(COUNT)

    for count in range(8):
        relay.check(relay.kernel(count), count)
        relay.check(for_any_count, count)


def test_any_timetable_gives_the_plain_loops_result() -> None:
    draw = random.Random(0)
    for _ in range(30):
        times = tuple(sorted(draw.randrange(9) for _ in range(6)))
        relay = Relay(draw.randint(1, 4), times, draw.random() < 0.5, runs=draw.randint(1, 2))
        for_any_count, fixed = relay.kernel(COUNT), draw.randrange(10)

        relay.check(relay.kernel(fixed), fixed)
        for count in (0, 1, 2, 5, 11):
            relay.check(for_any_count, count)


@pytest.mark.parametrize(
    ("relay", "copies", "barriers"),
    [
        (Relay(6, (0, 1, 2, 3, 4, 5)), [1, 1], 3),
        (Relay(1, (0, 1, 2, 3, 4, 5)), [2, 2], 1),
        (Relay(2, (0, 1, 2, 3, 4, 5)), [2, 2], 1),
        (Relay(3, (0, 1, 2, 3, 4, 5)), [1, 1], 3),
        (Relay(1, (0, 0, 2, 2, 3, 3)), [3, 2], 1),
        (Relay(1, (0, 0, 2, 2, 2, 2)), [2, 1], 2),  # The second barrier frees a copy in time.
        (Relay(1, (0, 0, 3, 3, 4, 4), is_asynchronous=True), [4, 2], 1),
    ],
)
def test_copies_and_barriers_follow_from_lifetimes(
    relay: Relay, copies: list[int], barriers: int
) -> None:
    kernel = relay.kernel(COUNT)

    assert [size // THREADS for _, size in kernel.grid.shared] == copies
    assert count_of(ir.Barrier, steady_state(kernel)) == barriers


@pytest.mark.parametrize("interval", [1, 2, 3])
def test_steady_state_runs_each_phase_once_with_no_guard(interval: int) -> None:
    body = steady_state(in_stages(interval).kernel(COUNT))

    assert [count_of(kind, body) for kind in (ir.If, ir.Read, ir.Write)] == [0, 3, 2]


@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_a_wait_leaves_later_copies_under_way(rounds: int) -> None:
    relay = Relay(1, (0, 0, *[rounds] * 4), is_asynchronous=True)

    waits = [x.pending for x in steady_state(relay.kernel(COUNT)) if isinstance(x, ir.Wait)]

    assert waits == [rounds - 1]
