"""Guards on the aliasing and the storage offsets of a `torch.compile` graph's arguments.

AOTAutograd specializes a graph on its examples' overlaps and offsets, and does not check later
calls. So we trace with arguments that do not alias, and check each call where that matters.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from stridewise.frontend.eager_layout import view_chain
from stridewise.runtime.placement import find_clash
from stridewise.runtime.tensors import footprint
from stridewise.torch_private.compile import TracingContext, compute_required_storage_length


def apart(examples: Sequence[Any], placeholders: Sequence[Node]) -> list[Any]:
    """`examples`, with a fake tensor in place of each that shares an earlier one's storage."""
    separate, seen = list(examples), set()
    for i, (x, node) in enumerate(zip(examples, placeholders)):
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided:
            if x.untyped_storage() in seen:
                separate[i] = _alone(node.meta["example_value"], x)
            seen.add(x.untyped_storage())
    return separate


def _alone(traced: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """A fake tensor with the symbolic sizes and strides of `traced`, in a storage of its own."""
    geometry: Any = traced.shape, traced.stride(), traced.storage_offset()
    mode: Any = TracingContext.get().fake_mode
    with mode, torch.enable_grad():
        length = compute_required_storage_length(*geometry)
        storage = torch.empty(length, dtype=real.dtype, device=real.device)
        fake = storage.as_strided(*geometry).detach()
        if real.is_leaf:
            return fake.requires_grad_(real.requires_grad)
        return fake.copy_(fake.new_empty((), requires_grad=True))  # A non-leaf, so it is writable.


def overlaps(arguments: Sequence[Any], written: Collection[int]) -> bool:
    """Whether an argument at one of the positions in `written` shares memory with another."""
    tensors = {i: x for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    storages = (x.untyped_storage() for x in tensors.values())
    spans = sorted((storage.data_ptr(), storage.nbytes()) for storage in storages)
    if all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans)):
        return False
    return bool(find_clash({i: footprint(x) for i, x in tensors.items()}, written))


def assumed_offsets(graph: Graph) -> dict[int, int]:
    """The storage offsets of the arguments that `as_strided` reads at an absolute offset."""
    views = graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
    owners = {view_chain(x)[0] for x in views if len(x.args) > 3 and x.args[3] is not None}
    arguments = enumerate(graph.find_nodes(op="placeholder"))
    offsets = {i: x.meta["val"].storage_offset() for i, x in arguments if x in owners}
    return {i: offset for i, offset in offsets.items() if isinstance(offset, int)}
