"""Writes to arguments in the simulator, which finds races and counts the bytes that move."""

import pytest
import torch
from marks import slow_after
from oracle import assert_close
from torch.export import Dim

from simulation.device import Simulated
from simulation.memory import Traffic


def by_index(cache, x, at):
    for layer in range(2):
        cache[layer].index_copy_(0, at, x[layer])
        x = x + cache[layer, :6].sum()
    return x


def with_repeats(cache, x, at):
    cache[1].index_add_(0, at // 2, x[0])
    cache[0, :, 0].index_add_(0, at // 2, x[1, :, 0])
    return cache[:, :2] * 1


def shifting(cache, x, at):
    cache[:, 1:9] = cache[:, :8] * 2
    cache[:, -1, 1::2] += x[:, 0, ::2]
    return x + 1


def at_a_dynamic_place(cache, x, at):
    old = cache[1, 3] * 2
    cache[:, 3 : 3 + x.shape[1], 1:] = x[..., 1:]
    return old


@pytest.mark.parametrize("target", slow_after(1, ["webgpu", "cuda", "amdgpu"]))
@pytest.mark.parametrize("write", [by_index, with_repeats, shifting, at_a_dynamic_place])
def test_a_small_write_touches_little_and_has_no_race(write, target):
    x, at = torch.randn(2, 3, 8), torch.tensor([5, 0, 4])
    count, slots = Dim("count", max=16), Dim("slots", min=32)
    shapes = [{1: slots}, {1: count}, {0: count}] if write is at_a_dynamic_place else None
    moved = []
    for length in 64, 4096:
        example = torch.randn(2, length, 8), x, at
        device = Simulated(write, example, target, check=False, dynamic_shapes=shapes)
        device.traffic = Traffic()
        ours, theirs = example[0].clone(), example[0].clone()
        for _ in range(2):
            assert_close((device.compiled(ours, x, at), ours), (write(theirs, x, at), theirs))
        moved.append((device.traffic.bytes_read, device.traffic.bytes_written))
    # Threads that read the same bytes are each counted, so only the growth of that says anything.
    assert moved[0] == moved[1] and device.traffic.distinct_bytes < ours.nbytes / 20


def test_a_scatter_in_place_has_as_many_threads_for_any_size():
    def put(pool, x, at):
        pool.index_copy_(1, at, x)

    example = torch.zeros(4, 99, 16), torch.ones(4, 3, 16), torch.arange(3)
    device = Simulated(put, example, "cuda", check=False, dynamic_shapes=[{1: Dim("n")}, {}, {}])
    assert device.only("scatter").work[0] == 1


def test_writes_that_cannot_be_made_in_place_are_copied_by_a_kernel():
    def mix(a, b, total, weight):
        old = a.clone()
        a.copy_(b.flip(0))
        b.copy_((old @ weight).tanh())
        total.add_(a.sum())

    example = [torch.randn(8, 8), torch.randn(8, 8), torch.ones(()), torch.randn(8, 8)]
    fast = Simulated(mix, tuple(example), "cuda", check=False).compiled
    ours, theirs = ([x.clone() for x in example] for _ in range(2))
    fast(*ours), mix(*theirs)
    assert_close(ours, theirs)
    assert all(map(fast.executable.updates_in_place, range(3)))
