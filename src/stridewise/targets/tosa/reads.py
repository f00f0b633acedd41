"""Reading a tensor through any indices: what is left of a chain of views.

Indices that step through memory without overlap become reshapes, slices and reversals. Any others
become a gather at constant positions. Outside the tensor, the value read is arbitrary.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stridewise import coords
from stridewise.coords import Index, Var
from stridewise.coords.loops import rebound
from stridewise.ir.program import Value
from stridewise.ir.scalar import as_index, index_value
from stridewise.ir.stages import Stage
from stridewise.passes.stages.axes import split_axes
from stridewise.targets.tosa import tensors
from stridewise.targets.tosa.fields import Axes, Field, by_age, enumerated, gathered, sizes


def read(stored: Field, at: Sequence[Index]) -> Field:
    """`stored` with one of the indices `at` in place of each of its axes."""
    return _strided(stored, coords.flatten(at, sizes(stored.axes))) or _gathered(stored, at)


def _strided(stored: Field, offset: Index) -> Field | None:
    axes = by_age(coords.variables(offset))
    whole = Value(stored.tensor.dtype, sizes(axes))
    split = split_axes(Stage(whole, axes, axes, index_value(offset)))
    linear = as_index(split.value)
    assert linear is not None
    steps = {v: coords.stride(linear, v) for v in split.axes if v.extent != 1}
    known = {v: step for v, step in steps.items() if isinstance(step, int)}
    start = coords.evaluate(linear, dict.fromkeys(split.axes, 0))
    if len(known) < len(steps) or not (field := _sliced(stored, start, known)):
        return None
    # Put the digits of each axis together again, where its first digit in memory lies.
    digits = {v: rebound([v], dict(zip(axes, split.at))) for v in axes}
    order = tuple(dict.fromkeys(v for part in field.axes for v in axes if part in digits[v]))
    return Field(field.arranged(*map(digits.__getitem__, order)), order)


def _sliced(stored: Field, start: int, steps: dict[Var, int]) -> Field | None:
    """The elements at `start` plus each axis times its step, unless two axes interleave."""
    axes: Axes = tuple(sorted((v for v in steps if steps[v]), key=lambda v: -abs(steps[v])))
    walks = [(size, steps[v]) for v, size in zip(axes, sizes(axes))]
    start += sum((size - 1) * min(step, 0) for size, step in walks)
    x, rows = stored.tensor, 1
    for i, (size, step) in enumerate(walks):
        stride, span = abs(step), 1 + sum((n - 1) * abs(s) for n, s in walks[i + 1 :])
        if span > stride:
            return None
        # As much of the start as fits is left to the inner axes, so that whole rows stay whole.
        inner = min(start % stride, stride - span)
        x = tensors.reshape(x, (rows, x.size // rows))
        x = tensors.window(x, 1, start - inner, size * stride)
        if step < 0:
            x = tensors.reverse(tensors.reshape(x, (rows, size, stride)), 1)
        start, rows = inner, rows * size
    return Field(tensors.window(tensors.reshape(x, (rows, x.size // rows)), 1, start, 1), axes)


def _gathered(stored: Field, at: Sequence[Index]) -> Field:
    """A dimension that one axis simply runs along needs no positions."""
    places = dict(zip(stored.axes, at))
    plain = {
        old: new
        for old, new in places.items()
        if isinstance(new, Var) and new.extent == old.extent and at.count(new) == 1
    }
    looked_up = stored.besides(plain)
    offsets, axes = enumerated(coords.flatten([places[v] for v in looked_up], sizes(looked_up)))
    inside = np.clip(offsets, 0, np.prod(sizes(looked_up)) - 1).astype(np.int32)
    table = Field(stored.tensor, tuple(plain.get(v, v) for v in stored.axes))
    return gathered(table, looked_up, Field(tensors.constant(np.asarray(inside)), axes))
