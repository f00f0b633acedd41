"""Finds a run of equal layers in a program, and leaves out all but the first few.

The passes then work on the short program, and `passes.nests.layers` repeats a layer's launches.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise.ir.program import Constant, Operation, Program, Value
from stridewise.weights.store import literal

KEPT = 4
"""Fusion crosses the borders of layers, so it takes this many to have two that come out alike."""
_FEWEST_DROPPED = 2
_MOST_PERIODS = 32


class Place(NamedTuple):
    layer: int
    position: int


class Layers(NamedTuple):
    short: Program
    values: Mapping[Value, Place]
    """The tensors that the kept layers compute."""
    weights: Sequence[Sequence[str]]
    """For every layer, the names of the weights that only it reads."""


class _Wiring(NamedTuple):
    """Where a layer's operands come from."""

    pattern: tuple[Hashable, ...]
    """Equal for equal layers."""
    weights: Sequence[str]


def find_layers(program: Program) -> Layers | None:
    constants = {op.results[0]: op for op in program.operations if isinstance(op, Constant)}
    body = _weights_where_used(program)
    numbers: dict[Hashable, int] = {}
    sequence = [numbers.setdefault(op.structure, len(numbers)) for op in body]
    for start, period, count in sorted(_runs(sequence), key=lambda x: x[1] * (KEPT - x[2])):
        if found := _shortened(program, body, constants, start, period, count):
            return found
    return None


def _weights_where_used(program: Program) -> list[Operation]:
    """The ops but the constants. What only prepares a weight comes just before its first reader."""
    static: dict[Value, Operation] = {}
    body: dict[Operation, None] = {}

    def add(values: Sequence[Value]) -> None:
        for op in (static[x] for x in values if x in static):
            if op not in body and not isinstance(op, Constant):
                add(op.operands)
                body[op] = None

    for op in program.operations:
        is_static = bool(op.operands) and all(x in static for x in op.operands)
        if isinstance(op, Constant) or (is_static and not op.has_effects):
            static |= dict.fromkeys(op.results, op)
        else:
            add(op.operands)
            body[op] = None
    add(program.results)
    return [*body]


def _runs(sequence: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The start, the period and the count of each repetition through the middle of `sequence`."""
    middle, end = len(sequence) // 2, len(sequence)
    longest = end // (KEPT + _FEWEST_DROPPED)
    periods = (p for p in range(1, longest + 1) if sequence[middle + p] == sequence[middle])
    for period in itertools.islice(periods, _MOST_PERIODS):
        first = last = middle
        while first and sequence[first - 1] == sequence[first - 1 + period]:
            first -= 1
        while last + period < end and sequence[last] == sequence[last + period]:
            last += 1
        count = (last + period - first) // period
        if count >= KEPT + _FEWEST_DROPPED:
            yield last + period - count * period, period, count


def _shortened(
    program: Program,
    body: Sequence[Operation],
    constants: Mapping[Value, Constant],
    start: int,
    period: int,
    count: int,
) -> Layers | None:
    """The first layer of a run only says where the second one's operands come from."""
    layers = [body[start + i * period :][:period] for i in range(count)]
    made = [[x for op in layer for x in op.results] for layer in layers]
    places = {x: Place(i, j) for i, values in enumerate(made) for j, x in enumerate(values)}
    readers: dict[str, set[int | None]] = {}
    for i, op in enumerate(body):
        layer = (i - start) // period if start <= i < start + count * period else None
        for x in filter(constants.__contains__, op.operands):
            readers.setdefault(constants[x].name, set()).add(layer)
    for x in filter(constants.__contains__, program.results):
        readers.setdefault(constants[x].name, set()).add(None)

    def wiring(i: int) -> _Wiring:
        own: dict[str, int] = {}

        def source(x: Value) -> Hashable:
            if x in constants:
                name = constants[x].name
                if (value := literal(program.weights[name])) is not None:
                    return value
                return own.setdefault(name, len(own)) if readers[name] == {i} else name
            place = places.get(x)
            is_near = place and i - place.layer <= 1
            return (i - place.layer, place.position) if place and is_near else x

        return _Wiring(tuple(source(x) for op in layers[i] for x in op.operands), [*own])

    wirings = [*map(wiring, range(count))]
    streaks = itertools.groupby(range(1, count), lambda i: wirings[i].pattern)
    streak = max(([*x] for _, x in streaks), key=len)
    if len(streak) < KEPT + _FEWEST_DROPPED:
        return None
    first, last = streak[0], streak[-1]
    rest = body[start + (last + 1) * period :]
    later = {*program.results, *(x for op in rest for x in op.operands)}
    if any(first <= places[x].layer < last for x in later if x in places):
        return None
    moved = dict(zip(made[last], made[first + KEPT - 1]))
    operations = [*constants.values(), *body[: start + (first + KEPT) * period]]
    operations += (op.reading(moved) for op in rest)
    short = replace(program, results=tuple(moved.get(x, x) for x in program.results))
    values = {x: Place(i, j) for i in range(KEPT) for j, x in enumerate(made[first + i])}
    return Layers(short.with_operations(operations), values, [wirings[i].weights for i in streak])
