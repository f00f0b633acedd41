"""Traces several calls ("runs") of a model in one graph, and tells if two compute the same."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import free_symbols

from stridewise.frontend.eager_layout import storages
from stridewise.frontend.mutation import written_by
from stridewise.frontend.threads import outside_the_trace
from stridewise.runtime.tensors import to_host
from stridewise.torch_private import FakeTensor, is_random, op_name, storage_id
from stridewise.torch_private.export import detect_fake_mode, example_value

_READ_NO_VALUES = {
    *("sym_size", "sym_numel", "sym_stride", "_assert_tensor_metadata"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
    *("zeros_like", "ones_like", "full_like", "empty_like"),
}
_READ_ONLY_THE_FIRST = {"type_as", "expand_as", "view_as", "reshape_as"}
_MAY_DO_NOTHING = {"contiguous", "to", "type_as", "alias", "detach", "detach_"}
_OVERWRITE = {"copy_", "fill_", "zero_"}


class Run(NamedTuple):
    nodes: Sequence[Node]
    inputs: Sequence[Any]
    """The node of each tensor argument, at the start of the run."""
    outputs: Sequence[Any]
    """The node of each output, or its value if it is not in the graph."""
    structure: str


def tracer() -> Any:
    mode: Any = get_proxy_mode()
    return mode.tracer


def node_of(value: Any) -> Any:
    slot = get_proxy_slot(value, tracer(), None) if isinstance(value, FakeTensor) else None
    return slot.proxy.node if slot else value


def constants(nodes: Iterable[Node]) -> Iterator[tuple[torch.Tensor, int]]:
    """The real tensors that ops were given, with the storages of the fakes that they became."""
    mode: Any = detect_fake_mode()
    for node in nodes:
        tensor = getattr(tracer().root, str(node.target)) if node.op == "get_attr" else None
        is_literal = any(x.target is torch.ops.aten.lift_fresh_copy.default for x in node.users)
        if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and not is_literal:
            with outside_the_trace():
                fake = mode.from_tensor(tensor, static_shapes=True)
            yield from ((tensor, x) for x in (storage_id(fake), *storages(node)))


def written_storages(nodes: Iterable[Node]) -> set[int]:
    return {x for node in nodes for target in written_by(node) for x in storages(target)}


def kept(first: Run, second: Run) -> set[int]:
    """The storages of the run `first` that the run `second` reads or returns."""
    read = {x for node in second.nodes for x in node.all_input_nodes}
    read |= {x for x in second.outputs if isinstance(x, Node)}
    return {x for node in read & {*first.nodes, *first.inputs} for x in storages(node)}


def varying(run: Run, live: Collection[int]) -> set[int]:
    """The storages whose values depend on the arguments, on random ops, or on those in `live`."""
    found = {x for node in run.inputs for x in storages(node)} | set(live)
    numbers: set[Node] = set()
    for node in run.nodes:
        reads_varying = any(x in numbers or storages(x) & found for x in _values_read(node))
        if is_random(node.target) or reads_varying:
            found |= storages(node) | written_storages([node])
            numbers.add(node)
    return found


def scratch(run: Run) -> set[int]:
    """The storages that `run` overwrites, at static positions, before it reads them."""
    overwritten: set[int] = set()
    read: set[int] = set()
    stale: set[int] = set()
    for node in run.nodes:
        targets = written_by(node)
        overwrites = op_name(node.target) in _OVERWRITE or "out" in node.kwargs
        if targets or not getattr(node.target, "is_view", False):
            sources = (x for x in _values_read(node) if not (overwrites and x in targets))
            read |= {x for source in sources for x in storages(source)}
        for target in targets:
            moves = free_symbols(target.meta["val"]) or not overwrites
            stale |= storages(target) if moves else storages(target) & read
            overwritten |= storages(target)
    return overwritten - stale


def _is_identity(node: Node) -> bool:
    if node.target is torch.ops.aten.slice.Tensor:
        return node.args[2:] == (0, sys.maxsize)
    if op_name(node.target) not in _MAY_DO_NOTHING:
        return False
    return bool(node.meta["val"].dtype == node.all_input_nodes[0].meta["val"].dtype)


def _values_read(node: Node) -> list[Node]:
    name = op_name(node.target)
    if name in _READ_NO_VALUES:
        return []
    return node.all_input_nodes[:1] if name in _READ_ONLY_THE_FIRST else node.all_input_nodes


class ValueNumbering:
    """Gives nodes the same number if they apply the same op to the same operands."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._inputs: dict[Node, str] = {}
        self._checksums: dict[int, tuple[Any, str]] = {}

    def of(self, run: Run, positions: Sequence[int], caches: Collection[int] = ()) -> Any:
        """A value that is equal for runs with the same results and the same writes.

        `positions` says which argument each input stands for. Writes to `caches` are ignored.
        """
        self._inputs |= {x: f"input{i}" for x, i in zip(run.inputs, positions)}
        known: dict[Node, Any] = {**self._inputs}
        own, effects = set(run.nodes), []
        for node in tracer().graph.nodes:
            if node in known:
                continue
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and value.node.hint is not None:
                known[node] = example_value(value)  # A later run may have it as a constant.
                continue
            if _is_identity(node):
                known[node] = known[node.all_input_nodes[0]]
                continue
            number = f"%{self._numbers.setdefault(self._spelled(node, known), len(self._numbers))}"
            targets = written_by(node)
            is_its_target = targets and storages(node) and storages(node) == storages(targets[0])
            known[node] = known[targets[0]] if is_its_target else number
            if targets and node in own and written_storages([node]).isdisjoint(caches):
                effects.append(number)
        outputs = [known[x] if isinstance(x, Node) else self._constant(x) for x in run.outputs]
        return run.structure, outputs, effects

    def _spelled(self, node: Node, known: Mapping[Node, Any]) -> str:
        if node.op == "get_attr":
            return str(self._constant(getattr(tracer().root, str(node.target))))
        operands = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
        is_view = node.target is torch.ops.aten.view.default  # A view counts as a reshape.
        return f"{torch.ops.aten.reshape.default if is_view else node.target}{operands}"

    def _constant(self, value: Any) -> str | int:
        if isinstance(value, torch.SymInt) and value.node.hint is not None:
            return example_value(value)
        if isinstance(value, torch.fx.GraphModule):
            return value.code
        if not isinstance(value, torch.Tensor) or isinstance(value, FakeTensor):
            return type(value).__name__
        if id(value) not in self._checksums:
            with outside_the_trace():
                checksum = zlib.crc32(to_host(value).ravel().view(np.uint8).data)
                self._checksums[id(value)] = value, f"{value.dtype}{value.shape}{checksum}"
        return self._checksums[id(value)][1]
