"""`stridewise bench`: time a compiled model, and with `--profile` each of its kernels."""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, replace

from rich import box
from rich.console import Console
from rich.table import Table

import stridewise as sw
from stridewise import pipeline
from stridewise.cli import models
from stridewise.cli.progress import stages_shown
from stridewise.profiling import KernelProfile, profile
from stridewise.signature import Signature
from stridewise.targets.cpu.limits import Limits, measure_limits

_FEWEST_CALLS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: stridewise bench microsoft/resnet-50 --profile"
    add = parser.add_argument
    add("model", help="a Hugging Face name or folder, a .pt2 export or an .mlir file")
    add(
        "--batch",
        type=_positive(int),
        default=1,
        help="where the model leaves it open (default: 1)",
    )
    add("--length", type=_positive(int), default=128, help="likewise, the tokens (default: 128)")
    add("--profile", action="store_true", help="time each kernel against the machine's limits")
    add("--seconds", type=_positive(float), default=2, help="how long to measure (default: 2)")
    add("--target", default="cpu", help="such as cpu:haswell")
    add("--threads", type=_positive(int))
    add("--tune", action="store_true", help="search for better schedules first")
    add("--json", action="store_true", help="print the results as JSON")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < 1e9:
            raise ValueError(text)
        return kind(text)

    return positive_number


def run(arguments: argparse.Namespace) -> None:
    with stages_shown(Console(stderr=True)):
        program, inputs = models.load(arguments.model, arguments.batch, arguments.length)
        # Only the tensors matter here, not the structures that they travel in.
        plain = Signature.plain([f"x{i}" for i in range(len(inputs))], len(program.results))
        program = replace(
            program, signature=replace(plain, conditions=program.signature.conditions)
        )
    began = time.perf_counter()
    compiled = sw.compile(
        program, target=arguments.target, threads=arguments.threads, tune=arguments.tune
    )
    compile_seconds = time.perf_counter() - began

    latencies: list[float] = []
    deadline = time.perf_counter() + arguments.seconds
    while (began := time.perf_counter()) < deadline or len(latencies) < _FEWEST_CALLS:
        compiled(*inputs)
        latencies.append(time.perf_counter() - began)
    results: dict[str, object] = {
        "threads": compiled.threads,
        "compile_seconds": compile_seconds,
        "median_seconds": statistics.median(latencies),
        "min_seconds": min(latencies),
    }
    console = Console(highlight=False, markup=False, quiet=arguments.json)
    if not console.is_terminal:
        console.width = 160
    console.print(
        f"{statistics.median(latencies) * 1e3:.3f} ms a call (median of {len(latencies)}; least "
        f"{min(latencies) * 1e3:.3f}) on {compiled.threads} threads, "
        f"compiled in {compile_seconds:.1f} s"
    )
    if arguments.profile:
        kernels = profile(compiled, inputs, arguments.seconds)
        limits = measure_limits(pipeline.find_target(arguments.target), compiled.threads)
        results["limits"] = asdict(limits)
        results["kernels"] = [asdict(x) | {"share_of_limit": x.share_of(limits)} for x in kernels]
        console.print(_table(kernels, limits))
    if arguments.json:
        print(json.dumps(results, indent=2))


def _table(kernels: list[KernelProfile], limits: Limits) -> Table:
    caption = (
        f"Measured limits: {limits.flops_per_second / 1e9:.0f} GFLOP/s and "
        f"{limits.bytes_per_second / 1e9:.0f} GB/s. Caches and fast algorithms can exceed them."
    )
    table = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="left", pad_edge=False)
    table.add_column("kernel")
    for heading in ("runs", "ms", "share", "GFLOP/s", "GB/s", "of limit"):
        table.add_column(heading, justify="right")
    for heading in ("schedule", "ops"):
        table.add_column(heading, overflow="fold")
    total = sum(x.seconds for x in kernels)
    for x in kernels:
        rates = (f"{amount / x.seconds / 1e9:.0f}" for amount in (x.flops, x.bytes))
        times = f"{x.seconds * 1e3:.3f}", f"{x.seconds / total:.0%}"
        share = f"{x.share_of(limits):.0%}"
        table.add_row(x.name, str(x.launches), *times, *rates, share, x.schedule, " ".join(x.ops))
    return table
