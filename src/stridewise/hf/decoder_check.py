"""Comparing a new decoder with the model's own steps, on a short padded batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

from stridewise.compiler.settings import Settings
from stridewise.errors import SizeError
from stridewise.runtime.report import Checked
from stridewise.verification.check import compare_calls, why_unchecked
from stridewise.verification.examples import Arguments

_PIECES = (6, 1, 2)
"""The tokens in each step: a prompt, a single token, and a few that continue from the cache."""
_PADDING = 2


def check_decoder(
    decoder: Callable[..., Any],
    model: Any,
    forward: Callable[..., Any],
    vocabulary: int,
    settings: Settings,
) -> Checked:
    """Raises a `MismatchError` if the logits of a step are not those that `forward` gives."""
    if not settings.check:
        return Checked(unchecked="The check was turned off.")
    if reason := why_unchecked(settings, ()):
        return Checked(unchecked=reason)

    def own_step(ids: Any, mask: Any, positions: Any, cache: Any) -> Any:
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        return forward(**given, cache=cache, use_cache=True, return_dict=True)

    def compiled_step(ids: Any, mask: Any, positions: Any, cache: Any) -> Any:
        try:
            return decoder(ids, mask, positions, 0, cache)
        except SizeError:  # PyTorch runs such a step in `generate` too.
            return own_step(ids, mask, positions, cache)

    fast, eager = (_Steps(model, step) for step in (compiled_step, own_step))
    return compare_calls(fast, eager, [_example(vocabulary, settings)], settings)


class _Steps(torch.nn.Module):
    def __init__(self, model: Any, step: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self._step = model, step

    def forward(self, ids: Any, mask: Any, positions: Any) -> dict[str, torch.Tensor]:
        cache, logits, start = DynamicCache(config=self.model.config), {}, 0
        for number, count in enumerate(_PIECES, start=1):
            new = slice(start, start + count)
            output = self._step(ids[:, new], mask[:, : new.stop], positions[:, new], cache)
            logits[f"step {number}"], start = output.logits, new.stop
        return logits


def _example(vocabulary: int, settings: Settings) -> Arguments:
    """Two texts, of which the second is padded on the left."""
    low, high = (settings.ranges or {}).get("input_ids", (0, vocabulary - 1))
    low, high = max(low, 0), min(high, vocabulary - 1)
    shape, generator = (2, sum(_PIECES)), torch.Generator().manual_seed(0)
    ids = torch.randint(low, max(low, high) + 1, shape, generator=generator)
    mask = torch.ones(shape, dtype=torch.long)
    mask[1, :_PADDING] = 0
    return Arguments((ids, mask, (mask.cumsum(1) - 1).clamp(min=0)), {})
