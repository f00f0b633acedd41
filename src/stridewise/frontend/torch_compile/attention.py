"""Attention as one op with one backward op, where PyTorch's CPU kernel does not apply.

With dropout, for one, PyTorch traces the plain formula, and saves its score matrices.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from stridewise.frontend.torch_compile.dropout import streams
from stridewise.frontend.torch_compile.generator import is_reproducible
from stridewise.ir import twister
from stridewise.torch_private.compile import is_plain

_ROWS_FOR_A_STREAM = 64
_ROWS_AT_ONCE = 256


def attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:  # fmt: skip
    """What to trace in the place of `scaled_dot_product_attention`."""
    operands = query, key, value
    given = [x for x in (*operands, attn_mask) if x is not None]
    if not all(is_plain(x) and x.numel() > 0 for x in given) or not _shapes_fit(*operands):
        return NotImplemented
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    if dropout_p:
        is_wanted = 0 < dropout_p < 1 and is_reproducible()
    else:
        is_wanted = trains and not _suits_pytorchs_kernel(*operands, attn_mask, enable_gqa)
    if not is_wanted or (attn_mask is not None and attn_mask.requires_grad):
        return NotImplemented
    rows = math.prod(query.shape[:-1])
    states = streams(rows // _ROWS_FOR_A_STREAM, rows * key.shape[-2]) if dropout_p else None
    wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in operands)
    result, _, _ = _forward(*wide, attn_mask, states, dropout_p, is_causal, scale)
    return result.to(query.dtype)


def _shapes_fit(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the operands have heads, and only those of the keys and values are shared."""
    is_batched = query.dim() == key.dim() >= 3 and query.shape[:-3] == key.shape[:-3]
    return is_batched and key.shape[:-1] == value.shape[:-1] and query.shape[-3] >= key.shape[-3]


def _suits_pytorchs_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool
) -> bool:
    """If so, PyTorch traces one op for each pass, and its result has that kernel's strides."""
    fits = query.dim() == 4 and query.shape[-1] == value.shape[-1]
    fits = fits and (enable_gqa or query.shape[1] == key.shape[1])
    is_dense = all(x.stride(-1) == 1 for x in (query, key, value))
    return fits and is_dense and (mask is None or mask.dim() in (2, 4))


def _reference(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, states: Tensor | None,
    dropout: float, is_causal: bool, scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The result, and each row's greatest score and total weight. A build is checked against it."""
    *heads, rows, depth = query.shape
    keys, group = key.shape[-2], heads[-1] // key.shape[-3]
    generator = None if states is None else twister.generator_at(states[0].numpy())
    pieces = []
    for *batch, head in itertools.product(*map(range, heads)):
        shared = *batch, head // group
        for top in range(0, rows, _ROWS_AT_ONCE):
            own: Any = (*batch, head, slice(top, top + _ROWS_AT_ONCE))
            scores = query[own] @ key[shared].T * (depth**-0.5 if scale is None else scale)
            if mask is not None:
                part = mask.expand(*heads, rows, keys)[own]
                scores = scores + (
                    torch.where(part, 0, -math.inf) if part.dtype == torch.bool else part
                )
            if is_causal:
                scores = scores.masked_fill(
                    scores.new_ones(scores.shape).triu(top + 1) > 0, -math.inf
                )
            peak = scores.amax(-1, keepdim=True)
            weights = (scores - peak.nan_to_num(math.nan, math.inf, 0)).exp()
            total = weights.sum(-1, keepdim=True)
            weights = weights / total.masked_fill(total == 0, 1)
            if generator:
                kept = torch.from_numpy(twister.draw(generator, weights.numel(), 1 - dropout))
                weights = weights * kept.view(weights.shape) / (1 - dropout)
            pieces.append((weights @ value[shared], peak, total))
    result, peaks, totals = (torch.cat(x).view(*heads, rows, -1) for x in zip(*pieces))
    return result, peaks, totals


_forward = torch.library.custom_op("stridewise::attention", _reference, mutates_args=())


@_forward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    return tuple(query.new_empty(*query.shape[:-1], n) for n in (value.shape[-1], 1, 1))


# Backward graphs are never run in PyTorch, so only its rule in `ops/attention.py` implements this.
torch.library.define(
    "stridewise::attention_backward",
    "(Tensor gradient, Tensor result, Tensor peaks, Tensor totals, Tensor query, Tensor key, "
    "Tensor value, Tensor? mask, Tensor? states, float dropout, bool is_causal, float? scale) "
    "-> (Tensor, Tensor, Tensor)",
)
_backward = torch.ops.stridewise.attention_backward.default


@torch.library.register_fake(_backward)  # type: ignore[untyped-decorator]
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[4:7])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]


def _gradients(ctx: Any, gradient: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 5


_forward.register_autograd(_gradients, setup_context=_save)
