"""Which cores this process may use, and how many threads are worth running on them."""

from __future__ import annotations

import collections
import functools
import os
import re
import sys

from stridewise.runtime.cpu.topology import linux, macos, windows
from stridewise.runtime.cpu.topology.core import Caches, Core, Kind
from stridewise.support import forking

_system = {"darwin": macos, "win32": windows}.get(sys.platform, linux)
_LEAST_CACHES = Caches(l1_bytes=16 << 10, l2_bytes=128 << 10)
"""Smaller sizes come from a hypervisor that claims one cache for all its CPUs."""


def default_threads() -> int:
    """The threads of a call when neither the caller nor torch names a number."""
    return _requested_threads() or working_cores()


def working_cores() -> int:
    """How many of the cores that this thread may use now are worth a thread of the pool."""
    return _working_cores(frozenset(_system.allowed_cpus()))


def usable_cpus() -> int:
    """For independent jobs, which gain from every hardware thread, however slow."""
    return min(len(frozenset(_system.allowed_cpus())) or 1, quota_cores())


@functools.cache
def quota_cores() -> int:
    return linux.quota_cores()


def performance_caches() -> Caches:
    """Those of a performance core, whatever the affinity, so that it does not change a build."""
    fast = (min(core.cpus) for core in _cores() if core.kind is Kind.PERFORMANCE)
    found = _system.caches(min(fast, default=0), _cores())
    return Caches(*(size if size >= least else 0 for size, least in zip(found, _LEAST_CACHES)))


def described_cores() -> str:
    """Such as `6 performance, 8 efficient (20 logical CPUs)`."""
    cpus = frozenset(_system.allowed_cpus())
    counts = _count(cpus)
    kinds = ", ".join(f"{counts[kind]} {kind.value}" for kind in Kind if counts[kind])
    quota = f", a quota of {quota_cores()}" if quota_cores() < len(cpus) else ""
    return f"{kinds} ({len(cpus)} logical CPU{'s' * (len(cpus) != 1)}{quota})"


@functools.cache
def _cores() -> list[Core]:
    cores: list[Core] = _system.cores()
    return cores


def _count(cpus: frozenset[int]) -> collections.Counter[Kind]:
    """The cores that have one of `cpus`. A CPU that the system does not describe is a fast core."""
    cores = [core for core in _cores() if core.cpus & cpus]
    counts = collections.Counter(core.kind for core in cores)
    counts[Kind.PERFORMANCE] += len(cpus.difference(*(core.cpus for core in cores)))
    return counts


@functools.lru_cache
def _working_cores(cpus: frozenset[int]) -> int:
    """A core's siblings share its vector units, so each core counts once.

    Stealing evens out the work of efficient cores. A low-power core has about a third of the speed
    and every step waits for its last task, so those count only where they add as much as the rest.
    """
    counts = _count(cpus)
    slow = counts[Kind.LOW_POWER]
    fast = counts.total() - slow
    return min(fast + slow if slow >= 3 * fast else fast, quota_cores()) or 1


@functools.cache
def _requested_threads() -> int:
    """OMP_NUM_THREADS, by which pools of processes share out the cores, or zero.

    It may be a list, whose later numbers are for nested loops.
    """
    number = re.fullmatch(r"\s*(\d{1,9})\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    return int(number[1]) if number else 0


forking.in_child(_requested_threads.cache_clear)
