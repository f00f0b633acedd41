"""What only a torch that is built for a GPU can show. The oracle is eager on the CPU."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models.architectures import ARCHITECTURES
from oracle import assert_close
from torch import nn

import stridewise as sw
from stridewise.runtime.gpu.graphs import Graph
from vendors.machines import fetched
from vendors.programs import FLOAT8, product

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real")]


@pytest.mark.parametrize("name", ["bert", "llama", "resnet", "vit"])
def test_a_model_whose_weights_are_on_the_gpu(name, real):
    model, inputs = ARCHITECTURES[name].build(), ARCHITECTURES[name].inputs(2, 9)
    expected = model(**inputs)[0]
    moved = {key: x.cuda() for key, x in inputs.items()}

    compiled = sw.compile(model.cuda(), kwargs=moved, target=real.target, strict=True)

    assert_close(compiled(**moved)[0].cpu(), expected)


@pytest.mark.parametrize("depth", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, *FLOAT8], ids=str)
def test_a_product_that_fills_the_chip(dtype, depth, real):
    model, *args = product(dtype, dtype, 528, rows=2059)
    compiled = real.compile(model, *args, suffix=f"+depth{depth}")
    assert torch.equal(real.call(compiled, *args), model(*args))


def test_training_through_torch_compile(builds):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 5))
    twin, x, labels = copy.deepcopy(model).cuda(), torch.randn(4, 3, 8, 8), torch.arange(4)

    F.cross_entropy(model(x), labels).backward()
    F.cross_entropy(torch.compile(twin, backend="stridewise")(x.cuda()), labels.cuda()).backward()

    assert len(builds) == 2
    gradients = [torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (twin, model)]
    assert_close(*fetched(gradients))
    assert_close(twin[1].running_mean.cpu(), model[1].running_mean)


def test_torch_compile_leaves_each_result_on_its_device():
    def moves(x):
        return (x + 1).cpu(), torch.arange(3).cuda()

    on_host, on_gpu = torch.compile(moves, backend="stridewise")(torch.zeros(3).cuda())

    assert on_host.is_cpu and on_gpu.is_cuda
    assert (on_host.tolist(), on_gpu.tolist()) == ([1, 1, 1], [0, 1, 2])


@pytest.mark.parametrize("name", ["bert", "llama", "resnet"])
def test_replays_give_the_bits_of_launches(name, real, monkeypatch):
    model = ARCHITECTURES[name].build()
    first = ARCHITECTURES[name].inputs(2, 9)
    batches = [{key: x.roll(i, -1).cuda() for key, x in first.items()} for i in range(6)]

    def results():
        compiled = sw.compile(model, kwargs=first, target=real.target, strict=True, check=False)
        return [compiled(**batch)[0] for batch in batches]

    with mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay) as replay:
        replayed = results()
        monkeypatch.setenv("STRIDEWISE_GPU_GRAPHS", "0")
        launched = results()

    assert replay.call_count == len(batches) - 1
    assert all(map(torch.equal, replayed, launched))


def test_many_patches_of_a_busy_graph_are_right_and_keep_no_memory(real):
    """The host runs far ahead of the GPU, and each call has other addresses than the last."""
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))).requires_grad_(False)
    inputs = torch.randn(7, 16, 64)
    compiled, given = real.compile(model, inputs[0]), inputs.cuda()
    expected = [compiled(x) for x in given]
    assert_close(torch.stack(expected).cpu(), model(inputs))

    free = []
    with real.new_stream():
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for _ in range(2):
            for i in range(20_000):
                wrong += (compiled(given[i % 7]) != expected[i % 7]).sum()
            torch.cuda.synchronize()
            free.append(torch.cuda.mem_get_info()[0])

    assert wrong.item() == 0
    assert free[0] - free[1] < 64 << 20
