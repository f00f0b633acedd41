"""What only a torch that is built for a GPU can show. The oracle is eager on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models.architectures import ARCHITECTURES
from oracle import assert_close
from torch import nn

import stridewise as sw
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
