"""Layers that train in FP8."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from stridewise.torch_private import scaled_mm

__all__ = ["Float8Linear"]


class Float8Linear(torch.nn.Linear):
    """A `torch.nn.Linear` whose three matmuls read FP8 and accumulate in f32.

    Inputs and weights are rounded to E4M3 and gradients to E5M2, each with one scale that maps its
    largest magnitude to the format's. The parameters, and so the `state_dict`, keep their type.
    """

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear) -> Float8Linear:
        """A layer that shares the parameters of `linear`."""
        layer = cls(linear.in_features, linear.out_features, device="meta")
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if not (input.numel() and self.weight.numel()):  # There is no largest magnitude.
            return super().forward(input)
        device = input.device.type
        is_autocast = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_autocast else input.dtype
        rows = input.reshape(-1, input.shape[-1])
        rows = _Product.apply(rows, self.weight)  # type: ignore[no-untyped-call]
        if self.bias is not None:
            rows = rows + self.bias
        result: Tensor = rows.to(dtype).reshape(*input.shape[:-1], self.out_features)
        return result


class _Scaled(NamedTuple):
    """The matrix `codes * scale`."""

    codes: Tensor
    scale: Tensor

    def transposed(self) -> _Scaled:
        return _Scaled(self.codes.t(), self.scale)


def _rounded(x: Tensor, dtype: torch.dtype) -> _Scaled:
    x = x.float()
    scale = (x.abs().amax() / torch.finfo(dtype).max).clamp(min=torch.finfo(x.dtype).tiny)
    return _Scaled((x / scale).to(dtype), scale)


def _multiply(a: _Scaled, b: _Scaled) -> Tensor:
    if torch.compiler.is_compiling():
        return scaled_mm(a.codes, b.codes, a.scale, b.scale, out_dtype=torch.float32)
    # This is the same sum. Eager's `_scaled_mm` is slower, and on GPUs refuses most layouts.
    with torch.autocast(a.codes.device.type, enabled=False):
        return a.codes.float() @ b.codes.float() * a.scale * b.scale


class _Product(torch.autograd.Function):
    """`x @ weight.T` in f32. Only FP8 is kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        rows, weights = (_rounded(z, torch.float8_e4m3fn) for z in (x, weight))
        ctx.save_for_backward(*rows, *weights)
        return _multiply(rows, weights.transposed())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        saved = ctx.saved_tensors
        rows, weights = _Scaled(*saved[:2]), _Scaled(*saved[2:])
        slopes = _rounded(gradient, torch.float8_e5m2)
        return (
            _multiply(slopes, weights) if ctx.needs_input_grad[0] else None,
            _multiply(slopes.transposed(), rows) if ctx.needs_input_grad[1] else None,
        )
