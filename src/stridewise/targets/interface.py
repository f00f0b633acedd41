"""What the pipeline tells a target, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass

from stridewise.kernel.ir import Kernel
from stridewise.runtime.executable import Runner
from stridewise.runtime.report import KernelReport
from stridewise.weights.store import Packed


@dataclass(frozen=True)
class Emitted:
    """One function of the source, and the kernel behind it. A target records it for `explain`."""

    name: str
    code: str
    kernel: Kernel


@dataclass(frozen=True)
class Built:
    """A program with no fallback and no branch, ready to run."""

    run: Runner
    kernels: tuple[KernelReport, ...]
    source: str
    weights: tuple[Packed, ...] = ()
    """Constants that cannot be unpacked from these are kept beside them, for saving."""
