"""Fixtures that every test may use."""

import os
import shutil
from collections.abc import Callable

import pytest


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
