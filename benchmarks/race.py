"""One workload's race: start each engine alone, check its answers, then time them all in turns."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.contender import Contender, EngineError
from benchmarks.engines import Settings, environment
from benchmarks.worker import Job, Start

TOLERANCE = 1e-4
SECONDS_PER_TURN = 0.5


@dataclass(frozen=True)
class Rules:
    engines: Sequence[str]
    rounds: int
    threads: int
    avx2: bool
    warm_folder: Path | None
    """The engines' cache folder, kept between runs. With None, every start is cold."""


@dataclass
class Result:
    first_call_seconds: float
    peak_bytes: int
    error: float
    """Relative L2 distance from eager: the worse of the example's and an unseen input's."""
    kernels: int | None
    latencies: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.latencies)

    @property
    def counts(self) -> bool:
        return self.error <= TOLERANCE


Outcomes = dict[str, Result | EngineError]


def race(workload: str, rules: Rules, announce: Callable[[str], None]) -> Outcomes:
    with contextlib.ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))

        def enter(engine: str) -> tuple[Contender, Start]:
            announce(f"{workload}: starting {engine}")
            settings = _settings(workload, engine, rules, scratch)
            contender = Contender(environment(settings), log=scratch / f"{engine}.log")
            cleanup.callback(contender.close)
            return contender, contender.start(Job(workload, engine, settings))

        eager, reference = enter("eager")
        outcomes: Outcomes = {}
        contenders: dict[str, Contender] = {}
        for engine in rules.engines:
            try:
                contenders[engine], start = (
                    (eager, reference) if engine == "eager" else enter(engine)
                )
                error = relative_error(start.outputs, reference.outputs)
                outcomes[engine] = Result(
                    start.first_call_seconds, start.peak_bytes, error, start.kernels
                )
            except EngineError as failure:
                outcomes[engine] = failure

        for number in range(rules.rounds):
            announce(f"{workload}: round {number + 1} of {rules.rounds}")
            for engine in reversed(contenders) if number % 2 else contenders:
                if isinstance(result := outcomes[engine], Result):
                    try:
                        result.latencies += contenders[engine].latencies(SECONDS_PER_TURN)
                    except EngineError as failure:
                        outcomes[engine] = failure
        return outcomes


def relative_error(outputs: Sequence[np.ndarray], references: Sequence[np.ndarray]) -> float:
    """The greatest relative L2 distance. A wrong shape or a NaN is infinitely far."""
    pairs = list(zip(outputs, references, strict=True))
    if any(x.shape != y.shape or np.isnan(x).any() for x, y in pairs):
        return float("inf")
    return max(float(np.linalg.norm(x - y) / np.linalg.norm(y)) for x, y in pairs)


def _settings(workload: str, engine: str, rules: Rules, scratch: Path) -> Settings:
    folder = scratch / engine
    if rules.warm_folder:
        folder = rules.warm_folder / ("avx2" if rules.avx2 else "native") / workload / engine
    folder.mkdir(parents=True, exist_ok=True)
    return Settings(rules.threads, rules.avx2, folder)
