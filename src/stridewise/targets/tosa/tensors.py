"""A TOSA graph, as tensors that know the op which makes them.

Only what a result depends on is printed, so building a tensor that goes unused costs nothing. The
constructors drop ops that do nothing, rearrange constants at once, and keep within TOSA's level 8K.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stridewise import dtypes
from stridewise.dtypes import Array, DType, boolean, i8, i16, i32, i64
from stridewise.errors import UnsupportedError
from stridewise.ir.scalar import Const, const
from stridewise.ir.signless import with_sign

MAX_RANK = 6
MAX_KERNEL = 8192
"""The limit on a convolution's or a pool's kernel span, stride and padding."""
_MAX_BYTES = (1 << 31) - 1
_MAX_CONCATENATED = 64

_TYPES = {boolean, i8, i16, i32, dtypes.f16, dtypes.f32, dtypes.bf16, dtypes.e4m3fn, dtypes.e5m2}

Sizes = tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    op: str
    """A name in the dialect, or "input"."""
    dtype: DType
    """Signless: an unsigned integer is held as the signed one with the same bits."""
    shape: Sizes
    operands: tuple[Tensor, ...] = ()
    attributes: str = ""
    data: Array | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def require_fit(dtype: DType, shape: Sequence[int]) -> None:
    if with_sign(dtype) not in _TYPES:
        raise UnsupportedError(f"TOSA has no {dtype}")
    if math.prod(shape) * dtype.itemsize > _MAX_BYTES:
        raise UnsupportedError(f"it needs a tensor of {dtype}{list(shape)}, which is over 2 GiB")


def op(name: str, dtype: DType, shape: Sequence[int], *operands: Tensor, **given: object) -> Tensor:
    """The result of a TOSA op. A tuple attribute becomes an i64 array; others print as they are."""
    require_fit(dtype, shape)
    if name != "reshape" and len(shape) > MAX_RANK:
        raise UnsupportedError(
            f"it needs a tensor of rank {len(shape)}, and the most is {MAX_RANK}"
        )
    attributes = (f"{key} = {_array(x) if isinstance(x, tuple) else x}" for key, x in given.items())
    return Tensor(name, with_sign(dtype), tuple(shape), operands, ", ".join(attributes))


def _array(values: Sequence[int], element: str = "i64") -> str:
    return f"array<{element}: {', '.join(map(str, values))}>"


def constant(data: Array) -> Tensor:
    dtype = dtypes.BY_NAME[data.dtype.name]
    require_fit(dtype, data.shape)
    return Tensor("const", with_sign(dtype), data.shape, data=data.view(with_sign(dtype).numpy))


def full(value: Const, shape: Sizes = (1,)) -> Tensor:
    return constant(np.broadcast_to(value.array, shape))


def zero(dtype: DType) -> Tensor:
    """A zero point, a shift or a bias that does nothing."""
    return full(const(0, dtype))


def _sizes(values: Sequence[int]) -> Tensor:
    return Tensor("const_shape", i64, (len(values),), data=np.array(values, np.int64))


def _with(shape: Sizes, dim: int, size: int) -> Sizes:
    return (*shape[:dim], size, *shape[dim + 1 :])


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else op("cast", dtype, x.shape, x)


def reshape(x: Tensor, shape: Sizes) -> Tensor:
    """The result may exceed the greatest rank, as long as only a reshape reads it."""
    assert x.size == math.prod(shape), (x.shape, shape)
    x = x.operands[0] if x.op == "reshape" else x
    if x.shape == shape:
        return x
    if x.data is not None:
        return constant(x.data.reshape(shape))
    return op("reshape", x.dtype, shape, x, _sizes(shape))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    shape = tuple(x.shape[dim] for dim in order)
    if x.data is not None:
        return constant(x.data.transpose(order))
    moving = [dim for dim in order if x.shape[dim] > 1]
    if moving == sorted(moving):
        return reshape(x, shape)
    if len(order) <= MAX_RANK:
        return op("transpose", x.dtype, shape, x, perms=_array(order, "i32"))
    # Each step brings one dimension to its place, and treats the others as three blocks.
    sizes, waiting, placed = x.shape, sorted(moving), 1
    for dim in moving:
        passed = math.prod(sizes[other] for other in waiting[: waiting.index(dim)])
        blocks = (placed, passed, sizes[dim], x.size // (placed * passed * sizes[dim]))
        x = transpose(reshape(x, blocks), (0, 2, 1, 3))
        waiting.remove(dim)
        placed *= sizes[dim]
    return reshape(x, shape)


def window(x: Tensor, dim: int, start: int, size: int, fill: Const | None = None) -> Tensor:
    """`size` elements along `dim` from `start`, with `fill` or else zero beyond either end."""
    fill = fill or const(0, x.dtype)
    first, end = max(start, 0), min(start + size, x.shape[dim])
    if first >= end:
        return full(fill, _with(x.shape, dim, size))
    starts, shape = _with((0,) * len(x.shape), dim, first), _with(x.shape, dim, end - first)
    if x.data is not None:
        x = constant(x.data[(slice(None),) * dim + (slice(first, end),)])
    elif shape != x.shape:
        x = op("slice", x.dtype, shape, x, _sizes(starts), _sizes(shape))
    if end - first == size:
        return x
    widths = [0] * 2 * len(shape)
    widths[2 * dim : 2 * dim + 2] = first - start, start + size - end
    return op("pad", x.dtype, _with(shape, dim, size), x, _sizes(widths), full(fill))


def reverse(x: Tensor, dim: int) -> Tensor:
    if x.data is not None:
        return constant(np.flip(x.data, dim))
    return op("reverse", x.dtype, x.shape, x, axis=f"{dim} : i32")


def repeat(x: Tensor, dim: int, count: int) -> Tensor:
    """`x`, whose `dim` has size one, with `count` copies along it."""
    shape = _with(x.shape, dim, count)
    if count == 1:
        return x
    if x.data is not None and (x.size == 1 or not any(x.data.strides)):
        return constant(np.broadcast_to(x.data.flat[0], shape))
    return op("tile", x.dtype, shape, x, _sizes(_with((1,) * len(shape), dim, count)))


def concat(parts: Sequence[Tensor], dim: int) -> Tensor:
    first = parts[0]
    if len(parts) == 1:
        return first
    if len(parts) > _MAX_CONCATENATED:
        starts = range(0, len(parts), _MAX_CONCATENATED)
        return concat([concat(parts[i : i + _MAX_CONCATENATED], dim) for i in starts], dim)
    if first.dtype == i16:  # Concatenating i16 would need a TOSA extension.
        return cast(concat([cast(x, i32) for x in parts], dim), i16)
    shape = _with(first.shape, dim, sum(x.shape[dim] for x in parts))
    return op("concat", first.dtype, shape, *parts, axis=f"{dim} : i32")


def gather(x: Tensor, rows: Tensor) -> Tensor:
    """`x[n, rows[n, w], c]`. Every row must exist."""
    if x.dtype == boolean:
        return cast(gather(cast(x, i8), rows), boolean)
    return op("gather", x.dtype, (*rows.shape, x.shape[2]), x, rows)


def postorder(roots: Sequence[Tensor], seen: set[Tensor]) -> Iterator[Tensor]:
    """Yield what `roots` depend on, operands first. Tensors in `seen` are skipped, others added."""
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        x, is_ready = stack.pop()
        if is_ready:
            yield x
        elif x not in seen:
            seen.add(x)
            stack += [(x, True), *((operand, False) for operand in reversed(x.operands))]
