"""Windows' cores, from `GetLogicalProcessorInformationEx`.

The system splits the CPUs into groups of up to 64. Here, bit b of group g is CPU 64 g + b.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from stridewise.runtime.cpu.topology.core import Caches, Core, Kind, share

_RELATION_CORE, _RELATION_CACHE = 0, 2
_INSTRUCTION_CACHE = 1
_THIS_PROCESS, _THIS_THREAD = ctypes.c_void_p(-1), ctypes.c_void_p(-2)
_FIRST_BUILD_ACROSS_GROUPS = 20348
"""From Server 2022 and Windows 11 on, a process's threads run in every group by default."""

# The fields that are needed of each structure in `winnt.h`.
_HEADER = struct.Struct("<II")  # Relationship, Size
_PROCESSOR = struct.Struct("<xB20xH")  # EfficiencyClass, GroupCount
_CACHE = struct.Struct("<B3xII18xH")  # Level, CacheSize, Type, GroupCount
_GROUP_AFFINITY = struct.Struct("<QH6x")  # Mask, Group


class _Cache(NamedTuple):
    level: int
    size: int
    cpus: frozenset[int]


def allowed_cpus() -> Iterable[int]:
    process, system = ctypes.c_uint64(), ctypes.c_uint64()
    _kernel().GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(process), ctypes.byref(system))
    # The masks describe one group. They are zero once the process has put threads in several.
    if not process.value or (process.value == system.value and _spans_groups()):
        return _every_cpu()
    affinity = ctypes.create_string_buffer(_GROUP_AFFINITY.size)
    _kernel().GetThreadGroupAffinity(_THIS_THREAD, affinity)
    _, group = _GROUP_AFFINITY.unpack(affinity.raw)
    return _cpus(process.value, group)


def cores() -> list[Core]:
    classes = {}
    for record in _records(_RELATION_CORE):
        efficiency_class, groups = _PROCESSOR.unpack_from(record)
        classes[_listed_cpus(record[_PROCESSOR.size :], groups)] = efficiency_class
    fastest = max(classes.values(), default=0)
    with_l3 = {cpu for cache in _data_caches() if cache.level == 3 for cpu in cache.cpus}

    def kind(cpus: frozenset[int]) -> Kind:
        if classes[cpus] == fastest:
            return Kind.PERFORMANCE
        return Kind.LOW_POWER if with_l3 and with_l3.isdisjoint(cpus) else Kind.EFFICIENT

    return [Core(cpus, kind(cpus)) for cpus in classes]


def caches(cpu: int, cores: Collection[Core]) -> Caches:
    sizes = {x.level: share(x.size, x.cpus, cores) for x in _data_caches() if cpu in x.cpus}
    return Caches(sizes.get(1, 0), sizes.get(2, 0))


@functools.cache
def _kernel() -> Any:
    """A handle of our own, since other libraries set `argtypes` on that of `ctypes.windll`."""
    return ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]


@functools.cache
def _spans_groups() -> bool:
    build: int = sys.getwindowsversion().build  # type: ignore[attr-defined]
    return build >= _FIRST_BUILD_ACROSS_GROUPS


@functools.cache
def _every_cpu() -> frozenset[int]:
    return frozenset(cpu for core in cores() for cpu in core.cpus)


def _data_caches() -> Iterator[_Cache]:
    for record in _records(_RELATION_CACHE):
        level, size, content, groups = _CACHE.unpack_from(record)
        if content != _INSTRUCTION_CACHE:
            # Older systems give one group, and leave the count at zero.
            yield _Cache(level, size, _listed_cpus(record[_CACHE.size :], groups or 1))


def _records(relation: int) -> Iterator[bytes]:
    """The bodies of the records of one relation, which vary in size."""
    describe, length = _kernel().GetLogicalProcessorInformationEx, ctypes.c_uint32()
    describe(relation, None, ctypes.byref(length))  # This fails, and sets the length.
    buffer = ctypes.create_string_buffer(length.value)
    if not describe(relation, buffer, ctypes.byref(length)):
        return
    rest = buffer.raw[: length.value]
    while rest:
        _, size = _HEADER.unpack_from(rest)
        yield rest[_HEADER.size : size]
        rest = rest[size:]


def _listed_cpus(affinities: bytes, count: int) -> frozenset[int]:
    listed = _GROUP_AFFINITY.iter_unpack(affinities[: count * _GROUP_AFFINITY.size])
    return frozenset(cpu for mask, group in listed for cpu in _cpus(mask, group))


@functools.cache
def _cpus(mask: int, group: int) -> frozenset[int]:
    return frozenset(64 * group + bit for bit in range(64) if mask >> bit & 1)
