"""A Mac's cores, from `sysctl`. It counts them by level of performance, with the fastest first."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Collection, Iterable

from stridewise.runtime.cpu.topology.core import Caches, Core, Kind, share


@functools.cache
def allowed_cpus() -> Iterable[int]:
    """All of them, since macOS has no affinity."""
    return range(number("hw.logicalcpu") or 1)


def cores() -> list[Core]:
    """The system does not number its CPUs, so they are numbered here, level by level."""
    found, cpus = [], itertools.count()
    for position, level in enumerate(_levels()):
        # Where the first level is "Super", the next may be "Performance" and nearly as fast.
        is_fast = position == 0 or _sysctl(f"{level}.name").startswith(b"Performance")
        kind = Kind.PERFORMANCE if is_fast else Kind.LOW_POWER
        physical, logical = number(f"{level}.physicalcpu"), number(f"{level}.logicalcpu")
        for _ in range(physical):
            found.append(Core(frozenset(itertools.islice(cpus, logical // physical)), kind))
    return found


def caches(cpu: int, cores: Collection[Core]) -> Caches:
    """Those of the first level. On Apple's chips the keys without a level describe the last."""
    level = _levels()[0]
    sharers = range(cpu, cpu + number(f"{level}.cpusperl2"))
    l2_bytes = share(number(f"{level}.l2cachesize"), sharers, cores)
    return Caches(number(f"{level}.l1dcachesize"), l2_bytes)


def number(key: str) -> int:
    """An integer of 4 or 8 bytes that the system reports, or zero if it has no such key."""
    return int.from_bytes(_sysctl(key), "little")


def _levels() -> list[str]:
    """The prefix of each level's keys. Before macOS 12 there are no levels."""
    return [f"hw.perflevel{level}" for level in range(number("hw.nperflevels"))] or ["hw"]


def _sysctl(key: str) -> bytes:
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    arguments = value, ctypes.byref(size), None, ctypes.c_size_t(0)
    failed = ctypes.CDLL(None).sysctlbyname(key.encode(), *arguments)
    return b"" if failed else value.raw[: size.value]
