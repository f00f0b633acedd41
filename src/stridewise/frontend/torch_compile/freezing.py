"""The backend's `freeze` option: weights become constants of a graph, and state does not.

A graph cannot tell weights from state, since another graph may do the writing. So a tensor is
frozen until it is seen to change. It is then "thawed": it becomes an argument again.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from stridewise.frontend.torch_compile.aot import Run
from stridewise.torch_private import version_of

_readers: Any = WeakIdKeyDictionary()
"""For each frozen storage: the graphs that hold a copy of it, and its positions in each."""


def note_writes(tensors: Iterable[torch.Tensor]) -> None:
    """Thaw `tensors` in every graph that has frozen them, since they are about to be written."""
    if not _readers:  # This runs at every call, and usually nothing is frozen.
        return
    for tensor in tensors:
        for graph, positions in _readers.pop(tensor.untyped_storage(), {}).items():
            graph.thaw(positions)


@dataclass(frozen=True)
class _Snapshot:
    run: Run
    frozen: frozenset[int]
    versions: Mapping[int, tuple[int, int]]
    """The version of each frozen buffer, since code outside any graph may write to it too."""
    watchers: list[weakref.ref[torch.Tensor]]


class Frozen:
    """A graph with one build for each set of weights, since Dynamo shares it between modules."""

    def __init__(
        self, compile_with: Callable[[Mapping[int, torch.Tensor]], Run], weights: Iterable[int]
    ) -> None:
        self._compile_with, self._weights = compile_with, frozenset(weights)
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}
        self._lost: dict[int, bool] = {}
        """The positions of frozen tensors freed since the last build, with True for a buffer."""

    def __call__(self, arguments: list[Any]) -> list[Any]:
        snapshot = self._snapshots.get(self._key(arguments)) or self._take(arguments)
        if written := [i for i, n in snapshot.versions.items() if _version(arguments[i]) != n]:
            self.thaw(written)
            return self(arguments)
        return snapshot.run([x for i, x in enumerate(arguments) if i not in snapshot.frozen])

    def thaw(self, positions: Iterable[int]) -> None:
        if state := self._weights.intersection(positions):
            self._weights -= state
            self._snapshots.clear()

    def _key(self, arguments: list[Any]) -> tuple[int, ...]:
        return tuple(id(arguments[i]) for i in self._weights)

    def _take(self, arguments: list[Any]) -> _Snapshot:
        lost, self._lost = self._lost, {}
        if all(lost.values()):  # No parameter was freed, so those buffers were reassigned.
            self.thaw(lost)
        # A tensor that was made in inference mode has no version to watch.
        self.thaw(
            i for i in self._weights if _is_buffer(arguments[i]) and arguments[i].is_inference()
        )
        key, frozen = self._key(arguments), {i: arguments[i] for i in self._weights}

        def watcher(position: int, is_buffer: bool) -> Callable[[Any], None]:
            def forget(_: Any) -> None:
                self._snapshots.pop(key, None)
                self._lost[position] = is_buffer

            return forget

        for i, x in frozen.items():
            graphs = _readers.setdefault(x.untyped_storage(), weakref.WeakKeyDictionary())
            graphs.setdefault(self, set()).add(i)
        versions = {i: _version(x) for i, x in frozen.items() if _is_buffer(x)}
        watchers = [weakref.ref(x, watcher(i, _is_buffer(x))) for i, x in frozen.items()]
        snapshot = _Snapshot(self._compile_with(frozen), frozenset(frozen), versions, watchers)
        self._snapshots[key] = snapshot
        return snapshot


def _is_buffer(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, torch.nn.Parameter)


def _version(tensor: torch.Tensor) -> tuple[int, int]:
    return version_of(tensor), tensor.data_ptr()  # Assigning to `.data` changes only the address.
