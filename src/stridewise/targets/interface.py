"""What the pipeline tells a target, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stridewise.narrowing.policies import Narrow, Promises
from stridewise.runtime.compiled import Native
from stridewise.runtime.plan import Packed
from stridewise.runtime.report import KernelReport

if TYPE_CHECKING:  # Loading a saved model needs the options, but none of the compiler.
    from stridewise.kernel.ir import Kernel


@dataclass(frozen=True)
class Options:
    fast_algorithms: bool = True
    tuning_seconds: float = 0
    weights: str | None = None
    """The name of the type that matrices are stored in."""
    narrow: Narrow | None = None
    """None is whatever the target needs."""
    ranges: Promises = ()


@dataclass(frozen=True)
class Emitted:
    """One function of the source, and the kernel behind it. A target records it for `explain`."""

    name: str
    code: str
    kernel: Kernel


@dataclass(frozen=True)
class Built:
    """A program with no fallback and no branch, ready to run."""

    run: Native
    kernels: tuple[KernelReport, ...]
    source: str
    weights: tuple[Packed, ...] = ()
    """Constants that cannot be unpacked from these are kept beside them, for saving."""
