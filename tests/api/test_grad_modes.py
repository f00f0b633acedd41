"""A model that asks whether gradients are recorded gives eager's answer, or says why it cannot."""

import copy

import pytest
import torch
from oracle import assert_close
from torch import is_grad_enabled as records

import stridewise as sw

WEIGHT = torch.nn.Parameter(torch.ones(100))
MODES = {
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "inference_mode": torch.inference_mode,
}


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + ctx.needs_input_grad[0]


@pytest.mark.parametrize(
    ("model", "question", "refused"),
    [
        (lambda x: x + torch.is_grad_enabled(), "is_grad_enabled", "enable_grad"),
        (lambda x: x + records(), "is_grad_enabled", "enable_grad"),
        (lambda x: x + torch.is_inference_mode_enabled(), "is_inference_mode", "inference_mode"),
        (lambda x: x + (x * WEIGHT).requires_grad, "requires_grad", "enable_grad"),
        (lambda x: x + ((x * WEIGHT).grad_fn is None), "grad_fn", "enable_grad"),
        (lambda x: Saving.apply(x * WEIGHT), "needs_input_grad", "enable_grad"),
        (lambda x: x * WEIGHT + (x.dim() > 1 and torch.is_grad_enabled()), "", None),
    ],
)
def test_only_a_mode_that_changes_the_result_is_refused(model, question, refused):
    fast = sw.compile(model, (x := torch.randn(100),))
    for name, mode in MODES.items():
        for compiled in fast, copy.deepcopy(fast):
            with mode():
                if name == refused:
                    with pytest.raises(sw.InputError, match=rf"{question}\w* at .*py:\d+.*{name}"):
                        compiled(x)
                else:
                    assert_close(compiled(x), model(x).detach())


def test_a_build_keeps_the_inference_mode_of_its_trace():
    with torch.inference_mode():
        x = torch.zeros(3)
        fast = sw.compile(lambda x: x + torch.is_inference_mode_enabled(), (x,))
        assert fast(x).tolist() == [1, 1, 1]
    with pytest.raises(sw.InputError, match=r"Call it under torch\.inference_mode"):
        fast(x)


@torch.no_grad()
def test_an_argument_must_need_a_gradient_as_its_example_did():
    fast = sw.compile(lambda x: x + x.requires_grad, (torch.zeros(3),))
    assert fast(torch.zeros(3)).tolist() == [0, 0, 0]
    with pytest.raises(sw.InputError, match="requires_grad=False"):
        fast(torch.zeros(3, requires_grad=True))
