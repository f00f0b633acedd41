"""Arguments of a `torch.compile` graph that share memory.

AOTAutograd builds the way in which its examples overlap into the graph, and does not check later
calls. So a graph is traced for arguments that lie apart, and each call that writes is checked here.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch._prims_common import compute_required_storage_length
from torch.fx import Node

from stridewise.runtime.placement import find_clash
from stridewise.runtime.tensors import footprint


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
    """A fake tensor with the symbols of `traced`, in a storage of its own."""
    geometry: Any = traced.shape, traced.stride(), traced.storage_offset()
    mode: Any = TracingContext.get().fake_mode
    with mode, torch.enable_grad():
        length = compute_required_storage_length(*geometry)
        storage = torch.empty(length, dtype=real.dtype, device=real.device)
        fake = storage.as_strided(*geometry).detach()
        if real.is_leaf:
            return fake.requires_grad_(real.requires_grad)
        return fake.copy_(fake.new_empty((), requires_grad=True))  # Only a leaf refuses writes.


def overlaps(arguments: Sequence[Any], written: Collection[int]) -> bool:
    """Whether an argument at one of the positions in `written` shares memory with another."""
    tensors = {i: x for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)}
    storages = (x.untyped_storage() for x in tensors.values())
    spans = sorted((storage.data_ptr(), storage.nbytes()) for storage in storages)
    if all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans)):
        return False
    return bool(find_clash({i: footprint(x) for i, x in tensors.items()}, written))
