"""What the race does not show: the cost of a call, of threads, of deep models, and of memory."""

from __future__ import annotations

import functools
import multiprocessing
import os
import tempfile
import time
import timeit
from collections.abc import Iterator

import psutil
import torch
import transformers

import stridewise as sw
from benchmarks import duel, workloads
from benchmarks.report import new_table
from benchmarks.worker import peak_bytes

Row = tuple[str, str]


def call_cost() -> Iterator[Row]:
    x = torch.randn(16)
    for name, function in (("compiled", sw.compile(torch.relu, (x,))), ("eager", torch.relu)):
        batches = timeit.repeat(functools.partial(function, x), number=2000, repeat=25)
        yield f"a call of relu on 16 elements, {name}", f"{sorted(batches)[12] / 2000 * 1e6:.1f} µs"


def threads(rounds: int) -> Iterator[Row]:
    cores = torch.get_num_threads()
    for workload in ("minilm", "resnet50"):
        model, args = workloads.load(workload)
        compiled = sw.compile(model, args)

        def on(count: int, compiled: sw.Compiled = compiled, args: workloads.Inputs = args) -> None:
            compiled.threads = count
            compiled(*args)

        usual = functools.partial(on, cores)
        for count in (1, 4 * cores):
            ratio = duel.median_ratio(functools.partial(on, count), usual, rounds / 4)
            yield f"{workload}: time on {count} threads, over that on {cores}", f"{ratio:.2f}x"

    # Torch's own threads go on spinning for some milliseconds after each parallel op.
    big, ratios = torch.randn(1 << 20), []
    for _ in range(10 * rounds):
        big.exp()
        beside, _, alone = (timeit.timeit(usual, number=1) for _ in range(3))
        ratios.append(beside / alone)
    yield f"{workload}: time just after a torch op", f"{sorted(ratios)[len(ratios) // 2]:.2f}x"

    time.sleep(0.05)
    busy = time.process_time()
    time.sleep(1)
    yield "processor time in an idle second", f"{(time.process_time() - busy) * 1e3:.1f} ms"


def _compile_bert(layers: int) -> tuple[float, int]:
    """Seconds and peak bytes beyond those that the process took to build the model."""
    config = transformers.BertConfig(
        num_hidden_layers=layers, hidden_size=384, intermediate_size=1536, vocab_size=1000
    )
    model, ids = transformers.BertModel(config).eval(), torch.randint(1000, (1, 128))
    with tempfile.TemporaryDirectory() as os.environ["STRIDEWISE_CACHE_DIR"]:
        before, began = peak_bytes(), time.perf_counter()
        sw.compile(model, (ids,), strict=True)(ids)
        return time.perf_counter() - began, peak_bytes() - before


def _resident_ratio(workload: str, fast_algorithms: bool) -> float:
    """What deleting a compiled model gives back, less its arena, over the size of its weights."""
    model, args = workloads.load(workload)
    weights = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    compiled = sw.compile(model, args, fast_algorithms=fast_algorithms)
    compiled(*args)
    held, arena = psutil.Process().memory_info().rss, compiled.report.arena_bytes
    del compiled
    return (held - psutil.Process().memory_info().rss - arena) / weights


def in_fresh_processes() -> Iterator[Row]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        shallow, deep = (pool.apply(_compile_bert, (layers,)) for layers in (12, 120))
        for i, (name, unit, scale) in enumerate([("time", "s", 1), ("peak memory", "MB", 1e6)]):
            both = f"{deep[i] / scale:.1f} / {shallow[i] / scale:.1f} {unit}"
            yield f"compile {name}, 120 layers over 12", f"{both} = {deep[i] / shallow[i]:.1f}x"
        cases = [("minilm", True), ("smollm2", True), ("resnet50", False), ("resnet50", True)]
        for workload, fast in cases:
            ratio = pool.apply(_resident_ratio, (workload, fast))
            yield f"{workload}: memory over weights, fast_algorithms={fast}", f"{ratio:.2f}x"


@torch.no_grad()
def main() -> None:
    console, rounds = duel.start(__doc__)
    table = new_table("Overheads", "what", ["measured"])
    # A child inherits its parent's peak, so those run while this process is still small.
    for row in (*in_fresh_processes(), *call_cost(), *threads(rounds)):
        table.add_row(*row)
    console.print(table)


if __name__ == "__main__":
    main()
