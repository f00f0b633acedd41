"""What a call does to the caller's objects, once its results are there."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stridewise import coords
from stridewise.coords import Chain, Shape, Var
from stridewise.coords.arrays import concrete, view
from stridewise.dtypes import Array
from stridewise.runtime.gpu.arrays import DeviceArray, unwrapped
from stridewise.runtime.sizing import CACHED_SHAPES
from stridewise.runtime.tensors import (
    NUMPY,
    Framework,
    is_on_gpu,
    to_array,
    to_host,
    torch_framework,
)


def overwrite(target: Any, value: Any) -> None:
    if isinstance(target, np.ndarray | DeviceArray):
        if value is not target:
            unwrapped(target)[...] = to_host(value)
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
        return _strided_view(source, chain, sizes, otherwise=copy) if chain.maps else source
    if is_on_gpu(copy):  # The view stays on the host with its source, and needs only the dtype.
        copy, framework = copy.new_empty(0).cpu(), torch_framework()
    if source.dtype == copy.dtype and source.ndim == len(chain.source):
        if not chain.maps:
            return source
        if framework is not NUMPY and (shown := _strided_view(source, chain, sizes)) is not None:
            return shown
    array, dtype = to_array(source), to_array(copy).dtype
    if array.dtype != dtype or array.ndim != len(chain.source):  # The chain starts from its memory.
        array = array.reshape(-1).view(dtype)
    shown = view(array, chain, sizes=sizes)
    if shown.size and not np.may_share_memory(shown, array):
        shown = _by_offsets(array, chain, sizes, otherwise=shown)
    return framework.from_array(shown)


def _strided_view(
    tensor: Any, chain: Chain, sizes: Mapping[Var, int], otherwise: Any = None
) -> Any:
    """The view of a torch tensor that `chain` describes, if strides can express it."""
    if not (geometry := _geometry(chain, tensor.stride(), tuple(sizes.items()))):
        return otherwise
    shape, strides, start = geometry
    return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + start)


@functools.lru_cache(maxsize=CACHED_SHAPES)
def _geometry(
    chain: Chain, steps: tuple[int, ...], sizes: tuple[tuple[Var, int], ...]
) -> tuple[Shape, Shape, int] | None:
    """The shape, the strides and the offset of a view, for a source with the strides `steps`."""
    shape = concrete(chain.shape, dict(sizes))
    dims = [coords.axis(max(size, 1)) for size in shape]
    at, checks = chain.apply(dims)
    offset = coords.substitute(sum(x * step for x, step in zip(at, steps)), dict(sizes))
    strides = [x for dim in dims if isinstance(x := coords.stride(offset, dim), int) and x >= 0]
    if checks or 0 in shape or len(strides) < len(dims):
        return None
    return shape, tuple(strides), coords.evaluate(offset, dict.fromkeys(dims, 0))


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
