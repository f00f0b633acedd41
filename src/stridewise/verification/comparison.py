"""How far a compiled tensor is from the reference's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stridewise import dtypes
from stridewise.dtypes import Array, DType
from stridewise.ir.program import Origin


@dataclass(frozen=True)
class Comparison:
    op: str
    line: str
    """The file and line number of the call, as in `model.py:12`."""
    module: str
    """The submodule that makes the call, as in `layers.3.mlp`."""
    error: float
    """The worst difference, as a fraction of the largest element. A wrong NaN is infinite."""
    tolerance: float
    worst: str = ""
    """That difference in words."""

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance


def default_tolerance(dtype: DType) -> float:
    """A tolerance far above the error of reordering a sum, and below that of a wrong formula."""
    if dtype.is_float and dtype.bits < 32:
        return 2 * float(dtype.finfo.eps)  # Each side may round a near tie its own way.
    return 1e-10 if dtype in (dtypes.f64, dtypes.c128) else 1e-4


def compare(
    origin: Origin, found: Array, expected: Array, tolerance: float | None, least_scale: float = 0
) -> Comparison:
    """Compare two arrays. Integers must be equal, whatever the tolerance."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        ours, theirs = (f"{x.dtype}{list(x.shape)}" for x in (found, expected))
        return Comparison(*origin, math.inf, 0, f"it is {ours}, not {theirs}")
    if found.dtype.kind in "biu":
        tolerance = 0
    elif tolerance is None:
        tolerance = default_tolerance(dtypes.BY_NAME[found.dtype.name])
    with np.errstate(all="ignore"):
        at = np.flatnonzero((found != expected) & ((found == found) | (expected == expected)))
        if not at.size:
            return Comparison(*origin, 0, tolerance)
        a, b = (_wide(x.reshape(-1)[at]) for x in (found, expected))
        errors = np.abs(a - b) / np.maximum(np.abs(b), max(scale_of(expected), least_scale))
    errors[np.isnan(errors)] = math.inf
    where = tuple(map(int, np.unravel_index(at[errors.argmax()], found.shape)))
    worst = f"element {list(where)} is {found[where]!s}, not {expected[where]!s}"
    # Two large integers that differ may round to one float.
    error = max(float(errors.max()), math.ulp(0.5))
    return Comparison(*origin, error, tolerance, worst)


def relative_l2(found: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """The relative L2 error of all floats, or else all integers. The norm omits mask values."""
    pairs = [(found.get(name), x) for name, x in expected.items()]
    floats = [(a, b) for a, b in pairs if b.dtype.kind not in "biu"]
    distance = size = 0.0
    for ours, theirs in floats or pairs:
        if ours is None or ours.shape != theirs.shape:
            return math.inf
        a, b = _wide(ours), _wide(theirs)
        with np.errstate(all="ignore"):
            gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
            distance += float(np.sum(np.square(gaps, dtype=np.float64)))
            magnitudes = np.abs(b)
            is_counted = magnitudes < _mask_limit(theirs)
            size += float(np.sum(np.square(magnitudes, dtype=np.float64), where=is_counted))
    if not distance:
        return 0.0
    return math.sqrt(distance / size) if size and distance < math.inf else math.inf


def by_value(source: Array, found: Array, expected: Array, any_order: bool) -> tuple[Array, Array]:
    """The two results of an op like `topk`, made equal if they differ only by ties in `source`."""
    if found.shape != expected.shape:
        return found, expected
    for axis in range(source.ndim):
        sides = [x if x.ndim == source.ndim else np.expand_dims(x, axis) for x in (found, expected)]
        with contextlib.suppress(IndexError, ValueError):  # The op worked along another axis.
            is_index = found.dtype == np.int64
            chosen = [np.take_along_axis(source, x, axis) for x in sides] if is_index else sides
            is_distinct = not is_index or np.diff(np.sort(sides[0], axis), axis=axis).all()
            ours, theirs = (np.sort(_wide(x), axis) if any_order else _wide(x) for x in chosen)
            if is_distinct and np.array_equal(ours, theirs, equal_nan=True):
                return expected, expected
    return found, expected


def scale_of(array: Array) -> float:
    """The largest magnitude, apart from masks such as `finfo.min`, which would hide any error."""
    magnitudes = np.abs(_wide(array))
    return float(np.max(magnitudes, where=magnitudes < _mask_limit(array), initial=0))


def _mask_limit(array: Array) -> float:
    dtype = dtypes.BY_NAME[array.dtype.name]
    return float(dtype.finfo.max) / 2 if dtype.is_float and dtype.bits > 8 else math.inf


@np.errstate(invalid="ignore")  # Converting a signalling NaN would warn.
def _wide(array: Array) -> Array:
    is_wide = array.dtype.kind == "c" or array.dtype in (np.float32, np.float64)
    return array if is_wide else array.astype(np.float64)
