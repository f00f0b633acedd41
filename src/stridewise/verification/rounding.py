"""Runs a model with perturbed operands, to measure its sensitivity to rounding."""

from __future__ import annotations

import re
from typing import Any

import torch

from stridewise.torch_private import OpOverload, TorchDispatchMode, is_mutating, op_name, pytree

_LAST_PLACES = {torch.float64: 16, torch.float32: 16, torch.float16: 2, torch.bfloat16: 2}
"""The perturbation in ULPs. Low-precision types are summed in f32, so their sums lose little."""
_LOW_PRECISION = (torch.float16, torch.bfloat16)
_SCATTERED_SUM = re.compile("index_(add|put|reduce)|scatter|put")


class PerturbingMode(TorchDispatchMode):
    """Moves each op's operands a little, and fills uninitialized memory with junk."""

    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload) or op.is_view:
            return op(*args, **kwargs)
        kept = int(is_mutating(op))
        args = *args[:kept], *pytree.tree_map_only(torch.Tensor, self._moved, args[kept:])
        # Eager rounds after each term of these sums, and compiled code only at their end.
        wide = None
        if _SCATTERED_SUM.match(op_name(op)) and args[0].dtype in _LOW_PRECISION:
            wide = op(*pytree.tree_map_only(torch.Tensor, _widened, args), **kwargs)
        result = op(*args, **kwargs)
        if isinstance(wide, torch.Tensor):
            result.copy_(wide)
        if "empty" in op_name(op):
            result.fill_(torch.nan if result.is_floating_point() else 1)
        return result

    def _moved(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype not in _LAST_PLACES or x.layout is not torch.strided:
            return x
        spread = _LAST_PLACES[x.dtype] * torch.finfo(x.dtype).eps
        factors = torch.empty_like(x).uniform_(1 - spread, 1 + spread, generator=self._generator)
        return torch.where(x == x.round(), x, x * factors)  # Masks and counts are exact.


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in _LOW_PRECISION else x
