"""Shows a command's stages as they run: as a checklist on a terminal, and as lines in a log."""

from __future__ import annotations

import argparse
import contextlib
import threading
import time
from collections.abc import Iterator

from rich.console import Console

from stridewise.support.progress import after, checklist, listening

_LONG_SECONDS = 2


class _Lines:
    """A line for each stage, once the work has turned out to be long."""

    def __init__(self, console: Console) -> None:
        self._console, self._began = console, time.monotonic()
        self._lines: dict[str, str] = {}
        self._is_long, self._lock = False, threading.Lock()

    def begin(self, stage: str) -> None:
        with self._lock:
            if stage not in self._lines:
                self._lines[stage] = f"{time.monotonic() - self._began:5.1f} s  {stage}"
                if self._is_long:
                    self._console.out(self._lines[stage], highlight=False)

    def catch_up(self) -> None:
        """Name the stage that is running now, which may go on for minutes."""
        with self._lock:
            self._is_long = True
            for line in [*self._lines.values()][-1:]:
                self._console.out(line, highlight=False)


@contextlib.contextmanager
def _lines_shown(console: Console) -> Iterator[None]:
    lines = _Lines(console)
    with listening(lines.begin), after(_LONG_SECONDS, lines.catch_up):
        yield


def can_redraw(console: Console) -> bool:
    """With FORCE_COLOR, which many CI systems set, `rich` takes a log for a terminal."""
    return console.is_interactive and console.file.isatty()


def stages_shown(console: Console) -> contextlib.AbstractContextManager[None]:
    return checklist(console) if can_redraw(console) else _lines_shown(console)


def shown(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    """The stages on standard error, unless the command is to be quiet."""
    return listening(lambda stage: None) if arguments.quiet else stages_shown(Console(stderr=True))
