"""From a graph of ATen ops to the operations of a program.

Each op is lowered by its rule; failing that, replaced by PyTorch's own decomposition of it, if all
of that compiles; failing that, left to PyTorch as a fallback.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from stridewise.coords import Expr, Var, evaluate
from stridewise.dtypes import Array
from stridewise.errors import UnsupportedError
from stridewise.frontend.context import Context, Declined, to_dtype
from stridewise.frontend.decompose import decomposition
from stridewise.frontend.mutation import out_of_place
from stridewise.frontend.ops import RULES
from stridewise.frontend.sizes import Sizes
from stridewise.ir.program import Call, Origin, Program, Value
from stridewise.ir.scalar import Node
from stridewise.runtime.tensors import to_array, torch_framework
from stridewise.signature import Signature

_READS_STRIDES = {"as_strided", "as_strided_copy", "as_strided_scatter", "_reshape_alias"}
"""Ops that would be wrong as fallbacks, since those get contiguous copies."""
_MOST_NESTED_DECOMPOSITIONS = 8


class Importer:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.builder = Context()
        self.inputs = self.builder.inputs

    def input(self, example: torch.Tensor, name: str) -> Value:
        if example.device.type != "cpu" or example.layout is not torch.strided:
            raise UnsupportedError(f"'{name}' must be a dense tensor on the CPU.")
        self.inputs.append(Value(to_dtype(example.dtype), self.sizes.shape(example), name))
        return self.inputs[-1]

    def weight(self, tensor: torch.Tensor, name: str, copy: bool) -> Value:
        to_dtype(tensor.dtype)
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            data = to_array(tensor, name)
        return self.builder.constant(np.array(data, order="C") if copy else data)

    def program(self, results: Sequence[Value], signature: Signature) -> Program:
        program = Program(tuple(self.inputs), (), tuple(results), signature)
        return program.with_operations(self.builder.operations)

    def run(
        self, module: torch.fx.GraphModule, arguments: Sequence[Any], depth: int = 0
    ) -> list[Any]:
        """Import `module`, and return its outputs. Within a decomposition, `depth` is positive."""
        known = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                known[node] = (
                    self.weight(found, node.target, True)
                    if isinstance(found, torch.Tensor)
                    else found
                )
            elif node.op == "call_function":
                if not depth:
                    self.builder.origin = _origin(node)
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
                known[node] = self._call(node, args, kwargs, depth)
        return pytree.tree_leaves(
            torch.fx.node.map_arg(module.graph.output_node().args, known.__getitem__)
        )

    def _call(self, node: torch.fx.Node, args: Any, kwargs: Any, depth: int) -> Any:
        example = node.meta.get("val")
        if node.target is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
            return self._number(node, example)
        op = out_of_place(node.target) or node.target
        context, start = self.builder, len(self.builder.operations)
        types = pytree.tree_map_only(torch.Tensor, self._type, example)
        if isinstance(op, OpOverload):
            for attempt in (self._by_rule, self._by_decomposition):
                try:
                    return self._conformed(attempt(op, node, args, kwargs, types, depth), types)
                except Declined:
                    del context.operations[start:]
        if depth:
            raise Declined
        return self._fallback(op, args, kwargs, types)

    def _type(self, example: torch.Tensor) -> Value:
        return Value(to_dtype(example.dtype), self.sizes.shape(example))

    def _number(self, node: torch.fx.Node, example: Any) -> Any:
        if node.meta.get("unbacked_bindings"):
            raise UnsupportedError(
                f"{self.builder.origin} makes a Python number of a tensor's data."
            )
        if isinstance(example, torch.SymInt):
            return self.sizes.size(example)
        return self.sizes.real(example) if isinstance(example, torch.SymFloat) else example

    def _by_rule(
        self, op: OpOverload, node: Any, args: Any, kwargs: Any, types: Any, depth: int
    ) -> Any:
        rule = RULES.get(op.__name__.removesuffix(".default")) if op.namespace == "aten" else None
        if not rule:
            raise Declined
        named = dict(zip((a.name for a in op._schema.arguments), args)) | dict(kwargs)
        values = [(a, named.get(a.name, a.default_value)) for a in op._schema.arguments]
        self.builder.results = [x for x in pytree.tree_leaves(types) if isinstance(x, Value)]
        return rule(
            self.builder,
            *(value for a, value in values if not a.kwarg_only),
            **{a.name: value for a, value in values if a.kwarg_only and a.name not in _PLACEMENT},
        )

    def _by_decomposition(
        self, op: OpOverload, node: Any, args: Any, kwargs: Any, types: Any, depth: int
    ) -> Any:
        module = decomposition(op, node) if depth < _MOST_NESTED_DECOMPOSITIONS else None
        if not module:
            raise Declined
        sources = pytree.tree_leaves((node.args, node.kwargs))
        operands = [
            x
            for x, source in zip(pytree.tree_leaves((args, kwargs)), sources)
            if isinstance(source, torch.fx.Node)
        ]
        results = self.run(module, operands, depth + 1)
        return results if isinstance(types, tuple | list) else results[0]

    def _conformed(self, result: Any, types: Any) -> Any:
        """Rules may compute in a wider type, and leave out results that only training needs."""
        if isinstance(types, tuple | list):
            return [self._conformed(*pair) for pair in zip(result, types, strict=True)]
        if not isinstance(types, Value) or result is None:
            return None
        sizes = zip(result.shape, types.shape, strict=True)
        assert all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int)), (
            f"{self.builder.origin} gave {result}, not {types}"
        )
        return self.builder.cast(result, types.dtype)

    def _fallback(self, op: Any, args: Any, kwargs: Any, types: Any) -> Any:
        name = str(op).removesuffix(".default")
        if getattr(op, "_opname", "") in _READS_STRIDES:
            raise UnsupportedError(f"{self.builder.origin} depends on how a tensor lies in memory.")
        leaves, spec = pytree.tree_flatten((args, kwargs))
        if any(isinstance(x, Node) for x in leaves):
            raise UnsupportedError(
                f"{self.builder.origin} takes a float that depends on the sizes."
            )
        operands = tuple(x for x in leaves if isinstance(x, Value))
        results = tuple(x for x in pytree.tree_leaves(types) if isinstance(x, Value))
        self.builder.add(
            Call(operands, results, name, functools.partial(_run_in_torch, op, leaves, spec))
        )
        return types


_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
"""Arguments that do not affect values."""


def _run_in_torch(
    op: Any,
    leaves: list[Any],
    spec: pytree.TreeSpec,
    arrays: Sequence[Array],
    sizes: Mapping[Var, int],
) -> list[Array]:
    tensors = map(torch_framework().from_array, arrays)
    values = [
        next(tensors) if isinstance(x, Value) else evaluate(x, sizes) if isinstance(x, Expr) else x
        for x in leaves
    ]
    args, kwargs = pytree.tree_unflatten(values, spec)
    with torch.no_grad():
        results = pytree.tree_leaves(op(*args, **kwargs))
    # A result may be a view of an operand, and the caller must own what it gets.
    owned = [to_array(x) for x in results if isinstance(x, torch.Tensor)]
    return [np.array(x) if any(np.may_share_memory(x, y) for y in arrays) else x for x in owned]


_FRAME = re.compile(r'File "(.*)", line (\d+)')
_OURS = (torch.__path__[0], __file__.rpartition("frontend")[0])


def _origin(node: torch.fx.Node) -> Origin:
    """The op's name, and the innermost line that is the user's."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    lines = [f"{path}:{line}" for path, line in frames if not path.startswith(_OURS)]
    return Origin(getattr(node.target, "_opname", str(node.target)), lines[-1] if lines else "")
