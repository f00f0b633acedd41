"""Calls of a model on the device."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from oracle import assert_close

import stridewise as sw
from stridewise.runtime.gpu.adapter import WebGpuDevice

pytestmark = pytest.mark.usefixtures("native")

DOUBLE = """
func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = arith.addf %x, %x : tensor<3xf32>
  return %y : tensor<3xf32>
}
"""


@pytest.fixture(scope="module")
def model() -> torch.nn.Module:
    layers = torch.nn.Embedding(50, 24), torch.nn.Linear(24, 40), torch.nn.LayerNorm(40)
    return torch.nn.Sequential(*layers).requires_grad_(False)


@pytest.fixture(scope="module")
def compiled(model: torch.nn.Module) -> sw.Compiled:
    shapes = [{0: torch.export.Dim("tokens")}]
    return sw.compile(model, [torch.arange(9)], target="webgpu", dynamic_shapes=shapes, strict=True)


def test_a_call_uploads_only_its_arguments_and_submits_once(
    compiled: sw.Compiled, native: WebGpuDevice
) -> None:
    ids, queue = torch.arange(9), native.native.queue
    compiled(ids)

    with (
        mock.patch.object(queue, "submit", wraps=queue.submit) as submit,
        mock.patch.object(queue, "write_buffer", wraps=queue.write_buffer) as write,
    ):
        compiled(ids)

    assert len(compiled.report.kernels) > 1 == submit.call_count
    assert [call.args[2].nbytes for call in write.call_args_list] == [4 * len(ids)]


def test_calls_from_several_threads_keep_their_own_results(
    compiled: sw.Compiled, model: torch.nn.Module
) -> None:
    inputs = [torch.randint(50, (2 + n % 7 * 30,)) for n in range(40)]

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(compiled, inputs))

    assert_close(results, [model(ids) for ids in inputs])


@pytest.mark.parametrize("bad", [50, -1, 2**32 + 1])
def test_a_bad_index_is_an_error_and_the_next_call_is_right(
    compiled: sw.Compiled, model: torch.nn.Module, bad: int
) -> None:
    with pytest.raises(IndexError, match=str(bad)):
        compiled(torch.tensor([1, bad, 3]))
    assert_close(compiled(torch.arange(3)), model(torch.arange(3)))


def test_a_computed_index_is_checked_on_the_device() -> None:
    x = torch.arange(600.0)
    compiled = sw.compile(lambda x: x[x.int()], [x], target="webgpu", strict=True)

    with pytest.raises(IndexError, match="found 600"):
        compiled(x + 1)


def test_the_source_is_one_module(compiled: sw.Compiled, native: WebGpuDevice) -> None:
    code = native.native.create_shader_module(code=compiled.source())
    names = [x.name for x in compiled.report.kernels if not x.name.startswith("host")]

    assert len(names) > 1
    for name in names:
        stage = {"module": code, "entry_point": name}
        assert native.native.create_compute_pipeline(layout="auto", compute=stage)


def test_a_saved_model_runs_on_the_device(
    compiled: sw.Compiled, model: torch.nn.Module, tmp_path: Path
) -> None:
    compiled.save(tmp_path / "model.sw")
    loaded = sw.load(tmp_path / "model.sw")

    assert "@compute" in loaded.source()
    assert_close(torch.from_numpy(loaded(np.arange(11))), model(torch.arange(11)))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("sys.modules['wgpu'] = None", "", "stridewise[webgpu]"),
        ("os.environ.update(WGPU_BACKEND_TYPE='Vulkan', VK_ICD_FILENAMES='none')", "", "no WebGPU"),
        # The child must end. Its status is left to the driver's exit handlers, and Mesa's crash.
        ("", "f(x); os.fork() and os.wait() and os._exit(0)", "does not survive fork"),
    ],
)
def test_a_missing_device_is_an_error_of_the_call(before: str, after: str, message: str) -> None:
    script = f"""
import os, sys, numpy, stridewise as sw
{before}
f, x = sw.compile(sw.parse({DOUBLE!r}), target="webgpu"), numpy.ones(3, "f")
{after}
try:
    f(x)
except sw.Error as error:
    print(error)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(sw.__file__).parents[1])}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)

    assert message in done.stdout, done.stderr
    assert done.returncode == 0
