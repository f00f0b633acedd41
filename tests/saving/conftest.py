from collections.abc import Callable
from pathlib import Path
from unittest import mock

import pytest
from tosa.conftest import tosa_tools  # noqa: F401
from webgpu.conftest import native  # noqa: F401

import stridewise as sw
from stridewise.compiler import pipeline


@pytest.fixture
def path(tmp_path: Path) -> Path:
    return tmp_path / "model.sw"


@pytest.fixture
def reloaded(path: Path) -> Callable[[sw.Compiled], list[sw.Compiled]]:
    """A model as this release loads it, with no compiler, and as a later one does.

    Each has been through a file twice, since a loaded model must save as well as a fresh one.
    """

    def both_ways(compiled: sw.Compiled) -> list[sw.Compiled]:
        compiled.save(path)
        with mock.patch.object(pipeline, "compile_folded", side_effect=AssertionError):
            sw.load(path).save(path)
            cached = sw.load(path)
        with mock.patch(
            "stridewise.saving.model_file.release", return_value="a later one"
        ) as release:
            recompiled = sw.load(path)
        assert release.called
        recompiled.save(path)
        return [cached, sw.load(path)]

    return both_ways
