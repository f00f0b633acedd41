"""The task that a command names: a saved file, or a Hugging Face model whose export is kept."""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib.metadata
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stridewise.cli.options import add_check, add_precision
from stridewise.cli.packages import require
from stridewise.errors import FileError, InputError
from stridewise.loading import load_task
from stridewise.runtime.cpu.machine import host
from stridewise.support import cache
from stridewise.support.release import release
from stridewise.tasks.task import Task

MODEL_HELP = "a file from `stridewise compile --task`, or a Hugging Face name or folder"

_FOR_COMPILING = "weights", "compute", "keep_wide", "calibration", "max_error", "no_check"
_FOR_EXPORTING = *_FOR_COMPILING, "target"
_PACKAGES = "torch", "transformers", "tokenizers", "sentence-transformers"
_MOST_FILES = 1000


class _Checkpoint(NamedTuple):
    folder: Path
    files: frozenset[tuple[str, int, int, int, int]]
    """The name and the status of each. Any write changes a file's `ctime`."""
    is_download: bool


def add_compiling(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="cpu, webgpu, cuda or amdgpu (default: a file's own)")
    add = parser.add_argument_group("compiling a Hugging Face model").add_argument
    add_precision(add)
    add_check(add)
    parser.set_defaults(narrow=None, range=[], tune=False, strict=False, no_fast_algorithms=False)


def open_task(arguments: argparse.Namespace, task: str, export: Callable[[], Any]) -> Any:
    """`export` is called for a name that the cache lacks. If it gives a task, that is kept."""
    name = arguments.model
    if not os.path.isdir(name) and (os.path.exists(name) or name.endswith(".sw")):
        if flags := _flags(arguments, _FOR_COMPILING):
            raise InputError(
                f"{name} is already compiled. Give {flags[0]} to "
                f"`stridewise compile NAME --task {task}`."
            )
        return load_task(name, task, arguments.threads, arguments.target)

    require("torch", "transformers")
    options, before = _options_key(arguments, task), _checkpoint(name)
    if options and before and (path := cache.find_model((options, sorted(before.files)))):
        with contextlib.suppress(FileError):
            return load_task(str(path), task, arguments.threads)
    exported = export()
    after = before and _files(before.folder, before.is_download)
    if options and before and after and isinstance(exported, Task):
        # Exporting may download more of a revision's files. Any other change may have been missed.
        is_same = before.files <= after.files if before.is_download else before == after
        if is_same and options == _options_key(arguments, task):
            description = shlex.join([task, name, *_flags(arguments)])
            cache.keep_model((options, sorted(after.files)), description, exported.write)
    return exported


def _flags(arguments: argparse.Namespace, names: Sequence[str] = _FOR_EXPORTING) -> list[str]:
    """The words of the command line that are about compiling."""
    words = []
    for name in names:
        given, flag = getattr(arguments, name), f"--{name.replace('_', '-')}"
        for value in given if isinstance(given, list) else filter(None, [given]):
            words += [flag] if value is True else [flag, str(value)]
    return words


def _options_key(arguments: argparse.Namespace, task: str) -> object | None:
    """All but the checkpoint that an export depends on. A pipe cannot be read for a key."""
    paths = [Path(x).expanduser() for x in arguments.calibration]
    if not all(path.is_file() for path in paths):
        return None
    contents = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    versions = [[x.version for x in importlib.metadata.distributions(name=y)] for y in _PACKAGES]
    return task, _flags(arguments), contents, versions, release(), sorted(host()[2])


def _checkpoint(name: str) -> _Checkpoint | None:
    """As `transformers` does, this asks the hub for the latest revision, if it can be reached."""
    if os.path.isdir(name):
        return _files(Path(name), is_download=False)
    from huggingface_hub import hf_hub_download

    try:
        return _files(Path(hf_hub_download(name, "config.json")).parent, is_download=True)
    except Exception:  # Loading the model will say what is wrong.
        return None


def _files(folder: Path, is_download: bool) -> _Checkpoint | None:
    """None if the model is not all in `folder`, or if that is too large to look through."""
    files, seen = set(), 0
    for parent, folders, names in os.walk(folder.resolve(), followlinks=True):
        folders[:] = (x for x in folders if not x.startswith("."))
        seen += len(folders) + len(names)
        if "adapter_config.json" in names or seen > _MOST_FILES:
            return None
        for path in filter(os.path.isfile, (os.path.join(parent, x) for x in names)):
            status = os.stat(path)
            files.add((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return _Checkpoint(folder, frozenset(files), is_download)
