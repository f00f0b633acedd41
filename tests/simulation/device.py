"""The simulator as a device, so that whole models can be compiled for any GPU and called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch

import stridewise as sw
from simulation.memory import Traffic
from simulation.simulator import simulate
from stridewise.compiler import pipeline
from stridewise.coords import Index, Var
from stridewise.kernel.ir import Kernel
from stridewise.runtime.gpu.code import GpuFunction
from stridewise.runtime.plan import ARENA, FIRST_TENSOR, WEIGHTS, Plan
from stridewise.runtime.sizing import PlanRunner, SizedPlan
from stridewise.runtime.tensors import to_array
from stridewise.targets.gpu.chips import find_gpu
from stridewise.targets.gpu.target import GpuTarget


class Simulated(GpuTarget):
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
        self.parameter_bytes: dict[str, Sequence[Index]] = {}
        self.traffic: Traffic | None = None
        find = pipeline.find_target
        with mock.patch.object(pipeline, "find_target", lambda x: self if x == target else find(x)):
            self.compiled = sw.compile(model, args, target=target, strict=True, **options)

    def print_kernel(self, kernel: Kernel, name: str, sizes: Sequence[Index]) -> GpuFunction:
        self.kernels[name], self.parameter_bytes[name] = kernel, sizes
        return GpuFunction(name, kernel.schedule, 0, 0, ())

    def finish(self, plan: Plan) -> tuple[Any, str]:
        return _Runner(plan, self), ""

    def only(self, kind: str) -> Kernel:
        (kernel,) = (x for x in self.kernels.values() if x.kind == kind)
        return kernel

    def answers(self, *args: Any) -> tuple[Any, Any]:
        """The simulator's, and eager's."""
        with torch.no_grad():
            return self.compiled(*args), self.model(*args)


class _Runner(PlanRunner):
    def __init__(self, plan: Plan, device: Simulated) -> None:
        super().__init__(plan)
        self.device = device

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Any, threads: int
    ) -> list[Any]:
        plan, device, sized = self.plan, self.device, self.prepared(sizes)
        outputs = [np.empty(shape, dtype.numpy) for shape, dtype in sized.outputs]
        tensors = [x.reshape(-1).view(np.uint8) for x in (*map(to_array, inputs), *outputs)]
        regions = {ARENA: np.empty(sized.arena_bytes, "u1")}
        for fresh in (regions[ARENA], *tensors[len(inputs) :]):
            fresh.fill(255)
        regions |= dict(enumerate(tensors, FIRST_TENSOR))
        weights = {x.offset: x.data for x in plan.weights}

        def memory(region: int, offset: int, size: Index) -> Any:
            rest = weights[offset] if region == WEIGHTS else regions[region][offset:]
            return rest[: sized.value(size)]

        for step, addresses in zip(plan.steps, sized.arguments):
            if not sized.value(step.work[0]):
                continue
            lengths = device.parameter_bytes[step.function]
            arguments = [memory(*x, size) for x, size in zip(addresses, lengths, strict=True)]
            simulate(device.kernels[step.function], arguments, sizes, device.chip, device.traffic)
        plan.check_errors(regions[ARENA], sizes)
        homes = dict(plan.in_place)
        return [
            inputs[homes[i]] if i in homes else framework.from_array(x)
            for i, x in enumerate(outputs)
        ]

    def _prepare(self, sized: SizedPlan) -> SizedPlan:
        return sized
