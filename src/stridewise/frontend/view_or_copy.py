"""Guards for ops like `reshape`, whose copy becomes a view at size 1 and so aliases a write."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from stridewise.frontend.eager_layout import VIEW_OR_COPY, storages, view_chain
from stridewise.torch_private import is_mutating, op_name, unset_fake_temporarily, view_base
from stridewise.torch_private.export import example_value


def written_copies(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    """The ops that made a copy for the examples, where a view would change the results."""
    nodes = list(graph.nodes)
    writes = [i for i, x in enumerate(nodes) if is_mutating(x.target)]

    def is_seen(written: torch.fx.Node, other: torch.fx.Node, start: int) -> bool:
        """Whether `written` is mutated after node `start`, and `other` is observed after that."""
        first = next((i for i in writes if i > start and storages(nodes[i]) & storages(written)), 0)
        readers = (x for node in nodes[first + 1 :] for x in node.all_input_nodes)
        is_argument = view_chain(other)[0].op == "placeholder"
        return first > 0 and (is_argument or any(storages(x) & storages(other) for x in readers))

    if not writes:
        return
    for i, node in enumerate(nodes):
        if op_name(node.target) in VIEW_OR_COPY:
            source = node.all_input_nodes[0]
            is_copy = storages(node).isdisjoint(storages(source))
            if is_copy and (is_seen(node, source, i) or is_seen(source, node, i)):
                yield node


def stays_a_copy(node: torch.fx.Node) -> Iterator[Any]:
    """Guards that exclude each set of sizes for which, if all are 1, `node` would be a view."""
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
        if op_name(node.target) == "contiguous":
            return x.is_contiguous(**node.kwargs)
        return x.numel() == torch.Size(wanted).numel() and view_base(x.reshape(wanted)) is x
