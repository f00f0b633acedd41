"""Torch tensors that are on a GPU, where kernels use them without a copy."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.dtypes import Array, DType
from stridewise.errors import InputError
from stridewise.runtime.tensors import (
    NUMPY,
    Framework,
    framework_of,
    is_on_gpu,
    refuse_subclass,
    to_host,
    torch_framework,
    wrong_dtype,
)
from stridewise.signature import Input

_ALIGNMENT = 16
"""Kernels assume that every tensor's address is a multiple of this."""


class TorchOnGpu:
    """The framework of a call that has an argument on a GPU. The results are made there too."""

    def __init__(self, example: Any) -> None:
        self._torch, self._example = sys.modules["torch"], example
        self.is_rocm = self._torch.version.hip is not None
        self.ordinal: int = example.device.index

    @property
    def stream(self) -> int:
        return int(self._torch.cuda.current_stream(self.ordinal).cuda_stream)

    def checked(self, tensor: Any, expected: Input, may_stride: bool = False) -> Any:
        if not is_on_gpu(tensor):
            return self.from_array(NUMPY.checked(tensor, expected))
        refuse_subclass(tensor, expected)
        if tensor.device.index != self.ordinal:
            raise InputError(
                f"Argument '{expected.name}' is on {tensor.device}, but an earlier one is on "
                f"{self._example.device}. Move them to one GPU."
            )
        if tensor.dtype is not getattr(self._torch, expected.dtype.name):
            raise wrong_dtype(expected, tensor.dtype)
        if not self._has_memory(tensor):
            raise InputError(f"Argument '{expected.name}' must be a dense tensor that has memory.")
        if tensor.is_contiguous() and not (tensor.is_neg() or tensor.data_ptr() % _ALIGNMENT):
            return tensor
        return self.empty(tensor.shape, expected.dtype).copy_(tensor.detach())

    def _has_memory(self, tensor: Any) -> bool:
        try:
            is_dense = tensor.layout is self._torch.strided and not tensor.is_nested
            return is_dense and (not tensor.numel() or tensor.untyped_storage().data_ptr() != 0)
        except RuntimeError:
            return False

    def address(self, tensor: Any) -> int:
        raise AssertionError("code for the host must not be given a GPU's addresses")

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return self._example.new_empty(shape, dtype=getattr(self._torch, dtype.name))

    def scratch(self, size: int) -> Any:
        return self._example.new_empty(size, dtype=self._torch.uint8)

    def from_array(self, array: Array) -> Any:
        tensor = torch_framework().from_array(array)
        return self._example.new_empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def on_host(self, run: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        """Wrap a CPU part, so that its operands and results are copied from and to the GPU."""

        def between_copies(inputs: Sequence[Any], sizes: Any, _: Any, threads: int) -> list[Any]:
            return [*map(self.from_array, run([*map(to_host, inputs)], sizes, NUMPY, threads))]

        return between_copies


def is_torch_capturing() -> bool:
    """Whether this thread is within `torch.cuda.graph`. Asking starts no driver."""
    cuda = sys.modules.get("torch.cuda")
    return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())


def framework_anywhere(tensors: Sequence[Any]) -> Framework:
    example = next(filter(is_on_gpu, tensors), None)
    return framework_of(tensors) if example is None else TorchOnGpu(example)
