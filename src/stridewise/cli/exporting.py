"""`stridewise compile --task`: make a file that does a whole job without PyTorch."""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path
from typing import Any

from stridewise.cli import options, output
from stridewise.cli.packages import require
from stridewise.cli.progress import shown
from stridewise.errors import InputError, MismatchError
from stridewise.support.files import check_replaceable
from stridewise.tasks.task import destination

_FOR_TENSORS = "input", "text", "batch", "length", "dynamic", "source"


def run(arguments: argparse.Namespace, path: str) -> None:
    if given := [name for name in _FOR_TENSORS if getattr(arguments, name)]:
        raise InputError(f"--{given[0]} does not go with --task. Leave it out.")
    if os.path.isfile(arguments.model):
        raise InputError(
            f"--task needs a Hugging Face name or folder. {arguments.model} is a file."
        )
    require("torch", "transformers")
    began = time.perf_counter()
    check_replaceable(destination(path))
    (task := exported(arguments, arguments.task)).save(path)
    reports, seconds = task.report, time.perf_counter() - began
    kernels = sum(len(report.kernels) for report in reports.values())
    if arguments.json:
        output.print_json(
            {
                "output": path,
                "task": task.name,
                "bytes": os.path.getsize(path),
                "seconds": seconds,
                "kernels": kernels,
                "entries": {name: output.check_of(report) for name, report in reports.items()},
            }
        )
        return
    print(f"Wrote {path} in {seconds:.1f} s: {output.size_of(path)}, {kernels} kernels.")
    for name, report in reports.items():
        if len(reports) > 1:
            print(f"{name}:")
        output.print_check(report)
    print(f"Use it with `stridewise {task.name}`, or with stridewise.load.")


def exported(arguments: argparse.Namespace, task: str) -> Any:
    from stridewise.cli.pretrained import paragraph_texts, silence_transformers  # It imports torch.
    from stridewise.compiler.settings import Settings
    from stridewise.hf.exporters import Source, compile_task

    silence_transformers()
    keywords = options.compile_options(arguments)
    for name in arguments.calibration:  # Other files, such as sound, are for the task to read.
        items = paragraph_texts(name) if name.lower().endswith(".txt") else [Path(name)]
        keywords.setdefault("calibration", []).extend(items)
    Settings.of(keywords)  # Bad options are refused before the slow work.
    try:
        with shown(arguments):
            return compile_task(Source(arguments.model, None, keywords), task, **keywords)
    except MismatchError as error:
        raise MismatchError(str(error).replace("check=False", "--no-check")) from None
