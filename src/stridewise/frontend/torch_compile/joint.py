"""Partitions AOTAutograd's joint graph into a forward and a backward graph."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from stridewise.frontend.eager_layout import storages, view_chain
from stridewise.torch_private import is_random
from stridewise.torch_private.compile import (
    InputMutationAOTOutput,
    default_partition,
    is_sym_node,
    min_cut_rematerialization_partition,
)

aten = torch.ops.aten


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """Save tensors rather than their views, and recompute what is cheaper to fuse than to save."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
    needed = _saved_by_eager(joint.graph) - _overwritten(joint.graph)
    # Recomputing a random op, for a checkpoint or a memory budget, would draw other numbers.
    for node in filter(_is_forward_draw, joint.graph.nodes):
        for each in (node, *(x for x in node.users if x.target is operator.getitem)):
            each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    # With a memory budget of zero, only the default partitioner respects MUST_SAVE.
    for cut in (min_cut_rematerialization_partition, default_partition):
        forward, backward = cut(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
        backward.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
        if not any(map(_is_forward_draw, backward.graph.nodes)):
            break
    _save_copies(forward.graph, num_fwd_outputs, needed)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _is_forward_draw(node: Node) -> bool:
    return is_random(node.target) and not _is_backward(node)


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _storages(nodes: Iterable[Node]) -> set[int]:
    return set().union(*map(storages, nodes))


def _saved_by_eager(joint: Graph) -> set[int]:
    """The storages that the backward ops read, and those that a checkpoint keeps."""
    readers = (x for x in joint.nodes if _is_backward(x) or "recompute" in x.meta)
    sources = (x for node in readers if not is_sym_node(node) for x in node.all_input_nodes)
    return _storages(sources)


def _overwritten(joint: Graph) -> set[int]:
    """The storages of the arguments that the forward pass itself writes to."""
    outputs = joint.output_node().meta["desc"]
    written = [x.mutated_input for x in outputs if isinstance(x, InputMutationAOTOutput)]
    arguments = (x for x in joint.find_nodes(op="placeholder") if x.meta["desc"] in written)
    return _storages(arguments)


def _save_copies(forward: Graph, first_saved: int, needed: set[int]) -> None:
    """Clone the saved tensors that the caller can reach, where autograd would misjudge a write.

    Autograd would reject a write to a tensor that eager does not save. It would also miss a write
    through a result that is a view, since AOTAutograd gives that its own version counter.
    """
    end = forward.output_node()
    outputs: list[Any] = list(end.args[0])  # type: ignore[arg-type]
    arguments = forward.find_nodes(op="placeholder")
    results = [x for x in outputs[:first_saved] if isinstance(x, Node)]
    owners = [*arguments, *(x for x in results if view_chain(x)[0] is x)]
    unguarded = _storages(arguments + results) - (_storages(owners) & needed)
    for i, node in enumerate(outputs[first_saved:], first_saved):
        if storages(node) & unguarded:
            example = node.meta["val"]
            with forward.inserting_before(end), example.fake_mode:
                outputs[i] = forward.call_function(aten.clone.default, (node,))
                outputs[i].meta = node.meta | {"val": example.clone()}
    end.args = (tuple(outputs),)
