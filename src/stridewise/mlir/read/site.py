"""One op as a reader sees it. Nothing in the text is trusted, so every access is checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from stridewise.errors import VerificationError
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node
from stridewise.mlir.syntax.attributes import UnreadableError
from stridewise.mlir.syntax.parser import ParsedOp, Region, as_integer
from stridewise.mlir.syntax.types import MAX_RANK, Literal, Type

T = TypeVar("T")
Datum: TypeAlias = Value | Node
"""A tensor or a scalar."""


@dataclass(frozen=True)
class Site:
    op: ParsedOp
    operands: Sequence[Datum]

    def take(self, kind: type[T], start: int, stop: int | None = None) -> list[T]:
        chosen = self.operands[start:stop]
        wanted: list[T] = [x for x in chosen if isinstance(x, kind)]
        if len(wanted) != len(chosen) or (stop or start) > len(self.operands):
            what = "tensor" if kind is Value else "scalar"
            raise VerificationError(f"an operand that must be a {what} is not one, or is missing")
        return wanted

    def tensor(self, position: int) -> Value:
        return self.take(Value, position, position + 1)[0]

    def scalar(self, position: int) -> Node:
        return self.take(Node, position, position + 1)[0]

    def attribute(self, name: str, kind: type[T]) -> T:
        value = self.op.attributes.get(name)
        if isinstance(value, UnreadableError):
            raise value
        if not isinstance(value, kind):
            raise VerificationError(f"its attribute '{name}' is missing or malformed")
        return value

    def choice(self, name: str, *choices: str) -> str:
        """An attribute that is an enum. The first choice is its default."""
        chosen = self.op.attributes.get(name, choices[0])
        if chosen not in choices:
            raise VerificationError(f"its attribute '{name}' must be one of {', '.join(choices)}")
        return str(chosen)

    def integer(self, name: str, limit: int) -> int:
        """An attribute from zero up to `limit`, such as a dimension."""
        value = as_integer(self.op.attributes.get(name))
        if value is None or not 0 <= value < limit:
            raise VerificationError(f"its attribute '{name}' must be from 0 to {limit - 1}")
        return value

    def integers(self, name: str) -> tuple[int, ...]:
        return integers(self.op.attributes.get(name), name)

    def dimensions(self, name: str, rank: int) -> tuple[int, ...]:
        chosen = self.integers(name)
        if len(set(chosen).intersection(range(rank))) != len(chosen):
            raise VerificationError(f"'{name}' must be distinct dimensions of a rank-{rank} tensor")
        return chosen

    @property
    def region(self) -> Region:
        if len(self.op.regions) != 1:
            raise VerificationError("it needs one region")
        return self.op.regions[0]

    @property
    def type(self) -> Type:
        if len(self.op.result_types) != 1 or self.op.result_types[0].shape is None:
            raise VerificationError("it must give one tensor")
        return self.op.result_types[0]

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.type.shape or ()


def integers(attribute: Any, name: str) -> tuple[int, ...]:
    match attribute:
        case Literal(Type(_, (int(count),)), np.ndarray() as data) if count <= MAX_RANK:
            attribute = np.broadcast_to(data, count).tolist()
    values = [as_integer(x) for x in attribute] if isinstance(attribute, list) else [None]
    if None in values:
        raise VerificationError(f"its attribute '{name}' must be a list of integers")
    return tuple(value or 0 for value in values)
