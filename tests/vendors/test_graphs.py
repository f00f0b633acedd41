"""Calls that replay CUDA and HIP graphs: when they are built, patched, shared and freed."""

import functools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import assert_close

import stridewise as sw
from stridewise.runtime.gpu import graphs, hip, memory
from stridewise.runtime.gpu.tensors import TorchOnGpu
from vendors import drivers
from vendors.machines import fetched

GENERATOR = torch.Generator().manual_seed(0)
WEIGHT, TABLE = (torch.randn(8, 8, generator=GENERATOR) / 2 for _ in range(2))
DEPTH = 8
LENGTH = torch.export.Dim("length", min=0, max=4096)


def deep(x):
    """Only the first kernel reads the argument, and only the last writes the result."""
    for _ in range(DEPTH):
        x = (x @ WEIGHT).tanh()
    return x


def step(ids):
    """As in decoding, most kernels do not depend on the length. It checks its indices."""
    return deep(TABLE[ids].sum(0, keepdim=True)), ids + 1


@functools.cache
def program(model):
    example = torch.zeros(3, 8) if model is deep else torch.arange(3)
    return sw.capture(model, (example,), dynamic_shapes=({0: LENGTH},))


def ids(length):
    return torch.randint(8, (length,))


def warm(machine, model, x):
    compiled = machine.compile(program(model))
    for _ in range(2):
        machine.call(compiled, x)
    return compiled


def device_type(compiled):
    return type(compiled.executable.parts[0].run.binaries.open(0))


def work(emulated, compiled, x):
    """The result of a call, and its driver calls apart from those that choose the GPU."""
    given, calls = emulated.put(x), emulated.driver.calls
    start = len(calls)
    result = compiled(given)
    names = (name.removeprefix("cu").removeprefix("hip") for name, *_ in calls[start:])
    return fetched(result), [x for x in names if not x.endswith(("Current", "Device"))]


@pytest.fixture
def x():
    return torch.randn(2, 8)


@pytest.fixture(
    params=[
        "cuda:sm_90",
        pytest.param("amdgpu:gfx942", marks=pytest.mark.slow),
        pytest.param(None, id="real", marks=pytest.mark.gpu),
    ]
)
def machine(request):
    """The tests that take `emulated` reach each of HIP's functions sooner."""
    if request.param:
        return request.getfixturevalue("plug_in")(request.param)
    return request.getfixturevalue("real")


@pytest.fixture
def either(plug_in):
    """For what no vendor's code decides."""
    return plug_in("cuda:sm_90")


@pytest.fixture
def arenas(monkeypatch):
    """The tensors that torch has given for intermediates, while they live."""
    alive, scratch = weakref.WeakValueDictionary(), TorchOnGpu.scratch

    def spy(torch, size):
        tensor = scratch(torch, size)
        alive[id(tensor)] = tensor
        return tensor

    monkeypatch.setattr(TorchOnGpu, "scratch", spy)
    return alive


def test_a_warm_call_patches_only_what_touches_its_tensors(emulated, x):
    compiled = warm(emulated, deep, x)
    assert len(compiled.report.kernels) >= DEPTH

    result, calls = work(emulated, compiled, -x)

    assert calls == ["GraphExecKernelNodeSetParams"] * 2 + ["GraphLaunch"]
    assert_close(result, deep(-x))


def test_arrays_of_the_host_are_copied_to_where_the_graph_expects_them(emulated, x):
    compiled = emulated.compile(program(deep))
    for given in (x, -x, 2 * x):
        assert_close(compiled(given), deep(given))
    assert (emulated.driver.count("GraphLaunch"), emulated.driver.count("SetParams")) == (2, 0)


def test_a_patch_leaves_queued_replays_alone(machine, x):
    compiled, inputs = warm(machine, deep, x), torch.randn(4, 2, 8)
    given = [machine.put(x.clone()) for x in inputs]
    with machine.new_stream():
        results = fetched([*map(compiled, given)])
    assert_close(results, [*map(deep, inputs)])


def test_a_bad_index_raises_from_its_own_replay(machine):
    good, bad = torch.tensor([7, 0, 3]), torch.tensor([7, 8, 3])
    compiled = warm(machine, step, good)
    for call in (functools.partial(machine.call, compiled), compiled):
        for _ in range(2):
            assert_close(call(good), step(good))
            with pytest.raises(IndexError, match="8"):
                call(bad)


def test_the_checks_add_one_wait_to_a_replay(emulated):
    compiled = warm(emulated, step, ids(3))
    with pytest.raises(IndexError):
        emulated.call(compiled, ids(3) + 8)
    _, calls = work(emulated, compiled, ids(3))
    assert [x for x in calls if "SetParams" not in x] == ["GraphLaunch", "StreamSynchronize"]


def test_sizes_that_grow_shrink_and_vanish(machine):
    compiled = machine.compile(program(step))
    for length in (2, 3, 4, 1100, 0, 0, 5, 0, 5, 1):
        given = ids(length)
        assert_close(machine.call(compiled, given), step(given))


def test_sizes_that_creep_share_one_graph(either):
    compiled = warm(either, step, ids(40))
    for length in range(7, 11):
        result, calls = work(either, compiled, given := ids(length))
        assert_close(result, step(given))
    assert calls.count("GraphLaunch") == 1 and len(calls) < DEPTH
    assert either.driver.count("Instantiate") == 2


def test_sizes_that_change_every_kernel_get_a_graph_only_when_they_return(either):
    compiled, driver = either.compile(program(deep)), either.driver
    inputs = [torch.randn(length, 8) for length in (4, 3, 2)]
    for launches, builds, replays in ((3 * DEPTH, 0, 0), (3 * DEPTH, 3, 3), (3 * DEPTH, 3, 6)):
        for x in inputs:
            assert_close(either.call(compiled, x), deep(x))
        counts = [*map(driver.count, ("LaunchKernel", "Instantiate", "GraphLaunch"))]
        assert counts == [launches, builds, replays]


def test_many_sizes_keep_few_graphs_and_seldom_build(either, arenas, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 3)
    compiled, driver = either.compile(program(deep)), either.driver
    given = [either.put(torch.zeros(length, 8)) for length in range(40, 0, -1)]
    for x in given * 2:
        compiled(x)
        driver.streams.clear()  # Emulating them would take long.
    builds = driver.count("Instantiate")
    assert graphs.FREE_BUILDS <= builds <= graphs.FREE_BUILDS + 80 // graphs.BUILD_COST
    assert builds - driver.count("GraphExecDestroy") == builds - driver.count("GraphDestroy") == 3
    assert len(arenas) == 1


def test_a_call_with_no_work(machine):
    compiled, x = machine.compile(program(deep)), torch.empty(0, 8)
    for _ in range(3):
        assert machine.call(compiled, x).shape == compiled(x).shape == (0, 8)


def test_streams_share_neither_an_arena_nor_a_graph(machine, x):
    compiled, given = warm(machine, deep, x), [machine.put(x), machine.put(-x)]
    with machine.new_stream():
        first = [compiled(given[0]) for _ in range(2)]
        with machine.new_stream():
            second = fetched([compiled(given[1]) for _ in range(2)])
        assert_close([fetched(first), second], [[deep(x)] * 2, [deep(-x)] * 2])


def test_threads_on_one_stream_get_their_own_results_and_errors(machine, monkeypatch):
    compiled = warm(machine, step, ids(3))
    good, bad = machine.put(given := ids(3)), machine.put(given + 8)
    proper = device_type(compiled).synchronize
    has_run, other_has_run = threading.Event(), threading.Event()

    def dawdling(device, stream):
        """The first thread gives the second time to overwrite the error slots, if it can."""
        proper(device, stream)
        if has_run.is_set():
            other_has_run.set()
        has_run.set()
        other_has_run.wait(0.5)

    monkeypatch.setattr(device_type(compiled), "synchronize", dawdling)
    with ThreadPoolExecutor(1) as other:
        first = other.submit(compiled, good)
        assert has_run.wait(60)
        with pytest.raises(IndexError):
            compiled(bad)
    assert_close(fetched(first.result()), step(given))


def test_each_gpu_has_its_own_graph(emulated, x):
    compiled = emulated.compile(program(deep))
    for ordinal in (1, 0, 1, 0):
        assert_close(compiled(emulated.put(x, ordinal)).cpu(), deep(x))
    assert emulated.driver.count("GraphLaunch") == emulated.driver.count("Instantiate") == 2


def test_models_share_an_arena_which_goes_with_the_one_that_needed_it(machine, arenas, x):
    small, given = warm(machine, step, ids(3)), ids(3)
    large = warm(machine, deep, torch.zeros(130, 8))
    for _ in range(2):
        assert_close(machine.call(small, given), step(given))
    assert len(arenas) <= 1

    del large

    assert not arenas
    assert_close(machine.call(small, given), step(given))


def test_few_streams_keep_an_arena(either, arenas, x, monkeypatch):
    monkeypatch.setattr(memory, "MOST_ARENAS", 2)
    compiled = either.compile(program(deep))
    for _ in range(4):
        with either.new_stream():
            assert_close(either.call(compiled, x), deep(x))
    assert len(arenas) == 2


def test_a_call_can_be_part_of_the_callers_graph(machine, arenas, x):
    compiled, given = warm(machine, deep, x), machine.put(torch.zeros(2, 8))
    other, kept = machine.put(-x), len(arenas)
    with machine.capture() as replay:
        result = compiled(given)
    assert len(arenas) == kept  # No later call may use what the caller's graph does.
    given.copy_(x)

    replay()
    with machine.new_stream():
        assert_close(compiled(other).cpu(), deep(-x))

    assert_close(result.cpu(), deep(x))


def test_a_capture_survives_a_refused_check_and_a_dropped_model(machine, x):
    compiled, checking = warm(machine, deep, x), warm(machine, step, ids(3))
    dropped, given, indices = warm(machine, deep, x), machine.put(x), machine.put(ids(3))
    with machine.capture() as replay:
        with pytest.raises(sw.Error, match=r"checks its indices.*cannot be captured"):
            checking(indices)
        del dropped
        result = compiled(given)
    replay()
    assert_close(result.cpu(), deep(x))


def test_what_was_dropped_during_a_capture_is_freed_by_the_next_call(either, x):
    compiled, dropped = warm(either, deep, x), warm(either, deep, x)
    with either.capture():
        del dropped
    assert not either.driver.count("Free")
    either.call(compiled, x)
    assert either.driver.count("Free") == either.driver.count("GraphExecDestroy") == 1


def test_dropping_a_model_frees_its_graphs_once_they_have_run(emulated, x):
    driver, checking = emulated.driver, warm(emulated, step, ids(3))
    compiled = warm(emulated, deep, x)
    result = compiled(emulated.put(-x))

    del compiled, checking

    assert driver.count("Instantiate") == driver.count("GraphExecDestroy") == 2
    assert driver.count("GraphCreate") == driver.count("GraphDestroy")
    assert driver.count("Free") == driver.count("Alloc") + driver.count("Malloc") == 3
    assert_close(result.cpu(), deep(-x))


@pytest.mark.parametrize("method", ["patch", "replay", "synchronize"])
def test_a_call_after_ctrl_c_is_right(method, either, monkeypatch):
    """The next call has the first one's addresses, so a half-patched graph would seem current."""
    given, other = either.put(ids(3)), either.put(torch.tensor([1, 9, 2]))
    compiled = warm(either, step, given.cpu())
    compiled(given)
    device = device_type(compiled)
    proper = getattr(device, method)

    def interrupted(*arguments):
        if method != "synchronize":
            proper(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(device, method, interrupted)
        compiled(other)
    assert_close(fetched(compiled(given)), step(given.cpu()))


@pytest.mark.parametrize("failing", ["GraphAddKernelNode", "GraphInstantiateWithFlags"])
def test_a_build_that_runs_out_of_memory_leaves_nothing(failing, emulated, x):
    compiled, driver = emulated.compile(program(deep)), emulated.driver
    emulated.call(compiled, x)
    driver.failures = dict.fromkeys((f"cu{failing}", f"hip{failing}"), drivers.OUT_OF_MEMORY)
    with pytest.raises(sw.Error, match=r"(?i)out_?of_?memory.*empty_cache"):
        emulated.call(compiled, x)
    driver.failures = {}
    assert driver.count("GraphCreate") == driver.count("GraphDestroy") == 1
    assert_close(emulated.call(compiled, x), deep(x))


def test_hip_replaces_a_graph_before_its_patches_fill_the_memory(plug_in, x, monkeypatch):
    monkeypatch.setattr(hip, "MOST_PATCHES", 4)
    emulated = plug_in("amdgpu:gfx942")
    compiled = warm(emulated, deep, x)
    results = [compiled(emulated.put(x * i)) for i in range(4)]
    assert_close(fetched(results), [deep(x * i) for i in range(4)])
    assert (emulated.driver.count("Instantiate"), emulated.driver.count("ExecDestroy")) == (2, 1)


@pytest.mark.parametrize("reason", ["an old ROCm", "the environment"])
def test_each_kernel_is_launched_where_graphs_are_off(reason, plug_in, monkeypatch):
    if reason == "an old ROCm":
        monkeypatch.setattr(drivers.Hip, "version", 60_140_093)
    else:
        monkeypatch.setenv("STRIDEWISE_GPU_GRAPHS", "0")
    emulated = plug_in("amdgpu:gfx942")
    compiled = warm(emulated, step, given := ids(3))
    assert_close(emulated.call(compiled, given), step(given))
    assert not emulated.driver.count("Graph")
