"""The key-value cache as one tensor, which compiled code updates in place.

To `transformers` it still looks like the layers of a `DynamicCache`. Beam search and cropping
assign to those layers, and the next compiled step then gathers them into a new tensor.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

BLOCK_SIZE = 32
"""Capacity is a multiple of this many tokens, so that sizes stay the same for many steps."""
_SPARE = 8
"""Spare capacity is at most an eighth of the length, plus a block, since attention may read it."""


class Geometry(NamedTuple):
    layers: int
    heads: int
    features: int
    dtype: torch.dtype

    def zeros(self, batch: int, capacity: int) -> torch.Tensor:
        shape = self.layers, 2, batch, self.heads, capacity, self.features
        return torch.zeros(shape, dtype=self.dtype)

    @staticmethod
    def of(cache: Any) -> Geometry | None:
        """The geometry of a cache after one token, if all keys and values have one shape."""
        if not is_ordinary(cache) or not all(layer.is_initialized for layer in cache.layers):
            return None
        kinds = {(x.shape, x.dtype) for layer in cache.layers for x in (layer.keys, layer.values)}
        if len(kinds) != 1 or cache.layers[0].keys.dim() != 4:
            return None
        (((batch, heads, length, features), dtype),) = kinds
        if (batch, length) != (1, 1):  # The model has added a prefix, or has run a layer twice.
            return None
        return Geometry(len(cache.layers), heads, features, dtype)


def is_ordinary(cache: Any) -> bool:
    """Whether `cache` holds the keys and values of every token so far, and nothing else."""
    return (
        type(cache) is DynamicCache
        and not cache.offloading
        and all(
            type(layer) in (_SharedLayer, DynamicLayer)
            or (type(layer) is DynamicSlidingWindowLayer and _is_whole(layer))
            for layer in cache.layers
        )
    )


def _is_whole(layer: Any) -> bool:
    return not layer.is_initialized or layer.keys.shape[-2] == layer.get_seq_length()


class KeyValues:
    """`tensor` is `[layer, key or value, batch, head, token, feature]`, filled up to `length`."""

    def __init__(self, tensor: torch.Tensor, length: int, window: int | None) -> None:
        self.tensor, self.length = tensor, length
        self.window = window
        """The sliding window's length, if all layers of the original cache had the same one."""
        _, _, self.batch, _, self.capacity, _ = tensor.shape
        self.is_current = True

    @staticmethod
    def backing(cache: Any) -> KeyValues | None:
        """The `KeyValues` that the layers of `cache` are views of, unless one was assigned to."""
        layers = getattr(cache, "layers", None)
        shared = layers[0].shared if layers and type(layers[0]) is _SharedLayer else None
        return shared if shared and shared.is_current else None

    @staticmethod
    def adopt(cache: Any, geometry: Geometry, batch: int, needed: int) -> KeyValues:
        """Move the contents of `cache` into a tensor with the capacity for `needed` tokens."""
        length, blocks = cache.get_seq_length(), math.ceil((needed + needed // _SPARE) / BLOCK_SIZE)
        shared = KeyValues(geometry.zeros(batch, blocks * BLOCK_SIZE), length, _window(cache))
        if old := KeyValues.backing(cache):
            shared.tensor[..., :length, :] = old.tensor[..., :length, :]
        elif length:
            for target, layer in zip(shared.tensor[..., :length, :], cache.layers, strict=True):
                target[0], target[1] = layer.keys, layer.values
        cache.layers[:] = [_SharedLayer(shared, i) for i in range(geometry.layers)]
        return shared


def _window(cache: Any) -> int | None:
    windows = {
        layer.shared.window
        if type(layer) is _SharedLayer
        else getattr(layer, "sliding_window", None)
        for layer in cache.layers
    }
    return windows.pop() if len(windows) == 1 else None


def _half(which: int) -> Any:
    """The property for a layer's keys (0) or values (1): a view of the tensor, until assigned."""

    def get(layer: _SharedLayer) -> Any:
        if which in layer.assigned:
            return layer.assigned[which]
        return layer.shared.tensor[layer.index, which, :, :, : layer.shared.length]

    def assign(layer: _SharedLayer, tensor: torch.Tensor | None) -> None:
        layer.assigned[which], layer.shared.is_current = tensor, False

    return property(get, assign)


class _SharedLayer(DynamicLayer):
    keys, values = _half(0), _half(1)

    def __init__(self, shared: KeyValues, index: int) -> None:
        self.shared, self.index = shared, index
        self.assigned: dict[int, torch.Tensor | None] = {}
        self.device, self.is_initialized = shared.tensor.device, True


class TracedCache(Cache):
    """The cache that the model gets during capture. New tokens go to `cache_positions`.

    The model sees the first `length` keys, or for None the whole capacity.
    """

    def __init__(
        self, tensor: torch.Tensor, cache_positions: torch.Tensor, length: int | None
    ) -> None:
        super().__init__(layers=[DynamicLayer() for _ in range(tensor.shape[0])])
        self.tensor, self._cache_positions, self._length = tensor, cache_positions, length

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        at = [torch.full((1,), layer_idx), None, None, None, self._cache_positions]
        new = torch.stack([key_states, value_states]).permute(3, 0, 1, 2, 4)
        self.tensor = torch.ops.aten.index_put.default(self.tensor, at, new)
        seen = self._seen()
        return seen[layer_idx, 0], seen[layer_idx, 1]

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._cache_positions[0]

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._seen().shape[-2], 0

    def _seen(self) -> torch.Tensor:
        return self.tensor if self._length is None else self.tensor.narrow(-2, 0, self._length)
