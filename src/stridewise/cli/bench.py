"""`stridewise bench`: time a compiled model, and with `--profile` each of its kernels."""

from __future__ import annotations

import argparse
import statistics
import time
from dataclasses import asdict

from rich import box
from rich.table import Table

from stridewise.cli import options, output
from stridewise.cli.loading import load_model
from stridewise.cli.progress import shown
from stridewise.errors import UnsupportedError
from stridewise.profiling import KernelProfile, latencies, profile
from stridewise.profiling.roofline import Limits, measure_limits
from stridewise.support.debug_hooks import log
from stridewise.targets.cpu.target import CpuTarget
from stridewise.targets.families import find_target
from stridewise.verification.arrays import flat_inputs


def configure(parser: argparse.ArgumentParser) -> None:
    options.configure(
        parser,
        "microsoft/resnet-50 --profile",
        "minilm.sw --batch 16 --length 64 --threads 1 --json",
    )
    add = parser.add_argument
    add("--profile", action="store_true", help="time each kernel against the machine's limits")
    add(
        "--seconds",
        type=options.positive(float),
        default=2,
        help="how long to measure (default: 2)",
    )


def run(arguments: argparse.Namespace) -> None:
    with shown(arguments):
        model = load_model(arguments)
        target = find_target(model.options.get("target", "cpu"))
        if arguments.profile and not isinstance(target, CpuTarget):
            raise UnsupportedError("--profile times kernels only on the CPU. Leave it out.")
        args, kwargs = model.call()
        interface = model.interface
        inputs, sizes = flat_inputs(interface.signature, interface.parameters, args, kwargs)
        began = time.perf_counter()
        compiled = model.compile()
        compile_seconds = time.perf_counter() - began
        log.info("measuring")
        times = latencies(lambda: compiled(*args, **kwargs), arguments.seconds)
        results: dict[str, object] = {
            "inputs": {x.name: array.shape for x, array in zip(interface.parameters, inputs)},
            "threads": compiled.threads,
            "compile_seconds": compile_seconds,
            "calls": len(times),
            "median_seconds": statistics.median(times),
            "min_seconds": min(times),
            **output.check_of(compiled.report),
        }
        if arguments.profile and isinstance(target, CpuTarget):
            kernels = profile(compiled, inputs, sizes, arguments.seconds)
            limits = measure_limits(target.cpu, compiled.threads)
            results["limits"] = asdict(limits)
            results["kernels"] = [
                asdict(x) | {"share_of_limit": x.share_of(limits)} for x in kernels
            ]
    if arguments.json:
        output.print_json(results)
        return
    shapes = [f"{x.name}{list(array.shape)}" for x, array in zip(interface.parameters, inputs)]
    threads = "1 thread" if compiled.threads == 1 else f"{compiled.threads} threads"
    print(
        f"{statistics.median(times) * 1e3:.3f} ms a call (median of {len(times)}; least "
        f"{min(times) * 1e3:.3f}) on {threads}, compiled in {compile_seconds:.1f} s"
    )
    print(f"Inputs: {', '.join(shapes[:4]) or 'none'}{', ...' if len(shapes) > 4 else ''}")
    output.print_check(compiled.report)
    if arguments.profile:
        output.console().print(_table(kernels, limits))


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
