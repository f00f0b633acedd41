"""Guards on the strides, aliasing and order of arguments, for programs that depend on them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

from stridewise.errors import InputError

IdenticalPairs: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of an argument's position and that of an earlier argument that is the same object."""


class LayoutDependence(enum.IntEnum):
    """How much of its arguments' memory layout affects a program's results."""

    NONE = 0
    STRIDES = 1
    STORAGE = 2  # The storage offset too, and the elements around a view.


class StorageView(NamedTuple):
    """The input at `position` as a view of a storage, counted in elements."""

    position: int
    storage: int
    offset: int
    strides: tuple[int, ...]


def _cannot_recapture(args: Any, kwargs: Any) -> NoReturn:
    raise InputError(
        "The model depends on how its arguments lie in memory or on their order, and these "
        "overlap, or have other strides or another order than its examples. A saved model cannot "
        "be captured again: pass arguments as the examples were, which usually means separate, "
        "contiguous copies."
    )


class LayoutGuard(NamedTuple):
    """The layout that a program is specialized on. Its last inputs are the storages of `views`."""

    dependence: LayoutDependence
    written: tuple[int, ...]
    """The positions of the arguments that the program writes to."""
    views: tuple[StorageView, ...]
    """The arguments that were captured as views of a storage, since they overlap or are strided."""
    identical: IdenticalPairs | None = None
    """The arguments that were one object at capture, or None if that makes no difference."""
    depends_on_order: bool = False
    """Whether the order of a dict's keys, or of keyword arguments, affects the results."""
    recapture: Callable[[tuple[Any, ...], Mapping[str, Any]], Any] = _cannot_recapture
    """Captures the program again, for a call that fails this guard."""
