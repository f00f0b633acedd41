"""A saved model in a server: its start, many callers, many processes, and a long life."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import stridewise as sw

CALLERS = 1, 2, 8
SECONDS_PER_TURN = 1.0
STARTS = 5

SERVER = """
import sys, numpy, stridewise
model = stridewise.load(sys.argv[1])
model(*numpy.load(sys.argv[2]).values())
print("torch" in sys.modules, flush=True)
sys.stdin.read()
"""
INTERRUPTED = """
import logging, sys, stridewise
logging.basicConfig(stream=sys.stdout, level=logging.INFO)
stridewise.load(sys.argv[1], target="cpu:x86-64")
"""

Row = tuple[str, str]


def prepare(workload: str, model_file: Path, inputs_file: Path) -> None:
    """This runs in a process of its own, so that the one that serves has no torch."""
    from benchmarks import workloads

    model, args = workloads.load(workload)
    sw.compile(model, args, strict=True).save(model_file)
    np.savez(inputs_file, *(x.numpy() for x in args))


def python(script: str, *arguments: object, **options: object) -> psutil.Popen:
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


def turn(call: Callable[[], object], callers: int) -> tuple[float, list[float]]:
    """Calls a second, and each one's latency. A caller starts its next as its last returns."""
    start = threading.Barrier(callers)

    def caller(_: int) -> list[float]:
        start.wait()
        stamps = [time.perf_counter()]
        while stamps[-1] - stamps[0] < SECONDS_PER_TURN:
            call()
            stamps.append(time.perf_counter())
        return stamps

    with ThreadPoolExecutor(callers) as threads:
        runs = list(threads.map(caller, range(callers)))
    latencies = [x for stamps in runs for x in np.diff(stamps)]
    return len(latencies) / (max(map(max, runs)) - min(map(min, runs))), latencies


def many_callers(call: Callable[[], object], rounds: int) -> Iterator[Row]:
    """The caller counts take turns, so that a change in the machine's speed reaches them all."""
    turns = [[turn(call, callers) for callers in CALLERS] for _ in range(rounds)]
    for i, callers in enumerate(CALLERS):
        rate = statistics.median(x[i][0] for x in turns)
        gain = statistics.median(x[i][0] / x[0][0] for x in turns)
        p50, p99 = np.percentile(np.concatenate([x[i][1] for x in turns]), [50, 99]) * 1e3
        yield (
            f"callers: {callers}",
            f"{rate:.1f} calls/s ({gain:.2f}x), p50 {p50:.1f} ms, p99 {p99:.1f} ms",
        )


def many_processes(files: Sequence[Path]) -> Iterator[Row]:
    servers, seconds = [], []
    for _ in range(STARTS):
        began = time.perf_counter()
        servers.append(python(SERVER, *files))
        assert servers[-1].stdout.readline().strip() == b"False", "it failed, or imported torch"
        seconds.append(time.perf_counter() - began)
    yield "from process start to the first answer", f"{statistics.median(seconds):.2f} s"
    maps = [x for server in servers for x in server.memory_maps() if x.path == str(files[0])]
    mapped, taken = (sum(getattr(x, field) for x in maps) / 1e6 for field in ("rss", "pss"))
    yield f"the file in {STARTS} processes", f"{mapped:.0f} MB mapped, in {taken:.0f} MB of memory"
    for server in servers:
        server.communicate()
    began = time.perf_counter()
    python("import stridewise").communicate()
    yield "starting Python and importing stridewise", f"{time.perf_counter() - began:.2f} s"


def growth(step: Callable[[], object], times: int) -> str:
    """How much the resident size grows, after a tenth as many steps have warmed every cache."""
    sizes = []
    for count in (times // 10, times):
        for _ in range(count):
            step()
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return f"{(sizes[1] - sizes[0]) / 1e6:+.2f} MB"


def long_life() -> Iterator[Row]:
    program = sw.parse(
        """
    func.func @f(%x: tensor<?x512xf32>, %c: tensor<?x512xf32>) -> tensor<?x512xf32> {
      %w = arith.constant dense<"0xWEIGHTS"> : tensor<512x512xf32>
      %y = linalg.matmul ins(%x, %w : tensor<?x512xf32>, tensor<512x512xf32>)
                         outs(%c : tensor<?x512xf32>) -> tensor<?x512xf32>
      return %y : tensor<?x512xf32>
    }""".replace("WEIGHTS", np.arange(512 * 512, dtype="f").tobytes().hex())
    )
    x, compiled = np.ones((1, 512), "f"), sw.compile(program)
    yield "1 MB of weights: 100,000 calls", growth(lambda: compiled(x, x), 100_000)
    yield "200 rounds of compile, call and delete", growth(lambda: sw.compile(program)(x, x), 200)


def ctrl_c(model_file: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        environment = psutil.Process().environ() | {"STRIDEWISE_CACHE_DIR": cache}
        process = python(INTERRUPTED, model_file, env=environment, stderr=subprocess.PIPE)
        next(line for line in process.stdout if b"generating code" in line)
        time.sleep(0.2)
        began = time.perf_counter()
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate()[1]
        yield "from Ctrl-C in a compile to the exit", f"{time.perf_counter() - began:.2f} s"


def measure(files: Sequence[Path], rounds: int) -> Iterator[Row]:
    yield from many_processes(files)  # First, while no other process maps the file.
    model, args = sw.load(files[0], threads=1), [*np.load(files[1]).values()]
    yield "the file", f"{files[0].stat().st_size / 1e6:.1f} MB"
    yield "its weights", f"{model.report.weight_bytes / 1e6:.1f} MB"
    yield from many_callers(lambda: model(*args), rounds)
    yield from ctrl_c(files[0])
    yield from long_life()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="minilm", help="one of `make bench`'s")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each count of callers")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Children would inherit "ignore".
    print(f"{options.workload}, threads=1, {psutil.cpu_count()} logical cores")
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "model.sw").resolve(), Path(folder, "inputs.npz")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(prepare, options.workload, *files).result()
        for what, measured in measure(files, options.rounds):
            print(f"{what:44}{measured}")


if __name__ == "__main__":
    main()
