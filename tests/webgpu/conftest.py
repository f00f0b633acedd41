"""The two devices."""

import os
from collections.abc import Callable, Iterator

import pytest

import stridewise as sw
from stridewise.runtime.gpu.adapter import WebGpuDevice, shared_device
from webgpu.browser import Browser, chromium


@pytest.fixture(scope="session")
def native() -> WebGpuDevice:
    """wgpu's device. Without one a test is skipped, but in CI it fails."""
    try:
        return shared_device()
    except sw.Error as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="package")
def browser(
    tool: Callable[[str], str], tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Browser]:
    with chromium(tool("chromium"), tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture(params=["native", "browser"])
def device(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> WebGpuDevice | Browser:
    """Runs a test on each: wgpu accepts shaders that browsers reject."""
    chosen = request.getfixturevalue(request.param)
    monkeypatch.setattr("stridewise.runtime.gpu.webgpu.shared_device", lambda: chosen)
    return chosen
