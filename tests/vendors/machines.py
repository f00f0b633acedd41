"""A GPU as a test sees it through torch: a real one, or a stand-in driver's."""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch.utils import _pytree as pytree

import stridewise as sw
from stridewise.runtime import tensors
from stridewise.runtime.gpu import memory
from vendors.drivers import StandIn


class Machine:
    """The one that torch is built for, and finds."""

    def __init__(self, target: str) -> None:
        self.target = target

    def put(self, tensor: torch.Tensor, ordinal: int = 0) -> torch.Tensor:
        """A copy with the same strides, at the same offset in a storage of the same size."""
        whole = tensor.new_empty(0).set_(tensor.untyped_storage())
        moved = self.empty(whole.shape, whole.dtype, ordinal).copy_(whole)
        return moved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def empty(self, shape: Any, dtype: torch.dtype, ordinal: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=f"cuda:{ordinal}")

    @contextlib.contextmanager
    def new_stream(self) -> Iterator[None]:
        """It starts out busy, so that work on any other stream would overtake it."""
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            yield

    @contextlib.contextmanager
    def capture(self) -> Iterator[Callable[[], None]]:
        """Yields what replays the work on the current stream."""
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph.replay

    def compile(self, model: Any, *args: Any, suffix: str = "", **options: Any) -> sw.Compiled:
        return sw.compile(model, args, target=self.target + suffix, **{"strict": True} | options)

    def call(self, compiled: Any, *args: Any) -> Any:
        """With the arguments on the GPU, where the results must then be."""
        results = compiled(*pytree.tree_map_only(torch.Tensor, self.put, args))
        assert all(x.is_cuda for x in pytree.tree_leaves(results) if isinstance(x, torch.Tensor))
        return fetched(results)


def fetched(tensors: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.cpu(), tensors)


class Emulated(Machine):
    """Its tensors are a stand-in's memory, and torch's ops on them follow the current stream."""

    def __init__(self, target: str, driver: StandIn, monkeypatch: pytest.MonkeyPatch) -> None:
        super().__init__(target)
        self.driver = driver
        self._thread, self._handles = threading.local(), itertools.count(1 << 42, 16)
        monkeypatch.setattr(_OnGpu, "machine", self, raising=False)
        # These tensors stand for plain ones, so what their class overrides must not be refused.
        monkeypatch.setattr(tensors, "_BOILERPLATE", {*tensors._BOILERPLATE, *vars(_OnGpu)})
        monkeypatch.setattr(torch.version, "hip", "7.0" if target.startswith("amdgpu") else None)
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=self.stream)
        )
        monkeypatch.setattr(memory, "is_torch_capturing", lambda: self.stream in driver.captures)

    @property
    def stream(self) -> int:
        return getattr(self._thread, "stream", 0)

    def empty(self, shape: Any, dtype: torch.dtype, ordinal: int) -> torch.Tensor:
        """A block of exactly its size, so that the emulator sees any access beyond it."""
        size = dtype.itemsize * (shape if isinstance(shape, int) else math.prod(shape))
        block = torch.full((size,), 0xFF, dtype=torch.uint8)
        self.driver.adopt(block.numpy(), ordinal)
        tensor = block.view(dtype).view(shape) if size else torch.empty(shape, dtype=dtype)
        return tensor.as_subclass(_OnGpu)

    @contextlib.contextmanager
    def new_stream(self) -> Iterator[None]:
        previous, self._thread.stream = self.stream, next(self._handles)
        try:
            yield
        finally:
            self._thread.stream = previous

    @contextlib.contextmanager
    def capture(self) -> Iterator[Callable[[], None]]:
        driver = self.driver
        with self.new_stream():
            works = driver.captures[self.stream] = []
            try:
                yield lambda: driver.queue(0, self.stream or driver.default_stream, works)
            finally:
                del driver.captures[self.stream]


class _OnGpu(torch.Tensor):
    machine: Emulated
    is_cuda, is_cpu = True, False

    @property
    def device(self) -> torch.device:
        home, _ = self.machine.driver.memory.get(self.untyped_storage().data_ptr(), (0, None))
        return torch.device("cuda", home)

    def new_empty(self, shape: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.machine.empty(shape, dtype or self.dtype, self.device.index)

    def _when_ready(self) -> torch.Tensor:
        self.machine.driver.finish(self.device.index, self.machine.stream)
        return self.as_subclass(torch.Tensor)

    def copy_(self, source: torch.Tensor) -> torch.Tensor:
        self._when_ready().copy_(source.as_subclass(torch.Tensor))
        return self

    def cpu(self) -> torch.Tensor:
        return self._when_ready().clone()

    def numpy(self) -> Any:
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")
