"""Refuses type promotion of FP8 while tracing. In eager the kernels do, but tracing runs none."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stridewise.dtypes import FLOAT8_FORMATS
from stridewise.errors import PromotionError
from stridewise.torch_private import leaves_of

MAY_MIX_TYPES = frozenset(
    {
        *("to", "type_as", "copy", "fill", "masked_fill", "index_fill"),
        *("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"),
        *("view_as", "reshape_as", "expand_as", "resize_as", "_scaled_mm", "_scaled_mm_v2"),
    }
)
"""The ops that are casts, take only a shape from an operand, or are made for mixed variants."""

ADVICE = "Cast the FP8 tensor first, as in x.to(torch.float32)."
TORCH_FLOAT8: tuple[torch.dtype, ...] = tuple(getattr(torch, x.name) for x in FLOAT8_FORMATS)


class PromotionErrorMode(TorchFunctionMode):
    """Raises a `PromotionError` that names both types, where PyTorch's may name neither."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        # PyTorch would refuse an in-place op only later, during functionalization.
        if name.endswith("_") and name[0] != "_" and (problem := _mixture(name, (args, kwargs))):
            raise PromotionError(problem)
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, AssertionError, TypeError) as error:
            if problem := _mixture(name, (args, kwargs)):
                raise PromotionError(f"{problem} PyTorch says: {error}") from error
            raise


def _mixture(name: str, arguments: Any) -> str | None:
    floats = {x.dtype for x in leaves_of(torch.Tensor, arguments) if x.is_floating_point()}
    if len(floats) < 2 or floats.isdisjoint(TORCH_FLOAT8) or name.rstrip("_") in MAY_MIX_TYPES:
        return None
    mixed = " and ".join(sorted(str(x).removeprefix("torch.") for x in floats))
    return f"{name} would promote to mix {mixed}. {ADVICE}"
