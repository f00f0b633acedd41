"""Running a plan on WebGPU: one submission.

A dispatch cannot both read and write one buffer, and buffers are small. So each weight, argument
and slot of the arena has a buffer of its own, or several if its shaders bind it in pieces.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from stridewise.coords import Index, Var, evaluate
from stridewise.coords.arrays import concrete
from stridewise.dtypes import Array
from stridewise.errors import UnsupportedError
from stridewise.runtime.gpu.adapter import LOOP_BUDGET, Device, shared_device
from stridewise.runtime.gpu.plan import CACHED_SHAPES, GpuRunner, Plan
from stridewise.runtime.gpu.shaders import MOST_GROUPS, Shader
from stridewise.runtime.plan import FIRST_TENSOR, WEIGHTS
from stridewise.runtime.tensors import Framework, to_array


class Piece(NamedTuple):
    """What one buffer holds: the bytes from `start` on of the tensors at one address."""

    region: int
    offset: Index
    start: int


class Dispatch(NamedTuple):
    shader: Shader
    uniform: tuple[int, ...]
    pieces: tuple[Piece, ...]
    grid: tuple[int, int]


class Sized(NamedTuple):
    """A plan with numbers in the place of its size symbols."""

    dispatches: list[Dispatch]
    pieces: dict[Piece, int]
    """With their sizes in bytes."""


def size_plan(plan: Plan, sizes: Mapping[Var, int]) -> Sized:
    value = functools.cache(lambda index: evaluate(index, sizes))
    sized = Sized([], {})
    for function, arguments, groups in plan.steps:
        shader, pieces = cast(Shader, function), []
        for argument, start, size, _ in shader.bindings:
            pieces.append(piece := Piece(*arguments[argument][:2], start))
            sized.pieces[piece] = max(sized.pieces.get(piece, 0), value(size))
        if (count := value(groups)) > 0:
            rows = -(-count // MOST_GROUPS)
            uniform, grid = (0, *map(value, shader.symbols)), (-(-count // rows), rows)
            sized.dispatches.append(Dispatch(shader, uniform, tuple(pieces), grid))
    return sized


class WebGpuRunner(GpuRunner):
    """The device is first touched by the first call, which also uploads the weights."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._buffers: dict[Piece, Any] = {}
        self._pipelines: dict[str, Any] = {}
        self._prepared: dict[Any, tuple[dict[Piece, int], list[Any]]] = {}

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        plan, device, key = self.plan, shared_device(), tuple(sizes.items())
        with device.held():
            pieces, dispatches = self._prepared.get(key) or self._prepare(device, sizes)
            outputs = [np.empty(concrete(shape, sizes), x.numpy) for x, shape in plan.outputs]
            tensors = [_bytes(x) for x in (*map(to_array, inputs), *outputs)]
            found = [np.empty(x.dtype.itemsize, np.uint8) for x in plan.assertions]
            places = (Piece(*assertion.span[:2], 0) for assertion in plan.assertions)
            results = [(self._buffers[place], data) for place, data in zip(places, found)]
            for piece, size in pieces.items():
                if size and piece.region >= FIRST_TENSOR:
                    data = tensors[piece.region - FIRST_TENSOR][piece.start : piece.start + size]
                    if piece.region < FIRST_TENSOR + plan.input_count:
                        device.write(self._buffers[piece], data)
                    else:
                        results.append((self._buffers[piece], data))
            device.run(dispatches, results)
        plan.check(found, sizes)
        return [framework.from_array(x) for x in outputs]

    def _prepare(
        self, device: Device, sizes: Mapping[Var, int]
    ) -> tuple[dict[Piece, int], list[Any]]:
        self.plan.check_sizes(sizes)
        sized = size_plan(self.plan, sizes)
        _check_limits(device, sized, sizes)
        if len(self._prepared) >= CACHED_SHAPES:
            self._prepared.clear()
        for piece, size in sized.pieces.items():
            if piece not in self._buffers or self._buffers[piece].size < size:
                self._prepared.clear()  # What was bound before is bound to the old buffer.
                buffer = device.buffer(size)
                if piece.region == WEIGHTS:
                    start = cast(int, piece.offset) + piece.start
                    device.write(buffer, self.plan.weights[start : start + size])
                self._buffers[piece] = buffer

        @functools.cache
        def uniform(values: tuple[int, ...]) -> Any:
            buffer = device.buffer(4 * len(values), "UNIFORM")
            device.write(buffer, _bytes(np.array(values, np.int32)))
            return buffer

        dispatches = []
        for shader, values, pieces, grid in sized.dispatches:
            if shader.name not in self._pipelines:
                self._pipelines[shader.name] = device.pipeline(shader)
            pipeline, buffers = self._pipelines[shader.name], map(self._buffers.get, pieces)
            dispatches.append((pipeline, device.bind(pipeline, [uniform(values), *buffers]), grid))
        self._prepared[tuple(sizes.items())] = sized.pieces, dispatches
        return sized.pieces, dispatches


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _check_limits(device: Device, sized: Sized, sizes: Mapping[Var, int]) -> None:
    if (size := max(sized.pieces.values(), default=0)) > device.most_bytes:
        raise UnsupportedError(
            f"At these sizes a tensor has {size:,} bytes, but {device.name} can bind only "
            f"{device.most_bytes:,}. Use smaller inputs, or static shapes, which can be split."
        )
    for shader in {x.shader.name: x.shader for x in sized.dispatches}.values():
        if len(shader.bindings) > device.most_bindings:
            raise UnsupportedError(
                f"The tensors of the kernel {shader.name} take {len(shader.bindings)} buffers, "
                f"but {device.name} can bind only {device.most_bindings}. Use smaller tensors or "
                "a narrower type for the weights."
            )
        count = evaluate(shader.iterations, sizes)
        if count > LOOP_BUDGET and device.cuts_loops_short:
            raise UnsupportedError(
                f"A thread of the kernel {shader.name} may loop {count:,} times, but "
                f"{device.name} silently stops at about {LOOP_BUDGET:,}. Use smaller inputs, "
                "static shapes, or another device."
            )
