"""Threads, processes, and who owns which memory."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from oracle import assert_close, assert_same_bits, every_thread_working
from torch import nn, randn

import stridewise as sw
from stridewise.runtime.cpu import pool, runner

SHAPE = 3, 3, 20, 20


@pytest.fixture(scope="module")
def compiled() -> sw.Compiled:
    """A model with every kind of kernel, and a reduction long enough to be shared."""
    convolution = nn.Conv2d(3, 64, 3, padding=1)
    encoder = nn.TransformerEncoderLayer(64, 4, 100, batch_first=True).eval()

    def model(x):
        y = encoder(convolution(x).flatten(2).mT)
        return y.cumsum(1), y.square().sum()

    return sw.compile(model, (randn(SHAPE),), strict=True)


def test_any_number_of_threads_gives_the_same_bits(compiled: sw.Compiled) -> None:
    x, source, results = randn(SHAPE), compiled.source(), []
    with every_thread_working():
        for compiled.threads in (1, 2, 3, 7, 16, 2):
            results.append(compiled(x))
    for result in results:
        assert_same_bits(result, results[0])
    assert compiled.source() == source


def test_every_thread_treats_subnormals_as_the_caller_does() -> None:
    x = torch.full((1 << 22,), 1e-39)
    compiled = sw.compile(lambda x: x * 0.5, (x,), threads=2)
    for flushes in (False, True, False):
        torch.set_flush_denormal(flushes)
        try:
            results = [compiled(x) for _ in range(8)]
            expected = x * 0.5
        finally:
            torch.set_flush_denormal(False)
        assert_same_bits(results, [expected] * 8)


def test_threads_follow_torch_unless_set(compiled: sw.Compiled) -> None:
    torch.set_num_threads(3)
    compiled.threads = None
    assert compiled.threads == 3
    assert sw.compile(nn.ReLU(), (randn(2),), threads=5).threads == 5


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_without_torch_threads_follow_the_affinity_or_omp_num_threads() -> None:
    script = """
import os, sys
import stridewise as sw
from stridewise.signature import Signature
os.environ.pop("OMP_NUM_THREADS", None)
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
compiled = sw.compile(sw.Program((), (), (), Signature.plain([], 0)))
print(compiled.threads, "torch" in sys.modules, flush=True)
if os.fork():
    os.wait()
else:
    os.environ["OMP_NUM_THREADS"] = "3"
    print(compiled.threads)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 False\n3\n"


SCATTERED = """
import ctypes, mmap
from stridewise.runtime.llvm.codegen import build_objects
from stridewise.runtime.llvm.library import Library
from stridewise.runtime.cpu.machine import Machine, host
text = "define double @f(double %x) { %y = frem double 1.234567, %x  ret double %y }"
objects = build_objects([text], Machine(host()[0]))
Library(objects)

c, size, word = ctypes.CDLL(None), 1 << 33, ctypes.c_long
c.mmap.restype = word
def reserve(size):
    return c.mmap(None, word(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, word(0))
start = reserve(2 * size)
while reserve(mmap.PAGESIZE) > start:
    pass
c.munmap(word(start + size), word(mmap.PAGESIZE))
library = Library(objects)
print(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("f"))(2))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts a mapping")
def test_code_finds_its_constants_when_the_next_two_free_pages_are_gigabytes_apart() -> None:
    """The remainder calls the C library, whose address the code must find too."""
    assert subprocess.check_output([sys.executable, "-c", SCATTERED], text=True) == "1.234567\n"


def test_concurrent_callers(compiled: sw.Compiled) -> None:
    compiled.threads = 2
    inputs = list(randn(4, *SHAPE))
    expected = [compiled(x) for x in inputs]
    with ThreadPoolExecutor(4) as callers:
        assert_same_bits(list(callers.map(compiled, inputs * 6)), expected * 6)


def test_a_forked_child_can_call(compiled: sw.Compiled) -> None:
    compiled.threads = 2
    x = randn(SHAPE).numpy()
    expected = compiled(x)

    def child() -> None:
        np.testing.assert_equal(compiled(x), expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(timeout=300)

    assert process.exitcode == 0
    np.testing.assert_equal(compiled(x), expected)


@pytest.fixture
def new_pool(monkeypatch) -> None:
    team = pool.Pool()
    monkeypatch.setattr(runner, "shared_pool", lambda: team)
    monkeypatch.setattr(runner, "quota_cores", lambda: 2)


@pytest.mark.usefixtures("new_pool")
def test_a_system_that_refuses_threads_only_slows_a_call() -> None:
    x = randn(1 << 20)
    compiled = sw.compile(torch.neg, (x,), threads=2, check=False)  # Checking starts workers.
    with mock.patch.object(pool, "_start_thread", return_value=False) as start:
        assert_same_bits(compiled(x), -x)
    assert start.called
    assert_same_bits(compiled(x), -x)


def test_an_interrupt_while_the_arena_grows_leaves_no_stale_address() -> None:
    model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 4))
    small, large = randn(2000, 4), randn(9000, 4)
    compiled = sw.compile(model, (small,), dynamic_shapes=[{0: torch.export.Dim("n")}])
    expected = compiled(small)

    def interrupt(workspace, name: str, value: object) -> None:
        vars(workspace)[name] = value
        if name == "memory":
            raise KeyboardInterrupt

    patch = mock.patch.object(runner._Workspace, "__setattr__", interrupt)
    with patch, pytest.raises(KeyboardInterrupt):
        compiled(large)
    assert_same_bits(compiled(small), expected)


def test_results_belong_to_the_caller() -> None:
    weight = randn(4, 4)

    def model(x):
        return x @ weight, (x @ weight).t() + 1, torch.ones(3), weight + 0

    x = randn(4, 4)
    compiled = sw.compile(model, (x,))
    spoiled, kept = compiled(x), compiled(x)
    for result in spoiled:
        result.zero_()
    later = compiled(-x)
    del compiled
    gc.collect()

    assert_close(kept, model(x))
    assert_close(later, model(-x))
