"""Traces each distinct call of an op once. Equal layers then only copy the first one's nodes.

Nearly all the time of a trace goes into finding the sizes and strides of each op's results. Those
depend only on the op and on its operands' types, so a later call with the same ones gets copies of
the first call's nodes and fake tensors. The model's own Python still runs for every layer, so it
does not matter what tells the layers apart, or what they change.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.node import map_arg

from stridewise.frontend.mutation import written_by
from stridewise.frontend.origins import innermost_frame
from stridewise.frontend.size_guards import records_branches
from stridewise.frontend.state import runs
from stridewise.torch_private import (
    DisableTorchFunction,
    FakeTensor,
    OpOverload,
    is_functorch_wrapped,
    lazy_clone,
    storage_id,
)
from stridewise.torch_private.export import (
    add_constant,
    add_copy,
    detached,
    is_plain_fake,
    making_fakes,
    track,
    wrap_as_fake,
)

_CONSTANTS = {
    *(type(None), type(...), bool, int, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}
_REAL = torch.Tensor, torch.nn.Parameter
_SEQUENCES = tuple, list, torch.Size
_NEVER_REPLAYED = {torch.Tag.inplace_view, torch.Tag.data_dependent_output}


class _Unique(Exception):
    """The call is not known to equal any other."""


class _Result(NamedTuple):
    node: Node | None
    """The op that made the tensor, or wrote to it."""
    operand: int | None
    """The tensor's position, if it is one of the operands."""


class _Recording(NamedTuple):
    """The first call of its kind."""

    operands: Sequence[Node | None]
    """The node of each tensor operand. A real tensor has one only if an op has read it."""
    storages: Sequence[int]
    nodes: Sequence[Node]
    result: Any
    """A `_Result` or None, or a sequence of those."""


class Replays:
    """Makes the calls of one export."""

    def __init__(self) -> None:
        self._tracer = runs.tracer()
        self._recordings: dict[Hashable, _Recording | None] = {}

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors: list[Any] = []
        try:
            key = self._key(func, (args, *kwargs.items()), tensors)
        except _Unique:
            return func(*args, **kwargs)
        if recording := self._recordings.get(key):
            with DisableTorchFunction():
                return self._replay(recording, tensors)
        if key in self._recordings:
            return func(*args, **kwargs)
        self._recordings[key], last = None, self._last_node()
        operands = [runs.node_of(x) if type(x) is FakeTensor else None for x in tensors]
        result = func(*args, **kwargs)
        with contextlib.suppress(_Unique), DisableTorchFunction():
            self._recordings[key] = self._record(tensors, operands, last, result)
        return result

    def _key(self, func: Any, arguments: Any, tensors: list[Any]) -> Hashable:
        """All that decides the nodes of a call. Its tensors are added to `tensors`."""
        firsts: dict[Hashable, int] = {}

        def described(x: Any) -> Any:
            kind = type(x)
            if kind in _CONSTANTS:
                return kind, x
            if kind is float:
                return kind, x.hex()
            if kind is torch.SymInt:
                return kind, x.node.expr
            if kind in _SEQUENCES:
                return kind, *map(described, x)
            if kind is slice:
                return kind, described((x.start, x.stop, x.step))
            if not ((kind in _REAL or is_plain_fake(self._tracer, x)) and _is_dense(x)):
                raise _Unique
            aliasing = [firsts.setdefault(y, len(tensors)) for y in (id(x), (storage_id(x),))]
            tensors.append(x)
            layout = described((*x.shape, *x.stride(), x.storage_offset()))
            return kind, x.dtype, x.device, x.requires_grad, layout, *aliasing

        mode: Any = get_proxy_mode()
        if not (mode and mode.tracer is self._tracer and _is_torchs_own(func)):
            raise _Unique
        if torch.is_grad_enabled() or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise _Unique
        with DisableTorchFunction():
            description = described(arguments)
        if not any(type(x) is FakeTensor for x in tensors):
            raise _Unique  # Such an op may be computed at once, so its values count.
        return func, description, torch.get_default_dtype(), records_branches()

    def _last_node(self) -> Node:
        last: Node = next(reversed(self._tracer.graph.nodes))
        return last

    def _record(
        self, tensors: Sequence[Any], operands: list[Node | None], node: Node, result: Any
    ) -> _Recording:
        """Describe the call that made the nodes after `node`."""
        storages = [*map(storage_id, tensors)]
        dtypes = {key: x.dtype for key, x in zip(storages, tensors)}
        nodes: list[Node] = []
        while node is not self._last_node():
            node = node.next
            if node.op == "get_attr":
                read = getattr(self._tracer.root, str(node.target))
                positions = [i for i, x in enumerate(tensors) if x is read]
                if len(positions) != 1 or operands[positions[0]]:
                    raise _Unique
                operands[positions[0]] = node
                # No result may be a view of a real tensor, since `Buffers` looks for writes there.
                dtypes |= {key: None for _, key in runs.constants([node])}
            elif not _is_size(node):  # The node of a size serves all later calls as it is.
                others = (x for x in node.all_input_nodes if x not in (*nodes, *operands))
                is_closed, value = all(map(_is_size, others)), node.meta.get("val")
                if not (is_closed and _is_replayable(node) and _can_copy(value, dtypes)):
                    raise _Unique
                nodes.append(node)

        def recorded(x: Any) -> _Result | None:
            if x is None:
                return None
            if not is_plain_fake(self._tracer, x):
                raise _Unique
            node = runs.node_of(x)
            operand = next((i for i, y in enumerate(tensors) if y is x), None)
            if operand is None and node not in nodes:
                raise _Unique
            return _Result(node if node in nodes else None, operand)

        return _Recording(operands, storages, nodes, _each(recorded, result))

    def _replay(self, first: _Recording, tensors: Sequence[Any]) -> Any:
        tracer, frame = self._tracer, innermost_frame()
        mode = next(x.fake_mode for x in tensors if type(x) is FakeTensor)
        owners = dict(zip(first.storages, tensors))
        copies: dict[Node, Node] = {}
        made: dict[Node, Any] = {}

        def make(like: Any) -> Any:
            if (owner := owners.get(storage_id(like))) is None:
                plain = lazy_clone(like)  # `empty_strided` would compute the storage's size again.
            else:
                plain = torch.as_strided(owner, like.shape, like.stride(), like.storage_offset())
            fake = wrap_as_fake(mode, plain, like.fake_device, like.requires_grad)
            owners.setdefault(storage_id(like), fake)
            return fake

        with making_fakes(mode):
            for node, x in zip(first.operands, tensors):
                if node and type(x) is FakeTensor:
                    copies[node] = runs.node_of(x)
                elif node:
                    copies[node] = add_constant(tracer, x)
                    copies[node].meta["val"] = make(node.meta["val"])
            for node in first.nodes:
                arguments = map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
                copies[node] = add_copy(tracer, node, *arguments, frame)
                made[node] = _each(make, node.meta["val"])
                # The graph keeps its own fake, since the model may reshape this one in place.
                copies[node].meta["val"] = _each(detached, made[node])
        for node in first.nodes:
            for target in written_by(node):  # Fakes remember their `item()` until this.
                torch.autograd.graph.increment_version(copies[target].meta["val"])

        def result(x: _Result | None) -> Any:
            if x is None:
                return None
            tensor = made[x.node] if x.operand is None else tensors[x.operand]  # type: ignore[index]
            if x.node:
                track(tracer, tensor, copies[x.node])
            return tensor

        return _each(result, first.result)


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """`function` of a single value, or of each in a plain sequence."""
    return type(value)(map(function, value)) if type(value) in (tuple, list) else function(value)


def _can_copy(value: Any, dtypes: dict[int, Any]) -> bool:
    """`dtypes` has the type of each storage so far. A view may not change it."""
    return all(
        type(x) is FakeTensor
        and _is_dense(x)
        and dtypes.setdefault(storage_id(x), x.dtype) == x.dtype
        for x in (value if type(value) in (tuple, list) else [value])
    )


def _is_dense(x: torch.Tensor) -> bool:
    is_odd = x.is_nested or x.is_quantized or x.is_complex() or x.is_neg()
    return x.layout is torch.strided and not is_odd and not is_functorch_wrapped(x)


def _is_size(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.SymInt | torch.SymBool) and value.node.hint is not None


def _is_replayable(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload):
        return op is operator.getitem
    has_new_sizes = bool(node.meta.get("unbacked_bindings"))
    return op.namespace == "aten" and _NEVER_REPLAYED.isdisjoint(op.tags) and not has_new_sizes


def _is_torchs_own(func: Any) -> bool:
    """Whether `func` runs none of the user's code, which might have effects."""
    owner = getattr(func, "__objclass__", func)
    return str(getattr(owner, "__module__", "")).partition(".")[0] == "torch"
