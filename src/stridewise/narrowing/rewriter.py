"""What the stages of narrowing share: one walk, and the border between host and device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from stridewise.coords import Var, dims
from stridewise.dtypes import Array, DType
from stridewise.ir.builder import Builder
from stridewise.ir.interpret import execute
from stridewise.ir.program import (
    Constant,
    Loop,
    Operation,
    Origin,
    Program,
    Structured,
    Value,
    View,
)
from stridewise.ir.scalar import Const, Node, walk
from stridewise.narrowing.bodies import Output, closed, element, reading, tabulated
from stridewise.weights.store import without_repeats


def is_opaque(op: Operation) -> bool:
    """Whether `op` takes and gives 64-bit tensors, as the program's caller does."""
    return op.on_host or op.cuts_program


def is_cheap(op: Operation) -> bool:
    """Whether `op` is a view or a map of integers and bools, which a guard may repeat."""
    is_map = isinstance(op, Structured) and not op.reduced and None not in op.maps
    is_integral = not any(x.dtype.is_float for x in (*op.operands, *op.results))
    return isinstance(op, View) or (is_map and is_integral)


def _mapping(function: Callable[[Node], Node], x: Value, name: str) -> Structured:
    loops = dims(x.shape)
    body = function(element(x, loops))
    return closed(loops, frozenset(), [Output(Value(body.dtype, x.shape, name), loops, body)])


class Rewriter(Builder, ABC):
    """Replaces the ops that mention a `wide` type. Tensors of other types keep their identity.

    It builds every form of a value that a reader might want, and removes the unused ones at the
    end. So no stage needs a backward analysis of which forms are used.
    """

    wide: tuple[DType, ...] = ()

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.hosted: dict[Value, Value] = {}
        """The host's own copy of each tensor that it can have before the device starts."""
        self._arrivals: set[Value] = set()
        self._views: dict[Value, View] = {}
        self.constants: dict[Value, Array] = {}
        self._converted: dict[tuple[Value, Node], Value] = {}
        self._origins: dict[Value, Origin] = {}
        self._is_on_host = False

    def receive(self, x: Value) -> None:
        """Build the narrow forms of a wide tensor that `is_given`."""
        raise AssertionError("a stage with wide types must say how they arrive")

    @abstractmethod
    def rewrite(self, op: Operation) -> None:
        """Build the narrow forms of the results of an op that mentions a wide type."""

    def widened(self, x: Value) -> Value:
        """A new tensor with the type and the values of `x`, which the device has computed."""
        raise AssertionError("a stage with wide types must say how they leave")

    def affects(self, op: Operation) -> bool:
        nodes = walk(*op.body) if isinstance(op, Structured) else ()
        return any(x.dtype in self.wide for x in (*op.operands, *op.results, *nodes))

    def is_hostable(self, op: Operation) -> bool:
        """Whether the host may compute `op`, if it has the operands."""
        return isinstance(op, View)

    def run(self) -> Program:
        self._arrive(self.program.inputs)
        for op in self.program.operations:
            self.origin = op.origin
            self._origins |= dict.fromkeys(op.results, op.origin)
            if is_opaque(op):
                # A loop's first state may be a wide constant, which the device could not hand over.
                handed = self._returned if isinstance(op, Loop) else self._for_host
                self.operations.append(op.reading({x: handed(x) for x in op.operands}))
                self._arrive(op.results)
                continue
            if isinstance(op, Constant):
                self.constants[op.results[0]] = self.program.weights[op.name]
                self.operations.append(op)
                self._arrive(op.results)
                continue
            if op.results and self.is_hostable(op) and self.hosted.keys() >= set(op.operands):
                copies = tuple(Value(x.dtype, x.shape) for x in op.results)
                self.add_on_host(replace(op.reading(self.hosted), results=copies))
                self.hosted.update(zip(op.results, copies))
            if isinstance(op, View) and self.is_given(op.operands[0]):
                self._views[op.results[0]] = op
            if self.affects(op):
                self.rewrite(op)
            else:
                self.operations.append(op)
        results = tuple(map(self._returned, self.program.results))
        return replace(self.program, results=results).with_operations(self.operations, self.weights)

    def _arrive(self, tensors: Sequence[Value]) -> None:
        self._arrivals.update(tensors)
        self.hosted.update(zip(tensors, tensors))
        for x in tensors:
            if x.dtype in self.wide:
                self.receive(x)

    def _for_host(self, x: Value) -> Value:
        if x.dtype not in self.wide:
            return x
        self.origin = self._origins.get(x, Origin())
        return self.hosted[x] if self.is_given(x) else self.widened(x)

    def _returned(self, x: Value) -> Value:
        whole = self._for_host(x)
        if x.dtype not in self.wide or not self.is_given(x):
            return whole
        with self.on_host():
            return self.map(lambda same: same, whole)

    # Tensors that the device is given

    def is_given(self, x: Value) -> bool:
        """Whether `x` is a constant, or comes from outside the device, or is a view of either."""
        return x in self._arrivals or x in self._views

    def converted(self, x: Value, convert: Callable[[Node], Node], suffix: str = "") -> Value:
        """A function of each element of a given tensor, which is computed before any view of it."""
        views = []
        while view := self._views.get(x):
            views.append(view)
            (x,) = view.operands
        key = x, convert(element(x, ()))
        if key not in self._converted:
            self._converted[key] = self._convert(x, convert, x.name and x.name + suffix)
        x = self._converted[key]
        for view in reversed(views):
            x = self.viewed(view, x, convert(view.fill))
        return x

    def _convert(self, x: Value, convert: Callable[[Node], Node], name: str) -> Value:
        if x not in self.constants:
            return self.add_on_host(_mapping(convert, x, name))[0]
        data = without_repeats(self.constants[x])
        (result,) = execute(_mapping(convert, Value(x.dtype, data.shape), name), [data], {})
        return self.constant(np.broadcast_to(result, self.constants[x].shape))

    # Building

    @contextmanager
    def on_host(self) -> Iterator[None]:
        before, self._is_on_host = self._is_on_host, True
        yield
        self._is_on_host = before

    def add(self, operation: Operation) -> tuple[Value, ...]:
        return super().add(replace(operation, on_host=self._is_on_host))

    def add_on_host(self, operation: Operation) -> tuple[Value, ...]:
        with self.on_host():
            return self.add(operation)

    def viewed(self, view: View, x: Value, fill: Node) -> Value:
        """`view` applied to `x` instead of its own operand."""
        assert isinstance(fill, Const)
        return self.add(View((x,), (Value(x.dtype, view.results[0].shape),), view.chain, fill))[0]

    def hoisted(self, node: Node, loops: Sequence[Var]) -> Node:
        """A read of `node`, which the host computes. It may only read hosted tensors."""
        varying = [loop for loop in loops if loop in node.variables]
        (table,) = self.add_on_host(tabulated(reading(node, self.hosted), varying))
        return element(table, varying)
