"""How far the default schedules are from those that `tune=True` finds."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import time

import torch

import stridewise as sw
from benchmarks import duel, workloads
from benchmarks.race import TOLERANCE, relative_error
from benchmarks.report import new_table

WORKLOADS = ["minilm-short", "minilm", "resnet50", "mobilenetv2"]


@torch.no_grad()
def main() -> int:
    """Returns 1 if an answer is wrong."""
    console, rounds = duel.start(__doc__)
    table = new_table("Tuning", "workload", ["search s", "default's extra time", "error"])
    errors = []
    for workload in WORKLOADS:
        model, args = workloads.load(workload)
        program, began = sw.capture(model, args), time.perf_counter()
        tuned = sw.compile(program, tune=True)
        seconds = time.perf_counter() - began
        errors.append(relative_error([tuned(*args).numpy()], [model(*args).numpy()]))
        calls = [functools.partial(f, *args) for f in (sw.compile(program), tuned)]
        extra = duel.median_ratio(*calls, seconds=rounds / 2) - 1
        table.add_row(workload, f"{seconds:.0f}", f"{extra:+.1%}", f"{errors[-1]:.1e}")
    console.print(table)
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["STRIDEWISE_CACHE_DIR"]:
        sys.exit(main())
