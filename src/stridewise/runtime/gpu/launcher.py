"""Running a plan on an NVIDIA or AMD GPU: one launch for each step, all on one stream."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from stridewise.coords import Var
from stridewise.dtypes import Array, DType
from stridewise.errors import Error, InputError
from stridewise.runtime.allocation import aligned
from stridewise.runtime.gpu.code import GpuCode, GpuFunction
from stridewise.runtime.gpu.tensors import TorchOnGpu
from stridewise.runtime.plan import ERROR_SLOT_BYTES, Plan
from stridewise.runtime.sizing import PlanRunner, SizedPlan
from stridewise.runtime.tensors import Framework, to_array

_DEFAULT_STREAM = 0
_driver_owner: int | None = None
"""The process that first used a GPU. The drivers do not survive a fork."""


class Device(Protocol):
    """One GPU, through its vendor's driver. Handles and device addresses are plain integers.

    Every other method must be called within `current`, and raises `Error` on failure.
    Copies and launches only join a stream's queue, of which 0 is the default one.
    """

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Make this the calling thread's GPU, and afterwards restore the one that was."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def upload(self, address: int, array: Array, stream: int) -> None: ...

    def download(self, array: Array, address: int, stream: int) -> None: ...

    def load(self, image: bytes) -> int: ...

    def unload(self, module: int) -> None: ...

    def find(self, module: int, function: GpuFunction) -> int: ...

    def launch(
        self, handle: int, function: GpuFunction, groups: int, arguments: int, stream: int
    ) -> None:
        """`arguments` is the address of an array of the addresses of the kernel's arguments."""

    def synchronize(self, stream: int) -> None: ...

    def drain(self) -> None:
        """Wait for all streams."""


class Binaries(Protocol):
    """A plan's kernels in the form that a vendor's driver loads."""

    @property
    def is_for_rocm(self) -> bool: ...

    def open(self, ordinal: int) -> Device:
        """That GPU, or an `Error` that says what this machine lacks to run the code."""

    def images(self, functions: Sequence[GpuFunction]) -> list[bytes]:
        """What `Device.load` takes, for each function."""


class _Launches(NamedTuple):
    """The launches of a call at one set of sizes."""

    regions: Array
    offsets: Array
    """Each argument of each launch is one of these, plus the address of its region."""
    kernels: tuple[tuple[GpuFunction, int, int], ...]
    """Each with its number of workgroups, and the position of its first argument."""
    arena_bytes: int
    outputs: tuple[tuple[tuple[int, ...], DType], ...]


class Launcher(PlanRunner[GpuCode, _Launches]):
    takes_gpu_tensors = True

    def __init__(self, plan: Plan[GpuCode], binaries: Binaries) -> None:
        super().__init__(plan)
        self.binaries = binaries
        self._residents: dict[int, _Resident] = {}
        self._loading = threading.Lock()

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        launches = self.prepared(sizes)
        outputs = [framework.empty(shape, dtype) for shape, dtype in launches.outputs]
        if isinstance(framework, TorchOnGpu):
            errors = self._in_place(launches, [*inputs, *outputs], framework)
        else:
            errors = self._through_copies(launches, [*map(to_array, (*inputs, *outputs))])
        self.plan.check_errors(errors, sizes)
        return outputs

    def _in_place(self, launches: _Launches, tensors: Sequence[Any], torch: TorchOnGpu) -> Array:
        """Queue the kernels behind torch's own. Only an assertion makes the call wait for them."""
        if torch.is_rocm != self.binaries.is_for_rocm:
            vendor, target = ("an AMD", "amdgpu") if torch.is_rocm else ("an NVIDIA", "cuda")
            raise InputError(
                f"The arguments are on {vendor} GPU, but the model was compiled for "
                f'{self.plan.code.chip}. Compile with target="{target}".'
            )
        resident, stream = self._resident(torch.ordinal), torch.stream
        # Torch hands this memory out again only to work that is later in the same stream.
        arena = torch.scratch(launches.arena_bytes)
        with resident.device.current():
            errors = resident.run(launches, [x.data_ptr() for x in (arena, *tensors)], stream)
            if errors.size:
                resident.device.synchronize(stream)
        return errors

    def _through_copies(self, launches: _Launches, arrays: Sequence[Array]) -> Array:
        resident, count = self._resident(0), self.plan.input_count
        lengths = [launches.arena_bytes, *(array.nbytes for array in arrays)]
        *starts, total = itertools.accumulate(map(aligned, lengths), initial=0)
        device = resident.device
        with device.current(), resident.workspace(total) as base:
            arena, *places = (base + start for start in starts)
            for array, place in zip(arrays[:count], places):
                if array.size:
                    device.upload(place, array, _DEFAULT_STREAM)
            errors = resident.run(launches, [arena, *places], _DEFAULT_STREAM)
            for array, place in zip(arrays[count:], places[count:]):
                if array.size:
                    device.download(array, place, _DEFAULT_STREAM)
        return errors

    def _resident(self, ordinal: int) -> _Resident:
        global _driver_owner
        if _driver_owner not in (None, os.getpid()):
            raise Error(
                "A GPU cannot be used after a fork from a process that has used one. "
                'Start workers with the "spawn" method.'
            )
        with self._loading:
            if ordinal not in self._residents:
                device = self.binaries.open(ordinal)
                _driver_owner = os.getpid()
                self._residents[ordinal] = _Resident(self.plan, self.binaries, device)
            return self._residents[ordinal]

    def _prepare(self, sized: SizedPlan) -> _Launches:
        self.plan.code.check_sizes(sized.sizes)
        functions = {x.name: x for x in self.plan.code.functions}
        words: list[tuple[int, int]] = []
        kernels = []
        for step, arguments in zip(self.plan.steps, sized.arguments):
            if (groups := sized.value(step.work[0])) > 0:
                kernels.append((functions[step.function], groups, len(words)))
                words += arguments
        regions, offsets = np.array(words, np.int64).reshape(-1, 2).T
        return _Launches(regions, offsets, tuple(kernels), sized.arena_bytes, sized.outputs)


class _Resident:
    """A plan's kernels and weights on one GPU. They stay there for as long as this object lives."""

    def __init__(self, plan: Plan[GpuCode], binaries: Binaries, device: Device) -> None:
        self.device, self._plan = device, plan
        self._handles: dict[str, int] = {}
        self._idle: list[tuple[int, int]] = []  # The address and size of each unused workspace.
        self._blocks: list[int] = []
        modules: list[int] = []
        functions = plan.code.functions
        release = weakref.finalize(self, _release, device, modules, self._blocks)
        release.atexit = False
        with device.current():
            for function, image in zip(functions, binaries.images(functions)):
                modules.append(device.load(image))
                self._handles[function.name] = device.find(modules[-1], function)
            self._weights = self._allocate(sum(aligned(x.data.size) for x in plan.weights))
            for piece in plan.weights:
                if piece.data.size:
                    device.upload(self._weights + piece.offset, piece.data, _DEFAULT_STREAM)
            device.synchronize(_DEFAULT_STREAM)  # Torch's streams do not wait for this one.

    def _allocate(self, size: int) -> int:
        address = self.device.allocate(max(size, 1))
        self._blocks.append(address)
        return address

    @contextlib.contextmanager
    def workspace(self, size: int) -> Iterator[int]:
        """Memory for one call's work on the default stream, which is finished on leaving."""
        try:
            address, length = self._idle.pop()
        except IndexError:
            address, length = self._allocate(size), size
        if length < size:
            self._blocks.remove(address)
            self.device.free(address)
            address, length = self._allocate(size), size
        try:
            yield address
        finally:
            self.device.synchronize(_DEFAULT_STREAM)
            self._idle.append((address, length))

    def run(self, launches: _Launches, addresses: Sequence[int], stream: int) -> Array:
        """Queue a call, given the arena and the tensors. Returns where its error slots land."""
        values = (
            np.array([0, self._weights, *addresses], np.int64)[launches.regions] + launches.offsets
        )
        pointers = values.ctypes.data + 8 * np.arange(values.size, dtype=np.int64)
        table, launch = pointers.ctypes.data, self.device.launch
        for function, groups, first in launches.kernels:
            launch(self._handles[function.name], function, groups, table + 8 * first, stream)
        errors = np.empty(len(self._plan.error_slots) * ERROR_SLOT_BYTES, np.uint8)
        if errors.size:
            self.device.download(errors, addresses[0], stream)
        return errors


def _release(device: Device, modules: list[int], blocks: list[int]) -> None:
    if _driver_owner != os.getpid():
        return
    with contextlib.suppress(Error), device.current():
        device.drain()  # The last call may still be running.
        for module in modules:
            device.unload(module)
        for address in blocks:
            device.free(address)
