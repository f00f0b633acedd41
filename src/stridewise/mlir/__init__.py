"""MLIR text in and out.

Reading has two halves. `syntax` turns text into ops in MLIR's generic form, whatever their
spelling; `importer` then runs through them, and the `read_*` modules say what each one builds.
`printer` writes a program that `ir.unfold` has made one to one with MLIR.
"""

from stridewise.mlir.printer import to_text
from stridewise.mlir.read_module import parse

__all__ = ["parse", "to_text"]
