"""Time MiniLM compiled once for all sizes, against a build for each size."""

from __future__ import annotations

import functools
import sys

import torch
from torch.export import Dim

import stridewise as sw
from benchmarks import duel
from benchmarks.race import TOLERANCE, relative_error
from benchmarks.report import new_table
from benchmarks.workloads import MINILM, encoder

SIZES = [(1, 7), (1, 16), (3, 77), (1, 128), (1, 500), (16, 128)]
"""Batches and lengths. Dynamic tiles are chosen for 16 and 128 rows, but not for 7, 77 or 500."""


@torch.no_grad()
def main() -> int:
    """Returns 1 if an answer is wrong."""
    console, rounds = duel.start(__doc__)
    workload = encoder(MINILM, batch=2, length=16)
    model = workload.build().eval()
    sizes = {0: Dim("batch", min=1, max=64), 1: Dim("length", min=2, max=512)}
    shapes = {"args": (sizes, sizes)}
    dynamic = sw.compile(model, workload.draw(0), dynamic_shapes=shapes, strict=True)

    table = new_table("MiniLM", "size", ["static ms", "dynamic ms", "extra time", "error"])
    errors = []
    for batch, length in SIZES:
        args = encoder(MINILM, batch, length).draw(0)
        builds = sw.compile(model, args, strict=True), dynamic
        errors.append(relative_error([dynamic(*args).numpy()], [model(*args).numpy()]))
        fixed, free = duel.median_milliseconds(
            [functools.partial(f, *args) for f in builds], rounds
        )
        cells = f"{fixed:.2f}", f"{free:.2f}", f"{free / fixed - 1:+.0%}", f"{errors[-1]:.1e}"
        table.add_row(f"{batch}x{length}", *cells)
    console.print(table)
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
