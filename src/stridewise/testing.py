"""Helpers for tests that run over dtypes and targets. FP8 takes part only where it is asked for."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from stridewise.errors import InputError
from stridewise.frontend.promotion import TORCH_FLOAT8

__all__ = ["float8_dtypes", "float_math_dtypes", "instantiate", "make_tensor"]

float8_dtypes = TORCH_FLOAT8
"""The four FP8 dtypes. They are for storage and matmuls, and have little other arithmetic."""

float_math_dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
"""The floating-point dtypes other than FP8."""

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_LIMIT = 9


def make_tensor(
    shape: int | Sequence[int],
    *,
    dtype: torch.dtype = torch.float32,
    low: float | None = None,
    high: float | None = None,
    requires_grad: bool = False,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """Uniform random values that are finite and lie in `[low, high)`, also after rounding.

    The range is -9 to 9 by default, and is cut to what `dtype` can hold.
    """
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if low is None:
        low = -_LIMIT if high is None or high > -_LIMIT else high - 2 * _LIMIT
    if high is None:
        high = _LIMIT if low < _LIMIT else low + 2 * _LIMIT
    ends = _ends(dtype, low, high) if low < high else None
    if not ends or ends[0] > ends[1]:
        raise InputError(f"{dtype} has no finite value from {low} up to {high}. Widen the range.")
    least, greatest = ends
    if not dtype.is_floating_point:
        # The limit of `randint` must fit an i64 itself.
        limit = min(int(greatest) + 1, torch.iinfo(torch.int64).max)
        values = torch.randint(int(least), limit, shape, generator=generator)
    else:
        mix = torch.rand(shape, dtype=torch.float64, generator=generator)
        values = (least * (1 - mix) + greatest * mix).clamp(least, greatest)
    return values.to(dtype).requires_grad_(requires_grad)


def _ends(dtype: torch.dtype, low: float, high: float) -> tuple[float, float]:
    """The least and the greatest value of `dtype` in `[low, high)`."""
    if not dtype.is_floating_point:
        least, greatest = (
            (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        low, high = (min(max(x, least), greatest + 1) for x in (low, high))
        return math.ceil(low), math.ceil(high) - 1
    if dtype.itemsize == 1:
        values = torch.arange(256, dtype=torch.uint8).view(dtype).tolist()
        inside = [x for x in values if low <= x < high and math.isfinite(x)]
        return min(inside, default=math.inf), max(inside, default=-math.inf)
    most = torch.finfo(dtype).max
    first, last = (torch.tensor(min(max(x, -most), most), dtype=dtype) for x in (low, high))
    up = torch.tensor(math.inf, dtype=dtype)
    first = first.nextafter(up) if first.item() < low else first
    last = last.nextafter(-up) if last.item() >= high else last
    return first.item(), last.item()


def instantiate(
    test: Callable[..., Any] | None = None,
    /,
    *,
    dtypes: Iterable[torch.dtype] | None = None,
    targets: Iterable[str] | None = None,
) -> Any:
    """Parametrize a pytest test over its arguments `dtype` and `target`, whichever it has.

    Args:
        dtypes: By default bool, the integers and `float_math_dtypes`. List FP8 to get it.
        targets: Names for `stridewise.compile`. By default only "cpu".
    """
    import pytest  # Only this function needs it.

    chosen = {"dtype": dtypes, "target": targets}
    given = {name: tuple(values) for name, values in chosen.items() if values is not None}
    defaults = {"dtype": (torch.bool, *_INTEGERS, *float_math_dtypes), "target": ("cpu",)}

    def parametrized(test: Callable[..., Any]) -> Any:
        taken = inspect.signature(test).parameters.keys()
        if missing := given.keys() - taken:
            raise InputError(f"{test.__name__} needs an argument named '{min(missing)}'.")
        for name, values in (defaults | given).items():
            if not values or (name == "target" and isinstance(targets, str)):
                raise InputError(f"{name}s must be a list of at least one {name}.")
            if name in taken:
                ids = [str(x).removeprefix("torch.") for x in values]
                test = pytest.mark.parametrize(name, values, ids=ids)(test)
        return test

    return parametrized(test) if test else parametrized
