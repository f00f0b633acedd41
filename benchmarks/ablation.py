"""What each technique is worth: the time without it, as a multiple of the time with everything."""

from __future__ import annotations

import contextlib
import functools
import mmap
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch

import stridewise as sw
from benchmarks import duel, workloads
from benchmarks.race import TOLERANCE, relative_error
from benchmarks.report import new_table
from stridewise.support.debug_hooks import recording

WORKLOADS = ["minilm-short", "minilm", "resnet50", "mobilenetv2"]


def _unchanged(x: Any) -> Any:
    return x


SWITCHES: Mapping[str, Mapping[str, Any]] = {
    "fusion, attention's included": {
        "compiler.pipeline.fuse_epilogues": _unchanged,
        "compiler.pipeline.fuse_producers": _unchanged,
    },
    "fused attention": {"compiler.pipeline.fuse_attention": _unchanged},
    "merged Q, K and V": {"compiler.pipeline.stack_siblings": _unchanged},
    "layouts": {"passes.nests.layout.Layouts._choose": lambda _, stage: [*range(len(stage.at))]},
    "vector loads": {"kernel.builder._first": _unchanged},
    "index diffs": {"schedules.cpu.step_indices": _unchanged},
    "prefetching": {"kernel.builder.KernelBuilder.prefetch": lambda *_: None},
    "Winograd": {"schedules.cpu.as_winograd": lambda *_: None},
    "huge pages": {"runtime.allocation.mmap.MADV_HUGEPAGE": mmap.MADV_NOHUGEPAGE},
}
"""The compiler has no flags for these, so each is replaced by something that does nothing."""


def _compile_with(program: sw.Program, replacements: Mapping[str, Any]) -> sw.Compiled:
    with contextlib.ExitStack() as patches:
        patches.enter_context(recording())  # An observed compile does not come from the cache.
        for name, replacement in replacements.items():
            patches.enter_context(mock.patch(f"stridewise.{name}", replacement))
        return sw.compile(program, strict=True)


@torch.no_grad()
def main() -> int:
    """Returns 1 if an answer is wrong."""
    console, rounds = duel.start(__doc__)
    cells: dict[str, list[str]] = {name: [] for name in SWITCHES}
    errors = []
    for workload in WORKLOADS:
        model, args = workloads.load(workload)
        program, expected = sw.capture(model, args), model(*args).numpy()
        whole = sw.compile(program, strict=True)
        for name, replacements in SWITCHES.items():
            without = _compile_with(program, replacements)
            errors.append(relative_error([without(*args).numpy()], [expected]))
            if without.source() == whole.source() and name != "huge pages":
                cells[name].append("not used")
                continue
            calls = [functools.partial(f, *args) for f in (without, whole)]
            cells[name].append(f"{duel.median_ratio(*calls, seconds=rounds / 7):.2f}x")
    table = new_table("Time without a technique", "without", WORKLOADS)
    for name, row in cells.items():
        table.add_row(name, *row)
    console.print(table)
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
