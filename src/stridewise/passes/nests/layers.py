"""Repeats the launches of one layer for the equal layers that a short program leaves out.

A launch defines a tensor in terms of other tensors and of weights. Since the layers are equal, that
stays true with all of those moved on by any number of layers. So if two stretches of launches are
the same but for a move by one layer, more can stand between them, and what follows moves on too.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from stridewise.ir.nests import Launch, Nests
from stridewise.ir.program import Value
from stridewise.ir.stages import Weight
from stridewise.passes.program.layers import KEPT, Layers, Place
from stridewise.weights.store import WeightStore


def repeat_layers(nests: Nests, layers: Layers, weights: WeightStore) -> Nests | None:
    """`nests` are those of the short program. None if no two of its layers came out alike."""
    short = _Short(nests, layers)
    launches = nests.launches
    for length in range(1, len(launches) // 2 + 1):
        for start in range(len(launches) - 2 * length + 1):
            if launches[start].nest == launches[start + length].nest and (
                following := short.following(start, length)
            ):
                return replace(nests, launches=short.repeated(start, length, following, weights))
    return None


class _Short:
    def __init__(self, nests: Nests, layers: Layers) -> None:
        self._nests, self._layers = nests, layers
        kept = enumerate(layers.weights[:KEPT])
        self._places = {name: Place(i, j) for i, names in kept for j, name in enumerate(names)}
        self._begun: dict[Value, int] = {}
        """The launch that first writes each tensor."""
        self._varying = {*layers.values}
        """The tensors that depend on a layer."""
        for i, launch in enumerate(nests.launches):
            self._varying.update(x for x in launch.tensors if self._is_a_layers_weight(x))
            if not self._varying.isdisjoint(launch.tensors):
                self._varying.update(launch.written)
            for x in launch.written:
                self._begun.setdefault(x, i)
        self._first_movable = self._after_the_first_layer()

    def _after_the_first_layer(self) -> int:
        """The launches from this one on have no op of the first layer fused into them.

        A chain of cheap ops may run through all the layers and be one expression, which has no
        launch to repeat.
        """
        program, values = self._layers.short, self._layers.values
        exposed = {x for x, place in values.items() if not place.layer}
        for op in program.operations:
            if any(x in exposed and x not in self._begun for x in op.operands):
                if op.has_effects:
                    return len(self._nests.launches)
                exposed.update(op.results)
        if not exposed.isdisjoint(program.results):
            return len(self._nests.launches)
        launches = enumerate(self._nests.launches, start=1)
        return max((i for i, x in launches if not exposed.isdisjoint(x.written)), default=0)

    def following(self, start: int, length: int) -> dict[Value, Value] | None:
        """For the tensors of one stretch, those of the next, if that is the next layer."""
        launches = self._nests.launches
        if start + length < self._first_movable:
            return None
        following: dict[Value, Value] = {}
        for this, other in zip(launches[start : start + length], launches[start + length :]):
            if replace(this, tensors=other.tensors, origins=other.origins) != other:
                return None
            for x, y in zip(this.tensors, other.tensors):
                if following.setdefault(x, y) is not y or not self._follows(x, y, start, length):
                    return None
        # What comes after the first stretch is moved on, so it may not reach back past that.
        later = (x for launch in launches[start + length :] for x in launch.tensors)
        stale = (x for x in (*later, *self._nests.outputs) if self._begun.get(x, start) < start)
        is_anchored = any(
            x in self._layers.values or self._is_a_layers_weight(x) for x in following
        )
        return following if is_anchored and self._varying.isdisjoint(stale) else None

    def _follows(self, x: Value, y: Value, start: int, length: int) -> bool:
        if isinstance(x, Weight):
            return isinstance(y, Weight) and y.sources == self._moved(x.sources, 1)
        if x is y:
            return x not in self._varying and self._begun.get(x, -1) < start
        if not start <= self._begun.get(y, -1) < start + 2 * length or y in self._nests.outputs:
            return False
        if place := self._layers.values.get(x):
            is_next = self._layers.values.get(y) == place._replace(layer=place.layer + 1)
            return is_next and (self._begun[y] < start + length) == (self._begun[x] < start)
        # A tensor that a pass has added means what the launch that writes it says.
        is_added = y not in self._layers.values and self._begun.get(x, -1) >= start
        return is_added and self._begun[y] == self._begun[x] + length

    def repeated(
        self, start: int, length: int, following: Mapping[Value, Value], weights: WeightStore
    ) -> tuple[Launch, ...]:
        """The second stretch stands once for each layer that is missing, and then once more."""

        @functools.cache
        def weight(x: Weight, layers: int) -> Weight:
            sources = self._moved(x.sources, layers)
            return replace(x, arrays=tuple(map(weights.__getitem__, sources)), sources=sources)

        def moved(launch: Launch, layers: int, values: Mapping[Value, Value]) -> Launch:
            tensors = (
                weight(x, layers) if self._is_a_layers_weight(x) else values.get(x, x)
                for x in launch.tensors
            )
            return replace(launch, tensors=tuple(tensors))

        launches, missing = self._nests.launches, len(self._layers.weights) - KEPT
        end = start + length
        repeated = [*launches[:end]]
        # The tensors of the first stretch, as the latest repetition has them.
        latest = {x: x for x, i in self._begun.items() if start <= i < end}
        for layers in range(missing):
            fresh = {following[x]: replace(following[x]) for x in latest}
            repeated += (moved(x, layers, latest | fresh) for x in launches[end : end + length])
            latest = {x: fresh[following[x]] for x in latest}
        return *repeated, *(moved(x, missing, latest) for x in launches[end:])

    def _is_a_layers_weight(self, x: Value) -> bool:
        return isinstance(x, Weight) and not self._places.keys().isdisjoint(x.sources)

    def _moved(self, names: Sequence[str], layers: int) -> tuple[str, ...]:
        places = (self._places.get(name) for name in names)
        weights = self._layers.weights
        return tuple(
            weights[x.layer + layers][x.position] if x else name for x, name in zip(places, names)
        )
