"""Stand-ins for libcuda and libamdhip64: shared libraries whose functions land in Python.

The real `cuda-bindings` and ctypes call them, with the types of the vendors' prototypes. They hold
callers to the documented rules, and run kernels in the emulator. Work on a stream is put off until
that stream is waited for, so a missing wait gives a wrong answer.
"""

import collections
import ctypes
import itertools
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vendors.emulator import Emulator, Kernel, build_library

# The declarations of these functions in ROCm's hip_runtime_api.h.
HIP_HEADER = """
hipError_t hipInit(unsigned int flags);
hipError_t hipGetLastError(void);
const char* hipGetErrorName(hipError_t hip_error);
hipError_t hipGetDevice(int* deviceId);
hipError_t hipSetDevice(int deviceId);
hipError_t hipDeviceSynchronize(void);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipMalloc(void** ptr, size_t size);
hipError_t hipFree(void* ptr);
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t dst, void* src, size_t sizeBytes, hipStream_t stream);
hipError_t hipMemcpyDtoHAsync(void* dst, hipDeviceptr_t src, size_t sizeBytes, hipStream_t stream);
hipError_t hipModuleLoadData(hipModule_t* module, const void* image);
hipError_t hipModuleUnload(hipModule_t module);
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* kname);
hipError_t hipModuleLaunchKernel(hipFunction_t f, unsigned int gridDimX, unsigned int gridDimY,
    unsigned int gridDimZ, unsigned int blockDimX, unsigned int blockDimY, unsigned int blockDimZ,
    unsigned int sharedMemBytes, hipStream_t stream, void** kernelParams, void** extra);
"""
_SCALARS = {
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "CUdeviceptr|cuuint64_t": ctypes.c_uint64,
    r"int|CUdevice|CUresult|CU\w+_attribute|hipError_t": ctypes.c_int,
    r".*\*|CU(context|module|function|stream)|hip(Stream|Deviceptr|Module|Function)_t": (
        ctypes.c_void_p
    ),
}
# The two vendors number these alike.
OUT_OF_MEMORY, NO_DEVICE, INVALID_DEVICE, NO_BINARY_FOR_GPU, UNKNOWN = 2, 100, 101, 209, 999
DEVICES = 2


def prototype(header: str, name: str) -> tuple[Any, ...]:
    """The ctypes of a function's result and parameters."""
    result, formals = re.search(rf"^(\w.*?) (?:CUDAAPI )?{name}\(([^)]*)\);", header, re.M).groups()
    kinds = [re.sub(r"\w+$", "", x.strip()).strip() for x in formals.split(",") if x != "void"]
    return tuple(
        next(ctype for pattern, ctype in _SCALARS.items() if re.fullmatch(pattern, kind))
        for kind in (result, *kinds)
    )


def as_passed(ctype: Any) -> Any:
    """All pointers are passed alike."""
    return ctypes.c_void_p if issubclass(ctype, ctypes._Pointer | ctypes.c_char_p) else ctype


class Status(Exception):
    """A failure that the real driver would report too, through no fault of the caller's."""


def _put(address: int, ctype: Any, value: Any) -> None:
    ctype.from_address(address).value = value


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int] = []
        self.device = self.last_error = 0


class StandIn(ABC):
    """What the two have in common. A subclass adds a method for each function of its library."""

    header: str
    default_stream = 0

    def __init__(self, emulator: Emulator) -> None:
        self.sources: dict[bytes, str] = {}  # The LLVM IR behind each image that has been built.
        self.memory: dict[int, tuple[int, np.ndarray]] = {}  # Each block's device and bytes.
        self.modules: dict[int, tuple[int, Kernel]] = {}
        self.thread = _Thread()
        self._emulator, self._lock = emulator, threading.RLock()
        self._handles = itertools.count(1 << 40, 16)  # They do not fit an int.
        self._callbacks: dict[str, Any] = {}
        self.plug_in(None)

    def plug_in(self, chip: str | None) -> None:
        """Begin a test on a machine with that chip, or with none."""
        self.chip, self.is_initialized = chip, False
        self.streams: dict[tuple[int, int], list[Callable[[], Any]]] = collections.defaultdict(list)
        self.calls: list[tuple[Any, ...]] = []
        self.faults: list[Exception] = []
        self.failures: dict[str, int] = {}

    def count(self, name: str) -> int:
        return sum(name in call[0] for call in self.calls)

    def callback(self, name: str) -> int:
        def guarded(*arguments: Any) -> int:
            with self._lock:
                try:
                    if not re.search("Error|ProcAddress", name):
                        self._admit(name, arguments)
                    return getattr(self, name)(*(x or 0 for x in arguments)) or 0
                except Status as status:
                    self.thread.last_error = status.args[0]
                except Exception as fault:
                    self.faults.append(fault)
                    self.thread.last_error = UNKNOWN
                return self.thread.last_error

        function = ctypes.CFUNCTYPE(*prototype(self.header, name))(guarded)
        return ctypes.cast(self._callbacks.setdefault(name, function), ctypes.c_void_p).value

    def _admit(self, name: str, arguments: tuple[Any, ...]) -> None:
        self.calls.append((name, *arguments))
        if status := NO_DEVICE if not self.chip else self.failures.get(name):
            raise Status(status)
        assert self.is_initialized or name.endswith("Init"), f"{name} before initializing"

    def _export(self, names: list[str], compiler: str, path: Path) -> None:
        """Build and load a library of these functions, each of which calls through a pointer."""
        spelled = {ctypes.c_int: "int", ctypes.c_uint: "unsigned", ctypes.c_void_p: "void *"}
        lines = []
        for name in names:
            result, *kinds = (spelled.get(x, "unsigned long") for x in prototype(self.header, name))
            formals = ", ".join(f"{kind} x{i}" for i, kind in enumerate(kinds))
            call = f"to_{name}({', '.join(f'x{i}' for i in range(len(kinds)))})"
            exported = name.replace("ProcAddress", "ProcAddress_v2")
            lines += [f"{result} (*to_{name})({formals});"]
            lines += [f"{result} {exported}({formals}) {{ return {call}; }}"]
        path.parent.mkdir(parents=True, exist_ok=True)
        (source := path.with_name("stand_in.c")).write_text("\n".join(lines))
        library = build_library(compiler, source, path, f"-Wl,-soname,{path.name}")
        for name in names:
            ctypes.c_void_p.in_dll(library, f"to_{name}").value = self.callback(name)

    @property
    @abstractmethod
    def device(self) -> int:
        """The calling thread's."""

    def adopt(self, array: np.ndarray, device: int) -> None:
        """Make `array` a block of a device's memory."""
        with self._lock:
            self.memory[array.ctypes.data] = device, array

    def _blocks(self, device: int) -> list[tuple[int, int]]:
        return [(at, x.nbytes) for at, (home, x) in self.memory.items() if home == device]

    def _is_on(self, device: int, address: int, size: int) -> bool:
        return any(at <= address <= at + length - size for at, length in self._blocks(device))

    def _init(self, flags: int) -> None:
        assert flags == 0
        self.is_initialized = True

    def _allocate(self, result: int, size: int) -> None:
        assert size > 0
        spoiled = np.full(size + 256, 0xFF, np.uint8)
        block = spoiled[-spoiled.ctypes.data % 256 :][:size]
        self.adopt(block, self.device)
        _put(result, ctypes.c_void_p, block.ctypes.data)

    def _free(self, address: int) -> None:
        assert self.memory.pop(address)[0] == self.device

    def _upload(self, target: int, source: int, size: int, stream: int) -> None:
        assert self._is_on(self.device, target, size) and not self._is_on(self.device, source, 1)
        staged = ctypes.string_at(source, size)  # Pageable memory is staged before the call ends.
        self.streams[self.device, stream].append(lambda: ctypes.memmove(target, staged, size))

    def _download(self, target: int, source: int, size: int, stream: int) -> None:
        assert self._is_on(self.device, source, size) and not self._is_on(self.device, target, 1)
        self.streams[self.device, stream].append(lambda: ctypes.memmove(target, source, size))

    def _load(self, result: int, image: bytes) -> None:
        handle = next(self._handles)
        self.modules[handle] = self.device, Kernel(self.sources[image])
        _put(result, ctypes.c_void_p, handle)

    def _unload(self, module: int) -> None:
        assert self.modules.pop(module)[0] == self.device

    def _find(self, result: int, module: int, name: int) -> None:
        assert self.modules[module][1].name == ctypes.string_at(name).decode()
        _put(result, ctypes.c_void_p, module + 1)

    def _launch(self, function: int, *arguments: int) -> None:
        *shape, shared_bytes, stream, pointers, extra = arguments
        device, kernel = self.modules[function - 1]
        assert device == self.device and pointers and not extra
        assert shape[0] > 0 and shape[0] * kernel.threads < 1 << 32
        assert shape[1:] == [1, 1, kernel.threads, 1, 1] and kernel.threads <= 1024
        assert kernel.shared_bytes + shared_bytes <= self._shared_limit(function)
        table = (ctypes.POINTER(ctypes.c_int64) * len(kernel.parameters)).from_address(pointers)
        values = [pointer[0] for pointer in table]
        assert all(x % 16 == 0 for x, kind in zip(values, kernel.parameters) if kind == "ptr")

        def run() -> None:
            assert function - 1 in self.modules, "the module was unloaded while it was in use"
            memory = self._blocks(device)
            self._emulator.run(kernel, values, shape[0], shared_bytes, memory, self.chip)

        self.streams[device, stream].append(run)

    @abstractmethod
    def _shared_limit(self, function: int) -> int:
        """The most shared memory that a launch of `function` may ask for, in bytes."""

    def finish(self, device: int, stream: int) -> None:
        """Wait for a stream, by torch's number for it."""
        with self._lock:
            self._run_queue(device, stream or self.default_stream)

    def _run_queue(self, device: int, stream: int) -> None:
        for work in self.streams.pop((device, stream), ()):
            work()

    def _synchronize(self, stream: int) -> None:
        self._run_queue(self.device, stream)

    def _drain(self) -> None:
        for device, stream in [key for key in self.streams if key[0] == self.device]:
            self._run_queue(device, stream)


class Cuda(StandIn):
    """The bindings ask `cuGetProcAddress` for each function. Those not written here are missing."""

    default_stream = 1  # CU_STREAM_LEGACY. What 0 means depends on how the bindings are set.

    def __init__(self, emulator: Emulator, compiler: str, folder: Path, header: str) -> None:
        super().__init__(emulator)
        self.header = header
        self._limits: dict[int, int] = {}
        self._export(["cuGetProcAddress"], compiler, folder / "libcuda.so.1")

    def _constant(self, name: str) -> int:
        return int(re.search(rf"\b{name} += (\d+)", self.header)[1])

    @property
    def device(self) -> int:
        assert self.thread.contexts, "no context is current"
        return self.thread.contexts[-1] - self._FIRST_CONTEXT

    def _shared_limit(self, function: int) -> int:
        return self._limits.get(function, 48 << 10)

    def cuGetProcAddress(self, symbol: int, result: int, version: int, flags: int, _: int) -> None:
        name = ctypes.string_at(symbol).decode()
        _put(result, ctypes.c_void_p, self.callback(name) if hasattr(self, name) else None)

    def cuDeviceGet(self, result: int, ordinal: int) -> None:
        if not 0 <= ordinal < DEVICES:
            raise Status(INVALID_DEVICE)
        _put(result, ctypes.c_int, ordinal)

    def cuDeviceGetAttribute(self, result: int, attribute: int, device: int) -> None:
        names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{x}" for x in ("MAJOR", "MINOR"))
        known = dict(zip(map(self._constant, names), divmod(int(self.chip[3:]), 10)))
        _put(result, ctypes.c_int, known[attribute])

    def cuDevicePrimaryCtxRetain(self, result: int, device: int) -> None:
        _put(result, ctypes.c_void_p, self._FIRST_CONTEXT + device)

    def cuCtxPushCurrent(self, context: int) -> None:
        assert 0 <= context - self._FIRST_CONTEXT < DEVICES
        self.thread.contexts.append(context)

    def cuCtxPopCurrent(self, result: int) -> None:
        _put(result, ctypes.c_void_p, self.thread.contexts.pop())

    def cuModuleLoadData(self, result: int, image: int) -> None:
        self._load(result, ctypes.string_at(image) + b"\0")  # PTX ends at its first zero byte.

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        assert attribute == self._constant("CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES")
        assert function - 1 in self.modules and value <= 99 << 10  # The least of sm_80 and later.
        self._limits[function] = value

    _FIRST_CONTEXT = 1 << 41
    cuInit, cuLaunchKernel = StandIn._init, StandIn._launch
    cuMemAlloc, cuMemFree = StandIn._allocate, StandIn._free
    cuMemcpyHtoDAsync, cuMemcpyDtoHAsync = StandIn._upload, StandIn._download
    cuModuleGetFunction, cuModuleUnload = StandIn._find, StandIn._unload
    cuStreamSynchronize, cuCtxSynchronize = StandIn._synchronize, StandIn._drain


class Hip(StandIn):
    header = HIP_HEADER

    def __init__(self, emulator: Emulator, compiler: str, folder: Path) -> None:
        super().__init__(emulator)
        names = {OUT_OF_MEMORY: "OutOfMemory", NO_DEVICE: "NoDevice", UNKNOWN: "Unknown"}
        names |= {INVALID_DEVICE: "InvalidDevice", NO_BINARY_FOR_GPU: "NoBinaryForGpu"}
        self._names = {
            k: ctypes.create_string_buffer(f"hipError{v}".encode()) for k, v in names.items()
        }
        self._export(re.findall(r"(hip\w+)\(", HIP_HEADER), compiler, folder / "libamdhip64.so")

    @property
    def device(self) -> int:
        return self.thread.device

    def _shared_limit(self, function: int) -> int:
        return (160 if self.chip == "gfx950" else 64) << 10

    def hipGetLastError(self) -> int:
        status, self.thread.last_error = self.thread.last_error, 0
        return status

    def hipGetErrorName(self, status: int) -> int:
        return ctypes.addressof(self._names[status])

    def hipGetDevice(self, result: int) -> None:
        _put(result, ctypes.c_int, self.thread.device)

    def hipSetDevice(self, ordinal: int) -> None:
        if not 0 <= ordinal < DEVICES:
            raise Status(INVALID_DEVICE)
        self.thread.device = ordinal

    def hipModuleLoadData(self, result: int, image: int) -> None:
        header = np.frombuffer(ctypes.string_at(image, 64), "<u2").tolist()
        # A shared object for AMDGPU under the HSA ABI, in version 5 of the code object format.
        assert (header[8], header[9], header[3] >> 8, header[4] & 0xFF) == (3, 224, 64, 3)
        if header[24] & 0xFF != {"gfx90a": 0x3F, "gfx942": 0x4C, "gfx950": 0x4F}[self.chip]:
            raise Status(NO_BINARY_FOR_GPU)
        size = header[20] + (header[21] << 16) + header[29] * header[30]  # Section headers end it.
        self._load(result, ctypes.string_at(image, size))

    hipInit, hipModuleLaunchKernel = StandIn._init, StandIn._launch
    hipMalloc, hipFree = StandIn._allocate, StandIn._free
    hipMemcpyHtoDAsync, hipMemcpyDtoHAsync = StandIn._upload, StandIn._download
    hipModuleGetFunction, hipModuleUnload = StandIn._find, StandIn._unload
    hipStreamSynchronize, hipDeviceSynchronize = StandIn._synchronize, StandIn._drain
