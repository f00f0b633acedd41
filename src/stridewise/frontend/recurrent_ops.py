"""Ops that stand for PyTorch's recurrent layers while a model is traced.

To find the shapes that `aten.lstm` gives, tracing unrolls it. That takes time for each step, and
fixes the length. These ops compute the same, and state their shapes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stridewise.frontend.modes import Modes
from stridewise.torch_private import is_functorch_active, schema_of


def _results(x: torch.Tensor, state: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, batch_first = options
    states = [state] if isinstance(state, torch.Tensor) else state
    steps = x.transpose(0, 1) if batch_first else x
    output = x.new_empty(*steps.shape[:2], states[0].shape[2] * (1 + bidirectional))
    finals = (y.new_empty(y.shape) for y in states)
    return output.transpose(0, 1) if batch_first else output, *finals


def _define(name: str) -> Any:
    original, qualified = getattr(torch.ops.aten, name).input, f"stridewise::{name}"
    torch.library.define(qualified, str(schema_of(original)).removeprefix(f"aten::{name}.input"))
    torch.library.impl(qualified, "default", original)
    torch.library.impl(qualified, "meta", _results)
    return getattr(torch.ops.stridewise, name).default


_STAND_INS = {getattr(torch, x): _define(x) for x in ("lstm", "gru", "rnn_tanh", "rnn_relu")}


def stand_in(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The op to trace for a call of `function`, which is mostly `function` itself."""
    if function not in _STAND_INS or kwargs or len(args) != 9:
        return function
    _, _, _, has_biases, layer_count, dropout, train, _, _ = args
    is_packed = not isinstance(has_biases, bool)
    if is_packed or (layer_count > 1 and train and dropout):
        return function
    # A stand-in has no rule for these transforms.
    if torch.is_grad_enabled() or Modes.current().autocast or is_functorch_active():
        return function
    return _STAND_INS[function]
