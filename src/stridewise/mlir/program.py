"""The programs that users hold. They print as MLIR, which the IR below knows nothing about."""

from __future__ import annotations

from stridewise.ir import program as ir


class Program(ir.Program):
    """A function of tensors, with its weights. Made by `capture` or `parse`; run by `compile`.

    Its `str` is MLIR. Rewriting one gives another, since `dataclasses.replace` keeps the class.
    """

    def __str__(self) -> str:
        return mlir_text(self)


def mlir_text(program: ir.Program, elide_weights: bool = False) -> str:
    from stridewise.mlir.write.printer import to_text  # It is slow to import, and seldom needed.

    return to_text(program, elide_weights)
