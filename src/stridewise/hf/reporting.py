"""What an accelerated model has built, what it ran in PyTorch, and why it compiled again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from stridewise.runtime.report import Report, table
from stridewise.saving import Compiled

Entry: TypeAlias = Literal["forward", "generate"]

FIRST_CALL = "it was the first call."
_MOST_NAMES = 3


class Compile(NamedTuple):
    """One time that a model was compiled."""

    entry: Entry
    reason: str
    seconds: float
    ended: float
    """By `time.perf_counter`, which orders the compiles of several models."""


@dataclass
class History:
    """What has happened to one model since it was accelerated."""

    compiles: int = 0
    last_recompile: Compile | None = None
    in_pytorch: Counter[tuple[Entry, str]] = field(default_factory=Counter)
    """The number of calls for each reason."""

    def add(self, made: Compile) -> None:
        self.last_recompile = made if self.compiles else None
        self.compiles += 1


@dataclass(frozen=True)
class BuildReport:
    model: str
    """The model's class, and its name if another module holds it."""
    entry: Entry
    inputs: Mapping[str, str]
    """The type and the shape of each tensor. A size that is a name may vary."""
    reason: str
    """Why it was compiled."""
    seconds: float
    report: Report

    @staticmethod
    def of(model: str, compiled: Compiled, made: Compile) -> BuildReport:
        inputs = {
            name: f"{dtype.name}[{', '.join(map(str, shape))}]"
            for name, dtype, shape in compiled.inputs
        }
        return BuildReport(model, made.entry, inputs, made.reason, made.seconds, compiled.report)


@dataclass(frozen=True)
class PyTorchCalls:
    model: str
    entry: Entry
    reason: str
    calls: int


@dataclass(frozen=True)
class ModelReport:
    builds: tuple[BuildReport, ...]
    """Those for the model as it was at its last call."""
    in_pytorch: tuple[PyTorchCalls, ...]
    compiles: int
    """How many builds have been made, including those that have been dropped since."""
    recompiled_because: str | None
    """Why a model that had been compiled before was last compiled again."""

    @staticmethod
    def of(builds: Iterable[BuildReport], histories: Mapping[str, History]) -> ModelReport:
        in_pytorch = (
            PyTorchCalls(model, entry, reason, calls)
            for model, history in histories.items()
            for (entry, reason), calls in history.in_pytorch.items()
        )
        recompiles = filter(None, (x.last_recompile for x in histories.values()))
        last = max(recompiles, key=lambda x: x.ended, default=None)
        compiles = sum(x.compiles for x in histories.values())
        return ModelReport((*builds,), (*in_pytorch,), compiles, last.reason if last else None)

    def __str__(self) -> str:
        heads = (
            "model",
            "entry",
            "seconds",
            "kernels",
            "weights",
            "error",
            "ops in PyTorch",
            "inputs",
        )
        lines = table([heads, *map(_cells, self.builds)]) if self.builds else ["No builds."]
        if self.in_pytorch:
            rows = ((x.model, x.entry, str(x.calls), x.reason) for x in self.in_pytorch)
            lines += "", *table([("run in PyTorch", "entry", "calls", "because"), *rows]), ""
        else:
            lines.append("PyTorch has run no call.")
        if self.recompiled_because:
            lines.append(f"Compiled {self.compiles} times, last because {self.recompiled_because}")
        return "\n".join(lines).rstrip()


def _cells(build: BuildReport) -> tuple[str, ...]:
    report = build.report
    return (
        build.model,
        build.entry,
        f"{build.seconds:.1f}",
        str(len(report.kernels)),
        f"{report.weight_bytes / 1e6:.2f} MB",
        "unchecked" if report.error is None else f"{report.error:.2g}",
        " ".join(report.fallbacks) or "none",
        listed(f"{name}: {kind}" for name, kind in build.inputs.items()),
    )


def listed(names: Iterable[str]) -> str:
    """The first few names, and the number of the others."""
    every = [*names]
    more = f" and {len(every) - _MOST_NAMES} more" if len(every) > _MOST_NAMES else ""
    return ", ".join(every[:_MOST_NAMES]) + more
