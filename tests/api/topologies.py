"""The layouts of real machines, and stand-ins that present them as each system would."""

import ctypes
from typing import NamedTuple


class Cluster(NamedTuple):
    """Cores of one design. Sizes are in KiB."""

    cores: list[tuple[int, ...]]
    l1: int
    l2: int
    cores_per_l2: int = 1
    has_l3: bool = True
    design: str = ""
    capacity: int = 1024

    @property
    def cpus(self):
        return [cpu for core in self.cores for cpu in core]

    def sharing_l2(self, core):
        first = self.cores.index(core) // self.cores_per_l2 * self.cores_per_l2
        return [cpu for x in self.cores[first : first + self.cores_per_l2] for cpu in x]


def single(first, count):
    return [(cpu,) for cpu in range(first, first + count)]


def adjacent(first, count):
    return [(cpu, cpu + 1) for cpu in range(first, first + 2 * count, 2)]


def apart(count):
    return [(cpu, cpu + count) for cpu in range(count)]


def arm(*tiers):
    """Each tier is a number of cores, their capacity, and their L1 and L2."""
    clusters, first = [], 0
    for count, capacity, l1, l2 in tiers:
        clusters.append(Cluster(single(first, count), l1, l2, capacity=capacity))
        first += count
    return clusters


XEON = [Cluster(apart(40), 32, 1024)]  # Two sockets of Gold 6230.
EPYC = [Cluster(apart(64), 32, 512)]
ALDER_LAKE = [
    Cluster(adjacent(0, 6), 48, 1280, design="core"),
    Cluster(single(12, 8), 32, 2048, 4, design="atom"),
]
METEOR_LAKE = [
    Cluster([(0, 5), (1, 2), (3, 4), *adjacent(6, 3)], 48, 2048, design="core"),
    Cluster(single(12, 8), 32, 2048, 4, design="atom"),
    Cluster(single(20, 2), 32, 2048, 2, has_l3=False, design="atom"),
]
ARROW_LAKE = [
    Cluster(single(0, 6), 48, 3072, design="core"),
    Cluster(single(6, 8), 32, 4096, 4, design="atom", capacity=700),
    Cluster(single(14, 2), 32, 2048, 2, has_l3=False, design="lowpower", capacity=300),
]
GRAVITON = arm((64, 1024, 64, 1024))
RK3588 = arm((4, 414, 32, 128), (2, 1002, 64, 512), (2, 1024, 64, 512))
TENSOR = arm((4, 160, 32, 128), (2, 498, 64, 256), (2, 1024, 64, 1024))
GB10 = arm((5, 718, 64, 512), (5, 997, 64, 2048), (5, 731, 64, 512), (5, 1024, 64, 2048))
HELIO = arm((6, 380, 32, 128), (2, 1024, 64, 256))
SNAPDRAGON_X = [Cluster(single(0, 12), 96, 12288, 4, has_l3=False)]


def cpu_list(cpus):
    """As the kernel prints it: `0-3,8`."""
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts))


def sysfs(clusters):
    """The content of each file, by its path."""
    every = [cpu for x in clusters for cpu in x.cpus]
    with_l3 = cpu_list([cpu for x in clusters if x.has_l3 for cpu in x.cpus])
    files = {"system/cpu/online": cpu_list(every), "system/cpu/cpufreq/boost": 1}
    for x in clusters:
        if x.design:
            alike = [cpu for y in clusters if y.design == x.design for cpu in y.cpus]
            files[f"cpu_{x.design}/cpus"] = cpu_list(alike)
        for core in x.cores:
            siblings = cpu_list(core)
            own = {"cpu_capacity": x.capacity}
            own["topology/core_cpus_list"] = own["topology/thread_siblings_list"] = siblings
            caches = [(1, "Data", x.l1, siblings), (1, "Instruction", 192, siblings)]
            caches.append((2, "Unified", x.l2, cpu_list(x.sharing_l2(core))))
            caches += [(3, "Unified", 24576, with_l3)] * x.has_l3
            # Servers' thousands of files about caches would only slow the tests.
            for i, (level, kind, size, cpus) in enumerate(caches if core[0] < 24 else ()):
                fields = {"level": level, "type": kind, "size": f"{size}K", "shared_cpu_list": cpus}
                own |= {f"cache/index{i}/{name}": value for name, value in fields.items()}
            files |= {f"system/cpu/cpu{cpu}/{name}": own[name] for cpu in core for name in own}
    return {f"sys/devices/{name}": f"{value}\n" for name, value in files.items()}


class Libc:
    """macOS's `sysctlbyname`. Integers have 4 bytes, except the sizes of caches without a level."""

    def __init__(self, keys):
        self.keys = keys

    def sysctlbyname(self, key, old, old_size, new, new_size):
        assert new is None and new_size.value == 0
        key = key.decode()
        if key not in self.keys:
            return -1
        if isinstance(value := self.keys[key], str):
            data = value.encode() + b"\0"
        else:
            is_wide = key.endswith("cachesize") and "perflevel" not in key
            data = value.to_bytes(8 if is_wide else 4, "little")
        assert old_size._obj.value >= len(data)
        ctypes.memmove(old, data, len(data))
        old_size._obj.value = len(data)
        return 0


def mac(*levels):
    """Each level is a name, physical and logical counts, L1 and L2 in KiB, and CPUs to an L2."""
    keys = {"hw.nperflevels": len(levels)}
    for i, (name, physical, logical, l1, l2, sharers) in enumerate(levels):
        sizes = {"l1dcachesize": l1 << 10, "l2cachesize": l2 << 10}
        own = {"physicalcpu": physical, "logicalcpu": logical, "cpusperl2": sharers, "name": name}
        keys |= {f"hw.perflevel{i}.{key}": value for key, value in (own | sizes).items()}
        keys |= {f"hw.{key}": value for key, value in sizes.items()}
    keys["hw.physicalcpu"] = sum(level[1] for level in levels)
    keys["hw.logicalcpu"] = sum(level[2] for level in levels)
    return keys


BYTE, WORD, DWORD = ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": [*fields.items()]})


GroupAffinity = structure(Mask=ctypes.c_uint64, Group=WORD, Reserved=WORD * 3)
PROCESSOR = {"Flags": BYTE, "EfficiencyClass": BYTE, "Reserved": BYTE * 20}
CACHE = {"Level": BYTE, "Associativity": BYTE, "LineSize": WORD, "CacheSize": DWORD}
CACHE |= {"Type": ctypes.c_int, "Reserved": BYTE * 18}


def group_masks(cpus):
    groups = sorted({cpu // 64 for cpu in cpus})
    return {group: sum(1 << x % 64 for x in cpus if x // 64 == group) for group in groups}


class Kernel32:
    """Windows' calls, with the structures of `winnt.h` as a C compiler lays them out."""

    def __init__(self, clusters, build, group=0, mask=None):
        self.build, self.group = build, group
        self.system = group_masks([cpu for x in clusters for cpu in x.cpus])[group]
        self.mask = self.system if mask is None else mask
        self.records = {0: b"", 2: b""}
        is_hybrid = len(clusters) > 1
        for x in clusters:
            for i, core in enumerate(x.cores):
                rank = is_hybrid and x.design == "core"
                self.add(0, PROCESSOR, core, Flags=len(core) > 1, EfficiencyClass=rank)
                self.add(2, CACHE, core, Level=1, CacheSize=x.l1 << 10, Type=2)
                self.add(2, CACHE, core, Level=1, CacheSize=192 << 10, Type=1)
                if i % x.cores_per_l2 == 0:
                    self.add(2, CACHE, x.sharing_l2(core), Level=2, CacheSize=x.l2 << 10)
        if with_l3 := [cpu for x in clusters if x.has_l3 for cpu in x.cpus]:
            self.add(2, CACHE, with_l3, Level=3, CacheSize=24 << 20)

    def add(self, relation, fields, cpus, **values):
        masks = [GroupAffinity(mask, group) for group, mask in group_masks(cpus).items()]
        count = 0 if fields is CACHE and self.build < 20348 else len(masks)
        body = structure(**fields, GroupCount=WORD, GroupMasks=GroupAffinity * len(masks))
        record = structure(Relationship=ctypes.c_int, Size=DWORD, Body=body)
        content = body(**values, GroupCount=count, GroupMasks=tuple(masks))
        self.records[relation] += bytes(record(relation, ctypes.sizeof(record), content))

    def GetLogicalProcessorInformationEx(self, relation, buffer, length):
        data, room = self.records[relation], length._obj.value
        length._obj.value = len(data)
        if room < len(data):
            return 0
        assert ctypes.sizeof(buffer) >= room
        ctypes.memmove(buffer, data, len(data))
        return 1

    def GetProcessAffinityMask(self, process, mask, system):
        assert process.value == 2**64 - 1 and ctypes.sizeof(mask._obj) == 8
        mask._obj.value, system._obj.value = self.mask, self.system if self.mask else 0
        return 1

    def GetThreadGroupAffinity(self, thread, affinity):
        assert thread.value == 2**64 - 2 and len(affinity) == ctypes.sizeof(GroupAffinity)
        affinity.raw = bytes(GroupAffinity(self.mask, self.group))
        return 1
