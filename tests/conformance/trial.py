"""Judging one entry: all its samples are compiled as one function, which saves most of the time."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

import stridewise as sw
from conformance.entries import Sample, samples
from conformance.outcomes import SAMPLES, Case, Outcome

_Tensors = Sequence[Sequence[torch.Tensor]]
"""The tensor arguments of each sample."""


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""


def judge(case: Case, most: int = SAMPLES, seed: int = 0) -> Verdict:
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        every = samples(case.name, getattr(torch, case.dtype), most, seed)
        valid = [sample for sample in every if _runs_in_eager(sample, sample.tensors)]
        if not valid:
            return Verdict(Outcome.REFUSED, "Eager runs no sample.")
        verdict = _trial(valid, case.is_dynamic)
        if verdict.outcome is Outcome.REFUSED and len(valid) > 1:  # That may hide a wrong sample.
            return max(verdict, *(_trial([sample], case.is_dynamic) for sample in valid))
        return verdict


def _runs_in_eager(sample: Sample, tensors: Sequence[torch.Tensor]) -> bool:
    try:
        sample.call(_fresh(tensors))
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


def _trial(batch: Sequence[Sample], is_dynamic: bool) -> Verdict:
    examples = [sample.tensors for sample in batch]
    shapes = pytree.tree_map(lambda x: [torch.export.Dim.AUTO] * x.dim(), [examples])
    try:
        compiled = sw.compile(
            _as_one(batch),
            (_fresh(examples),),
            dynamic_shapes=shapes if is_dynamic and any(examples) else None,
            check=False,  # It would turn a wrong answer into a refusal.
        )
        mismatch = _compare(batch, compiled, examples)
        for tensors in _at_other_sizes(batch) if is_dynamic else ():
            with contextlib.suppress(sw.InputError):  # Tracing may fix a size, or bound it.
                if not mismatch and _compare(batch, compiled, tensors):
                    mismatch = _compare(batch, compiled, pytree.tree_map(_coarse, tensors))
    except sw.UnsupportedError as error:
        return Verdict(Outcome.REFUSED, str(error).splitlines()[0])
    except Exception:
        return Verdict(Outcome.CRASHED, traceback.format_exc(limit=-3))
    if mismatch:
        return Verdict(Outcome.WRONG, mismatch)
    fallbacks = ", ".join(dict.fromkeys(compiled.report.fallbacks))
    return Verdict(Outcome.FALLS_BACK if fallbacks else Outcome.COMPILED, fallbacks)


def _as_one(batch: Sequence[Sample]) -> Callable[[_Tensors], list[Any]]:
    return lambda tensors: [sample.call(own) for sample, own in zip(batch, tensors)]


def _at_other_sizes(batch: Sequence[Sample]) -> Iterator[_Tensors]:
    """The examples with one sample resized, in each way that eager takes. Equal sizes stay so."""
    for i, sample in enumerate(batch):
        sizes = {n for x in sample.tensors for n in x.shape if n > 1}
        changes = [{n: n + 1 for n in sizes}] if len(sizes) > 1 else []
        changes += [{n: new} for n in sorted(sizes) for new in (2 * n + 17, n - 1, 1, 0)]
        if sample.needs_rank:
            changes = [x for x in changes if all(new > n for n, new in x.items())]
        for change in changes:
            tensors = [_resized(x, change) for x in sample.tensors]
            if _runs_in_eager(sample, tensors):
                yield [tensors if i == j else other.tensors for j, other in enumerate(batch)]


def _resized(x: torch.Tensor, change: Mapping[int, int]) -> torch.Tensor:
    """Elements are repeated or dropped in order, so that what was sorted or in range still is."""
    for dim, size in enumerate(x.shape):
        if (new := change.get(size)) is not None:
            x = x.index_select(dim, torch.arange(new) * size // max(new, 1))
    return x


def _coarse(x: torch.Tensor) -> torch.Tensor:
    """Resizing makes sums long, and their rounding shows their order. Sixteenths add up exactly."""
    return (x * 16).round() / 16 if x.is_floating_point() else x


def _compare(batch: Sequence[Sample], compiled: sw.Compiled, given: _Tensors) -> str:
    """How `compiled` differs from eager on these arguments, if it does."""
    eager = _as_one(batch)

    def run(function: Any, convert: Any = lambda x: x) -> list[list[Any]]:
        """For each sample, its results and then its arguments as the call left them."""
        tensors = pytree.tree_map(convert, _fresh(given))
        torch.manual_seed(0)
        each = zip(batch, function(tensors), tensors)
        return [pytree.tree_leaves((x.defined(result, own), own)) for x, result, own in each]

    @functools.cache
    def in_f64() -> list[list[list[Any]]]:
        """The exact results, then for an ill-conditioned op those of arguments half an ULP off."""
        seeds = [None, *range(4 * batch[0].is_ill_conditioned)]
        try:
            return [run(eager, functools.partial(_widened, seed=seed)) for seed in seeds]
        except RuntimeError:  # The op does not take f64.
            return []

    for i, (actual, expected) in enumerate(zip(run(compiled), run(eager))):
        for j, (x, y) in enumerate(itertools.zip_longest(actual, expected)):
            mismatch = _mismatch(x, y)
            if mismatch and not _is_as_accurate(x, y, *(z[i][j] for z in in_f64())):
                shapes = [list(tensor.shape) for tensor in given[i]]
                return f"{batch[i].description}\nWith shapes {shapes}, result {j}: {mismatch}"
    return ""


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
