"""A module: named entry points over one store of weights and one state."""

from __future__ import annotations

import io
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any

from stridewise.errors import InputError
from stridewise.runtime.gpu.arrays import unwrapped
from stridewise.saving.compiled import Compiled, live_fields
from stridewise.saving.model_file import file_name, read_bytes, write_entries
from stridewise.signature import State
from stridewise.support.files import replacing


class Module:
    """Several compiled methods of one model. Each is an attribute, and is a `Compiled`."""

    entries: Mapping[str, Compiled] = types.MappingProxyType({})
    """The entry points by name."""

    def __init__(self, entries: Mapping[str, Compiled]) -> None:
        vars(self).update(entries, entries=types.MappingProxyType(dict(entries)))

    def __getattr__(self, name: str) -> Compiled:
        raise AttributeError(f"The module has no {name!r}. Its entry points are {[*self.entries]}.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    @property
    def state(self) -> Mapping[str, Any]:
        """The tensors that the entry points read and update, by name."""
        state = (x for entry in self.entries.values() for x in entry.signature.state)
        return _Tensors({x.name: x for x in state})

    @property
    def threads(self) -> int:
        """The most threads that a call may use. Setting it sets that of each entry point."""
        return max(entry.threads for entry in self.entries.values())

    @threads.setter
    def threads(self, threads: int | None) -> None:
        for entry in self.entries.values():
            entry.threads = threads

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the module to one file for `stridewise.load`: completely, or not at all."""
        if (name := file_name(path)).lower().endswith(".tosa"):
            raise InputError("A TOSA file holds one function. Save an entry point of the module.")
        with replacing(name) as file:
            write_entries({name: x.compilation for name, x in self.entries.items()}, file)

    def __reduce__(self) -> tuple[Any, ...]:
        file, entries = io.BytesIO(), self.entries.items()
        write_entries({name: x.compilation for name, x in entries}, file)
        live = {name: live_fields(x.portable.signature) for name, x in entries}
        return _unpickled, (file.getvalue(), live, {name: x.fixed_threads for name, x in entries})


class _Tensors(Mapping[str, Any]):
    """A module's state. Only a tensor that is asked for is brought back from a GPU."""

    def __init__(self, state: Mapping[str, State]) -> None:
        self._state = state

    def __getitem__(self, name: str) -> Any:
        return unwrapped(self._state[name].tensor)

    def __contains__(self, name: object) -> bool:
        return name in self._state

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __repr__(self) -> str:
        return repr(dict(self))


def _unpickled(content: bytes, live: Any, threads: Mapping[str, int | None]) -> Module:
    entries = read_bytes(content, live).entries.items()
    return Module({name: Compiled(x, threads[name]) for name, x in entries})
