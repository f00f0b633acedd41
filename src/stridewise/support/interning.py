"""Hash-consing, so that equal expressions are one object and comparing them never walks a graph."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from typing import Any, TypeVar, dataclass_transform

from stridewise.support import forking

T = TypeVar("T")

_instances: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()


@forking.in_child
def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


@dataclass_transform(frozen_default=True, eq_default=False)
class _Interning(type):
    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)  # type: ignore[arg-type]

    def __call__(cls: type[T], *fields: Any) -> T:
        key = (cls, *fields)
        instance: T | None = _instances.get(key)
        if instance is None:
            with _lock:
                instance = _instances.setdefault(key, type.__call__(cls, *fields))
        return instance


class Interned(metaclass=_Interning):
    """A frozen dataclass with one instance for each tuple of fields, given by position."""

    @property
    def fields(self) -> tuple[Any, ...]:
        names: tuple[str, ...] = self.__match_args__
        return tuple(getattr(self, name) for name in names)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.fields))})"
