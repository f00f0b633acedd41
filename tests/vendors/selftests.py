"""`stridewise selftest` on each target that is emulated here, and its coverage: `make selftest`."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from schedules.emulator import emulate

import stridewise as sw
from stridewise.cli import main
from stridewise.schedules import cpu, gpu
from stridewise.selftest import checks
from stridewise.selftest.running import attempt
from stridewise.targets.cpu.chips import find_cpu


def passed(target: str, left_out: tuple[str, ...] = ()) -> str:
    """Runs the checks in this process, where the stand-ins are. Returns what they report."""
    chosen = (x for x in checks.checks_for(target).items() if x[0] not in left_out)
    outcomes = [attempt(*x) for x in chosen]
    assert not "\n".join(f"{x.name}: {x.detail}" for x in outcomes if x.status != "ok")
    return "\n".join(x.detail for x in outcomes)


@contextlib.contextmanager
def reaching_every_schedule(package):
    names = [name for name in vars(package) if name.startswith("schedule_")]
    spies = {name: mock.Mock(wraps=getattr(package, name)) for name in names}
    with mock.patch.multiple(package, **spies):
        yield
    assert [name for name, spy in spies.items() if not spy.called] == []


@pytest.fixture(autouse=True)
def uncached(monkeypatch, tmp_path):
    """A part from the cache would reach no schedule."""
    monkeypatch.setenv("STRIDEWISE_CACHE_DIR", str(tmp_path / "cache"))


def test_this_cpu():
    with reaching_every_schedule(cpu):
        passed("cpu")


def test_webgpu():
    assert main(["selftest", "--target", "webgpu"]) == 0


@pytest.mark.parametrize("target", ["cuda:sm_90+tf32", "amdgpu:gfx942", "amdgpu:gfx950"])
def test_a_stand_in_driver(target, plug_in):
    plug_in(target.partition("+")[0])
    with reaching_every_schedule(gpu):
        passed(target)


@pytest.mark.parametrize(
    ("chip", "instructions"), [("neoverse-v2", {"smmla", "bfmmla"}), ("apple-m1", {"sdot"})]
)
def test_aarch64_under_qemu(chip, instructions, tool, tmp_path, monkeypatch):
    """The emulator runs one static plan on one thread, and has no Python around it."""

    def call(compiled, *arguments):
        as_bytes = [torch.from_numpy(x.view("u1")) for x in arguments]
        return tuple(x.numpy() for x in emulate(compiled, as_bytes, tmp_path, tool))

    monkeypatch.setattr(sw.Compiled, "__call__", call)
    report = passed(f"cpu:{chip}", ("loop", "updates", "bad-index", "threads", "saving", "speed"))
    assert set(re.findall(r" by (\w+)", report)) == instructions


@pytest.mark.parametrize("chip", ["sapphirerapids", "znver4", "skylake-avx512", "cortex-a72"])
def test_the_products_reach_each_instruction_that_a_chip_prefers(chip, monkeypatch):
    """The code is built, and not run."""
    monkeypatch.setattr(sw.Compiled, "__call__", lambda *_: ())
    monkeypatch.setattr(checks, "_require_close", lambda *_: None)
    report = " ".join(check() for _, check in checks._cpu_products(f"cpu:{chip}"))

    described = find_cpu(chip).chip
    best = {x.c.dtype: x for x in reversed(described.matrices)}.values()
    wanted = {(described.on_tiles(x) or x).name for x in best}
    assert set(re.findall(r" by (\w+)", report)) >= wanted
