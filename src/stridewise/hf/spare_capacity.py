"""Whether a traced step can tell the cache's spare capacity from tokens that are masked out.

A step is fastest when attention reads the whole cache, since its sizes then rarely change. That
is wrong for a model that takes the number of keys for the length of the text, or that adds its
mask to the scores: a row that is all padding would then average the spare keys too.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from stridewise.torch_private import op_name

_SHAPED_BY_A_SIZE = {"arange", "expand", "reshape", "view"}
_KEEP_KEYS_APART = {
    *("__and__", "__or__", "alias", "contiguous", "to", "where"),
    *("expand", "permute", "reshape", "transpose", "unsqueeze", "view"),
    *("index", "index_put", "select", "slice"),
}
"""Ops that, like pointwise ones, do not mix keys, provided that the result keeps the keys' axis."""
_Number = torch.SymInt | torch.SymFloat | torch.SymBool


def ignores_spare_capacity(nodes: Iterable[Node], mask: Node, cache: Node) -> bool:
    """Whether the keys' axis is only passed along to masked attention, and has no other use.

    `nodes` are its ops, and `mask` and `cache` its inputs. Arithmetic on the capacity counts only
    once its result reaches a tensor.
    """
    # Until the trace ends, each input has a symbol of its own for the capacity.
    capacity = free_symbols([mask.meta["val"].shape[-1], cache.meta["val"].shape[-2]])
    masked = {mask}
    for node in nodes:
        if any(x in masked for x in node.all_input_nodes):
            masked.add(node)
        value = node.meta.get("val")
        operands = [x for x in node.all_input_nodes if _varies_with(x.meta.get("val"), capacity)]
        name = op_name(node.target)
        if not operands or isinstance(value, _Number | int) or name == "_assert_tensor_metadata":
            continue
        if name == "scaled_dot_product_attention":
            given = dict(zip(("query", "key", "value", "attn_mask"), node.args)) | dict(node.kwargs)
            hiding: Any = given.get("attn_mask")
            is_harmless = hiding in masked and hiding.meta["val"].dtype is torch.bool
        elif any(isinstance(x.meta["val"], _Number) for x in operands):
            is_harmless = name in _SHAPED_BY_A_SIZE and _has_axis(value, capacity)
        else:
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
            is_harmless = (is_pointwise or name in _KEEP_KEYS_APART) and _has_axis(value, capacity)
        if not is_harmless:
            return False
    return True


def _varies_with(value: Any, capacity: Any) -> bool:
    if not isinstance(value, torch.Tensor | _Number):
        return False
    sizes = value.shape if isinstance(value, torch.Tensor) else value
    return not capacity.isdisjoint(free_symbols(sizes))


def _has_axis(value: Any, capacity: Any) -> bool:
    shape = value.shape if isinstance(value, torch.Tensor) else ()
    return any(isinstance(n, torch.SymInt) and n.node.expr in capacity for n in shape)
