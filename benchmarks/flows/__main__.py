"""Time the same MLIR through Stridewise, mlir-opt with mlir-runner, and IREE, on one thread."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.flows.flow import FlowError, Ready
from benchmarks.flows.iree import iree
from benchmarks.flows.ours import ours
from benchmarks.flows.programs import PROGRAMS, Program
from benchmarks.flows.upstream import upstream

FLOWS: dict[str, Callable[[Program], AbstractContextManager[Ready]]] = {
    "stridewise": partial(ours, fast_algorithms=True),
    "stridewise-direct": partial(ours, fast_algorithms=False),
    "mlir-loops": partial(upstream, tiled=False),
    "mlir-tiled": partial(upstream, tiled=True),
    "iree": iree,
}
TOLERANCE = 1e-5
ROUNDS = 7
SECONDS_PER_TURN = 0.1


def main() -> int:
    """Returns 1 if a flow failed, or gave a wrong answer."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flows", description=__doc__)
    add = parser.add_argument
    for flag, names in (("--programs", list(PROGRAMS)), ("--flows", list(FLOWS))):
        add(flag, nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--show", action="store_true", help="print the programs' MLIR, and time nothing")
    options = parser.parse_args()

    console = Console(width=100, highlight=False, markup=False)
    passed = True
    for name in options.programs:
        if options.show:
            print(PROGRAMS[name]().text)
        else:
            passed &= _compare(name, options.flows, console)
    return 0 if passed else 1


def _compare(name: str, flows: Sequence[str], console: Console) -> bool:
    program = PROGRAMS[name]()
    ready: dict[str, Ready] = {}
    with ExitStack() as cleanup:
        for flow in flows:
            try:
                ready[flow] = cleanup.enter_context(FLOWS[flow](program))
            except FlowError as failure:
                console.print(f"{flow} failed on {name}:\n{failure}", style="red", soft_wrap=True)
        medians = _medians(ready)

    table = Table("flow", title=name, title_justify="left", title_style="bold", box=box.SIMPLE)
    for heading in ("median ms", "GFLOP/s", "compile s", "error"):
        table.add_column(heading, justify="right")
    right = set()
    for flow, result in ready.items():
        error = np.linalg.norm(result.output - program.expected) / np.linalg.norm(program.expected)
        if error <= TOLERANCE:
            right.add(flow)
        table.add_row(
            flow if flow in right else f"{flow} (wrong)",
            f"{medians[flow] * 1e3:.2f}",
            f"{program.flops / medians[flow] / 1e9:.1f}",
            f"{result.compile_seconds:.2f}",
            f"{error:.1e}",
            style=None if flow in right else "red",
        )
    console.print(table)
    return right == set(flows)


def _medians(ready: Mapping[str, Ready]) -> dict[str, float]:
    """The flows take turns, so that a drift in the machine's speed reaches them all."""
    latencies: dict[str, list[float]] = {flow: [] for flow in ready}
    for _ in range(ROUNDS):
        for flow, result in ready.items():
            deadline = time.perf_counter() + SECONDS_PER_TURN
            while time.perf_counter() < deadline:
                latencies[flow].append(result.time_call())
    return {flow: statistics.median(times) for flow, times in latencies.items()}


if __name__ == "__main__":
    sys.exit(main())
