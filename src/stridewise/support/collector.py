"""Pausing the garbage collector."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator

from stridewise.support import forking

_pausers: set[int] = set()
"""The threads that have turned the garbage collector off."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector. Compiling makes many objects, and a collection walks torch's."""
    if not gc.isenabled():
        yield
        return
    try:
        _pausers.add(threading.get_ident())
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausers.discard(threading.get_ident())


@forking.in_child
def _resume_collector() -> None:
    if _pausers:
        gc.enable()
        _pausers.clear()
