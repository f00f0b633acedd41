"""What stands in for the classes of a model's arguments and results, which a file cannot hold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self


class Record(dict[Any, Any]):
    """A mapping whose entries can also be read as attributes, and by position."""

    def __getattribute__(self, name: str) -> Any:
        # Entries come before methods: `torch.max` returns one called `values`.
        if name in self and not name.startswith("__"):
            return self[name]
        return super().__getattribute__(name)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return tuple(dict.values(self))[key]
        return super().__getitem__(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (list(dict.items(self)),)


class Fields(tuple[Any, ...]):
    """A named tuple. Like a `Record`, it can be indexed by a name too."""

    _fields: tuple[str, ...]

    def __new__(cls, names: Sequence[str], items: Iterable[Any]) -> Self:
        fields = super().__new__(cls, items)
        fields._fields = tuple(names)
        vars(fields).update(zip(names, fields))
        return fields

    def __getitem__(self, key: Any) -> Any:
        return self._asdict()[key] if isinstance(key, str) else super().__getitem__(key)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self))

    def __reduce__(self) -> tuple[Any, ...]:
        return Fields, (self._fields, tuple(self))


def joined(keys: Sequence[Any], items: Iterable[Any]) -> Record:
    return Record(zip(keys, items))


def entries(keys: Sequence[Any], given: Any) -> Sequence[Any] | None:
    """The entries for `keys` of a mapping, a sequence or an object, or None if it has others."""
    if isinstance(given, tuple | list):
        return given
    if isinstance(given, Mapping):
        return [given[key] for key in keys] if set(given) == set(keys) else None
    present = {name for name, x in getattr(given, "__dict__", {}).items() if x is not None}
    if present <= set(keys) and all(isinstance(key, str) and hasattr(given, key) for key in keys):
        return [getattr(given, key) for key in keys]
    return None
