"""Stepping into a function of `transformers` for one thread, while others use it as it is."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

from stridewise.frontend.threads import tracing


@contextlib.contextmanager
def wrapping(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """This thread's calls of the function go to `wrapper`, with the function as first argument."""
    thread = threading.get_ident()

    def patched(*args: Any, **how: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **how)
        return original(*args, **how)

    with tracing:
        original = getattr(module, name)
        with mock.patch.object(module, name, patched):
            yield
