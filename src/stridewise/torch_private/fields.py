"""Where CPython and PyTorch keep the fields that some of their getters read.

Each offset is found by searching a sample object for a value that it is known to hold. Where the
search fails, as for a dict's version from Python 3.12 on, the getter has no known fields.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stridewise.torch_private import (
    dict_version,
    disable_dispatch_modes,
    is_copy_on_write,
    storage_id,
)

WORD = 8
_INLINE_DIMS = 5
"""A `TensorImpl` with more dimensions keeps its sizes and strides in another allocation."""
_HAS_DICT_BEFORE_IT = 1 << 4  # CPython's `Py_TPFLAGS_MANAGED_DICT`.

dtype_of = attrgetter("dtype")
LAYOUT_GETTERS = Tensor.untyped_storage, Tensor.size, Tensor.stride, dtype_of, Tensor.is_neg


def dict_address(x: Any) -> int:
    return id(vars(x))


class Fields(NamedTuple):
    """The addresses of words, one of which changes whenever a getter's result does."""

    own: Sequence[int]
    """Those in the object itself."""
    behind: Sequence[int] = ()
    """Those that it points to. They may have been freed once `own` has changed."""


class _TensorOffsets(NamedTuple):
    impl: int
    layout: range
    data_pointer: range


def fields_of(getter: Callable[[Any], Any], x: Any) -> Fields | None:
    """The fields that `getter` reads for `x`. Those of its storage need that to be kept alive."""
    if getter is type:
        return Fields([id(x) + object.__basicsize__ - WORD])
    if getter is dict_address and type(x).__flags__ & _HAS_DICT_BEFORE_IT:
        slot = id(x) - 3 * WORD
        return Fields([slot]) if ctypes.c_uint64.from_address(slot).value == id(vars(x)) else None
    if getter in (len, dict_version):
        offset = _dict_offset(getter) if isinstance(x, dict) else None
        return Fields([id(x) + offset]) if offset else None
    if not (isinstance(x, Tensor) and x.dim() <= _INLINE_DIMS and (offsets := _tensor_offsets())):
        return None
    if getter is is_copy_on_write:
        return Fields([id(x) + offsets.impl], [storage_id(x) + i for i in offsets.data_pointer])
    if getter in (*LAYOUT_GETTERS, Tensor.storage_offset):
        return Fields([id(x) + offsets.impl], [x._cdata + i for i in offsets.layout])
    return None


def _find(value: int, address: int, size: int) -> int | None:
    words = [*(ctypes.c_uint64 * (size // WORD)).from_address(address)]
    return WORD * words.index(value) if value in words else None


@functools.cache
def _dict_offset(getter: Callable[[Any], int]) -> int | None:
    sample = dict.fromkeys(range(77))
    return _find(getter(sample), id(sample), dict.__basicsize__)


@functools.cache
def _tensor_offsets() -> _TensorOffsets | None:
    with disable_dispatch_modes():
        sample = torch.empty(4096, device="cpu").as_strided(
            (2, 3, 4, 6, 7), (97, 71, 43, 13, 11), 19
        )
    impl = _find(sample._cdata, id(sample), Tensor.__basicsize__)
    known = storage_id(sample), *sample.shape, *sample.stride(), sample.storage_offset()
    known += (torch._C._dispatch_keys(sample).raw_repr(),)  # The dtype lies just before these.
    layout = [x for value in known if (x := _find(int(value), sample._cdata, 22 * WORD))]
    data = _find(sample.untyped_storage().data_ptr(), storage_id(sample), 6 * WORD)
    if not (impl and data and len(layout) == len(known)):
        return None
    # The data's address is followed by its deleter, which is what marks it as copy-on-write.
    return _TensorOffsets(
        impl, range(min(layout), max(layout) + WORD, WORD), range(data, data + 3 * WORD, WORD)
    )
