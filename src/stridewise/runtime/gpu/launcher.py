"""Running a plan on an NVIDIA or AMD GPU, all on one stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from stridewise.coords import Var
from stridewise.dtypes import Array
from stridewise.errors import Error, InputError
from stridewise.runtime.allocation import aligned
from stridewise.runtime.gpu.arrays import DeviceArray, Writing
from stridewise.runtime.gpu.code import GpuCode, GpuFunction
from stridewise.runtime.gpu.driver import DEFAULT_STREAM, Device
from stridewise.runtime.gpu.graphs import Kernels, Replayer
from stridewise.runtime.gpu.launches import Call, Launches
from stridewise.runtime.gpu.memory import Arena, Gpu, Memory, Mirror, refuse_forked, shared_gpu
from stridewise.runtime.gpu.tensors import TorchOnGpu
from stridewise.runtime.plan import ERROR_SLOT_BYTES, Plan
from stridewise.runtime.sizing import PlanRunner, SizedPlan
from stridewise.runtime.tensors import Framework, to_array

_NO_ERRORS = np.empty(0, np.uint8)


class Binaries(Protocol):
    """A plan's kernels in the form that a vendor's driver loads."""

    @property
    def is_for_rocm(self) -> bool: ...

    def open(self, ordinal: int) -> Device:
        """That GPU, or an `Error` that says what this machine lacks to run the code."""

    def images(self, functions: Sequence[GpuFunction]) -> list[bytes]:
        """What `Device.load` takes, for each function."""


class Launcher(PlanRunner[GpuCode, Launches]):
    takes_gpu_tensors = takes_device_arrays = True

    def __init__(self, plan: Plan[GpuCode], binaries: Binaries) -> None:
        super().__init__(plan)
        self.binaries = binaries
        self._written = {position for _, position in plan.in_place}
        self._residents: dict[int, _Resident] = {}
        self._loading = threading.Lock()

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        launches, homes = self.prepared(sizes), dict(self.plan.in_place)
        outputs = [
            inputs[homes[i]] if i in homes else framework.empty(shape, dtype)
            for i, (shape, dtype) in enumerate(launches.outputs)
        ]
        # No step addresses the region of an output that is made in its input.
        made = (None if i in homes else x for i, x in enumerate(outputs))
        if isinstance(framework, TorchOnGpu):
            errors = self._on_torchs_stream(launches, [*inputs, *made], framework)
        else:
            errors = self._through_copies(launches, [*inputs, *made])
        self.plan.check_errors(errors, sizes)
        return outputs

    def _on_torchs_stream(self, launches: Launches, tensors: list[Any], torch: TorchOnGpu) -> Array:
        """Queue the kernels behind torch's own. Only an assertion makes the call wait for them."""
        if torch.is_rocm != self.binaries.is_for_rocm:
            vendor, target = ("an AMD", "amdgpu") if torch.is_rocm else ("an NVIDIA", "cuda")
            raise InputError(
                f"The arguments are on {vendor} GPU, but the model was compiled for "
                f'{self.plan.code.chip}. Compile with target="{target}".'
            )
        resident, stream = self._resident(torch.ordinal), torch.stream
        gpu = resident.gpu
        if resident.is_capturing(stream):
            if DeviceArray in map(type, tensors):  # It would not hear of the replays.
                raise Error(
                    "A call with a DeviceArray, or with the state of a loaded model, cannot be "
                    "captured. Call it outside torch.cuda.graph: it replays a graph of its own."
                )
            # The caller's graph may run on any stream, so it gets an arena from its own pool.
            scratch = torch.scratch(launches.arena_bytes)
            resident.record(launches, scratch, [*map(_address, tensors)], stream)
            return _NO_ERRORS
        with _mirrored(tensors, gpu, stream) as memories, gpu.turn(stream), self._writing(tensors):
            arena = resident.arena(stream, launches.arena_bytes, torch.scratch)
            with gpu.device.current():
                return resident.run(launches, arena, [*map(_address, memories)])

    def _through_copies(self, launches: Launches, tensors: list[Any]) -> Array:
        """The copies of the host's arrays follow the intermediates in the arena."""
        resident, count = self._resident(0), self.plan.input_count
        gpu, device = resident.gpu, resident.gpu.device
        arrays = {
            i: to_array(x)
            for i, x in enumerate(tensors)
            if x is not None and type(x) is not DeviceArray
        }
        lengths = [launches.arena_bytes, *(array.nbytes for array in arrays.values())]
        *starts, total = itertools.accumulate(map(aligned, lengths))
        with (
            _mirrored(tensors, gpu, DEFAULT_STREAM) as memories,
            gpu.turn(DEFAULT_STREAM),
            self._writing(tensors),
            device.current(),
        ):
            arena = resident.arena(DEFAULT_STREAM, total, gpu.allocate)
            places = {i: arena.memory.data_ptr() + start for i, start in zip(arrays, starts)}
            addresses = [places[i] if i in places else _address(x) for i, x in enumerate(memories)]
            try:
                for i, array in arrays.items():
                    if array.size and i < count:
                        device.upload(places[i], array, DEFAULT_STREAM)
                errors = resident.run(launches, arena, addresses)
                for i, array in arrays.items():
                    if array.size and (i >= count or i in self._written):
                        device.download(array, places[i], DEFAULT_STREAM)
            finally:
                device.synchronize(DEFAULT_STREAM)  # No copy may outlive its array.
        return errors

    def _writing(self, tensors: list[Any]) -> Writing:
        return Writing(tensors[i] for i in self._written)

    def _resident(self, ordinal: int) -> _Resident:
        refuse_forked()
        with self._loading:
            if ordinal not in self._residents:
                gpu = shared_gpu(self.binaries.open(ordinal))
                self._residents[ordinal] = _Resident(self.plan, self.binaries, gpu)
            return self._residents[ordinal]

    def _prepare(self, sized: SizedPlan) -> Launches:
        self.plan.code.check_sizes(sized.sizes)
        return Launches(self.plan, sized)


@contextlib.contextmanager
def _mirrored(tensors: list[Any], gpu: Gpu, stream: int) -> Iterator[list[Any]]:
    """`tensors`, with each `DeviceArray` replaced by its mirror on `gpu`."""
    with contextlib.ExitStack() as stack:
        memories = [*tensors]
        for i, x in enumerate(tensors):
            if type(x) is DeviceArray:
                mirror = x.mirror(gpu, functools.partial(Mirror, gpu, x.nbytes))
                memories[i] = stack.enter_context(mirror.used_by(stream))
        yield memories


def _address(memory: Memory | None) -> int:
    return 0 if memory is None else memory.data_ptr()


class _Resident:
    """A plan's kernels, weights and graphs on one GPU, for as long as this object lives."""

    def __init__(self, plan: Plan[GpuCode], binaries: Binaries, gpu: Gpu) -> None:
        self.gpu, device = gpu, gpu.device
        self._error_bytes = len(plan.error_slots) * ERROR_SLOT_BYTES
        self._errors: dict[int, Array] = {}  # Pinned memory for each stream.
        self._replayers: weakref.WeakKeyDictionary[Arena, Replayer] = weakref.WeakKeyDictionary()
        self._held = held = contextlib.ExitStack()
        gpu.after(self, functools.partial(_release, gpu, self._replayers, held))
        functions, handles = plan.code.functions, {}
        with device.current():
            for function, image in zip(functions, binaries.images(functions)):
                held.callback(device.unload, module := device.load(image))
                handles[function.name] = device.find(module, function)
            self._weights = device.allocate(max(sum(aligned(x.data.size) for x in plan.weights), 1))
            held.callback(device.free, self._weights)
            with plan.unchanged():
                for piece in plan.weights:
                    if piece.data.size:
                        device.upload(self._weights + piece.offset, piece.data, DEFAULT_STREAM)
                device.synchronize(DEFAULT_STREAM)  # Torch's streams do not wait for this one.
        self._kernels = Kernels(gpu, handles)

    def arena(self, stream: int, size: int, allocate: Callable[[int], Memory]) -> Arena:
        return self.gpu.arena(stream, size, allocate, owner=self._held)

    def run(self, launches: Launches, arena: Arena, tensors: Sequence[int]) -> Array:
        """Queue a call, in its stream's turn. If it has error slots, wait and return them."""
        if (replayer := self._replayers.get(arena)) is None:
            replayer = Replayer(self._kernels, arena.stream, self._pinned_errors(arena.stream))
            self._replayers[arena] = replayer
        replayer.queue(launches, self._regions(arena.memory, tensors))
        if not self._error_bytes:
            return _NO_ERRORS
        self.gpu.device.synchronize(arena.stream)
        return replayer.errors.copy()

    def is_capturing(self, stream: int) -> bool:
        if stream == DEFAULT_STREAM:  # It cannot be captured.
            return False
        with self.gpu.device.current():
            return self.gpu.device.is_capturing(stream)

    def record(
        self, launches: Launches, arena: Memory, tensors: Sequence[int], stream: int
    ) -> None:
        """Add a call to the graph that `stream` is capturing, in which no graph can be replayed."""
        if self._error_bytes:
            raise Error(
                "This model checks its indices, and reads the result after each call, so it cannot "
                "be captured. Call it outside torch.cuda.graph: it replays a graph of its own."
            )
        with self.gpu.device.current():
            self._kernels.launch(Call(launches, self._regions(arena, tensors)), stream)

    def _regions(self, arena: Memory, tensors: Sequence[int]) -> list[int]:
        return [0, self._weights, arena.data_ptr(), *tensors]

    def _pinned_errors(self, stream: int) -> Array:
        if self._error_bytes and stream not in self._errors:
            address = self.gpu.device.allocate_pinned(self._error_bytes)
            self._held.callback(self.gpu.device.free_pinned, address)
            memory = (ctypes.c_uint8 * self._error_bytes).from_address(address)
            self._errors[stream] = np.ctypeslib.as_array(memory)
        return self._errors.get(stream, _NO_ERRORS)


def _release(
    gpu: Gpu, replayers: weakref.WeakKeyDictionary[Arena, Replayer], held: contextlib.ExitStack
) -> None:
    replayers.clear()
    gpu.drop_arenas(owner=held)
    gpu.device.drain()  # The last call may still be running.
    held.close()
