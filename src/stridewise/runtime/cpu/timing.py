"""Timing each kernel within its plan, with the caches as its neighbours leave them."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from stridewise.coords import Var
from stridewise.dtypes import Array
from stridewise.runtime.cpu.runner import CpuRunner, MachineCode
from stridewise.runtime.llvm.codegen import build_objects
from stridewise.runtime.plan import IMMEDIATE, Address, Plan, Step
from stridewise.runtime.tensors import NUMPY

_STAMP = """
define void @stamp(ptr %arguments, ptr %scratch, i64 %begin, i64 %end) {
  %place = load ptr, ptr %arguments
  %now = call i64 @llvm.readcyclecounter()
  store i64 %now, ptr %place
  ret void
}
"""


class Profiler:
    """A plan with a reading of the clock between every two steps. It ignores failed assertions."""

    def __init__(self, plan: Plan[MachineCode]) -> None:
        self._stamps = np.zeros(len(plan.steps) + 1, np.int64)
        places = (
            Address(IMMEDIATE, self._stamps.ctypes.data + 8 * i) for i in range(self._stamps.size)
        )
        first, *later = (Step("stamp", (place,), True, (1, 1, 1)) for place in places)
        waiting = (step._replace(waits=True) for step in plan.steps)
        steps = (first, *(x for pair in zip(waiting, later) for x in pair))
        objects = (*plan.code.objects, *build_objects([_STAMP], plan.code.machine))
        code = plan.code._replace(objects=objects)
        self._runner = CpuRunner(replace(plan, steps=steps, code=code, error_slots=()))
        self._ticks: list[Array] = []
        self._clock: list[tuple[float, int]] = []

    def run(self, inputs: Sequence[Array], sizes: Mapping[Var, int], threads: int) -> None:
        # A plan that updates an input must not do so to the caller's, run after run.
        written = {position for _, position in self._runner.plan.in_place}
        inputs = [x.copy() if i in written else x for i, x in enumerate(inputs)]
        self._runner(inputs, sizes, NUMPY, threads)
        self._clock.append((time.perf_counter(), int(self._stamps[-1])))
        # A step with no units may fall within one tick, and its two stamps may be two cores'.
        self._ticks.append(np.maximum(np.diff(self._stamps), 1))

    def seconds(self) -> Array:
        """For each run but the first, which warms the caches, the time of each step."""
        (began, first), (ended, last) = self._clock[0], self._clock[-1]
        return np.asarray(np.multiply(self._ticks[1:], (ended - began) / (last - first)))
