"""Copies that become views at a size of 1, where a later write would then reach through them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from stridewise.frontend.eager_layout import lineage, storages
from stridewise.frontend.sizes import example_value

_VIEW_OR_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}


def written_copies(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    """The ops that copied the examples, and would change the results if they gave a view."""
    nodes = list(graph.nodes)
    writes = [i for i, x in enumerate(nodes) if _is_write(x)]

    def is_seen(written: torch.fx.Node, other: torch.fx.Node, start: int) -> bool:
        first = next((i for i in writes if i > start and storages(nodes[i]) & storages(written)), 0)
        readers = (x for node in nodes[first + 1 :] for x in node.all_input_nodes)
        is_argument = lineage(other)[0].op == "placeholder"
        return first > 0 and (is_argument or any(storages(x) & storages(other) for x in readers))

    for i, node in enumerate(nodes if writes else ()):
        if getattr(node.target, "_opname", "") in _VIEW_OR_COPY:
            source = node.all_input_nodes[0]
            is_copy = storages(node).isdisjoint(storages(source))
            if is_copy and (is_seen(node, source, i) or is_seen(source, node, i)):
                yield node


def stays_a_copy(node: torch.fx.Node) -> Iterator[Any]:
    """Facts that rule out each set of sizes which makes a view of it by being 1."""
    source = node.all_input_nodes[0].meta["val"]
    symbols = [] if free_unbacked_symbols(source) else list(free_symbols(source))
    for count in range(1, len(symbols) + 1):
        for ones in itertools.combinations(symbols, count):
            if _is_view(node, source, dict.fromkeys(ones, 1)):
                yield sympy.Gt(sum(ones), count, evaluate=False)


def _is_view(node: Any, source: torch.Tensor, given: Mapping[Any, int]) -> bool:
    def concrete(number: Any) -> int:
        if isinstance(number, int):
            return number
        create = number.node.shape_env.create_symintnode
        return max(example_value(create(number.node.expr.subs(given), hint=None)), 0)

    rows = source.shape, source.stride(), node.meta["val"].shape
    shape, strides, wanted = ([*map(concrete, row)] for row in rows)
    with unset_fake_temporarily():
        x = torch.empty_strided(shape, strides, device="meta")
        if node.target._opname == "contiguous":
            return x.is_contiguous(**node.kwargs)
        return x.numel() == torch.Size(wanted).numel() and x.reshape(wanted)._base is x


def _is_write(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
