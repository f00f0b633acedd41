"""Writes to inputs and buffers, which run where those lie."""

import copy
import math

import numpy as np
import pytest
import torch
from oracle import assert_close, every_thread_working
from torch import nn
from torch.export import Dim

import stridewise as sw


class Memory(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.table = step, nn.Embedding(9, 24)
        self.register_buffer("rows", torch.randn(4096, 24))

    def forward(self, ids, slots):
        return self.step(self.rows, self.table(ids), slots)


def twice(rows, new, slots):
    rows.index_copy_(0, slots, new)
    seen = rows[:8].sum(0)
    rows.index_add_(0, slots + 1, new * seen)
    return rows[:8] * 2


def old_value_read_later(rows, new, slots):
    old = rows.clone()
    rows[slots] = new
    return (old * rows).sum(0)


def update_reads_the_base(rows, new, slots):
    rows.index_copy_(0, slots, rows[:3] + new)
    return new


def schedules(fast):
    return [x.schedule.rpartition(", ")[2] for x in fast.report.kernels if x.kind == "scatter"]


@pytest.mark.parametrize("step", [twice, old_value_read_later, update_reads_the_base])
def test_buffers_follow_eager(step):
    model, args = Memory(step), (torch.tensor([1, 8, 0]), torch.tensor([2, 0, 1]))
    eager = copy.deepcopy(model)
    fast = sw.compile(model, args, strict=True)
    for _ in range(3):
        with torch.no_grad():
            assert_close((fast(*args), model.rows), (eager(*args), eager.rows))
    if step is twice:
        assert schedules(fast) == ["in place"] * 2
        assert fast.report.arena_bytes < model.rows.nbytes / 10


def test_an_error_before_the_write_leaves_the_buffer_alone():
    model, slots = Memory(twice), torch.tensor([2, 0, 1])
    fast, before = sw.compile(model, (slots, slots)), model.rows.clone()
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 9, 0]), slots)
    assert torch.equal(model.rows, before)


@pytest.mark.parametrize("kind", ["torch", "strided", "numpy"])
def test_an_argument_is_updated_whatever_its_form(kind):
    def put(rows, slots):
        return rows.index_fill_(0, slots, 7).sum()

    slots = torch.tensor([1, 3])
    fast = sw.compile(put, (torch.zeros(5, 4), slots))
    rows = torch.zeros(4, 5).T if kind == "strided" else torch.zeros(5, 4)
    version = rows._version
    total = fast(rows.numpy(), slots.numpy()) if kind == "numpy" else fast(rows, slots)
    assert schedules(fast) == ["in place"] and total == 56
    np.testing.assert_array_equal(rows[:, 0], [0, 7, 0, 7, 0])
    assert kind == "numpy" or rows._version > version


def test_slices_of_one_tensor_share_a_kernel():
    def steps(xs, h, weight):
        for x in xs:
            h = (h @ weight + x).tanh()
        return h

    args = torch.randn(6, 8, 32), torch.randn(8, 32), torch.randn(32, 32) / 6
    fast = sw.compile(steps, args)
    assert_close(fast(*args), steps(*args))
    assert len({kernel.name for kernel in fast.report.kernels}) == 1


def appends(cache, x, at):
    cache[:, 100:103] = x
    return (x @ cache[:, :103].mT).sum(-1)


def appends_by_layer(cache, x, at):
    for layer in range(2):
        cache[layer].index_copy_(0, at, x[layer])
        cache[layer, :200, 4:][at + 1] = x[layer, :, 4:]
        x = x + cache[layer, :9].sum()
    return x


def shifts(cache, x, at):
    cache[:, 1:9] = cache[:, :8] * 2
    cache[:, -1, ::2] += x[:, 0, ::2]
    return cache[:, :3]


def reads_the_old_value_later(cache, x, at):
    old = cache[1, 7] * 2
    cache[1, 5:8] = x[0]
    return old, cache


def scales(cache, x, at):
    return cache.mul_(x[0, at[:1]]).add_(1)


@pytest.mark.parametrize(
    "write", [appends, appends_by_layer, shifts, reads_the_old_value_later, scales]
)
def test_a_write_to_an_argument_makes_no_copy_of_it(write):
    cache, args = torch.randn(2, 512, 16), (torch.randn(2, 3, 16), torch.tensor([2, 0, 1]))
    fast, twin = sw.compile(write, (cache, *args), threads=2, check=False), cache.clone()
    for _ in range(2):
        with every_thread_working():
            assert_close((fast(cache, *args), cache), (write(twin, *args), twin))
    (part,) = fast.executable.parts
    made = sum(math.prod(shape) for _, shape in part.run.plan.outputs[1:])
    assert fast.executable.updates_in_place(0)
    assert fast.report.arena_bytes + 4 * made < cache.nbytes / 2


def test_a_slice_may_lie_anywhere():
    def write(cache, x, seen):
        cache[:, seen.shape[0] : seen.shape[0] + x.shape[1]] = x
        return cache.sum(1)

    cache, shapes = torch.randn(2, 40, 8), [None, {1: Dim.DYNAMIC}, {0: Dim.DYNAMIC}]
    example = cache, torch.ones(2, 3, 8), torch.ones(5)
    fast, twin = sw.compile(write, example, dynamic_shapes=shapes), cache.clone()
    assert fast.executable.updates_in_place(0)
    for start, count in ((2, 2), (9, 7), (30, 9)):
        args = torch.randn(2, count, 8), torch.ones(start)
        assert_close((fast(cache, *args), cache), (write(twin, *args), twin))


def test_a_swap_reads_both_before_it_writes():
    def swap(a, b):
        old = a[2:5].clone()
        a[2:5] = b[2:5]
        b[2:5] = old

    a, b = torch.randn(2, 9, 4)
    expected = a.clone(), b.clone()
    sw.compile(swap, expected)(a, b), swap(*expected)
    assert_close((a, b), expected)


def test_a_failed_check_stops_the_writes_that_follow_it():
    def write(a, b, i):
        a[1] = 5
        b[2] = a[0, i]

    def write_all(a, b, i):
        b.add_(a[0, i])

    for function in (write, write_all):
        ours, theirs = (torch.arange(32.0).view(2, 4, 4) for _ in range(2))
        fast = sw.compile(function, (*ours, torch.arange(4)), check=False)
        assert fast.executable.updates_in_place(1)
        for call, tensors in ((fast, ours), (function, theirs)):
            with pytest.raises(IndexError):
                call(*tensors, torch.arange(1, 5))
        assert_close(ours, theirs)


def test_a_source_may_overlap_the_slice_that_it_is_written_to():
    def write(cache, x):
        cache[1:4] = x * 2

    fast = sw.compile(write, (torch.zeros(9, 4), torch.zeros(3, 4)))
    ours, theirs = (torch.arange(36.0).view(9, 4) for _ in range(2))
    fast(ours, ours[:3]), write(theirs, theirs[:3])
    assert_close(ours, theirs)


def test_a_view_of_an_argument_is_not_computed_unless_it_is_also_written():
    assert not sw.compile(lambda x: x[1:].t(), (torch.ones(3, 4),)).report.kernels

    class Keeping(nn.Module):
        def forward(self, x):
            old, self.last = self.last, x[1]
            return old + 1

    model = Keeping()
    model.register_buffer("last", torch.zeros(4))
    assert sw.verify(model, (torch.randn(3, 4),)).ok
