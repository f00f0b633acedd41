"""Builds the operations of a program, one tensor expression at a time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stridewise import dtypes
from stridewise.coords import Chain, Index, Shape, dims
from stridewise.dtypes import Array, DType, Number
from stridewise.ir import named
from stridewise.ir.program import Constant, Operation, Origin, Structured, Value, View
from stridewise.ir.scalar import (
    Arg,
    Compound,
    Const,
    Extract,
    Node,
    Op,
    apply,
    const,
    identity,
    index_value,
)
from stridewise.weights.store import generated_name


class Read(Compound):
    """An element at computed coordinates, in a body that is still being built.

    No form holds one. It becomes an `Extract` once the op's operands are known.
    """

    tensor: Value
    at: tuple[Node, ...]


def broadcast_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


class Builder:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.weights: dict[str, Array] = {}
        """The data of the constants among the operations."""
        self.origin = Origin()
        """The origin that each operation gets as it is added."""

    def add(self, operation: Operation) -> tuple[Value, ...]:
        self.operations.append(replace(operation, origin=self.origin))
        return operation.results

    def constant(self, data: Array, name: str = "") -> Value:
        """A `name` must not stand for other data anywhere in the program."""
        name = name or generated_name(data)
        self.weights[name] = data
        value = Value(dtypes.BY_NAME[data.dtype.name], data.shape)
        return self.add(Constant((), (value,), name))[0]

    def full(self, shape: Shape, value: Number, dtype: DType) -> Value:
        return self.expand(self.constant(np.asarray(const(value, dtype).array)), shape)

    def view(self, x: Value, chain: Chain, fill: Number | Const = 0) -> Value:
        if not chain.maps:
            return x
        padding = fill if isinstance(fill, Const) else const(fill, x.dtype)
        return self.add(View((x,), (Value(x.dtype, chain.shape),), chain, padding))[0]

    def reshape(self, x: Value, shape: Shape) -> Value:
        return self.view(x, Chain(x.shape).reshape(shape))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        return self.view(x, Chain(x.shape).pass_through(order))

    def expand(self, x: Value, shape: Shape) -> Value:
        chain = Chain(x.shape)
        for size in reversed(shape[: len(shape) - len(x.shape)]):
            chain = chain.add_dim(0, size)
        for dim, size in enumerate(shape):
            if chain.shape[dim] == 1 != size:
                chain = chain.broadcast(dim, size)
        return self.view(x, chain)

    def named(
        self, name: str, operands: Sequence[Value], dtype: DType, shape: Shape, **attributes: Any
    ) -> Value:
        return self.add(named.instantiate(name, operands, dtype, shape, **attributes))[0]

    def generate(
        self,
        shape: Shape,
        body: Callable[..., Node],
        inputs: Sequence[Value] = (),
        tables: Sequence[Value] = (),
    ) -> Value:
        """A generic op whose element is `body(position, *elements, *readers)`.

        `position` holds a node for each coordinate. `inputs` broadcast to `shape`. Each of
        `tables` is passed as a function from coordinate nodes to its element.
        """
        loops = dims(shape)
        maps: list[tuple[Index, ...] | None] = []
        for x in inputs:
            aligned = zip(loops[len(shape) - len(x.shape) :], x.shape, strict=True)
            maps.append(tuple(0 if size == 1 != loop.extent else loop for loop, size in aligned))

        def reader(position: int, table: Value) -> Callable[..., Node]:
            return lambda *at: Extract(table.dtype, position, tuple(i.to(dtypes.i64) for i in at))

        node = body(
            [index_value(loop) for loop in loops],
            *(Arg(x.dtype, i) for i, x in enumerate(inputs)),
            *(reader(i, table) for i, table in enumerate(tables, len(inputs))),
        )
        maps += [None] * len(tables)
        operands, result = (*inputs, *tables), Value(node.dtype, shape)
        return self.add(
            Structured(operands, (result,), loops, frozenset(), tuple(maps), (loops,), (node,))
        )[0]

    def map(self, body: Callable[..., Node], *inputs: Value) -> Value:
        """Apply `body` to the elements of `inputs`, which broadcast against each other."""
        shape = broadcast_shape(*(x.shape for x in inputs))
        return self.generate(shape, lambda _, *elements: body(*elements), inputs)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.named("copy", [x], dtype, x.shape)

    def reduce(self, combiner: Op, x: Value, over: Collection[int], keep: bool = True) -> Value:
        """Reduce the dimensions `over`, which stay with size one if `keep`."""
        loops = dims(x.shape)
        kept = tuple(loop for dim, loop in enumerate(loops) if dim not in over)
        result = Value(x.dtype, tuple(loop.extent for loop in kept))
        initial = self.full(result.shape, identity(combiner, x.dtype).value, x.dtype)
        body = apply(combiner, Arg(x.dtype, 1), Arg(x.dtype, 0))
        reduced = frozenset(loops) - set(kept)
        maps = loops, kept
        self.add(Structured((x, initial), (result,), loops, reduced, maps, (kept,), (body,), True))
        if not keep:
            return result
        return self.reshape(result, tuple(1 if d in over else n for d, n in enumerate(x.shape)))

    def contract(self, pattern: str, a: Value, b: Value, shape: Shape, **windows: Any) -> Value:
        """A sum of products, accumulated in the operands' arithmetic type.

        It takes the name of the table's row for `pattern`, if there is one.
        """
        dtype = a.dtype.arithmetic
        operands = [a, b, self.full(shape, 0, dtype)]
        for name, row in named.TABLE.items():
            if row.pattern == pattern and row.body is named.multiply_add:
                return self.named(name, operands, dtype, shape, **windows)
        op = named.instantiate("contract", operands, dtype, shape, pattern=pattern, **windows)
        # Linalg's `contract` takes no strides or dilations.
        return self.add(op.as_generic() if windows else op)[0]
