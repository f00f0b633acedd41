"""NVIDIA's driver API, through `cuda-bindings`. It shares torch's context, and so its memory."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.dtypes import Array
from stridewise.errors import Error
from stridewise.runtime.gpu.code import GpuFunction
from stridewise.runtime.gpu.driver import Launch

_DEFAULT_SHARED_BYTES = 48 << 10
_LEGACY_STREAM = 1
"""The stream that torch calls 0. The bindings can be set to read 0 as a per-thread stream."""
_ADVICE = {
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": " Install the driver of CUDA 12.4 or later.",
    "CUDA_ERROR_NO_DEVICE": ' No NVIDIA GPU is visible. Compile or load with target="cpu".',
    "CUDA_ERROR_OUT_OF_MEMORY": " torch.cuda.empty_cache() frees what torch holds in reserve.",
    "CUDA_ERROR_NOT_INITIALIZED": ' CUDA does not survive a fork: start workers with "spawn".',
    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": " Call the model once before you capture it.",
}


@dataclass(frozen=True)
class Ptx:
    chip: str
    is_for_rocm = False

    def open(self, ordinal: int) -> CudaDevice:
        device = _open(ordinal)
        # PTX runs on later chips too.
        if device.capability < int(self.chip.removeprefix("sm_")):
            raise Error(
                f"The model was compiled for {self.chip}, but GPU {ordinal} is only "
                f'sm_{device.capability}. target="cuda" runs on sm_80 and later.'
            )
        return device

    def images(self, functions: Sequence[GpuFunction]) -> list[bytes]:
        return [function.binary + b"\0" for function in functions]


class CudaDevice:
    most_patches = math.inf

    def __init__(self, api: Any, ordinal: int) -> None:
        self._api = api
        device = self._call("cuDeviceGet", ordinal)
        names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
        major, minor = (
            self._call("cuDeviceGetAttribute", getattr(api.CUdevice_attribute, name), device)
            for name in names
        )
        self.capability = 10 * major + minor
        self._context = self._call("cuDevicePrimaryCtxRetain", device)

    def _call(self, name: str, *arguments: Any) -> int:
        return _result(name, getattr(self._api, name)(*arguments))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    def allocate(self, size: int) -> int:
        return self._call("cuMemAlloc", size)

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def allocate_pinned(self, size: int) -> int:
        return self._call("cuMemHostAlloc", size, 0)

    def free_pinned(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def upload(self, address: int, array: Array, stream: int) -> None:
        self._call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, _named(stream))

    def download(self, array: Array, address: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, _named(stream))

    def load(self, image: bytes) -> int:
        return self._call("cuModuleLoadData", image)

    def unload(self, module: int) -> None:
        self._call("cuModuleUnload", module)

    def find(self, module: int, function: GpuFunction) -> int:
        handle = self._call("cuModuleGetFunction", module, function.name.encode())
        if function.shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = self._api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", handle, limit, function.shared_bytes)
        return handle

    def launch(self, launch: Launch, stream: int) -> None:
        handle, function, groups, arguments = launch
        shape = groups, 1, 1, function.threads, 1, 1, function.shared_bytes
        self._call("cuLaunchKernel", handle, *shape, _named(stream), arguments, 0)

    def is_capturing(self, stream: int) -> bool:
        return self._call("cuStreamIsCapturing", _named(stream)) != 0

    def synchronize(self, stream: int) -> None:
        self._call("cuStreamSynchronize", _named(stream))

    def drain(self) -> None:
        self._call("cuCtxSynchronize")

    def create_graph(self) -> int:
        return self._call("cuGraphCreate", 0)

    def add_launch(self, graph: int, after: Sequence[int], launch: Launch) -> int:
        return self._add("cuGraphAddKernelNode", graph, after, self._parameters(launch))

    def add_download(self, graph: int, after: Sequence[int], pinned: Array, address: int) -> int:
        copy, kinds = self._api.CUDA_MEMCPY3D(), self._api.CUmemorytype
        copy.srcMemoryType, copy.srcDevice = kinds.CU_MEMORYTYPE_DEVICE, address
        copy.dstMemoryType, copy.dstHost = kinds.CU_MEMORYTYPE_HOST, pinned.ctypes.data
        copy.WidthInBytes = copy.srcPitch = copy.dstPitch = pinned.nbytes
        copy.Height = copy.srcHeight = copy.dstHeight = copy.Depth = 1
        return self._add("cuGraphAddMemcpyNode", graph, after, copy, self._context)

    def _add(self, name: str, graph: int, after: Sequence[int], *what: Any) -> int:
        return self._call(name, graph, [*map(self._api.CUgraphNode, after)], len(after), *what)

    def _parameters(self, launch: Launch) -> Any:
        node = self._api.CUDA_KERNEL_NODE_PARAMS()
        node.func, function, node.gridDimX, node.kernelParams = launch
        node.blockDimX, node.sharedMemBytes = function.threads, function.shared_bytes
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        return node

    def instantiate(self, graph: int) -> int:
        return self._call("cuGraphInstantiate", graph, 0)

    def patch(self, executable: int, node: int, launch: Launch) -> None:
        self._call("cuGraphExecKernelNodeSetParams", executable, node, self._parameters(launch))

    def replay(self, executable: int, stream: int) -> None:
        self._call("cuGraphLaunch", executable, _named(stream))

    def destroy_executable(self, executable: int) -> None:
        self._call("cuGraphExecDestroy", executable)

    def destroy_graph(self, graph: int) -> None:
        self._call("cuGraphDestroy", graph)


def _named(stream: int) -> int:
    return stream or _LEGACY_STREAM


def _result(name: str, returned: tuple[Any, ...]) -> int:
    """The bindings return a status, and then what the C function writes through a pointer."""
    if status := returned[0]:
        raise Error(f"{name} failed with {status.name}.{_ADVICE.get(status.name, '')}")
    return int(returned[-1])


@functools.cache
def _open(ordinal: int) -> CudaDevice:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Error(
            'Running a model for "cuda" needs NVIDIA\'s bindings. '
            "Install the extra: stridewise[cuda], or stridewise[cuda12] with a driver for CUDA 12."
        ) from None
    try:
        started = driver.cuInit(0)
    except RuntimeError as error:  # The bindings could not load the driver's library.
        raise Error(
            'The model was compiled for "cuda", but this machine has no NVIDIA driver. '
            'To run it here, compile or load it with target="cpu".'
        ) from error
    _result("cuInit", started)
    return CudaDevice(driver, ordinal)
