"""Judging one entry: all its samples are compiled as one function, which saves most of the time."""

from __future__ import annotations

import copy
import enum
import functools
import itertools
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


def _widened(x: torch.Tensor, seed: int | None) -> torch.Tensor:
    if not x.is_floating_point():
        return x
    if seed is None:
        return x.double()
    signs = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed)).sign()
    return x.double() * (1 + signs.double() * 2.0**-24)


def _trial(batch: Sequence[Sample]) -> Verdict:
    def every(tensors: Sequence[Sequence[torch.Tensor]]) -> list[Any]:
        return [sample.call(own) for sample, own in zip(batch, tensors)]

    def run(function: Any, convert: Any = lambda x: x) -> list[list[Any]]:
        """For each sample, its results and then its arguments as the call left them."""
        tensors = pytree.tree_map(convert, _fresh([sample.tensors for sample in batch]))
        torch.manual_seed(0)
        each = zip(batch, function(tensors), tensors)
        return [pytree.tree_leaves((sample.defined(result), own)) for sample, result, own in each]

    @functools.cache
    def in_f64() -> list[list[list[Any]]]:
        """The exact results, then for an ill-conditioned op those of arguments half an ULP off."""
        seeds = [None, *range(4 * batch[0].is_ill_conditioned)]
        try:
            return [run(every, functools.partial(_widened, seed=seed)) for seed in seeds]
        except RuntimeError:  # The op does not take f64.
            return []

    try:
        compiled = sw.compile(every, (_fresh([sample.tensors for sample in batch]),))
        results = run(compiled)
    except sw.UnsupportedError as error:
        return Verdict(Outcome.REFUSED, str(error).splitlines()[0])
    except Exception:
        return Verdict(Outcome.CRASHED, traceback.format_exc(limit=-3))
    for i, (actual, expected) in enumerate(zip(results, run(every))):
        for j, (x, y) in enumerate(itertools.zip_longest(actual, expected)):
            mismatch = _mismatch(x, y)
            if mismatch and not _is_as_accurate(x, y, *(z[i][j] for z in in_f64())):
                return Verdict(Outcome.WRONG, f"{batch[i].description}\nResult {j}: {mismatch}")
    fallbacks = ", ".join(dict.fromkeys(compiled.report.fallbacks))
    return Verdict(Outcome.FALLS_BACK if fallbacks else Outcome.COMPILED, fallbacks)


def _mismatch(actual: Any, expected: Any) -> str:
    if not isinstance(expected, torch.Tensor | float):
        is_same = type(actual) is type(expected) and actual == expected
        return "" if is_same else f"{actual!r} is not {expected!r}."
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())
    return ""


def _is_as_accurate(actual: Any, eager: Any, exact: Any = None, *nudged: Any) -> bool:
    """Eager rounds too. A float that is outside `assert_close`'s tolerances of it is still right
    if it is inside them of the f64 result, or at most twice as far from that as eager is.
    """
    if not all(
        isinstance(x, torch.Tensor) and x.is_floating_point() for x in (actual, eager, exact)
    ):
        return False
    if (actual.dtype, actual.shape) != (eager.dtype, eager.shape) or exact.dtype != torch.float64:
        return False
    if not _mismatch(actual, exact.to(actual.dtype)):
        return True
    finite = eager.isfinite() & exact.isfinite()
    rivals = (actual, eager, *nudged)
    ours, *theirs = ((x.double() - exact).abs().where(finite, 0).max() for x in rivals)
    return bool(ours <= 2 * max(theirs)) and not _mismatch(actual[~finite], eager[~finite])
