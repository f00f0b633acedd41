"""A model's own code as the engine's entry points: functions of tensors, to run or to trace."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, EncoderDecoderCache

from stridewise import dtypes
from stridewise.errors import UnsupportedError
from stridewise.generation.layout import Layout
from stridewise.hf.cache_places import Places, gathered, groups_noted
from stridewise.runtime.tensors import to_array
from stridewise.support.forking import cached_property
from stridewise.targets.families import find_target
from stridewise.torch_private import pytree, require_of_sizes
from stridewise.verification.comparison import default_tolerance, relative_l2
from stridewise.verification.sandbox import Sandbox

_MASK = "attention_mask"
_PROBED_TEXTS = 8


class Source(NamedTuple):
    """What the decoder of an encoder-decoder is told of the encoder's work."""

    output: type
    """The class of the encoder's result."""
    hidden: torch.Tensor
    fields: Mapping[str, torch.Tensor]
    """The result's other tensors."""
    mask: torch.Tensor | None

    @staticmethod
    def of(result: Any, mask: torch.Tensor | None) -> Source:
        fields = {name: x for name, x in result.items() if isinstance(x, torch.Tensor)}
        return Source(type(result), fields.pop("last_hidden_state"), fields, mask)

    @property
    def extras(self) -> list[torch.Tensor]:
        """The tensors that every step takes."""
        return [*self.fields.values(), *([] if self.mask is None else [self.mask])]

    @property
    def kind(self) -> Hashable:
        """Equal for sources that one build serves."""
        return self.output, *self.fields, *((x.dtype, x.dim()) for x in self.extras)

    def replaced(self, hidden: torch.Tensor, extras: Sequence[torch.Tensor]) -> Source:
        mask = None if self.mask is None else extras[-1]
        return Source(self.output, hidden, dict(zip(self.fields, extras)), mask)

    def repeated(self, count: int) -> Source:
        """A batch of copies of the first row."""
        hidden, *extras = (x[[0] * count].detach() for x in (self.hidden, *self.extras))
        return self.replaced(hidden, extras)

    def as_example(self) -> Source:
        """The first row, with at least two tokens: tracing takes a size of 1 for a constant."""
        row = self.repeated(1)
        if row.hidden.shape[1] > 1:
            return row
        hidden, *extras = (
            x[:, [0, 0]] if x.shape[:2] == (1, 1) else x for x in (row.hidden, *row.extras)
        )
        return self.replaced(hidden, extras)

    @property
    def arguments(self) -> dict[str, Any]:
        result = self.output(last_hidden_state=self.hidden, **self.fields)
        return {"encoder_outputs": result} | ({} if self.mask is None else {_MASK: self.mask})


class StepFunctions:
    def __init__(
        self, model: Any, forward: Callable[..., Any], source: Source | None, target: str = "cpu"
    ) -> None:
        """`forward` runs in eager. `source` is an example, for an encoder-decoder."""
        self.model, self._forward, self.source = model, forward, source and source.as_example()
        self.prefix = "decoder_" if source else ""
        parameters = inspect.signature(model.forward).parameters
        self.takes_positions = f"{self.prefix}position_ids" in parameters
        self._keeps_few = "logits_to_keep" in parameters
        self._config = model.config.get_text_config(decoder=True)
        one = torch.ones(1, 1, dtype=torch.long)
        try:
            if source and self.takes_positions:  # `generate` gives such a model none.
                self.takes_positions = self.counts_from_zero
            cache = self.new_cache()
            with self.leaving_no_trace(), groups_noted(cache) as groups:
                self.probe = self.own_step(one - 1, one, one - 1, cache, self.source)
        except Exception as error:
            raise UnsupportedError(f"it cannot start a cache from one token: {error}") from error
        self.extras: Sequence[str] = ()
        """The other fields of the model's output whose tensors a step returns."""
        self.mask_fields = [name for name, x in self.probe.items() if x is one]
        if self.probe.get("cache") is not cache:
            raise UnsupportedError("it does not return the cache that it is given.")
        # A GPU limits a tensor's size, and layers with their own pools can share their kernels.
        is_for_gpu = find_target(target).has_workgroups
        shares = not is_for_gpu
        self.places = Places.of(cache.self_attention_cache if source else cache, 1, groups, shares)
        self.cross = Places.of(cache.cross_attention_cache, None, {}, shares) if source else None
        names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
        self.layout = Layout(
            vocabulary=self.probe.logits.shape[-1],
            context=next(filter(None, (getattr(self._config, x, None) for x in names)), None),
            cache=self.places.layout,
            cross=self.cross.layout if self.cross else None,
            masks_sources=bool(source and source.mask is not None),
            takes_one_token=bool(self.places.states),
            writes_states=is_for_gpu and bool(self.places.states),
        )

    @cached_property
    def counts_from_zero(self) -> bool:
        """Whether a call with no positions means each token's column.

        Some models skip the padding instead, start from another number, or start again in each
        call, whatever the cache holds.
        """
        columns = torch.arange(4)[None]
        ids, mask = 3 - columns, (columns != 1).long()

        def last_logits(is_counted: bool) -> Iterator[torch.Tensor]:
            cache = self.new_cache()
            for new in slice(0, 3), slice(3, 4):
                given = ids[:, new], mask[:, : new.stop], columns[:, new] if is_counted else None
                yield self.own_step(*given, cache, self.source).logits[:, -1]

        with self.leaving_no_trace():
            own, counted = ([*last_logits(x)] for x in (False, True))
        return all(map(torch.equal, own, counted))

    @cached_property
    def continues_in_pieces(self) -> bool:
        """Whether a call with several tokens starts from the state in the cache. Some forget it."""
        with suppress(Exception):
            return self.ignores_cuts((2, 2), (2, 1, 1))
        return False

    def ignores_cuts(self, *cuts: Sequence[int]) -> bool:
        """Whether two ways of cutting some texts into calls give the same logits and states.

        A small difference in the formulas shows in a state long before it does in the logits.
        """
        shape, generator = (_PROBED_TEXTS, sum(cuts[0])), torch.Generator().manual_seed(0)
        ids = torch.randint(self.layout.vocabulary, shape, generator=generator)
        positions = torch.arange(shape[1]).expand(shape)
        source = self.source and self.source.repeated(_PROBED_TEXTS)

        def results(counts: Sequence[int]) -> list[torch.Tensor]:
            cache = self.new_cache()
            for start, end in itertools.pairwise((0, *itertools.accumulate(counts))):
                mask = torch.ones_like(ids[:, :end]) if self.places.tables else None
                given = ids[:, start:end], mask, positions[:, start:end], cache, source
                logits = self.own_step(*given).logits[:, -1]
            layers = (cache.self_attention_cache if source else cache).layers
            return [logits, *(x.read(layers) for x in self.places.states if x.is_recurrent)]

        with self.leaving_no_trace():
            pairs = zip(*map(results, cuts))
            errors = [relative_l2({"": to_array(a)}, {"": to_array(b)}) for a, b in pairs]
        return all(x <= 3 * self.tolerance for x in errors)

    @property
    def tolerance(self) -> float:
        return default_tolerance(dtypes.BY_NAME[str(self.model.dtype).removeprefix("torch.")])

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Undo what calls change in the model. A short text resets dynamic RoPE, say."""
        with Sandbox(self.model, ()).undone(), torch.no_grad():
            yield

    def new_cache(self) -> Any:
        """The empty cache that `generate` would make."""
        own = DynamicCache(config=self._config)
        return EncoderDecoderCache(own, _with_no_windows(len(own))) if self.source else own

    def own_step(
        self, ids: Any, mask: Any, positions: Any, cache: Any, source: Source | None, **more: Any
    ) -> Any:
        """The model's `forward`, called as `generate` calls it."""
        given = {"input_ids": ids, _MASK: mask}
        if self.takes_positions:
            given["position_ids"] = positions
        given = {self.prefix + name: x for name, x in given.items()}
        given |= source.arguments if source else {}
        return self._forward(
            **given, cache=cache, use_cache=cache is not None, return_dict=True, **more
        )

    def encode(self, source: torch.Tensor) -> Any:
        given = {self.model.main_input_name: source}
        return self.model.get_encoder()(**given, return_dict=True).last_hidden_state

    def project(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        """A first step, for the keys and values that it caches. Compiling drops the rest."""
        assert self.source and self.cross
        one, cache = hidden.new_ones(hidden.shape[0], 1, dtype=torch.long), self.new_cache()
        self.own_step(one - 1, one, one - 1, cache, Source(self.source.output, hidden, {}, None))
        return self.cross.stacked(cache.cross_attention_cache.layers, 0)

    def step(self, ids: Any, positions: Any, mask: Any, kept: Any, *rest: Any) -> tuple[Any, ...]:
        """The engine's `step`, but it writes to no argument, and returns the new pools last."""
        layout, others = self.places.layout, iter(rest)
        tables, slots, pools, states = (
            [*itertools.islice(others, len(x))]
            for x in (layout.windows, layout.windows, layout.pools, layout.states)
        )
        for window, table in zip(layout.windows, tables):
            if window is None:
                require_of_sizes(table.shape[1] == mask.shape[1])
        own = _StepCache(self._config, self.places, mask.shape[1], tables, slots, pools)
        own.past = mask.shape[1] - ids.shape[1]
        for place, state in zip(self.places.states, states):
            place.write(own.layers, state.clone())
        cache, source = self._with_source(own, *others) if self.source else (own, None)
        more = {"logits_to_keep": kept} if self._keeps_few else {}
        mask = mask if tables else None  # Only attention looks back at masked tokens.
        output = self.own_step(ids, mask, positions, cache, source, **more)
        logits = output.logits if self._keeps_few else output.logits[:, kept]
        extras = pytree.tree_leaves([output[name] for name in self.extras])
        states = [x.read(own.layers) for x in self.places.states]
        return logits, *states, *extras, *own.pools

    def _with_source(self, own: Any, table: torch.Tensor, *rest: Any) -> tuple[Any, Source]:
        assert self.source and self.cross
        cross, count = _with_no_windows(len(own)), len(self.cross.layout.pools)
        for i, planes in self.cross.planes.items():
            layer: Any = cross.layers[i]
            layer.keys, layer.values = (gathered(rest[:count], x, table) for x in planes)
            layer.is_initialized = True
        cache = EncoderDecoderCache(own, DynamicCache())
        cache.cross_attention_cache, cache.is_updated = (
            cross,
            dict.fromkeys(self.cross.planes, True),
        )
        # Only its shape should matter now. If more does, the logits show it.
        like = self.source.hidden
        hidden = torch.full((*table.shape, *like.shape[2:]), torch.nan, dtype=like.dtype)
        return cache, self.source.replaced(hidden, rest[count:])


def _with_no_windows(layers: int) -> DynamicCache:
    """The cache of cross-attention, to which the windows in the config do not apply."""
    return DynamicCache([(None, None)] * layers)


class _StepCache(DynamicCache):
    """The cache of one step. Its layers are those of `transformers`, but hold no keys or values."""

    past: Any

    def __init__(
        self,
        config: Any,
        places: Places,
        width: Any,
        tables: Sequence[torch.Tensor],
        slots: Sequence[torch.Tensor],
        pools: list[torch.Tensor],
    ) -> None:
        super().__init__(config=config)
        self._places, self._width, self._tables, self._slots = places, width, tables, slots
        self.pools = pools

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (keys, values), table = self._places.planes[layer_idx], self._places.tables[layer_idx]
        for plane, new in (keys, key_states), (values, value_states):
            at = [torch.full((1, 1), plane.position), None, self._slots[table]]
            pool = self.pools[plane.pool]
            self.pools[plane.pool] = torch.ops.aten.index_put.default(pool, at, new.transpose(1, 2))
        seen = self._tables[table]
        return gathered(self.pools, keys, seen), gathered(self.pools, values, seen)

    def update_compressed_states(
        self,
        states: Any,
        layer_idx: int,
        attention_mask: Any,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Any = None,
        groups: Any = None,
    ) -> Any:
        """The engine has made room already. `attention_mask` counts the tokens up to each."""
        layer: Any = self.layers[layer_idx]
        if tail is not None:
            layer.compression_tails[name] = tail
        before = attention_mask[:, -query_length - 1, None] // group_size
        at = torch.arange(states.shape[0])[:, None], before + torch.arange(states.shape[1])
        layer.compressed_states[name] = layer.compressed_states[name].index_put(at, states)
        return layer.compressed_states[name]

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[Any, Any]:
        tables = self._places.tables
        if not tables:
            return self._width, 0
        keys = self._tables[tables.get(layer_idx, 0)].shape[1]
        return keys, self._width - keys
