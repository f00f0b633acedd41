"""Shows the compiler's stages as they run. Each is logged as it begins, which ends the last."""

from __future__ import annotations

import argparse
import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn

from stridewise.support.debug_hooks import log

_LONG_SECONDS = 2


class _Checklist(logging.Handler):
    """For a terminal. A stage that comes again, as it does after each fallback, keeps its line."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(logging.INFO)
        self._progress = progress
        self._lines: dict[str, TaskID] = {}

    def emit(self, record: logging.LogRecord) -> None:
        stage = record.getMessage()
        if record.levelno > logging.INFO:
            self._progress.console.print(stage, style="yellow", markup=False)
        elif stage not in self._lines:
            self.finish_stage()
            self._lines[stage] = self._progress.add_task(stage, total=1)

    def finish_stage(self) -> None:
        for task in self._progress.task_ids[-1:]:
            self._progress.update(task, completed=1)
            self._progress.stop_task(task)


class _Lines(logging.Handler):
    """For a log file: a line for each stage, once the work has turned out to be long."""

    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self._console, self._began = console, time.monotonic()
        self._lines: dict[str, str] = {}
        self._is_long = False

    def emit(self, record: logging.LogRecord) -> None:
        stage = record.getMessage()
        if stage not in self._lines:
            self._lines[stage] = f"{time.monotonic() - self._began:5.1f} s  {stage}"
            if self._is_long or record.levelno > logging.INFO:
                self._console.out(self._lines[stage], highlight=False)

    def catch_up(self) -> None:
        """Name the stage that is running now, which may go on for minutes."""
        assert self.lock
        with self.lock:
            self._is_long = True
            for line in [*self._lines.values()][-1:]:
                self._console.out(line, highlight=False)


@contextlib.contextmanager
def stages_shown(console: Console) -> Iterator[None]:
    if not console.is_terminal:
        with _logged_to(lines := _Lines(console)):
            (timer := threading.Timer(_LONG_SECONDS, lines.catch_up)).start()
            try:
                yield
            finally:
                timer.cancel()
        return
    columns = (
        SpinnerColumn(finished_text="[green]✓"),
        TextColumn("{task.description}", markup=False),
        TextColumn("{task.elapsed:5.1f} s", style="dim"),
    )
    # Each refresh takes the GIL from whatever is being timed.
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        with _logged_to(checklist := _Checklist(progress)):
            yield
        checklist.finish_stage()


def shown(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    """The stages on standard error, unless the command is to be quiet."""
    return contextlib.nullcontext() if arguments.quiet else stages_shown(Console(stderr=True))


@contextlib.contextmanager
def _logged_to(handler: logging.Handler) -> Iterator[None]:
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
