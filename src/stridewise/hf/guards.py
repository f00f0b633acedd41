"""Guards that are cheap enough to check on thousands of objects at every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Probe = Callable[[Any], Any]


class Guard(NamedTuple):
    """Holds for as long as a cheap function, `probe`, returns `value` for `subject`."""

    probe: Probe
    subject: Any
    value: Any

    @staticmethod
    def of(probe: Probe, subject: Any) -> Guard:
        return Guard(probe, subject, probe(subject))

    def holds(self) -> bool:
        return bool(self.probe(self.subject) == self.value)


class GuardSet:
    """Guards grouped by probe, so that `map` applies a probe written in C with no bytecode."""

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._groups: dict[Probe, tuple[list[Any], list[Any]]] = {}
        for probe, subject, value in guards:
            subjects, values = self._groups.setdefault(probe, ([], []))
            subjects.append(subject)
            values.append(value)

    def hold(self) -> bool:
        return all([*map(probe, xs)] == values for probe, (xs, values) in self._groups.items())
