"""Ops that make tensors from numbers, and those that only check."""

from __future__ import annotations

from typing import Any

from stridewise.coords import Index
from stridewise.dtypes import boolean, f64, i64
from stridewise.errors import InputError
from stridewise.frontend.context import Context, Rules, Scalar, scalar
from stridewise.frontend.mutation import ASSERTION_FAILED
from stridewise.ir.program import Assert, Bernoulli, Value
from stridewise.ir.scalar import Node, index_value, select

rule = Rules()


@rule("scalar_tensor")
def filled(b: Context, value: Value | Scalar, **_: Any) -> Value:
    return b.expand(b.tensor(value, b.dtype), b.shape)


@rule("full full_like new_full fill.Scalar fill.Tensor")
def full(b: Context, *args: Any, **_: Any) -> Value:
    return filled(b, args[-1])


@rule("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty")
@rule("empty_strided new_empty_strided empty_permuted")
def zeros(b: Context, *_: Any, **__: Any) -> Value:
    return filled(b, 0)


@rule("ones ones_like new_ones")
def ones(b: Context, *_: Any, **__: Any) -> Value:
    return filled(b, 1)


@rule("arange arange.start arange.start_step")
def arange(
    b: Context, start: Scalar, end: Scalar | None = None, step: Scalar = 1, **_: Any
) -> Value:
    exact = f64 if b.dtype.is_float else i64
    first = scalar(0 if end is None else start, exact)
    return b.generate(
        b.shape, lambda at: (first + at[0].to(exact) * scalar(step, exact)).to(b.dtype)
    )


@rule("tril")
def tril(b: Context, x: Value, diagonal: Any) -> Value:
    def element(at: list[Node], value: Node) -> Node:
        return select(at[-1] <= at[-2] + index_value(diagonal), value, 0)

    return b.generate(x.shape, element, [x])


@rule("triu")
def triu(b: Context, x: Value, diagonal: Any) -> Value:
    def element(at: list[Node], value: Node) -> Node:
        return select(at[-1] >= at[-2] + index_value(diagonal), value, 0)

    return b.generate(x.shape, element, [x])


@rule("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def known_from_the_signature(b: Context, *_: Any, **__: Any) -> None:
    """Types are static, and a size's range is checked where the size becomes known."""


@rule("_assert_async _assert_async.msg _assert_scalar")
def assert_(b: Context, condition: Value | Scalar, message: str = ASSERTION_FAILED) -> None:
    b.add(Assert((b.tensor(condition, boolean),), (), 1, 2, message, InputError))


@rule("stridewise.bernoulli")
def bernoulli(b: Context, states: Value, draws: Index, probability: float) -> Value:
    return b.add(Bernoulli((states,), (Value(boolean, (draws,)),), probability))[0]
