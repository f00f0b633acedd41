"""The engine's steps behind the arguments, the results and the cache of a model's `forward`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from transformers import EncoderDecoderCache

from stridewise.compiler.settings import Settings
from stridewise.dtypes import Array
from stridewise.errors import InputError, SizeError, UnsupportedError
from stridewise.generation.cache import Cache
from stridewise.generation.engine import Engine, source_arguments
from stridewise.generation.layout import Layout
from stridewise.hf.pooled_cache import PooledCache, can_pool
from stridewise.hf.step_checks import Logits, example_ids
from stridewise.hf.step_functions import Source, StepFunctions
from stridewise.hf.steps import compile_steps
from stridewise.runtime.tensors import to_array, torch_framework
from stridewise.torch_private import pytree

_HIDDEN = "encoder_last_hidden_state"


def compile_adapter(
    model: Any, forward: Callable[..., Any], source: Source | None, options: Mapping[str, Any]
) -> Adapter:
    """`forward` is the model's original one, which runs in eager."""
    settings = Settings.of(options)
    functions = StepFunctions(model, forward, source, settings.target)
    known = {"logits", "cache", _HIDDEN, *functions.mask_fields}
    functions.extras = extras = [name for name in functions.probe if name not in known]
    refusal = UnsupportedError(f"it returns {', '.join(extras)} with its logits.")
    if not all(map(torch.is_tensor, pytree.tree_leaves([functions.probe[x] for x in extras]))):
        raise refusal
    engine = compile_steps(functions, _PaddedBatch(functions, settings), settings)
    if extras and engine.form.takes_one_token:  # Nothing says how to join those of the tokens.
        raise refusal
    return Adapter(functions, engine)


class Adapter:
    """Each row has a slot for each column of the batch, masked or not, as a cache in eager does."""

    def __init__(self, functions: StepFunctions, engine: Engine) -> None:
        self.functions, self.engine = functions, engine
        self._output: Any = type(functions.probe)
        self._extras = pytree.tree_structure({x: functions.probe[x] for x in functions.extras})

    def serves(self, ids: torch.Tensor, mask: Any, kept: int, cache: Any) -> bool:
        functions, count = self.functions, ids.shape[1]
        if functions.cross:
            if type(cache) is not EncoderDecoderCache:
                return False
            cross, updated = cache.cross_attention_cache, cache.is_updated
            cache = cache.self_attention_cache
            is_encoded = {bool(updated.get(i)) for i in functions.cross.planes}
            if is_encoded != {bool(cross.get_seq_length())} or not can_pool(cross, functions.cross):
                return False
        if not can_pool(cache, functions.places):
            return False
        if not self.engine.form.takes_one_token:
            return True
        if count > 1 and cache.get_seq_length() and not functions.continues_in_pieces:
            return False
        if mask is None or to_array(mask)[:, -count:].all():
            return True
        # Token by token, padding is skipped, so it must come first and its logits not be asked for.
        visible = to_array(mask) != 0
        is_on_the_left = (visible[:, 1:] >= visible[:, :-1]).all()
        return bool(not cache.get_seq_length() and is_on_the_left and visible[:, -kept:].all())

    def __call__(
        self, ids: Any, mask: Any, positions: Any, kept: int, cache: Any, source: Source | None
    ) -> Any:
        """The logits of the last `kept` tokens, or of all if `kept` is 0. Updates `cache`.

        A `SizeError` means that the sizes fail a guard, and the step must run in eager.
        """
        functions, (batch, count) = self.functions, ids.shape
        own = PooledCache.of(
            cache.self_attention_cache if source else cache, functions.places, batch
        )
        past, before = own.get_seq_length(), [*own.pooled.rows]
        if len(before) != batch:
            raise InputError(f"The cache holds {len(before)} texts, but there are {batch}.")
        visible = np.ones((batch, past + count), np.int64)
        if mask is not None and not functions.places.tables and mask.shape == ids.shape:
            visible[:, past:] = to_array(mask) != 0  # With no attention, it is for the new tokens.
        elif mask is not None:
            if mask.shape != visible.shape:
                raise InputError(
                    f"{functions.prefix}attention_mask has shape {list(mask.shape)}, but with the "
                    f"cache there are {list(visible.shape)} tokens."
                )
            visible[:] = to_array(mask) != 0
        places = np.empty((batch, count), np.int64)
        places[:] = np.arange(past, past + count) if positions is None else to_array(positions)
        given = to_array(ids).astype(np.int64, copy=False), places, visible
        is_new_source = source and not cache.cross_attention_cache.get_seq_length()
        sources = self._sources(cache, source) if source else []
        try:
            first = max(count - kept, 0) if kept else 0
            found = self._feed(own.pooled, *given, first, sources, 0 if own.has_windows else past)
        except BaseException:
            own.pooled.rows = before
            if is_new_source:
                cache.cross_attention_cache.reset()
                cache.is_updated.update(dict.fromkeys(cache.is_updated, False))
            raise
        if not own.is_recording:
            own.trim()
        logits, *extras = map(torch_framework().from_array, found)
        fields = {"logits": logits, "cache": cache, _HIDDEN: source and source.hidden}
        fields |= dict.fromkeys(functions.mask_fields, mask) | self._extras.unflatten(extras)
        output = self._output.__new__(self._output)  # `__init__` would take 2% of a step.
        for name in functions.probe:
            if fields[name] is not None:
                output[name] = fields[name]
        return output

    def _feed(
        self,
        cache: Cache,
        ids: Array,
        positions: Array,
        mask: Array,
        first: int,
        sources: list[Any],
        fed: int,
    ) -> list[Array]:
        """The logits from token `first` on, and the extras."""
        step, (batch, count) = self.engine.step, ids.shape
        rows, past = range(batch), mask.shape[1] - count
        if not self.engine.form.takes_one_token:
            return step(cache, rows, ids, positions, mask, np.arange(first, count), sources, fed)
        logits, only = [], np.zeros(1, np.int64)
        cache.reserve(ids.size)
        for i in range(count):
            given = ids[:, i : i + 1], positions[:, i : i + 1], mask[:, : past + i + 1]
            # If a later token fails, the cache goes back to the states that it started from.
            is_first = i == 0 and count > 1
            found = step(cache, rows, *given, only, sources, fed + i, keeps_states=is_first)
            logits += found[:1] * (i >= first)
            for row in np.flatnonzero(mask[:, past + i] == 0):
                cache.rows[row] = cache.rows[row]._replace(states=cache.empty.states, position=0)
        return [np.concatenate(logits, 1), *found[1:]]

    def _sources(self, cache: Any, source: Source) -> list[Any]:
        assert self.functions.cross
        rows = range(len(source.hidden))
        cross = PooledCache.of(cache.cross_attention_cache, self.functions.cross, len(rows))
        if not cross.get_seq_length():
            self.engine.project(cross.pooled, rows, to_array(source.hidden))
            cache.is_updated.update(dict.fromkeys(self.functions.cross.planes, True))
        rows = range(len(cross.pooled.rows))
        return [*source_arguments(cross.pooled, rows), *map(to_array, source.extras)]


class _PaddedBatch:
    """Two texts, of which the second is padded: a prompt, a token, a few more, and a token."""

    _PIECES, _PADDING = (7, 1, 2, 1), 2

    def __init__(self, functions: StepFunctions, settings: Settings) -> None:
        self._functions = functions
        self._source = functions.source and functions.source.repeated(2)
        ids = example_ids(functions, settings, 2, sum(self._PIECES))
        mask = torch.ones_like(ids)
        # `generate` pads the decoder of an encoder-decoder only if it is asked to.
        mask[1, : 0 if self._source else self._PADDING] = 0
        self.arguments = ids, mask, (mask.cumsum(1) - 1).clamp(min=0)

    def by_engine(self, engine: Engine, *arguments: Any) -> Logits:
        adapter = Adapter(self._functions, engine)

        def step(ids: Any, mask: Any, positions: Any, cache: Any, source: Any) -> Any:
            with suppress(SizeError):  # PyTorch runs such a step in `generate` too.
                return adapter(ids, mask, positions, _kept(engine.form), cache, source)
            return self._functions.own_step(ids, mask, positions, cache, source)

        return self._run(step, engine.form, *arguments)

    def by_model(self, layout: Layout, *arguments: Any) -> Logits:
        return self._run(self._functions.own_step, layout, *arguments)

    def _run(
        self, step: Callable[..., Any], layout: Layout, ids: Any, mask: Any, positions: Any
    ) -> Logits:
        cache, logits, start = self._functions.new_cache(), {}, 0
        pieces: tuple[int, ...] = self._PIECES
        if layout.takes_one_token and not self._functions.continues_in_pieces:
            pieces = pieces[0], *[1] * sum(pieces[1:])
        for number, count in enumerate(pieces, start=1):
            new = slice(start, start + count)
            visible = mask[:, : new.stop] if layout.cache.windows or not start else None
            output = step(ids[:, new], visible, positions[:, new], cache, self._source)
            logits[f"step {number}"], start = output.logits[:, -_kept(layout) :], new.stop
        return logits


def _kept(layout: Layout) -> int:
    return int(layout.takes_one_token)
