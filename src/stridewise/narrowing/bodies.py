"""Opened bodies of structured ops: their leaves name tensors, so a rewrite can add reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stridewise.coords import Index, Var, dims
from stridewise.ir.builder import Read
from stridewise.ir.program import Structured, Value
from stridewise.ir.scalar import Arg, Extract, Node, rewrite, substitute, walk
from stridewise.ir.stages import Carried, Element


class Output(NamedTuple):
    """One result of a structured op. `Carried` nodes are the outputs' values so far."""

    tensor: Value
    at: tuple[Index, ...]
    body: Node
    initial: Value | None = None


def element(tensor: Value, at: Sequence[Index]) -> Node:
    return Element(tensor.dtype, tensor, tuple(at))


def picked(tensor: Value, at: Sequence[Node]) -> Node:
    return Read(tensor.dtype, tensor, tuple(at))


def opened(op: Structured, body: Node) -> Node:
    """`body`, or a part of it, with `Element`, `Read` and `Carried` leaves."""

    def leaf(node: Node) -> Node | None:
        match node:
            case Arg(dtype, position) if op.reduced and position >= len(op.inputs):
                return Carried(dtype, position - len(op.inputs))
            case Arg(_, position):
                return element(op.operands[position], op.maps[position] or ())
            case Extract(_, position, at):
                return picked(op.operands[position], at)
        return None

    return rewrite(body, leaf)


def outputs(op: Structured) -> list[Output]:
    initials = op.operands[len(op.inputs) :] if op.reduced else [None] * len(op.results)
    return [*map(Output, op.results, op.result_maps, (opened(op, x) for x in op.body), initials)]


def closed(loops: tuple[Var, ...], reduced: frozenset[Var], made: Sequence[Output]) -> Structured:
    """The op that computes `made`, with an operand for each read in their bodies."""
    reads: dict[tuple[Value, tuple[Index, ...] | None], int] = {}
    for node in walk(*(x.body for x in made)):
        if isinstance(node, Element | Read):
            at = node.at if isinstance(node, Element) else None
            reads.setdefault((node.tensor, at), len(reads))

    def leaf(node: Node) -> Node | None:
        match node:
            case Carried(dtype, position):
                return Arg(dtype, len(reads) + position)
            case Element(dtype, tensor, at):
                return Arg(dtype, reads[tensor, at])
            case Read(dtype, tensor, positions):
                return Extract(dtype, reads[tensor, None], positions)
        return None

    operands = [*reads, *((x.initial, x.at) for x in made if x.initial)]
    return Structured(
        tuple(tensor for tensor, _ in operands),
        tuple(x.tensor for x in made),
        loops,
        reduced,
        tuple(at for _, at in operands),
        tuple(x.at for x in made),
        tuple(rewrite(x.body, leaf) for x in made),
        accumulates=bool(reduced),
    )


def tabulated(node: Node, loops: Sequence[Var]) -> Structured:
    """The op that computes `node` for each value of `loops`."""
    shape = tuple(loop.extent for loop in loops)
    own = dims(shape)
    body = substitute(node, dict(zip(loops, own)))
    return closed(own, frozenset(), [Output(Value(node.dtype, shape), own, body)])


def reading(node: Node, tensors: Mapping[Value, Value]) -> Node:
    """`node` with some of its tensors replaced."""

    def leaf(x: Node) -> Node | None:
        if isinstance(x, Element | Read) and x.tensor in tensors:
            return type(x)(x.dtype, tensors[x.tensor], x.fields[2])
        return None

    return rewrite(node, leaf)
