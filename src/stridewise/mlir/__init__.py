"""MLIR text in and out.

Reading has two halves. `syntax` turns text into ops in MLIR's generic form, whatever their
spelling; `importer` then runs through them, and the `read_*` modules say what each one builds.
`printer` writes a program that `ir.unfold` has made one to one with MLIR.
"""

from stridewise.mlir.read.module import parse
from stridewise.mlir.write.printer import to_text

__all__ = ["parse", "to_text"]
