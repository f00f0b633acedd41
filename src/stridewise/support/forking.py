"""Helpers that let a process fork while its other threads compile or call a model.

The child gets none of those threads, so a lock that one of them held would never be released.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any


def in_child(reset: Callable[[], object]) -> Callable[[], object]:
    """Call `reset` in each forked child, on the systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
    return reset


def wait_before_forking(lock: AbstractContextManager[Any]) -> None:
    """Fork only while no other thread holds `lock`."""

    def release() -> None:
        lock.__exit__(None, None, None)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.__enter__, after_in_parent=release, after_in_child=release)


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        """A cached property with no lock, as in Python 3.12. That of 3.11 has one per class."""

        def __init__(self, compute):
            self._compute, self.__doc__ = compute, compute.__doc__

        def __set_name__(self, owner, name):
            self._name = name

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return instance.__dict__.setdefault(self._name, self._compute(instance))
