"""Tokens in, logits out: a model's compiled steps, and the rows of text that they extend.

The module's entry points are:

    step(ids, positions, mask, kept, *tables, *new_slots, *pools, *states, *sources)
        -> logits, *states, *extras
    encode(sources) -> hidden
    project(hidden) -> the keys and values of cross-attention

A step sees its rows as `transformers` sees a batch that is padded on the left: `mask` and each
table have a column for each token, and end with the new ones. It writes to the pools. A step that
`writes_states` writes to those too, and does not return them.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stridewise.dtypes import BY_NAME, Array
from stridewise.errors import BadIndexError, InputError, SizeError, UnsupportedError
from stridewise.generation.cache import PADDING, Cache, Row, stacked_states
from stridewise.generation.layout import Layout
from stridewise.saving import Module

_GRAIN = 32
"""Widths are padded to a multiple of this, so that a call's sizes stay the same for many steps."""
_CHUNK = 512
"""The most tokens of a row in one step, which bounds the memory that a long prompt takes."""
_STEP_TOKENS = 2048
"""The most tokens of all the rows in one step, so that a GPU can bind each activation."""


class ContextError(SizeError, IndexError):
    """The text is longer than the model's table of positions."""


def check_context(limit: int | None, length: int) -> None:
    if limit is not None and length > limit:
        raise ContextError(
            f"The text has reached {length} tokens, but the model's context is {limit}. "
            "Shorten the prompt, or ask for fewer tokens with max_new_tokens."
        )


class Engine:
    """It holds no state of a call, so threads can share it."""

    def __init__(self, module: Module, layout: Mapping[str, Any]) -> None:
        self.module, self.layout, self.form = module, layout, Layout.from_json(layout)
        self.vocabulary, self.context = self.form.vocabulary, self.form.context
        self.has_encoder = self.form.cross is not None

    def start(self, sources: int | Sequence[Any]) -> Rows:
        """So many empty rows, or with an encoder, an empty row for each unpadded source."""
        if isinstance(sources, int) == self.has_encoder:
            wanted = "a source for each row" if self.has_encoder else "the number of rows"
            raise InputError(f"This model starts from {wanted}.")
        if isinstance(sources, int):
            return Rows(self, Cache(self.form.cache, sources), None)
        return Rows(self, Cache(self.form.cache, len(sources)), self._encoded(sources))

    def _encoded(self, sources: Sequence[Any]) -> Cache:
        """Only sources of one shape are encoded together, so the encoder sees no padding."""
        assert self.form.cross
        arrays, cross = [*map(np.asarray, sources)], Cache(self.form.cross, len(sources))
        if not all(x.ndim and x.size for x in arrays):
            raise InputError("A source is empty.")
        dtype = BY_NAME[self.form.source_dtype].numpy
        groups = _grouped(range(len(arrays)), lambda i: arrays[i].shape)
        for group in (x for y in groups for x in _batches(y, arrays[y[0]].shape[-1])):
            batch = np.stack([arrays[i] for i in group])
            if not np.can_cast(batch.dtype, dtype, "same_kind"):
                raise InputError(f"The model takes sources of {dtype}, not {batch.dtype}.")
            try:
                hidden = self.module.encode(batch.astype(dtype, copy=False))
            except (BadIndexError, SizeError):
                if batch.dtype.kind == "i":
                    check_context(self.context, batch.shape[1])
                raise
            self.project(cross, group, hidden)
        if not self.form.masks_sources and len({x.length for x in cross.rows}) > 1:
            raise InputError("This model cannot mask its sources, so they must have one length.")
        return cross

    def project(self, cross: Cache, which: Sequence[int], hidden: Array) -> None:
        """Give the rows `which` of `cross` the keys and values of the encoder's results."""
        for i, slots in zip(which, cross.store(0, self.module.project(hidden))):
            cross.rows[i] = cross.empty._replace(length=len(slots), slots=(slots,))

    def step(
        self,
        cache: Cache,
        which: Sequence[int],
        ids: Array,
        positions: Array,
        mask: Array,
        kept: Array,
        sources: Sequence[Any] = (),
        fed: int = 0,
        keeps_states: bool = True,
    ) -> list[Array]:
        """Append `ids` to the rows `which`. Gives the logits of the tokens `kept`, and any extras.

        `fed` tokens of the same text went before. The windows count from the first of those.
        Unless it `keeps_states`, the rows as they were before a step cannot be put back after it.
        """
        (batch, count), width = ids.shape, mask.shape[1]
        rows, windows = [cache.rows[i] for i in which], cache.layout.windows
        new = [cache.take(i, ids.size).reshape(batch, count) for i in range(len(windows))]
        slots = [
            [np.concatenate((row.slots[i], y)) for row, y in zip(rows, x)]
            for i, x in enumerate(new)
        ]
        if self.form.writes_states:
            states = cache.writable_states(which, width, may_reuse=not keeps_states)
        else:
            states = stacked_states(rows, self.form.cache.states, width)
        others = *new, *cache.pools, *states, *sources

        def run(mask: Array) -> Any:
            widths = (
                min(mask.shape[1], x - 1 + fed + count) if x else mask.shape[1] for x in windows
            )
            return self.module.step(
                ids, positions, mask, kept, *map(_table, slots, widths), *others
            )

        try:
            logits, *extras = self._padded(run, mask) if count == 1 else run(mask)
        except (BadIndexError, SizeError):
            if ids.min() >= 0 and ids.max() < self.vocabulary:
                check_context(self.context, width)
            raise
        except UnsupportedError as error:
            raise UnsupportedError(
                f"The device cannot take a batch of {batch} with up to {width} tokens in each "
                f"text. Use fewer texts at a time, or shorter ones.\n{error}"
            ) from None
        if not self.form.writes_states:
            states, extras = extras[: len(states)], extras[len(states) :]
        for position, (i, row) in enumerate(zip(which, rows)):
            own = tuple(x[position] for x in slots)
            cache.rows[i] = Row(row.length + count, own, states, position)
        return [np.asarray(logits), *extras]

    def _padded(self, run: Callable[[Array], Any], mask: Array) -> Any:
        """`run` at a round width. A masked token might attend to the padding, so it gets none."""
        batch, width = mask.shape
        if not (self.form.takes_padding and (padding := -width % _GRAIN) and mask[:, -1].all()):
            return run(mask)
        padded = np.zeros((batch, padding + width), np.int64)
        padded[:, padding:] = mask
        try:
            return run(padded)
        except SizeError:  # The model's own tables may end within the padding.
            return run(mask)


class Rows:
    """A batch of texts, each of its own length. It belongs to one thread at a time."""

    def __init__(self, engine: Engine, cache: Cache, cross: Cache | None) -> None:
        self._engine, self._cache, self._cross = engine, cache, cross

    @property
    def lengths(self) -> list[int]:
        return [x.length for x in self._cache.rows]

    def extend(self, tokens: Sequence[Sequence[int]]) -> Array:
        """Append some tokens to each row. Returns the logits after each row's last, in f32."""
        cache = self._cache
        if len(tokens) != len(cache.rows) or not all(map(len, tokens)):
            raise InputError(f"Each of the {len(cache.rows)} rows needs at least one token.")
        before = [*cache.rows]
        try:
            logits = self._fed(tokens)
        except BaseException:
            cache.rows = before
            raise
        cache.trim()
        return logits.astype(np.float32, copy=False)

    def _fed(self, tokens: Sequence[Sequence[int]]) -> Array:
        """Each step takes as many tokens as its shortest row has left, so no token is padding."""
        form, cache = self._engine.form, self._cache
        most, fed = 1 if form.takes_one_token else _CHUNK, 0
        waiting = [*range(len(tokens))]
        logits = np.empty((len(tokens), form.vocabulary), np.float32)
        cache.reserve(total := sum(map(len, tokens)))
        while waiting:
            count = min(most, *(len(tokens[i]) - fed for i in waiting))
            groups = _grouped(waiting, lambda i: form.takes_padding or cache.rows[i].length)
            for which in (x for group in groups for x in _batches(group, count)):
                # If a later step fails, `extend` goes back to the states that it started from.
                keeps_states = not fed and len(which) * count < total
                new = [tokens[i][fed : fed + count] for i in which]
                found = self._step(which, new, fed, keeps_states)
                if len(which) == len(tokens):
                    logits = found
                else:
                    logits[which] = found
            fed += count
            waiting = [i for i in waiting if len(tokens[i]) > fed]
        return logits

    def _step(
        self, which: Sequence[int], tokens: Sequence[Sequence[int]], fed: int, keeps_states: bool
    ) -> Array:
        engine, ids = self._engine, np.array(tokens)
        if ids.dtype.kind not in "iu" or ids.ndim != 2:
            raise InputError("Tokens must be integers, in a list for each row.")
        lengths, count = [self._cache.rows[i].length for i in which], ids.shape[1]
        past, longest = np.array(lengths)[:, None], max(lengths)
        mask = (np.arange(longest, -count, -1) <= past).astype(np.int64)
        sources: list[Any] = []
        if self._cross:
            sources = source_arguments(self._cross, which)
            if engine.form.masks_sources:
                sources.append((sources[0] != PADDING).astype(np.int64))
        given = ids.astype(np.int64, copy=False), past + np.arange(count), mask
        last = np.array([count - 1])
        return engine.step(self._cache, which, *given, last, sources, fed, keeps_states)[0][:, 0]

    def select(self, indices: Sequence[int]) -> None:
        """Keep the rows at `indices`, which may drop, repeat and reorder them."""
        indices, count = [*map(operator.index, indices)], len(self._cache.rows)
        if not all(0 <= i < count for i in indices):
            raise InputError(f"There are {count} rows, so {indices} cannot be selected.")
        self._cache.select(indices)
        if self._cross:
            self._cross.select(indices)

    def crop(self, lengths: Sequence[int]) -> list[int]:
        """Forget each row's tail. A row whose window or state has moved on is left empty."""
        cache = self._cache
        if len(lengths) != len(cache.rows) or not all(
            0 <= n <= row.length for n, row in zip(lengths, cache.rows)
        ):
            raise InputError(f"Rows of {self.lengths} tokens cannot be cropped to {[*lengths]}.")
        cache.rows = [cache.cropped(x, int(n)) or cache.empty for x, n in zip(cache.rows, lengths)]
        return self.lengths


def source_arguments(cross: Cache, which: Sequence[int]) -> list[Any]:
    """The table and the pools of cross-attention. Sources are padded on the right."""
    rows = [cross.rows[i] for i in which]
    table = np.zeros((len(rows), max(x.length for x in rows)), np.int64)
    for line, row in zip(table, rows):
        line[: row.length] = row.slots[0]
    return [table, *cross.pools]


def _table(rows: Sequence[Array], width: int) -> Array:
    """The last `width` slots of each row, padded on the left."""
    table = np.zeros((len(rows), width), np.int64)
    for i, slots in enumerate(rows):
        table[i, -len(slots) :] = slots[-width:]
    return table


def _grouped(items: Iterable[int], key: Callable[[int], Hashable]) -> Iterable[list[int]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def _batches(rows: list[int], length: int) -> list[list[int]]:
    size = max(_STEP_TOKENS // length, 1)
    return [rows[i : i + size] for i in range(0, len(rows), size)]
