"""The preconditions of ops on their sizes, which tracing misses by assuming sizes of at least 2.

An op's preconditions hold exactly where eager runs it and gives a result of the traced shape.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from stridewise.coords import (
    Expr,
    Index,
    Shape,
    Var,
    bounds,
    ceil_div,
    clamp,
    maximum,
    minimum,
    product,
)
from stridewise.coords.transforms import Transform
from stridewise.frontend.context import Rules, per_dim, wrap
from stridewise.frontend.ops.reductions import Dims, reduced_dims
from stridewise.frontend.sizes import Condition
from stridewise.ir.program import Operation, Structured, Value, View

Conditions: TypeAlias = Iterator[Condition]
_GREATEST = (1 << 63) - 1
PRECONDITIONS = Rules()
"""Each rule takes the shapes of the op's results, and then the op's positional arguments."""


def _at_least(size: Index, least: Index) -> Condition:
    return size - least, f"{size} >= {least}"


def _equal(a: Index, b: Index, meaning: str = "") -> Condition:
    return minimum(a - b, b - a), meaning or f"{a} == {b}"


def _nonempty(sizes: Iterable[Index]) -> Conditions:
    return (_at_least(size, 1) for size in sizes)


def fits_a_word(number: Index) -> Conditions:
    """The condition that `number` fits a kernel's 64 bits. Python's integers never overflow."""
    if max(map(abs, bounds(number))) > _GREATEST:
        yield minimum(_GREATEST - number, _GREATEST + number), f"{number} fits 64 bits"


def well_formed(operation: Operation) -> Conditions:
    """The conditions under which `operation` reads only inside its operands."""
    for result in operation.results:
        yield from (_at_least(size, 0) for size in result.shape if isinstance(size, Expr))
    if isinstance(operation, Structured):
        for operand, coordinates in zip(operation.operands, operation.maps):
            pairs = zip(coordinates or (), operand.shape)
            loops = ((loop, size) for loop, size in pairs if loop in operation.loops)
            yield from (_equal(loop.extent, size) for loop, size in loops if isinstance(loop, Var))
    if isinstance(operation, View):
        unmerges = (step for step in operation.chain.maps if step.transform is Transform.UNMERGE)
        yield from (_equal(product(step.lower), product(step.upper)) for step in unmerges)


@PRECONDITIONS(
    "lstm.input gru.input rnn_tanh.input rnn_relu.input "
    "stridewise.lstm stridewise.gru stridewise.rnn_tanh stridewise.rnn_relu"
)
def _recurrent(_: Any, x: Value, *args: Any) -> Conditions:
    is_batch_first = args[-1]
    yield _at_least(x.shape[is_batch_first], 1)


# Views


@PRECONDITIONS("select.int")
def _select(_: Any, x: Value, dim: int, index: Index) -> Conditions:
    yield _at_least(x.shape[dim], maximum(index + 1, -index))


@PRECONDITIONS("select_scatter")
def _select_scatter(shapes: Any, x: Value, _: Value, dim: int, index: Index) -> Conditions:
    return _select(shapes, x, dim, index)


@PRECONDITIONS("slice.Tensor")
def _slice(shapes: Any, x: Value, dim: int, start: Any, end: Any, step: Index) -> Conditions:
    size, count = x.shape[dim], shapes[0][dim]

    def position(bound: Index) -> Index:
        return clamp(bound + size if bounds(bound)[1] < 0 else bound, 0, size)

    if all(x is None or not bounds(x)[0] < 0 <= bounds(x)[1] for x in (start, end)):
        span = (size if end is None else position(end)) - position(start or 0)
        yield _equal(count, ceil_div(maximum(span, 0), step), f"{count} elements are taken")


@PRECONDITIONS("slice_scatter")
def _slice_scatter(_: Any, x: Value, source: Value, *args: Any) -> Conditions:
    return _slice([source.shape], x, *args)


@PRECONDITIONS("diagonal")
def _diagonal(shapes: Any, x: Value, offset: int, first: int, second: int) -> Conditions:
    rows, columns = x.shape[first] + min(offset, 0), x.shape[second] - max(offset, 0)
    count = shapes[0][-1]
    yield _equal(count, maximum(minimum(rows, columns), 0), f"{count} elements are taken")


@PRECONDITIONS("diagonal_scatter")
def _diagonal_scatter(_: Any, x: Value, source: Value, *args: Any) -> Conditions:
    return _diagonal([source.shape], x, *args)


@PRECONDITIONS("squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims")
def _squeeze(_: Any, x: Value, dims: Dims = None) -> Conditions:
    for size in (x.shape[dim] for dim in reduced_dims(x, dims) if dims != []):
        if isinstance(size, Expr):
            yield maximum(size - 2, -size), f"{size} != 1"


@PRECONDITIONS("split.Tensor unsafe_split.Tensor chunk unsafe_chunk")
def _split(shapes: Any, x: Value, _: Any, dim: int) -> Conditions:
    """Eager leaves out a last piece that would be empty."""
    return _nonempty(shape[dim] for shape in shapes[1:] if x.shape[dim] != 0)


@PRECONDITIONS("view _unsafe_view reshape")
def _reshape(_: Any, x: Value, shape: Shape) -> Conditions:
    """The size that -1 stands for is ambiguous if another size is zero."""
    return _nonempty(size for size in shape if size != -1 and -1 in shape)


@PRECONDITIONS("unflatten.int")
def _unflatten(shapes: Any, x: Value, _: int, sizes: Shape) -> Conditions:
    return _reshape(shapes, x, sizes)


@PRECONDITIONS("unfold")
def _unfold(_: Any, x: Value, dim: int, size: Index, step: Index) -> Conditions:
    yield _at_least((x.shape or (1,))[dim], size)


# Choosing elements


@PRECONDITIONS("amax amin max min max.dim min.dim argmax argmin")
@PRECONDITIONS("median median.dim nanmedian nanmedian.dim")
def _extremum(_: Any, x: Value, dims: Dims = None, *__: Any) -> Conditions:
    return _nonempty(x.shape[dim] for dim in reduced_dims(x, dims))


@PRECONDITIONS("topk kthvalue")
def _ranked(_: Any, x: Value, k: Index, dim: int, *__: Any) -> Conditions:
    yield _at_least((x.shape or (1,))[dim], k)


@PRECONDITIONS("gather scatter.value scatter.value_reduce")
def _gather(_: Any, x: Value, dim: int, index: Value, *__: Any) -> Conditions:
    sizes = enumerate(zip(x.shape, index.shape))
    return _unless_empty(index, (_at_least(a, b) for i, (a, b) in sizes if i != wrap(dim, x)))


@PRECONDITIONS("scatter.src scatter.reduce scatter_add scatter_reduce.two")
def _scatter(shapes: Any, x: Value, dim: int, index: Value, source: Value, *_: Any) -> Conditions:
    yield from _gather(shapes, x, dim, index)
    yield from _unless_empty(index, map(_at_least, source.shape, index.shape))


def _unless_empty(x: Value, conditions: Iterable[Condition]) -> Conditions:
    return ((maximum(margin, -x.size), meaning) for margin, meaning in conditions)


@PRECONDITIONS("arange.start arange.start_step")
def _arange(_: Any, start: Any, end: Any, step: Any = 1) -> Conditions:
    if all(isinstance(x, int | Expr) for x in (start, end)) and isinstance(step, int | float):
        yield _at_least(end, start) if step > 0 else _at_least(start, end)


@PRECONDITIONS("linalg_multi_dot")
def _multi_dot(shapes: Any, factors: Sequence[Value]) -> Conditions:
    """Tracing can fix the sizes of an empty result without a guard."""
    return map(_equal, shapes[0], (*factors[0].shape[:-1], *factors[-1].shape[1:]))


# Windows


@PRECONDITIONS("convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
@PRECONDITIONS("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _convolution(shapes: Any, x: Value, weight: Value, *_: Any) -> Conditions:
    count = len(weight.shape) - 2
    return _nonempty((*weight.shape, *x.shape[-count:], *shapes[0][-count:]))


def _register_windows(count: int) -> None:
    @PRECONDITIONS(f"max_pool{count}d max_pool{count}d_with_indices avg_pool{count}d")
    @PRECONDITIONS(f"adaptive_max_pool{count}d max_unpool{count}d replication_pad{count}d")
    def channels_and_positions(shapes: Any, x: Value, *_: Any) -> Conditions:
        return _nonempty((*x.shape[-count - 1 :], *shapes[0][-count:]))

    @PRECONDITIONS(f"adaptive_avg_pool{count}d _adaptive_avg_pool{count}d")
    def positions(_: Any, x: Value, *__: Any) -> Conditions:
        return _nonempty(x.shape[-4 if count == 3 else -count :])

    @PRECONDITIONS(f"reflection_pad{count}d")
    def reflection(shapes: Any, x: Value, widths: Sequence[Index]) -> Conditions:
        return _pad(shapes, x, widths, "reflect")


for _count in (1, 2, 3):
    _register_windows(_count)


@PRECONDITIONS("avg_pool3d")
def _avg_pool3d(shapes: Any, x: Value, size: Any, *_: Any) -> Conditions:
    """Unlike the other pools, this one needs its window to fit the input without the padding."""
    yield from _nonempty((x.shape[-4], *shapes[0][-3:]))
    yield from map(_at_least, x.shape[-3:], per_dim(size, 3))


@PRECONDITIONS("pad constant_pad_nd")
def _pad(shapes: Any, x: Value, widths: Sequence[Index], mode: Any, *_: Any) -> Conditions:
    for size, left, right in zip(reversed(x.shape), widths[::2], widths[1::2]):
        if mode in ("reflect", "circular"):
            least = maximum(left, right) + 1 if mode == "reflect" else maximum(left, right)
            yield _at_least(size, least)
        elif mode != "replicate":
            yield _at_least(size, maximum(-left, 0) + maximum(-right, 0))
    if mode in ("reflect", "replicate"):
        count = len(widths) // 2
        yield from _nonempty((*x.shape[-count - 1 :], *shapes[0][-count:]))


_RESAMPLINGS = [f"upsample_{x}" for x in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")]
_RESAMPLINGS += [f"upsample_nearest{count}d" for count in (1, 2, 3)]
_RESAMPLINGS += [f"_upsample_nearest_exact{count}d" for count in (1, 2, 3)]


@PRECONDITIONS(" ".join(f"{name} {name}.vec" for name in _RESAMPLINGS))
def _resampling(shapes: Any, x: Value, *_: Any) -> Conditions:
    return _nonempty((*x.shape[1:], *shapes[0][2:]))


@PRECONDITIONS("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sampling(_: Any, x: Value, *__: Any) -> Conditions:
    return _nonempty(x.shape[2:])


@PRECONDITIONS("native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional")
@PRECONDITIONS("_batch_norm_with_update _batch_norm_with_update_functional")
def _batch_norm(_: Any, x: Value, *__: Any) -> Conditions:
    return _nonempty(x.shape)


@PRECONDITIONS("scaled_dot_product_attention")
def _attention(_: Any, query: Value, *__: Any) -> Conditions:
    """With no features the default scale is infinite, and eager does not apply it."""
    return _nonempty(query.shape[-1:])
