"""Gradients for the results of compiled code: the backward pass reruns the model in eager."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stridewise.frontend import trees


def attach_gradients(
    result: Any, rerun: Callable[[], Any], trained: list[Tensor], arguments: Iterable[Tensor]
) -> None:
    """Make the tensors in `result` depend on `trained` as those that `rerun` returns do."""
    # Autograd checks that the saved tensors have not changed by the time they are read again.
    read = trained + [x for x in arguments if not x.is_inference()]
    _Recomputed.apply(_floats(result), rerun, *read)  # type: ignore[no-untyped-call]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], rerun: Any, *read: Tensor) -> Any:
        ctx.rerun = rerun
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*read)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        read = ctx.saved_tensors
        with torch.enable_grad():
            pairs = zip(_floats(ctx.rerun()), gradients, strict=True)
        used = [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]
        if not used:
            return (None,) * (2 + len(read))
        found = iter(
            torch.autograd.grad(
                [x for x, _ in used],
                [x for x in read if x.requires_grad],
                [gradient for _, gradient in used],
                allow_unused=True,
                create_graph=torch.is_grad_enabled(),
            )
        )
        return None, None, *(next(found) if x.requires_grad else None for x in read)


def _floats(result: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    trees.from_value(result, tensors)
    return [x for x in tensors if x.is_floating_point()]
