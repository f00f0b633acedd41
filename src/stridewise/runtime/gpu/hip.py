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
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stridewise.dtypes import Array
from stridewise.errors import Error
from stridewise.runtime.cpu.cores import usable_cpus
from stridewise.runtime.gpu.code import GpuFunction
from stridewise.runtime.llvm.codegen import Accelerator, build_objects
from stridewise.support import cache
from stridewise.support.files import write_scratch
from stridewise.support.processes import ending

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "hipInit": (c_uint,),
    "hipGetLastError": (),
    "hipGetDevice": (POINTER(c_int),),
    "hipSetDevice": (c_int,),
    "hipMalloc": (POINTER(c_void_p), c_size_t),
    "hipFree": (c_void_p,),
    "hipMemcpyHtoDAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "hipMemcpyDtoHAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "hipModuleLoadData": (POINTER(c_void_p), c_void_p),
    "hipModuleUnload": (c_void_p,),
    "hipModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "hipModuleLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "hipStreamSynchronize": (c_void_p,),
    "hipDeviceSynchronize": (),
}
"""The parameters of the functions used. Each returns a `hipError_t`."""
_ADVICE = {
    "hipInit": ' No AMD GPU can be used. Compile with target="cpu".',
    "hipModuleLoadData": ' Code runs only on the chip that it is for, as in "amdgpu:gfx942".',
    "hipMalloc": " torch.cuda.empty_cache() frees what torch holds in reserve.",
}
_LINKERS = ("ld.lld", *(f"ld.lld-{version}" for version in range(30, 16, -1)))


@dataclass(frozen=True)
class CodeObjects:
    machine: Accelerator
    is_for_rocm = True

    def open(self, ordinal: int) -> HipDevice:
        return HipDevice(_runtime(), ordinal)

    def images(self, functions: Sequence[GpuFunction]) -> list[bytes]:
        objects = build_objects((function.text for function in functions), self.machine)
        with ThreadPoolExecutor(usable_cpus()) as threads:
            return list(threads.map(link, objects))


class HipDevice:
    def __init__(self, library: ctypes.CDLL, ordinal: int) -> None:
        self._call, self._ordinal = functools.partial(_call, library), ordinal
        self._images: dict[int, bytes] = {}

    def _handle(self, name: str, *arguments: Any) -> int:
        result = c_void_p()
        self._call(name, byref(result), *arguments)
        return result.value or 0

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        previous = c_int()
        self._call("hipGetDevice", byref(previous))
        self._call("hipSetDevice", self._ordinal)
        try:
            yield
        finally:
            self._call("hipSetDevice", previous)

    def allocate(self, size: int) -> int:
        return self._handle("hipMalloc", size)

    def free(self, address: int) -> None:
        self._call("hipFree", address)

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

    def launch(
        self, handle: int, function: GpuFunction, groups: int, arguments: int, stream: int
    ) -> None:
        shape = groups, 1, 1, function.threads, 1, 1
        # The code object declares its LDS itself, so the launch adds none.
        self._call("hipModuleLaunchKernel", handle, *shape, 0, stream, arguments, None)

    def synchronize(self, stream: int) -> None:
        self._call("hipStreamSynchronize", stream)

    def drain(self) -> None:
        self._call("hipDeviceSynchronize")


def _call(library: ctypes.CDLL, name: str, *arguments: Any) -> None:
    if status := getattr(library, name)(*arguments):
        library.hipGetLastError()  # Clears it, or torch's next call would be blamed.
        reason = library.hipGetErrorName(status).decode()
        raise Error(f"{name} failed with {reason}.{_ADVICE.get(name, '')}")


@functools.cache
def _runtime() -> ctypes.CDLL:
    for path in _libraries():
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(path)
            break
    else:
        raise Error(
            'The model was compiled for "amdgpu", but ROCm\'s libamdhip64.so was not found. '
            'Set ROCM_PATH, or compile with target="cpu".'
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
