"""The strides and aliasing that tensors would have in eager, for the few ops that depend on them.

A program's values have no strides, so these are read from the fake tensors on the graph.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from stridewise.coords import Chain, Index, Shape, product
from stridewise.errors import UnsupportedError
from stridewise.frontend.context import Context, Declined
from stridewise.frontend.sizes import Sizes
from stridewise.ir.program import Value
from stridewise.signature import ArgumentLayout, LayoutDependence
from stridewise.torch_private import (
    OpOverload,
    is_functorch_wrapped,
    is_mutating,
    op_name,
    pytree,
    storage_id,
)
from stridewise.torch_private.export import example_value

READS_STRIDES = {"as_strided", "as_strided_copy", "as_strided_scatter", "resize", "resize_as"}
"""The rules of these ops get a `Storage` as their first argument."""
VIEW_OR_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}
"""Ops that give a view or a copy by the strides, which decides whether a later write aliases."""


class Storage(NamedTuple):
    """A storage's elements from `start` on, as `flat`, and a tensor's strides and offset in it."""

    flat: Value
    start: Index
    strides: Shape
    offset: Index


def storages(node: torch.fx.Node) -> set[int]:
    """The ids of the storages of the fake tensors that `node` gives."""
    values = pytree.tree_leaves(node.meta.get("val"))
    dense = (x for x in values if isinstance(x, torch.Tensor) and x.layout is torch.strided)
    return {storage_id(x) for x in dense if not is_functorch_wrapped(x)}


def view_chain(node: torch.fx.Node) -> list[torch.fx.Node]:
    """The node that owns the memory of `node`, then each view that leads from there to it."""
    path = [node]
    while parents := [x for x in path[-1].all_input_nodes if storages(x) & storages(node)]:
        path.append(parents[0])
    return path[::-1]


def memory_order(example: torch.Tensor) -> list[int]:
    """The dimensions by decreasing stride. Broadcast ones and those of size 1 keep their place."""
    sizes, strides = ([example_value(x) for x in xs] for xs in (example.shape, example.stride()))
    moving = [dim for dim in range(example.dim()) if sizes[dim] > 1 and strides[dim] > 0]
    places = dict(zip(moving, sorted(moving, key=lambda dim: -strides[dim])))
    return [places.get(dim, dim) for dim in range(example.dim())]


def layout_of(example: torch.Tensor) -> ArgumentLayout | None:
    """How a fake tensor lies at the examples' sizes, unless it is row-major."""
    if is_row_major(example):
        return None
    return ArgumentLayout.of(memory_order(example), *_layout(example))


def is_reinterpreted(node: torch.fx.Node) -> bool:
    """Whether `node` is a view under another dtype than that of the memory's owner."""
    dtypes = {getattr(x.meta["val"], "dtype", None) for x in view_chain(node)}
    return len(dtypes - {None}) > 1


def layout_dependence(
    exported: torch.export.ExportedProgram, made_contiguous: Collection[int] = ()
) -> LayoutDependence:
    """How much of its arguments' layout a graph depends on, before functionalization."""
    dependence, graph = LayoutDependence.NONE, exported.graph
    maybe_copied = set(made_contiguous)
    for node in graph.nodes:
        op: Any = node.target
        if not isinstance(op, OpOverload):
            continue
        if op_name(op).removesuffix("_") in READS_STRIDES:
            if view_chain(node.all_input_nodes[0])[0].op == "placeholder":
                return LayoutDependence.STORAGE
            # An intermediate's strides follow those of the arguments.
            dependence = LayoutDependence.STRIDES
        elif op_name(op) in VIEW_OR_COPY and _is_seen_elsewhere(node.all_input_nodes[0]):
            maybe_copied |= storages(node) | storages(node.all_input_nodes[0])
        elif is_mutating(op) and storages(node) & maybe_copied:
            dependence = LayoutDependence.STRIDES
    arguments, results = exported.graph_signature.user_inputs, graph.output_node().all_input_nodes
    if any(_may_alias_an_argument(x, arguments, made_contiguous) for x in results):
        return LayoutDependence.STRIDES
    return dependence


def _may_alias_an_argument(
    result: torch.fx.Node, arguments: Collection[Any], made_contiguous: Collection[int]
) -> bool:
    """Whether an argument's strides decide if `result` is a view of it, or which view."""
    owner = view_chain(result)[0]
    while op_name(owner.target) in VIEW_OR_COPY:
        owner = view_chain(owner.all_input_nodes[0])[0]
    if owner.name not in arguments:
        return False
    steps = {op_name(x.target) for x in view_chain(result)}
    is_undecided = steps & VIEW_OR_COPY or not storages(result).isdisjoint(made_contiguous)
    return bool(is_undecided) or is_reinterpreted(result)


def check_strides(graph: torch.fx.Graph, asked: Collection[int]) -> None:
    """Refuse to read strides that fakes get wrong. Python queried the storages in `asked`."""
    readers = (x for x in graph.nodes if op_name(x.target).removesuffix("_") in READS_STRIDES)
    pending = [x.all_input_nodes[0] for x in readers]
    pending += [x for x in graph.nodes if not storages(x).isdisjoint(asked)] if asked else []
    seen = set()
    while pending:
        owner = view_chain(pending.pop())[0]
        if owner in seen or not isinstance(owner.target, OpOverload):
            continue
        seen.add(owner)
        if torch.Tag.pointwise in owner.target.tags:
            pending += owner.all_input_nodes  # A pointwise op's layout follows its operands'.
        elif not _has_eagers_strides(owner):
            raise UnsupportedError(
                f"The model depends on the strides that {op_name(owner.target)} gives its "
                "result, which tracing cannot predict. Call contiguous() on that op's argument."
            )


def _has_eagers_strides(node: Any) -> bool:
    """Whether fake and real strides agree. The op is run only if an operand is permuted."""

    def steps(x: torch.Tensor) -> list[int]:
        return [step for size, step in zip(*_layout(x)) if size > 1]

    operands = (x.meta.get("val") for x in node.all_input_nodes)
    if all(steps(x) == sorted(steps(x), reverse=True) for x in operands if torch.is_tensor(x)):
        return True
    try:
        with torch.random.fork_rng(devices=[]):
            args, kwargs = torch.fx.node.map_arg(
                (node.args, node.kwargs), lambda x: with_zeros(x.meta["val"])
            )
            results = pytree.tree_leaves(node.target(*args, **kwargs))
    except (RuntimeError, TypeError):
        return False
    pairs = zip(results, pytree.tree_leaves(node.meta["val"]))
    return all(steps(a) == steps(b) for a, b in pairs if torch.is_tensor(a))


def is_row_major(example: torch.Tensor) -> bool:
    """Whether a fake tensor is contiguous at the examples' sizes. Asking it would add a guard."""
    return torch.empty_strided(*_layout(example), device="meta").is_contiguous()


def with_zeros(example: Any) -> Any:
    """Real zeros with the layout of the fake tensor `example`, or the hint of a `SymInt`."""
    if isinstance(example, torch.Tensor):
        shape, strides = _layout(example)
        count = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides))
        return torch.zeros(count, dtype=example.dtype, device=example.device).as_strided(
            shape, strides
        )
    return example_value(example) if isinstance(example, torch.SymInt) else example


def _layout(example: torch.Tensor) -> tuple[list[int], list[int]]:
    return [*map(example_value, example.shape)], [*map(example_value, example.stride())]


def _is_seen_elsewhere(node: torch.fx.Node) -> bool:
    return any(x.op == "placeholder" or len(x.users) > 1 for x in view_chain(node))


def storage_of(b: Context, sizes: Sizes, node: Any, known: Mapping[torch.fx.Node, Any]) -> Storage:
    owner = next(x for x in view_chain(node) if isinstance(known[x], Value))
    value, base, tensor = known[owner], owner.meta["val"], node.meta["val"]
    order = memory_order(base)
    chain = Chain(value.shape).pass_through(order)
    steps: list[Index] = []
    for i, dim in reversed(list(enumerate(order))):
        if value.size != 0 and (sizes.size(base.stride(dim)) == 0 or value.shape[dim] == 1):
            chain = chain.const_dim(i, 0)
        else:
            steps.insert(0, sizes.size(base.stride(dim)))
    is_dense = all(step == product(chain.shape[i + 1 :]) for i, step in enumerate(steps))
    if base.dtype != tensor.dtype or not (is_dense or value.size == 0):
        raise Declined
    flat = b.view(value, chain.reshape((product(chain.shape),)))
    start, offset = (sizes.size(x.storage_offset()) for x in (base, tensor))
    return Storage(flat, start, tuple(map(sizes.size, tensor.stride())), offset)
