"""Python numbers that overflow the dtype of the tensors that they are used with.

Some of eager's kernels refuse such a number, some wrap it and some compute in a wider type. Tracing
runs no kernel, so where a number does not fit, we run the real kernel to find out.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch.fx import Node

from stridewise.coords import Expr, bounds
from stridewise.dtypes import boolean, i64
from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend.context import Context
from stridewise.ir import scalar
from stridewise.ir.program import Value
from stridewise.ir.ranges import Range
from stridewise.torch_private import OpOverload, disable_dispatch_modes, op_name, pytree, schema_of
from stridewise.torch_private.export import example_value

_TAKE_ITEM = ("masked_fill", "index_fill")
"""Ops that convert a tensor given as their `value` to a Python number."""


class NumberOverflowError(UnsupportedError, RuntimeError):
    """A number in the model overflows a tensor's type. Eager raises a `RuntimeError` for this."""


def refuse_overflow(b: Context, op: OpOverload, node: Node, args: Any, kwargs: Any) -> None:
    """Fail where eager would: at capture for a constant, and at the call for any other number."""
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return
    names = [x.name for x in schema_of(op).arguments]
    given, traced = dict(zip(names, args)) | kwargs, dict(zip(names, node.args)) | node.kwargs
    if op_name(op) in _TAKE_ITEM and isinstance(given["value"], Value):
        _require_fit(b, given["value"], node.meta["val"].dtype)
    examples = (x.meta.get("val") for x in (node, *node.all_input_nodes))
    dtypes = dict.fromkeys(x.dtype for x in examples if isinstance(x, torch.Tensor))
    scalars = (x.name for x in schema_of(op).arguments if _is_scalar(x.type))
    for name, dtype in itertools.product(scalars, dtypes):
        number = given.get(name)
        if isinstance(number, Expr) and op_name(op) != "arange":  # Trying it would allocate.
            ends = (x for x in Range.of(i64) & Range(*bounds(number)) if not _fits(x, dtype))
            if any(_overflows(op, traced | {name: x}) for x in ends):
                _require_fit(b, b.tensor(number, i64), dtype)
        elif (
            isinstance(number, int | float) and not _fits(number, dtype) and _overflows(op, traced)
        ):
            low, high = _limits(dtype)
            raise NumberOverflowError(
                f"The number {number} in {b.origin} cannot be converted to {dtype} without "
                f"overflow, so eager refuses it too. Use one from {low} to {high}, or a wider type."
            )


def _require_fit(b: Context, number: Value, dtype: torch.dtype) -> None:
    low, high = _limits(dtype)
    least, greatest = _limits(getattr(torch, number.dtype.name))
    if number.dtype == boolean or (low <= least and greatest <= high):
        return
    if low == 0 and number.dtype.is_integer:
        low = -high  # Eager lets a negative integer wrap once.

    def fits(x: scalar.Node) -> scalar.Node:
        x = x.to(x.dtype.arithmetic)
        is_within = (x >= max(low, least)) & (x <= min(high, greatest))
        is_kept = dtype.is_floating_point and x.dtype.is_float
        return is_within | x.ne(x) | abs(x).eq(math.inf) if is_kept else is_within

    problem = f"A value cannot be converted to {dtype} without overflow"
    b.require(b.map(fits, number), 1, 2, problem, InputError)


def _is_scalar(kind: Any) -> bool:
    return str(kind) in ("number", "Optional[number]", "float", "Optional[float]")


def _fits(number: float, dtype: torch.dtype) -> bool:
    low, high = _limits(dtype)
    return low <= number <= high or (dtype.is_floating_point and not math.isfinite(number))


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return -math.inf, math.inf
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return info.min, info.max


def _overflows(op: OpOverload, arguments: dict[str, Any]) -> bool:
    """Whether eager reports an overflow when it runs `op` on tensors of zeros."""

    def real(node: Node) -> Any:
        x = node.meta["val"]
        if isinstance(x, torch.Tensor):
            return torch.zeros([*map(example_value, x.shape)], dtype=x.dtype, device=x.device)
        return example_value(x) if isinstance(x, torch.SymInt) else 1

    with disable_dispatch_modes():
        try:
            op(**pytree.tree_map_only(Node, real, arguments))
        except (RuntimeError, IndexError) as error:  # Zeros may be wrong in other ways.
            return "without overflow" in str(error)
    return False
