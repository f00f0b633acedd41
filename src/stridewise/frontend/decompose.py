"""PyTorch's own expansions of single ops, so that a model is traced only once as a whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree


@functools.cache
def _table() -> Mapping[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions())


def decomposition(op: OpOverload, node: torch.fx.Node) -> torch.fx.GraphModule | None:
    """`op` in simpler ops, as a function of those arguments of `node` that are nodes."""
    function = op.decompose if op._can_decompose() else _table().get(op)
    if not function or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    leaves, spec = pytree.tree_flatten((node.args, node.kwargs))
    examples = [_distinct(x.meta["val"]) for x in leaves if isinstance(x, torch.fx.Node)]

    def expanded(*operands: Any) -> list[Any]:
        given = iter(operands)
        values = [next(given) if isinstance(x, torch.fx.Node) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(values, spec)
        result = function(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError
        return pytree.tree_leaves(result)

    mode = (
        detect_fake_mode([*examples, *pytree.tree_leaves(node.meta.get("val"))]) or FakeTensorMode()
    )
    try:
        with mode, enable_python_dispatcher(), torch.no_grad():
            pure = torch.func.functionalize(expanded, remove="mutations")
            module: torch.fx.GraphModule = make_fx(pure, decomposition_table={})(*examples)
    except Exception:  # Whatever the reason, PyTorch can still run the op itself.
        return None
    module.graph.eliminate_dead_code()
    return None if module.graph.find_nodes(op="call_function", target=op) else module


def _distinct(example: Any) -> Any:
    """The tracer tells arguments apart by identity."""
    return example.detach() if isinstance(example, torch.Tensor) else example
