"""An array that stays on a GPU between calls, and that the host can still read and write."""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from stridewise.dtypes import BY_NAME, Array
from stridewise.errors import InputError
from stridewise.runtime.allocation import allocate, lend
from stridewise.runtime.tensors import outside_dynamo, to_host


class Mirror(Protocol):
    """A device's copy of an array's bytes. Its memory is freed with it."""

    def upload(self, data: Array) -> None: ...

    def download(self, data: Array) -> None: ...


_Mirror = TypeVar("_Mirror", bound=Mirror)


class DeviceArray:
    """An argument that moves to the GPU at its first call, and is updated there.

    `numpy()` brings it back. While that array or a view of it is alive, calls treat this one as
    any other array on the host, so no view ever shows old values. On the CPU it is only an array.
    """

    def __init__(self, values: Any) -> None:
        """Copy an array or a tensor."""
        array = to_host(unwrapped(values), "values")
        outside_dynamo(self._start)(array.shape, array.dtype)
        self.numpy()[...] = array

    @classmethod
    def zeros(cls, shape: int | Sequence[int], dtype: Any) -> DeviceArray:
        """The arguments are those of `np.zeros`."""
        try:
            sizes = tuple(map(operator.index, np.atleast_1d(shape)))
            dtype = np.dtype(dtype)
        except (TypeError, ValueError):
            raise InputError(
                "DeviceArray.zeros takes a shape of integers and a NumPy dtype, such as 'float32', "
                f"not {shape!r} and {dtype!r}."
            ) from None
        array = cls.__new__(cls)
        outside_dynamo(array._start)(sizes, dtype)
        return array

    def _start(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if dtype.name not in BY_NAME:
            raise InputError(f"A DeviceArray cannot hold {dtype}, which no model takes.")
        if min(shape, default=0) < 0:
            raise InputError(f"A DeviceArray cannot have the shape {list(shape)}.")
        self.shape, self.dtype = shape, dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self._bytes = allocate(self.nbytes)
        self._loan: Callable[[], Array | None] = lambda: None
        self._mirror: Mirror | None = None
        self._place: object = None
        self._is_host_current, self._is_mirror_current = True, False
        self._lock = threading.Lock()

    def numpy(self) -> Array:
        """The array itself, to read or write. Let go of it, or it travels with every call."""
        return outside_dynamo(self._lend)()

    def _lend(self) -> Array:
        with self._lock:
            self._fetch()
            self._is_mirror_current = False
            if (loan := self._loan()) is None:
                self._loan = weakref.ref(loan := lend(self._bytes))
        return loan.view(self.dtype).reshape(self.shape)

    @property
    def is_lent(self) -> bool:
        """Whether a result of `numpy`, or a view of one, is alive."""
        return self._loan() is not None

    @property
    def footprint(self) -> Array:
        """The host's memory, for its address and its type. Its values may be old."""
        return self._bytes.view(self.dtype).reshape(self.shape)

    def mirror(self, place: object, new_mirror: Callable[[], _Mirror]) -> _Mirror:
        """The current values on a device, for one call. To change them it needs a `Writing`.

        There is one mirror at a time, so the array goes through the host to another `place`.
        """
        with self._lock:
            if self._mirror is None or place != self._place:
                self._fetch()
                self._mirror, self._is_mirror_current = None, False
                self._mirror, self._place = new_mirror(), place
            if not self._is_mirror_current:
                self._mirror.upload(self._bytes)
                self._is_mirror_current = not self.is_lent
            return cast(_Mirror, self._mirror)

    def _note_write(self) -> None:
        with self._lock:
            self._is_host_current, self._is_mirror_current = False, True

    def _fetch(self) -> None:
        if not self._is_host_current:
            assert self._mirror
            self._mirror.download(self._bytes)
            self._is_host_current = True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceArray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceArray({list(self.shape)}, {self.dtype})"


class Writing:
    """Surrounds a call that writes the mirrors of the `DeviceArray`s among some tensors.

    They are told at both ends: Ctrl-C can skip the last, and another thread can read in between.
    This is no generator, since an interrupted one would tell them whenever it is collected.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._arrays = [x for x in tensors if type(x) is DeviceArray]

    def __enter__(self) -> None:
        for array in self._arrays:
            array._note_write()

    def __exit__(self, *_: object) -> None:
        self.__enter__()


def unwrapped(tensor: Any) -> Any:
    """The host's array of a `DeviceArray`. Anything else is returned as it is."""
    return tensor.numpy() if type(tensor) is DeviceArray else tensor
