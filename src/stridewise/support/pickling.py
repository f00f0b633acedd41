"""Pickles that leave some objects out, for the reader to put its own in their places."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any


def dumps(value: object, stand_in: Callable[[Any], object]) -> bytes:
    """`stand_in` sees each object, and gives what to store in its place, or None to keep it."""

    class Pickler(pickle.Pickler):
        persistent_id = staticmethod(stand_in)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(content: bytes, resolve: Callable[[Any], object]) -> Any:
    """`resolve` gives the object for each stand-in."""

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(resolve)

    return Unpickler(io.BytesIO(content)).load()
