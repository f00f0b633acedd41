"""The backward pass of a graph when the loss uses only some of its results.

Eager skips the unused results, but AOTAutograd gives them tangents of zeros. Those become NaN where
a derivative is infinite. They also give zeros where eager gives `None`, and an optimizer would then
take a step.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from stridewise.errors import UnsupportedError
from stridewise.frontend.torch_compile.aot import Run
from stridewise.torch_private import backward_hooks, leaves_of, pytree
from stridewise.torch_private.compile import PlainAOTOutput, TangentAOTInput

aten = torch.ops.aten


def differentiable_results(graph: Graph) -> dict[Node, int]:
    """Maps each tangent of a result that the user sees to the position of that result."""
    described = ((x, x.meta.get("desc")) for x in graph.find_nodes(op="placeholder"))
    outputs = ((x, what.output) for x, what in described if isinstance(what, TangentAOTInput))
    return {x: output.idx for x, output in outputs if isinstance(output, PlainAOTOutput)}


def inner_results(module: GraphModule, differentiable: Collection[int]) -> dict[int, set[int]]:
    """For each result that other results are computed from: the positions of those others."""
    results = pytree.tree_leaves(module.graph.output_node().args)
    users: dict[Node, set[int]] = {results[i]: {i} for i in differentiable}
    for node in reversed(module.graph.nodes):
        examples = pytree.tree_leaves(node.meta.get("example_value"))
        if node in users and any(getattr(x, "requires_grad", False) for x in examples):
            for source in node.all_input_nodes:
                users.setdefault(source, set()).update(users[node])
    return {i: others for i in differentiable if (others := users[results[i]] - {i})}


def refuse_partial_gradients(
    results: Sequence[torch.Tensor], inner: Mapping[int, set[int]]
) -> None:
    """Make backward raise if a hook watches an inner result: it sees part of the gradient."""
    for position, others in inner.items():
        result, slots = results[position], [results[i].output_nr for i in others]
        if step := result.grad_fn:
            result.register_hook(lambda _: None).remove()  # This creates the dict of hooks.
            hooks, alive = backward_hooks(result), weakref.ref(result)
            step.register_prehook(functools.partial(_check_unobserved, hooks, alive, slots))


def _check_unobserved(hooks: Any, alive: Any, slots: Sequence[int], gradients: Any) -> None:
    is_observed = hooks or getattr(alive(), "retains_grad", False)
    if is_observed and any(gradients[slot] is not None for slot in slots):
        raise UnsupportedError(
            "A tensor has a hook or retain_grad, and the compiled graph that made it also uses it, "
            "so only part of its gradient can be seen. Call torch._dynamo.graph_break() just after "
            "computing it."
        )


class UnusedResults(threading.local):
    """Tells the backward graph which results got no gradient, which only a hook can see."""

    positions: frozenset[int] = frozenset()

    def watch(self, results: Sequence[torch.Tensor], differentiable: Collection[int]) -> None:
        slots = {i: results[i].output_nr for i in differentiable}

        def note(gradients: Sequence[torch.Tensor | None]) -> None:
            self.positions = frozenset(i for i, slot in slots.items() if gradients[slot] is None)

        if step := results[min(differentiable)].grad_fn:
            step.register_prehook(note)

    def skipping(self, backward: GraphModule, compile_: Callable[[GraphModule], Run]) -> Run:
        """`backward`, compiled for each set of results that turns out to be unused."""

        @functools.cache
        def variant(unused: Collection[int]) -> Run:
            return compile_(_without(backward, unused) if unused else backward)

        def call(arguments: list[Any]) -> list[Any]:
            unused, self.positions = self.positions, frozenset()
            return variant(unused)(arguments)

        return call


def _without(backward: GraphModule, unused: Collection[int]) -> GraphModule:
    """`backward` without the `unused` results' tangents: `None` for a gradient, zeros in a sum."""
    graph = Graph()
    graph.output(graph.graph_copy(backward.graph, {}))
    placeholders = graph.find_nodes(op="placeholder")
    flowing = {x for x in placeholders if isinstance(x.meta.get("desc"), TangentAOTInput)}
    missing = {x for x, position in differentiable_results(graph).items() if position in unused}
    for node in graph.nodes:
        sources = flowing.intersection(node.all_input_nodes)
        if sources and leaves_of(torch.Tensor, node.meta.get("val")):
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
