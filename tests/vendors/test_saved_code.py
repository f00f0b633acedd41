"""A file keeps a GPU's code, and it is used on every machine that it suits."""

import functools
import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from marks import slow_after
from oracle import assert_close, assert_same_bits
from torch import nn
from webgpu.conftest import native  # noqa: F401

import stridewise as sw
from stridewise.compiler import pipeline
from stridewise.runtime.gpu import installed
from stridewise.runtime.gpu.code import GpuCode

TARGETS = ["webgpu", "cuda:sm_90", "amdgpu:gfx950"]
TABLE = torch.linspace(-1, 1, 300 * 64).view(300, 64)
IDS = torch.tensor([3, 0, 299])
X = torch.linspace(0, 1, 8)
NO_COMPILER = mock.patch.object(pipeline, "compile_folded", side_effect=AssertionError)

LOAD = """
import json, sys
import numpy as np
import stridewise as sw
models = [sw.load(path) for path in sys.argv[1:]]
result = models[0](np.array([3, 0, 299])).tolist()
print(json.dumps([result, [x.source() for x in models], list(sys.modules)]))
"""


def lookup(ids):
    return TABLE[ids]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.sw"


@pytest.fixture(params=TARGETS)
def target(request):
    """One that runs here."""
    if request.param == "webgpu":
        request.getfixturevalue("native")
    else:
        request.getfixturevalue("plug_in")(request.param)
    return request.param


@pytest.fixture
def having(monkeypatch):
    """Makes the system list these GPUs."""

    def have(*chips):
        capabilities = [int(x[3:]) for x in chips if x.startswith("sm_")]
        monkeypatch.setattr(installed, "_nvidia_capabilities", lambda: capabilities)
        monkeypatch.setattr(installed, "_amd_chips", lambda: [x for x in chips if "gfx" in x])

    return have


def plans(compiled):
    return [part.run.plan for part in compiled.executable.walk() if not part.regions]


def without_lines(report):
    """A file names a source line without its folders."""
    return replace(report, narrowing=[replace(x, line="") for x in report.narrowing])


def chip_of(compiled):
    (chip,) = {x.code.chip for x in plans(compiled) if isinstance(x.code, GpuCode)}
    return chip


@functools.cache
def branch_and_loop():
    def model(ids):
        rows = torch.cond(ids[0] > 0, lookup, lambda ids: -lookup(ids), (ids,))
        return torch.while_loop(lambda x: x[0, 0] < -0.2, lambda x: (x / 2,), (rows,))[0]

    return sw.capture(model, (IDS,), dynamic_shapes=[{0: torch.export.Dim("rows", max=64)}])


@pytest.mark.parametrize("target", slow_after(1, TARGETS), indirect=True)
def test_branches_loops_and_narrowing_come_back_with_no_compiler(target, path):
    compiled = sw.compile(branch_and_loop(), target=target, check=False)
    compiled.save(path)
    with NO_COMPILER:
        sw.load(path).save(path)
        copies = sw.load(path), sw.load(path, target=target), pickle.loads(pickle.dumps(compiled))

    assert path.stat().st_size < 2 * TABLE.nbytes
    for copy in copies:
        assert copy.source() == compiled.source()
        assert without_lines(copy.report) == without_lines(compiled.report)
        for read, written in zip(plans(copy), plans(compiled), strict=True):
            assert (read.code, read.steps) == (written.code, written.steps)
    assert_same_bits(copies[0](IDS), TABLE[IDS] / 8)
    assert_same_bits(copies[0](IDS[1:]), -TABLE[IDS[1:]])
    with pytest.raises(IndexError, match="found 300"):
        copies[0](IDS + 1)


@pytest.mark.usefixtures("native")
def test_loading_needs_no_torch_no_compiler_and_no_llvm_process(tmp_path):
    targets, cache = ("webgpu", "cuda", "amdgpu:gfx950"), tmp_path / "cache"
    models = [sw.compile(lookup, (IDS,), target=x, check=False) for x in targets]
    paths = [tmp_path / f"{i}.sw" for i in range(len(models))]
    for model, path in zip(models, paths):
        model.save(path)
    environment = os.environ | {"STRIDEWISE_CACHE_DIR": str(cache)}

    output = subprocess.check_output([sys.executable, "-c", LOAD, *paths], env=environment)

    result, sources, modules = json.loads(output)
    assert (result, sources) == (lookup(IDS).tolist(), [x.source() for x in models])
    assert not {"torch", "stridewise.passes", "stridewise.kernel"} & set(modules)
    assert not cache.exists()


def test_weights_that_were_overwritten_never_reach_the_device(target, path):
    sw.compile(lookup, (IDS,), target=target, check=False).save(path)
    uploaded, waiting, original = sw.load(path), sw.load(path), path.read_bytes()
    uploaded(IDS)

    with path.open("r+b") as file:
        file.write(original.replace(TABLE[3].numpy().tobytes(), bytes(TABLE[3].nbytes)))
    os.utime(path, (1, 1))  # The clock may not have moved since it was saved.

    with pytest.raises(sw.Error, match="was overwritten while it was loaded"):
        waiting(IDS)
    assert_same_bits(uploaded(IDS), lookup(IDS))
    with pytest.raises(sw.Error, match="damaged: its data section"):
        sw.load(path)


@pytest.mark.parametrize(
    ("target", "writer", "dtype", "chosen"),
    [
        ("cuda", "", torch.float32, {"sm_90": "sm_80", "sm_120": "sm_80"}),
        ("cuda", "", torch.float8_e4m3fn, {"sm_86": "sm_80", "sm_90": "sm_90"}),
        ("cuda:tf32", "sm_89", torch.float32, {"sm_90": "sm_89", "sm_90 sm_87": "sm_86"}),
        ("cuda:sm_89", "sm_89", torch.float32, {"sm_80": "sm_89"}),
        ("amdgpu", "gfx942", torch.float32, {"gfx1036 gfx942": "gfx942", "gfx950": "gfx950"}),
    ],
    ids=str,
)
def test_on_a_machine_with_other_gpus(target, writer, dtype, chosen, having, path):
    having(*writer.split())
    compiled = sw.compile(lambda x: x.float() + 1, (X.to(dtype),), target=target, check=False)
    compiled.save(path)
    for gpus, chip in chosen.items():
        having(*gpus.split())
        with mock.patch.object(pipeline, "compile_folded", wraps=pipeline.compile_folded) as spy:
            assert chip_of(sw.load(path)) == chip
        assert spy.called == (chip != chip_of(compiled))


def test_an_amd_gpu_that_is_not_listed_is_refused_on_loading_and_on_calling(having, path):
    having("gfx942")
    sw.compile(torch.neg, (X,), target="amdgpu", check=False).save(path)
    having("gfx1100")
    with pytest.raises(sw.UnsupportedError, match="no code for this machine's AMD GPU, gfx1100"):
        sw.load(path)
    with pytest.raises(sw.Error, match=r"compiled for gfx942, but .* AMD GPU is gfx1100"):
        sw.load(path, target="amdgpu:gfx942")(X)


@pytest.mark.slow
def test_a_module_shares_its_weights_and_state(target, path):
    class Tally(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(TABLE)
            self.register_buffer("total", torch.zeros(64))

        def add(self, ids):
            self.total.add_(self.table[ids].sum(0))

        def read(self, ids):
            return self.table[ids].sum(0) + self.total

    entries = dict.fromkeys(("add", "read"), (IDS.int(),))
    sw.compile_module(Tally(), entries, state=["total"], target=target, check=False).save(path)
    with NO_COMPILER:
        loaded = sw.load(path)

    assert path.stat().st_size < 2 * TABLE.nbytes
    loaded.add(IDS.int())
    assert_close(loaded.read(IDS.int()), 2 * TABLE[IDS].sum(0))
