"""Stand-ins for libcuda and libamdhip64: shared libraries whose functions land in Python.

The real `cuda-bindings` and ctypes call them, with the types of the vendors' prototypes. They hold
callers to the documented rules, and run kernels in the emulator. Work on a stream is put off until
that stream is waited for, so a missing wait gives a wrong answer. A graph's nodes run in the worst
order that their edges allow, and two streams may not have work queued that writes one block.
"""

import collections
import ctypes
import functools
import itertools
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vendors.emulator import Emulator, Kernel, build_library

# The declarations of these functions and structures in ROCm's hip_runtime_api.h.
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
hipError_t hipRuntimeGetVersion(int* runtimeVersion);
hipError_t hipHostMalloc(void** ptr, size_t size, unsigned int flags);
hipError_t hipHostFree(void* ptr);
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* pCaptureStatus);
hipError_t hipGraphCreate(hipGraph_t* pGraph, unsigned int flags);
hipError_t hipGraphDestroy(hipGraph_t graph);
hipError_t hipGraphAddKernelNode(hipGraphNode_t* pGraphNode, hipGraph_t graph,
    const hipGraphNode_t* pDependencies, size_t numDependencies,
    const hipKernelNodeParams* pNodeParams);
hipError_t hipGraphAddMemcpyNode1D(hipGraphNode_t* pGraphNode, hipGraph_t graph,
    const hipGraphNode_t* pDependencies, size_t numDependencies, void* dst, const void* src,
    size_t count, hipMemcpyKind kind);
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* pGraphExec, hipGraph_t graph,
    unsigned long long flags);
hipError_t hipGraphExecKernelNodeSetParams(hipGraphExec_t hGraphExec, hipGraphNode_t node,
    const hipKernelNodeParams* pNodeParams);
hipError_t hipGraphLaunch(hipGraphExec_t graphExec, hipStream_t stream);
hipError_t hipGraphExecDestroy(hipGraphExec_t graphExec);
typedef struct hipKernelNodeParams {
  dim3 blockDim;
  void** extra;
  void* func;
  dim3 gridDim;
  void** kernelParams;
  unsigned int sharedMemBytes;
} hipKernelNodeParams;
"""
_SCALARS = {
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "CUdeviceptr|cuuint64_t|unsigned long long": ctypes.c_uint64,
    "dim3": ctypes.c_uint * 3,
    r"int|CU(device|result|memorytype|\w+_attribute)|hipError_t|hipMemcpyKind": ctypes.c_int,
    r".*\*|CU(context|module|function|kernel|stream|array|graph\w*)": ctypes.c_void_p,
    r"hip(Stream|Deviceptr|Module|Function|Graph\w*)_t": ctypes.c_void_p,
}
# The two vendors number these alike.
OUT_OF_MEMORY, NO_DEVICE, INVALID_DEVICE, NO_BINARY_FOR_GPU, UNKNOWN = 2, 100, 101, 209, 999
CAPTURE_UNSUPPORTED = 900
DEVICES = 2
_SPOILS_A_CAPTURE = r"Alloc|Malloc|Free|Synchronize|ModuleLoad|Unload|Destroy|GraphLaunch"


def prototype(header: str, name: str) -> tuple[Any, ...]:
    """The ctypes of a function's result and parameters."""
    result, formals = re.search(rf"^(\w.*?) (?:CUDAAPI )?{name}\(([^)]*)\);", header, re.M).groups()
    return _ctype(result), *(_declared(x)[1] for x in formals.split(",") if x != "void")


@functools.cache
def structure(header: str, name: str) -> type[ctypes.Structure]:
    body = re.search(rf"^typedef struct {name} {{(.*?)}}", header, re.M | re.S)[1]
    members = re.sub(r"/\*.*?\*/", "", body).split(";")[:-1]
    return type(name, (ctypes.Structure,), {"_fields_": [*map(_declared, members)]})


def _declared(declaration: str) -> tuple[str, Any]:
    kind, name = re.fullmatch(r"(.*?) ?(\w+)", declaration.strip()).groups()
    return name, _ctype(kind)


def _ctype(kind: str) -> Any:
    return next(ctype for pattern, ctype in _SCALARS.items() if re.fullmatch(pattern, kind))


def as_passed(ctype: Any) -> Any:
    """All pointers are passed alike."""
    return ctypes.c_void_p if issubclass(ctype, ctypes._Pointer | ctypes.c_char_p) else ctype


class Status(Exception):
    """A failure that the real driver would report too, through no fault of the caller's."""


def _put(address: int, ctype: Any, value: Any) -> None:
    ctype.from_address(address).value = value


class Work(NamedTuple):
    """A copy or a launch, with the arguments that it had when the driver was called."""

    run: Callable[[], Any]
    written: tuple[int, ...] = ()
    executable: int = 0
    """The graph that it is replayed from."""


class Graph(NamedTuple):
    device: int
    nodes: dict[int, tuple[set[int], Work]]
    """Each with the nodes that it waits for."""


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
        self.pinned: dict[int, np.ndarray] = {}
        self.graphs: dict[int, Graph] = {}
        self.executables: dict[int, Graph] = {}
        self.thread = _Thread()
        self._emulator, self._lock = emulator, threading.RLock()
        self._handles = itertools.count(1 << 40, 16)  # They do not fit an int.
        self._callbacks: dict[str, Any] = {}
        self._written_parameters: dict[int, list[int]] = {}
        self.plug_in(None)

    def plug_in(self, chip: str | None) -> None:
        """Begin a test on a machine with that chip, or with none."""
        self.chip, self.is_initialized = chip, False
        self.streams: dict[tuple[int, int], list[Work]] = collections.defaultdict(list)
        self.captures: dict[int, list[Work]] = {}  # By the stream, in torch's global mode.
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
        if self.captures and re.search(_SPOILS_A_CAPTURE, name):
            self.faults.append(AssertionError(f"{name} spoiled a capture"))
            raise Status(CAPTURE_UNSUPPORTED)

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

    def _allocate_pinned(self, result: int, size: int, flags: int) -> None:
        assert size > 0 and flags == 0 and self.device in range(DEVICES)
        block = np.full(size, 0x55, np.uint8)
        self.pinned[block.ctypes.data] = block
        _put(result, ctypes.c_void_p, block.ctypes.data)

    def _free_pinned(self, address: int) -> None:
        del self.pinned[address]

    def queue(self, device: int, stream: int, works: list[Work]) -> None:
        if stream in self.captures:
            self.captures[stream] += works
            return
        others = [
            x for key, queue in self.streams.items() if key != (device, stream) for x in queue
        ]
        if others:
            theirs = self._written_blocks(device, others)
            assert not theirs & self._written_blocks(device, works), "two streams write one block"
            busy = {x.executable for x in others} - {0}
            assert not busy & {x.executable for x in works}, "two streams replay one graph"
        self.streams[device, stream] += works

    def _written_blocks(self, device: int, works: list[Work]) -> set[int]:
        addresses = {address for work in works for address in work.written}
        return {at for at, size in self._blocks(device) for x in addresses if at <= x < at + size}

    def _upload(self, target: int, source: int, size: int, stream: int) -> None:
        assert self._is_on(self.device, target, size) and not self._is_on(self.device, source, 1)
        staged = ctypes.string_at(source, size)  # Pageable memory is staged before the call ends.
        work = Work(lambda: ctypes.memmove(target, staged, size), (target,))
        self.queue(self.device, stream, [work])

    def _download(self, target: int, source: int, size: int, stream: int) -> None:
        self.queue(self.device, stream, [self._copy_to_host(target, source, size)])

    def _copy_to_host(self, target: int, source: int, size: int) -> Work:
        device, is_pinned = self.device, target in self.pinned
        assert self._is_on(device, source, size) and not self._is_on(device, target, 1)

        def run() -> None:
            assert self._is_on(device, source, size), "memory was freed before it was copied"
            assert not is_pinned or size <= self.pinned[target].size
            ctypes.memmove(target, source, size)

        return Work(run)

    def _load(self, result: int, image: bytes) -> None:
        handle = next(self._handles)
        self.modules[handle] = self.device, Kernel(self.sources[image])
        formals = re.search(r"_kernel void @\w+\((.*)\) \w", self.sources[image])[1].split(", ")
        self._written_parameters[handle] = [
            i for i, x in enumerate(formals) if x.startswith("ptr") and "readonly" not in x
        ]
        _put(result, ctypes.c_void_p, handle)

    def _unload(self, module: int) -> None:
        assert self.modules.pop(module)[0] == self.device

    def _find(self, result: int, module: int, name: int) -> None:
        assert self.modules[module][1].name == ctypes.string_at(name).decode()
        _put(result, ctypes.c_void_p, module + 1)

    def _launch(self, function: int, *arguments: int) -> None:
        *shape, shared_bytes, stream, pointers, extra = arguments
        work = self._kernel(function, shape, shared_bytes, pointers, extra)
        self.queue(self.device, stream, [work])

    def _kernel(
        self, function: int, shape: list[int], shared_bytes: int, pointers: int, extra: int
    ) -> Work:
        device, kernel = self.modules[function - 1]
        assert device == self.device and pointers and not extra
        assert shape[0] > 0 and shape[0] * kernel.threads < 1 << 32
        assert shape[1:] == [1, 1, kernel.threads, 1, 1] and kernel.threads <= 1024
        assert kernel.shared_bytes + shared_bytes <= self._shared_limit(function)
        table = (ctypes.POINTER(ctypes.c_int64) * len(kernel.parameters)).from_address(pointers)
        values = [pointer[0] for pointer in table]
        assert all(x % 16 == 0 for x, kind in zip(values, kernel.parameters) if kind == "ptr")
        written = tuple(values[i] for i in self._written_parameters[function - 1])

        def run() -> None:
            assert function - 1 in self.modules, "the module was unloaded while it was in use"
            memory = self._blocks(device)
            self._emulator.run(kernel, values, shape[0], shared_bytes, memory, self.chip)

        return Work(run, written)

    def _is_capturing(self, stream: int, result: int) -> None:
        assert self.device in range(DEVICES)
        _put(result, ctypes.c_int, stream in self.captures)

    def _create_graph(self, result: int, flags: int) -> None:
        assert flags == 0
        self.graphs[handle := next(self._handles)] = Graph(self.device, {})
        _put(result, ctypes.c_void_p, handle)

    def _add_node(self, result: int, graph: int, edges: int, count: int, work: Work) -> None:
        device, nodes = self.graphs[graph]
        after = set((ctypes.c_void_p * count).from_address(edges)) if count else set()
        assert device == self.device and len(after) == count and after <= nodes.keys()
        nodes[handle := next(self._handles)] = after, work
        _put(result, ctypes.c_void_p, handle)

    def _add_kernel(self, result: int, graph: int, edges: int, count: int, parameters: int) -> None:
        self._add_node(result, graph, edges, count, self._kernel_node(parameters))

    @abstractmethod
    def _kernel_node(self, parameters: int) -> Work:
        """Reads the vendor's structure."""

    def _copy_node(self, target: int, source: int, size: int) -> Work:
        assert target in self.pinned, "a graph may copy only to pinned memory"
        return self._copy_to_host(target, source, size)

    def _instantiate(self, result: int, graph: int, flags: int) -> None:
        device, nodes = self.graphs[graph]
        assert device == self.device and flags == 0 and nodes
        self.executables[handle := next(self._handles)] = Graph(device, dict(nodes))
        _put(result, ctypes.c_void_p, handle)

    def _patch(self, executable: int, node: int, parameters: int) -> None:
        device, nodes = self.executables[executable]
        assert any(node in x.nodes for x in self.graphs.values()), "the node's graph is destroyed"
        assert device == self.device
        nodes[node] = nodes[node][0], self._kernel_node(parameters)

    def _replay(self, executable: int, stream: int) -> None:
        device, nodes = self.executables[executable]
        assert device == self.device
        order: dict[int, Work] = {}
        while len(order) < len(nodes):
            node = max(x for x in nodes.keys() - order.keys() if nodes[x][0] <= order.keys())
            order[node] = nodes[node][1]._replace(executable=executable)
        self.queue(device, stream, [*order.values()])

    def _destroy_executable(self, executable: int) -> None:
        assert self.executables.pop(executable).device == self.device

    def _destroy_graph(self, graph: int) -> None:
        assert self.graphs.pop(graph).device == self.device

    @abstractmethod
    def _shared_limit(self, function: int) -> int:
        """The most shared memory that a launch of `function` may ask for, in bytes."""

    def finish(self, device: int, stream: int) -> None:
        """Wait for a stream, by torch's number for it."""
        with self._lock:
            self._run_queue(device, stream or self.default_stream)

    def _run_queue(self, device: int, stream: int) -> None:
        for work in self.streams.pop((device, stream), ()):
            work.run()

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
        # The header calls this function by a macro's name, and the bindings by the driver's.
        self.header = header.replace(
            "API cuGraphInstantiate(", "API cuGraphInstantiateWithFlags(", 1
        )
        self._limits: dict[int, int] = {}
        self._export(["cuGetProcAddress"], compiler, folder / "libcuda.so.1")

    @functools.cache  # noqa: B019, since a stand-in is never unloaded.
    def _constant(self, name: str) -> int:
        return int(re.search(rf"\b{name} += (\w+)", self.header)[1], 0)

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

    def _kernel_node(self, parameters: int) -> Work:
        node = structure(self.header, "CUDA_KERNEL_NODE_PARAMS_v2_st").from_address(parameters)
        shape = [getattr(node, f"{what}Dim{axis}") for what in ("grid", "block") for axis in "XYZ"]
        assert not node.kern and not node.ctx
        return self._kernel(node.func, shape, node.sharedMemBytes, node.kernelParams, node.extra)

    def cuGraphAddMemcpyNode(self, *arguments: int) -> None:
        *where, parameters, context = arguments
        copy = structure(self.header, "CUDA_MEMCPY3D_st").from_address(parameters)
        assert context == self.thread.contexts[-1] and copy.Height == copy.Depth == 1
        assert copy.srcMemoryType == self._constant("CU_MEMORYTYPE_DEVICE")
        assert copy.dstMemoryType == self._constant("CU_MEMORYTYPE_HOST")
        assert min(copy.srcPitch, copy.dstPitch) >= copy.WidthInBytes
        unused = (
            x for x, _ in copy._fields_ if re.fullmatch(r"...(XInBytes|Y|Z|LOD)|reserved.", x)
        )
        assert not any(getattr(copy, name) for name in unused)
        self._add_node(*where, self._copy_node(copy.dstHost, copy.srcDevice, copy.WidthInBytes))

    _FIRST_CONTEXT = 1 << 41
    cuInit, cuLaunchKernel = StandIn._init, StandIn._launch
    cuMemAlloc, cuMemFree = StandIn._allocate, StandIn._free
    cuMemcpyHtoDAsync, cuMemcpyDtoHAsync = StandIn._upload, StandIn._download
    cuModuleGetFunction, cuModuleUnload = StandIn._find, StandIn._unload
    cuStreamSynchronize, cuCtxSynchronize = StandIn._synchronize, StandIn._drain
    cuMemHostAlloc, cuMemFreeHost = StandIn._allocate_pinned, StandIn._free_pinned
    cuGraphCreate, cuGraphDestroy = StandIn._create_graph, StandIn._destroy_graph
    cuGraphAddKernelNode, cuGraphExecKernelNodeSetParams = StandIn._add_kernel, StandIn._patch
    cuGraphInstantiateWithFlags, cuGraphLaunch = StandIn._instantiate, StandIn._replay
    cuGraphExecDestroy, cuStreamIsCapturing = StandIn._destroy_executable, StandIn._is_capturing


class Hip(StandIn):
    header = HIP_HEADER
    version = 70_000_000

    def __init__(self, emulator: Emulator, compiler: str, folder: Path) -> None:
        super().__init__(emulator)
        names = {OUT_OF_MEMORY: "OutOfMemory", NO_DEVICE: "NoDevice", UNKNOWN: "Unknown"}
        names |= {INVALID_DEVICE: "InvalidDevice", NO_BINARY_FOR_GPU: "NoBinaryForGpu"}
        names |= {CAPTURE_UNSUPPORTED: "StreamCaptureUnsupported"}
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

    def hipRuntimeGetVersion(self, result: int) -> None:
        _put(result, ctypes.c_int, self.version)

    def _kernel_node(self, parameters: int) -> Work:
        node = structure(self.header, "hipKernelNodeParams").from_address(parameters)
        shape = [*node.gridDim, *node.blockDim]
        return self._kernel(node.func, shape, node.sharedMemBytes, node.kernelParams, node.extra)

    def hipGraphAddMemcpyNode1D(self, *arguments: int) -> None:
        *where, target, source, size, kind = arguments
        assert kind == 2  # hipMemcpyDeviceToHost
        self._add_node(*where, self._copy_node(target, source, size))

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
    hipHostMalloc, hipHostFree = StandIn._allocate_pinned, StandIn._free_pinned
    hipGraphCreate, hipGraphDestroy = StandIn._create_graph, StandIn._destroy_graph
    hipGraphAddKernelNode, hipGraphExecKernelNodeSetParams = StandIn._add_kernel, StandIn._patch
    hipGraphInstantiateWithFlags, hipGraphLaunch = StandIn._instantiate, StandIn._replay
    hipGraphExecDestroy, hipStreamIsCapturing = StandIn._destroy_executable, StandIn._is_capturing
