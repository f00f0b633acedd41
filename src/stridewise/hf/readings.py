"""A quick test that none of thousands of objects has been touched."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Probe = Callable[[Any], Any]


class Reading(NamedTuple):
    """What a cheap function returned for an object. While it returns that, nothing has changed."""

    probe: Probe
    subject: Any
    value: Any

    @staticmethod
    def of(probe: Probe, subject: Any) -> Reading:
        return Reading(probe, subject, probe(subject))

    def holds(self) -> bool:
        return bool(self.probe(self.subject) == self.value)


class Readings:
    """Grouped by probe, so that a probe written in C is applied with no bytecode in between."""

    def __init__(self, readings: Iterable[Reading]) -> None:
        self._groups: dict[Probe, tuple[list[Any], list[Any]]] = {}
        for probe, subject, value in readings:
            subjects, values = self._groups.setdefault(probe, ([], []))
            subjects.append(subject)
            values.append(value)

    def hold(self) -> bool:
        return all([*map(probe, xs)] == values for probe, (xs, values) in self._groups.items())
