"""Decompositions of linear and cubic interpolation that weigh neighbours as eager's kernels do.

PyTorch's linear one is `a + (b - a) * t`. That makes NaN of infinities, such as those of a mask.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stridewise.torch_private.export import get_computation_dtype, suggest_memory_format

aten = torch.ops.aten
Taps = list[tuple[torch.Tensor, torch.Tensor]]
"""For each position of one dimension: the positions that it reads, and their weights."""


def _resized(
    taps_of: Callable[..., Taps],
    x: torch.Tensor,
    sizes: Sequence[Any],
    aligns_corners: bool,
    *factors: Any,
) -> Any:
    """Resize one dimension at a time. Rows are gathered from, so there should be few of them."""
    if not x.is_floating_point():
        return NotImplemented
    wide = x.to(get_computation_dtype(x.dtype))
    steps = [*zip(range(2, x.dim()), sizes, (*factors, *[None] * len(sizes)))]
    shrinks = statically_known_true(sizes[0] < x.shape[2])
    for dim, size, factor in steps if shrinks else reversed(steps):
        terms = (
            aten._unsafe_index(wide, [*[None] * dim, at])
            * weight.view(-1, *[1] * (x.dim() - dim - 1))
            for at, weight in taps_of(wide, x.shape[dim], size, aligns_corners, factor)
        )
        wide = functools.reduce(torch.add, terms)
    return wide.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _positions(
    like: torch.Tensor, old: Any, new: Any, aligns_corners: bool, factor: float | None
) -> torch.Tensor:
    """Where each new element lies among the old ones."""
    # Sizes are compared as tensors, so that tracing assumes nothing of them.
    before, after = like.new_full((), old), like.new_full((), new)
    at = torch.arange(new, device=like.device)
    if aligns_corners:
        return (before - 1) / (after - 1).clamp(min=1) * at
    scale = like.new_full((), 1 / factor) if factor else before / after
    return _fused_multiply_add(scale, at.to(like.dtype) + 0.5, -0.5)


def _linear_taps(like: torch.Tensor, old: Any, new: Any, *how: Any) -> Taps:
    is_resized = like.new_full((), old) != like.new_full((), new)
    position = _positions(like, old, new, *how).clamp(min=0)
    position = torch.where(is_resized, position, torch.arange(new, device=like.device))
    left = position.float().long().clamp(max=old - 1)  # Eager floors in f32, whatever the type.
    right, share = (left + is_resized).clamp(max=old - 1), (position - left).clamp(0, 1)
    return [(left, 1 - share), (right, share)]


def _cubic_taps(like: torch.Tensor, old: Any, new: Any, *how: Any) -> Taps:
    position = _positions(like, old, new, *how)
    left = position.float().floor().long().clamp(max=old - 1)
    t = (position - left).clamp(0, 1)
    near = [(1.25 * d - 2.25) * d * d + 1 for d in (t, 1 - t)]
    far = [((3.75 - 0.75 * d) * d - 6) * d + 3 for d in (t + 1, 2 - t)]
    weights = enumerate([far[0], *near, far[1]], -1)
    return [((left + i).clamp(min=0).clamp(max=old - 1), weight) for i, weight in weights]


def _fused_multiply_add(a: torch.Tensor, b: torch.Tensor, c: float) -> torch.Tensor:
    """`a * b + c` rounded once, for a short `b`. The last bit decides if inf gets weight 0."""
    stretched = a * (1 + 2 ** (12 if a.dtype == torch.float32 else 27))  # Veltkamp's splitting.
    high = stretched - (stretched - a)
    return (high * b + c) + (a - high) * b


def _by_size_or_factors(
    taps_of: Callable[..., Taps], x: torch.Tensor, sizes: Any, aligns_corners: bool, factors: Any
) -> Any:
    sizes = sizes or [torch.sym_int(n * factor) for n, factor in zip(x.shape[2:], factors)]
    return _resized(taps_of, x, sizes, aligns_corners, *(factors or ()))


_MODES = {
    "linear": (aten.upsample_linear1d, _linear_taps),
    "bilinear": (aten.upsample_bilinear2d, _linear_taps),
    "trilinear": (aten.upsample_trilinear3d, _linear_taps),
    "bicubic": (aten.upsample_bicubic2d, _cubic_taps),
}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{op.default: functools.partial(_resized, taps) for op, taps in _MODES.values()},
    **{op.vec: functools.partial(_by_size_or_factors, taps) for op, taps in _MODES.values()},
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
    if given.get("mode") not in _MODES or given.get("antialias") or not theirs.is_floating_point():
        return theirs
    sizes = theirs.shape[2:]
    factors = None if given.get("recompute_scale_factor") else given.get("scale_factor")
    factors = factors if isinstance(factors, Sequence) else [factors] * len(sizes)
    _, taps_of = _MODES[given["mode"]]
    return _resized(taps_of, given["input"], sizes, bool(given.get("align_corners")), *factors)
