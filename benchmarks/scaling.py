"""A call's time by the number of cores: measured up to this machine's, and simulated."""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from rich.table import Table

import stridewise as sw
from benchmarks import duel, workloads
from benchmarks.generation import MODEL
from benchmarks.kept import exported
from benchmarks.report import new_table
from benchmarks.simulator import Simulator, python_seconds, replay
from benchmarks.worker import latencies

DECODING = {
    "decode-f32": ("f32", 128),
    "decode-int8": ("int8", 128),
    "decode-int8-long": ("int8", 2048),
}
"""The type of SmolLM2's products, and the tokens before the one that is timed."""


class Subject(NamedTuple):
    model: Any
    call: Callable[[], object]
    weight_bytes: int


def subject(name: str) -> Subject:
    if name in workloads.WORKLOADS:
        model, args = workloads.load(name)
        compiled = sw.compile(model, args)
        return Subject(compiled, lambda: compiled(*args), compiled.report.weight_bytes)
    precision, context = DECODING[name]
    generator = sw.load(exported(MODEL, "generate", precision))
    rows = generator._engine.start(1)
    rows.extend([[*range(1000, 1000 + context)]])

    def decode() -> None:
        rows.extend([[1000]]).argmax()
        rows.crop([context])

    return Subject(generator, decode, generator.module.step.report.weight_bytes)


def scaling(name: str, x: Subject, counts: list[int], cores: int, rounds: int) -> Table:
    """The counts take turns, so that a change in the machine's speed reaches them all."""
    simulator, measured, simulated = Simulator(), defaultdict(list), defaultdict(list)
    for _ in range(rounds):
        for x.model.threads in counts:
            if (count := x.model.threads) <= cores:
                measured[count].append(statistics.median(latencies(x.call, 0.1)))
            native = sum(map(replay, simulator.phases(x.call)))
            x.model.threads = 1
            simulated[count].append(native + python_seconds(x.call))
    columns = ["measured ms", "simulated ms", "speedup", "efficiency", "weights, GB/s"]
    table, one = new_table(name, "cores", columns), statistics.median(measured[1])
    for count in counts:
        predicted = statistics.median(simulated[count])
        seconds = statistics.median(measured[count] or [predicted])
        table.add_row(
            str(count),
            f"{1e3 * seconds:.2f}" if measured[count] else "",
            f"{1e3 * predicted:.2f}",
            f"{one / seconds:.1f}x",
            f"{one / seconds / count:.0%}",
            f"{x.weight_bytes / seconds / 1e9:.0f}",
        )
    return table


def configure(parser: argparse.ArgumentParser) -> None:
    names = [*workloads.WORKLOADS, *DECODING]
    usual = ["bert", "minilm", "resnet50", *DECODING]
    parser.add_argument("--workloads", nargs="+", choices=names, default=usual)
    parser.add_argument("--cores", nargs="+", type=int, default=[2, 4, 16, 64])


@torch.no_grad()
def main() -> None:
    console, options = duel.start_with(__doc__, configure)
    counts = sorted({1, *options.cores})
    for name in options.workloads:
        console.print(scaling(name, subject(name), counts, options.threads, options.rounds))


if __name__ == "__main__":
    main()
