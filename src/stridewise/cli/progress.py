"""Shows the compiler's stages on a terminal as they run."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn


class _StageList(logging.Handler):
    """The pipeline logs each stage's name as it begins, which also marks the end of the last."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(logging.INFO)
        self._progress = progress

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO:
            self.finish_stage()
            self._progress.add_task(record.getMessage(), total=1)
        else:
            self._progress.console.print(record.getMessage(), style="yellow", markup=False)

    def finish_stage(self) -> None:
        for task in self._progress.task_ids[-1:]:
            self._progress.update(task, completed=1)
            self._progress.stop_task(task)


@contextlib.contextmanager
def stages_shown(console: Console) -> Iterator[None]:
    columns = (
        SpinnerColumn(finished_text="[green]✓"),
        TextColumn("{task.description}", markup=False),
        TextColumn("{task.elapsed:5.1f} s", style="dim"),
    )
    logger = logging.getLogger("stridewise")
    with Progress(*columns, console=console) as progress, contextlib.ExitStack() as undo:
        stages = _StageList(progress)
        undo.callback(logger.setLevel, logger.level)
        undo.callback(logger.removeHandler, stages)
        logger.setLevel(logging.INFO)
        logger.addHandler(stages)
        yield
        stages.finish_stage()
