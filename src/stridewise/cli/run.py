"""`stridewise run`: call a model once, from files to a file."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np

from stridewise.cli import options, output, tensor_files
from stridewise.cli.loading import load_model
from stridewise.cli.progress import shown
from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.support.debug_hooks import log
from stridewise.verification.arrays import named_arrays

_FIRST = 6


def configure(parser: argparse.ArgumentParser) -> None:
    options.configure(
        parser,
        "minilm.sw -i tokens.npz -o states.safetensors",
        "model.pt2 -i x=x.npy -i mask=mask.npy -o y.npy",
        'sentence-transformers/all-MiniLM-L6-v2 --text "Hello" --select pooler_output -o y.npy',
    )
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="an .npy, .npz or .safetensors file for the results")
    add("--select", metavar="NAME", action="append", help="keep only this result; may be repeated")


def run(arguments: argparse.Namespace) -> None:
    if path := arguments.output:
        if Path(path).suffix.lower() not in tensor_files.SUFFIXES:
            raise InputError(f"{path} must end in one of {', '.join(tensor_files.SUFFIXES)}.")
        output.check_destination(path, arguments.model, *arguments.input)
    with shown(arguments):
        model = load_model(arguments)
        args, kwargs = model.call(may_make_up=False)
        compiled = model.compile()
        log.info("running")
        began = time.perf_counter()
        results = named_arrays(compiled(*args, **kwargs))
        seconds = time.perf_counter() - began
    for name in arguments.select or ():
        if name not in results:
            raise InputError(f"There is no result '{name}'. There are {', '.join(results)}.")
    results = {name: results[name] for name in arguments.select or results}
    if path:
        tensor_files.write(path, results)
    summaries = {name: _summary(array) for name, array in results.items()}
    if arguments.json:
        check = output.check_of(compiled.report)
        output.print_json({"output": path, "seconds": seconds, "results": summaries, **check})
        return
    for name, x in summaries.items():
        first = " ".join(f"{n:.4g}" if isinstance(n, float) else str(n) for n in x["first"])
        more = " ..." if results[name].size > _FIRST else ""
        print(f"{name}: {x['dtype']}{x['shape']}  {first}{more}")
    if compiled.report.error is not None:
        output.print_check(compiled.report)
    print(f"Wrote {path}." if path else "Nothing was written: add -o FILE for that.")


def _summary(array: Array) -> dict[str, Any]:
    first = np.asarray(array.flat[:_FIRST])
    values = [*map(str, first)] if first.dtype.kind == "c" else first.tolist()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "first": values}
