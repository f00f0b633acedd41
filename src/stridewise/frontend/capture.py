"""Captures a model as a program, which can capture itself again if its layout guard fails."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend.eager_layout import check_strides, layout_dependence
from stridewise.frontend.exported import Interface, import_exported, user_tensors, weights_read
from stridewise.frontend.modes import Modes
from stridewise.frontend.size_guards import traced_sizes
from stridewise.frontend.state.arguments import examples, tensors_in, with_host_arrays
from stridewise.frontend.state.entry_points import EntryPoint
from stridewise.frontend.tracing import Layout, Trace
from stridewise.ir.program import Program
from stridewise.runtime.placement import identical_pairs, storage_views
from stridewise.runtime.tensors import to_host
from stridewise.signature import LayoutGuard, Signature
from stridewise.torch_private import is_random, pytree


def trace(
    model: Any,
    args: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    copy_weights: bool,
    entry: EntryPoint | None = None,
) -> Program:
    if isinstance(model, ExportedProgram):
        with Modes.current().without_autocast.applied():  # Its casts were decided at export.
            return _from_exported(model, copy_weights)
    if isinstance(model, torch.jit.ScriptModule):
        raise UnsupportedError("TorchScript cannot be compiled. Pass the module that it came from.")
    if not callable(model):
        raise InputError(f"The model must be a module or a function, not {type(model).__name__}.")
    if not isinstance(args, tuple | list):
        raise InputError(
            f"args must be a tuple of examples, not {type(args).__name__}: write (x,)."
        )
    arguments = tuple(args), dict(kwargs or {})
    return _from_model(model, arguments, dynamic_shapes, copy_weights, entry)[0]


def _from_model(
    model: Any, arguments: Any, dynamic_shapes: Any, copy_weights: bool, entry: EntryPoint | None
) -> tuple[Program, ExportedProgram]:
    first = Trace(model, arguments, dynamic_shapes, entry)
    views, storages = (
        storage_views(tensors_in(arguments), (), first.dependence) if first.dependence else ((), [])
    )
    if views and dynamic_shapes:  # Views hold for one size only, so leave them to variants.
        copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
        plain = pytree.tree_map_only(torch.Tensor, copy, examples(arguments))
        return _from_model(model, plain, dynamic_shapes, copy_weights, entry)
    final = Trace(model, arguments, None, entry, Layout(views, storages)) if views else first
    identical = () if first.depends_on_identity else None
    guard = LayoutGuard(first.dependence, (), views, identical, first.depends_on_order)
    program = _with_variants(
        final.program(copy_weights), lambda: model, first.exported, guard, entry
    )
    return program, first.exported


def _from_exported(exported: ExportedProgram, copy_weights: bool) -> Program:
    check_strides(exported.graph, ())
    dependence = layout_dependence(exported)
    examples = user_tensors(exported)
    if dependence and not all(x.is_contiguous() and x.storage_offset() == 0 for x in examples):
        raise UnsupportedError(
            "The program depends on strides, and was exported for arguments that are not "
            "contiguous. Compile the model itself."
        )
    call = exported.module_call_graph[0].signature
    interface = Interface((call.forward_arg_names if call else None) or [])
    program = import_exported(exported, interface, traced_sizes(exported), copy_weights)
    return _with_variants(program, exported.module, exported, LayoutGuard(dependence, (), ()))


def _with_variants(
    program: Program,
    model: Callable[[], Any],
    exported: ExportedProgram,
    guard: LayoutGuard,
    entry: EntryPoint | None = None,
) -> Program:
    """`program` with a guard that captures a variant of it for arguments of another layout."""
    signature, count = program.signature, len(user_tensors(exported))
    written = tuple(position for _, position in signature.writes if position < count)
    first_storage = count + len(signature.state)
    targets = {position - first_storage for _, position in signature.writes}
    written += tuple(x.position for x in guard.views if x.storage in targets)
    depends_on_identity = guard.identical is not None
    may_alias_a_write = written and count > 1
    if not (guard.dependence or may_alias_a_write or depends_on_identity or guard.depends_on_order):
        return program
    modes, structure = Modes.current(), exported.call_spec.in_spec
    fingerprint = _fingerprint(exported, signature)

    def capture_again(args: Any, kwargs: Any) -> tuple[Program, ExportedProgram]:
        if guard.depends_on_order and signature.reordered(args, kwargs):
            return _from_model(model(), (tuple(args), dict(kwargs)), None, True, entry)
        arguments = _like_the_examples(signature, structure, args, kwargs)
        tensors = tensors_in(arguments)
        views, storages = storage_views(tensors, written, guard.dependence)
        identical = identical_pairs(tensors) if depends_on_identity else None
        again = Trace(model(), arguments, None, entry, Layout(views, storages, identical or ()))
        found = guard._replace(views=views, identical=identical)
        return _with_guard(again.program(copy_weights=True), found), again.exported

    def recapture(args: Any, kwargs: Any) -> Program:
        with modes.applied():
            variant, again = capture_again(*with_host_arrays((args, kwargs)))
        if not _fingerprint(again, variant.signature) >= fingerprint:
            raise InputError(
                "These arguments overlap, or have other strides or another order, so the model "
                "must be captured for them. But it has changed since it was compiled: compile it "
                "again."
            )
        return variant

    guard = guard._replace(written=written, recapture=recapture)
    return _with_guard(program, guard)


def _like_the_examples(
    signature: Signature, structure: pytree.TreeSpec, args: Any, kwargs: Any
) -> Any:
    """A call's arguments in the structure of the examples, so that both flatten alike."""
    given = signature.by_name(args, kwargs)
    positional = [given[name] for name, _ in signature.parameters]
    count, keywords = structure.child(0).num_children, structure.child(1).context
    arguments = tuple(positional[:count]), {name: given[name] for name in keywords}
    return structure.unflatten(structure.flatten_up_to(arguments))


def _with_guard(program: Program, guard: LayoutGuard) -> Program:
    return replace(program, signature=replace(program.signature, guard=guard))


def _fingerprint(exported: ExportedProgram, signature: Signature) -> set[Any]:
    """Checksums of the weights and the ops' flags, such as `training`, to detect a change."""
    live = {x.tensor.untyped_storage() for x in signature.state}
    weights = (x for x in weights_read(exported) if x.untyped_storage() not in live)
    flags: set[Any] = {
        (node.target, x) for node in exported.graph.nodes for x in node.args if type(x) is bool
    }
    flags.add(("random", sum(is_random(node.target) for node in exported.graph.nodes)))
    return flags | {zlib.crc32(to_host(x).ravel().view(np.uint8).data) for x in weights}
