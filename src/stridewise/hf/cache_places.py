"""Where each tensor of a `transformers` cache lies in the engine's pools and states."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers import cache_utils as caches

from stridewise.errors import UnsupportedError
from stridewise.generation.layout import CacheLayout, PoolLayout, StateLayout

_LAYERS = (
    caches.DynamicLayer,
    caches.DynamicSlidingWindowLayer,
    caches.LinearAttentionLayer,
    caches.LinearAttentionAndFullAttentionLayer,
    caches.LinearAttentionAndSlidingWindowAttentionLayer,
    caches.DynamicCompressedLayer,
    caches.DynamicSlidingWindowCompressedLayer,
    caches.DummyLayer,
)
"""The layers whose behaviour the engine has. A subclass may have any other."""
_RECURRENT = ("conv_states", "recurrent_states")
STREAMS = "compressed_states"
"""What sparse attention keeps to choose its keys by: an entry for each group of tokens."""
_STATES = (*_RECURRENT, STREAMS, "compression_tails")


class Plane(NamedTuple):
    pool: int
    position: int


class StatePlace(NamedTuple):
    layer: int
    kind: str
    """The name of the layer's dict that holds it."""
    key: int | str

    @property
    def is_recurrent(self) -> bool:
        return self.kind in _RECURRENT

    def read(self, layers: Sequence[Any]) -> Any:
        return getattr(layers[self.layer], self.kind)[self.key]

    def write(self, layers: Sequence[Any], state: torch.Tensor) -> None:
        layer = layers[self.layer]
        getattr(layer, self.kind)[self.key] = state
        if not self.is_recurrent:
            return
        getattr(layer, f"is_{self.kind}_initialized")[self.key] = True
        layer.has_previous_state[self.key] = True
        layer.dtype, layer.device = state.dtype, state.device
        if self.kind == "conv_states":
            layer.conv_kernel_size[self.key] = state.shape[-1]


class Places(NamedTuple):
    layout: CacheLayout
    tables: Mapping[int, int]
    """The table of each layer that attends."""
    planes: Mapping[int, tuple[Plane, Plane]]
    """The keys and the values of each layer that stores its own."""
    states: Sequence[StatePlace]
    kinds: Sequence[tuple[type, int | None]]
    """The class and the window of each layer."""

    @staticmethod
    def of(
        cache: Any, length: int | None, groups: Mapping[StatePlace, int], shares_pools: bool
    ) -> Places:
        """For a cache that has seen one text of `length` tokens, or for None, one source.

        `groups` has the number of tokens in each entry of a stream. Unless the cache
        `shares_pools`, each layer has its own.
        """
        if type(cache) is not caches.DynamicCache:
            raise UnsupportedError(f"its state is a {type(cache).__name__}.")
        for layer in (x for x in cache.layers if type(x) not in _LAYERS):
            raise UnsupportedError(f"its cache has a {type(layer).__name__}.")
        windows: dict[int | None, int] = {}
        pools: dict[tuple[PoolLayout, int | None], list[Plane]] = {}
        tables: dict[int, int] = {}
        planes = {}

        def place(layer: int, x: Any) -> Plane:
            if x.dim() != 4 or len(x) != 1 or length not in (None, x.shape[2]):
                raise UnsupportedError("it caches more than one key and value for each token.")
            kind = PoolLayout(tables[layer], _name(x.dtype), 0, x.shape[1], x.shape[3])
            pool = pools.setdefault(key := (kind, None if shares_pools else layer), [])
            pool.append(Plane([*pools].index(key), len(pool)))
            return pool[-1]

        for i, layer in enumerate(cache.layers):
            if isinstance(layer, caches.DynamicLayer):
                tables[i] = windows.setdefault(_window(layer), len(windows))
                if layer.is_initialized:
                    planes[i] = place(i, layer.keys), place(i, layer.values)
        if length is None and [*windows] != [None]:
            raise UnsupportedError("its cross-attention has a window, or no cache.")
        states = [*_states(cache.layers)]
        tensors = [x.read(cache.layers) for x in states]
        if not (planes or states):
            raise UnsupportedError("it leaves its cache empty.")
        if any(len(x) != 1 for x in tensors):
            raise UnsupportedError("a recurrent state does not have a row for each text.")
        layout = CacheLayout(
            tuple(windows),
            tuple(kind._replace(planes=len(pool)) for (kind, _), pool in pools.items()),
            tuple(
                StateLayout(_name(x.dtype), tuple(x.shape[1:]), groups.get(place, 0))
                for place, x in zip(states, tensors)
            ),
        )
        return Places(layout, tables, planes, states, kinds_of(cache.layers))

    def stacked(self, layers: Sequence[Any], table: int) -> list[torch.Tensor]:
        """For each pool of `table`, what `layers` hold, as `[plane, head, row, token, feature]`."""
        pools: dict[int, list[torch.Tensor]] = {}
        for i, planes in self.planes.items():
            for plane, x in zip(planes, (layers[i].keys, layers[i].values)):
                if self.tables[i] == table:
                    pools.setdefault(plane.pool, []).append(x.transpose(0, 1))
        return [torch.stack(x) for x in pools.values()]


@contextmanager
def groups_noted(cache: Any) -> Iterator[Mapping[StatePlace, int]]:
    """The number of tokens in each entry of the streams that are written, which no cache keeps."""
    groups, update = {}, caches.Cache.update_compressed_states

    def noting(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(update).bind(cache, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        groups[StatePlace(given["layer_idx"], STREAMS, given["name"])] = given["group_size"]
        return update(cache, *args, **kwargs)

    cache.update_compressed_states = noting
    try:
        yield groups
    finally:
        del cache.update_compressed_states


def has_states(layer: Any) -> bool:
    return any(hasattr(layer, kind) for kind in _STATES)


def kinds_of(layers: Sequence[Any]) -> list[tuple[type, int | None]]:
    return [(type(x), _window(x)) for x in layers]


def gathered(pools: Sequence[torch.Tensor], plane: Plane, table: torch.Tensor) -> torch.Tensor:
    """`[row, head, token, feature]`. Compiled, it is not made: attention reads through `table`."""
    pool = pools[plane.pool]
    found = pool.select(0, plane.position).index_select(1, table.view(-1))
    found = found.view(pool.shape[1], *table.shape, pool.shape[3])
    return torch.clone(found.transpose(0, 1), memory_format=torch.contiguous_format)


def _window(layer: Any) -> int | None:
    return getattr(layer, "sliding_window", None)


def _states(layers: Sequence[Any]) -> Iterator[StatePlace]:
    for i, layer in enumerate(layers):
        for kind in _STATES:
            held = getattr(layer, kind, {})
            yield from (StatePlace(i, kind, key) for key, x in held.items() if x is not None)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
