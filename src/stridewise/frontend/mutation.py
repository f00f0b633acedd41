"""Telling harmless in-place ops from writes that need PyTorch's functionalization."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch.export import ExportedProgram

from stridewise.errors import UnsupportedError
from stridewise.frontend.eager_layout import storages, view_chain
from stridewise.frontend.modes import Modes
from stridewise.frontend.origins import origin_of
from stridewise.torch_private import (
    FUNCTORCH_PACKAGE,
    HigherOrderOperator,
    OpOverload,
    is_mutating,
    leaves_of,
    op_name,
    overload_name,
    schema_of,
)
from stridewise.torch_private.export import example_value

aten = torch.ops.aten
ASSERTION_FAILED = "An assertion in the model failed."
_STATISTICS = {
    aten.batch_norm.default,
    aten.instance_norm.default,
    aten.native_batch_norm.default,
    aten._batch_norm_impl_index.default,
}
"""Ops whose schemas hide that, in training, they write to running statistics."""
_RESHAPES = {aten.view.default, aten.reshape.default, aten.flatten.using_ints}


def out_of_place(op: Any) -> OpOverload | None:
    """`add` for `add_`, if the two take the same arguments."""
    if op is aten.detach_.default:
        return aten.detach.default
    if not isinstance(op, OpOverload) or torch.Tag.inplace_view in op.tags:
        return None
    name = op_name(op)
    twin = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), twin, None) if twin != name else None
    found = getattr(packet, overload_name(op), None)
    if not isinstance(found, OpOverload) or is_mutating(found):
        return None
    ours, theirs = ([a.name for a in schema_of(x).arguments[1:]] for x in (op, found))
    return found if ours == theirs and op.namespace == "aten" else None


def functionalized(exported: ExportedProgram) -> ExportedProgram:
    """`exported` with its mutations as results. It is traced again only if one can be observed."""
    # Autocast needs the second trace too, since only that makes its casts explicit.
    if is_functional(exported.graph) and not Modes.current().autocast:
        return exported
    for node in exported.graph.nodes:
        if problem := _untraceable_write(node):
            raise UnsupportedError(f"{origin_of(node)} {problem}")
    # Functionalization sees a write to running statistics only once the op is decomposed.
    hidden = {node.target for node in exported.graph.nodes if _writes_statistics(node)}
    table = torch.export.default_decompositions() if hidden else {}
    decompositions = {op: table[op] for op in hidden if op in table}
    # The second trace drops an assertion as dead code, unless it has a message.
    decompositions[aten._assert_async.default] = lambda x: aten._assert_async.msg(
        x, ASSERTION_FAILED
    )
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            exported = exported.run_decompositions(decompositions)
    except Exception as error:
        cause = str(error)
        if "FunctionalTensor on its own" in cause:
            cause = "it fails on torch.tensor(...) in a loop or a cond. Make that tensor outside."
        raise UnsupportedError(f"PyTorch could not trace the model's writes: {cause}") from error
    return exported


def _untraceable_write(node: torch.fx.Node) -> str | None:
    """The reason why PyTorch's functionalization would get this write wrong, or None."""
    reshapes = torch.Tag.inplace_view in getattr(node.target, "tags", ())
    if reshapes and not out_of_place(node.target) and _is_placeholder(node.args[0]):
        return "changes the shape or strides of an input. Use the form that returns a new tensor."
    targets = [] if reshapes else written_by(node)
    if any(map(_is_not_invertible, (step for x in targets for step in view_chain(x)[1:]))):
        return (
            "writes through a view whose elements overlap or leave gaps, as unfold and expand "
            "make. Write to a slice or a reshape of the tensor instead."
        )
    operands = leaves_of(torch.fx.Node, node.args) if len(targets) > 1 else []
    if any(len([x for x in operands if storages(x) & storages(y)]) > 1 for y in targets):
        return "writes to several tensors that share memory. Write to them one at a time."
    return None


def _is_not_invertible(view: Any) -> bool:
    name = op_name(view.target)
    if name not in ("unfold", "expand", "expand_as", "broadcast_to"):
        return False
    new, old = (math.prod(map(example_value, x.meta["val"].shape)) for x in (view, view.args[0]))
    return new != old or (name == "unfold" and view.args[2] != view.args[3])


def is_functional(graph: torch.fx.Graph) -> bool:
    """Whether each in-place op can be made out-of-place, because no alias observes its write."""
    order = {node: i for i, node in enumerate(graph.nodes)}

    def is_private(tensor: Any, writer: torch.fx.Node) -> bool:
        """Whether no input or other live tensor shares the memory of `tensor`."""
        if not isinstance(getattr(tensor, "target", None), OpOverload):
            return False
        if tensor.target in _RESHAPES:
            if not is_private(tensor.args[0], tensor):
                return False
        # An earlier write has passed this test itself.
        elif not (is_mutating(tensor.target) or _is_fresh(tensor)):
            return False
        return all(u is writer or (order[u] < order[writer] and _is_fresh(u)) for u in tensor.users)

    for node in graph.nodes:
        op = node.target
        if isinstance(op, HigherOrderOperator) or _writes_statistics(node) or _is_transform(op):
            return False
        if is_mutating(op):
            is_plain = out_of_place(op) and is_private(node.args[0], node)
            if not (is_plain and _keeps_dtype(node)):
                return False
    return True


def written_by(node: torch.fx.Node) -> list[torch.fx.Node]:
    """The operands that `node` writes to."""
    if _writes_statistics(node):
        return leaves_of(torch.fx.Node, node.args[3:5])
    if not is_mutating(node.target):
        return []
    arguments = schema_of(node.target).arguments
    given = dict(zip((x.name for x in arguments), node.args)) | dict(node.kwargs)
    targets = [given.get(x.name) for x in arguments if x.alias_info and x.alias_info.is_write]
    return leaves_of(torch.fx.Node, targets)


def _is_transform(op: Any) -> bool:
    """Whether `op` belongs to a transform such as `vmap`, which a second trace removes."""
    return FUNCTORCH_PACKAGE in str(getattr(op, "__module__", ""))


def _writes_statistics(node: Any) -> bool:
    return node.target in _STATISTICS and node.args[3] is not None and node.args[5]


def _is_placeholder(node: Any) -> bool:
    """Whether `node` is an input itself, rather than a view of one."""
    root, *steps = view_chain(node)
    return root.op == "placeholder" and all(is_mutating(step.target) for step in steps)


def _keeps_dtype(node: torch.fx.Node) -> bool:
    """Whether the out-of-place form of an in-place op would compute in the same dtype."""
    dtype = node.meta["val"].dtype
    others = (getattr(source.meta.get("val"), "dtype", dtype) for source in node.all_input_nodes)
    return all(
        other == dtype or other == torch.bool or (dtype.is_floating_point and other == torch.int64)
        for other in others
    )


def _is_fresh(node: torch.fx.Node) -> bool:
    """Whether `node` aliases none of its arguments. The fakes show aliasing that schemas omit."""
    op = node.target
    if not isinstance(op, OpOverload) or op.is_view:
        return False
    if torch.Tag.maybe_aliasing_or_mutating in op.tags:
        return op in _STATISTICS
    return all(storages(node).isdisjoint(storages(source)) for source in node.all_input_nodes)
