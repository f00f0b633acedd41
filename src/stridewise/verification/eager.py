"""Eager PyTorch as the reference: the traced graph run with PyTorch's own kernels."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from stridewise.coords import Expr, Var, evaluate
from stridewise.dtypes import Array
from stridewise.frontend.capture import trace
from stridewise.frontend.importer import ImportedGraph
from stridewise.frontend.origins import origin_of
from stridewise.frontend.state.arguments import as_tensor
from stridewise.ir.program import Constant, Value
from stridewise.runtime.tensors import to_array
from stridewise.support.debug_hooks import recording
from stridewise.torch_private import (
    TorchDispatchMode,
    buffer_dict,
    is_alias_of,
    is_mutating,
    leaves_of,
    pytree,
)
from stridewise.verification.reference import SourceOp

_DIVISION = re.compile("div|mod|remainder")


class Eager:
    def __init__(self, model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        with recording() as records:
            program = trace(model, args, kwargs, dynamic_shapes, copy_weights=False)
        # Eager runs in the mode of the trace, whatever the caller's is.
        self.program = replace(program, signature=replace(program.signature, autograd=None))
        # Branches and decompositions are graphs too, but finish before the one that holds them.
        self._graph = [x for x in records if isinstance(x, ImportedGraph)][-1]
        self._model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        self._steps = {
            node: SourceOp(origin_of(node), self._values(*node.all_input_nodes), self._values(node))
            for node in self._graph.module.graph.nodes
            if node.op == "call_function" and node.target is not operator.getitem
        }
        self.steps: Sequence[SourceOp] = list(self._steps.values())

    def _values(self, *nodes: torch.fx.Node) -> tuple[Value, ...]:
        return tuple(leaves_of(Value, [self._graph.known[node] for node in nodes]))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(np.ndarray, as_tensor, (args, kwargs))
        with torch.no_grad(), NoTrapMode(), _buffers_kept_bound(self._model):
            return self._model(*args, **kwargs)

    def replay(
        self, inputs: Sequence[Array], sizes: dict[Var, int], forced: Mapping[Value, Array]
    ) -> Iterator[Sequence[Array]]:
        module, known, operations, weights = self._graph
        arrays = {op.results[0]: weights[op.name] for op in operations if isinstance(op, Constant)}
        arrays |= zip(self.program.inputs, inputs)
        interpreter = torch.fx.Interpreter(module)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                x = known[node]
                x = as_tensor(arrays[x]) if isinstance(x, Value) else x
                interpreter.env[node] = evaluate(x, sizes) if isinstance(x, Expr) else x
            elif node.op != "output":
                with torch.no_grad():
                    result = interpreter.env[node] = interpreter.run_node(node)
                if node in self._steps:
                    if "empty" in self._steps[node].origin.op:
                        result.zero_()  # Any contents are right, and compiled code gives zeros.
                    leaves = zip(pytree.tree_leaves(known[node]), pytree.tree_leaves(result))
                    pairs = [(x, tensor) for x, tensor in leaves if isinstance(x, Value)]
                    yield [to_array(tensor) for _, tensor in pairs]
                    operands = [interpreter.env[x] for x in node.all_input_nodes]
                    for x, tensor in pairs:
                        if x in forced and _owns_its_values(node, tensor, operands):
                            tensor.copy_(as_tensor(forced[x]))  # In place, to keep eager's strides.
            for unread in interpreter.user_to_last_uses.get(node, []):
                del interpreter.env[unread]

    def watch(self, args: Any, kwargs: Any) -> list[Array]:
        with _RecordingMode() as watcher:
            self(*args, **kwargs)
        return [to_array(tensor) for tensor in watcher.tensors]


class NoTrapMode(TorchFunctionMode):
    """Raises where an integer division would trap in eager, which would kill the process.

    Like any mode, and like gradients, it also turns off the fused path of PyTorch's transformer
    layers. That path gives other results for padding, and tracing never takes it.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and _may_trap(func, (*args, *kwargs.values())):
            raise OverflowError("it would divide the least integer by -1.")
        return func(*args, **kwargs)


def _may_trap(function: Any, operands: Sequence[Any]) -> bool:
    if not _DIVISION.search(getattr(function, "__name__", "")):
        return False
    wide = [x for x in leaves_of(torch.Tensor, operands) if x.dtype in (torch.int32, torch.int64)]
    has_least = any((x == torch.iinfo(x.dtype).min).any() for x in wide)
    numbers = (x for x in operands if isinstance(x, int | torch.Tensor))
    return has_least and any(torch.as_tensor(x == -1).any() for x in numbers)


class _RecordingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors: list[torch.Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.tensors += [x.clone() for x in leaves_of(torch.Tensor, result)]
        return result


def _owns_its_values(node: torch.fx.Node, result: torch.Tensor, operands: Any) -> bool:
    """Whether `result` may be overwritten: it aliases no operand, or the op is in-place."""
    writes = is_mutating(node.target)
    return writes or not any(is_alias_of(result, x) for x in leaves_of(torch.Tensor, operands))


@contextlib.contextmanager
def _buffers_kept_bound(model: Any) -> Iterator[None]:
    """Make `self.buffer = value` a write to the old tensor, as it is once compiled."""
    owner = getattr(model, "__self__", model)
    modules = owner.modules() if isinstance(owner, torch.nn.Module) else ()
    bound = [(buffer_dict(module), dict(buffer_dict(module))) for module in modules]
    try:
        yield
    finally:
        for buffers, before in bound:
            for name, old in before.items():
                new, buffers[name] = buffers.get(name), old
                if old is not None and new is not None and new is not old:
                    old.copy_(new)
