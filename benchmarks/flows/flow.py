"""What every flow gives for a program."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.flows.programs import Array


class FlowError(Exception):
    """A flow's tools are missing, or they refused the program."""


@dataclass(frozen=True)
class Ready:
    """A program that is compiled and loaded, with its inputs in place."""

    compile_seconds: float
    output: Array
    time_call: Callable[[], float]
    """Runs it once, and returns the seconds that took."""


def seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began
