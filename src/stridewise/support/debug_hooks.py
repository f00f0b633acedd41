"""How tools watch a compile: the log announces each phase, and observers see what passes make.

Verifying, dumping, `explain` and `verify` are all observers. An ordinary compile has none.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

from stridewise.support.contexts import setting
from stridewise.support.progress import StageLog

Observer: TypeAlias = Callable[[object], None]
F = TypeVar("F", bound=Callable[..., Any])

log = StageLog(logging.getLogger("stridewise"))

PASS_NAMES: set[str] = set()

_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@dataclass(frozen=True)
class PassRun:
    """The event that follows each pass."""

    name: str
    before: object
    after: object


def compiler_pass(function: F) -> F:
    """Mark a function that takes a form first, and returns a form, alone or first in a tuple."""
    PASS_NAMES.add(function.__name__)

    @functools.wraps(function)
    def run(form: object, *args: Any, **kwargs: Any) -> Any:
        result = function(form, *args, **kwargs)
        record(PassRun(function.__name__, form, result[0] if isinstance(result, tuple) else result))
        return result

    return cast(F, run)


def debug_words() -> frozenset[str]:
    """The words in `STRIDEWISE_DEBUG`. `compiler.instrumentation` says what they mean."""
    return frozenset(os.environ.get("STRIDEWISE_DEBUG", "").replace(",", " ").split())


def record(*events: object) -> None:
    """Show `events` to this thread's observers, which pick from them by type."""
    for observer in _observers.get():
        for event in events:
            observer(event)


def is_observed() -> bool:
    return bool(_observers.get())


def observing(observer: Observer) -> contextlib.AbstractContextManager[None]:
    """Add an observer to this thread, unless an equal one is already there."""
    observers = _observers.get()
    return setting(_observers, observers if observer in observers else (*observers, observer))


@contextlib.contextmanager
def recording() -> Iterator[list[object]]:
    """Collect this thread's events, in order."""
    events: list[object] = []
    with observing(events.append):
        yield events
