"""Python numbers and indices that do not fit where they are put: eager's result, or its error."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, check
from torch.export import Dim

import stridewise as sw

USES = {
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "full_like": lambda x, n: torch.full_like(x, n),
    "pad": lambda x, n: F.pad(x, (1, 1), value=n),
    "clamp": lambda x, n: x.clamp(max=n),
    "alpha": lambda x, n: x.add(x, alpha=n),
    "index_fill": lambda x, n: x.index_fill(0, torch.tensor([1]), n),
    "add": lambda x, n: x + n,
    "compare": lambda x, n: x < n,
    "copy": lambda x, n: x.clone().copy_(n),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(("dtype", "number"), [(torch.float16, -1e9), (torch.int8, 300)])
def test_a_number_beyond_the_type(name, dtype, number):
    model, x = lambda x: USES[name](x, number), torch.arange(4).to(dtype)
    try:
        expected = model(x)
    except RuntimeError:
        with pytest.raises(sw.Error, match=rf"{number}\S* in .*test_scalars.py.* {dtype}"):
            sw.capture(model, (x,))
    else:
        assert_close(sw.interpret(sw.capture(model, (x,)), x), expected)


def test_a_size_beyond_the_type_fails_the_call():
    def model(x):
        return torch.full_like(x, x.shape[0])

    short, long = (torch.zeros(n, dtype=torch.int8) for n in (127, 128))
    fast = sw.compile(model, (short[:5],), dynamic_shapes=[{0: Dim("n")}])
    assert_close(fast(short), model(short))
    with pytest.raises(sw.InputError, match="without overflow"):
        fast(long)


def test_a_product_of_unbounded_sizes_is_a_number_like_any_other():
    x, shapes = torch.ones(3, 4).half(), [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    program = sw.capture(lambda x: x / x.numel(), (x,), dynamic_shapes=shapes)
    assert_close(sw.interpret(program, x), x / 12)


def test_a_tensor_beyond_the_type_fails_the_call():
    x = torch.arange(4.0).half()
    fast = check(USES["masked_fill"], x, torch.tensor(-torch.inf))
    with pytest.raises(sw.InputError, match="without overflow"):
        fast(x, torch.tensor(-1e9))


@pytest.mark.parametrize("rank", [2, 3])
def test_a_pools_gradient_follows_any_index(rank):
    op = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices_backward")
    window = [2] * rank, [2] * rank, [0] * rank, [1] * rank, False
    x, gradient = torch.zeros(2, 3, *[4] * rank), torch.randn(2, 3, *[2] * rank)
    indices = torch.randint(-1, 4**rank, gradient.shape)
    check(lambda gradient, x, indices: op(gradient, x, *window, indices), gradient, x, indices)
