"""What a compiled model holds on to, and how its work can be shared out."""

import gc
import weakref

import pytest
import torch
from oracle import check
from torch import nn

import stridewise as sw


class Tied(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(words, width)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.table(ids).tanh() @ self.table.weight.T


@pytest.mark.parametrize(("words", "width"), [(1001, 72), (960, 2501), (16, 300)])
def test_tied_weights_are_stored_once(words: int, width: int) -> None:
    ids = torch.cat([torch.tensor([0, words - 1]), torch.randint(words, (21,))])
    compiled = check(Tied(words, width), ids)
    assert compiled.report.weight_bytes < 1.5 * words * width * 4


def test_a_large_result_is_reused_only_when_every_view_of_it_is_gone() -> None:
    x = torch.zeros(1 << 20)
    compiled = sw.compile(lambda x: x + 1, (x,))
    first = compiled(x)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    assert all(compiled(x + i).data_ptr() != address for i in range(3))
    assert (view == 1).all()
    del view
    assert compiled(x).data_ptr() == address


def test_dropping_a_model_frees_it_at_once() -> None:
    x = torch.randn(4, 20)
    compiled = sw.compile(nn.Linear(20, 30), (x,))
    gc.collect()
    gc.disable()
    try:
        held = (
            weakref.ref(compiled(x)),
            weakref.ref(compiled.executable.parts[0].weights[0].data.base),
        )
        del compiled
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (nn.TransformerEncoderLayer(384, 12, 1536, batch_first=True), (1, 128, 384)),
        (nn.Sequential(nn.Conv2d(64, 256, 1), nn.Conv2d(256, 256, 3, padding=1)), (1, 64, 14, 14)),
        (nn.Sequential(nn.Conv2d(8, 64, 1), nn.Conv2d(64, 64, 3, padding=1)), (1, 8, 56, 56)),
        (nn.Sequential(nn.Conv2d(64, 512, 1), nn.Conv2d(512, 512, 3, padding=1)), (1, 64, 7, 7)),
    ],
)
def test_heavy_kernels_have_work_for_64_threads(model: nn.Module, shape: tuple[int, ...]) -> None:
    if isinstance(model, nn.TransformerEncoderLayer):
        model.activation_relu_or_gelu = 0  # Keeps torch from running it as one op.
    # A Winograd tile covers up to 16 times the pixels, so small images have fewer.
    for fast_algorithms, fewest in ((False, 64), (True, 16)):
        compiled = sw.compile(model.eval(), (torch.randn(shape),), fast_algorithms=fast_algorithms)
        steps = compiled.executable.parts[0].run.plan.steps
        assert min(step.work[0] for step in steps if step.flops > 1e7) >= fewest
