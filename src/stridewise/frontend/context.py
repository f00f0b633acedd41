"""The builder and the helpers that the lowering rule of an ATen op is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import torch

from stridewise import dtypes
from stridewise.coords import Expr, Index, Map, Shape
from stridewise.dtypes import DType, Number
from stridewise.errors import BadIndexError, InputError, PromotionError, UnsupportedError
from stridewise.frontend.promotion import ADVICE
from stridewise.ir.builder import Builder
from stridewise.ir.program import Assert, Operation, Scatter, Value, View, sources
from stridewise.ir.scalar import Node, const, index_value

Scalar: TypeAlias = Number | Expr | Node
"""A Python number: a constant, a size, or a float computed from sizes."""
Rule = TypeVar("Rule", bound=Callable[..., Any])


class Declined(Exception):
    """A rule does not cover these arguments, so the op is decomposed or falls back."""


class Rules(dict[str, Callable[..., Any]]):
    """Rules by overload, such as `"add.Tensor"`; a bare name is the default overload.

    A rule takes a `Context`, then the op's arguments with their defaults filled in.
    """

    def __call__(self, overloads: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(overloads.split(), rule))
            return rule

        return register


def to_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in dtypes.BY_NAME:
        raise UnsupportedError(f"Tensors of type {name} cannot be compiled.")
    return dtypes.BY_NAME[name]


def scalar(number: Scalar, dtype: DType) -> Node:
    if isinstance(number, Expr):
        return index_value(number).to(dtype)
    if isinstance(number, complex):
        raise Declined
    return number.to(dtype) if isinstance(number, Node) else const(number, dtype)


def wrap(dim: int, x: Value | Sequence[Any]) -> int:
    """A dimension counted from the front. A tensor of rank 0 accepts 0 and -1."""
    return dim % max(len(x.shape if isinstance(x, Value) else x), 1)


def per_dim(values: int | Sequence[int], count: int) -> list[int]:
    """A setting that may be given once for all of `count` dimensions."""
    listed = [values] if isinstance(values, int) else list(values)
    if not all(isinstance(value, int) for value in listed):
        raise Declined
    return listed * count if len(listed) == 1 else listed


class Context(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Value] = []
        self.results: list[Value] = []
        """The types that PyTorch gives the current op's results."""
        self.is_backward = False
        """Whether autograd derived the graph, so a pool's backward gets its own indices."""
        self.in_place: set[Value] = set()
        """The inputs that are written only in part, and must not be copied for that."""

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    def maker(self, x: Value) -> Operation | None:
        return next((op for op in reversed(self.operations) if x in op.results), None)

    def behind_views(self, x: Value) -> tuple[Value, tuple[Map, ...]]:
        """The tensor that `x` shows, and the maps that lead from it to `x`. None of them pads."""
        maps: tuple[Map, ...] = ()
        while isinstance(view := self.maker(x), View) and not view.chain.pads:
            (x,), maps = view.operands, view.chain.maps + maps
        return x, maps

    def is_in_place(self, x: Value) -> bool:
        """Whether only views and scatters lead to `x` from an input that is updated in place."""
        while self.in_place and isinstance(op := self.maker(x), View | Scatter):
            x = op.operands[0]
        return x in self.in_place

    def expand(self, x: Value, shape: Shape) -> Value:
        """Broadcast `x`. Where two symbols must be equal, copy it, which guards that they are."""
        x = super().expand(x, shape)
        return x if x.shape == tuple(shape) else self.generate(shape, lambda _, v: v, [x])

    def without_leading(self, x: Value, rank: int) -> Value:
        """`x` with at most `rank` dimensions. The leading ones it drops must have size one."""
        return self.reshape(x, x.shape[max(len(x.shape) - rank, 0) :])

    def refuse_promotion(self, operands: Sequence[Value | Scalar], *results: DType) -> None:
        """Raise if FP8 meets any other type, so that it is never upcast implicitly."""
        types = {x.dtype if isinstance(x, Value) else "a Python number" for x in operands}
        for float8 in types & dtypes.FLOAT8_FORMATS.keys():
            if others := types.union(results) - {float8}:
                raise PromotionError(
                    f"{self.origin} would promote {float8} to go with {min(map(str, others))}. "
                    + ADVICE
                )

    def wide(self, x: Value) -> Value:
        """`x` in the type that its arithmetic is done in."""
        self.refuse_promotion([x], x.dtype.arithmetic)
        return self.cast(x, x.dtype.arithmetic)

    def tensor(self, x: Value | Scalar, dtype: DType) -> Value:
        return (
            self.cast(x, dtype)
            if isinstance(x, Value)
            else self.generate((), lambda _: scalar(x, dtype))
        )

    def require(
        self,
        x: Value,
        low: Index,
        high: Index,
        problem: str,
        error: type[InputError] = BadIndexError,
    ) -> None:
        """Make a call fail unless `x` lies in `[low, high)`. The error names its inputs."""
        names = " or ".join(f"'{source.name}'" for source in self._sources(x))
        cause = f", from argument {names}" if names else ""
        self.add(Assert((x,), (), low, high, f"{problem} in {self.origin.op}{cause}", error))

    def _sources(self, x: Value) -> Iterable[Value]:
        needed = sources(self.operations, [x])
        inputs = [source for source in self.inputs if source in needed]
        return ([source for source in inputs if not source.dtype.is_float] or inputs)[:4]
