"""A decomposition of linear interpolation that weighs the two neighbours as eager's kernels do.

PyTorch's decomposition is `a + (b - a) * t`. That makes NaN of infinities, such as those of a mask.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from stridewise.torch_private.export import get_computation_dtype, suggest_memory_format

aten = torch.ops.aten
_OPS = {
    "linear": aten.upsample_linear1d,
    "bilinear": aten.upsample_bilinear2d,
    "trilinear": aten.upsample_trilinear3d,
}


def _linear(x: torch.Tensor, sizes: Sequence[Any], aligns_corners: bool, *factors: Any) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    wide, rank = x.to(get_computation_dtype(x.dtype)), len(sizes)
    factors = (*factors, *[None] * rank)
    sides = [
        _neighbours(wide, x.shape[2 + i], sizes[i], aligns_corners, factors[i], rank - 1 - i)
        for i in range(rank)
    ]

    def blend(at: list[torch.Tensor]) -> Any:
        if len(at) == rank:
            return aten._unsafe_index(wide, [None, None, *at])
        left, right, share = sides[len(at)]
        return blend([*at, left]) * (1 - share) + blend([*at, right]) * share

    return blend([]).to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _neighbours(
    like: torch.Tensor, old: Any, new: Any, aligns_corners: bool, factor: float | None, inner: int
) -> list[torch.Tensor]:
    """For each position of one dimension: its two neighbours, and the share of the second."""
    # Sizes are compared as tensors, so that tracing assumes nothing of them.
    before, after = like.new_full((), old), like.new_full((), new)
    at = torch.arange(new, device=like.device)
    if aligns_corners:
        position = (before - 1) / (after - 1).clamp(min=1) * at
    else:
        scale = like.new_full((), 1 / factor) if factor else before / after
        position = _fused_multiply_add(scale, at.to(like.dtype) + 0.5, -0.5).clamp(min=0)
    is_resized = before != after
    position = torch.where(is_resized, position, at)
    left = position.float().long().clamp(max=old - 1)  # Eager floors in f32, whatever the type.
    right = (left + is_resized).clamp(max=old - 1)
    return [z.view(-1, *[1] * inner) for z in (left, right, (position - left).clamp(0, 1))]


def _fused_multiply_add(a: torch.Tensor, b: torch.Tensor, c: float) -> torch.Tensor:
    """`a * b + c` rounded once, for a short `b`. The last bit decides if inf gets weight 0."""
    stretched = a * (1 + 2 ** (12 if a.dtype == torch.float32 else 27))  # Veltkamp's splitting.
    high = stretched - (stretched - a)
    return (high * b + c) + (a - high) * b


def _by_size_or_factors(x: torch.Tensor, sizes: Any, aligns_corners: bool, factors: Any) -> Any:
    sizes = sizes or [torch.sym_int(n * factor) for n, factor in zip(x.shape[2:], factors)]
    return _linear(x, sizes, aligns_corners, *(factors or ()))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{op.default: _linear for op in _OPS.values()},
    **{op.vec: _by_size_or_factors for op in _OPS.values()},
}


def decompose_interpolations(module: GraphModule) -> None:
    """Replace `F.interpolate` in Dynamo's graph, before AOTAutograd applies its decomposition."""
    for each in (x for x in module.modules() if isinstance(x, GraphModule)):
        if calls := [node for node in each.graph.nodes if node.target is F.interpolate]:
            for node in calls:
                node.target = interpolate
            each.recompile()


def interpolate(*args: Any, **kwargs: Any) -> Any:
    theirs = F.interpolate(*args, **kwargs)
    given = inspect.signature(F.interpolate).bind(*args, **kwargs).arguments
    if given.get("mode") not in _OPS or given.get("antialias") or not theirs.is_floating_point():
        return theirs
    sizes = theirs.shape[2:]
    factors = None if given.get("recompute_scale_factor") else given.get("scale_factor")
    factors = factors if isinstance(factors, Sequence) else [factors] * len(sizes)
    return _linear(given["input"], sizes, bool(given.get("align_corners")), *factors)
