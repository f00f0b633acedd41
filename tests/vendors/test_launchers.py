"""Calls on NVIDIA and AMD GPUs: where tensors lie, streams, threads, failures and clean-up."""

import functools
import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import assert_close

import stridewise as sw
from stridewise.runtime.gpu import hip, installed, memory
from stridewise.targets.gpu.chips import find_gpu
from stridewise.targets.llvm.gpu import GpuPrinter
from vendors import drivers
from vendors.machines import fetched

WEIGHT = torch.linspace(-1, 1, 64).view(8, 8)


def layers(x):
    """It has weights, an intermediate in the arena, and 16-byte loads."""
    return (x @ WEIGHT).relu() @ WEIGHT


@functools.cache
def program():
    return sw.capture(layers, (torch.empty(8, 8),))


@pytest.fixture
def x():
    return torch.randn(8, 8)


def test_tensors_on_the_gpu_are_neither_copied_nor_waited_for(emulated, x):
    compiled, given = emulated.compile(program()), emulated.put(x)
    compiled(given), compiled(given)
    emulated.driver.calls.clear()

    result = compiled(given)

    work = [name for name, *_ in emulated.driver.calls if not name.endswith(("Current", "Device"))]
    assert [name.partition("Graph")[2] for name in work] == ["ExecKernelNodeSetParams", "Launch"]
    assert_close(result.cpu(), layers(x))


def test_tensors_and_arrays_on_the_host_come_back_there(machine, x):
    compiled = machine.compile(program())
    assert_close(compiled(x), layers(x))
    array = compiled(x.numpy().T)
    assert type(array) is np.ndarray
    assert_close(torch.from_numpy(array), layers(x.T))


def test_views_and_misaligned_tensors(machine):
    compiled, whole = machine.compile(program()), torch.randn(200)
    for view in (whole[1:65].view(8, 8), whole[:128:2].view(8, 8).T, whole[:8].expand(8, 8)):
        assert_close(machine.call(compiled, view), layers(view))


def test_writes_and_views_reach_the_callers_tensors(machine, x):
    def step(state, change):
        return state.add_(change)[2:, ::2]

    state, change = machine.put(x), torch.ones(8)
    view = machine.compile(step, x.clone(), change)(state, change)

    assert_close(state.cpu(), x + 1)
    assert view.data_ptr() == state[2:].data_ptr() and view.stride() == (8, 2)


def test_empty_tensors(machine):
    x = torch.empty(0, 3)
    compiled = machine.compile(lambda x: (x + 1, x.sum(0)), x)
    for results in (compiled(x), machine.call(compiled, x)):
        assert_close(results, (x, torch.zeros(3)))


def test_calls_follow_the_current_stream_of_each_thread(machine):
    compiled = machine.compile(program())

    def on_own_stream(x):
        given, late = machine.put(x), machine.put(torch.zeros(8, 8))
        with machine.new_stream():
            return fetched([compiled(compiled(late.copy_(given))), compiled(x)])

    inputs = torch.randn(6, 8, 8)
    with ThreadPoolExecutor(3) as threads:
        for x, results in zip(inputs, threads.map(on_own_stream, inputs)):
            assert_close(results, [layers(layers(x)), layers(x)])


def test_a_call_runs_on_the_gpu_of_its_arguments(emulated, x):
    compiled = emulated.compile(program())
    for ordinal in (1, 0, 1):
        result = compiled(emulated.put(x, ordinal))
        assert result.device.index == ordinal
        assert_close(result.cpu(), layers(x))
    assert emulated.driver.count("ModuleLoad") == 2 * len({k.name for k in compiled.report.kernels})
    with pytest.raises(sw.InputError, match="Move them to one GPU"):
        emulated.compile(torch.add, x, x)(emulated.put(x, 0), emulated.put(x, 1))


def test_an_index_out_of_range_is_reported(machine, x):
    ids = torch.tensor([7, 0, 3])
    compiled = machine.compile(torch.nn.functional.embedding, ids, x)
    for call in (compiled, functools.partial(machine.call, compiled)):
        with pytest.raises(IndexError):
            call(ids + 1, x)
        assert_close(call(ids, x), x[ids])


def test_fallbacks_and_branches(machine, x):
    def model(x):
        y = torch.linalg.inv(x + 9 * torch.eye(8))
        return torch.cond(x[0, 0] > 0, torch.neg, torch.abs, (y,))

    with pytest.warns(UserWarning, match="PyTorch will run them"):
        compiled = machine.compile(model, x, strict=False)
    for given in (x, -x):
        inverse = torch.linalg.inv(given + 9 * torch.eye(8))
        assert_close(machine.call(compiled, given), -inverse if given[0, 0] > 0 else inverse.abs())


def test_saving_and_loading(machine, x, tmp_path):
    compiled = machine.compile(program())
    machine.call(compiled, x)
    compiled.save(path := tmp_path / "model.sw")
    for loaded in (sw.load(path), pickle.loads(pickle.dumps(compiled))):
        assert loaded.source() == compiled.source()
        assert_close(machine.call(loaded, x), layers(x))


def test_all_the_shared_memory_that_a_schedule_may_use_is_granted(machine, x, monkeypatch):
    def greedy(printer, function=GpuPrinter.function):
        return replace(function(printer), shared_bytes=find_gpu(machine.target).shared_bytes)

    monkeypatch.setattr(GpuPrinter, "function", greedy)
    assert_close(machine.call(machine.compile(program()), x), layers(x))


def test_dropping_a_model_frees_the_gpu_once_its_work_is_done(emulated, x):
    driver, given = emulated.driver, emulated.put(x)
    compiled = emulated.compile(program())
    compiled(x)
    result = compiled(given)

    del compiled
    gc.collect(1)

    allocations = driver.count("MemAlloc") + driver.count("Malloc")
    assert driver.count("Free") == allocations == 2
    assert driver.count("ModuleUnload") == driver.count("ModuleLoad")
    assert_close(result.cpu(), layers(x))


def test_a_call_can_be_repeated_after_running_out_of_memory(emulated, x):
    compiled = emulated.compile(program())
    emulated.driver.failures = dict.fromkeys(("cuMemAlloc", "hipMalloc"), drivers.OUT_OF_MEMORY)
    with pytest.raises(sw.Error, match=r"(?i)out_?of_?memory.*empty_cache"):
        compiled(x)
    emulated.driver.failures = {}
    assert_close(compiled(x), layers(x))


@pytest.mark.parametrize(
    ("present", "target", "message"),
    [
        ("cuda:sm_80", "cuda:sm_90", "compiled for sm_90, but GPU 0 is only sm_80"),
        ("amdgpu:gfx942", "amdgpu:gfx90a", "only on the chip that it is for"),
        ("cuda:sm_90", "amdgpu:gfx942", 'on an NVIDIA GPU.*target="cuda"'),
        ("cuda:sm_90", "cpu", "must be a dense tensor on the CPU"),
        ("cuda:", "cuda:sm_90", "No NVIDIA GPU is visible"),
        ("amdgpu:", "amdgpu:gfx942", "No AMD GPU can be used"),
    ],
)
def test_the_wrong_gpu_or_none(present, target, message, plug_in, x):
    machine = plug_in(present)
    with pytest.raises(sw.Error, match=message):
        machine.call(sw.compile(program(), target=target), x)


def test_a_subclass_with_its_own_ops_is_refused(emulated, x):
    moved = emulated.put(x)
    odd = moved.as_subclass(type("Odd", (type(moved),), {"__add__": torch.Tensor.__sub__}))
    with pytest.raises(sw.InputError, match="with its own __add__"):
        sw.compile(program(), target=emulated.target)(odd)


def test_a_forked_child_is_told_to_spawn(emulated, x, monkeypatch):
    compiled = emulated.compile(program())
    compiled(x)
    monkeypatch.setattr(memory, "_driver_owner", os.getppid())
    with pytest.raises(sw.Error, match="spawn"):
        compiled(x)


def test_a_saved_model_loads_without_torch_and_names_the_missing_driver(stand_ins, tmp_path):
    script = """
import sys
sys.modules["torch"] = None
import numpy, stridewise as sw
for target in (None, "amdgpu:gfx942"):
    try:
        sw.load(sys.argv[1], target=target)(numpy.ones((8, 8), "f4"))
    except sw.Error as error:
        print(error)
"""
    sw.compile(program(), target="cuda:sm_90").save(path := tmp_path / "model.sw")
    printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert "has no NVIDIA driver" in printed and "libamdhip64.so was not found" in printed


def test_hip_is_called_with_the_types_in_its_header():
    """A stand-in would not notice a size that is passed as an int, until one is large."""
    for name, ours in hip.SIGNATURES.items():
        _, *theirs = drivers.prototype(drivers.HIP_HEADER, name)
        assert [*map(drivers.as_passed, ours)] == theirs, name
    node = drivers.structure(drivers.HIP_HEADER, "hipKernelNodeParams")
    assert [*hip.KernelNode._fields_] == node._fields_


@pytest.mark.parametrize(
    ("listing", "chip"),
    [
        ("9.0", "sm_90"),
        ("9.0\n8.7\n7.5", "sm_86"),
        ("12.0", "sm_90"),
        ("7.5", "sm_80"),
        ("NVIDIA-SMI has failed", "sm_80"),
    ],
)
def test_cuda_alone_means_the_best_code_for_all_gpus(listing, chip, tmp_path, monkeypatch):
    (script := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(
        installed, "_nvidia_capabilities", installed._nvidia_capabilities.__wrapped__
    )
    assert find_gpu("cuda").name == chip
    assert find_gpu("cuda:sm_89").name == "sm_89"


@pytest.mark.parametrize(
    ("version", "chip"), [(90402, "gfx942"), (90010, "gfx90a"), (90500, "gfx950")]
)
def test_amdgpu_alone_means_the_first_gpu_that_is_known(version, chip, tmp_path, monkeypatch):
    for node, number in {"0": 0, "1": 110000, "2": version, "10": 90402}.items():
        (tmp_path / node).mkdir()
        (tmp_path / node / "properties").write_text(f"simd_count 4\ngfx_target_version {number}\n")
    monkeypatch.setattr(installed, "_AMD_NODES", tmp_path)
    assert find_gpu("amdgpu").name == chip


def test_an_amd_gpu_that_is_not_listed_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(installed, "_AMD_NODES", tmp_path)
    assert find_gpu("amdgpu").name == "gfx90a"  # With no GPU, the code is for another machine.
    for node, number in enumerate((0, 90008, 90008, 110000)):
        (folder := tmp_path / str(node)).mkdir()
        (folder / "properties").write_text(f"gfx_target_version {number}\n")
    for target in ("amdgpu", "amdgpu:depth3"):
        with pytest.raises(sw.UnsupportedError, match="AMD GPU, gfx908, gfx1100, only for gfx90a"):
            find_gpu(target)
    assert find_gpu("amdgpu:gfx942").name == "gfx942"
