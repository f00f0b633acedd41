"""Time single ops against eager, on one thread, and list the slowest first."""

from __future__ import annotations

import argparse
import fnmatch
import functools
import math
import statistics
import sys
import time
import timeit
from dataclasses import dataclass
from typing import Any

import torch
from rich.table import Table

import stridewise as sw
from benchmarks import duel
from benchmarks.op_workloads import OPS
from benchmarks.report import new_table

SLOWEST_RATIO = 1.2
CALL_SECONDS = 20e-6
"""An op is too slow if it takes over `SLOWEST_RATIO` times eager's time, plus this."""

CALLS_PER_TURN = 3
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-4, torch.bfloat16: 1e-2}
"""The relative L2 error allowed. Other types must be equal."""


@dataclass(frozen=True)
class Timing:
    """In seconds. Each side's time is the median, over its turns, of its quickest call."""

    eager: float
    compiled: float
    compiling: float
    fallbacks: int
    is_right: bool

    @property
    def speedup(self) -> float:
        return self.eager / self.compiled

    @property
    def is_too_slow(self) -> bool:
        return self.compiled > SLOWEST_RATIO * self.eager + CALL_SECONDS


def with_ties_in_order(values: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """A sort along the last dimension, made stable. Eager's may not be, and ours always is."""
    runs = values.diff(prepend=values[..., :1]).ne(0).cumsum(-1)
    return values, indices.gather(-1, (runs * indices.size(-1) + indices).argsort())


def agree(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, torch.return_types.sort):
        wanted = with_ties_in_order(*wanted)
    if not isinstance(wanted, torch.Tensor):
        return len(found) == len(wanted) and all(map(agree, found, wanted))
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    if wanted.dtype not in TOLERANCES:
        return torch.equal(found, wanted)
    distance = (found.double() - wanted.double()).norm()
    return bool(distance <= TOLERANCES[wanted.dtype] * wanted.double().norm())


@torch.no_grad()
def measure(name: str, rounds: int) -> Timing:
    function, make_arguments = OPS[name]

    def arguments() -> list[torch.Tensor]:
        torch.manual_seed(0)
        return make_arguments()

    theirs, ours = arguments(), arguments()
    began = time.perf_counter()
    compiled = sw.compile(function, tuple(ours), threads=torch.get_num_threads(), check=False)
    compiling = time.perf_counter() - began
    # The arguments are compared too, since some ops write to them.
    is_right = agree((compiled(*ours), ours), (function(*theirs), theirs))

    calls = [functools.partial(side, *ours) for side in (function, compiled)]
    turns = [
        [min(timeit.repeat(call, number=1, repeat=CALLS_PER_TURN)) for call in calls]
        for _ in range(rounds)
    ]
    eager, native = map(statistics.median, zip(*turns))
    return Timing(eager, native, compiling, len(compiled.report.fallbacks), is_right)


def timing_table(timings: dict[str, Timing]) -> Table:
    table = new_table("Ops", "op", ["eager µs", "compiled µs", "speed", "compiling s", "notes"])
    for name, x in sorted(timings.items(), key=lambda pair: pair[1].speedup):
        faults = {"wrong": not x.is_right, "too slow": x.is_too_slow, "falls back": x.fallbacks}
        notes = ", ".join(note for note, applies in faults.items() if applies)
        times = f"{x.eager * 1e6:,.0f}", f"{x.compiled * 1e6:,.0f}"
        cells = *times, f"{x.speedup:.2f}x", f"{x.compiling:.1f}", notes
        table.add_row(name, *cells, style="red" if notes else None)
    return table


def _matching(pattern: str) -> list[str]:
    if not (names := fnmatch.filter(OPS, pattern)):
        raise argparse.ArgumentTypeError(f"no op matches {pattern!r}. The ops: {', '.join(OPS)}")
    return names


def main() -> int:
    """Returns 1 if an answer is wrong."""

    def configure(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("ops", nargs="*", type=_matching, help="names or globs (default: all)")
        parser.set_defaults(threads=1, rounds=5)

    console, options = duel.start_with(__doc__, configure)
    names = dict.fromkeys(name for group in options.ops for name in group) or OPS
    timings = {name: measure(name, options.rounds) for name in names}
    console.print(timing_table(timings))

    is_right = all(x.is_right for x in timings.values())
    mean = statistics.geometric_mean(x.speedup for x in timings.values()) if is_right else math.nan
    too_slow = sum(x.is_too_slow for x in timings.values())
    limit = f"{SLOWEST_RATIO} times eager's time + {CALL_SECONDS * 1e6:.0f} µs"
    console.print(f"geometric mean: {mean:.2f}x eager's speed")
    console.print(f"over {limit}: {too_slow} of {len(timings)}")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
