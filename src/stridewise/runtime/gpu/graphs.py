"""Queuing a call as one CUDA or HIP graph, where that costs less than launching each kernel.

A graph serves any call with the same steps over the same arena, once the nodes that differ are
patched. So the choice of a graph decides only how long a call takes to queue.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Mapping
from typing import Any

from stridewise.dtypes import Array
from stridewise.runtime.gpu.launches import Call, Launches
from stridewise.runtime.gpu.memory import Gpu
from stridewise.runtime.plan import ARENA

MOST_GRAPHS = 16
"""How many graphs a model keeps on each stream."""
BUILD_COST = 32
"""Building a graph costs more than launching its kernels. Beyond the first few, one is built
for this many calls that lack their own, so sizes that never settle cannot make every call build."""
FREE_BUILDS = 8
_REMEMBERED_SIZES = 64
_FEW_PATCHES = 4


class Kernels:
    """A plan's kernels, loaded on a GPU."""

    def __init__(self, gpu: Gpu, handles: Mapping[str, int]) -> None:
        self.gpu, self.handles = gpu, handles
        is_wanted = os.environ.get("STRIDEWISE_GPU_GRAPHS") != "0"
        self.uses_graphs = is_wanted and gpu.device.most_patches > 0

    def launch(self, call: Call, stream: int) -> None:
        launch = self.gpu.device.launch
        for each in call.select(self.handles):
            launch(each, stream)


class Graph:
    """A chain of a call's launches, and then the copy of its error slots to `errors`."""

    def __init__(self, kernels: Kernels, call: Call, errors: Array) -> None:
        self._device = device = kernels.gpu.device
        self._handles, self._call, self._patches = kernels.handles, call, 0
        made = contextlib.ExitStack()
        kernels.gpu.after(self, made.close)
        graph = device.create_graph()
        made.callback(device.destroy_graph, graph)
        self._nodes: list[int] = []
        for launch in call.select(self._handles):
            self._nodes.append(device.add_launch(graph, self._nodes[-1:], launch))
        if errors.size:
            device.add_download(graph, self._nodes[-1:], errors, call.addresses[ARENA])
        self._executable = device.instantiate(graph)
        made.callback(device.destroy_executable, self._executable)

    @property
    def is_worn_out(self) -> bool:
        return self._patches >= self._device.most_patches

    def replay(self, call: Call, stream: int) -> None:
        """If this raises, the graph is partly patched and must not be used again."""
        if changed := call.differences(self._call):
            for position, launch in zip(changed, call.select(self._handles, changed)):
                self._device.patch(self._executable, self._nodes[position], launch)
            self._patches += len(changed)
        self._call = call
        self._device.replay(self._executable, stream)


class Replayer:
    """Queues one model's calls over one arena, and so on one stream. Threads must take turns.

    Sizes that come again get a graph of their own. Sizes that change a little in each call, as in
    decoding, share one. A call that is unlike those before it launches each kernel.
    """

    def __init__(self, kernels: Kernels, stream: int, errors: Array) -> None:
        """`errors` is pinned memory, where each call leaves its error slots."""
        self._kernels, self._stream, self.errors = kernels, stream, errors
        # Both are in the order of their last use.
        self._calls: dict[Launches, Call] = {}
        self._graphs: dict[Hashable, Graph] = {}
        self._credit = FREE_BUILDS * BUILD_COST

    def queue(self, launches: Launches, addresses: list[int]) -> None:
        same_sizes = self._calls.pop(launches, None)
        if same_sizes and same_sizes.addresses == addresses:
            call = same_sizes
        else:
            call = Call(launches, addresses)
        key = self._choose(call, same_sizes)
        _keep(self._calls, launches, call, _REMEMBERED_SIZES)
        if key is not launches:
            self._credit = min(self._credit + 1, FREE_BUILDS * BUILD_COST)
        if key is None:
            self._kernels.launch(call, self._stream)
            if self.errors.size:
                self._kernels.gpu.device.download(self.errors, addresses[ARENA], self._stream)
            return
        # The graph is out of the cache while it is patched, so Ctrl-C cannot leave it half done.
        graph = self._graphs.pop(key, None)
        if graph is None:
            self._credit -= BUILD_COST
        if graph is None or graph.is_worn_out:
            graph = Graph(self._kernels, call, self.errors)
        graph.replay(call, self._stream)
        _keep(self._graphs, key, graph, MOST_GRAPHS)

    def _choose(self, call: Call, same_sizes: Call | None) -> Hashable | None:
        """The key of the graph to replay, if any: that of these sizes, or the shared one."""
        launches = call.launches
        if not self._kernels.uses_graphs or len(launches.kernels) < 2:
            return None
        latest = next(reversed(self._calls.values()), None)
        for key, earlier in ((launches, same_sizes), (launches.steps, latest)):
            is_affordable = key in self._graphs or self._credit >= BUILD_COST
            if earlier and is_affordable and _is_near(call, earlier):
                return key
        return None


def _is_near(call: Call, other: Call) -> bool:
    """A patch costs about as much as a launch, and the GPU cannot start before the last is made."""
    most = max(len(call.launches.kernels) // 2, _FEW_PATCHES)
    return call.launches.steps == other.launches.steps and len(call.differences(other)) <= most


def _keep(cache: dict[Any, Any], key: Hashable, value: object, most: int) -> None:
    cache[key] = value
    if len(cache) > most:
        del cache[next(iter(cache))]
