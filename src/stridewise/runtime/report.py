"""What the compiler made of a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

Case: TypeAlias = Literal["sizes", "scalar_floats", "int_tensors", "float_tensors"]
Action: TypeAlias = Literal["proved", "guarded", "emulated", "forced"]
MeasuredOn: TypeAlias = Literal["calibration", "examples", "weights"]

_WORST_LAYERS = 5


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
    """One of "gemm", "attention", "reduce", "scan", "sort", "scatter", "draw" and "map"."""
    name: str
    """The function in `Compiled.source()`. Identical kernels share one."""
    schedule: str
    ops: tuple[str, ...]
    """The source ops that were fused into it."""


class LayerReport(NamedTuple):
    """What `weights` or `compute` made of one matrix."""

    module: str
    weight: str
    format: str
    """For a layer that was kept wide, its own type."""
    error: float
    """The relative L2 error of the layer's outputs, given exact inputs; or that of its weights."""
    measured_on: MeasuredOn | None
    """None for a layer that was kept wide."""
    tied: tuple[str, ...] = ()
    """The other modules that have this matrix."""

    @property
    def is_wide(self) -> bool:
        return self.measured_on is None

    @property
    def name(self) -> str:
        return " = ".join(filter(None, (self.module, *self.tied))) or self.weight


class RoundingReport(NamedTuple):
    """What rounding cost, as `Report` has it."""

    layers: tuple[LayerReport, ...] = ()
    calibration_error: float | None = None


class Checked(NamedTuple):
    """The outcome of comparing a build with eager, as `Report` has it."""

    error: float | None = None
    unchecked: str | None = None
    error_note: str | None = None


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
    error_note: str | None = field(default=None, compare=False)
    """How `error` was measured, if not only on the examples."""
    layers: tuple[LayerReport, ...] = field(default=(), compare=False)
    """The matrices that were rounded or kept wide, in the model's order."""
    calibration_error: float | None = field(default=None, compare=False)
    """With `max_error`, the results' relative L2 error on the calibration inputs."""

    @property
    def wide(self) -> tuple[str, ...]:
        """The modules whose matrices `keep_wide` or `max_error` left alone."""
        names = (name for x in self.layers if x.is_wide for name in (x.module, *x.tied))
        return tuple(dict.fromkeys(names))

    def __str__(self) -> str:
        rows = [("#", "kind", "function", "schedule", "ops")]
        for i, kernel in enumerate(self.kernels):
            rows.append((str(i), kernel.kind, kernel.name, kernel.schedule, " ".join(kernel.ops)))
        lines = table(rows)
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
        lines += filter(None, [self.error_note])
        lines += self.rounding_lines()
        if self.narrowing:
            heads = "narrowed", "case", "range", "action", "how", "source"
            lines += "", *table([heads, *(entry.cells for entry in self.narrowing)])
        return "\n".join(lines)

    def rounding_lines(self) -> list[str]:
        """The layers that stayed wide, and those whose rounding costs most."""
        lines = []
        if self.calibration_error is not None:
            lines.append(f"Error on the calibration inputs: {self.calibration_error:.2g}")
        if wide := [x.name for x in self.layers if x.is_wide]:
            lines.append(f"Kept wide: {', '.join(wide)}")
        if rounded := sorted((x for x in self.layers if not x.is_wide), key=lambda x: -x.error):
            worst = rounded[:_WORST_LAYERS]
            heads = f"worst {len(worst)} of {len(rounded)} layers", "format", "error", "measured on"
            rows = ((x.name, x.format, f"{x.error:.2g}", str(x.measured_on)) for x in worst)
            lines += "", *table([heads, *rows])
        return lines


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
