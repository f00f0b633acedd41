"""The small models that the goals for training are stated on, and a step of training."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, LENGTH, WIDTH = 512, 64, 128


def cnn() -> nn.Module:
    def block(channels: int, filters: int, stride: int = 1) -> list[nn.Module]:
        convolution = nn.Conv2d(channels, filters, 3, stride, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(filters), nn.ReLU()]

    body = [*block(3, 32), nn.MaxPool2d(2), *block(32, 64), *block(64, 128, stride=2)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


class Transformer(nn.Module):
    """A causal language model of two layers. Its scores are `[batch * length, vocabulary]`."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, 4, 4 * WIDTH, 0.0, F.gelu, batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(x).flatten(0, 1)


class Learner(NamedTuple):
    build: Callable[[], nn.Module]
    draw: Callable[[int], tuple[Tensor, Tensor]]
    """Inputs and labels, for a batch size."""
    batch: int


def _images(batch: int) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))


def _text(batch: int) -> tuple[Tensor, Tensor]:
    ids = torch.randint(VOCABULARY, (batch, LENGTH + 1))
    return ids[:, :-1].contiguous(), ids[:, 1:].flatten()


LEARNERS = {"cnn": Learner(cnn, _images, 32), "transformer": Learner(Transformer, _text, 16)}


def trainer(model: nn.Module, is_compiled: bool) -> Callable[[Tensor, Tensor], float]:
    """A function that takes one step of SGD with momentum, and returns the loss before it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def loss_of(inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(inputs), labels)

    if is_compiled:
        loss_of = torch.compile(
            loss_of, backend="stridewise", fullgraph=True, dynamic=False, options={"strict": True}
        )

    def step(inputs: Tensor, labels: Tensor) -> float:
        optimizer.zero_grad()
        loss = loss_of(inputs, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
