"""Constants, arithmetic, affine ops and assertions: what can be in a body or outside one."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stridewise.coords import Index, at_most
from stridewise.coords.loops import loop_variables
from stridewise.dtypes import boolean, i64
from stridewise.errors import BadIndexError, DivisionError, InputError, VerificationError
from stridewise.ir.program import Value
from stridewise.ir.scalar import Apply, Arg, Node, Op, apply, as_index, const, index_value
from stridewise.mlir.read import arith
from stridewise.mlir.read.importer import Importer, Reader
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.syntax import affine
from stridewise.mlir.syntax.affine import AffineMap
from stridewise.mlir.syntax.attributes import UnreadableError
from stridewise.mlir.syntax.parser import as_integer
from stridewise.mlir.syntax.types import Literal, from_bytes

ERRORS: dict[str, type[InputError]] = {"index": BadIndexError, "division": DivisionError}
"""What a `cf.assert` raises, by its `stridewise.error`."""

_DIVISIONS = {
    "arith.floordivsi": "floordiv",
    "arith.ceildivsi": "ceildiv",
    "arith.divsi": "floordiv",
    "arith.divui": "floordiv",
    "arith.ceildivui": "ceildiv",
    "arith.remsi": "mod",
    "arith.remui": "mod",
}


def constant(im: Importer, literal: Any) -> Datum:
    if isinstance(literal, bool):
        return const(literal, boolean)
    if isinstance(literal, UnreadableError):
        raise literal
    if not isinstance(literal, Literal):
        raise VerificationError("its value must be a number or a dense tensor")
    dtype, data = literal.type.dtype, literal.data
    if literal.type.shape is None:
        return const(data, dtype)
    shape = tuple(size or 0 for size in literal.type.shape)
    if isinstance(data, str):
        if data not in im.parser.resources:
            raise VerificationError(
                f"the text does not hold the data of the resource '{data[:80]}'"
            )
        data = from_bytes(memoryview(im.parser.resources[data])[4:], dtype, shape)
    name = f"constant{len(im.b.weights)}"  # A digest of every weight would slow reading down.
    x = im.b.constant(data, name) if data.shape == shape else im.fill(shape, const(data, dtype))
    im.elements[x] = np.broadcast_to(data, shape).reshape(-1)
    return x


def _arithmetic(im: Importer, site: Site) -> Sequence[Datum]:
    op = site.op
    if as_integer(op.attributes.get("roundingmode")):
        raise VerificationError("only rounding to the nearest even number is supported")
    compute = functools.partial(
        arith.compute,
        op.name,
        predicate=as_integer(op.attributes.get("predicate")),
        target=op.result_types[0].dtype if op.result_types else None,
    )
    if tensors := [x for x in site.operands if isinstance(x, Value)]:
        for x in tensors:
            im.equate(x.shape, tensors[0].shape)
        elements = [
            Arg(x.dtype, tensors.index(x)) if isinstance(x, Value) else x for x in site.operands
        ]
        return [im.generate(tensors[0].shape, node, tensors) for node in compute(elements)]
    results = compute(site.take(Node, 0))
    if op.name in _DIVISIONS and (quotient := _divided(im, site)) is not None:
        return [index_value(quotient)]
    return results if im.body else [_folded(im, node) for node in results]


def _folded(im: Importer, node: Node) -> Node:
    index = im.evaluate(node)
    if index is not None and (node.dtype == i64 or isinstance(index, int)):
        return index_value(index).to(node.dtype)
    return node


def _divided(im: Importer, site: Site) -> Index | None:
    """The division as an index, since the scalar ops that it expands to would hide what it is."""
    rounds_by_name = site.op.name in ("arith.floordivsi", "arith.ceildivsi")
    a, b = map(im.evaluate, site.take(Node, 0))
    if a is None or b is None or site.scalar(0).dtype != i64 or (im.body and not rounds_by_name):
        return None
    if not (rounds_by_name or at_most(0, a)) or not at_most(0, b) or b == 0:
        return None
    if not at_most(1, b):
        if im.body or im.is_conditional:
            return None
        im.require(b - 1, "a size is divided by zero")
    return affine.combine(_DIVISIONS[site.op.name], a, b)


def _affine(im: Importer, site: Site) -> list[Datum]:
    mapping, nodes = site.attribute("map", AffineMap), site.take(Node, 0)
    join = site.op.name.removeprefix("affine.")
    if len(nodes) != mapping.arity or any(node.dtype != i64 for node in nodes):
        raise VerificationError(f"its map takes {mapping.arity} indices")
    if not mapping.results or (join == "apply" and len(mapping.results) > 1):
        raise VerificationError("its map has the wrong number of results")
    values = (affine.evaluate(formula, nodes, _combine) for formula in mapping.results)
    return [_node(functools.reduce(functools.partial(_combine, join), values))]


def _node(x: int | Node) -> Node:
    return index_value(x) if isinstance(x, int) else x


def _combine(operator: str, left: int | Node, right: int | Node) -> Node:
    """An affine operator, on values that may depend on data."""
    a, b = _node(left), _node(right)
    if (i := as_index(a)) is not None and (j := as_index(b)) is not None:
        return index_value(affine.combine(operator, i, j))
    match operator:
        case "floordiv":
            return arith.floor_divide(a, b)
        case "ceildiv":
            return arith.ceil_divide(a, b)
        case "mod":
            return a - arith.floor_divide(a, b) * b
    ops = {"+": Op.ADD, "-": Op.SUB, "*": Op.MUL, "min": Op.MIN, "max": Op.MAX}
    return apply(ops[operator], a, b)


def _assert(im: Importer, site: Site) -> list[Datum]:
    condition, message = site.scalar(0), site.attribute("msg", str)
    if condition.dtype != boolean:
        raise VerificationError("its condition must be an i1")
    if im.evaluate(condition) == 1:
        return []
    if not im.body and not im.is_conditional:
        im.demands.learn(condition, im.evaluate)
    kind = site.op.attributes.get("stridewise.error")
    error = ERRORS.get(kind, InputError) if isinstance(kind, str) else InputError
    match condition:
        case Apply(_, Op.AND, (Apply(_, Op.LE, (least, x)), Apply(_, Op.LT, (y, limit)))) if x is y:
            low, high = as_index(least), as_index(limit)
            if low is not None and high is not None and not any(map(loop_variables, (low, high))):
                im.check(x, low, high, message, error)
                return []
    im.check(condition, 1, 2, message, error)
    return []


READERS: dict[str, Reader] = {
    **dict.fromkeys(arith.NAMES, _arithmetic),
    **dict.fromkeys(["affine.apply", "affine.max", "affine.min"], _affine),
    "arith.constant": lambda im, site: [constant(im, site.op.attributes.get("value"))],
    "cf.assert": _assert,
}
