"""Telling harmless in-place ops from writes that need PyTorch's functionalization."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload

_STATISTICS = {"batch_norm": 5, "instance_norm": 5, "native_batch_norm": 5}
"""Ops whose schemas hide a write to running statistics, if this argument is true."""


def out_of_place(op: Any) -> OpOverload | None:
    """`add` for `add_`, if the two take the same arguments."""
    if not isinstance(op, OpOverload) or torch.Tag.inplace_view in op.tags:
        return None
    name = op._opname
    twin = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), twin, None) if twin != name else None
    found = getattr(packet, op._overloadname, None)
    if not isinstance(found, OpOverload) or found._schema.is_mutable:
        return None
    same = [a.name for a in found._schema.arguments] == [a.name for a in op._schema.arguments]
    return found if same else None


def is_functional(graph: torch.fx.Graph) -> bool:
    """Whether each write in `graph` can be read as making a new tensor, because nothing else sees it."""
    order = {node: i for i, node in enumerate(graph.nodes)}

    def is_private(tensor: torch.fx.Node, writer: torch.fx.Node) -> bool:
        """Whether no input or other live tensor shares the memory of `tensor`."""
        if not isinstance(tensor.target, OpOverload):
            return False
        if not (tensor.target._schema.is_mutable or _is_fresh(tensor)):
            return False  # An earlier write has passed this test itself.
        return all(u is writer or (order[u] < order[writer] and _is_fresh(u)) for u in tensor.users)

    for node in graph.nodes:
        op = node.target
        if isinstance(op, HigherOrderOperator):
            return False
        if not isinstance(op, OpOverload):
            continue
        if op._opname in _STATISTICS and node.args[_STATISTICS[op._opname]]:
            return False
        if op._schema.is_mutable and not (out_of_place(op) and is_private(node.args[0], node)):
            return False
    return True


def _is_fresh(node: torch.fx.Node) -> bool:
    """Whether `node` shares no memory with its arguments. Schemas do not always say: ask the fakes."""

    def storages(node: torch.fx.Node) -> set[int]:
        values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
        return {x.untyped_storage()._cdata for x in values if isinstance(x, torch.Tensor)}

    op = node.target
    if (
        not isinstance(op, OpOverload)
        or op.is_view
        or torch.Tag.maybe_aliasing_or_mutating in op.tags
    ):
        return isinstance(op, OpOverload) and op._opname in _STATISTICS
    return all(storages(node).isdisjoint(storages(source)) for source in node.all_input_nodes)
