"""The code of a plan for a GPU, in whichever language its kernels are printed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from stridewise.coords import Index, Symbol, Var, evaluate
from stridewise.errors import UnsupportedError

_MOST_ELEMENTS = (1 << 31) - (1 << 20)
"""This leaves room to round up to whole tiles."""


@dataclass(frozen=True)
class GpuFunction:
    """A kernel. It takes the address of each of its tensors, and then each symbol's value."""

    name: str
    text: str
    threads: int
    shared_bytes: int
    symbols: tuple[Symbol, ...]
    binary: bytes = field(default=b"", kw_only=True)
    """What LLVM has made of the text: PTX, or AMD's object code. WebGPU takes the text itself."""


@dataclass(frozen=True)
class GpuCode:
    family: str
    chip: str
    functions: tuple[GpuFunction, ...]
    counts: tuple[Index, ...]
    """What must fit 32-bit indices: the tensors' sizes, the loops' trip counts, the dividends."""

    def check_sizes(self, sizes: Mapping[Var, int]) -> None:
        count = max((abs(evaluate(x, sizes)) for x in self.counts), default=0)
        if count > _MOST_ELEMENTS:
            raise UnsupportedError(
                f"A tensor, a loop or a position counts to {count:,}, but GPU kernels index only "
                f'{_MOST_ELEMENTS:,}. Split the work, or use target="cpu".'
            )
