"""The simulator as a device, so that whole models can be compiled for any GPU and called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch

import stridewise as sw
from simulation.simulator import simulate
from stridewise.compiler import pipeline
from stridewise.coords import Index, Var, evaluate
from stridewise.coords.arrays import concrete
from stridewise.kernel.gpu.traffic import Traffic
from stridewise.kernel.ir import Kernel
from stridewise.runtime.gpu.plan import Function, GpuRunner, Plan
from stridewise.runtime.plan import ARENA, FIRST_TENSOR, WEIGHTS
from stridewise.runtime.tensors import to_array
from stridewise.targets.gpu.build import Backend
from stridewise.targets.gpu.chips import find_gpu


class Simulated(Backend):
    """A model for `target`, with `changes` to the chip. Memory starts as all ones: NaN."""

    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        target: str,
        changes: Mapping[str, Any] = {},
        **options: Any,
    ) -> None:
        self.model, self.chip = model, replace(find_gpu(target), **changes)
        self.has_64_bits = self.chip.family != "webgpu"
        self.kernels: dict[str, Kernel] = {}
        self.traffic: Traffic | None = None
        find = pipeline.find_target
        with mock.patch.object(pipeline, "find_target", lambda x: self if x == target else find(x)):
            self.compiled = sw.compile(model, args, target=target, strict=True, **options)

    def print_kernel(self, kernel: Kernel, name: str, sizes: Sequence[Index]) -> Function:
        self.kernels[name] = kernel
        return Function(name, kernel.schedule, 0, 0, ())

    def finish(self, plan: Plan) -> tuple[Any, str]:
        return _Executable(plan, self), ""

    def only(self, kind: str) -> Kernel:
        (kernel,) = (x for x in self.kernels.values() if x.kind == kind)
        return kernel

    def answers(self, *args: Any) -> tuple[Any, Any]:
        """The simulator's, and eager's."""
        with torch.no_grad():
            return self.compiled(*args), self.model(*args)


class _Executable(GpuRunner):
    def __init__(self, plan: Plan, device: Simulated) -> None:
        super().__init__(plan)
        self.device = device

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Any, threads: int
    ) -> list[Any]:
        plan, device = self.plan, self.device
        outputs = [np.empty(concrete(shape, sizes), x.numpy) for x, shape in plan.outputs]
        tensors = [x.reshape(-1).view(np.uint8) for x in (*map(to_array, inputs), *outputs)]
        regions = {WEIGHTS: plan.weights, ARENA: np.empty(evaluate(plan.arena_bytes, sizes), "u1")}
        for fresh in (regions[ARENA], *tensors[len(inputs) :]):
            fresh.fill(255)
        regions |= dict(enumerate(tensors, FIRST_TENSOR))

        def memory(region: int, offset: Index, size: Index) -> Any:
            return regions[region][evaluate(offset, sizes) :][: evaluate(size, sizes)]

        for function, spans, _ in plan.steps:
            arguments = [memory(*span) for span in spans]
            simulate(device.kernels[function.name], arguments, sizes, device.chip, device.traffic)
        plan.check([memory(*assertion.span) for assertion in plan.assertions], sizes)
        return [framework.from_array(x) for x in outputs]
