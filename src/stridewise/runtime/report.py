"""What the compiler made of a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Case: TypeAlias = Literal["sizes", "scalar_floats", "int_tensors", "float_tensors"]
Action: TypeAlias = Literal["proved", "guarded", "emulated", "forced"]


@dataclass(frozen=True)
class NarrowingReport:
    """What became of one 64-bit value."""

    value: str
    """An argument's name, or a type."""
    case: Case
    action: Action
    range: tuple[int, int] | None = None
    """Inclusive. Floats have none."""
    how: str = ""
    op: str = ""
    line: str = ""

    @property
    def cells(self) -> tuple[str, ...]:
        low, high = self.range or (0, 0)
        ends = "any" if high - low == (1 << 64) - 1 else f"{low} to {high}" if self.range else ""
        source = " at ".join(filter(None, (self.op, self.line)))
        return self.value, self.case, ends, self.action, self.how, source


@dataclass(frozen=True)
class KernelReport:
    kind: str
    """One of "gemm", "attention", "reduce", "scan", "sort", "scatter" and "map"."""
    name: str
    """The function in `Compiled.source()`. Identical kernels share one."""
    schedule: str
    ops: tuple[str, ...]
    """The source ops that were fused into it."""


class Checked(NamedTuple):
    """The outcome of comparing a build with eager, as `Report` has it."""

    error: float | None = None
    unchecked: str | None = None


@dataclass(frozen=True)
class Report:
    kernels: tuple[KernelReport, ...]
    """In launch order."""
    fallbacks: tuple[str, ...]
    """The ops that run in PyTorch."""
    weight_bytes: int
    arena_bytes: int
    """Intermediates and one thread's scratch. With symbolic sizes: at those of the latest call."""
    narrowing: tuple[NarrowingReport, ...] = ()
    error: float | None = field(default=None, compare=False)
    """The results' relative L2 distance from eager's, on the examples."""
    unchecked: str | None = field(default=None, compare=False)
    """Why there is no `error`."""

    def __str__(self) -> str:
        rows = [("#", "kind", "function", "schedule", "ops")]
        for i, kernel in enumerate(self.kernels):
            rows.append((str(i), kernel.kind, kernel.name, kernel.schedule, " ".join(kernel.ops)))
        lines = _table(rows)
        distinct = len({kernel.name for kernel in self.kernels})
        lines.append(
            f"{len(self.kernels)} kernels ({distinct} distinct), {self.weight_bytes / 1e6:.2f} MB "
            f"of weights, {self.arena_bytes / 1e6:.2f} MB of arena"
        )
        lines.append(f"Run in PyTorch: {', '.join(self.fallbacks) or 'nothing'}")
        lines.append(
            f"Not checked: {self.unchecked}"
            if self.error is None
            else f"Error against eager: {self.error:.2g}"
        )
        if self.narrowing:
            heads = "narrowed", "case", "range", "action", "how", "source"
            lines += "", *_table([heads, *(entry.cells for entry in self.narrowing)])
        return "\n".join(lines)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
