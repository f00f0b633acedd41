"""Weights by name: as the arrays that a program reads, and as the packed pieces of a build.

A model's parameter or buffer has its `state_dict` name. Any other weight has a generated name with
a `#` in it, which depends only on the data or on the weight that it is derived from. So within the
programs of one model, weights with the same name hold the same values.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from stridewise.dtypes import BY_NAME, Array, DType
from stridewise.weights.packing import Packing, as_bytes, covers, unpack

WeightStore: TypeAlias = Mapping[str, Array]
NO_WEIGHTS: WeightStore = {}

_RESERVED = re.compile(r"[#/\\]")
"""No name has a separator of folders, since saved files hold names and must reveal no path."""


def is_splat(data: Array) -> bool:
    """Whether `data` is one element, broadcast."""
    return data.size > 0 and not any(data.strides)


def literal(data: Array) -> bytes | None:
    """The one value of a weight that has no other. Kernels hold it in their code."""
    return bytes(data.flat[0].tobytes()) if data.size == 1 or is_splat(data) else None


def stacked(arrays: Sequence[Array]) -> Array:
    """Several arrays as a stack, or the only one as it is."""
    return np.stack(arrays) if len(arrays) > 1 else arrays[0]


def without_repeats(data: Array) -> Array:
    """The one element of a splat, or all of any other array."""
    return np.asarray(data.flat[0]) if is_splat(data) else data


def generated_name(data: Array, source: str = "") -> str:
    """A name made from a digest of `data`, and from the name of its source if it has one."""
    digest = hashlib.sha1(f"{data.dtype.name}{data.shape}".encode(), usedforsecurity=False)
    digest.update(as_bytes(without_repeats(data)).data)
    # The source's own digest is dropped, because it may cover data that has been trimmed away.
    return f"{_RESERVED.split(source)[0]}#{digest.hexdigest()[:20]}"


def derived_name(data: Array, sources: Iterable[str]) -> str:
    """A generated name from which `sources_of` tells the weights that `data` was computed from."""
    named = dict.fromkeys(x for source in sources for x in sources_of(source) if x)
    return generated_name(data, ",".join(named))


def is_generated(name: str) -> bool:
    return "#" in name


def sources_of(name: str) -> list[str]:
    """The model's own names for the weights that this one is, or is derived from."""
    return _RESERVED.split(name)[0].split(",") if is_generated(name) else [name]


def free_name(data: Array, wanted: str, weights: WeightStore) -> str:
    """`wanted`, unless it is empty, is taken or has a reserved character."""
    is_free = wanted and wanted not in weights and not _RESERVED.search(wanted)
    return wanted if is_free else generated_name(data, wanted)


class Packed(NamedTuple):
    """The bytes of one weight, or of several end to end, as kernels read them."""

    offset: int
    """The number by which a plan's addresses refer to it."""
    data: Array
    sources: tuple[str, ...]
    """The names of the weights that it holds."""
    packing: Packing | None


class WeightType(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class PackedStore:
    """Weights that exist only as packed pieces, from which they can be unpacked exactly."""

    types: Mapping[str, WeightType]
    """A splat is stored as its one element, with rank 0."""
    pieces: tuple[Packed, ...]
    unchanged: Callable[[], AbstractContextManager[object]] = nullcontext
    """Guards each reading of the pieces. Those in a mapped file can be overwritten."""

    @staticmethod
    def of(weights: WeightStore, packed: Iterable[Packed]) -> PackedStore:
        """A store that refers to the pieces of builds, and copies the weights that they lack."""
        arrays = {name: without_repeats(data) for name, data in weights.items()}
        types = {name: WeightType(BY_NAME[x.dtype.name], x.shape) for name, x in arrays.items()}
        pieces = _fewest([x for x in packed if types.keys() >= set(x.sources)], types)
        held = {name for piece in pieces for name in piece.sources}
        # These are copied, since an array may be the live module's own memory.
        pieces += [
            Packed(0, as_bytes(np.array(data, order="C")), (name,), None)
            for name, data in arrays.items()
            if name not in held
        ]
        return PackedStore(types, tuple(pieces))

    def joined(self, names: Sequence[str]) -> Array:
        """The bytes of some weights, end to end."""
        weights = self.unpacked(names)
        return np.concatenate([as_bytes(weights[name]) for name in names])

    def unpacked(self, names: Iterable[str]) -> WeightStore:
        wanted = set(names)
        stacks: dict[tuple[str, ...], Array] = {}
        for _, data, sources, packing in self.pieces:
            if not wanted.isdisjoint(sources):
                if sources not in stacks:
                    size = sum(self.types[name].bytes for name in sources)
                    stacks[sources] = np.zeros(size, np.uint8)
                with self.unchanged():
                    unpack(data, packing, stacks[sources])
        weights = {}
        for sources, rest in stacks.items():
            for name in sources:
                kind = self.types[name]
                data, rest = rest[: kind.bytes], rest[kind.bytes :]
                weights[name] = data.view(kind.dtype.numpy).reshape(kind.shape)
        return weights


def _fewest(pieces: Sequence[Packed], types: Mapping[str, WeightType]) -> list[Packed]:
    """The pieces that restore whole weights, in their order, less those that repeat others."""
    families: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for position, piece in enumerate(pieces):
        if not (piece.packing and piece.packing.mixing):
            families[piece.sources].append(position)
    chosen: list[int] = []
    held: set[str] = set()
    for sources in sorted(families, key=lambda sources: -len(set(sources))):
        size, family = sum(types[name].bytes for name in sources), families[sources]
        for group in (*([position] for position in family), family):
            if not held.issuperset(sources) and covers((pieces[i].packing for i in group), size):
                chosen += group
                held.update(sources)
    return [pieces[position] for position in sorted(chosen)]
