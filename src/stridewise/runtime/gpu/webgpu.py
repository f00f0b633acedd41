"""Running a plan on WebGPU: one submission.

A dispatch cannot both read and write one buffer, and buffers are small. So each weight, argument
and slot of the arena has a buffer of its own, or several if its shaders bind it in pieces.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from stridewise.coords import Var
from stridewise.dtypes import DType
from stridewise.errors import UnsupportedError
from stridewise.runtime.gpu.adapter import LOOP_BUDGET, WebGpuDevice, shared_device
from stridewise.runtime.gpu.code import GpuCode
from stridewise.runtime.gpu.shaders import MOST_GROUPS, Shader
from stridewise.runtime.plan import ARENA, ERROR_SLOT_BYTES, FIRST_TENSOR, WEIGHTS, Address, Plan
from stridewise.runtime.sizing import PlanRunner, SizedPlan
from stridewise.runtime.tensors import Framework, to_array
from stridewise.weights.packing import as_bytes


class _BufferKey(NamedTuple):
    """What one buffer holds: the bytes from `start` on of the tensors at one address."""

    address: Address
    start: int


class _Launches(NamedTuple):
    """The dispatches of a call at one set of sizes, and the bytes that it uses of each buffer."""

    dispatches: list[Any]
    buffer_bytes: dict[_BufferKey, int]
    outputs: tuple[tuple[tuple[int, ...], DType], ...]


class WebGpuRunner(PlanRunner[GpuCode, _Launches]):
    """The device is first touched by the first call, which also uploads the weights."""

    def __init__(self, plan: Plan[GpuCode]) -> None:
        super().__init__(plan)
        self._shaders = {x.name: cast(Shader, x) for x in plan.code.functions}
        self._buffers: dict[_BufferKey, Any] = {}
        self._pipelines: dict[str, Any] = {}

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        plan, device = self.plan, shared_device()
        with device.held():
            launches = self.prepared(sizes)
            outputs = [np.empty(shape, dtype.numpy) for shape, dtype in launches.outputs]
            tensors = [as_bytes(x) for x in (*map(to_array, inputs), *outputs)]
            errors = np.empty(len(plan.error_slots) * ERROR_SLOT_BYTES, np.uint8)
            downloads = []
            for i, slot in enumerate(plan.error_slots):
                offset = i * ERROR_SLOT_BYTES
                buffer = self._buffers[_BufferKey(Address(ARENA, offset), 0)]
                downloads.append((buffer, errors[offset : offset + slot.dtype.itemsize]))
            for key, size in launches.buffer_bytes.items():
                if size and (position := key.address.region - FIRST_TENSOR) >= 0:
                    data = tensors[position][key.start : key.start + size]
                    if position < plan.input_count:
                        device.write(self._buffers[key], data)
                    else:
                        downloads.append((self._buffers[key], data))
            device.run(launches.dispatches, downloads)
        plan.check_errors(errors, sizes)
        return [framework.from_array(x) for x in outputs]

    def _prepare(self, sized: SizedPlan) -> _Launches:
        self.plan.code.check_sizes(sized.sizes)
        device, value = shared_device(), sized.value
        buffer_bytes: dict[_BufferKey, int] = {}
        running = []
        for step in self.plan.steps:
            shader = self._shaders[step.function]
            keys = [_BufferKey(step.arguments[x.argument], x.start) for x in shader.bindings]
            for key, binding in zip(keys, shader.bindings):
                buffer_bytes[key] = max(buffer_bytes.get(key, 0), value(binding.size))
            if (groups := value(step.work[0])) > 0:
                running.append((shader, keys, groups))
        _check_limits(device, [shader for shader, _, _ in running], buffer_bytes, sized)
        self._grow_buffers(device, buffer_bytes)

        @functools.cache
        def uniform(values: tuple[int, ...]) -> Any:
            buffer = device.buffer(4 * len(values), "UNIFORM")
            device.write(buffer, as_bytes(np.array(values, np.int32)))
            return buffer

        dispatches = []
        for shader, keys, groups in running:
            if shader.name not in self._pipelines:
                self._pipelines[shader.name] = device.pipeline(shader)
            pipeline, rows = self._pipelines[shader.name], -(-groups // MOST_GROUPS)
            buffers = [uniform((0, *map(value, shader.symbols))), *map(self._buffers.get, keys)]
            dispatches.append(
                (pipeline, device.bind(pipeline, buffers), (-(-groups // rows), rows))
            )
        return _Launches(dispatches, buffer_bytes, sized.outputs)

    def _grow_buffers(self, device: WebGpuDevice, buffer_bytes: Mapping[_BufferKey, int]) -> None:
        weights = {Address(WEIGHTS, x.offset): x.data for x in self.plan.weights}
        for key, size in buffer_bytes.items():
            if key not in self._buffers or self._buffers[key].size < size:
                self._prepared.clear()  # The dispatches of other sizes are bound to the old buffer.
                buffer = device.buffer(size)
                if key.address in weights:
                    device.write(buffer, weights[key.address][key.start : key.start + size])
                self._buffers[key] = buffer


def _check_limits(
    device: WebGpuDevice,
    shaders: Sequence[Shader],
    buffer_bytes: Mapping[_BufferKey, int],
    sized: SizedPlan,
) -> None:
    if (size := max(buffer_bytes.values(), default=0)) > device.most_bytes:
        raise UnsupportedError(
            f"At these sizes a tensor has {size:,} bytes, but {device.name} can bind only "
            f"{device.most_bytes:,}. Use smaller inputs, or static shapes, which can be split."
        )
    for shader in shaders:
        if len(shader.bindings) > device.most_bindings:
            raise UnsupportedError(
                f"The tensors of the kernel {shader.name} take {len(shader.bindings)} buffers, "
                f"but {device.name} can bind only {device.most_bindings}. Use smaller tensors or "
                "a narrower type for the weights."
            )
        count = sized.value(shader.iterations)
        if count > LOOP_BUDGET and device.cuts_loops_short:
            raise UnsupportedError(
                f"A thread of the kernel {shader.name} may loop {count:,} times, but "
                f"{device.name} silently stops at about {LOOP_BUDGET:,}. Use smaller inputs, "
                "static shapes, or another device."
            )
