"""Forward and backward passes, both compiled, through `torch.compile`."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close, compile_strictly, kinds
from torch import nn, randn

import stridewise as sw
from benchmarks.learners import LEARNERS, trainer

pytestmark = pytest.mark.usefixtures("builds")


def gradients_agree(compiled, function, *args: torch.Tensor) -> None:
    leaves = [x.requires_grad_() for x in args if x.is_floating_point()]
    leaves += function.parameters() if isinstance(function, nn.Module) else []
    actual, expected = compiled(*args), function(*args)
    seed = randn(expected.shape).to(expected.dtype)

    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y, leaves, seed) for y in (actual, expected)))


def check_gradients(function, *args: torch.Tensor) -> None:
    gradients_agree(compile_strictly(function), function, *args)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(6, 20, 5, stride=3, padding=4), (3, 6, 23)),
        (nn.Conv1d(6, 20, 3, stride=4, dilation=6, padding=1), (3, 6, 41)),
        (nn.Conv1d(6, 20, 5, stride=5, dilation=2), (3, 6, 41)),
        (nn.Conv2d(17, 33, 3, padding=1), (2, 17, 9, 10)),
        (nn.Conv2d(17, 33, 3, stride=2, padding=1), (2, 17, 9, 10)),
        (nn.Conv2d(17, 33, 1, stride=2, bias=False), (2, 17, 9, 10)),
        (nn.Conv2d(5, 20, 4, stride=4), (2, 5, 13, 16)),
        (nn.Conv2d(12, 18, (2, 3), (2, 1), (0, 4), dilation=2, groups=3), (3, 12, 11, 8)),
        (nn.Conv3d(5, 6, 3, stride=(1, 2, 3), padding=1), (2, 5, 4, 5, 7)),
        (nn.ConvTranspose1d(8, 12, 3, 2, 1, output_padding=1, groups=2, dilation=3), (2, 8, 9)),
        (nn.ConvTranspose2d(6, 20, 4, stride=2, padding=1), (2, 6, 5, 7)),
    ],
    ids=str,
)
def test_both_gradients_of_a_convolution_are_products(layer, shape, builds) -> None:
    check_gradients(layer, randn(shape))
    forward, backward = map(kinds, builds)
    assert forward.count("gemm") >= 1
    assert backward.count("gemm") >= 2


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(6, 12, 3, stride=2, padding=1, groups=6),
        nn.MaxPool2d(2),
        nn.MaxPool2d((3, 2), (2, 1), 1, dilation=2, ceil_mode=True),
        nn.MaxPool3d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool3d(2, 3, divisor_override=5),
        nn.AdaptiveAvgPool2d((3, 4)),
        nn.AdaptiveAvgPool3d((2, 11, 1)),
        nn.AdaptiveMaxPool2d(4),
        nn.BatchNorm2d(6),
        nn.BatchNorm2d(6).eval(),
        nn.GroupNorm(2, 6),
        nn.LayerNorm([9, 10]),
        nn.Sequential(nn.Linear(10, 7), nn.GELU(), nn.Softmax(1), nn.SiLU(), nn.LogSoftmax(2)),
    ],
    ids=lambda layer: str(layer).split("\n")[0],
)
def test_layer(layer: nn.Module) -> None:
    check_gradients(layer, randn(3, 6, 9, 10))


def test_gradients_never_share_memory() -> None:
    x, y = (randn(3, 4, requires_grad=True) for _ in range(2))
    compiled = compile_strictly(lambda x, y: (x + y).square().sum())
    for _ in range(2):  # The second pass adds to the first one's gradients in place.
        compiled(x, y).backward()
    assert_close((x.grad, y.grad), (4 * (x + y),) * 2)


def test_a_graph_may_be_retained_at_any_time() -> None:
    compiled, x = compile_strictly(lambda x: (x @ x).sin() @ x), randn(4, 4, requires_grad=True)
    once = torch.autograd.grad(compiled(x).sum(), x)
    loss = compiled(x).sum()
    for retain_graph in (True, False):
        assert_close(torch.autograd.grad(loss, x, retain_graph=retain_graph), once)


def test_a_result_whose_elements_overlap() -> None:
    check_gradients(lambda x: x.exp().unfold(1, 3, 1), randn(4, 9))


def test_results_may_be_changed_in_place() -> None:
    layer = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    compiled = compile_strictly(layer)
    gradients_agree(lambda x: compiled(x).relu_(), lambda x: layer(x).relu_(), randn(2, 3, 6, 6))


def test_an_embedding_sums_repeated_rows() -> None:
    check_gradients(nn.Embedding(7, 20, padding_idx=2), torch.randint(7, (3, 11)))


@pytest.mark.parametrize("key_heads", [2, 4])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention(is_causal: bool, key_heads: int) -> None:
    mask = randn(9, 21)
    mask[3], mask[:, 5] = -math.inf, -math.inf
    settings = {"is_causal": True, "scale": 0.2} if is_causal else {"attn_mask": mask}

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **settings)

    check_gradients(
        attend, randn(2, 4, 9, 8), randn(2, key_heads, 21, 8), randn(2, key_heads, 21, 8)
    )


def test_symbolic_sizes(builds: list[sw.Compiled]) -> None:
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 2))
    compiled = compile_strictly(model, dynamic=True)
    for shape in ((2, 3, 20, 17), (5, 3, 13, 30), (4, 3, 16, 16)):
        gradients_agree(compiled, model, randn(shape))
    assert len(builds) == 2


def test_a_symbolic_filter_size() -> None:
    def convolve(x, weight):
        return F.conv1d(x, weight, stride=3, padding=1)

    compiled = compile_strictly(convolve, dynamic=True)
    for taps in (7, 8, 6):
        gradients_agree(compiled, convolve, randn(3, 4, 30), randn(5, 4, taps))


@pytest.mark.parametrize("name", LEARNERS)
def test_training_follows_eagers_losses(name: str, builds: list[sw.Compiled]) -> None:
    ours, batches = LEARNERS[name].build(), [LEARNERS[name].draw(3) for _ in range(2)] * 3
    theirs = copy.deepcopy(ours)
    steps = trainer(ours, is_compiled=True), trainer(theirs, is_compiled=False)

    losses, expected = ([step(*batch) for batch in batches] for step in steps)

    assert losses == pytest.approx(expected, rel=1e-5)
    assert losses[-2] < losses[0]
    assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))
    assert len(builds) == 2
