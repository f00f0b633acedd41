"""A compiled model in a server: many callers, many processes, and a long life."""

import copy
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from oracle import assert_close, assert_same_bits, every_thread_working
from torch import nn, randn

import stridewise as sw
from stridewise.runtime.cpu.pool import shared_pool
from stridewise.runtime.llvm import codegen

MATMUL = """
func.func @f(%x: tensor<?x8xf32>, %c: tensor<?x{n}xf32>) -> tensor<?x{n}xf32> {{
  %w = arith.constant dense<0.5> : tensor<8x{n}xf32>
  %y = linalg.matmul ins(%x, %w : tensor<?x8xf32>, tensor<8x{n}xf32>)
                     outs(%c : tensor<?x{n}xf32>) -> tensor<?x{n}xf32>
  return %y : tensor<?x{n}xf32>
}}"""


@pytest.fixture(scope="module")
def model() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 64), nn.Softmax(0), nn.Linear(64, 8))


@pytest.fixture(scope="module")
def compiled(model: nn.Module) -> sw.Compiled:
    return sw.compile(model, (randn(5, 16),), dynamic_shapes=[{0: torch.export.Dim("n")}])


@pytest.mark.parametrize("threads", [1, 2])
def test_eight_callers_at_once(model, compiled: sw.Compiled, threads: int) -> None:
    compiled = copy.copy(compiled)
    compiled.threads = threads
    inputs = [randn(rows, 16) for rows in range(1, 900, 3)]  # More sizes than it caches.
    expected = [compiled(x) for x in inputs]
    with every_thread_working(), ThreadPoolExecutor(8) as callers:
        assert_same_bits(list(callers.map(compiled, inputs * 2)), expected * 2)
    assert_close(expected[::30], [model(x) for x in inputs[::30]])


def test_with_one_thread_callers_overlap_in_their_own_threads_and_arenas(compiled) -> None:
    compiled, pool, calls = copy.copy(compiled), shared_pool(), set()
    compiled.threads, ticket = 1, pool._words[0]
    inside, native = threading.Barrier(8, timeout=300), pool._run

    def run(team: int, job: int) -> int:
        calls.add((job, threading.get_ident()))
        inside.wait()  # A lock around the call would keep the others from here.
        return native(team, job)

    with mock.patch.multiple(pool, _run=run, _spawning=None), ThreadPoolExecutor(8) as callers:
        list(callers.map(compiled, randn(8, 5000, 16)))
    assert [len(set(column)) for column in zip(*calls)] == [8, 8]
    assert pool._words[0] == ticket  # No phase was opened.


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_process_pool_takes_it(compiled: sw.Compiled, method: str) -> None:
    inputs = [randn(rows, 16).numpy() for rows in (1, 7, 300)]
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        np.testing.assert_equal(list(pool.map(compiled, inputs)), [*map(compiled, inputs)])


def test_a_deep_copy_works(model, compiled: sw.Compiled) -> None:
    x = randn(3, 16)
    assert_close(copy.deepcopy(compiled)(x), model(x))


def test_a_child_compiles_though_another_thread_was_compiling_at_the_fork() -> None:
    program, busy = sw.parse(MATMUL.format(n=3)), True

    def compile_again_and_again() -> None:
        while busy:
            sw.compile(program)

    def child() -> None:
        ones = np.ones((1, 8), "float32")
        assert sw.compile(program)(ones, ones[:, :3]).tolist() == [[5, 5, 5]]
        assert gc.isenabled()

    sw.compile(program)
    thread = threading.Thread(target=compile_again_and_again)
    thread.start()
    children = [multiprocessing.get_context("fork").Process(target=child) for _ in range(6)]
    try:
        for process in children:
            time.sleep(0.02)
            process.start()
    finally:
        busy = False
        thread.join()
    deadline = time.monotonic() + 60
    for process in children:
        process.join(timeout=deadline - time.monotonic())
        process.kill()
    assert [process.exitcode for process in children] == [0] * 6


def test_memory_is_flat_over_100_000_calls(compiled: sw.Compiled) -> None:
    inputs = [randn(rows, 16).numpy() for rows in (1, 2, 3, 4)]

    def footprint_after(calls: int) -> tuple[int, int]:
        for i in range(calls):
            compiled(inputs[i % 4])
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss

    blocks, resident = np.subtract(footprint_after(1000), footprint_after(100_000)) * -1
    assert blocks < 1000 and resident < 1 << 20


@pytest.mark.slow
def test_memory_is_returned_over_200_rounds_of_compile_and_delete() -> None:
    x = randn(2, 512)
    program = sw.capture(nn.Linear(512, 512), (x,))  # A round holds 1 MB of weights, and code.

    def resident_after(rounds: int) -> int:
        for _ in range(rounds):
            sw.compile(program)(x)
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(20)
    assert resident_after(200) - before < 8 << 20


def test_ctrl_c_interrupts_a_compile_and_the_next_one_works() -> None:
    program, build = sw.parse(MATMUL.format(n=37)), codegen._Worker.build
    interrupted, finished = threading.Event(), threading.Event()

    def endless(worker: codegen._Worker, *request: object) -> bytes:
        if not interrupted.is_set():
            interrupted.set()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        finished.wait(300)
        return build(worker, *request)

    # A shell starts background jobs with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(codegen._Worker, "build", endless), pytest.raises(KeyboardInterrupt):
            sw.compile(program)
    finally:
        finished.set()
        signal.signal(signal.SIGINT, handler)
    assert gc.isenabled()
    result = sw.compile(program)(np.ones((2, 8), "float32"), np.zeros((2, 37), "float32"))
    assert (result == 4).all()


DISTRIBUTED = """
import copy, sys, torch
import torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", world_size=2, rank=rank)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1))
alone, batches = copy.deepcopy(model), torch.randn(2, 2, 5, 6)
shared = torch.nn.parallel.DistributedDataParallel(model)
fast = torch.compile(shared, backend="stridewise", options={"strict": True})
for batch in batches:
    for module, x in ((fast, batch[rank]), (alone, batch)):
        module.zero_grad()
        module(x).square().mean().backward()
        with torch.no_grad():
            for weight in module.parameters():
                weight -= 0.1 * weight.grad
torch.testing.assert_close(model.state_dict(), alone.state_dict())
assert "stridewise.runtime.cpu.runner" in sys.modules
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_backend_trains_in_two_processes(tmp_path) -> None:
    """Both end with the weights that eager gets from the two halves of each batch together."""
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", DISTRIBUTED, rank, tmp_path / "store"], env=environment
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
