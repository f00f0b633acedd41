"""The strides and aliasing of a call's tensors, for programs whose results depend on them.

A program is compiled for separate, contiguous arguments, and others are copied into that form.
The copy changes a result only if the program reads strides, or writes an argument that another
overlaps. Such arguments are passed as views of flat storages, to a variant captured for them.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from stridewise.dtypes import Array
from stridewise.errors import InputError
from stridewise.runtime.tensors import footprint, is_on_gpu
from stridewise.signature import IdenticalPairs, LayoutDependence, StorageView


class _Extent(NamedTuple):
    """The bytes that a program may reach through the argument at `position`."""

    low: int
    high: int
    position: int
    array: Array


def storage_views(
    tensors: Sequence[Any], written: Sequence[int], dependence: LayoutDependence
) -> tuple[tuple[StorageView, ...], list[Array]]:
    """The placement of each tensor that needs one, and the storages that those refer to."""
    arrays = [footprint(tensor) for tensor in tensors]
    reached = map(_whole_storage, tensors) if dependence is LayoutDependence.STORAGE else arrays
    views: list[StorageView] = []
    storages: list[Array] = []
    for group in _overlapping((i, x) for i, x in enumerate(reached) if arrays[i].size):
        members = {extent.position: arrays[extent.position] for extent in group}
        is_odd = dependence and any(
            not members[x.position].flags.c_contiguous or members[x.position].size != x.array.size
            for x in group
        )
        if is_odd or (len(group) > 1 and find_clash(members, written)):
            if any(is_on_gpu(tensors[position]) for position in members):
                raise InputError(
                    "The model depends on how its arguments lie in memory, and these overlap or "
                    "are views. On a GPU, pass contiguous copies."
                )
            storage = _flat(group)
            views += [_within(storage, len(storages), *pair) for pair in members.items()]
            storages.append(storage)
    return tuple(views), storages


def identical_pairs(tensors: Sequence[Any]) -> IdenticalPairs:
    first: dict[int, int] = {}
    return tuple((i, j) for i, x in enumerate(tensors) if (j := first.setdefault(id(x), i)) != i)


def find_clash(arrays: Mapping[int, Array], written: Collection[int]) -> tuple[int, int] | None:
    """The position of an array that is written, and of another that shares memory with it."""
    for group in _overlapping(arrays.items()):
        for target, other in itertools.permutations(group, 2):
            if target.position in written and np.shares_memory(target.array, other.array):
                return target.position, other.position
    return None


def _whole_storage(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray | np.generic):
        return footprint(tensor)
    return footprint(tensor.new_empty(0).set_(tensor.untyped_storage()))


def _overlapping(arrays: Iterable[tuple[int, Array]]) -> list[list[_Extent]]:
    """Groups that overlap, each sorted by address. Addresses do not decide the groups' order."""
    groups: list[list[_Extent]] = []
    for extent in sorted(_Extent(*byte_bounds(array), i, array) for i, array in arrays):
        if not groups or extent.low >= max(other.high for other in groups[-1]):
            groups.append([])
        groups[-1].append(extent)
    return sorted(groups, key=lambda group: min(extent.position for extent in group))


def _flat(group: Sequence[_Extent]) -> Array:
    first = group[0].array
    count = (max(extent.high for extent in group) - group[0].low) // first.itemsize
    raw = first.view(f"V{first.itemsize}")
    return np.lib.stride_tricks.as_strided(raw, (count,), (first.itemsize,)).view(first.dtype)


def _within(storage: Array, number: int, position: int, array: Array) -> StorageView:
    distances = (array.ctypes.data - storage.ctypes.data, *array.strides)
    if array.dtype != storage.dtype or any(x < 0 or x % array.itemsize for x in distances):
        raise InputError(
            "The model depends on how its arguments lie in memory, and these share it under "
            "different dtypes, or run through it backward. Pass a copy."
        )
    offset, *strides = (x // array.itemsize for x in distances)
    return StorageView(position, number, offset, tuple(strides))
