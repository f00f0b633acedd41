"""What a call does to the caller's objects, once its results are there."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.coords import Chain, Var
from stridewise.coords.arrays import view
from stridewise.dtypes import Array
from stridewise.runtime.gpu.tensors import strided_view
from stridewise.runtime.tensors import Framework, is_on_gpu, to_array, to_host, torch_framework


def overwrite(target: Any, value: Any) -> None:
    if isinstance(target, np.ndarray):
        if value is not target:
            target[...] = to_host(value)
    elif value is target:  # It was updated in place, which autograd must hear of.
        sys.modules["torch"].autograd.graph.increment_version(target)
    else:
        source = value if is_on_gpu(value) else torch_framework().from_array(to_array(value))
        target.detach().copy_(source)


def alias(
    source: Any, chain: Chain, copy: Any, sizes: Mapping[Var, int], framework: Framework
) -> Any:
    """The view of `source` that has the values of `copy`."""
    if is_on_gpu(source):
        if source.dtype != copy.dtype:
            source = source.view(-1).view(copy.dtype)
        return strided_view(source, chain, sizes, otherwise=copy) if chain.maps else source
    if not chain.maps and source.dtype == copy.dtype and source.ndim == len(chain.source):
        return source
    array, dtype = to_array(source), to_array(copy).dtype
    if array.dtype != dtype or array.ndim != len(chain.source):  # The chain starts from its memory.
        array = array.reshape(-1).view(dtype)
    shown = view(array, chain, sizes=sizes)
    if shown.size and not np.may_share_memory(shown, array):
        shown = _by_offsets(array, chain, sizes, otherwise=shown)
    return framework.from_array(shown)


def _by_offsets(array: Array, chain: Chain, sizes: Mapping[Var, int], otherwise: Array) -> Array:
    """A strided view for a chain whose steps are not all strided, such as a diagonal's."""

    def offsets(shape: Sequence[int], strides: Sequence[int]) -> Any:
        return sum(i * step for i, step in zip(np.indices(shape, sparse=True), strides))

    places = view(np.arange(array.size).reshape(array.shape), chain, sizes=sizes)
    found = offsets(array.shape, array.strides).ravel()[places]
    strides = [
        int(np.diff(found, axis=i).flat[0]) if n > 1 else 0 for i, n in enumerate(found.shape)
    ]
    if not np.array_equal(found, found.flat[0] + offsets(found.shape, strides)):
        return otherwise
    corner: tuple[Any, ...] = (
        *(slice(i, None) for i in np.unravel_index(places.flat[0], array.shape)),
        ...,
    )
    start = array[corner].view(f"V{array.itemsize}")
    return np.lib.stride_tricks.as_strided(start, found.shape, strides).view(array.dtype)


def like(old: Any, new: Any) -> Any:
    """`new` as the same kind of thing as `old`: an array, or a tensor on its device."""
    if isinstance(old, np.ndarray):
        return to_host(new)
    tensor = torch_framework().from_array(new) if isinstance(new, np.ndarray) else new
    return tensor.to(old.device)


def refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(items, dict):
        container.update(items)
    else:
        container.extend(items)
