"""What tools see of the compiler's stages: each one's name as it begins, and what it makes.

Nothing is kept unless somebody is recording, so an ordinary compile pays neither time nor memory.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

log = logging.getLogger("stridewise")

_records: ContextVar[list[object] | None] = ContextVar("records", default=None)


def record(*things: object) -> None:
    """For `explain` and `verify`."""
    if (records := _records.get()) is not None:
        records += things


@contextlib.contextmanager
def recording() -> Iterator[list[object]]:
    """All that this thread records meanwhile, in order. Readers pick from it by type."""
    records: list[object] = []
    token = _records.set(records)
    try:
        yield records
    finally:
        _records.reset(token)
