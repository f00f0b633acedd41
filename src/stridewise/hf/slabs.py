"""Running a layer in PyTorch with no f32 copy of its whole matrix, as a build's checks do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from stridewise.hf.codes import Codes
from stridewise.torch_private import pytree

_FEWEST_WEIGHTS = 1 << 22
"""A smaller matrix is widened whole, so that its copy can serve several runs."""
_SLAB = 1 << 19
"""About this many weights are widened at a time, so that they are multiplied from the cache."""
_METADATA = {getattr(torch.Tensor, x).__get__ for x in ("device", "dtype", "ndim", "shape")}


def is_large_matrix(source: Codes) -> bool:
    return source.has_rows and source.shape.numel() >= _FEWEST_WEIGHTS


class InSlabs(torch.Tensor):
    """Stands for a stored matrix. `linear` and `embedding` widen some rows of it at a time."""

    source: Codes
    whole: Callable[[], torch.Tensor]
    """Gives the f32 copy that any other op reads."""

    @staticmethod
    def of(source: Codes, whole: Callable[[], torch.Tensor]) -> InSlabs:
        # An op that bypassed `__torch_function__` would give NaN, which no check can miss.
        blank = torch.tensor(torch.nan, dtype=torch.float32).expand(source.shape)
        matrix = blank.as_subclass(InSlabs)
        matrix.source, matrix.whole = source, whole
        return matrix

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        match args, kwargs or {}:
            case (x, InSlabs() as matrix, bias), {} if func is functional.linear:
                return _linear(x, matrix.source, bias)
            case (ids, InSlabs() as table), {"max_norm": None} if (
                func is functional.embedding and ids.numel()
            ):
                distinct, places = ids.unique(return_inverse=True)
                return functional.embedding(places, table.source.rows(distinct))
        args, kwargs = pytree.tree_map_only(InSlabs, lambda x: x.whole(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _linear(x: torch.Tensor, matrix: Codes, bias: torch.Tensor | None) -> torch.Tensor:
    height, width = matrix.shape
    step = max(_SLAB // width, 1)
    # Results that were kept apart would pin each slab's memory in the heap.
    result = functional.linear(x, matrix.rows(slice(1))).new_empty(*x.shape[:-1], height)
    for at in (slice(start, start + step) for start in range(0, height, step)):
        result[..., at] = functional.linear(x, matrix.rows(at), None if bias is None else bias[at])
    return result
