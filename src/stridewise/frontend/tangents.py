"""The backward pass of a graph of which the loss used only some results.

Eager skips the others. AOTAutograd gives them gradients of zeros, which become NaN where a
derivative is infinite, and zeros where eager leaves `None`, so that an optimizer takes a step.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput, TangentAOTInput
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from stridewise.frontend.aot import Run

aten = torch.ops.aten


def differentiable_results(graph: Graph) -> dict[Node, int]:
    """For the tangents of the model's own results: the position of each among the results."""
    described = ((x, x.meta.get("desc")) for x in graph.find_nodes(op="placeholder"))
    outputs = ((x, what.output) for x, what in described if isinstance(what, TangentAOTInput))
    return {x: output.idx for x, output in outputs if isinstance(output, PlainAOTOutput)}


class UnusedResults(threading.local):
    """Carries the news from autograd, which sees the missing gradients, to the backward graph."""

    positions: frozenset[int] = frozenset()

    def watch(self, results: Sequence[torch.Tensor], differentiable: Collection[int]) -> None:
        slots = {i: results[i].output_nr for i in differentiable}

        def note(gradients: Sequence[torch.Tensor | None]) -> None:
            self.positions = frozenset(i for i, slot in slots.items() if gradients[slot] is None)

        if step := results[min(differentiable)].grad_fn:
            step.register_prehook(note)

    def skipping(self, backward: GraphModule, compile_: Callable[[GraphModule], Run]) -> Run:
        """`backward`, with a variant for each set of results that turns out to be unused."""
        whole = compile_(backward)
        variant = functools.cache(lambda unused: compile_(_without(backward, unused)))

        def call(arguments: list[Any]) -> list[Any]:
            unused, self.positions = self.positions, frozenset()
            return (variant(unused) if unused else whole)(arguments)

        return call


def _without(backward: GraphModule, unused: Collection[int]) -> GraphModule:
    """Gradients that come only from the `unused` results are `None`, or zeros within a sum."""
    graph = Graph()
    graph.output(graph.graph_copy(backward.graph, {}))
    placeholders = graph.find_nodes(op="placeholder")
    flowing = {x for x in placeholders if isinstance(x.meta.get("desc"), TangentAOTInput)}
    missing = {x for x, position in differentiable_results(graph).items() if position in unused}
    for node in graph.nodes:
        sources = flowing.intersection(node.all_input_nodes)
        if sources and _holds_tensors(node):
            flowing.add(node)
            if sources <= missing:
                missing.add(node)
    end = graph.output_node()
    end.args = torch.fx.node.map_arg(end.args, lambda x: None if x in missing else x)
    present = flowing - missing
    for node in [x for x in graph.nodes if x in present]:
        for source in missing.intersection(node.all_input_nodes):
            with graph.inserting_before(node):
                zeros = graph.call_function(aten.zeros_like.default, (source,))
            zeros.meta = source.meta
            node.replace_input_with(source, zeros)
    return GraphModule(backward, graph)


def _holds_tensors(node: Node) -> bool:
    return any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(node.meta.get("val")))
