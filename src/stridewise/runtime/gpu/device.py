"""What the launcher needs of a vendor's driver. Handles and device addresses are plain integers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from stridewise.dtypes import Array
from stridewise.runtime.gpu.code import GpuFunction


class Device(Protocol):
    """One GPU. Every other method must be called within `current`, and raises `Error` on failure.

    Copies and launches only join a stream's queue, of which 0 is the default one.
    """

    def current(self) -> AbstractContextManager[None]:
        """Make this the calling thread's GPU, and afterwards restore the one that was."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def upload(self, address: int, array: Array, stream: int) -> None: ...

    def download(self, array: Array, address: int, stream: int) -> None: ...

    def load(self, image: bytes) -> int: ...

    def unload(self, module: int) -> None: ...

    def find(self, module: int, function: GpuFunction) -> int: ...

    def launch(
        self, handle: int, function: GpuFunction, groups: int, arguments: int, stream: int
    ) -> None:
        """`arguments` is the address of an array of the addresses of the kernel's arguments."""

    def synchronize(self, stream: int) -> None: ...

    def drain(self) -> None:
        """Wait for all streams."""


class Binaries(Protocol):
    """A plan's kernels in the form that a vendor's driver loads."""

    @property
    def is_for_rocm(self) -> bool: ...

    def open(self, ordinal: int) -> Device:
        """That GPU, or an `Error` that says what this machine lacks to run the code."""

    def images(self, functions: Sequence[GpuFunction]) -> list[bytes]:
        """What `Device.load` takes, for each function."""
