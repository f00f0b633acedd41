"""Scan, sort and scatter, for which upstream MLIR has no op, as private functions of `scf` loops.

The function's `stridewise.*` attributes say which op it is. They are believed only if its body is
still the one that they would print, so that an edited body is never silently ignored.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

from stridewise.dtypes import DType, Kind, boolean, i32, i64
from stridewise.ir.program import Operation, Scan, Scatter, Sort, Value
from stridewise.ir.scalar import COMBINERS, Arg, Node, apply, const, select
from stridewise.ir.text import listed
from stridewise.ir.verifier import verify_operation
from stridewise.mlir.read.importer import Importer
from stridewise.mlir.read.site import Site
from stridewise.mlir.syntax.parser import Parser, Region, as_integer
from stridewise.mlir.syntax.types import Literal, element_name
from stridewise.mlir.write.emitter import Emitter, type_of

Looped = Scan | Sort | Scatter


class _Function(Emitter):
    def __init__(self, op: Looped) -> None:
        super().__init__()
        self.operands = op.operands
        self.type = type_of(op.results[0])

    def extent(self, operand: int, dim: int) -> str:
        x = self.operands[operand]
        if isinstance(x.shape[dim], int):
            return self.index(x.shape[dim])
        return self.value(f"tensor.dim %arg{operand}, {self.index(dim)} : {type_of(x)}")

    def element(self, operand: int, at: Sequence[str]) -> str:
        stated = type_of(self.operands[operand])
        return self.value(f"tensor.extract %arg{operand}[{listed(at)}] : {stated}")

    def compute(self, function: Callable[..., Node], *operands: tuple[str, DType]) -> str:
        node = function(*(Arg(dtype, i) for i, (_, dtype) in enumerate(operands)))
        return self.scalars([node], lambda leaf, _: operands[leaf.fields[1]][0])[0]

    def nest(
        self,
        ranges: Sequence[tuple[int, str]],
        start: str,
        stated: str,
        body: Callable[[list[str], str], str],
        at: Sequence[str] = (),
    ) -> str:
        """Loops over `ranges`, around a `body` that updates the one value that they carry."""
        if len(at) == len(ranges):
            return body(list(at), start)
        first, end = ranges[len(at)]
        if (first, end) == (0, self.index(1)):  # Canonicalization would remove this loop.
            return self.nest(ranges, start, stated, body, [*at, self.index(0)])
        limits = f"{self.index(first)} to {end} step {self.index(1)}"
        position, carried = self.fresh(), self.fresh()
        header = f"scf.for {position} = {limits} iter_args({carried} = {start}) -> ({stated})"
        (result,) = self.op(header + " {")
        with self.region():
            updated = self.nest(ranges, carried, stated, body, [*at, position])
            self.line(f"scf.yield {updated} : {stated}")
        return result

    def insert(self, element: str, tensor: str, at: Sequence[str]) -> str:
        return self.value(f"tensor.insert {element} into {tensor}[{listed(at)}] : {self.type}")


def _scan(f: _Function, op: Scan) -> str:
    (x,) = op.operands

    def step(at: list[str], result: str) -> str:
        before = list(at)
        before[op.dim] = f.value(f"arith.subi {at[op.dim]}, {f.index(1)} : index")
        so_far = f.value(f"tensor.extract {result}[{listed(before)}] : {f.type}")
        pair = (so_far, x.dtype), (f.element(0, at), x.dtype)
        return f.insert(f.compute(lambda a, b: apply(op.combiner, a, b), *pair), result, at)

    ranges = [(int(dim == op.dim), f.extent(0, dim)) for dim in range(len(x.shape))]
    return f.nest(ranges, "%arg0", f.type, step)


def _sort(f: _Function, op: Sort) -> str:
    """Each key goes after all those that precede it, which takes no data-dependent control flow."""
    (x,), position = op.operands, op.results[0].dtype
    word = element_name(position)

    def precedes(a: Node, b: Node) -> Node:
        a, b = (b, a) if op.descending else (a, b)
        return (a < b) | (a.eq(a) & b.ne(b)) if x.dtype.is_float else a < b

    def counted(count: Node, key: Node, other: Node, is_earlier: Node) -> Node:
        is_ahead = select(is_earlier, ~precedes(key, other), precedes(other, key))
        return count + is_ahead.to(position)

    def place(at: list[str], result: str) -> str:
        def count(rival: list[str], total: str) -> str:
            other = f.element(0, [*at[: op.dim], *rival, *at[op.dim + 1 :]])
            is_earlier = f.value(f"arith.cmpi ult, {rival[0]}, {at[op.dim]} : index")
            pair = (f.element(0, at), x.dtype), (other, x.dtype)
            return f.compute(counted, (total, position), *pair, (is_earlier, boolean))

        rank = f.nest(ranges[op.dim : op.dim + 1], f.constant(const(0, position)), word, count)
        target = list(at)
        target[op.dim] = f.value(f"arith.index_cast {rank} : {word} to index")
        here = f.value(f"arith.index_cast {at[op.dim]} : index to {word}")
        return f.insert(here, result, target)

    ranges = [(0, f.extent(0, dim)) for dim in range(len(x.shape))]
    dynamic = [end for (_, end), size in zip(ranges, x.shape) if not isinstance(size, int)]
    return f.nest(ranges, f.value(f"tensor.empty({listed(dynamic)}) : {f.type}"), f.type, place)


def _scatter(f: _Function, op: Scatter) -> str:
    base, updates, *coordinates = op.operands

    def write(point: list[str], result: str) -> str:
        at, is_inside = [], f.constant(const(True, boolean))
        for dim, coordinate in enumerate(coordinates):
            stated = f"{element_name(coordinate.dtype)} to index"
            at.append(f.value(f"arith.index_cast {f.element(2 + dim, point)} : {stated}"))
            fits = f.value(f"arith.cmpi ult, {at[-1]}, {f.extent(0, dim)} : index")
            is_inside = f.value(f"arith.andi {is_inside}, {fits} : i1") if dim else fits
        (written,) = f.op(f"scf.if {is_inside} -> ({f.type}) {{")
        with f.region("} else {"):
            element = f.element(1, point)
            if combiner := op.combiner:
                there = f.value(f"tensor.extract {result}[{listed(at)}] : {f.type}")
                pair = (there, base.dtype), (element, base.dtype)
                element = f.compute(lambda a, b: apply(combiner, a, b), *pair)
            f.line(f"scf.yield {f.insert(element, result, at)} : {f.type}")
        with f.region():
            f.line(f"scf.yield {result} : {f.type}")
        return written

    ranges = [(0, f.extent(1, dim)) for dim in range(len(updates.shape))]
    return f.nest(ranges, "%arg0", f.type, write)


_BODIES: dict[type, Callable[[_Function, Any], str]] = {Scan: _scan, Sort: _sort, Scatter: _scatter}
_COMBINERS = {op.name.lower(): op for op in COMBINERS}


def definition(op: Looped) -> str:
    """The function that computes `op`, from its arguments on."""
    f = _Function(op)
    f.line(f"return {_BODIES[type(op)](f, op)} : {f.type}")
    entries = [f'stridewise.op = "{type(op).__name__.lower()}"']
    if not isinstance(op, Scatter):
        entries.append(f"stridewise.dim = {op.dim}")
    if isinstance(op, Sort):
        if op.descending:
            entries.append("stridewise.descending")
        if op.results[0].dtype == i32:
            entries.append("stridewise.narrow")
    elif op.combiner:
        entries.append(f'stridewise.combiner = "{op.combiner.name.lower()}"')
    if op.operands[0].dtype.kind is Kind.UINT:
        entries.append("stridewise.unsigned")
    arguments = listed([f"%arg{i}: {type_of(x)}" for i, x in enumerate(op.operands)])
    header = f"({arguments}) -> {f.type} attributes {{{listed(entries)}}}"
    return "\n".join([header + " {", *f.lines, "  }"])


def recognise(im: Importer, callee: Site) -> Operation | None:
    """The op that a call to `callee` is, if `definition` would still print that function."""
    attributes = callee.op.attributes
    sign = Kind.UINT if "stridewise.unsigned" in attributes else Kind.INT
    x = im.with_sign(callee.tensor(0), sign)
    name = attributes.get("stridewise.combiner")
    combiner = _COMBINERS.get(name) if isinstance(name, str) else None
    result = (Value(x.dtype, x.shape),)
    op: Looped
    match attributes["stridewise.op"]:
        case "scan" if combiner and len(callee.operands) == 1:
            op = Scan((x,), result, combiner, callee.integer("stridewise.dim", len(x.shape)))
        case "sort" if len(callee.operands) == 1:
            dim = callee.integer("stridewise.dim", len(x.shape))
            positions = Value(i32 if "stridewise.narrow" in attributes else i64, x.shape)
            op = Sort((x,), (positions,), dim, "stridewise.descending" in attributes)
        case "scatter":
            updates = im.with_sign(callee.tensor(1), sign)
            op = Scatter((x, updates, *callee.take(Value, 2)), result, combiner)
        case _:
            return None
    verify_operation(op)
    (expected,) = Parser(f"func.func @f{definition(op)}", im.parser.known).file()
    numbers: dict[Any, int] = {}
    dataflows = {_number(function.regions[0], {}, numbers) for function in (expected, callee.op)}
    return op if len(dataflows) == 1 else None


def _number(
    region: Region, outer: MutableMapping[str, int], numbers: dict[Any, int], depth: int = 0
) -> int:
    """A number that two regions share if they compute alike, whatever their values' names and
    wherever their constants are."""

    def numbered(*key: Any) -> int:
        return numbers.setdefault(key, len(numbers))

    names = ChainMap({name: numbered(depth, i) for i, name in enumerate(region.arguments)}, outer)
    effects = []
    for op in region.ops:
        value = op.attributes.get("value")
        details = (
            (value.type, str(value.data)) if isinstance(value, Literal) else value is True,
            as_integer(op.attributes.get("predicate")),
            tuple(op.result_types) if op.name.startswith("arith.") and "cast" in op.name else (),
        )
        operands = tuple(names.get(use.name) for use in op.operands)
        regions = tuple(_number(inner, names, numbers, depth + 1) for inner in op.regions)
        number = numbered(op.name, details, operands, regions)
        names.update({name: numbered("result", number, i) for i, name in enumerate(op.results)})
        if not op.results:
            effects.append(number)
    return numbered("region", *effects)
