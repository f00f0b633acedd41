"""The terms in which every system's cores are described. A CPU is one hardware thread of a core."""

from __future__ import annotations

import enum
from collections.abc import Collection
from typing import NamedTuple


class Kind(enum.Enum):
    PERFORMANCE = "performance"
    EFFICIENT = "efficient"
    """Slower, but meant for throughput."""
    LOW_POWER = "low-power"
    """Meant for background work: far slower, or cut off from the shared cache."""


class Core(NamedTuple):
    cpus: frozenset[int]
    kind: Kind


class Caches(NamedTuple):
    """The sizes of one core's data caches, or zero where the system does not tell."""

    l1_bytes: int = 0
    l2_bytes: int = 0
    """Its share, where several cores have one L2."""


def share(size: int, cpus: Collection[int], cores: Collection[Core]) -> int:
    """What each core gets of a cache that `cpus` have in common."""
    return size // max(sum(not core.cpus.isdisjoint(cpus) for core in cores), 1)
