"""Guards that are cheap enough to check on thousands of objects at every call."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from stridewise.torch_private.fields import WORD, fields_of

Probe = Callable[[Any], Any]

_gather = np.ctypeslib.as_array((ctypes.c_uint64 * 2**56).from_address(WORD)).take
"""Reads words of memory by number, counted from the second: NumPy refuses a null pointer.
The array has no name, because a debugger that printed it would crash."""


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
    """Many guards. Where a probe's fields are known, it is called only once they have changed.

    Between calls of a model its objects leave the processor's caches. One gather of their fields
    overlaps those misses, which a probe of each would wait for one by one.
    """

    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = [*guards]
        self._copy_fields()

    def hold(self) -> bool:
        if self._copies and all(_gather(at).tobytes() == copy for at, copy in self._copies):
            return all([*map(probe, xs)] == values for probe, (xs, values) in self._others.items())
        if not all(map(Guard.holds, self._guards)):
            return False
        self._copy_fields()
        return True

    def _copy_fields(self) -> None:
        """Copy the known fields. The other guards are grouped, so that `map` runs their probes."""
        self._others: dict[Probe, tuple[list[Any], list[Any]]] = {}
        own: set[int] = set()
        behind: set[int] = set()
        for guard in self._guards:
            if fields := fields_of(guard.probe, guard.subject):
                own.update(fields.own)
                behind.update(fields.behind)
            else:
                subjects, values = self._others.setdefault(guard.probe, ([], []))
                subjects.append(guard.subject)
                values.append(guard.value)
        places = (np.array(sorted(x), np.intp) // WORD - 1 for x in (own, behind))
        self._copies = [(at, _gather(at).tobytes()) for at in places]
        # A field that had changed before it was copied would never be noticed.
        if not all(map(Guard.holds, self._guards)):
            self._copies = []
