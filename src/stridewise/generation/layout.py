"""What a model's compiled steps take and keep, in the form that a file stores."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class PoolLayout(NamedTuple):
    """An array `[plane, head, slot, feature]`. A plane is the keys or the values of one layer."""

    table: int
    """The position of the window whose slots it has."""
    dtype: str
    planes: int
    heads: int
    features: int


class StateLayout(NamedTuple):
    """What a convolution, a state-space layer or an indexer keeps for a row. It starts as zeros."""

    dtype: str
    shape: tuple[int, ...]
    group: int = 0
    """If not 0, the first dimension grows, to have an entry for each group of so many tokens."""

    def entries(self, length: int) -> int:
        return -(-length // self.group)


class CacheLayout(NamedTuple):
    windows: tuple[int | None, ...] = ()
    """For each table of slots, how many keys a token attends to: None for all."""
    pools: tuple[PoolLayout, ...] = ()
    states: tuple[StateLayout, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {
            "windows": [*self.windows],
            "pools": [x._asdict() for x in self.pools],
            "states": [x._asdict() | {"shape": [*x.shape]} for x in self.states],
        }

    @staticmethod
    def from_json(json: Mapping[str, Any]) -> CacheLayout:
        return CacheLayout(
            tuple(json["windows"]),
            tuple(PoolLayout(**x) for x in json["pools"]),
            tuple(StateLayout(**x | {"shape": tuple(x["shape"])}) for x in json["states"]),
        )


class Layout(NamedTuple):
    vocabulary: int
    context: int | None
    cache: CacheLayout
    cross: CacheLayout | None = None
    """The keys and values of cross-attention, if there is an encoder."""
    source_dtype: str = "int64"
    masks_sources: bool = False
    """Whether a step takes a mask of the sources, so that they may differ in length."""
    takes_padding: bool = False
    """Whether masked columns to the left of a text leave its logits as they are."""
    takes_one_token: bool = False
    """Whether a step takes only one token of each row."""
    writes_states: bool = False
    """Whether a step overwrites its states, so that they stay on a GPU, or returns new ones."""

    def to_json(self) -> dict[str, Any]:
        cross = self.cross.to_json() if self.cross else None
        json = self._asdict() | {"cache": self.cache.to_json(), "cross": cross}
        if not self.writes_states:  # Earlier releases refuse the key.
            del json["writes_states"]
        return json

    @staticmethod
    def from_json(json: Mapping[str, Any]) -> Layout:
        cross = CacheLayout.from_json(json["cross"]) if json["cross"] else None
        return Layout(**{**json, "cache": CacheLayout.from_json(json["cache"]), "cross": cross})
