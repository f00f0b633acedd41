"""State that stays on a GPU: on WebGPU's device, and with each stand-in driver."""

import copy
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import torch
from marks import slow_after
from oracle import assert_close
from torch.export import Dim
from webgpu.conftest import native  # noqa: F401

import stridewise as sw
from stridewise.runtime.gpu import cuda, hip
from vendors.conftest import EMULATED
from vendors.machines import fetched

pytestmark = pytest.mark.filterwarnings("ignore:Stridewise cannot compile")

LITTLE = 1024
"""More bytes than the small arguments and results of any call here, and far fewer than a state."""


class Gpu(NamedTuple):
    target: str
    copies: list[int]

    def compile(self, function, *args, **options):
        return sw.compile(function, args, target=self.target, check=False, **options)

    def moved(self):
        """The bytes that have gone to or from the device since the last time."""
        total = sum(self.copies)
        self.copies.clear()
        return total


@pytest.fixture(params=slow_after(2, ["webgpu", *EMULATED]))
def gpu(request, monkeypatch):
    copies = []

    def count(owner, name, size):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x: (copies.append(size(*x)), method(*x))[1])

    if request.param == "webgpu":
        device = request.getfixturevalue("native")
        count(device, "write", lambda _, data: data.nbytes)
        count(device, "run", lambda _, results: sum(data.nbytes for _, data in results))
    else:
        request.getfixturevalue("plug_in")(request.param)
        device = cuda.CudaDevice if request.param.startswith("cuda") else hip.HipDevice
        count(device, "upload", lambda _, address, data, stream: data.nbytes)
        count(device, "download", lambda _, data, address, stream: data.nbytes)
    return Gpu(request.param, copies)


@pytest.fixture(params=[*slow_after(1, EMULATED), pytest.param("real", marks=pytest.mark.gpu)])
def machine(request):
    if request.param == "real":
        return request.getfixturevalue("real")
    return request.getfixturevalue("plug_in")(request.param)


class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.randn(3000, 8))
        self.register_buffer("recent", torch.randn(40, 8))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def store(self, rows):
        self.keys.index_copy_(0, self.count + torch.arange(rows.shape[0]), rows)
        self.recent.copy_(self.recent.roll(1, 0) + rows.sum(0))
        self.count += rows.shape[0]

    def read(self, at):
        return self.keys[at] + self.recent.sum(0)


def test_a_loaded_module_keeps_its_state_on_the_device_and_never_shows_old_values(gpu, tmp_path):
    model, at = Memory(), torch.tensor([0, 4, 8])
    eager, examples = copy.deepcopy(model), {"store": (torch.ones(3, 8),), "read": (at,)}
    live = sw.compile_module(model, examples, state="*", target=gpu.target, check=False)

    def step(module):
        rows = torch.randn(3, 8)
        module.store(rows), eager.store(rows)
        assert_close(module.read(at), eager.read(at))

    step(live)
    assert_close(dict(model.named_buffers()), dict(eager.named_buffers()))
    live.save(tmp_path / "memory.sw")
    module = sw.load(tmp_path / "memory.sw")
    step(module)
    assert gpu.moved() > model.keys.nbytes
    step(module), step(module)
    assert "keys" in module.state and "values" not in module.state
    assert module.state["count"] == 12 and gpu.moved() < LITTLE

    held = module.state["keys"][4:]
    step(module)
    assert_close(torch.from_numpy(held), eager.keys[4:])
    held[0] = eager.keys[4] = 7
    del held
    step(module), gpu.moved(), step(module)
    assert gpu.moved() < LITTLE

    twin = pickle.loads(pickle.dumps(module))
    step(twin)
    twin.save(tmp_path / "memory.sw")
    saved = sw.load(tmp_path / "memory.sw").state
    assert_close({name: torch.from_numpy(x) for name, x in saved.items()}, {**eager.state_dict()})


def put(slots, x, pool):
    pool[1].index_copy_(0, slots, x)
    pool[0, 3 : 3 + x.shape[0], 1:] = x[:, 1:]
    return pool[:, slots].float().sum(-1)


@pytest.mark.parametrize("dtype", slow_after(1, [torch.bfloat16, torch.float32]))
def test_arrays_of_any_size_take_turns_and_do_not_travel(gpu, dtype):
    count, slots = Dim("count", max=8), Dim("slots", min=16)
    example = torch.arange(3), torch.ones(3, 5, dtype=dtype), torch.ones(2, 50, 5, dtype=dtype)
    fast = gpu.compile(put, *example, dynamic_shapes=[{0: count}, {0: count}, {1: slots}])
    pools = [torch.randn(2, n, 5).to(dtype) for n in (301, 301, 777)]
    arrays = [*map(sw.DeviceArray, pools)]

    def step(i, n):
        args = torch.randperm(301)[:n], torch.randn(n, 5).to(dtype)
        assert_close(fast(*args, arrays[i]), put(*args, pools[i]))

    for i in range(3):
        step(i, 2)
    for i, n in (0, 2), (1, 2), (2, 7), (0, 7), (0, 2):
        gpu.moved()
        step(i, n)
        assert gpu.moved() < LITTLE
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda i: [step(i, 2) for _ in range(3)], range(3)))
    for array, pool in zip(arrays, pools):
        assert np.array_equal(array.numpy().astype("f4"), pool.float())


@pytest.mark.parametrize("kept", [np.array, sw.DeviceArray])
def test_a_bad_index_raises_and_stops_the_writes_that_follow(gpu, kept):
    def write(a, b, i):
        a[1] = 5
        b.index_add_(0, i, a[:2])

    fast = gpu.compile(write, torch.ones(4, 4), torch.ones(4, 4), torch.arange(2).int())
    for bad in 4, -1, 2**31 - 1:
        a, b = (kept(np.ones((4, 4), "f4")) for _ in range(2))
        with pytest.raises(IndexError):
            fast(a, b, np.array([0, bad], "i4"))
        assert np.array(a)[:, 0].tolist() == [1, 5, 1, 1] and (np.array(b) == 1).all()


def test_a_narrowed_program_writes_nothing_if_it_fails(gpu):
    def write(a, count, table, i):
        a[1] = 5
        count += 1
        return table[i]

    example = torch.ones(4, 4), torch.tensor(0), torch.ones(3), torch.arange(2).int()
    fast, (a, count) = (
        gpu.compile(write, *example, narrow=sw.Narrow()),
        map(sw.DeviceArray, example[:2]),
    )
    with pytest.raises(IndexError):
        fast(a, count, example[2], example[3] * 3)
    assert (a.numpy() == 1).all() and count.numpy() == 0
    fast(a, count, *example[2:])
    assert fast.executable.updates_in_place(0) and a.numpy()[1, 0] == 5 and count.numpy() == 1


@pytest.mark.slow
def test_an_array_acts_as_any_other_where_it_cannot_stay(gpu):
    def viewed(x, y):
        return x.add_(y)[1]

    def looping(x, y):
        return torch.while_loop(lambda x: x.sum() < 20, lambda x: (x + y,), (x,))[0]

    def with_a_fallback(x, y):
        x[0] = torch.linalg.matrix_exp(x * y / 4)[1]

    for function in viewed, looping, with_a_fallback:
        x, y = torch.rand(2, 2), torch.ones(2, 2)
        fast, ours = gpu.compile(function, x, y), sw.DeviceArray(x)
        results = [fast(ours, y.numpy()) for _ in range(2)], [function(x, y) for _ in range(2)]
        np.testing.assert_allclose(ours, x, rtol=1e-5)
        if function is not with_a_fallback:
            np.testing.assert_allclose(results[0][0], results[1][0], rtol=1e-5)


def test_tensors_on_the_gpu_are_written_where_they_lie(machine):
    def append(slots, x, pool):
        return put(slots, x, pool), pool

    args = torch.tensor([7, 0, 2]), torch.randn(3, 5), torch.randn(2, 3000, 5)
    fast, ours = machine.compile(append, *args, check=False), [*map(machine.put, args)]
    for _ in range(3):
        results = fast(*ours)
        assert results[1] is ours[2]
        assert_close(fetched(results), append(*args))
    made = [shape for _, shape in fast.executable.parts[0].run.plan.outputs]
    assert fast.report.arena_bytes < LITTLE and made.count(args[2].shape) == 1


def test_an_array_follows_its_calls_from_stream_to_stream(machine):
    fast = machine.compile(lambda x, total: total.add_(x) * 2, torch.ones(9), torch.ones(9))
    x, total = machine.put(torch.ones(9)), sw.DeviceArray.zeros((9,), "f4")
    for _ in range(2):
        with machine.new_stream():
            fast(x, total)
    assert fast(np.ones(9, "f4"), total)[0] == 6
    with machine.new_stream():
        fast(x, total)
    assert total.numpy().tolist() == [4] * 9


def test_a_loop_leaves_its_first_state_alone(machine):
    def count_up(x):
        return torch.while_loop(lambda x: x.sum() < 20, lambda x: (x + 1,), (x,))[0]

    fast, x = machine.compile(count_up, torch.ones(4)), machine.put(torch.ones(4))
    assert fast(x).cpu().tolist() == [5] * 4 and x.cpu().tolist() == [1] * 4


def test_buffers_on_the_gpu_stay_there_and_can_be_saved(machine, tmp_path):
    model, rows = Memory(), torch.randn(3, 8)
    eager, options = copy.deepcopy(model), {"target": machine.target, "check": False}
    module = sw.compile_module(model, {"store": (rows,)}, state="*", **options)
    for name, buffer in [*model.named_buffers()]:
        setattr(model, name, machine.put(buffer))
    for _ in range(2):
        module.store(machine.put(rows)), eager.store(rows)
    module.save(tmp_path / "memory.sw")
    loaded = sw.load(tmp_path / "memory.sw")
    assert_close(fetched(dict(module.state)), dict(eager.named_buffers()))
    assert np.array_equal(loaded.state["keys"], eager.keys)

    loaded.store(given := machine.put(rows))
    with machine.capture(), pytest.raises(sw.Error, match="state of a loaded model"):
        loaded.store(given)
    assert loaded.state["count"] == 9


@pytest.mark.parametrize("target", slow_after(1, ["webgpu", "cpu"]))
@pytest.mark.usefixtures("native")
def test_an_array_may_be_given_twice(target):
    fast = sw.compile(lambda a, b: a.add_(1) * b, (torch.ones(3), torch.ones(3)), target=target)
    x = sw.DeviceArray(torch.ones(3))
    fast(x, np.ones(3, "f4"))
    assert fast(x, x)[0] == 9 and fast(x, x.numpy())[0] == 16 and x.numpy()[0] == 4


def test_a_view_of_an_argument_on_the_host_stays_there(machine):
    def add(x, total):
        return total.add_(x), total.view(torch.int32)[1:]

    fast, x = machine.compile(add, torch.ones(3), torch.ones(3)), machine.put(torch.ones(3))
    for total in np.ones(3, "f4"), sw.DeviceArray(torch.ones(3)):
        whole, bits = fast(x, total)
        bits[0] = 0
        assert whole.tolist() == np.asarray(total).tolist() == [2, 0, 2]


def test_torch_compile_does_not_look_into_a_call(gpu):
    fast = gpu.compile(lambda x, total: total.add_(x) * 2, torch.ones(3), torch.ones(3))
    graphs, total = [], sw.DeviceArray.zeros(3, "f4")

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def outer(x):
        return fast(x.abs(), total).neg(), total.numpy()

    for count in 1, 2:
        result, held = outer(torch.ones(3))
        assert result[0] == -2 * count and held[0] == count
    fast(torch.ones(3), total)
    ops = [x.target for graph in graphs for x in graph.graph.nodes if x.op.startswith("call")]
    assert held[0] == 3 and ops == ["abs", "neg"]


def test_an_interrupted_call_leaves_no_old_values_behind(gpu):
    fast = gpu.compile(lambda total: total.add_(1) * 2, torch.ones(3))
    total = sw.DeviceArray.zeros(3, "f4")
    fast(total)
    files = "contextlib.py", "arrays.py", "launcher.py", "webgpu.py"
    for point in itertools.count():
        calls, kept = itertools.count(), None

        def interrupt(frame, *_, calls=calls, point=point):
            if frame.f_code.co_filename.endswith(files) and next(calls) == point:
                raise KeyboardInterrupt

        previous = sys.gettrace()
        sys.settrace(interrupt)
        try:
            fast(total)
            break
        except KeyboardInterrupt as error:
            kept = error  # As a prompt does, and with it the call's frames.
        finally:
            sys.settrace(previous)
        before = total.numpy()[0]
        assert fast(total)[0] == 2 * before + 2
        total.numpy()[:] = 10
        del kept
        assert fast(total)[0] == 22
    assert point > 20


def test_calls_with_no_results_do_not_pile_up_on_webgpu(native, monkeypatch):  # noqa: F811
    def add(x, total):
        total.add_(x)

    fast = sw.compile(add, (torch.ones(3), torch.ones(3)), target="webgpu", check=False)
    total, queue, events = sw.DeviceArray.zeros(3, "f4"), native.native.queue, []
    submit, wait = queue.submit, queue.on_submitted_work_done_sync
    monkeypatch.setattr(queue, "submit", lambda x: (events.append("submit"), submit(x)))
    monkeypatch.setattr(queue, wait.__name__, lambda: (events.append("wait"), wait()))
    for _ in range(3):
        fast(torch.ones(3), total)
    assert events == ["wait", "submit"] * 3 and total.numpy()[0] == 3


def test_an_array_that_no_call_could_take_is_refused():
    with pytest.raises(sw.InputError, match="NumPy dtype"):
        sw.DeviceArray.zeros((2,), torch.float32)
    with pytest.raises(sw.InputError, match="shape of integers"):
        sw.DeviceArray.zeros((2.5,), "f4")
    with pytest.raises(sw.InputError, match="example cannot be a DeviceArray"):
        sw.compile(torch.neg, (sw.DeviceArray.zeros(2, "f4"),))
    with pytest.raises(sw.InputError, match="cannot hold object"):
        sw.DeviceArray(np.array([None]))
    with pytest.raises(sw.InputError, match="shape"):
        sw.DeviceArray.zeros((-1, 2), "f4")
