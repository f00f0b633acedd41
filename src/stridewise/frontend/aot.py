"""Programs for the graphs that AOTAutograd hands to a `torch.compile` backend.

PyTorch goes on to use results by the strides that it traced, and writes through those that share
memory. So a program works on tensors with their dimensions in memory order, computes only the
results that own their memory, and hands out each of the graph's results as a view of its owner.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._dynamo.guards import _reinterpret_tensor  # type: ignore[attr-defined]
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx import Graph, GraphModule, Node

from stridewise.coords import Expr, Index, Shape, product
from stridewise.frontend.importer import Importer
from stridewise.frontend.memory import lineage, memory_order
from stridewise.frontend.sizes import Sizes
from stridewise.ir.program import Program, Value
from stridewise.signature import Branch, Fixed, Leaf, Signature, Size, Tree


@dataclass(frozen=True)
class Imported:
    program: Program
    """Returns the owners, and then the graph's results, with a geometry in place of each view."""
    orders: Mapping[int, Sequence[int]]
    """The memory order of each argument that is not row-major."""
    sources: Sequence[tuple[int | None, bool]]
    """For each result: its place among the arguments and the owners, and whether it is a view."""

    def adapt(self, compiled: Callable[..., Any]) -> Callable[[list[Any]], list[Any]]:
        """`compiled` with the calling convention of the graph."""

        def call(arguments: list[Any]) -> list[Any]:
            ordered = arguments.copy()
            for position, order in self.orders.items():
                ordered[position] = ordered[position].permute(order)
            owners, results = compiled(*ordered)
            tensors = arguments + owners
            for i, (source, is_view) in enumerate(self.sources):
                if source is not None:
                    x = tensors[source]
                    results[i] = _reinterpret_tensor(x, *results[i]) if is_view else x
            return results  # type: ignore[no-any-return]

        return call


def activations(forward: Graph, first_saved: int) -> set[str]:
    """The images that only the backward graph will see, and so may as well stay channels-last."""
    if not forward.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        return set()
    outputs = _outputs(forward)
    tensors = [(i, x) for i, x in enumerate(outputs) if _example(x) is not None]
    seen = {_owner(x) for i, x in tensors if i < first_saved or _owner(x) is not x}
    private = (x for _, x in tensors if x.op != "placeholder" and _owner(x) not in seen)
    return {x.name for x in private if x.meta["val"].dim() >= 4}


def import_graph(
    module: GraphModule,
    names: Sequence[str] = (),
    frozen: Mapping[int, torch.Tensor] = {},
    channels_last: Collection[str] = (),
    shares_memory: bool = True,
) -> Imported:
    """The arguments at the positions in `frozen` become weights, and are left out of the call.

    Without `shares_memory` each result is a tensor of its own, as gradients must be.
    """
    importer = Importer(Sizes())
    builder, sizes = importer.builder, importer.sizes

    def order_of(node: Node) -> list[int]:
        x = node.meta["val"]
        return [0, *range(2, x.dim()), 1] if node.name in channels_last else memory_order(x)

    parameters: list[tuple[str, Tree]] = []
    arguments: list[Any] = []
    places: dict[Node, int] = {}
    orders = {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        example, name = node.meta["val"], names[position] if names else node.name
        if position in frozen:
            arguments.append(importer.weight(frozen[position], name, copy=False))
        elif isinstance(example, torch.Tensor):
            order, places[node] = order_of(node), len(parameters)
            if order != sorted(order):
                orders[len(parameters)] = order
            parameters.append((name, Leaf(len(importer.inputs))))
            ordered = importer.input(example.permute(order), name)
            arguments.append(builder.permute(ordered, _inverse(order)))
        else:
            arguments.append(sizes.size(example))
            parameters.append((name, Size(arguments[-1])))

    def source_of(node: Any) -> Any:
        if not shares_memory or _example(node) is None:
            return node
        owner = _owner(node)
        is_made = owner.op == "call_function"
        fits = is_non_overlapping_and_dense_or_false(owner.meta["val"]) if is_made else False
        return owner if fits or owner in places else node

    outputs = _outputs(module.graph)
    roots = [source_of(node) for node in outputs]
    owners: list[Value] = []
    sources: list[tuple[int | None, bool]] = []
    returned: list[Tree] = []
    for node, root, value in zip(outputs, roots, _run(importer, module, arguments, roots)):
        if not isinstance(value, Value):
            sources.append((None, False))
            returned.append(_number(value))
            continue
        order, example = order_of(root), node.meta["val"]
        if root not in places or not shares_memory:
            places[root] = len(parameters) + len(owners)
            owners.append(builder.permute(value, order))
        if root is node:
            is_view = root.op != "placeholder" or places[root] >= len(parameters)
            is_view &= order != sorted(order)
            geometry = value.shape, _dense_strides(value.shape, order), 0
        else:
            is_view, strides = True, tuple(map(sizes.size, example.stride()))
            offset = sizes.size(example.storage_offset() - root.meta["val"].storage_offset())
            geometry = sizes.shape(example), strides, offset
        sources.append((places[root], is_view))
        returned.append(_number(geometry if is_view else None))
    leaves: list[Tree] = [Leaf(i) for i in range(len(owners))]
    returns = _container(tuple, [_container(list, leaves), _container(list, returned)])
    signature = Signature(tuple(parameters), len(parameters), returns, is_from_torch=True)
    return Imported(importer.program(owners, signature), orders, sources)


def _run(importer: Importer, module: GraphModule, arguments: Any, outputs: list[Any]) -> list[Any]:
    """Import `module` as if it returned `outputs`."""
    end = module.graph.output_node()
    original, end.args = end.args, (outputs,)
    try:
        return importer.run(module, arguments)
    finally:
        end.args = original


def _outputs(graph: Graph) -> list[Any]:
    nodes: Any = graph.output_node().args[0]
    return list(nodes)


def _example(node: Any) -> torch.Tensor | None:
    example = node.meta.get("val") if isinstance(node, Node) else None
    return example if isinstance(example, torch.Tensor) else None


def _owner(node: Node) -> Node:
    """The first tensor of its dtype in the memory that `node` is a view of."""
    dtype = node.meta["val"].dtype
    return next(x for x in lineage(node) if getattr(_example(x), "dtype", None) == dtype)


def _number(value: Any) -> Tree:
    """The tree for a number, or for nested tuples of them."""
    if not isinstance(value, tuple):
        return Size(value) if isinstance(value, Expr) else Fixed(value)
    children = [_number(x) for x in value]
    is_fixed = all(isinstance(child, Fixed) for child in children)
    return Fixed(value) if is_fixed else _container(tuple, children)


def _container(kind: type, children: list[Tree]) -> Tree:
    return Branch(kind, tuple(range(len(children))), tuple(children))


def _dense_strides(shape: Shape, order: Sequence[int]) -> tuple[Index, ...]:
    return tuple(product(shape[dim] for dim in order[i + 1 :]) for i in _inverse(order))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
