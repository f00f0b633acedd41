"""Running a model as if it had been rounded otherwise, to learn how much that matters."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_LAST_PLACES = {torch.float64: 16, torch.float32: 16, torch.float16: 2, torch.bfloat16: 2}
"""How far operands move. Narrow types are summed in f32, so their sums lose little."""
_NARROW = (torch.float16, torch.bfloat16)
_SCATTERED_SUM = re.compile("index_(add|put|reduce)|scatter|put")


class Perturbed(TorchDispatchMode):
    """Moves each op's operands a little, and fills uninitialized memory with junk."""

    supports_higher_order_operators = True

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload) or op.is_view:
            return op(*args, **kwargs)
        kept = int(op._schema.is_mutable)
        args = *args[:kept], *pytree.tree_map_only(torch.Tensor, self._moved, args[kept:])
        # Eager rounds after each term of these sums, and compiled code only at their end.
        is_narrow_sum = _SCATTERED_SUM.match(op._opname) and args[0].dtype in _NARROW
        wide = (
            op(*pytree.tree_map_only(torch.Tensor, _widened, args), **kwargs)
            if is_narrow_sum
            else None
        )
        result = op(*args, **kwargs)
        if isinstance(wide, torch.Tensor):
            result.copy_(wide)
        if "empty" in op._opname:
            result.fill_(torch.nan if result.is_floating_point() else 1)
        return result

    def _moved(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype not in _LAST_PLACES or x.layout is not torch.strided:
            return x
        spread = _LAST_PLACES[x.dtype] * torch.finfo(x.dtype).eps
        factors = torch.empty_like(x).uniform_(1 - spread, 1 + spread, generator=self._generator)
        return torch.where(x == x.round(), x, x * factors)  # Masks and counts are exact.


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in _NARROW else x
