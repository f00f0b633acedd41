"""From one stage to TOSA: each node of its expression becomes a field."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index, Var, axis
from stridewise.dtypes import boolean, i32
from stridewise.errors import UnsupportedError
from stridewise.ir.program import Value
from stridewise.ir.ranges import Ranges
from stridewise.ir.scalar import Apply, Const, IndexValue, Node, Op, apply, const
from stridewise.ir.stages import (
    ArgSort,
    Element,
    Fold,
    InclusiveScan,
    Inside,
    Lookup,
    Reduce,
    Scattered,
    Weight,
)
from stridewise.targets.tosa import pieces, reductions, scalars, tensors
from stridewise.targets.tosa.fields import Field, Given, count, elementwise, enumerated, gathered
from stridewise.targets.tosa.primitives import Primitive
from stridewise.targets.tosa.reads import read
from stridewise.targets.tosa.tensors import Tensor


class Stored(NamedTuple):
    """A tensor of the program. `at` has each dimension's axis, which the field may lack."""

    field: Field
    at: tuple[Index, ...]

    @staticmethod
    def whole(x: Tensor, shape: coords.Shape) -> Stored:
        at = tuple(map(axis, shape))
        return Stored(Field(x, tuple(v for v in at if v.extent != 1)), at)


class Lowering:
    def __init__(self, stored: Mapping[Value, Stored], ranges: Ranges, is_exact: bool) -> None:
        self._stored, self._ranges, self._is_exact = stored, ranges, is_exact
        self._reductions = reductions.Reductions(self.field, ranges)
        self._fields: dict[Node, Field] = {}
        self._simpler: dict[Node, Node] = {}

    def field(self, root: Node) -> Field:
        """The field of `root`. Emulated arithmetic nests too deeply for recursion, so it loops."""
        stack = [root]
        while stack:
            node = stack[-1]
            if node in self._fields:
                stack.pop()
                continue
            if node not in self._simpler:
                tensors.require_fit(node.dtype, ())
                self._simpler[node] = self._simplify(node)
            simpler = self._simpler[node]
            needed = node.children if simpler is node else (simpler,)
            if waiting := [x for x in needed if x not in self._fields]:
                stack += waiting
            elif simpler is not node:
                self._fields[node] = self._fields[simpler]
            elif isinstance(node, Primitive):
                operands = [self._fields[x] for x in needed]
                attributes = dict(node.attributes)
                self._fields[node] = elementwise(node.name, node.dtype, operands, **attributes)
            else:
                assert isinstance(node, Given)
                self._fields[node] = node.field
        return self._fields[root]

    def _simplify(self, node: Node) -> Node:
        """A node with the same bits, one step nearer to primitives of given fields."""
        match node:
            case Primitive() | Given():
                return node
            case Const():
                return Given(node.dtype, Field(tensors.constant(node.array)))
            case IndexValue(dtype, index):
                values, axes = enumerated(index)
                return Given(dtype, Field(tensors.constant(values.astype(dtype.numpy)), axes))
            case Element(dtype, tensor, at):
                return Given(dtype, self._element(tensor, at))
            case Inside():
                return _mask(node)
            case Lookup():
                return Given(node.dtype, self._lookup(node))
            case Reduce():
                return self._reductions.reduce(node)
            case InclusiveScan():
                return self._reductions.scan(node)
            case Fold():
                return self._reductions.fold(node)
            case Scattered():
                return reductions.scatter(node)
            case ArgSort():
                raise UnsupportedError("TOSA has no sort")
        assert isinstance(node, Apply), node
        if node.op is Op.SELECT and (settled := self._by_position(node)):
            return settled
        return scalars.spell(node, self._ranges, self._is_exact)

    def _element(self, tensor: Value, at: tuple[Index, ...]) -> Field:
        if isinstance(tensor, Weight):
            field, own = Stored.whole(tensors.constant(tensor.data), tensor.shape)
        else:
            field, own = self._stored[tensor]
        return read(field, [at[own.index(v)] for v in field.axes])

    def _by_position(self, node: Apply) -> Node | None:
        """A select whose condition tests one axis is a pad or a concatenation along it."""
        condition, if_true, if_false = node.operands
        if not (masks := [mask for mask, _ in pieces.tests(condition)]):
            return None
        if not all(mask.any() for mask in masks):
            return if_false
        if all(mask.all() for mask in masks):
            return if_true
        for along in pieces.cuts(condition):
            parts = pieces.cut(node, along)
            fields = [self.field(part.value) for part in parts]
            return Given(node.dtype, pieces.joined(parts, fields, along))
        return None

    def _lookup(self, node: Lookup) -> Field:
        """Lookups inside each other are one gather, at a row-major offset."""
        positions: dict[Var, Node] = {}
        body: Node = node
        while isinstance(body, Lookup) and body.position.variables.isdisjoint(positions):
            positions[body.variable], body = body.position, body.body
        table = self.field(body)
        axes = tuple(v for v in table.axes if v in positions)
        offset: Node = const(0, i32)
        for v in axes:
            size = count([v])
            clamped = apply(Op.MIN, apply(Op.MAX, positions[v], 0), size - 1)
            offset = offset * size + clamped.to(i32)
        return gathered(table, axes, self.field(offset)) if axes else table


def _mask(node: Inside) -> Node:
    fields = (Field(tensors.constant(mask), axes) for mask, axes in pieces.tests(node))
    masks: list[Node] = [Given(boolean, field) for field in fields]
    return functools.reduce(Node.__and__, masks)
