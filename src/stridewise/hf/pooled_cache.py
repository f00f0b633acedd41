"""A `DynamicCache` whose contents lie in the engine's pools for as long as nothing looks at them.

What `generate` does to a cache between steps is done to its rows. Anything else reads `layers`,
which puts the tensors back, and the next compiled step pools them again.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers import DynamicCache, DynamicLayer

from stridewise.generation.cache import Cache, Row, stacked_states
from stridewise.hf.cache_places import Places, gathered, kinds_of
from stridewise.runtime.tensors import to_array, torch_framework


def can_pool(cache: Any, places: Places) -> bool:
    """Whether `cache` is one that the model would make, or one with no windows."""
    if type(cache) is PooledCache and cache.places is places:
        return True
    if type(cache) not in (DynamicCache, PooledCache) or cache.offloading:
        return False
    layers = cache.layers
    if places.states:  # Recording keeps each token's state, and a step has only the last.
        return kinds_of(layers) == places.kinds and not any(map(_records, layers))
    is_plain = all(type(x) is DynamicLayer for x in layers)
    is_complete = len(layers) > max(places.planes) or not (layers or cache.get_seq_length())
    return kinds_of(layers) == places.kinds or (is_plain and is_complete)


def _records(layer: Any) -> bool:
    return bool(getattr(layer, "record_past", False))


def _of_the_layers(name: str) -> Any:
    """A property that needs only the kinds of the layers."""
    return property(operator.attrgetter(f"_emptied.{name}"))


class PooledCache(DynamicCache):
    pooled: Cache
    places: Places
    has_windows: bool
    """Whether the layers have the model's windows. Otherwise attention is given every key."""
    is_recording: bool
    _emptied: Any

    is_compileable, is_croppable = _of_the_layers("is_compileable"), _of_the_layers("is_croppable")
    is_linear, is_sliding = _of_the_layers("is_linear"), _of_the_layers("is_sliding")

    @staticmethod
    def of(cache: Any, places: Places, batch: int) -> PooledCache:
        """Pool `cache`, which `can_pool` allows, in place. If it is empty, it gets `batch` rows."""
        if type(cache) is not PooledCache:
            layers = cache.layers
            layers += (
                DynamicLayer() for _ in range(len(layers), max(places.planes, default=-1) + 1)
            )
            pooled = _pooled(layers, places)
            for i in places.planes:
                layers[i].keys = layers[i].values = None
            vars(cache).update(
                pooled=pooled,
                places=places,
                has_windows=kinds_of(layers) == places.kinds,
                is_recording=any(map(_records, layers)),
                _emptied=transformers.Cache(layers=layers),
            )
            cache.__class__ = PooledCache
        if not cache.get_seq_length():
            cache.pooled.rows = [cache.pooled.empty] * batch
        return cache  # type: ignore[no-any-return]

    @property
    def layers(self) -> Any:
        """The layers with their tensors. The cache is a plain `DynamicCache` again."""
        layers = self._emptied.layers
        _fill(layers, self.places, self.pooled)
        self.__class__ = DynamicCache  # type: ignore[assignment]
        for name in PooledCache.__annotations__:
            del vars(self)[name]
        return layers

    @layers.setter
    def layers(self, layers: Any) -> None:
        self._plain().layers = layers

    def _plain(self) -> Any:
        _ = self.layers
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __len__(self) -> int:
        return len(self._emptied)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        rows = self.pooled.rows
        return rows[0].length if rows and layer_idx < len(self) else 0

    def trim(self) -> None:
        if self.has_windows:
            self.pooled.trim()

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        if self.get_seq_length():
            self.pooled.select(torch.arange(len(self.pooled.rows))[indices].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.pooled.rows)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        length = max(self.get_seq_length() + int(tokens_to_remove), 0)
        if tokens_to_remove <= 0 and not self.places.states:
            rows = [self.pooled.cropped(x, length) for x in self.pooled.rows]
            if None not in rows:
                self.pooled.rows = [x for x in rows if x]
                return self.trim()
        self._plain().crop(tokens_to_remove)


def _pooled(layers: Sequence[Any], places: Places) -> Cache:
    cache = Cache(places.layout, 0)
    first = layers[next(iter(places.planes))] if places.planes else layers[places.states[0].layer]
    length = int(first.get_seq_length())
    if not places.planes and first.has_previous_state[places.states[0].key]:
        length = max(length, 1)  # Not every model counts its tokens.
    if length:
        blocks = (
            [*map(to_array, places.stacked(layers, i))] for i in range(len(cache.empty.slots))
        )
        slots = [cache.store(i, x) if x else None for i, x in enumerate(blocks)]
        states = [np.array(to_array(x.read(layers))) for x in places.states]
        batch = len(states[0] if states else first.keys)
        unused = cache.empty.slots
        cache.rows = [
            Row(length, tuple(y if x is None else x[i] for x, y in zip(slots, unused)), states, i)
            for i in range(batch)
        ]
    return cache


def _fill(layers: Sequence[Any], places: Places, cache: Cache) -> None:
    tensor, length = torch_framework().from_array, cache.rows[0].length if cache.rows else 0
    if not length:
        for i in places.planes:
            layers[i].is_initialized = False
            layers[i].reset()
        return
    pools = [tensor(x.numpy()) for x in cache.pools]
    tables = [tensor(np.stack(x)) for x in zip(*(row.slots for row in cache.rows))]
    for i, planes in places.planes.items():
        layer, table = layers[i], tables[places.tables[i]]
        if layer.is_sliding:
            layer.cumulative_length = length
            table = (
                table if layer.record_past else table[:, 1 - layer.sliding_window :].contiguous()
            )
        layer.keys, layer.values = (gathered(pools, x, table) for x in planes)
        layer.device, layer.is_initialized = layer.keys.device, True
    kinds = places.layout.states
    for place, kind, state in zip(places.states, kinds, stacked_states(cache.rows, kinds, length)):
        values = np.asarray(state)[:, : kind.entries(length)] if kind.group else state
        place.write(layers, tensor(np.array(values)))
        layers[place.layer].cumulative_length_linear = torch.tensor(length)
