"""Applies PyTorch's decompositions to single ops, so that the whole model is traced only once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from stridewise.errors import UnsupportedError
from stridewise.frontend.context import Declined
from stridewise.frontend.interpolation import DECOMPOSITIONS
from stridewise.frontend.modes import without_vendor_ops
from stridewise.torch_private import (
    OpOverload,
    has_composite_kernel,
    is_mutating,
    op_name,
    pytree,
    schema_of,
    without_onednn,
)
from stridewise.torch_private.export import (
    FakeTensorMode,
    core_aten_decompositions,
    decomposition_table,
    detect_fake_mode,
    enable_python_dispatcher,
    is_mistraced_lstm,
)


@functools.cache
def _table() -> Mapping[Any, Callable[..., Any]]:
    return {**decomposition_table, **core_aten_decompositions()}


class Decompositions:
    """Traces each op once for each set of argument types, since the layers of a model repeat."""

    def __init__(self) -> None:
        self._traced: dict[tuple[OpOverload, str], torch.fx.GraphModule | None] = {}

    def expand(self, op: OpOverload, node: torch.fx.Node) -> torch.fx.GraphModule:
        """A graph of simpler ops for `op`. Its inputs are the `Node` arguments of `node`."""
        if _is_fixed_point(op, node) or _drops_out_between_layers(op, node):
            raise Declined
        if is_mistraced_lstm(op, node):
            raise UnsupportedError(
                f"Torch {torch.__version__} traces an LSTM's final states with the wrong shape. "
                "Upgrade to 2.13 or newer."
            )
        key = op, repr(torch.fx.node.map_arg((node.args, node.kwargs), _cache_key))
        if key not in self._traced:
            attempts = (_trace(op, function, node) for function in _candidates(op))
            self._traced[key] = next(filter(None, attempts), None)
        if not (module := self._traced[key]):
            raise Declined
        return module


def _cache_key(node: torch.fx.Node) -> Any:
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor):
        return "number", x
    # Tracing looks into the small constants that a fake tensor may carry.
    constant = id(x) if getattr(x, "constant", None) is not None else None
    return x.dtype, x.shape, x.stride(), x.storage_offset(), constant


def _candidates(op: OpOverload) -> Iterator[Callable[..., Any]]:
    if op in DECOMPOSITIONS:
        yield DECOMPOSITIONS[op]
    if has_composite_kernel(op):
        yield op.decompose
    if op in _table() and torch.Tag.nondeterministic_seeded not in op.tags:
        yield _table()[op]


def _trace(op: OpOverload, function: Any, node: torch.fx.Node) -> torch.fx.GraphModule | None:
    leaves, spec = pytree.tree_flatten((node.args, node.kwargs))
    examples = [_distinct(x.meta["val"]) for x in leaves if isinstance(x, torch.fx.Node)]

    def expanded(*operands: Any) -> list[Any]:
        given = iter(operands)
        values = [next(given) if isinstance(x, torch.fx.Node) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(values, spec)
        # A graph's lists are immutable, and some decompositions edit theirs.
        result = function(*(list(x) if isinstance(x, list) else x for x in args), **kwargs)
        if result is NotImplemented:
            raise NotImplementedError
        return pytree.tree_leaves(result)

    fakes = [*examples, *pytree.tree_leaves(node.meta.get("val"))]
    mode = detect_fake_mode(fakes) or FakeTensorMode()
    # With oneDNN enabled, an LSTM would become one opaque call.
    plain = without_onednn() if op_name(op) == "lstm" else contextlib.nullcontext()
    try:
        with mode, plain, without_vendor_ops(examples), enable_python_dispatcher(), torch.no_grad():
            module: torch.fx.GraphModule = make_fx(expanded, decomposition_table={})(*examples)
            if any(is_mutating(node.target) for node in module.graph.nodes):
                pure = torch.func.functionalize(module, remove="mutations")
                module = make_fx(pure, decomposition_table={})(*examples)
    except Exception:  # Whatever the reason, PyTorch can still run the op itself.
        return None
    if any(is_mutating(node.target) for node in module.graph.nodes):
        return None
    module.graph.eliminate_dead_code()
    return None if module.graph.find_nodes(op="call_function", target=op) else module


def _is_fixed_point(op: OpOverload, node: torch.fx.Node) -> bool:
    """Whether `op` resizes uint8, which eager does in fixed point and the decompositions do not."""
    is_filter = op_name(op) in ("upsample_bilinear2d", "upsample_bicubic2d")
    return is_filter and node.meta["val"].dtype == torch.uint8


def _drops_out_between_layers(op: OpOverload, node: torch.fx.Node) -> bool:
    """Whether `op` is an RNN with dropout between its layers, which the decompositions omit."""
    given: Any = dict(zip((x.name for x in schema_of(op).arguments), node.args))
    return bool(given.get("num_layers", 0) > 1 and given.get("train") and given.get("dropout"))


def _distinct(example: Any) -> Any:
    """A new tensor object for `example`, since the tracer tells arguments apart by identity."""
    return example.detach() if isinstance(example, torch.Tensor) else example
