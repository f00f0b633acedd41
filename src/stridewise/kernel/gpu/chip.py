"""All that schedules know about a GPU."""

from __future__ import annotations

from dataclasses import dataclass

from stridewise.kernel.math import elementary
from stridewise.kernel.matrix import MatrixInstruction

VECTOR_BYTES = 16
"""The widest access of one thread, and the alignment of every buffer."""


@dataclass(frozen=True)
class Gpu:
    family: str
    name: str
    wave: int
    """How many threads can exchange registers. WebGPU promises no more than one."""
    threads: int
    """The most threads in a workgroup."""
    shared_bytes: int
    registers: int
    """How many 32-bit words of data a thread can hold, beside its addresses, with no spills."""
    processors: int
    """How many parts of the chip run workgroups side by side."""
    pipeline_stages: int
    """How many K blocks a pipelined loop has under way."""
    matrices: tuple[MatrixInstruction, ...] = ()
    matrix_cycles: int = 0
    """How many cycles a matrix instruction occupies its unit."""
    copies_asynchronously: bool = False
    reads_matrices: bool = False
    """Whether a wave can read whole fragments from workgroup memory, as `ldmatrix` does."""
    has_exp2: bool = False
    """Whether `exp2` is one instruction, good to 2 ULP for all but subnormal results."""
    loop_budget: int | None = None
    """How many iterations all of one thread's loops may add up to."""
    expand: elementary.Expander = elementary.expand
