"""Torch tensors and NumPy arrays behind one interface. Torch is used only if the caller has it."""

from __future__ import annotations

import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from stridewise import dtypes
from stridewise.dtypes import Array, DType
from stridewise.errors import InputError, UnsupportedError
from stridewise.signature import Input

_BOILERPLATE = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slots__"),
    *("__firstlineno__", "__static_attributes__", "__new__", "__init__", "__hash__"),
    *("__repr__", "__str__", "__format__", "__deepcopy__", "__reduce_ex__", "__setstate__"),
}
"""What a subclass of `Tensor` can define without changing any result."""
_SHARED_TYPES = frozenset(x.numpy for x in dtypes.BY_NAME.values() if not x.variant)
"""The types that NumPy has by itself, and that torch therefore takes from it."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


@functools.cache
def _torch_private() -> Any:
    from stridewise import torch_private  # Late, since it imports torch.

    return torch_private


class Framework(Protocol):
    def checked(self, tensor: Any, expected: Input, may_stride: bool = False) -> Any:
        """`tensor` in plain memory, or an `InputError` if it has the wrong type.

        It is row-major, unless it `may_stride` through that memory by whole elements.
        """

    def address(self, tensor: Any) -> int: ...

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any: ...

    def from_array(self, array: Array) -> Any: ...


def wrong_dtype(expected: Input, found: object) -> InputError:
    return InputError(
        f"Argument '{expected.name}' has dtype {str(found).removeprefix('torch.')}, but the model "
        f"was compiled for {expected.dtype}. Convert it, or compile again."
    )


def own_behaviour(tensor: Any, named: Collection[str] = ()) -> str | None:
    """How the class of `tensor` may differ from `Tensor`, for a model that names these classes."""
    torch, kind = sys.modules.get("torch"), type(tensor)
    if not torch or kind is torch.nn.Parameter or torch.Tensor not in kind.__mro__:
        return None
    way_out = "Pass x.as_subclass(torch.Tensor) if that makes no difference, or run it in PyTorch."
    for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]:
        if base.__name__ in named:
            return f"a {kind.__name__}, a class that the model's code names. {way_out}"
        for name, member in vars(base).items():
            is_off = member is _torch_private().DISABLED_TORCH_FUNCTION
            if hasattr(torch.Tensor, name) and name not in _BOILERPLATE and not is_off:
                return f"a {kind.__name__} with its own {name}, which cannot be compiled. {way_out}"
    return None


def refuse_subclass(tensor: Any, expected: Input, named: Collection[str] = ()) -> None:
    if reason := own_behaviour(tensor, named):
        raise InputError(f"Argument '{expected.name}' is {reason}")


def refuse_tracers(tensors: Sequence[Any]) -> None:
    """Raise under a tracer, which would record the results' allocation but not the kernels."""
    torch, private = sys.modules["torch"], _torch_private()
    has_modes = private.dispatch_mode_count() or private.function_mode_count()
    if private.is_jit_tracing() or (
        has_modes and torch.fx.experimental.proxy_tensor.get_proxy_mode()
    ):
        raise UnsupportedError(
            "A compiled model cannot be traced or exported. Trace the original model instead."
        )
    if private.forward_ad_level() >= 0 or private.is_functorch_active():
        for tensor in filter(torch.is_tensor, tensors):
            is_wrapped = private.is_functorch_wrapped(tensor)
            if is_wrapped or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
                raise UnsupportedError(
                    "A compiled model cannot run under vmap, grad or forward-mode derivatives. "
                    "Apply them to the original model, and compile the result."
                )


def outside_dynamo(function: _Function) -> _Function:
    """`function`, hidden from `torch.compile` if that is running. Call the result at once.

    Dynamo would turn our arrays into tensors and back, and the addresses taken would dangle.
    """
    torch = sys.modules.get("torch")
    # Dynamo either traces this frame, or skips it and waits for the next.
    if torch and (torch.compiler.is_dynamo_compiling() or _torch_private().dynamo_callback()):
        function = torch.compiler.disable(function)
    return function


def to_array(tensor: Any, name: str = "") -> Array:
    """A tensor or array as an array on the same memory."""
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor)
    torch = sys.modules.get("torch")
    if not torch or not isinstance(tensor, torch.Tensor):
        raise InputError(f"Argument '{name}' must be a tensor, not {type(tensor).__name__}.")
    try:
        dtype = dtypes.BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
        tensor = tensor.detach().resolve_neg().resolve_conj()
        if tensor.numel() and tensor.untyped_storage().nbytes() < _bytes_reached(tensor):
            raise RuntimeError("its memory has been freed, or has shrunk.")
        if dtype and dtype.variant:  # NumPy knows these only through ml_dtypes.
            bits = tensor.view(getattr(torch, f"uint{dtype.bits}"))
            return np.asarray(bits.numpy().view(dtype.numpy))
        return np.asarray(tensor.numpy())
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Argument '{name}' must be a dense tensor on the CPU: {error}") from None


def _bytes_reached(tensor: Any) -> int:
    strides = tensor.stride()
    last = sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return int((tensor.storage_offset() + last + 1) * tensor.itemsize)


def strides_of(tensor: Any) -> tuple[int, ...]:
    """The strides of a tensor or an array, in elements."""
    if isinstance(tensor, np.ndarray):
        return tuple(step // tensor.itemsize for step in tensor.strides)
    return tuple(tensor.stride())


def is_on_gpu(tensor: Any) -> bool:
    """Whether it is on an NVIDIA or an AMD GPU: torch calls both kinds CUDA tensors."""
    return getattr(tensor, "is_cuda", None) is True


def to_host(tensor: Any, name: str = "") -> Array:
    """Like `to_array`, but a tensor on a GPU is copied."""
    return to_array(tensor.detach().cpu() if is_on_gpu(tensor) else tensor, name)


class _Footprint(np.ndarray[Any, Any]):
    def __repr__(self) -> str:  # Printing the elements, as a debugger might, would crash.
        return f"<{self.shape} on a GPU>"

    __str__ = __repr__


def footprint(tensor: Any) -> Array:
    """An array with the tensor's address and strides. Its elements must not be touched."""
    if not is_on_gpu(tensor):
        return to_array(tensor)
    size = tensor.element_size()
    if not tensor.numel():
        return np.empty(tensor.shape, f"V{size}")
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * size for step in tensor.stride()),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(_Footprint)


class _NumPy:
    def checked(self, tensor: Any, expected: Input, may_stride: bool = False) -> Any:
        if type(array := tensor) is not np.ndarray:
            refuse_subclass(tensor, expected)
            array = to_array(tensor, expected.name)
        if array.dtype != expected.dtype.numpy:
            raise wrong_dtype(expected, array.dtype)
        is_readable = array.flags.c_contiguous or (
            may_stride and not any(step % array.itemsize for step in array.strides)
        )
        return array if is_readable and array.flags.aligned else np.array(array, order="C")

    def address(self, tensor: Any) -> int:
        return int(tensor.ctypes.data)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        return np.empty(shape, dtype.numpy)

    def from_array(self, array: Array) -> Any:
        return array


class _Torch:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._plain = (torch.Tensor, torch.nn.Parameter)
        self._dtypes = {name: getattr(torch, name) for name in dtypes.BY_NAME}
        with _torch_private().unset_fake_temporarily():
            self._blanks = {
                name: torch.empty(0, dtype=t, device="cpu") for name, t in self._dtypes.items()
            }
        self.address = torch.Tensor.data_ptr

    def checked(self, tensor: Any, expected: Input, may_stride: bool = False) -> Any:
        try:
            if (
                type(tensor) in self._plain
                and tensor.dtype is self._dtypes[expected.dtype.name]
                and tensor.is_cpu
                and not tensor.is_neg()
                and (address := tensor.data_ptr())
            ):
                storage = tensor.untyped_storage()
                if tensor.is_contiguous():
                    if address + tensor.nbytes <= storage.data_ptr() + storage.nbytes():
                        return tensor
                elif may_stride and _bytes_reached(tensor) <= storage.nbytes():
                    return tensor
        except RuntimeError:
            pass  # It has no strides or no memory, which the general route explains.
        return self.from_array(NUMPY.checked(tensor, expected, may_stride))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        # The quickest of torch's ways to allocate: it has no keywords to parse.
        return self._blanks[dtype.name].new_empty_strided(shape, _row_major_strides(shape))

    def from_array(self, array: Array) -> Any:
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = np.array(array)
        if array.dtype in _SHARED_TYPES:
            return self._torch.from_numpy(array)
        bits = array.view(f"u{array.itemsize}")
        return self._torch.from_numpy(bits).view(self._dtypes[array.dtype.name])


@functools.lru_cache(maxsize=1024)
def _row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


NUMPY: Framework = _NumPy()


@functools.cache
def torch_framework() -> Framework:
    return _Torch(sys.modules["torch"])


def framework_of(tensors: Sequence[Any]) -> Framework:
    """The framework of the first tensor. The results come back as the same kind of object."""
    if not tensors:
        return NUMPY
    torch = sys.modules.get("torch")
    return torch_framework() if torch and torch.Tensor in type(tensors[0]).__mro__ else NUMPY
