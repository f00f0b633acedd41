"""Judging one entry: all its samples are compiled as one function, which saves most of the time."""

from __future__ import annotations

import copy
import enum
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

import stridewise as sw
from conformance.entries import Sample, samples


class Outcome(enum.IntEnum):
    """From best to worst. An entry has the worst outcome of its samples."""

    COMPILED = enum.auto()
    FALLS_BACK = enum.auto()
    REFUSED = enum.auto()
    WRONG = enum.auto()
    CRASHED = enum.auto()


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""


def judge(name: str, dtype: torch.dtype, most: int, seed: int = 0) -> Verdict:
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        valid = [sample for sample in samples(name, dtype, most, seed) if _runs_in_eager(sample)]
        verdict = _trial(valid) if valid else Verdict(Outcome.REFUSED, "Eager runs no sample.")
        if verdict.outcome is Outcome.REFUSED and len(valid) > 1:  # That may hide a wrong sample.
            return max(verdict, *(_trial([sample]) for sample in valid))
        return verdict


def _runs_in_eager(sample: Sample) -> bool:
    try:
        sample.call(_fresh(sample.tensors))
    except Exception:
        return False
    return True


def _fresh(tensors: Any) -> Any:
    """Copies with the same strides and offsets, since an op may write to its arguments."""
    return pytree.tree_map(lambda x: copy.deepcopy(x) if x.is_leaf else x.clone(), tensors)


def _trial(batch: Sequence[Sample]) -> Verdict:
    def every(tensors: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
        return [sample.call(own) for sample, own in zip(batch, tensors)]

    def run(function: Any) -> Any:
        tensors = _fresh([sample.tensors for sample in batch])
        torch.manual_seed(0)
        return zip(function(tensors), tensors)

    try:
        compiled = sw.compile(every, (_fresh([sample.tensors for sample in batch]),))
        results = run(compiled)
    except sw.UnsupportedError as error:
        return Verdict(Outcome.REFUSED, str(error).splitlines()[0])
    except Exception:
        return Verdict(Outcome.CRASHED, traceback.format_exc(limit=-3))
    for sample, actual, expected in zip(batch, results, run(every)):
        if difference := _difference(sample, actual, expected):
            return Verdict(Outcome.WRONG, f"{sample.description}\n{difference}")
    fallbacks = ", ".join(dict.fromkeys(compiled.report.fallbacks))
    return Verdict(Outcome.FALLS_BACK if fallbacks else Outcome.COMPILED, fallbacks)


def _difference(sample: Sample, actual: Any, expected: Any) -> str:
    """Each is a result, with the arguments as the call left them.

    Floats must be within `assert_close`'s default tolerances of eager. Eager rounds too, so one
    that is not is still right if it is as close to the f64 result, or twice as far off as eager.
    """

    def leaves(result: Any, tensors: Any) -> list[Any]:
        return pytree.tree_leaves((sample.defined(result), tensors))

    got, wanted = leaves(*actual), leaves(*expected)
    if len(got) != len(wanted):
        return f"There are {len(got)} results, not {len(wanted)}."
    for i, (x, y) in enumerate(zip(got, wanted)):
        if mismatch := _mismatch(x, y):
            wide = [z.double() if z.is_floating_point() else z for z in _fresh(sample.tensors)]
            try:
                if _is_as_accurate(x, y, leaves(sample.call(wide), wide)[i]):
                    continue
            except RuntimeError:
                pass  # The op does not take f64.
            return f"Result {i}: {mismatch}"
    return ""


def _mismatch(actual: Any, expected: Any) -> str:
    if not isinstance(expected, torch.Tensor | float):
        return "" if actual == expected else f"{actual!r} is not {expected!r}."
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())
    return ""


def _is_as_accurate(actual: Any, eager: Any, exact: Any) -> bool:
    if not isinstance(actual, torch.Tensor) or not actual.is_floating_point():
        return False
    if (actual.dtype, actual.shape) != (eager.dtype, eager.shape) or exact.dtype != torch.float64:
        return False
    if not _mismatch(actual, exact.to(actual.dtype)):
        return True
    finite = eager.isfinite() & exact.isfinite()
    ours, theirs = ((x.double() - exact).abs().where(finite, 0).max() for x in (actual, eager))
    return bool(ours <= 2 * theirs) and not _mismatch(actual[~finite], eager[~finite])
