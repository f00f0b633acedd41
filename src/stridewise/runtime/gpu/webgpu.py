"""Running a plan on WebGPU: one submission.

A dispatch cannot both read and write one buffer, and buffers are small. So each weight, argument
and slot of the arena has a buffer of its own, or several if its shaders bind it in pieces.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from stridewise.coords import Index, Var
from stridewise.dtypes import Array, DType
from stridewise.errors import UnsupportedError
from stridewise.runtime.gpu.adapter import LOOP_BUDGET, WebGpuDevice, shared_device
from stridewise.runtime.gpu.arrays import DeviceArray, Writing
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


@dataclass
class _Dispatch:
    pipeline: Any
    uniform: Any
    keys: Sequence[_BufferKey]
    grid: tuple[int, int]
    group: Any = None
    """Its bind group, for the buffers in `_Launches.bound`."""


class _Launches(NamedTuple):
    """The dispatches of a call at one set of sizes, and the bytes that it uses of each buffer."""

    dispatches: list[_Dispatch]
    buffer_bytes: dict[_BufferKey, int]
    pieces: dict[int, list[tuple[_BufferKey, slice]]]
    """For each input and output that a shader binds, by position: the bytes of its buffers."""
    outputs: tuple[tuple[tuple[int, ...], DType], ...]
    bound: dict[_BufferKey, Any]


class _Mirror:
    """A `DeviceArray` on the device: a buffer for each of the pieces in which it is bound."""

    def __init__(self, device: WebGpuDevice, spans: Sequence[slice]) -> None:
        self._device, self._spans = device, spans
        with device.held():
            self.buffers = [device.buffer(x.stop - x.start) for x in spans]
        for buffer in self.buffers:
            weakref.finalize(self, device.release, buffer).atexit = False

    def upload(self, data: Array) -> None:
        with self._device.held():
            for buffer, span in zip(self.buffers, self._spans):
                self._device.write(buffer, data[span])

    def download(self, data: Array) -> None:
        pieces = [(buffer, data[span]) for buffer, span in zip(self.buffers, self._spans)]
        with self._device.held():
            self._device.run([], [(buffer, x) for buffer, x in pieces if x.size])


class WebGpuRunner(PlanRunner[GpuCode, _Launches]):
    """The device is first touched by the first call, which also uploads the weights."""

    takes_device_arrays = True

    def __init__(self, plan: Plan[GpuCode]) -> None:
        super().__init__(plan)
        self._shaders = {x.name: cast(Shader, x) for x in plan.code.functions}
        self._weights: dict[Index, Array] = {x.offset: x.data for x in plan.weights}
        self._buffers: dict[_BufferKey, Any] = {}
        self._pipelines: dict[str, Any] = {}

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        plan, device, homes = self.plan, shared_device(), dict(self.plan.in_place)
        with device.held():
            launches = self.prepared(sizes)
        made = {
            i: np.empty(x, y.numpy) for i, (x, y) in enumerate(launches.outputs) if i not in homes
        }
        errors = np.empty(len(plan.error_slots) * ERROR_SLOT_BYTES, np.uint8)
        mirrored: dict[_BufferKey, Any] = {}
        mirrors = []  # Another thread's call could replace one, and so free its buffers.
        written, uploads, downloads = [], [], []
        for i, slot in enumerate(plan.error_slots):
            offset = i * ERROR_SLOT_BYTES
            data = errors[offset : offset + slot.dtype.itemsize]
            downloads.append((_BufferKey(Address(ARENA, offset), 0), data))
        for position, pieces in launches.pieces.items():
            is_input = position < plan.input_count
            is_written = not is_input or position in homes.values()
            tensor = inputs[position] if is_input else made[position - plan.input_count]
            if type(tensor) is DeviceArray:
                keys, spans = zip(*pieces)
                mirror = tensor.mirror((device, spans), functools.partial(_Mirror, device, spans))
                mirrors.append(mirror)
                mirrored.update(zip(keys, mirror.buffers))
                written += [tensor] * is_written
            else:
                data = as_bytes(to_array(tensor))
                copies = [(key, data[span]) for key, span in pieces if data.size]
                uploads += copies * is_input
                downloads += copies * is_written
        with Writing(written), device.held():
            buffers = self._bind(device, launches, mirrored)
            for key, data in uploads:
                device.write(buffers[key], data)
            dispatches = [(x.pipeline, x.group, x.grid) for x in launches.dispatches]
            device.run(dispatches, [(buffers[key], data) for key, data in downloads])
        plan.check_errors(errors, sizes)
        return [
            inputs[homes[i]] if i in homes else framework.from_array(made[i])
            for i in range(len(plan.outputs))
        ]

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
            numbers = uniform((0, *map(value, shader.symbols)))
            dispatches.append(_Dispatch(pipeline, numbers, keys, (-(-groups // rows), rows)))
        pieces: dict[int, list[tuple[_BufferKey, slice]]] = {}
        for key, size in buffer_bytes.items():
            if (position := key.address.region - FIRST_TENSOR) >= 0:
                pieces.setdefault(position, []).append((key, slice(key.start, key.start + size)))
        return _Launches(dispatches, buffer_bytes, pieces, sized.outputs, {})

    def _bind(
        self, device: WebGpuDevice, launches: _Launches, mirrored: Mapping[_BufferKey, Any]
    ) -> Mapping[_BufferKey, Any]:
        """The buffers of a call. The dispatches that had others the last time are bound again."""
        for key, size in launches.buffer_bytes.items():
            if key not in mirrored and (key not in self._buffers or self._buffers[key].size < size):
                self._grow(device, key, size)
        buffers = {**self._buffers, **mirrored}
        changed = {
            key for key in launches.buffer_bytes if buffers[key] is not launches.bound.get(key)
        }
        if changed:
            launches.bound.clear()  # If this is interrupted, the next call starts again.
            for x in launches.dispatches:
                if not changed.isdisjoint(x.keys):
                    x.group = device.bind(x.pipeline, [x.uniform, *map(buffers.get, x.keys)])
            launches.bound.update(buffers)
        return buffers

    def _grow(self, device: WebGpuDevice, key: _BufferKey, size: int) -> None:
        if (old := self._buffers.pop(key, None)) is not None:
            device.release(old)
        buffer = device.buffer(size)
        if key.address.region == WEIGHTS:
            with self.plan.unchanged():
                device.write(buffer, self._weights[key.address.offset][key.start :][:size])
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
