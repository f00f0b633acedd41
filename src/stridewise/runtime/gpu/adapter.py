"""The process's WebGPU device, through wgpu."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stridewise.dtypes import Array
from stridewise.errors import Error
from stridewise.runtime.gpu.shaders import Shader, module
from stridewise.support import forking

LOOP_BUDGET = 65_535 - 1024
"""Lavapipe's limit on a thread's iterations, less those that clear the workgroup's memory."""

_COUNTER = """
@group(0) @binding(0) var<storage, read_write> x: array<u32>;
@compute @workgroup_size(1) fn main() {
  for (var i = 0u; i < x[0]; i++) { x[1] = i + 1u; }
}"""


class WebGpuDevice:
    def __init__(self, wgpu: Any) -> None:
        self._wgpu = wgpu
        self._is_inherited = False
        self._lock = threading.RLock()  # Ctrl-C can leave `held` unfinished in a traceback.
        try:
            adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
            self.native = adapter.request_device_sync()
        except (RuntimeError, OSError) as error:
            raise Error(
                f"There is no WebGPU device: {error}\nInstall a Vulkan, Metal or Direct3D 12 "
                "driver. Mesa's lavapipe is one that needs no GPU."
            ) from None
        self.name: str = adapter.info["device"]
        self.is_software: bool = adapter.info["adapter_type"] == "CPU"
        limits = self.native.limits
        self.most_bindings: int = limits["max-storage-buffers-per-shader-stage"]
        self.most_bytes: int = min(
            limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]
        )
        forking.in_child(self._abandon)

    def _abandon(self) -> None:
        """Leak the device in a forked child: closing it would wait for threads that are gone."""
        self._is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Reserve the device for this thread, since all callers share its one queue."""
        if self._is_inherited:
            raise Error(
                "A WebGPU device does not survive fork. Start workers with the 'spawn' method, "
                "or before the first call."
            )
        with self._lock:
            try:
                yield
            except self._wgpu.GPUError as error:
                raise Error(f"The WebGPU device {self.name} failed: {error}") from None

    def buffer(self, size: int, usage: str = "STORAGE") -> Any:
        """A buffer of whole 16-byte units. It has at least one, which masked loads may read."""
        size = max(-(-size // 16), 1) * 16
        return self.native.create_buffer(size=size, usage=f"{usage}|COPY_SRC|COPY_DST")

    def release(self, buffer: Any) -> None:
        """Free a buffer once the queued work is done, though bind groups still refer to it."""
        if not self._is_inherited:
            buffer.destroy()

    def write(self, buffer: Any, data: Array) -> None:
        """Queue a copy of some bytes, which goes in whole words."""
        whole = data.size // 4 * 4
        if whole:
            self.native.queue.write_buffer(buffer, 0, data[:whole])
        if whole < data.size:
            self.native.queue.write_buffer(buffer, whole, np.resize(data[whole:], 4))

    def pipeline(self, shader: Shader) -> Any:
        kinds = ["storage" if x.is_written else "read-only-storage" for x in shader.bindings]
        entries = [
            {"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}}
            for i, kind in enumerate(["uniform", *kinds])
        ]
        layout = self.native.create_bind_group_layout(entries=entries)
        return self.native.create_compute_pipeline(
            layout=self.native.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self.native.create_shader_module(code=module([shader]))},
        )

    def bind(self, pipeline: Any, buffers: Sequence[Any]) -> Any:
        entries = [{"binding": i, "resource": {"buffer": x}} for i, x in enumerate(buffers)]
        layout = pipeline.get_bind_group_layout(0)
        return self.native.create_bind_group(layout=layout, entries=entries)

    def run(
        self,
        dispatches: Sequence[tuple[Any, Any, tuple[int, int]]],
        results: Sequence[tuple[Any, Array]],
    ) -> None:
        """Run each pipeline over its grid, then copy each buffer to its bytes: one submission."""
        encoder = self.native.create_command_encoder()
        steps = encoder.begin_compute_pass()
        for pipeline, bound, grid in dispatches:
            steps.set_pipeline(pipeline)
            steps.set_bind_group(0, bound)
            steps.dispatch_workgroups(*grid)
        steps.end()
        copies = []
        for buffer, data in results:
            size = -(-data.size // 4) * 4
            copies.append(self.native.create_buffer(size=size, usage="MAP_READ|COPY_DST"))
            encoder.copy_buffer_to_buffer(buffer, 0, copies[-1], 0, size)
        if not results:  # Nothing waits for such calls, so their uploads could pile up.
            self.native.queue.on_submitted_work_done_sync()
        self.native.queue.submit([encoder.finish()])
        # Plain "READ" would make a submission of its own for each.
        for mapping in [copy.map_async("READ_NOSYNC") for copy in copies]:
            mapping.sync_wait()
        for copy, (_, data) in zip(copies, results):
            data[:] = np.frombuffer(copy.read_mapped(copy=False), np.uint8, data.size)
            copy.unmap()
            copy.destroy()

    @functools.cached_property
    def cuts_loops_short(self) -> bool:
        """Whether a loop of twice the budget ends early, as it silently does on lavapipe."""
        code = self.native.create_shader_module(code=_COUNTER)
        pipeline = self.native.create_compute_pipeline(layout="auto", compute={"module": code})
        words, buffer = np.array([2 * LOOP_BUDGET, 0], np.uint32), self.buffer(8)
        self.write(buffer, words.view(np.uint8))
        self.run([(pipeline, self.bind(pipeline, [buffer]), (1, 1))], [(buffer, words.view("u1"))])
        return bool(words[1] != words[0])


_opening = threading.Lock()
forking.wait_before_forking(_opening)


def shared_device() -> WebGpuDevice:
    with _opening:
        return _open()


@functools.cache
def _open() -> WebGpuDevice:
    try:
        wgpu = importlib.import_module("wgpu")
    except ImportError:
        raise Error(
            "Running on WebGPU needs wgpu. Install the extra: stridewise[webgpu]."
        ) from None
    return WebGpuDevice(wgpu)
