"""Models for the GPUs and for TOSA, as this release loads them and as a later one does."""

from unittest import mock

import numpy as np
import pytest
import torch
from oracle import assert_close, assert_same_bits
from torch import nn

import stridewise as sw

IDS = torch.tensor([[3, 0, 49], [7, 7, 1]])
ROWS = [{0: torch.export.Dim("rows", max=64)}]


@pytest.fixture(scope="module")
def model() -> nn.Module:
    return nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 48), nn.Softmax(-1))


def compile_for(target: str, model: nn.Module) -> sw.Compiled:
    shapes = None if target == "tosa" else ROWS
    options = {"weights": "float8_e4m3fn", "ranges": {"input": (0, 49)}}
    return sw.compile(model, (IDS,), target=target, dynamic_shapes=shapes, **options)


def packed(compiled: sw.Compiled) -> list[np.ndarray]:
    return [x.data for part in compiled.executable.walk() for x in part.weights]


@pytest.mark.parametrize("target", ["cuda:sm_90", "amdgpu:gfx942", "webgpu", "tosa"])
def test_the_same_code_and_weights_come_back(model, path, target: str) -> None:
    compiled = compile_for(target, model)
    compiled.save(path)
    with mock.patch("stridewise.saving.model_file.release", return_value="a later one"):
        recompiled = sw.load(path)
    for loaded in (sw.load(path), recompiled):
        assert (loaded.source(), loaded.report) == (compiled.source(), compiled.report)
        np.testing.assert_equal(packed(loaded), packed(compiled))
    assert_same_bits(sw.load(path, target="cpu")(IDS), compile_for("cpu", model)(IDS))


@pytest.mark.parametrize("target", ["webgpu", "tosa"])
def test_they_run_with_their_guards(model, path, target: str, request) -> None:
    request.getfixturevalue("native" if target == "webgpu" else "tosa_tools")
    compile_for(target, model).save(path)
    loaded, on_the_cpu = sw.load(path), compile_for("cpu", model)
    ids = IDS.repeat(3 if target == "webgpu" else 1, 1)
    assert_close(loaded(ids), on_the_cpu(ids))
    with pytest.raises(sw.InputError, match="found 1099511627779"):
        loaded(ids + (1 << 40) * (ids == 3))
