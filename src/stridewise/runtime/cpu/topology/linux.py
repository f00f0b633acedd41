"""Linux's cores, from sysfs. Containers and virtual machines may hide or make up any file there."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from stridewise.runtime.cpu.topology.core import Caches, Core, Kind, share

ROOT = Path("/")
_CPUS = "sys/devices/system/cpu"
_MOST_SIBLINGS = 4
"""No x86 or Arm core has more CPUs, so a longer list is a hypervisor's invention."""
_ALIKE = 0.8
"""Cores of one design differ in capacity by up to this factor, because their top clocks do."""


def allowed_cpus() -> Iterable[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)


def cores() -> list[Core]:
    # LXCFS renumbers the list of online CPUs, but not the folders or the affinity.
    siblings: dict[int, frozenset[int]] = {}
    seen: set[int] = set()
    for cpu in _numbered(_CPUS, "cpu"):
        if cpu not in seen and text(f"{_CPUS}/cpu{cpu}/online").strip() != "0":
            siblings[cpu] = _siblings(cpu) - seen
            seen |= siblings[cpu]
    kinds = _intel_kinds() or _kinds_by_capacity(siblings)
    return [Core(cpus, kinds.get(cpu, Kind.PERFORMANCE)) for cpu, cpus in siblings.items()]


def caches(cpu: int, cores: Collection[Core]) -> Caches:
    sizes = {
        level: share(_number(f"{folder}/size") << 10, _cpu_list(f"{folder}/shared_cpu_list"), cores)
        for level, folder in _data_caches(cpu).items()
    }
    return Caches(sizes.get(1, 0), sizes.get(2, 0))


def quota_cores() -> int:
    """How many cores' worth of time the process's control groups allow it, rounded up."""
    limits = [sys.maxsize]
    for line in text("proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        mount = Path("sys/fs/cgroup", controllers)
        for folder in (mount / x for x in (Path(group[1:]), *Path(group[1:]).parents)):
            names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # Versions 2 and 1.
            match " ".join(text(folder / name) for name in names).split():
                case [quota, period] if quota.isdigit():
                    limits.append(-(-int(quota) // int(period)))
    return min(limits)


def text(path: str | Path) -> str:
    """The content of one of the kernel's files, or nothing if it cannot be read."""
    try:
        with open(os.path.join(ROOT, path), "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _siblings(cpu: int) -> frozenset[int]:
    folder = f"{_CPUS}/cpu{cpu}/topology"
    listed = _cpu_list(f"{folder}/core_cpus_list") or _cpu_list(f"{folder}/thread_siblings_list")
    return listed if cpu in listed and len(listed) <= _MOST_SIBLINGS else frozenset({cpu})


def _intel_kinds() -> dict[int, Kind]:
    """A hybrid chip has a device of performance counters for each design of core."""
    large, small, tiny = (
        _cpu_list(f"sys/devices/cpu_{design}/cpus") for design in ("core", "atom", "lowpower")
    )
    # Where the low-power island has the design of the other small cores, only its lack of L3 shows.
    if large and 3 in _data_caches(min(large)):
        tiny |= {cpu for cpu in small if 3 not in _data_caches(cpu)}
    return dict.fromkeys(small, Kind.EFFICIENT) | dict.fromkeys(tiny, Kind.LOW_POWER)


def _kinds_by_capacity(cpus: Collection[int]) -> dict[int, Kind]:
    """The scheduler rates each core's speed, with 1024 for the fastest."""
    capacities = {cpu: x for cpu in cpus if (x := _number(f"{_CPUS}/cpu{cpu}/cpu_capacity"))}
    least, most = min(capacities.values(), default=0), max(capacities.values(), default=0)

    def kind(capacity: int) -> Kind:
        if capacity >= _ALIKE * most:
            return Kind.PERFORMANCE
        is_in_last_tier = _ALIKE * capacity <= least
        return Kind.LOW_POWER if is_in_last_tier and capacity < most / 2 else Kind.EFFICIENT

    return {cpu: kind(capacity) for cpu, capacity in capacities.items()}


def _data_caches(cpu: int) -> dict[int, str]:
    """The folder of each level."""
    parent = f"{_CPUS}/cpu{cpu}/cache"
    folders = (f"{parent}/index{index}" for index in _numbered(parent, "index"))
    return {_number(f"{x}/level"): x for x in folders if text(f"{x}/type").strip() != "Instruction"}


def _numbered(folder: str, prefix: str) -> list[int]:
    """The numbers of the entries with names such as `cpu12`."""
    try:
        names = os.listdir(ROOT / folder)
    except OSError:
        return []
    return sorted(int(x[1]) for name in names if (x := re.fullmatch(rf"{prefix}(\d+)", name)))


def _number(path: str) -> int:
    """The number that a file starts with, or zero."""
    return int(digits[0]) if (digits := re.match(r"\d+", text(path))) else 0


def _cpu_list(path: str) -> frozenset[int]:
    """The CPUs in a list such as `0-3,8,10-11`."""
    spans = re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", text(path))
    return frozenset(x for first, last in spans for x in range(int(first), int(last or first) + 1))
