"""Detects a write to a weight by any route, without reading the weights at every call.

A write through `.data` or NumPy bumps no version counter. But PyTorch can mark a storage as
copy-on-write, and clears the mark whenever it hands out a pointer that could write. With no second
owner nothing is copied, so the mark is a dirty bit that all aliases of a weight share. A storage
that has lost the mark is compared by checksum, since it may only have been read.
"""

from __future__ import annotations

import ctypes
import weakref
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, filterfalse
from typing import Any

import torch
from torch import Tensor

from stridewise.hf.guards import Guard, GuardSet, Probe
from stridewise.torch_private import (
    has_storage,
    is_autograd_view,
    is_copy_on_write,
    lazy_clone,
    storage_address,
    storage_use_count,
    use_count,
    version_of,
)
from stridewise.torch_private.fields import LAYOUT_GETTERS

is_marked = is_copy_on_write


def mark(tensor: Tensor) -> bool:
    """Mark the storage copy-on-write. False if that fails, as for memory that is not PyTorch's."""
    try:
        lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def layout_guards(tensor: Tensor) -> list[Guard]:
    """Guards on how `tensor` views its storage, which assigning to `.data` changes."""
    probes: list[Probe] = [*LAYOUT_GETTERS]
    if tensor.nbytes != tensor.untyped_storage().nbytes():
        probes.append(Tensor.storage_offset)
    return [Guard.of(probe, tensor) for probe in probes]


def aliases(tensor: Tensor, owners: int = 1) -> int:
    """The number of references to its storage besides `owners` tensors, NumPy arrays included."""
    storage = tensor.untyped_storage()
    others = storage_use_count(storage) - 1 - owners
    # DLPack references the tensor itself, but refuses a tensor that requires a gradient.
    return others if tensor.requires_grad else others + _references(tensor)


def _references(tensor: Any) -> int:
    """The number of references to the tensor itself from outside Python."""
    return int(use_count(tensor)) - 1


def _autograd_views(tensor: Tensor) -> int:
    """The number of aliases that autograd holds, as in the graph of a result that was kept."""
    return _references(tensor) if tensor.requires_grad else int(is_autograd_view(tensor))


def mark_weights(model: torch.nn.Module) -> None:
    """Mark the weights early: only an alias that is made after the mark is known to clear it."""
    tensors = [*model.parameters(), *model.buffers()]
    for tensor in filter(_is_dense, tensors):
        state = _StorageState.of(tensor)
        if state.checksum is None:
            state.may_move = getattr(tensor, "_is_hf_initialized", False)
    WeightGuard(dict(enumerate(tensors)))


@dataclass
class _StorageState:
    """What is known of a storage. All models that use it share this, as they do its mark."""

    checksum: int | None = None
    is_exposed: bool = False
    """Whether someone may hold a pointer that can write, in which case the mark proves nothing."""
    may_move: bool = False
    """Whether `transformers` mapped it from a checkpoint, so a markable copy may replace it."""

    @staticmethod
    def of(tensor: Tensor) -> _StorageState:
        return _states.setdefault(tensor.untyped_storage(), _StorageState())


_states: weakref.WeakKeyDictionary[Any, _StorageState] = weakref.WeakKeyDictionary()
_writes = 0
"""Counts the writes found. A check of one model restores marks that other models then rely on."""


def _checksum(tensor: Tensor, owners: int, is_trusted: bool) -> int:
    """The checksum of the storage, which is marked again unless a write could then go unnoticed."""
    global _writes
    state, storage = _StorageState.of(tensor), tensor.untyped_storage()
    if state.checksum is not None and is_marked(tensor):
        return state.checksum
    checksum = zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage_address(tensor)))
    if not (holders := aliases(tensor, owners)):
        state.is_exposed = False
    elif state.checksum is None:  # A storage that NumPy has seen is not resizable.
        state.is_exposed = holders > _autograd_views(tensor) or not storage.resizable()
    elif not is_trusted:
        state.is_exposed = True
    _writes += state.checksum not in (None, checksum)
    state.checksum = checksum
    if state.is_exposed or storage.is_shared() or mark(tensor):
        return checksum
    if state.may_move and not aliases(tensor):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.data.clone()
        return _checksum(tensor, 1, is_trusted)
    return checksum


def known_checksum(tensor: Tensor) -> int | None:
    """The checksum of the tensor's storage, if its mark shows that nothing has written to it."""
    return _StorageState.of(tensor).checksum if _has_mark(tensor) else None


def _is_dense(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    has_bytes = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    return has_bytes and not is_wrapper and has_storage(tensor)


def _has_mark(tensor: Tensor) -> bool:
    return _is_dense(tensor) and is_marked(tensor)


def _value(tensor: Tensor, owners: Counter[Any], is_trusted: bool) -> tuple[Any, ...]:
    if not _is_dense(tensor):  # Its bytes cannot be read, so rely on the version counter.
        return tensor.device, tensor.dtype, None if tensor.is_inference() else version_of(tensor)
    checksum = _checksum(tensor, owners.get(tensor.untyped_storage(), 1), is_trusted)
    place = tensor.storage_offset(), tensor.size(), tensor.stride()
    return checksum, tensor.dtype, tensor.is_neg(), place


class WeightGuard:
    """Tells which of some tensors have changed their values since the last check."""

    def __init__(self, tensors: Mapping[Any, Tensor]) -> None:
        self._values: dict[Hashable, Any] = {}
        self._check_all(tensors, is_trusted=False)

    @property
    def unmarked_bytes(self) -> int:
        """The size of the tensors that have no mark, and so are read at every check."""
        return sum(x.nbytes for x in self._unmarked if _is_dense(x))

    def written(self, tensors: Mapping[Any, Tensor], is_trusted: bool = False) -> set[Hashable]:
        """The keys of the tensors whose values have changed since the last check.

        Args:
            tensors: The same mapping as before, unless a tensor has been replaced.
            is_trusted: Only the compiler has used them since, and it keeps no pointer.
        """
        if tensors is not self._tensors or self._writes != _writes or not self._layouts.hold():
            return self._check_all(tensors, is_trusted)
        cleared = [] if self._marks.hold() else [*filterfalse(is_marked, self._marked)]
        if not cleared and not self._unmarked:
            return set()
        written = self._check(cleared + self._unmarked, is_trusted)
        if not all(map(is_marked, cleared)) or any(map(_has_mark, self._unmarked)):
            self._arm()
        return written

    def _check_all(self, tensors: Mapping[Any, Tensor], is_trusted: bool) -> set[Hashable]:
        self._tensors = tensors
        self._keys: dict[Tensor, list[Hashable]] = {}
        for key, tensor in tensors.items():
            self._keys.setdefault(tensor, []).append(key)
        self._owners = Counter(x.untyped_storage() for x in self._keys if _is_dense(x))
        written = self._check(self._keys, is_trusted)
        self._arm()
        return written

    def _check(self, tensors: Iterable[Tensor], is_trusted: bool) -> set[Hashable]:
        values: dict[Hashable, Any] = {}
        for tensor in tensors:
            values |= dict.fromkeys(self._keys[tensor], _value(tensor, self._owners, is_trusted))
        written = {key for key, value in values.items() if value != self._values.get(key)}
        self._values |= values
        self._writes = _writes
        return written

    def _arm(self) -> None:
        self._marked = [*filter(_has_mark, self._keys)]
        self._marks = GuardSet(Guard(is_marked, x, True) for x in self._marked)
        self._unmarked = [*filterfalse(_has_mark, self._keys)]
        dense = filter(_is_dense, self._keys)
        self._layouts = GuardSet(chain.from_iterable(map(layout_guards, dense)))
