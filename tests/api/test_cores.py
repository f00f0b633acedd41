"""Counting cores and choosing the number of threads, on stand-ins for other people's machines."""

import ctypes
import fnmatch
import os
import sys
from types import SimpleNamespace

import pytest

from api import topologies
from api.topologies import ALDER_LAKE, METEOR_LAKE, RK3588, Cluster, adjacent, mac, sysfs
from stridewise.runtime.cpu import cores, machine
from stridewise.runtime.cpu.topology import linux, macos, windows
from stridewise.targets.cpu import chips


def forget():
    for module in (cores, macos, windows):
        for value in vars(module).values():
            getattr(value, "cache_clear", lambda: None)()


@pytest.fixture(autouse=True)
def empty_root(monkeypatch, tmp_path):
    machine.host()  # It is cached, so it must not see a stand-in.
    monkeypatch.setattr(linux, "ROOT", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    forget()
    yield
    forget()


@pytest.fixture
def on_linux(monkeypatch, tmp_path):
    def boot(files, allowed):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(cores, "_system", linux)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)

    return boot


def seen():
    """The kinds of cores, the default number of threads, and L1 and L2 in KiB."""
    sizes = (size >> 10 for size in cores.performance_caches())
    return cores.described_cores().split(" (")[0], cores.default_threads(), *sizes


HYBRID = "6 performance, 8 efficient"
LAYOUTS = {
    "XEON": ("40 performance", 40, 32, 1024),
    "EPYC": ("64 performance", 64, 32, 512),
    "ALDER_LAKE": (HYBRID, 14, 48, 1280),
    "METEOR_LAKE": (f"{HYBRID}, 2 low-power", 14, 48, 2048),
    "ARROW_LAKE": (f"{HYBRID}, 2 low-power", 14, 48, 3072),
    "SNAPDRAGON_X": ("12 performance", 12, 96, 3072),
    "GRAVITON": ("64 performance", 64, 64, 1024),
    "RK3588": ("4 performance, 4 low-power", 4, 64, 512),
    "TENSOR": ("2 performance, 2 efficient, 4 low-power", 4, 64, 1024),
    "GB10": ("10 performance, 10 efficient", 20, 64, 2048),
    "HELIO": ("2 performance, 6 low-power", 8, 64, 256),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_linux(on_linux, name):
    clusters = getattr(topologies, name)
    cpus = [cpu for x in clusters for cpu in x.cpus]
    on_linux(sysfs(clusters), cpus)
    assert seen() == LAYOUTS[name]
    assert cores.usable_cpus() == len(cpus)


def test_the_count_follows_the_affinity_and_the_caches_do_not(on_linux):
    on_linux(sysfs(METEOR_LAKE), ())
    for allowed, kinds, threads in [
        ({0, 5}, "1 performance", 1),
        ({0, 1}, "2 performance", 2),
        ({2, 5, 12, 20}, "2 performance, 1 efficient, 1 low-power", 3),
        ({20, 21}, "2 low-power", 2),
        ({0, 5, 30}, "2 performance", 2),  # A CPU that was plugged in later.
    ]:
        on_linux({}, allowed)
        assert seen() == (kinds, threads, 48, 2048)


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("*", None, ("20 performance", 20, 0, 0)),
        ("*", "", ("20 performance", 20, 0, 0)),
        ("*", "n/a\n", ("20 performance", 20, 0, 0)),
        ("*/core_cpus_list", None, (HYBRID, 14, 48, 1280)),
        ("*/cache/*", None, (HYBRID, 14, 0, 0)),
        ("*/cpu_core/*", None, (HYBRID, 14, 48, 1280)),
        ("*/cpu_atom/*", None, ("14 performance", 14, 48, 1280)),
        ("*/online", "0-3\n", (HYBRID, 14, 48, 1280)),
        ("*/topology/*", "0-19\n", ("12 performance, 8 efficient", 20, 24, 640)),
        ("*/topology/*", "0\n", ("12 performance, 8 efficient", 20, 24, 640)),
        ("*/shared_cpu_list", "0-19\n", (HYBRID, 14, 0, 0)),
    ],
)
def test_hidden_and_invented_files(on_linux, pattern, text, expected):
    files = {k: text if fnmatch.fnmatch(k, pattern) else v for k, v in sysfs(ALDER_LAKE).items()}
    on_linux({name: x for name, x in files.items() if x is not None}, range(20))
    assert seen() == expected


def test_offline_cpus_are_not_counted(on_linux):
    """Such a CPU keeps its folder and its capacity, but has no topology or caches."""
    offline = (f"cpu{cpu}/{folder}/" for cpu in (0, 4) for folder in ("topology", "cache"))
    gone = tuple(f"sys/devices/system/cpu/{folder}" for folder in offline)
    files = {name: x for name, x in sysfs(RK3588).items() if not name.startswith(gone)}
    files |= {f"sys/devices/system/cpu/cpu{cpu}/online": "0\n" for cpu in (0, 4)}
    on_linux(files, {1, 2, 3, 5, 6, 7})
    assert seen() == ("3 performance, 3 low-power", 3, 64, 512)


def test_the_chip_has_the_caches_of_a_performance_core(on_linux):
    on_linux(sysfs(topologies.GB10), range(5))
    chip = chips._this_cpu.__wrapped__().chip
    assert (chip.l1_bytes, chip.l2_bytes) == (64 << 10, 2048 << 10)


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu:/job", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_quotas_are_read(on_linux, membership, files, threads):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    on_linux({"proc/self/cgroup": membership, **contents}, range(64))
    assert cores.default_threads() == cores.usable_cpus() == threads
    quota = f", a quota of {threads}" * (threads < 64)
    assert cores.described_cores() == f"64 performance (64 logical CPUs{quota})"


def test_omp_num_threads_is_followed_if_it_is_a_count(on_linux, monkeypatch):
    on_linux({}, range(8))
    counts = {"3": 3, " 12 ": 12, "4,2": 4, "": 8, "0": 8, "-2": 8, "two": 8, "2.5": 8}
    for text, threads in counts.items():
        monkeypatch.setenv("OMP_NUM_THREADS", text)
        forget()
        assert (cores.default_threads(), cores.usable_cpus()) == (threads, 8)


M1 = mac(("Performance", 4, 4, 128, 12288, 4), ("Efficiency", 4, 4, 64, 4096, 4))
M5_MAX = mac(("Super", 6, 6, 128, 16384, 6), ("Performance", 12, 12, 64, 8192, 6))
INTEL_MAC = mac(("Standard", 6, 12, 32, 256, 2))


def without(word, keys):
    return {key: value for key, value in keys.items() if word not in key}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (M1, ("4 performance, 4 low-power", 4, 128, 3072)),
        (without("name", M1), ("4 performance, 4 low-power", 4, 128, 3072)),
        (M5_MAX, ("18 performance", 18, 128, 2730)),
        (INTEL_MAC, ("6 performance", 6, 32, 256)),
        (without("perflevel", INTEL_MAC), ("6 performance", 6, 32, 256)),
        ({}, ("1 performance", 1, 0, 0)),
    ],
)
def test_macos(monkeypatch, keys, expected):
    monkeypatch.setattr(cores, "_system", macos)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: topologies.Libc(keys))
    assert seen() == expected


def test_macos_reports_arms_features(monkeypatch):
    keys = {"hw.optional.arm.FEAT_DotProd": 1, "hw.optional.arm.FEAT_I8MM": 0}
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: topologies.Libc(keys))
    assert machine.arm_features() == {"dotprod"}


WINDOWS_10, WINDOWS_11 = 19045, 22631
TWO_GROUPS = [Cluster(adjacent(0, 20) + adjacent(64, 18), 32, 1024)]


@pytest.mark.parametrize(
    ("clusters", "build", "process", "expected"),
    [
        (ALDER_LAKE, WINDOWS_10, {}, LAYOUTS["ALDER_LAKE"]),
        (METEOR_LAKE, WINDOWS_11, {}, LAYOUTS["METEOR_LAKE"]),
        (topologies.SNAPDRAGON_X, WINDOWS_11, {}, LAYOUTS["SNAPDRAGON_X"]),
        (ALDER_LAKE, WINDOWS_11, {"mask": 0x1003}, ("1 performance, 1 efficient", 2, 48, 1280)),
        (TWO_GROUPS, WINDOWS_11, {}, ("38 performance", 38, 32, 1024)),
        (TWO_GROUPS, WINDOWS_11, {"group": 1, "mask": 0xF}, ("2 performance", 2, 32, 1024)),
        (TWO_GROUPS, WINDOWS_10, {"group": 1}, ("18 performance", 18, 32, 1024)),
        (TWO_GROUPS, WINDOWS_10, {"mask": 0}, ("38 performance", 38, 32, 1024)),
    ],
)
def test_windows(monkeypatch, clusters, build, process, expected):
    kernel, version = topologies.Kernel32(clusters, build, **process), SimpleNamespace(build=build)
    monkeypatch.setattr(cores, "_system", windows)
    monkeypatch.setattr(ctypes, "WinDLL", {"kernel32": kernel}.get, raising=False)
    monkeypatch.setattr(sys, "getwindowsversion", lambda: version, raising=False)
    assert seen() == expected
