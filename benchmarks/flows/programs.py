"""The programs: MLIR text, inputs, and the right answer from NumPy in f64."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.floating]


@dataclass(frozen=True)
class Program:
    name: str
    """The program's script in `schedules.mlir` has the same name."""
    text: str
    """One function, `@kernel`."""
    inputs: list[Array]
    expected: Array
    flops: int
    """The operations in its contractions, counted for the direct algorithm."""


def matmul(constant_weights: bool) -> Program:
    """One of BERT's projections, over 512 tokens."""
    x, w = _draw((512, 768), (768, 768))
    expected = x.astype(np.float64) @ w
    body = f"""
  {_zeros("start", expected)}
  %result = linalg.matmul ins(%x, %w : {_type(x)}, {_type(w)})
      outs(%start : {_type(expected)}) -> {_type(expected)}"""
    flops = 2 * expected.size * len(w)
    return _program("matmul", {"x": x, "w": w}, body, expected, flops, constant_weights)


def convolution(constant_weights: bool) -> Program:
    """The 3x3 convolution of ResNet-50's first stage, channels last."""
    x, w = _draw((1, 56, 56, 64), (3, 3, 64, 64))
    padded = np.pad(x.astype(np.float64), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    expected = np.einsum("nhwcyx,yxcf->nhwf", windows, w, optimize=True)
    body = f"""
  %padded = tensor.pad %x low[0, 1, 1, 0] high[0, 1, 1, 0] {{
  ^bb0(%n: index, %i: index, %j: index, %c: index):
    tensor.yield %zero : f32
  }} : {_type(x)} to {_type(padded)}
  {_zeros("start", expected)}
  %result = linalg.conv_2d_nhwc_hwcf
      {{dilations = dense<1> : tensor<2xi64>, strides = dense<1> : tensor<2xi64>}}
      ins(%padded, %w : {_type(padded)}, {_type(w)})
      outs(%start : {_type(expected)}) -> {_type(expected)}"""
    flops = 2 * expected.size * w[..., 0].size
    return _program("convolution", {"x": x, "w": w}, body, expected, flops, constant_weights)


def attention() -> Program:
    """BERT's 12 heads over 512 tokens, as matmul, softmax, matmul. It has no weights."""
    q, k, v = _draw(*[(12, 512, 64)] * 3)
    keys, scale = k.swapaxes(1, 2), q.shape[-1] ** -0.5
    scores = np.exp(q.astype(np.float64) @ keys * scale)
    expected = scores / scores.sum(-1, keepdims=True) @ v
    square, same = _type(scores), "affine_map<(h, i, j) -> (h, i, j)>"
    body = f"""
  %scale = arith.constant {scale} : f32
  %keys_empty = tensor.empty() : {_type(keys)}
  %keys = linalg.transpose ins(%k : {_type(k)}) outs(%keys_empty : {_type(keys)})
      permutation = [0, 2, 1]
  {_zeros("square", scores)}
  %products = linalg.batch_matmul ins(%q, %keys : {_type(q)}, {_type(keys)})
      outs(%square : {square}) -> {square}
  %scores = linalg.generic
      {{indexing_maps = [{same}, {same}], iterator_types = ["parallel", "parallel", "parallel"]}}
      ins(%products : {square}) outs(%square_empty : {square}) {{
  ^bb0(%product: f32, %unused: f32):
    %score = arith.mulf %product, %scale : f32
    linalg.yield %score : f32
  }} -> {square}
  %shares = linalg.softmax dimension(2) ins(%scores : {square})
      outs(%square_empty : {square}) -> {square}
  {_zeros("start", expected)}
  %result = linalg.batch_matmul ins(%shares, %v : {square}, {_type(v)})
      outs(%start : {_type(expected)}) -> {_type(expected)}"""
    flops = 4 * scores.size * q.shape[-1]
    return _program("attention", {"q": q, "k": k, "v": v}, body, expected, flops)


PROGRAMS: dict[str, Callable[[], Program]] = {
    "matmul": partial(matmul, constant_weights=False),
    "matmul-constant": partial(matmul, constant_weights=True),
    "convolution": partial(convolution, constant_weights=False),
    "convolution-constant": partial(convolution, constant_weights=True),
    "attention": attention,
}


def shaped(kind: str, array: Array) -> str:
    """The MLIR type, `tensor` or `memref`, of f32 elements in the shape of `array`."""
    return f"{kind}<{'x'.join(map(str, array.shape))}xf32>"


def _program(
    name: str,
    operands: dict[str, Array],
    body: str,
    expected: Array,
    flops: int,
    constant_weights: bool = False,
) -> Program:
    constants = "%zero = arith.constant 0.0 : f32"
    if constant_weights:
        w = operands.pop("w")
        constants += f'\n  %w = arith.constant dense<"0x{w.tobytes().hex()}"> : {_type(w)}'
    arguments = ", ".join(f"%{label}: {_type(x)}" for label, x in operands.items())
    text = f"""func.func @kernel({arguments}) -> {_type(expected)} {{
  {constants}{body}
  return %result : {_type(expected)}
}}
"""
    return Program(name, text, list(operands.values()), expected, flops)


def _draw(*shapes: tuple[int, ...]) -> list[Array]:
    generator = np.random.default_rng(0)
    return [_aligned(generator.standard_normal(shape, np.float32)) for shape in shapes]


def _aligned(array: Array) -> Array:
    """A copy that starts on a cache line, as the other flows' own buffers do."""
    spare = np.empty(array.nbytes + 64, np.uint8)
    copy = spare[-spare.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _type(array: Array) -> str:
    return shaped("tensor", array)


def _zeros(name: str, like: Array) -> str:
    tensor = _type(like)
    return f"""%{name}_empty = tensor.empty() : {tensor}
  %{name} = linalg.fill ins(%zero : f32) outs(%{name}_empty : {tensor}) -> {tensor}"""
