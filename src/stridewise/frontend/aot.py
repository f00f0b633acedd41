"""Programs for the graphs that AOTAutograd hands to a `torch.compile` backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from stridewise.coords import Expr
from stridewise.frontend.importer import Importer
from stridewise.frontend.sizes import Sizes
from stridewise.ir.program import Program, Value
from stridewise.signature import Branch, Fixed, Leaf, Signature, Size, Tree

Orders = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class Imported:
    """A program whose tensors are the graph's with their dimensions in memory order.

    PyTorch goes on to view results by the strides that it traced, so those must be kept.
    """

    program: Program
    argument_orders: Orders
    result_orders: Orders

    def adapt(self, compiled: Callable[..., Any]) -> Callable[[list[Any]], list[Any]]:
        """`compiled` with the calling convention of the graph."""

        def call(arguments: list[Any]) -> list[Any]:
            for position, order in self.argument_orders.items():
                arguments[position] = arguments[position].permute(order)
            results: list[Any] = compiled(*arguments)
            for position, order in self.result_orders.items():
                results[position] = results[position].permute(order)
            return results

        return call


def import_graph(
    module: torch.fx.GraphModule, names: Sequence[str], frozen: Mapping[int, torch.Tensor]
) -> Imported:
    """The arguments at the positions in `frozen` become weights, and are left out of the call."""
    importer = Importer(Sizes())
    builder = importer.builder
    parameters: list[tuple[str, Tree]] = []
    arguments: list[Any] = []
    argument_orders, result_orders = {}, {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        example, name = node.meta["val"], names[position] if names else node.name
        if position in frozen:
            arguments.append(importer.weight(frozen[position], name, copy=False))
        elif isinstance(example, torch.Tensor):
            order = _memory_order(example)
            if order != sorted(order):
                argument_orders[len(parameters)] = order
            parameters.append((name, Leaf(len(importer.inputs))))
            arguments.append(
                builder.permute(importer.input(example.permute(order), name), _inverse(order))
            )
        else:
            arguments.append(importer.sizes.size(example))
            parameters.append((name, Size(arguments[-1])))

    results: list[Value] = []
    returned: list[Tree] = []
    nodes: Any = module.graph.output_node().args[0]
    for node, output in zip(nodes, importer.run(module, arguments), strict=True):
        if isinstance(output, Value):
            order = _memory_order(node.meta["val"])
            if order != sorted(order):
                result_orders[len(returned)] = _inverse(order)
            returned.append(Leaf(len(results)))
            results.append(builder.permute(output, order))
        else:
            returned.append(Size(output) if isinstance(output, Expr) else Fixed(output))
    returns = Branch(list, tuple(range(len(returned))), tuple(returned))
    signature = Signature(tuple(parameters), len(parameters), returns, is_from_torch=True)
    return Imported(importer.program(results, signature), argument_orders, result_orders)


def _memory_order(example: torch.Tensor) -> list[int]:
    """The dimensions by falling stride. Those that have no bearing on the layout stay put."""
    sizes, strides = (
        [optimization_hint(x) for x in xs] for xs in (example.shape, example.stride())
    )
    moving = [dim for dim in range(example.dim()) if sizes[dim] > 1 and strides[dim] > 0]
    places = dict(zip(moving, sorted(moving, key=lambda dim: -strides[dim])))
    return [places.get(dim, dim) for dim in range(example.dim())]


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
