"""AMD's HIP runtime, through ctypes, and the linker that makes object code into what it loads."""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stridewise.dtypes import Array
from stridewise.errors import Error
from stridewise.runtime.cpu.cores import usable_cpus
from stridewise.runtime.gpu.code import GpuFunction
from stridewise.runtime.gpu.driver import Launch
from stridewise.runtime.gpu.installed import installed_chips
from stridewise.support import cache
from stridewise.support.files import write_scratch
from stridewise.support.processes import ending


class KernelNode(ctypes.Structure):
    """`hipKernelNodeParams`. Unlike CUDA's, its fields are in alphabetical order."""

    _fields_ = (
        ("blockDim", c_uint * 3),
        ("extra", c_void_p),
        ("func", c_void_p),
        ("gridDim", c_uint * 3),
        ("kernelParams", c_void_p),
        ("sharedMemBytes", c_uint),
    )


_NEW_NODE = POINTER(c_void_p), c_void_p, POINTER(c_void_p), c_size_t
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "hipInit": (c_uint,),
    "hipRuntimeGetVersion": (POINTER(c_int),),
    "hipGetLastError": (),
    "hipGetDevice": (POINTER(c_int),),
    "hipSetDevice": (c_int,),
    "hipMalloc": (POINTER(c_void_p), c_size_t),
    "hipFree": (c_void_p,),
    "hipHostMalloc": (POINTER(c_void_p), c_size_t, c_uint),
    "hipHostFree": (c_void_p,),
    "hipMemcpyHtoDAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "hipMemcpyDtoHAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "hipModuleLoadData": (POINTER(c_void_p), c_void_p),
    "hipModuleUnload": (c_void_p,),
    "hipModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "hipStreamSynchronize": (c_void_p,),
    "hipStreamIsCapturing": (c_void_p, POINTER(c_int)),
    "hipDeviceSynchronize": (),
    "hipGraphCreate": (POINTER(c_void_p), c_uint),
    "hipGraphAddKernelNode": (*_NEW_NODE, POINTER(KernelNode)),
    "hipGraphAddMemcpyNode1D": (*_NEW_NODE, c_void_p, c_void_p, c_size_t, c_int),
    "hipGraphInstantiateWithFlags": (POINTER(c_void_p), c_void_p, c_ulonglong),
    "hipGraphExecKernelNodeSetParams": (c_void_p, c_void_p, POINTER(KernelNode)),
    "hipGraphLaunch": (c_void_p, c_void_p),
    "hipGraphExecDestroy": (c_void_p,),
    "hipGraphDestroy": (c_void_p,),
}
"""The parameters of the functions used. Each returns a `hipError_t`."""
_ADVICE = {
    "hipInit": ' No AMD GPU can be used. Compile or load with target="cpu".',
    "hipModuleLoadData": ' Code runs only on the chip that it is for, as in "amdgpu:gfx942".',
    "hipErrorOutOfMemory": " torch.cuda.empty_cache() frees what torch holds in reserve.",
    "hipErrorStreamCaptureUnsupported": " Call the model once before you capture it.",
}
"""By the error, or else by the function."""
_DEVICE_TO_HOST = 2
_FIRST_WITH_GRAPHS = 60_200_000
"""Before ROCm 6.2, a replay could miss a patch, and a graph was freed even while it ran."""
MOST_PATCHES = 4096
"""Each patch takes device memory for the arguments, which comes back only with the graph's."""
_LINKERS = ("ld.lld", *(f"ld.lld-{version}" for version in range(30, 16, -1)))


@dataclass(frozen=True)
class CodeObjects:
    chip: str
    is_for_rocm = True

    def open(self, ordinal: int) -> HipDevice:
        if (chips := installed_chips("amdgpu")) and self.chip not in chips:
            raise Error(
                f"The model was compiled for {self.chip}, but this machine's AMD GPU is "
                f"{', '.join(dict.fromkeys(chips))}, and code runs only on the chip that it is "
                'for. Compile or load it with target="amdgpu".'
            )
        return _open(_runtime(), ordinal)

    def images(self, functions: Sequence[GpuFunction]) -> list[bytes]:
        with ThreadPoolExecutor(usable_cpus()) as threads:
            return list(threads.map(link, (function.binary for function in functions)))


class HipDevice:
    def __init__(self, library: ctypes.CDLL, ordinal: int) -> None:
        self._call, self._ordinal = functools.partial(_call, library), ordinal
        self._images: dict[int, bytes] = {}
        has_graphs = self._number("hipRuntimeGetVersion") >= _FIRST_WITH_GRAPHS
        self.most_patches = MOST_PATCHES if has_graphs else 0

    def _number(self, name: str, *arguments: Any) -> int:
        result = c_int()
        self._call(name, *arguments, byref(result))
        return result.value

    def _handle(self, name: str, *arguments: Any) -> int:
        result = c_void_p()
        self._call(name, byref(result), *arguments)
        return result.value or 0

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        previous = self._number("hipGetDevice")
        self._call("hipSetDevice", self._ordinal)
        try:
            yield
        finally:
            self._call("hipSetDevice", previous)

    def allocate(self, size: int) -> int:
        return self._handle("hipMalloc", size)

    def free(self, address: int) -> None:
        self._call("hipFree", address)

    def allocate_pinned(self, size: int) -> int:
        return self._handle("hipHostMalloc", size, 0)

    def free_pinned(self, address: int) -> None:
        self._call("hipHostFree", address)

    def upload(self, address: int, array: Array, stream: int) -> None:
        self._call("hipMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)

    def download(self, array: Array, address: int, stream: int) -> None:
        self._call("hipMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)

    def load(self, image: bytes) -> int:
        module = self._handle("hipModuleLoadData", image)
        self._images[module] = image  # The runtime does not promise to have copied it.
        return module

    def unload(self, module: int) -> None:
        self._call("hipModuleUnload", module)
        del self._images[module]

    def find(self, module: int, function: GpuFunction) -> int:
        return self._handle("hipModuleGetFunction", module, function.name.encode())

    def launch(self, launch: Launch, stream: int) -> None:
        handle, function, groups, arguments = launch
        shape = groups, 1, 1, function.threads, 1, 1
        # The code object declares its LDS itself, so the launch adds none.
        self._call("hipModuleLaunchKernel", handle, *shape, 0, stream, arguments, None)

    def is_capturing(self, stream: int) -> bool:
        return self._number("hipStreamIsCapturing", stream) != 0

    def synchronize(self, stream: int) -> None:
        self._call("hipStreamSynchronize", stream)

    def drain(self) -> None:
        self._call("hipDeviceSynchronize")

    def create_graph(self) -> int:
        return self._handle("hipGraphCreate", 0)

    def add_launch(self, graph: int, after: Sequence[int], launch: Launch) -> int:
        return self._add("hipGraphAddKernelNode", graph, after, _parameters(launch))

    def add_download(self, graph: int, after: Sequence[int], pinned: Array, address: int) -> int:
        copy = pinned.ctypes.data, address, pinned.nbytes, _DEVICE_TO_HOST
        return self._add("hipGraphAddMemcpyNode1D", graph, after, *copy)

    def _add(self, name: str, graph: int, after: Sequence[int], *what: Any) -> int:
        nodes = (c_void_p * len(after))(*after) if after else None
        return self._handle(name, graph, nodes, len(after), *what)

    def instantiate(self, graph: int) -> int:
        return self._handle("hipGraphInstantiateWithFlags", graph, 0)

    def patch(self, executable: int, node: int, launch: Launch) -> None:
        self._call("hipGraphExecKernelNodeSetParams", executable, node, _parameters(launch))

    def replay(self, executable: int, stream: int) -> None:
        self._call("hipGraphLaunch", executable, stream)

    def destroy_executable(self, executable: int) -> None:
        self._call("hipGraphExecDestroy", executable)

    def destroy_graph(self, graph: int) -> None:
        self._call("hipGraphDestroy", graph)


_open = functools.cache(HipDevice)


def _parameters(launch: Launch) -> KernelNode:
    handle, function, groups, arguments = launch
    return KernelNode((function.threads, 1, 1), None, handle, (groups, 1, 1), arguments, 0)


def _call(library: ctypes.CDLL, name: str, *arguments: Any) -> None:
    if status := getattr(library, name)(*arguments):
        library.hipGetLastError()  # Clears it, or torch's next call would be blamed.
        reason = library.hipGetErrorName(status).decode()
        advice = _ADVICE.get(reason) or _ADVICE.get(name, "")
        raise Error(f"{name} failed with {reason}.{advice}")


@functools.cache
def _runtime() -> ctypes.CDLL:
    for path in _libraries():
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(path)
            break
    else:
        raise Error(
            'The model was compiled for "amdgpu", but ROCm\'s libamdhip64.so was not found. '
            'Set ROCM_PATH, or compile or load it with target="cpu".'
        )
    for name, parameters in SIGNATURES.items():
        getattr(library, name).argtypes = parameters
    library.hipGetErrorName.argtypes, library.hipGetErrorName.restype = (c_int,), c_char_p
    _call(library, "hipInit", 0)
    return library


def _libraries() -> Iterator[str]:
    """Prefer the library that torch has loaded: another would not know its streams or memory."""
    with contextlib.suppress(OSError):
        yield from re.findall(r"/.*/libamdhip64[.\w-]*$", Path("/proc/self/maps").read_text(), re.M)
    for root in _installations():
        yield from map(str, sorted(root.glob("lib/libamdhip64.so*")))
    yield ctypes.util.find_library("amdhip64") or "libamdhip64.so"


def _installations() -> Iterator[Path]:
    if chosen := os.environ.get("ROCM_PATH"):
        yield Path(chosen)
    if wheel := find_spec("_rocm_sdk_core"):
        yield from map(Path, wheel.submodule_search_locations or ())
    yield Path("/opt/rocm")


def link(code: bytes) -> bytes:
    """Link object code into the shared library that ROCm loads."""
    key = "code object", code
    if (linked := cache.read(key)) is not None:
        return linked
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        write_scratch(source, code)
        command = [_linker(), "-shared", "--no-undefined", str(source), "-o", str(result)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            how = ending(done.returncode, done.stderr[-2000:])
            raise Error(f"{command[0]} could not link the generated code. It {how}")
        linked = result.read_bytes()
    cache.write(key, linked)
    return linked


def _linker() -> str:
    places = ("llvm/bin/ld.lld", "lib/llvm/bin/ld.lld")
    shipped = [str(root / place) for root in _installations() for place in places]
    if found := next(filter(None, map(shutil.which, (*shipped, *_LINKERS))), None):
        return found
    raise Error(
        'Running a model for "amdgpu" needs ld.lld, which comes with ROCm. '
        "Set ROCM_PATH, or put it on the PATH."
    )
