"""Programs for the graphs that AOTAutograd hands to a `torch.compile` backend.

PyTorch relies on results having the strides and the aliasing that it traced. So a program takes and
returns tensors with their dimensions in memory order. It computes only the "owners", the results
that have a storage of their own, and each result of the graph is then a view of an owner or of an
argument.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from stridewise.coords import MAX_SIZE, Expr, Index, Shape, Symbol, product
from stridewise.errors import UnsupportedError
from stridewise.frontend.eager_layout import memory_order, view_chain
from stridewise.frontend.importer import Importer
from stridewise.frontend.sizes import Sizes
from stridewise.frontend.torch_compile.dropout import STREAMS
from stridewise.frontend.torch_compile.generator import take_streams
from stridewise.ir.program import Program, Value
from stridewise.runtime.tensors import is_on_gpu
from stridewise.signature import Branch, Fixed, Leaf, Signature, Size, Tree
from stridewise.torch_private import is_random
from stridewise.torch_private.compile import (
    BackwardTokenAOTInput,
    ForwardTokenAOTInput,
    is_non_overlapping_and_dense_or_false,
)

Run = Callable[[list[Any]], list[Any]]
"""AOTAutograd's boxed calling convention: a list of arguments in, a list of results out."""


@dataclass(frozen=True)
class Imported:
    program: Program
    """Returns the owners, then the graph's results, with (shape, strides, offset) for a view."""
    orders: Mapping[int, Sequence[int]]
    """The memory order of each argument that is not row-major."""
    tokens: Sequence[int]
    """The arguments that only order side effects. They are traced as tensors and passed as None."""
    host_sizes: Run
    """Computes from the graph's arguments the extra sizes that the program takes after them."""
    streams: Run
    """Likewise the numbers of streams and of draws for each mask. Their states come last."""
    sources: Sequence[tuple[int | None, bool]]
    """For each result: its base's index in the arguments and owners, and whether it is a view."""
    devices: Sequence[torch.device]
    """The device of each owner, if the graph uses a GPU. A compiled model returns all on one."""

    def adapt(self, compiled: Callable[..., Any]) -> Run:
        """`compiled` with the calling convention of the graph."""

        def call(arguments: list[Any]) -> list[Any]:
            ordered = arguments + self.host_sizes(arguments)
            counts = self.streams(arguments)
            ordered += map(take_streams, counts[::2], counts[1::2])
            for position in self.tokens:
                ordered[position] = torch.empty(0)
            for position, order in self.orders.items():
                ordered[position] = ordered[position].permute(order)
            owners, results = compiled(*ordered)
            if self.devices:
                owners = [x.to(device) for x, device in zip(owners, self.devices)]
            tensors = arguments + owners
            for i, (source, is_view) in enumerate(self.sources):
                if source is not None:
                    x = tensors[source]
                    results[i] = _alias(x, *results[i]) if is_view else x
            return results  # type: ignore[no-any-return]

        return call


def _alias(x: torch.Tensor, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    """A detached view of `x`. It shares the version counter, by which autograd detects writes."""
    return x.as_strided(shape, strides, x.storage_offset() + offset).detach()


def activations(forward: Graph, first_saved: int) -> set[str]:
    """The names of saved images that only the backward graph reads, which stay channels-last."""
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
    is_backward: bool = False,
    updates: Mapping[int, int] = {},
) -> Imported:
    """The arguments at the positions in `frozen` become weights, and are left out of the call.

    `updates` maps results to the arguments that they replace. The program writes them there.
    Results of a backward graph never share memory, since gradients must not.
    """
    graph, shares_memory = _Graph(module, channels_last, is_backward), not is_backward
    placeholders = module.graph.find_nodes(op="placeholder")
    for position, node in enumerate(placeholders):
        graph.take(node, names[position] if names else node.name, frozen.get(position))
    outputs = _outputs(module.graph)
    roots = [
        graph.root_of(node) if shares_memory and i not in updates else node
        for i, node in enumerate(outputs)
    ]
    for i, (node, root, value) in enumerate(zip(outputs, roots, graph.run(roots), strict=True)):
        if i in updates:
            graph.overwrite(placeholders[updates[i]], value)
        else:
            graph.give(node, root, value, shares_memory)
    return graph.finish()


class _HostSizes(Sizes):
    """Makes a size with no `Index` form, like `int(1.7 * n)`, a symbol that Python computes."""

    def __init__(self) -> None:
        super().__init__()
        self.computed: dict[Any, Symbol] = {}

    def _index(self, expr: Any) -> Index:
        try:
            return super()._index(expr)
        except UnsupportedError:
            if free_unbacked_symbols(expr):
                raise
        known = self._environment.bound_sympy(expr)
        low, high = int(max(known.lower, -MAX_SIZE)), int(min(known.upper, MAX_SIZE))
        return self.computed.setdefault(expr, Symbol(f"c{len(self.computed)}", low, high))


class _DrawingImporter(Importer):
    """Makes inputs of the generator's states, for as long as no other op may have drawn."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.states: list[Value] = []
        self.counts: list[Any] = []
        """For each of `states`, the number of its streams and that of its draws."""
        self._is_in_order = True

    def call(self, node: Node, known: Mapping[Node, Any], depth: int = 0) -> Any:
        if node.target is STREAMS:
            counts = [x.meta["val"].node.expr if isinstance(x, Node) else x for x in node.args[:2]]
            if self._is_in_order and not free_unbacked_symbols(sympy.Tuple(*counts)):
                self.states.append(self.input(node.meta["val"], node.name))
                self.counts += map(sympy.sympify, counts)
                return self.states[-1]
        start = len(self.builder.operations)
        result = super().call(node, known, depth)
        is_opaque = getattr(node.target, "namespace", "") != "aten" or is_random(node.target)
        if is_opaque and any(x.has_effects for x in self.builder.operations[start:]):
            self._is_in_order = False
        return result


def _evaluator(expressions: Sequence[Any], examples: Sequence[Any]) -> Run:
    """A function from arguments like `examples` to the values of expressions in their sizes."""
    if not any(x.free_symbols for x in expressions):
        fixed = [*map(int, expressions)]
        return lambda _: fixed
    symbols = [n.node.expr if isinstance(n, torch.SymInt) else None for n in _sizes_of(examples)]

    @functools.lru_cache
    def evaluate(*sizes: int) -> list[int]:
        values = {x: sympy.Integer(n) for x, n in zip(symbols, sizes) if x is not None}
        return [int(expr.xreplace(values)) for expr in expressions]

    return lambda arguments: evaluate(*_sizes_of(arguments))


def _sizes_of(arguments: Sequence[Any]) -> list[Any]:
    return [n for x in arguments for n in (x.shape if isinstance(x, torch.Tensor) else [x])]


class _Graph:
    """A graph being imported: its arguments first, then its operations, then its results."""

    def __init__(
        self, module: GraphModule, channels_last: Collection[str], is_backward: bool
    ) -> None:
        self._module, self._channels_last = module, channels_last
        self._sizes = _HostSizes()
        self._importer = _DrawingImporter(self._sizes)
        self._importer.builder.is_backward = is_backward
        self._examples: list[Any] = []
        self._arguments: list[Any] = []
        self._parameters: list[tuple[str, Tree]] = []
        self._orders: dict[int, list[int]] = {}
        self._places: dict[Node, int] = {}
        self._owners: list[Value] = []
        self._devices: list[torch.device] = []
        self._sources: list[tuple[int | None, bool]] = []
        self._returned: list[Tree] = []
        self._inputs: dict[Node, int] = {}
        self._writes: list[tuple[int, int]] = []

    def take(self, node: Node, name: str, weight: torch.Tensor | None) -> None:
        importer, example = self._importer, _example(node)
        if weight is not None:
            self._arguments.append(importer.weight(weight, name, copy=False))
            return
        self._examples.append(node.meta["val"])
        if example is None:
            self._arguments.append(importer.sizes.size(node.meta["val"]))
            self._parameters.append((name, Size(self._arguments[-1])))
        else:
            order = self._order(node)
            self._places[node] = len(self._parameters)
            if order != sorted(order):
                self._orders[len(self._parameters)] = order
            self._inputs[node] = len(importer.inputs)
            self._parameters.append((name, Leaf(self._inputs[node])))
            ordered = importer.input(example.permute(order), name)
            self._arguments.append(importer.builder.permute(ordered, _inverse(order)))

    def root_of(self, node: Any) -> Any:
        """The owner of the result `node`, if it will have the traced layout, or else `node`."""
        if _example(node) is None:
            return node
        owner = _owner(node)
        is_made = owner.op == "call_function"
        is_dense = is_made and is_non_overlapping_and_dense_or_false(owner.meta["val"])
        return owner if is_dense or owner in self._places else node

    def run(self, outputs: list[Any]) -> list[Any]:
        """Import the operations as if the graph returned `outputs`."""
        end = self._module.graph.output_node()
        original, end.args = end.args, (outputs,)
        try:
            return self._importer.run(self._module, self._arguments)
        finally:
            end.args = original

    def give(self, node: Any, root: Any, value: Any, may_share: bool) -> None:
        """Add the result `node`, which is `root` or a view of it. `value` is that of the root."""
        if not isinstance(value, Value):
            self._sources.append((None, False))
            self._returned.append(_number(value))
            return
        order, geometry = self._order(root), None
        if root not in self._places or not may_share:
            self._places[root] = len(self._parameters) + len(self._owners)
            self._owners.append(self._importer.builder.permute(value, order))
            self._devices.append(root.meta["val"].device)
        if root is not node:
            sizes, view = self._importer.sizes, node.meta["val"]
            offset = sizes.size(view.storage_offset() - root.meta["val"].storage_offset())
            geometry = sizes.shape(view), tuple(map(sizes.size, view.stride())), offset
        elif order != sorted(order) and self._places[root] >= len(self._parameters):
            geometry = value.shape, _dense_strides(value.shape, order), 0
        self._sources.append((self._places[root], geometry is not None))
        self._returned.append(_number(geometry))

    def overwrite(self, argument: Node, value: Value) -> None:
        """Add a result that is `argument` itself, so AOTAutograd's own copy has nothing to do."""
        self._writes.append((len(self._owners), self._inputs[argument]))
        self._owners.append(self._importer.builder.permute(value, self._order(argument)))
        self._devices.append(argument.meta["val"].device)
        self._sources.append((self._places[argument], False))
        self._returned.append(_number(None))

    def finish(self) -> Imported:
        owners = _container(list, [Leaf(i) for i in range(len(self._owners))])
        returns = _container(tuple, [owners, _container(list, self._returned)])
        computed = self._sizes.computed.values()
        inputs = self._importer.inputs
        states = ((x.name, Leaf(inputs.index(x))) for x in self._importer.states)
        parameters = (*self._parameters, *((x.name, Size(x)) for x in computed), *states)
        writes = tuple(self._writes)
        signature = Signature(parameters, len(parameters), returns, writes, is_from_torch=True)
        program = self._importer.program(self._owners, signature)
        uses_gpu = any(is_on_gpu(_example(node)) for node in self._module.graph.nodes)
        host_sizes = _evaluator([*self._sizes.computed], self._examples)
        streams = _evaluator(self._importer.counts, self._examples)
        tokens = [i for x, i in self._places.items() if x.op == "placeholder" and _is_token(x)]
        devices = self._devices if uses_gpu else []
        return Imported(program, self._orders, tokens, host_sizes, streams, self._sources, devices)

    def _order(self, node: Node) -> list[int]:
        x = node.meta["val"]
        return [0, *range(2, x.dim()), 1] if node.name in self._channels_last else memory_order(x)


def _is_token(node: Node) -> bool:
    return isinstance(node.meta.get("desc"), ForwardTokenAOTInput | BackwardTokenAOTInput)


def _outputs(graph: Graph) -> list[Any]:
    nodes: Any = graph.output_node().args[0]
    return list(nodes)


def _example(node: Any) -> torch.Tensor | None:
    example = node.meta.get("val") if isinstance(node, Node) else None
    return example if isinstance(example, torch.Tensor) else None


def _owner(node: Node) -> Node:
    """The base of the view `node`, or the first view of that base which has the dtype of `node`."""
    dtype = node.meta["val"].dtype
    return next(x for x in view_chain(node) if getattr(_example(x), "dtype", None) == dtype)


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
