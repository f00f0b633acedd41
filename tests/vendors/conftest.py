"""Machines to run on: a stand-in driver over the emulator, or a real GPU where there is one."""

import collections
import ctypes.util
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from stridewise.runtime.gpu import cuda, hip, memory
from stridewise.targets.gpu.chips import find_gpu
from vendors import drivers
from vendors.emulator import Emulator
from vendors.machines import Emulated, Machine
from vendors.toolkits import Toolkits

EMULATED = ("cuda:sm_90", "amdgpu:gfx942")

_forever: list[drivers.StandIn] = []
"""The libraries point at these objects' methods."""


@pytest.fixture(scope="session")
def toolkits(tool: Callable[[str], str]) -> Toolkits:
    return Toolkits(tool)


@pytest.fixture(scope="session")
def stand_ins(
    tool: Callable[[str], str], toolkits: Toolkits, tmp_path_factory: pytest.TempPathFactory
) -> Callable[[str], drivers.StandIn]:
    """A library cannot be unloaded. Between tests, each acts as a driver that finds no GPU."""
    if torch.cuda.is_available() or any(map(ctypes.util.find_library, ("cuda", "amdhip64"))):
        pytest.skip("a real driver is installed, and a process can have only one")
    compiler = tool("cc")
    emulator = Emulator(compiler, tmp_path_factory.mktemp("emulator"))

    @functools.cache
    def load(family: str) -> drivers.StandIn:
        folder = tmp_path_factory.mktemp(family)
        if family == "cuda":
            _forever.append(drivers.Cuda(emulator, compiler, folder, toolkits.cuda_header()))
        else:
            tool("ld.lld-22")
            _forever.append(drivers.Hip(emulator, compiler, folder))
        return _forever[-1]

    return load


@pytest.fixture
def plug_in(
    stand_ins: Callable[[str], drivers.StandIn], monkeypatch: pytest.MonkeyPatch
) -> Iterator[Callable[[str], Emulated]]:
    """Gives this machine a GPU such as "cuda:sm_90". The test fails if it misuses the driver."""
    used: set[drivers.StandIn] = set()
    monkeypatch.setattr(memory, "_driver_owner", None)
    gpus: list[memory.Gpu] = []

    class Noted(memory.Gpu):
        def __init__(self, device: Any) -> None:
            super().__init__(device)
            gpus.append(self)

    monkeypatch.setattr(memory, "Gpu", Noted)

    def plug(target: str) -> Emulated:
        family, _, chip = target.partition(":")
        driver = stand_ins(family)
        driver.plug_in(chip)
        code = cuda.Ptx if family == "cuda" else hip.CodeObjects
        monkeypatch.setattr(code, "images", _telling(driver, code.images))
        used.add(driver)
        _forget_drivers()
        return Emulated(target, driver, monkeypatch)

    yield plug
    gc.collect(1)
    for gpu in gpus:  # A model that is collected later must not call another test's driver.
        gpu._garbage = collections.deque(maxlen=0)
    faults = [fault for driver in used for fault in driver.faults]
    for driver in used:
        assert not driver.thread.contexts and not driver.thread.device, "the device is not restored"
        driver.plug_in(None)
    _forget_drivers()
    if faults:
        raise faults[0]


def _forget_drivers() -> None:
    cuda._open.cache_clear()
    hip._runtime.cache_clear()
    hip._open.cache_clear()
    memory.shared_gpu.cache_clear()


def _telling(driver: drivers.StandIn, images: Any) -> Any:
    """The emulator runs not an image, but the LLVM IR that it was built from."""

    def spy(code: Any, functions: Any) -> list[bytes]:
        built = images(code, functions)
        driver.sources.update(zip(built, (function.text for function in functions)))
        return built

    return spy


@pytest.fixture(params=EMULATED)
def emulated(request: pytest.FixtureRequest, plug_in: Callable[[str], Emulated]) -> Emulated:
    return plug_in(request.param)


@pytest.fixture
def real() -> Machine:
    """Tests that use it carry the mark `gpu`."""
    if not torch.cuda.is_available():
        pytest.skip("this needs an NVIDIA or AMD GPU, and a torch that is built for it")
    family = "amdgpu" if torch.version.hip else "cuda"
    return Machine(f"{family}:{find_gpu(family).name}")


@pytest.fixture(params=[*EMULATED, pytest.param(None, id="real", marks=pytest.mark.gpu)])
def machine(request: pytest.FixtureRequest) -> Machine:
    """Each stand-in, and then the real thing."""
    if request.param:
        return request.getfixturevalue("plug_in")(request.param)
    return request.getfixturevalue("real")
