"""What the commands print, and where they may write."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from rich import filesize
from rich.console import Console

from stridewise.errors import InputError
from stridewise.runtime.report import Report


def console() -> Console:
    """A console on standard output that never reads a model's names as markup."""
    terminal = Console(highlight=False, markup=False, emoji=False)
    if not terminal.is_terminal:
        terminal.width = 160
    return terminal


def print_json(results: Any) -> None:
    print(json.dumps(_finite(results), indent=2))


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def check_of(report: Report) -> dict[str, Any]:
    """The result of the check, for JSON. The key `error` is kept for a command that failed."""
    layers = {"layers": [x._asdict() for x in report.layers]} if report.layers else {}
    return {
        "error_against_eager": report.error,
        "unchecked": report.unchecked,
        "calibration_error": report.calibration_error,
        **layers,
    }


def print_check(report: Report) -> None:
    if report.error is None:
        print(f"Not checked: {report.unchecked}")
    else:
        print(f"Error against eager: {report.error:.2g} (relative L2)")
    for line in report.rounding_lines():
        print(line)


def size_of(path: str) -> str:
    return filesize.decimal(os.path.getsize(path))


def named_after(model: str, suffix: str) -> str:
    """A file name in the current folder. The dots in a Hugging Face name do not start a suffix."""
    path = Path(os.path.abspath(model))
    return (path.stem if path.is_file() else path.name) + suffix


def check_destination(path: str, *inputs: str) -> None:
    """Refuse, before the long work, what cannot be written or would destroy an input.

    An input is a path, or has the form `name=path`.
    """
    folder = Path(path).parent
    if not folder.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {folder}.")
    if Path(path).is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Give a file's name.")
    sources = filter(os.path.exists, (*inputs, *(x.split("=", 1)[-1] for x in inputs)))
    if os.path.exists(path) and any(os.path.samefile(x, path) for x in sources):
        raise InputError(f"{path} is one of this command's inputs. Choose another name with -o.")
