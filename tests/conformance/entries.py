"""The entries of PyTorch's `op_db`, as functions of plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree

from conformance.outcomes import DTYPES, Case

# Its wrapper seeds the generator in the middle of the traced code. Trials seed it beforehand.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

ENTRIES = {entry.full_name: entry for entry in database.op_db}

_UNDEFINED_VALUES = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
_UNDEFINED_VALUES |= {"new_empty_strided"}
_ANY_OF_TIES = {"topk": (2, -1), "kthvalue": (2, -1), "median": (1, None), "nanmedian": (1, None)}
_ANY_OF_TIES |= {"sort": (1, -1), "argsort": (1, -1)}
"""Ops that may give the position of any of several equal values: where `dim` is, its default."""
_ILL_CONDITIONED = {"nn.functional.multi_head_attention_forward"}
"""Its scores are in the thousands: half an ULP on the arguments moves a result by 2e-4 of it."""
_NEED_RANK = {"svd_lowrank", "pca_lowrank"}
"""A smaller matrix has fewer singular vectors than they ask for, and the rest are noise."""


@dataclass(frozen=True)
class Sample:
    tensors: list[torch.Tensor]
    call: Callable[[Sequence[torch.Tensor]], Any]
    """The op, with the sample's other arguments filled in."""
    defined: Callable[[Any, Sequence[torch.Tensor]], Any]
    """The part of a result that PyTorch defines, given the tensors that it came from."""
    is_ill_conditioned: bool
    needs_rank: bool
    description: str


def cases(dtypes: Sequence[str] | None = None) -> list[Case]:
    """Each entry in each type that it supports, with static shapes and with dynamic ones.

    Rules treat sizes alike in all types, so by default only an entry's first type is dynamic.
    """
    static, dynamic = [], {}
    for dtype in dtypes or DTYPES:
        for name, entry in ENTRIES.items():
            if getattr(torch, dtype) in entry.supported_dtypes("cpu"):
                static.append(Case(name, dtype))
                dynamic.setdefault((name, dtypes and dtype), Case(name, dtype, is_dynamic=True))
    return [*static, *dynamic.values()]


def samples(name: str, dtype: torch.dtype, most: int, seed: int) -> Iterator[Sample]:
    """Up to `most` of an entry's samples, evenly spread. Each seed starts at another."""
    entry = ENTRIES[name]
    torch.manual_seed(seed)
    every = list(entry.sample_inputs("cpu", dtype))
    count = min(most, len(every))
    for i in range(count):
        yield _sample(entry, every[(i * len(every) // count + seed) % len(every)])


def _sample(entry: Any, given: Any) -> Sample:
    leaves, spec = pytree.tree_flatten(
        ((given.input, *given.args), given.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
    )

    def call(tensors: Sequence[torch.Tensor]) -> Any:
        rest = iter(tensors)
        values = [next(rest) if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(values, spec)
        return entry.op(*args, **kwargs)

    def defined(result: Any, tensors: Sequence[torch.Tensor]) -> Any:
        if entry.name in _UNDEFINED_VALUES:
            return torch.zeros_like(result)
        has_positions = isinstance(result, tuple) or entry.name == "argsort"
        if entry.name in _ANY_OF_TIES and has_positions and not given.kwargs.get("stable"):
            place, default = _ANY_OF_TIES[entry.name]
            dim = given.kwargs.get("dim", (*given.args, default, default)[place - 1])
            *values, positions = result if isinstance(result, tuple) else [result]
            at = positions.unsqueeze(dim) if positions.dim() < given.input.dim() else positions
            return *values, tensors[0].gather(dim, at)
        return result

    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    traits = entry.name in _ILL_CONDITIONED, entry.name in _NEED_RANK
    return Sample(tensors, call, defined, *traits, given.summary())
