"""`stridewise verify`: compare a compiled model with eager PyTorch, op by op."""

from __future__ import annotations

import argparse
import os
from dataclasses import asdict

from rich import box
from rich.table import Table

from stridewise.cli import options, output
from stridewise.cli.loading import load_model
from stridewise.cli.progress import shown

DIVERGED = 3
"""The exit code if an op diverges."""


def configure(parser: argparse.ArgumentParser) -> None:
    options.configure(
        parser,
        "model.pt2 -i inputs.npz",
        "microsoft/resnet-50 --weights float8_e4m3fn --tolerance 0.1 --all",
        "model.mlir --target webgpu   # with no PyTorch model, against the NumPy interpreter",
    )
    add = parser.add_argument
    add("--all", action="store_true", help="list every op's error")
    add(
        "--tolerance",
        type=options.positive(float, or_zero=True),
        help="the error allowed, as a fraction of a tensor's largest element (float32: 1e-4)",
    )
    parser.epilog = f"{parser.epilog}\n\nThe exit code is {DIVERGED} if an op diverges."


def run(arguments: argparse.Namespace) -> int:
    with shown(arguments):
        result = load_model(arguments).verify(arguments.tolerance)
    if arguments.json:
        output.print_json({"ok": result.ok, **asdict(result)})
    else:
        if arguments.all:
            table = Table("op", "error", "", "module", "line", box=box.SIMPLE_HEAD, pad_edge=False)
            for x in result.ops:
                verdict = "" if x.ok else "diverges"
                table.add_row(x.op, f"{x.error:.1e}", verdict, x.module, os.path.basename(x.line))
            output.console().print(table)
        print(result)
    return 0 if result.ok else DIVERGED
