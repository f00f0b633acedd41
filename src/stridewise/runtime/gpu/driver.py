"""What the launcher asks of NVIDIA's and AMD's drivers."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import Protocol

from stridewise.dtypes import Array
from stridewise.runtime.gpu.code import GpuFunction

DEFAULT_STREAM = 0

Launch = tuple[int, GpuFunction, int, int]
"""A kernel's handle, its description, its number of workgroups, and the address of an array of the
addresses of its arguments. The driver has copied the arguments when it returns."""


class Device(Hashable, Protocol):
    """One GPU, through its vendor's driver. Handles and device addresses are plain integers.

    Every other method must be called within `current`, and raises `Error` on failure.
    Copies, launches and replays only join a stream's queue.
    """

    @property
    def most_patches(self) -> float:
        """How often one executable graph may be patched. It is 0 if graphs cannot be used."""

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Make this the calling thread's GPU, and afterwards restore the one that was."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def allocate_pinned(self, size: int) -> int:
        """Memory of the host that a graph may copy to."""

    def free_pinned(self, address: int) -> None: ...

    def upload(self, address: int, array: Array, stream: int) -> None: ...

    def download(self, array: Array, address: int, stream: int) -> None: ...

    def load(self, image: bytes) -> int: ...

    def unload(self, module: int) -> None: ...

    def find(self, module: int, function: GpuFunction) -> int: ...

    def launch(self, launch: Launch, stream: int) -> None: ...

    def is_capturing(self, stream: int) -> bool:
        """Whether the stream's work goes into a graph of the caller's, and does not run."""

    def synchronize(self, stream: int) -> None: ...

    def drain(self) -> None:
        """Wait for all streams."""

    def create_graph(self) -> int: ...

    def add_launch(self, graph: int, after: Sequence[int], launch: Launch) -> int:
        """Returns a node, which waits for the nodes `after`."""

    def add_download(
        self, graph: int, after: Sequence[int], pinned: Array, address: int
    ) -> int: ...

    def instantiate(self, graph: int) -> int:
        """Returns an executable graph. The nodes are named by `graph`, which must be kept."""

    def patch(self, executable: int, node: int, launch: Launch) -> None:
        """Change a node's workgroups and arguments. Replays that are queued keep the old ones."""

    def replay(self, executable: int, stream: int) -> None: ...

    def destroy_executable(self, executable: int) -> None:
        """Replays that are queued still run."""

    def destroy_graph(self, graph: int) -> None: ...
