"""From a module or function to a program, through `torch.export`."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from stridewise.coords import Expr
from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend import trees
from stridewise.frontend.importer import Importer
from stridewise.frontend.mutation import is_functional
from stridewise.frontend.origins import record_innermost_lines
from stridewise.frontend.sizes import Sizes
from stridewise.ir.program import Program, Value
from stridewise.ir.scalar import Node
from stridewise.runtime.tensors import torch_framework
from stridewise.signature import Fixed, Leaf, Signature, Size, Tree


def trace(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, copy_weights: bool) -> Program:
    if isinstance(model, ExportedProgram):
        call = model.module_call_graph[0].signature
        order = (call.forward_arg_names if call else None) or []
        return _program(model, order, None, Sizes(_ranges(model)), copy_weights)
    if not callable(model):
        raise InputError(f"The model must be a module or a function, not {type(model).__name__}.")
    if not isinstance(args, tuple | list):
        raise InputError(
            f"args must be a tuple of examples, not {type(args).__name__}: write (x,)."
        )
    args, kwargs = _examples((tuple(args), dict(kwargs or {})))
    flat = _FlatResults(model)
    try:
        with torch.no_grad():
            exported = torch.export.export(
                flat, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
    except Exception as error:
        raise UnsupportedError(f"torch.export could not trace the model: {error}") from error
    sizes = Sizes(_ranges(exported, dynamic_shapes))
    return _program(
        exported, _positional_names(flat.forward, len(args)), flat.latest(), sizes, copy_weights
    )


class _FlatResults(torch.nn.Module):
    """Returns a model's tensors as a list, and remembers the structure that they came in."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        returns: list[Tree] = []

        def forward(*args: Any, **kwargs: Any) -> list[Any]:
            record_innermost_lines()
            traced: list[Any] = []
            returns.append(trees.from_value(self.model(*args, **kwargs), traced))
            return traced

        try:  # `dynamic_shapes` goes by the model's own parameter names.
            function = model.forward if isinstance(model, torch.nn.Module) else model
            forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        except (TypeError, ValueError):
            pass  # A builtin has none.
        self.forward = forward
        self.latest = lambda: returns[-1]


def _examples(arguments: Any) -> Any:
    """Tensors for arrays. A tensor that is given twice would be traced as one argument."""
    seen: set[int] = set()

    def example(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return torch_framework().from_array(x)
        if isinstance(x, torch.Tensor):
            x = x.detach().clone() if id(x) in seen else x
            seen.add(id(x))
        return x

    return pytree.tree_map(example, arguments)


def _positional_names(function: Any, given: int) -> list[str]:
    names = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{name}[{i}]" for i in range(given - len(names))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(name)
    return names


def _ranges(exported: ExportedProgram, dynamic_shapes: Any = None) -> dict[Any, tuple[Any, Any]]:
    """Tracing takes every size to be at least 2, but export allows 1 unless told otherwise."""
    declared = [getattr(dim, "min", None) for dim in pytree.tree_leaves(dynamic_shapes)]
    least = 2 if 2 in declared else 1
    return {
        symbol: (least if known.lower == 2 else known.lower, known.upper)
        for symbol, known in exported.range_constraints.items()
    }


def _program(
    exported: ExportedProgram,
    order: Sequence[str],
    returns: Tree | None,
    sizes: Sizes,
    copy_weights: bool,
) -> Program:
    if not is_functional(exported.graph):
        exported = exported.run_decompositions({})  # Tracing again is the price of writes.
    signature, importer = exported.graph_signature, Importer(sizes)
    positional, keywords = (exported.call_spec.in_spec.child(i) for i in (0, 1))
    names = [*order, *(f"arg{i}" for i in range(len(order), positional.num_children))]
    specs = {name: positional.child(i) for i, name in zip(range(positional.num_children), names)}
    specs |= {name: keywords.child(i) for i, name in enumerate(keywords.context)}
    leaf_names = itertools.chain.from_iterable(itertools.starmap(trees.leaf_names, specs.items()))

    weights: Mapping[str, Any] = {**exported.constants, **exported.state_dict}
    written = {s.target for s in signature.output_specs if s.kind is not OutputKind.USER_OUTPUT}
    placeholders = dict(zip(exported.graph.find_nodes(op="placeholder"), signature.input_specs))
    bound: dict[torch.fx.Node, Any] = {}
    leaves: list[Tree] = []
    positions: dict[str | None, int] = {}
    for node, spec in placeholders.items():
        if spec.kind is InputKind.USER_INPUT:
            name, example = next(leaf_names), node.meta.get("val")
            if isinstance(example, torch.Tensor):
                positions[spec.arg.name] = len(importer.inputs)
                leaves.append(Leaf(len(importer.inputs)))
                bound[node] = importer.input(example, name)
            else:
                is_size = isinstance(example, torch.SymInt)
                bound[node] = (
                    sizes.size(example) if is_size else getattr(spec.arg, "value", example)
                )
                leaves.append(Size(bound[node]) if is_size else Fixed(bound[node]))
    state = []
    copies: dict[Any, Value] = {}
    for node, spec in placeholders.items():
        if spec.kind is InputKind.USER_INPUT:
            continue
        weight = weights.get(spec.target or "")
        if not isinstance(weight, torch.Tensor):
            raise UnsupportedError(f"The model has an input of kind {spec.kind.name}.")
        if spec.target in written:
            positions[spec.target] = len(importer.inputs)
            bound[node] = importer.input(weight, str(spec.target).removeprefix("model."))
            state.append(weight)
        elif node.users:
            identity = (
                weight.data_ptr(),
                weight.dtype,
                weight.shape,
                weight.stride(),
            )  # Tied weights.
            if identity not in copies:
                copies[identity] = importer.weight(weight, str(spec.target), copy_weights)
            bound[node] = copies[identity]

    results: list[Value] = []
    returned: list[Tree] = []
    writes = []
    outputs = importer.run(exported.graph_module, [bound.get(node) for node in placeholders])
    for output, spec in zip(outputs, signature.output_specs, strict=True):
        if spec.kind is not OutputKind.USER_OUTPUT:
            writes.append((len(results), positions[spec.target]))
        elif isinstance(output, Value):
            returned.append(Leaf(len(results)))
        elif isinstance(output, Node):
            raise UnsupportedError(
                "The model returns a Python number that is not a size or a constant."
            )
        else:
            returned.append(Size(output) if isinstance(output, Expr) else Fixed(output))
        if isinstance(output, Value):
            results.append(output)

    remaining = iter(leaves)
    parameters = {name: trees.from_spec(spec, remaining) for name, spec in specs.items()}
    leading = list(itertools.takewhile(parameters.__contains__, names))
    call = Signature(
        parameters=tuple(
            (name, parameters[name]) for name in dict.fromkeys([*leading, *parameters])
        ),
        positional=len(leading),
        returns=trees.with_leaves(returns, returned)
        if returns
        else trees.from_spec(exported.call_spec.out_spec, iter(returned)),
        writes=tuple(writes),
        state=tuple(state),
        conditions=sizes.conditions(),
        is_from_torch=True,
    )
    return importer.program(results, call)
