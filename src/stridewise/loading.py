"""Opens a saved file as whatever it holds."""

from __future__ import annotations

import os
from typing import Any

from stridewise.errors import TaskError
from stridewise.runtime.cpu.pool import check_threads
from stridewise.saving import Compiled, Module
from stridewise.saving.model_file import UNNAMED, read_file
from stridewise.tasks.task import task_of


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, target: str | None = None
) -> Any:
    """The `Compiled`, `Module` or task that was saved. The file holds code, so it must be trusted.

    Args:
        path: The file. It is mapped: if it is overwritten in place, calls raise an error.
        threads: The initial `threads`.
        target: Compile for this instead of the target that it was saved with.
    """
    check_threads(threads)
    if (saved := read_file(path, target)).task:
        return task_of(saved, threads)
    entries = {name: Compiled(x, threads) for name, x in saved.entries.items()}
    return entries.get(UNNAMED) or Module(entries)


def load_task(path: str, task: str, threads: int | None = None, target: str | None = None) -> Any:
    """`load`, for the command that does `task`."""
    check_threads(threads)
    saved = read_file(path, target)
    if saved.task and saved.task.name == task:
        return task_of(saved, threads)
    found = f"is for `stridewise {saved.task.name}`" if saved.task else "holds no task"
    raise TaskError(
        f"{path} {found}. For this command, make a file with "
        f"`stridewise compile NAME --task {task}`."
    )
