"""From a Hugging Face model to a task's file.

Each task has a module of its name here, with a function `export(source, **options)` that returns
the task. Its options are those of `stridewise.compile`, and they have been checked.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

from stridewise.compiler.settings import Settings
from stridewise.errors import InputError
from stridewise.hf.exporters.source import Source
from stridewise.support.debug_hooks import log
from stridewise.support.files import check_replaceable
from stridewise.support.progress import shown_if_slow
from stridewise.tasks import TASKS
from stridewise.tasks.task import Task, destination


def export(
    name_or_model: Any,
    path: str | os.PathLike[str],
    *,
    task: str,
    tokenizer: Any = None,
    **options: Any,
) -> Any:
    """Write one file that does `task` with neither torch nor transformers, and return the task.

    Args:
        name_or_model: A Hugging Face name or folder, or a model, which is left as it was.
        path: The file, for `stridewise.load`.
        task: What the file is for.
        tokenizer: A tokenizer, or its name or folder. By default it is the one beside the model.
        options: Those of `stridewise.compile`. `calibration` holds what the task takes.
    """
    if not isinstance(task, str) or task not in TASKS:
        raise InputError(f"task must be one of {[*TASKS]}, not {task!r}.")
    Settings.of(options)  # Bad options and a bad path are refused before the slow work.
    check_replaceable(name := destination(path))
    with shown_if_slow():
        exported = compile_task(Source(name_or_model, tokenizer, options), task, **options)
        log.info("saving")
        exported.save(name)
    return exported


def compile_task(source: Source, task: str, **options: Any) -> Task:
    exported: Task = importlib.import_module(f"{__name__}.{task}").export(source, **options)
    return exported
