"""Matrix multiplication."""

from __future__ import annotations

from typing import Any

from stridewise.coords import Shape
from stridewise.dtypes import e4m3fn, e5m2, i32
from stridewise.frontend.context import Context, Declined, Rules, Scalar, scalar
from stridewise.ir.builder import broadcast_shape
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node

rule = Rules()


@rule("matmul mm bmm mv dot")
def matmul(b: Context, x: Value, y: Value) -> Value:
    b.refuse_promotion([x, y])
    batch = broadcast_shape(x.shape[:-2], y.shape[:-2])
    loops = ["b"] if len(batch) == 1 else [f"b{i}" for i in range(len(batch))]
    rows = ["m"] if len(x.shape) > 1 else []
    columns = ["n"] if len(y.shape) > 1 else []
    # Each operand is broadcast only over the batch dimensions that it has.
    x, y = (b.expand(z, (*batch[len(batch) - len(z.shape[:-2]) :], *z.shape[-2:])) for z in (x, y))
    x_batch, y_batch = (loops[len(loops) - len(z.shape[:-2]) :] for z in (x, y))
    pattern = [*x_batch, *rows, "k,", *y_batch, "k", *columns, "->", *loops, *rows, *columns]
    shape = (*batch, *x.shape[-2:-1], *(y.shape[-1:] if columns else ()))
    return b.contract(" ".join(pattern), x, y, shape)


@rule("_int_mm")
def integer_matmul(b: Context, x: Value, y: Value) -> Value:
    if x.shape[1] != y.shape[0]:
        raise Declined
    return b.named("matmul", [x, y, b.full(b.shape, 0, i32)], i32, b.shape)


def transposed(b: Context, x: Value) -> Value:
    """`x` with its last two dimensions exchanged."""
    order = list(range(len(x.shape)))
    return b.permute(x, [*order[:-2], *reversed(order[-2:])])


def biased(b: Context, x: Value, bias: Value | None, shape: Shape | None = None) -> Value:
    if not bias:
        return x
    return b.map(lambda v, c: v + c.to(v.dtype), x, b.reshape(bias, shape or bias.shape))


@rule("linear")
def linear(b: Context, x: Value, weight: Value, bias: Value | None) -> Value:
    return biased(b, matmul(b, x, transposed(b, weight)), bias)


@rule("addmm baddbmm addmv")
def addmm(b: Context, bias: Value, x: Value, y: Value, beta: Scalar, alpha: Scalar) -> Value:
    product = b.map(lambda v: v * scalar(alpha, v.dtype), matmul(b, x, y))
    if beta == 0:  # The bias is then not read, so its NaNs do not spread.
        return product
    return b.map(lambda v, c: v + c.to(v.dtype) * scalar(beta, v.dtype), product, bias)


@rule("addbmm")
def addbmm(b: Context, bias: Value, x: Value, y: Value, **factors: Scalar) -> Value:
    (batch, rows, k), columns = x.shape, y.shape[-1]
    x = b.reshape(b.permute(x, [1, 0, 2]), (rows, batch * k))
    return addmm(b, bias, x, b.reshape(y, (batch * k, columns)), **factors)


@rule("bilinear")
def bilinear(b: Context, x: Value, y: Value, weight: Value, bias: Value | None) -> Value:
    outputs, left, right = weight.shape
    x, y = b.reshape(x, (*x.shape, 1)), b.reshape(y, (*y.shape[:-1], 1, right))
    pairs = b.reshape(b.map(Node.__mul__, b.wide(x), b.wide(y)), (*b.shape[:-1], left * right))
    return linear(b, pairs, b.reshape(weight, (outputs, left * right)), bias)


@rule("_scaled_mm")
def scaled_mm(
    b: Context, x: Value, y: Value, x_scale: Value, y_scale: Value, bias: Value | None,
    result_scale: Value | None, out_dtype: Any, fast_accumulation: bool,
) -> Value:  # fmt: skip
    """Multiplies any two FP8 variants. The scales apply after the sum, which so reads plain FP8."""
    (rows, k), (other_k, columns) = x.shape, y.shape
    if x_scale.size == y_scale.size == 1:
        x_scale, y_scale = b.reshape(x_scale, ()), b.reshape(y_scale, ())
    elif (x_scale.shape, y_scale.shape) != ((rows, 1), (1, columns)):
        raise Declined  # Scales for blocks, which eager has only on GPUs.
    if k != other_k or (bias and bias.shape not in ((columns,), (1, columns))):
        raise Declined  # Tracing checks neither, so let eager raise its error.
    total = b.contract("m k, k n -> m n", x, y, b.shape)
    total = b.map(lambda v, s, t: v * s.to(v.dtype) * t.to(v.dtype), total, x_scale, y_scale)
    if bias:
        b.refuse_promotion([total, bias])
    total = biased(b, total, bias)
    # Eager ignores this scale for any other type, and for one that is only implied.
    if result_scale and out_dtype and b.dtype in (e4m3fn, e5m2):
        return b.map(Node.__truediv__, total, b.cast(b.reshape(result_scale, ()), total.dtype))
    return total


@rule("_scaled_mm_v2")
def scaled_mm_by_recipe(b: Context, x: Value, y: Value, *args: Any) -> Value:
    x_scales, x_recipe, x_swizzle, y_scales, y_recipe, y_swizzle, bias, _, summed, fast = args
    is_for_tensors_or_rows = [*x_recipe] == [*y_recipe] and [*x_recipe] in ([0], [1])
    if not is_for_tensors_or_rows or any((*x_swizzle, *y_swizzle)) or summed:
        raise Declined
    return scaled_mm(b, x, y, x_scales[0], y_scales[0], bias, None, None, fast)
