"""Fixtures that every test may use."""

import functools
import gc
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

import stridewise as sw
from stridewise.compiler.instrumentation import instrumented

pytest.register_assert_rewrite("oracle")

# Every compile, in any thread or child process, runs the verifiers after each pass.
os.environ.setdefault("STRIDEWISE_DEBUG", "verify")


def pytest_collection_finish() -> None:
    """Otherwise every full collection walks all that torch and transformers are made of."""
    gc.collect()
    gc.freeze()
    # At the default of 700, what a compile still holds is walked again in each generation.
    gc.set_threshold(50_000)


def pytest_configure() -> None:
    """PyTorch describes every trace to this logger if it has a handler.

    Pytest gives one to each logger that does not propagate.
    """
    log = logging.getLogger("torch.__trace")
    log.handlers.clear()
    log.propagate = True


@pytest.fixture(scope="session")
def tool() -> Callable[[str], str]:
    """Finds an outside program. Without it a test is skipped, but in CI it fails."""

    def find(name: str) -> str:
        if path := shutil.which(name):
            return path
        if os.environ.get("CI") == "true":
            pytest.fail(f"{name} is not installed: add its package to .ci/run")
        pytest.skip(f"{name} is not installed")

    return find


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory: pytest.TempPathFactory) -> None:
    """Tests neither depend on the user's cache nor fill it. One run's workers share theirs."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["STRIDEWISE_CACHE_DIR"] = str(folder / "cache")


@pytest.fixture(autouse=True)
def repeatable() -> None:
    """Each test draws the same numbers whatever ran before it, and leaves the other cores alone."""
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def verified() -> Iterator[None]:
    """The passes that a test calls by itself are verified too."""
    with instrumented():
        yield


@pytest.fixture
def builds(monkeypatch: pytest.MonkeyPatch) -> list[sw.Compiled]:
    """Every model that `torch.compile` has had compiled since the test began."""
    torch.compiler.reset()
    compiled: list[sw.Compiled] = []

    @functools.wraps(sw.compile)
    def record(*args: Any, **options: Any) -> sw.Compiled:
        compiled.append(sw.compile(*args, **options))
        return compiled[-1]

    monkeypatch.setattr("stridewise.api.compile", record)
    return compiled
