"""Running a plan on an NVIDIA or AMD GPU: one launch for each step, all on one stream."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stridewise.coords import Var, evaluate
from stridewise.coords.arrays import concrete
from stridewise.dtypes import Array, DType
from stridewise.errors import Error, InputError
from stridewise.runtime.allocation import aligned
from stridewise.runtime.gpu.device import Code, Device
from stridewise.runtime.gpu.plan import CACHED_SHAPES, Function, GpuRunner, Plan
from stridewise.runtime.gpu.tensors import TorchOnGpu
from stridewise.runtime.plan import NOWHERE
from stridewise.runtime.tensors import Framework, to_array

_DEFAULT_STREAM = 0
_driver_owner: int | None = None
"""The process that first used a GPU. The drivers do not survive a fork."""


class _Sized(NamedTuple):
    """A plan with numbers in the place of its size symbols."""

    regions: Array
    offsets: Array
    """Each argument of each launch is one of these, plus the address of its region."""
    launches: tuple[tuple[Function, int, int], ...]
    """With the number of workgroups, and the position of the first argument."""
    arena_bytes: int
    outputs: tuple[tuple[tuple[int, ...], DType], ...]


class Launcher(GpuRunner):
    takes_gpu_tensors = True

    def __init__(self, plan: Plan, code: Code) -> None:
        super().__init__(plan)
        self.code = code
        self._sized: dict[tuple[Any, ...], _Sized] = {}
        self._residents: dict[int, _Resident] = {}
        self._loading = threading.Lock()

    def __call__(
        self, inputs: Sequence[Any], sizes: Mapping[Var, int], framework: Framework, threads: int
    ) -> list[Any]:
        key = tuple(sizes.items())
        sized = self._sized.get(key) or self._size(key)
        outputs = [framework.empty(shape, dtype) for shape, dtype in sized.outputs]
        if isinstance(framework, TorchOnGpu):
            found = self._in_place(sized, [*inputs, *outputs], framework)
        else:
            found = self._through_copies(sized, [*map(to_array, (*inputs, *outputs))])
        self.plan.check(found, sizes)
        return outputs

    def _in_place(self, sized: _Sized, tensors: Sequence[Any], torch: TorchOnGpu) -> list[Array]:
        """Queue the kernels behind torch's own. Only an assertion makes the call wait for them."""
        if torch.is_rocm != self.code.is_for_rocm:
            vendor, target = ("an AMD", "amdgpu") if torch.is_rocm else ("an NVIDIA", "cuda")
            raise InputError(
                f"The arguments are on {vendor} GPU, but the model was compiled for "
                f'{self.plan.chip}. Compile with target="{target}".'
            )
        resident, stream = self._resident(torch.ordinal), torch.stream
        # Torch hands this memory out again only to work that is later in the same stream.
        arena = torch.scratch(sized.arena_bytes)
        with resident.device.current():
            found = resident.run(sized, [x.data_ptr() for x in (arena, *tensors)], stream)
            if found:
                resident.device.synchronize(stream)
        return found

    def _through_copies(self, sized: _Sized, arrays: Sequence[Array]) -> list[Array]:
        resident, count = self._resident(0), self.plan.input_count
        lengths = [sized.arena_bytes, *(array.nbytes for array in arrays)]
        *starts, total = itertools.accumulate(map(aligned, lengths), initial=0)
        device = resident.device
        with device.current(), resident.workspace(total) as base:
            arena, *places = (base + start for start in starts)
            for array, place in zip(arrays[:count], places):
                if array.size:
                    device.upload(place, array, _DEFAULT_STREAM)
            found = resident.run(sized, [arena, *places], _DEFAULT_STREAM)
            for array, place in zip(arrays[count:], places[count:]):
                if array.size:
                    device.download(array, place, _DEFAULT_STREAM)
        return found

    def _resident(self, ordinal: int) -> _Resident:
        global _driver_owner
        if _driver_owner not in (None, os.getpid()):
            raise Error(
                "A GPU cannot be used after a fork from a process that has used one. "
                'Start workers with the "spawn" method.'
            )
        with self._loading:
            if ordinal not in self._residents:
                device = self.code.open(ordinal)
                _driver_owner = os.getpid()
                self._residents[ordinal] = _Resident(self.plan, self.code, device)
            return self._residents[ordinal]

    def _size(self, key: tuple[tuple[Var, int], ...]) -> _Sized:
        sizes = dict(key)
        self.plan.check_sizes(sizes)
        words: list[tuple[int, int]] = []
        launches = []
        for function, arguments, groups in self.plan.steps:
            if (count := evaluate(groups, sizes)) > 0:
                launches.append((function, count, len(words)))
                words += [(span.region, evaluate(span.offset, sizes)) for span in arguments]
                words += [(NOWHERE, sizes[symbol]) for symbol in function.symbols]
        regions, offsets = np.array(words, np.int64).reshape(-1, 2).T
        outputs = tuple((concrete(shape, sizes), dtype) for dtype, shape in self.plan.outputs)
        arena_bytes = evaluate(self.plan.arena_bytes, sizes)
        if len(self._sized) >= CACHED_SHAPES:
            self._sized.clear()
        sized = self._sized[key] = _Sized(regions, offsets, tuple(launches), arena_bytes, outputs)
        return sized


class _Resident:
    """A plan's kernels and weights on one GPU. They stay there for as long as this object lives."""

    def __init__(self, plan: Plan, code: Code, device: Device) -> None:
        self.device, self._plan = device, plan
        self._handles: dict[str, int] = {}
        self._idle: list[tuple[int, int]] = []  # The address and size of each unused workspace.
        self._blocks: list[int] = []
        modules: list[int] = []
        release = weakref.finalize(self, _release, device, modules, self._blocks)
        release.atexit = False
        with device.current():
            for function, image in zip(plan.functions, code.images(plan.functions)):
                modules.append(device.load(image))
                self._handles[function.name] = device.find(modules[-1], function)
            self._weights = self._allocate(plan.weights.size)
            if plan.weights.size:
                device.upload(self._weights, plan.weights, _DEFAULT_STREAM)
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

    def run(self, sized: _Sized, addresses: Sequence[int], stream: int) -> list[Array]:
        """Queue a call, given the arena and the tensors. Returns where its assertions will land."""
        values = np.array([0, self._weights, *addresses], np.int64)[sized.regions] + sized.offsets
        pointers = values.ctypes.data + 8 * np.arange(values.size, dtype=np.int64)
        table, launch = pointers.ctypes.data, self.device.launch
        for function, groups, first in sized.launches:
            launch(self._handles[function.name], function, groups, table + 8 * first, stream)
        starts = [evaluate(assertion.span.offset, {}) for assertion in self._plan.assertions]
        if not starts:
            return []
        found = np.empty(max(starts) + 8, np.uint8)
        self.device.download(found, addresses[0], stream)
        return [found[start:] for start in starts]


def _release(device: Device, modules: list[int], blocks: list[int]) -> None:
    if _driver_owner != os.getpid():
        return
    with contextlib.suppress(Error), device.current():
        device.drain()  # The last call may still be running.
        for module in modules:
            device.unload(module)
        for address in blocks:
            device.free(address)
