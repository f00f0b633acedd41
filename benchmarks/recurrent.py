"""Time a two-layer bidirectional LSTM, built once for all sizes, against eager and ONNX Runtime."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch.export import Dim

import stridewise as sw
from benchmarks import duel
from benchmarks.engines import Settings, onnx_session
from benchmarks.race import TOLERANCE, relative_error
from benchmarks.report import new_table

WIDTH = 256
SIZES = [(1000, 1), (1000, 16), (20, 1), (100, 4)]
"""Steps and batches."""


def onnxruntime(model: torch.nn.Module, example: torch.Tensor, settings: Settings) -> Callable:
    """The older exporter keeps the sizes free, and gives each layer as ONNX's own LSTM."""
    path, free = settings.exports / "lstm.onnx", {"x": {0: "steps", 1: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (example,), path, dynamo=False, input_names=["x"], dynamic_axes=free
        )
    return onnx_session(path, settings)


@torch.no_grad()
def main(folder: Path) -> int:
    """Returns 1 if an answer is wrong."""
    console, rounds = duel.start(__doc__)
    threads = torch.get_num_threads()
    model = torch.nn.LSTM(WIDTH, WIDTH, num_layers=2, bidirectional=True).eval()
    example, shapes = torch.randn(50, 4, WIDTH), ({0: Dim("steps"), 1: Dim("batch")},)

    os.environ["STRIDEWISE_CACHE_DIR"] = str(folder)
    began = time.perf_counter()
    compiled = sw.compile(model, (example,), dynamic_shapes=shapes, strict=True, threads=threads)
    console.print(f"compiled and checked in {time.perf_counter() - began:.2f} s, with no cache")
    peer = onnxruntime(model, example[:, :1], Settings(threads, False, folder, folder))

    columns = ["stridewise ms", "eager ms", "onnxruntime ms", "speedup", "error"]
    table, errors = new_table("LSTM", "steps x batch", columns), []
    for steps, batch in SIZES:
        x = torch.randn(steps, batch, WIDTH)
        expected = [model(x)[0].numpy()]
        errors += (relative_error([y], expected) for y in (peer(x.numpy()), compiled(x)[0].numpy()))
        calls = (compiled, x), (model, x), (peer, x.numpy())
        ours, *theirs = duel.median_milliseconds([functools.partial(*c) for c in calls], rounds)
        times = (f"{milliseconds:.2f}" for milliseconds in (ours, *theirs))
        table.add_row(f"{steps}x{batch}", *times, f"{min(theirs) / ours:.2f}x", f"{errors[-1]:.1e}")
    console.print(table)
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="stridewise-") as scratch:
        sys.exit(main(Path(scratch)))
