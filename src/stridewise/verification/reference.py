"""The reference that a compiled model is compared with, which runs the same ops one at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from stridewise.compiler.settings import interpret
from stridewise.coords import Var
from stridewise.dtypes import Array
from stridewise.ir.interpret import execute
from stridewise.ir.program import Origin, Program, Value
from stridewise.verification.arrays import repeatable


class SourceOp(NamedTuple):
    """One op of the source, in terms of the program's values."""

    origin: Origin
    operands: tuple[Value, ...]
    results: tuple[Value, ...]


class Reference(Protocol):
    program: Program
    steps: Sequence[SourceOp]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The whole model's result."""

    def replay(
        self, inputs: Sequence[Array], sizes: dict[Var, int], forced: Mapping[Value, Array]
    ) -> Iterator[Sequence[Array]]:
        """The results of each step. Later steps read a value from `forced`, if it is there."""

    def watch(self, args: Any, kwargs: Any) -> list[Array] | None:
        """Every tensor that the whole model computes, or None if the model is just its steps."""


class Interpreted:
    """The NumPy interpreter as the reference, for a program that did not come from PyTorch."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.steps: Sequence[SourceOp] = [
            SourceOp(op.origin, op.operands, op.results) for op in program.operations
        ]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return interpret(repeatable(self.program), *args, **kwargs)

    def replay(
        self, inputs: Sequence[Array], sizes: dict[Var, int], forced: Mapping[Value, Array]
    ) -> Iterator[Sequence[Array]]:
        known = dict(zip(self.program.inputs, inputs))
        for op in self.program.operations:
            results = execute(op, [known[x] for x in op.operands], sizes, self.program.weights)
            yield results
            known |= {x: forced.get(x, array) for x, array in zip(op.results, results)}

    def watch(self, args: Any, kwargs: Any) -> None:
        return None
