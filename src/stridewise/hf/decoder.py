"""A causal language model as one compiled function, for a prompt and for each token after it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DynamicCache

from stridewise import api
from stridewise.compiler.settings import Settings
from stridewise.errors import BadIndexError, InputError, SizeError, UnsupportedError
from stridewise.hf.decoder_capture import capture_step
from stridewise.hf.forward_capture import options_for
from stridewise.hf.key_values import Geometry, KeyValues
from stridewise.runtime.report import Checked
from stridewise.support.forking import cached_property
from stridewise.verification.arrays import Arguments
from stridewise.verification.check import compare_calls, why_unchecked
from stridewise.verification.sandbox import Sandbox

_PIECES = (6, 1, 2)
"""The tokens in each step of the check: a prompt, a single token, and a few that continue."""
_PADDING = 2


class ContextError(SizeError, IndexError):
    """The text is longer than the model's table of positions."""


def context_limit(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def check_context(limit: int, length: int) -> None:
    if length > limit:
        raise ContextError(
            f"The text has reached {length} tokens, but the model's context is {limit}. "
            "Shorten the prompt, or ask for fewer tokens with max_new_tokens."
        )


class Decoder:
    def __init__(self, model: Any, forward: Callable[..., Any], options: Mapping[str, Any]) -> None:
        """`forward` is the model's original one, which runs in eager."""
        mask = torch.ones(1, 1, dtype=torch.long)
        probe = _probe(model, forward, mask)
        self._mask_fields = [name for name, x in probe.items() if x is mask]
        geometry = Geometry.of(probe.get("cache"))
        if not geometry or set(probe) != {"logits", "cache", *self._mask_fields}:
            raise UnsupportedError("its state is more than the same keys and values in each layer.")
        self._geometry, self._model, self._forward = geometry, model, forward
        self._output: Any = type(probe)
        self._limit, self._vocabulary = context_limit(model), probe.logits.shape[-1]
        # Chunked attention counts from the first unmasked token, so no old token may be masked.
        self._is_chunked = bool(getattr(model.config.get_text_config(), "attention_chunk_size", 0))
        program, self._reads_spare = capture_step(model, forward, geometry)
        settings = Settings.of(options_for(options, ("input_ids", "position_ids")))
        self.compiled = api.compile(program, **settings._asdict())
        self.compiled.checked = self._check(settings)

    @cached_property
    def counts_from_zero(self) -> bool:
        """Whether a call with no `position_ids` means each token's cache position.

        Some models skip the padding instead, or start from another number.
        """
        steps = torch.arange(3)[None]
        call = {"input_ids": 2 - steps, "attention_mask": steps != 1, "use_cache": False}
        with _leaving_no_trace(self._model):
            own, counted = (
                self._forward(**call, position_ids=x, return_dict=True).logits
                for x in (None, steps)
            )
        return torch.equal(own[:, -1], counted[:, -1])

    def __call__(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor | None,
        positions: torch.Tensor | None,
        kept: int,
        cache: Any,
    ) -> Any:
        """The logits of the last `kept` tokens, or of all if `kept` is 0. Updates `cache`.

        A `SizeError` means that the sizes fail a guard, and the step must run in eager.
        """
        shared, (batch, count) = KeyValues.backing(cache), ids.shape
        past = shared.length if shared else cache.get_seq_length()
        length = past + count
        if mask is not None and mask.shape != (batch, length):
            raise InputError(
                f"attention_mask has shape {list(mask.shape)}, but with the cache there are "
                f"{[batch, length]} tokens."
            )
        if past and (held := (shared.batch if shared else len(cache.layers[0].keys))) != batch:
            raise InputError(f"The cache holds {held} texts, but there are {batch}.")
        # A slice of the cache is traced as not contiguous, so it must never be the whole.
        needed = length if self._reads_spare else length + 1
        if not shared or needed > shared.capacity or not past:
            shared = KeyValues.adopt(cache, self._geometry, batch, needed)
        # Attention need not be causal, so the mask hides the spare capacity.
        width = shared.capacity if self._reads_spare else length
        visible = torch.zeros(batch, width, dtype=torch.bool)
        visible[:, :length] = True if mask is None else mask
        if shared.window and past >= shared.window and not self._is_chunked:
            # Eager's cache has dropped these keys, whether or not the model's own mask hides them.
            visible[:, : past - shared.window + 1] = False
        cache_positions = torch.arange(past, length)
        positions = cache_positions if positions is None else positions.long()
        positions = positions.expand(batch, count)
        last = torch.arange(max(count - kept, 0) if kept else 0, count)
        try:
            logits = self.compiled(
                ids.long(), positions, visible, cache_positions, last, shared.tensor
            )
        except (BadIndexError, SizeError):
            if ids.min() >= 0 and ids.max() < self._vocabulary:
                check_context(self._limit, length)
            raise
        shared.length = length
        output = self._output.__new__(self._output)  # `__init__` would take 2% of a step.
        output["logits"], output["cache"] = logits, cache
        if mask is not None:
            for name in self._mask_fields:
                output[name] = mask
        return output

    def _check(self, settings: Settings) -> Checked:
        """Raises a `MismatchError` unless the logits for a short padded batch are the model's."""
        if reason := why_unchecked(settings, ()):
            return Checked(unchecked=reason)
        forward = self._forward

        def own_step(ids: Any, mask: Any, positions: Any, cache: Any) -> Any:
            given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            return forward(**given, cache=cache, use_cache=True, return_dict=True)

        def compiled_step(ids: Any, mask: Any, positions: Any, cache: Any) -> Any:
            try:
                return self(ids, mask, positions, 0, cache)
            except SizeError:  # PyTorch runs such a step in `generate` too.
                return own_step(ids, mask, positions, cache)

        fast, eager = (_Steps(self._model, step) for step in (compiled_step, own_step))
        return compare_calls(fast, eager, [_example(self._vocabulary, settings)], settings)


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


def _probe(model: Any, forward: Callable[..., Any], mask: torch.Tensor) -> Any:
    """Run the model in eager on one token, to learn the form of its output and its cache."""
    try:
        with _leaving_no_trace(model):
            ids = torch.zeros_like(mask)
            return forward(input_ids=ids, attention_mask=mask, use_cache=True, return_dict=True)
    except Exception as error:
        raise UnsupportedError(f"it cannot start a cache from one token: {error}") from error


@contextmanager
def _leaving_no_trace(model: Any) -> Iterator[None]:
    """Undo what a call changes in a model. A short text resets dynamic RoPE's frequencies, say."""
    with Sandbox(model, ()).undone(), torch.no_grad():
        yield
