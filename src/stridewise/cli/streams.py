"""Standard streams that are closed, are full, or have lost their reader."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO


@contextlib.contextmanager
def dependable_streams() -> Iterator[None]:
    """A closed stream becomes the null device, and no failure of standard error is raised."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    messages: Any = _Messages(sys.stderr)
    with contextlib.redirect_stderr(messages):
        yield


def discard(stream: TextIO) -> None:
    """Drop all that is written from now on. Python would otherwise flush again as it exits."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Messages:
    """Losing a message must not cost the results: at a broken pipe, `rich` would discard them."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def writelines(self, lines: Iterator[str]) -> None:
        self._try(self._stream.writelines, lines)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., object], *arguments: object) -> None:
        try:
            method(*arguments)
        except OSError:
            discard(self._stream)
