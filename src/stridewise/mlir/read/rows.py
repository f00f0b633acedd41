"""Finds the slices of an `scf.for` that are the rows of a `Loop`: of its sequences, and stacked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise.coords import Index
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node
from stridewise.mlir.read.importer import Importer
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.syntax.parser import DYNAMIC, ParsedOp, Region, Use


class Rows(NamedTuple):
    """A loop's region, as one that takes and yields rows."""

    region: Region
    """It takes the position, the state and a row of each sequence. It yields the state and rows."""
    sequences: Sequence[Value] = ()
    stacked: Sequence[int] = ()
    """Which of the loop's iteration arguments are only filled row by row, and so are not state."""
    reverse: bool = False


def find_rows(im: Importer, region: Region, initial: Sequence[Datum], count: Index) -> Rows:
    """`region` is that of a loop from 0 to `count` in steps of 1."""
    uses = Counter(_uses(region))
    (position, *carried), (*ops, end) = region.arguments, region.ops
    defined = {*region.arguments, *(name for op in ops for name in op.results)}

    def outer(use: Use) -> Datum | None:
        return None if use.name in defined else im.lookup(use.name)

    def size(use: Use) -> Index | None:
        return im.evaluate(x) if isinstance(x := outer(use), Node) else None

    reverse = False
    match ops:
        case [ParsedOp("arith.subi", results=[mirrored], operands=[last, Use(name)]), *rest]:
            if name == position and uses[name] == 1 and size(last) == count - 1:
                position, ops, reverse = mirrored, rest, True

    def is_row(op: ParsedOp, x: Datum | None, row: Sequence[object] | None, start: int) -> bool:
        """Whether the slice is all of `x` at `position`, without its first dimension."""
        if not isinstance(x, Value) or x.shape[:1] != (count,) or row is None:
            return False
        lists = [
            Site(op, ()).integers(f"static_{name}") for name in ("offsets", "sizes", "strides")
        ]
        given = (position if use.name == position else size(use) for use in op.operands[start:])
        found = [[next(given, None) if n == DYNAMIC else n for n in static] for static in lists]
        rank = len(x.shape)
        whole = [[position, *[0] * (rank - 1)], [1, *x.shape[1:]], [1] * rank]
        return found == whole and len(row) == rank - 1

    yielded = [use.name for use in end.operands]
    sequences: dict[str, tuple[Value, ParsedOp]] = {}
    stacked: dict[int, ParsedOp] = {}
    for op in (x for x in ops if len(x.results) == 1 and len(x.operands) > 1):
        if op.name == "tensor.extract_slice" and op.result_types:
            x = outer(op.operands[0])
            if isinstance(x, Value) and is_row(op, x, op.result_types[0].shape, 1):
                sequences[op.results[0]] = x, op
        if op.name == "tensor.insert_slice" and op.operand_types and op.operands[1].name in carried:
            i = carried.index(op.operands[1].name)
            is_private = uses[carried[i]] == uses[op.results[0]] == 1
            is_handed_on = is_private and yielded[i : i + 1] == op.results
            if is_handed_on and is_row(op, initial[i], op.operand_types[0].shape, 2):
                stacked[i] = op

    state = [i for i in range(len(carried)) if i not in stacked]
    slices = [*(op for _, op in sequences.values()), *stacked.values()]
    results = [*(end.operands[i] for i in state), *(op.operands[0] for op in stacked.values())]
    body = Region(
        [position, *(carried[i] for i in state), *sequences],
        [
            region.types[0],
            *(region.types[1 + i] for i in state),
            *(op.result_types[0] for _, op in sequences.values()),
        ],
        [
            *(op for op in ops if not any(op is other for other in slices)),
            replace(end, operands=results, operand_types=[]),
        ],
    )
    return Rows(body, [x for x, _ in sequences.values()], [*stacked], reverse)


def is_used(name: str, region: Region) -> bool:
    return name in _uses(region)


def _uses(region: Region) -> Iterator[str]:
    for op in region.ops:
        yield from (use.name for use in op.operands)
        for inner in op.regions:
            yield from _uses(inner)
