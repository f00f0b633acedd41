"""Ops that PyTorch runs between compiled parts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stridewise import coords
from stridewise.coords import Expr, Index, Symbol, Var
from stridewise.dtypes import Array, DType, f64, i64
from stridewise.errors import InputError
from stridewise.frontend.eager_layout import READS_STRIDES, memory_order
from stridewise.frontend.modes import Modes
from stridewise.ir.builder import broadcast_shape
from stridewise.ir.program import Call, Value
from stridewise.ir.scalar import Const, Node, index_value, substitute
from stridewise.runtime.tensors import is_on_gpu, to_host, torch_framework
from stridewise.torch_private import OperatorBase, is_random, leaves_of, op_name, pytree

_serial = itertools.count()
_TOO_LARGE = re.compile("can't allocate memory|size calculation overflowed")


def unknown_symbol() -> Symbol:
    return Symbol(f"number{next(_serial)}", -(1 << 63), (1 << 63) - 1)


def unknown_number(dtype: DType) -> Symbol | Node:
    """A number that a fallback will return. Its bits reach kernels as a size symbol does."""
    symbol = unknown_symbol()
    if dtype == i64:
        return symbol
    return index_value(symbol).bitcast(f64) if dtype == f64 else index_value(symbol).to(dtype)


def obstacle(op: Any, args: Sequence[Any]) -> str | None:
    """The reason why `op` would give wrong results as a fallback, or None."""
    name = op_name(op)
    if name in READS_STRIDES:  # A fallback's operands are contiguous copies.
        return "reads memory whose layout cannot be followed."
    if name == "masked_select":
        x, mask = args
        if coords.product(broadcast_shape(x.shape, mask.shape)) != x.size:
            return "broadcasts the tensor to its mask, which PyTorch mistraces. Expand it first."
    return None


def fallback(op: Any, node: torch.fx.Node, args: Any, kwargs: Any, results: Any) -> Call:
    """A call of `op` in PyTorch. `results` has values for tensors, and symbols for numbers."""
    leaves, spec = pytree.tree_flatten((args, kwargs))
    name = name_of(op, args)
    call = _where_traced(_in_eagers_order(op, node), node)
    modes = Modes.of_capture()
    if name.startswith("aten."):  # The graph has autocast's casts, but not those in a custom op.
        modes = modes.without_autocast
    function = _EagerCall(name, call, leaves, spec, pytree.tree_leaves(results), modes)
    return Call(tuple(leaves_of(Value, leaves)), tuple(leaves_of(Value, results)), name, function)


def _where_traced(op: Any, node: torch.fx.Node) -> Any:
    """`op` with its operands moved back to the GPU if it was traced there, as it may need one."""
    examples = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
    tensors = leaves_of(torch.Tensor, examples)
    if not any(map(is_on_gpu, tensors)):
        return op
    devices = [x.device for x in tensors]

    def call(*args: Any, **kwargs: Any) -> Any:
        homes = iter(devices)
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(next(homes)), (args, kwargs)
        )
        return op(*args, **kwargs)

    return call


def _in_eagers_order(op: Any, node: torch.fx.Node) -> Any:
    """`op` with its operand in the traced layout if it is random, as it draws in memory order."""
    first = torch.fx.node.map_arg(node.args[:1], lambda x: x.meta.get("val"))
    if not (is_random(op) and first and isinstance(first[0], torch.Tensor)):
        return op
    order = memory_order(first[0])

    def call(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        ordered = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
        return op(ordered.copy_(x), *args, **kwargs)

    return call


def name_of(op: Any, args: Sequence[Any]) -> str:
    if str(op) == "with_effects":  # Wraps an op that has side effects.
        op = args[1]
    elif str(op).startswith("auto_functionalized"):  # Wraps a custom op that writes to an argument.
        op = args[0]
    is_python = not isinstance(op, OperatorBase)
    return str(op.__name__ if is_python else op).removesuffix(".default")


@dataclass(frozen=True)
class _EagerCall:
    name: str
    op: Any
    arguments: list[Any]
    spec: pytree.TreeSpec
    results: list[Any]
    modes: Modes

    def __call__(self, arrays: Sequence[Array], sizes: dict[Var, int]) -> list[Array]:
        tensors = map(torch_framework().from_array, arrays)
        values = [
            next(tensors) if isinstance(x, Value) else _evaluate(x, sizes) for x in self.arguments
        ]
        args, kwargs = pytree.tree_unflatten(values, self.spec)
        try:
            with torch.no_grad(), self.modes.applied():
                found = pytree.tree_leaves(self.op(*args, **kwargs))
        except RuntimeError as error:
            if _TOO_LARGE.search(str(error)):
                raise MemoryError(f"The result of {self.name} does not fit in memory.") from error
            raise
        made: list[Array] = []
        for expected, actual in zip(self.results, found):
            if isinstance(expected, Node):
                (symbol,) = expected.variables
                bits = np.float64(actual).view(np.int64) if expected.dtype == f64 else actual
                sizes[symbol] = int(bits)
            elif isinstance(expected, int | Expr):
                self._learn(expected, actual, sizes)
            if not isinstance(expected, Value):
                continue
            for size, length in zip(expected.shape, actual.shape):
                self._learn(size, length, sizes)
            # Tracing misses autocast inside an op, and eager gives some empty masks as floats.
            if self.modes.autocast or not actual.numel():
                actual = actual.to(getattr(torch, expected.dtype.name))
            # A result may be a view of an operand, and the caller must own what it gets.
            array = to_host(actual.resolve_conj())
            is_shared = any(np.may_share_memory(array, other) for other in (*arrays, *made))
            made.append(np.array(array) if is_shared else array)
        return made

    def _learn(self, size: Index, actual: int, sizes: dict[Var, int]) -> None:
        """Bind an unbacked size to `actual`, or raise if that is outside its captured range."""
        if isinstance(size, Symbol) and size.bounds[0] <= actual <= size.bounds[1]:
            sizes.setdefault(size, actual)
        known = coords.substitute(size, sizes)
        if known != actual:
            low, high = coords.bounds(known)
            allowed = f"{low} to {high}" if low != high else low
            raise InputError(
                f"{self.name} gave {actual}, but the model was captured for {allowed}."
            )


def _evaluate(x: Any, sizes: Mapping[Var, int]) -> Any:
    if isinstance(x, Node):
        number = substitute(x, sizes)
        assert isinstance(number, Const)
        return number.array.item()
    return coords.evaluate(x, sizes) if isinstance(x, Expr) else x
