"""Shows the stages of a compile on a terminal. Each is logged as it begins, which ends the last."""

from __future__ import annotations

import contextlib
import logging
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from stridewise.support.contexts import setting

if TYPE_CHECKING:
    from rich.console import Console

_LONG_SECONDS = 3

_listener = ContextVar[Callable[[str], object] | None]("listener", default=None)
_terminal = threading.Lock()
"""Of several threads that compile, only one can draw."""


class StageLog(logging.LoggerAdapter[logging.Logger]):
    """Also tells this thread's listener. A handler would need a level that floods users' logs."""

    def info(self, msg: object, *args: object, **how: Any) -> None:
        if listener := _listener.get():
            listener(str(msg) % args)
        super().info(msg, *args, **how)


def listening(listener: Callable[[str], object]) -> contextlib.AbstractContextManager[None]:
    return setting(_listener, listener)


@contextlib.contextmanager
def shown_if_slow() -> Iterator[None]:
    """For the library: a passing checklist, if standard error is a terminal that shows no other."""
    is_wanted = not _listener.get() and os.environ.get("STRIDEWISE_PROGRESS") != "0"
    if not (is_wanted and _is_terminal(sys.stderr) and _terminal.acquire(blocking=False)):
        yield
        return
    try:
        with checklist(None, is_passing=True):
            yield
    finally:
        _terminal.release()


@contextlib.contextmanager
def checklist(console: Console | None, is_passing: bool = False) -> Iterator[None]:
    """A line for each stage. One that comes again, as after each fallback, keeps its line.

    A passing checklist appears only after some seconds, and is erased at the end.
    """
    state = random.getstate()  # Importing these draws from the user's generator.
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn

    random.setstate(state)
    console = console or Console(stderr=True)
    spinner, tick = ("line", "+") if console.options.ascii_only else ("dots", "✓")
    progress = Progress(
        SpinnerColumn(spinner, finished_text=f"[green]{tick}"),
        TextColumn("{task.description}", markup=False),
        TextColumn("{task.elapsed:5.1f} s", style="dim"),
        console=console,
        refresh_per_second=4,  # Each refresh takes the GIL from whatever is being timed.
        transient=is_passing,
        redirect_stdout=not is_passing,
        redirect_stderr=not is_passing,
    )

    def finish_stage() -> None:
        for task in progress.task_ids[-1:]:
            progress.update(task, completed=1)
            progress.stop_task(task)

    def begin(stage: str) -> None:
        if all(task.description != stage for task in progress.tasks):
            finish_stage()
            progress.add_task(stage, total=1)

    with contextlib.ExitStack() as stack:
        if is_passing:
            stack.callback(progress.live.stop)
            stack.enter_context(after(_LONG_SECONDS, progress.start))
        else:
            stack.enter_context(progress)
        with listening(begin):
            yield
        finish_stage()


@contextlib.contextmanager
def after(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Do `action` on another thread if the block takes that long, and never after the block."""
    (timer := threading.Timer(seconds, action)).start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _is_terminal(stream: Any) -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # It may be None, a stand-in, or closed.
        return bool(stream.isatty())
    return False
