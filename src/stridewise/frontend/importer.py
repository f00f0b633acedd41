"""From a graph of ATen ops to the operations of a program.

Each op is lowered by its rule if it has one. Otherwise it is replaced by PyTorch's decomposition,
if all of that compiles. Otherwise it is left to PyTorch as a fallback.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from stridewise.coords import Expr, Index, at_most, maximum
from stridewise.dtypes import Kind, boolean, f64, i64
from stridewise.errors import InputError, UnsupportedError
from stridewise.frontend.context import Context, Declined, to_dtype
from stridewise.frontend.decompose import Decompositions
from stridewise.frontend.eager_layout import READS_STRIDES, layout_of, storage_of
from stridewise.frontend.fallback import fallback, obstacle, unknown_number, unknown_symbol
from stridewise.frontend.loops import LOOPS, Graph
from stridewise.frontend.mutation import out_of_place
from stridewise.frontend.ops import RULES
from stridewise.frontend.origins import origin_of
from stridewise.frontend.overflow import refuse_overflow
from stridewise.frontend.preconditions import PRECONDITIONS, fits_a_word, well_formed
from stridewise.frontend.promotion import MAY_MIX_TYPES
from stridewise.frontend.size_guards import branches_taken
from stridewise.frontend.sizes import Condition, Sizes
from stridewise.ir.program import Assert, Cond, Constant, Operation, Program, Value
from stridewise.ir.scalar import index_value
from stridewise.runtime.tensors import to_host
from stridewise.signature import ArgumentLayout, Signature
from stridewise.support.debug_hooks import record
from stridewise.torch_private import OpOverload, op_name, pytree, schema_of, unset_fake_temporarily
from stridewise.torch_private.export import ValueRanges
from stridewise.weights.store import WeightStore, free_name

_MOST_NESTED_DECOMPOSITIONS = 8
_PLACEMENT = {"layout", "device", "pin_memory", "memory_format", "non_blocking"}
"""The names of keyword arguments that do not affect an op's values."""
_SYMBOLIC = {torch.SymInt: i64, torch.SymFloat: f64, torch.SymBool: boolean}
_ANY_INTEGER = ValueRanges.unknown_int()


class _OpCall(NamedTuple):
    """One call in a graph, with its arguments imported."""

    op: Any
    node: torch.fx.Node
    args: Any
    kwargs: Any
    types: Any
    """The node's results, with a placeholder `Value` for each tensor."""
    known: Mapping[torch.fx.Node, Any]
    depth: int

    @property
    def taken(self) -> set[Any]:
        """The indices of the op's results that the graph uses."""
        return {x.args[1] for x in self.node.users if x.target is operator.getitem and x.users}

    @property
    def name(self) -> str:
        """The op's key in the tables of rules, such as "add.Tensor"."""
        return str(self.op).removeprefix("aten.").removesuffix(".default")

    @property
    def results(self) -> list[Value]:
        return [x for x in pytree.tree_leaves(self.types) if isinstance(x, Value)]

    def bound(self) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments, with their defaults filled in."""
        parameters = schema_of(self.op).arguments
        named = dict(zip((a.name for a in parameters), self.args)) | dict(self.kwargs)
        values = [(a, named.get(a.name, a.default_value)) for a in parameters]
        keywords = {a.name: value for a, value in values if a.kwarg_only}
        return [value for a, value in values if not a.kwarg_only], keywords


class ImportedGraph(NamedTuple):
    """An imported graph, and what each of its nodes became."""

    module: torch.fx.GraphModule
    known: Mapping[torch.fx.Node, Any]
    operations: Sequence[Operation]
    """All operations, including those that the program will drop as dead code."""
    weights: WeightStore


class Importer:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.builder = Context()
        self.inputs = self.builder.inputs
        self._layouts: list[tuple[int, ArgumentLayout]] = []
        self._decompositions = Decompositions()
        self._branches: dict[torch.fx.GraphModule, list[Any]] = {}
        """The facts about sizes that each decomposition branched on."""
        self._learned: dict[Any, Any] = {}
        """The numbers that fallbacks return, keyed by PyTorch's symbolic expressions for them."""

    def input(self, example: torch.Tensor, name: str) -> Value:
        self.inputs.append(self.type_of(example, name))
        if layout := layout_of(example):
            self._layouts.append((len(self.inputs) - 1, layout))
        return self.inputs[-1]

    def weight(self, tensor: torch.Tensor, name: str, copy: bool) -> Value:
        self.type_of(tensor, name or "a constant")
        with unset_fake_temporarily():
            data = to_host(tensor, name or "a constant")
        data = np.array(data, order="C") if copy else data
        return self.builder.constant(data, free_name(data, name, self.builder.weights))

    def program(self, results: Sequence[Value], signature: Signature) -> Program:
        signature = replace(signature, layouts=tuple(self._layouts))
        program = Program(tuple(self.inputs), (), tuple(results), signature)
        return program.with_operations(self.builder.operations, self.builder.weights)

    def run(
        self, module: torch.fx.GraphModule, arguments: Sequence[Any], depth: int = 0
    ) -> list[Any]:
        """Import `module`, and return its outputs. Within a decomposition, `depth` is positive."""
        known = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(found, torch.Tensor)
                known[node] = self.weight(found, "", True) if is_tensor else found
            elif node.op == "call_function":
                if not depth:
                    self.builder.origin = origin_of(node)
                known[node] = self.call(node, known, depth)
        record(ImportedGraph(module, known, self.builder.operations, self.builder.weights))
        outputs = torch.fx.node.map_arg(module.graph.output_node().args, known.__getitem__)
        return pytree.tree_leaves(outputs)

    def call(self, node: torch.fx.Node, known: Mapping[torch.fx.Node, Any], depth: int = 0) -> Any:
        args: Any
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
        if node.target is operator.getitem:
            return args[0][args[1]]
        example = node.meta.get("val")
        op = out_of_place(node.target) or node.target
        symbols = len(self.sizes.symbols)
        types = pytree.tree_map_only(torch.Tensor, self.type_of, example)
        has_new_sizes = len(self.sizes.symbols) > symbols  # New symbols are data-dependent.
        use = _OpCall(op, node, args, kwargs, types, known, depth)
        tensors = [x for x in pytree.tree_leaves((args, kwargs, types)) if isinstance(x, Value)]
        if isinstance(example, (*_SYMBOLIC, int, float)):
            attempts = [self._from_sizes]
        elif has_new_sizes or any(x.dtype.kind is Kind.COMPLEX for x in tensors):
            attempts = []
        elif isinstance(op, OpOverload):
            if not depth:
                refuse_overflow(self.builder, op, node, args, kwargs)
            attempts = [self._by_rule, self._by_decomposition]
        elif op is torch.ops.higher_order.cond:
            attempts = [self._by_branches]
        elif op in LOOPS:
            attempts = [self._by_loop]
        else:
            attempts = []
        start, assumed = len(self.builder.operations), len(self.sizes.assumed)
        for attempt in attempts:
            try:
                result = self._conformed(attempt(use), types)
                if self.sizes.symbols:
                    self._assume(self._preconditions(use, result, start))
                return result
            except Declined:
                del self.builder.operations[start:], self.sizes.assumed[assumed:]
        if depth:
            raise Declined
        return self._by_fallback(use)

    def type_of(self, example: torch.Tensor, name: str = "") -> Value:
        if example.device.type not in ("cpu", "cuda") or example.layout is not torch.strided:
            what = f"'{name}'" if name else f"The result of {self.builder.origin}"
            raise UnsupportedError(f"{what} must be a dense tensor on the CPU or a GPU.")
        return Value(to_dtype(example.dtype), self.sizes.shape(example), name)

    def _from_sizes(self, use: _OpCall) -> Any:
        """Lower a Python number that is computed from sizes and from the results of fallbacks."""
        number = use.types
        if type(number) not in _SYMBOLIC:
            return number
        reads_data = torch.Tag.data_dependent_output in getattr(use.op, "tags", ())
        if reads_data or use.node.meta.get("unbacked_bindings"):
            raise Declined  # Even if a guard fixes the number, since the fallback checks that.
        if number.node.expr in self._learned:
            return self._learned[number.node.expr]
        if not number.node.expr.free_symbols <= self.sizes.symbols.keys():
            raise Declined
        translate = {i64: self.sizes.size, f64: self.sizes.real, boolean: self.sizes.truth}
        try:
            return translate[_SYMBOLIC[type(number)]](number)  # type: ignore[operator]
        except UnsupportedError:
            raise Declined from None

    def _preconditions(self, use: _OpCall, result: Any, start: int) -> list[Condition]:
        """The preconditions of an op, which was lowered to the operations from `start` on."""
        conditions: list[Condition] = []
        # In a decomposition, `squeeze` drops exactly the dimensions that it was traced with.
        is_exempt = use.depth and use.name.startswith("squeeze")
        if (precondition := PRECONDITIONS.get(use.name)) and not is_exempt:
            conditions += precondition([x.shape for x in use.results], *use.bound()[0])
        if isinstance(result, Expr) and not self.sizes.depends_on_data(result):
            conditions += fits_a_word(result)
        if not use.depth:
            for operation in self.builder.operations[start:]:
                conditions += well_formed(operation)
        return conditions

    def _assume(self, conditions: Iterable[Condition]) -> None:
        """Make each call check `conditions`: on entry, or once a data-dependent size is known."""
        b = self.builder
        for margin, meaning in conditions:
            if at_most(0, margin):
                continue
            if self.sizes.depends_on_data(margin):
                holds = b.tensor(index_value(margin) >= 0, boolean)
                problem = f"{b.origin.op} needs {meaning}, for a size that depends on data."
                b.add(Assert((holds,), (), 1, 2, problem, InputError))
            else:
                self.sizes.assumed.append((margin, f"{meaning} (for {b.origin.op})"))

    def _by_rule(self, use: _OpCall) -> Any:
        if not (rule := RULES.get(use.name)):
            raise Declined
        args, kwargs = use.bound()
        if op_name(use.op) not in MAY_MIX_TYPES:
            tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Value))
            self.builder.refuse_promotion([x for x in tensors if x.dtype.is_float])
        if op_name(use.op) in READS_STRIDES:
            args[0] = storage_of(self.builder, self.sizes, use.node.args[0], use.known)
        else:
            kwargs = {name: value for name, value in kwargs.items() if name not in _PLACEMENT}
        self.builder.results = use.results
        result = rule(self.builder, *args, **kwargs)
        # Rules may leave out the results that only training needs.
        if any(result[i] is None for i in use.taken):
            raise Declined
        return result

    def _by_decomposition(self, use: _OpCall) -> Any:
        if use.depth == _MOST_NESTED_DECOMPOSITIONS:
            raise Declined
        with contextlib.ExitStack() as stack:
            facts = stack.enter_context(branches_taken()) if self.sizes.is_checked_by_calls else []
            module = self._decompositions.expand(use.op, use.node)
        try:  # A cached decomposition is not traced again, so reuse the facts of its first trace.
            self._assume(self.sizes.translated(self._branches.setdefault(module, facts)))
        except UnsupportedError:
            raise Declined from None
        sources = pytree.tree_leaves((use.node.args, use.node.kwargs))
        operands = [use.known[x] for x in sources if isinstance(x, torch.fx.Node)]
        results = self.run(module, operands, use.depth + 1)
        return results if isinstance(use.types, tuple | list) else results[0]

    def _by_branches(self, use: _OpCall) -> Any:
        condition, *modules, operands = use.args
        b, expected = self.builder, pytree.tree_leaves(use.types)
        weights = {op.results[0]: op.name for op in b.operations if isinstance(op, Constant)}
        passed = [*dict.fromkeys(x for x in operands if isinstance(x, Value) and x not in weights)]
        branches = []
        for module, is_skipped in zip(modules, self._skipping(use)):
            inner, first = Importer(self.sizes), len(self.sizes.assumed)
            inner.inputs += [Value(x.dtype, x.shape, x.name) for x in passed]
            own = dict(zip(passed, inner.inputs))
            for x in filter(weights.__contains__, operands):
                own[x] = inner.builder.constant(b.weights[weights[x]], weights[x])
            results = inner.run(module, [own.get(x, x) for x in operands])
            pairs = zip(results, expected, strict=True)
            if not all(isinstance(x, Value) and x.shape == y.shape for x, y in pairs):
                raise Declined  # The sizes depend on the branch.
            needed = self.sizes.assumed[first:]
            self.sizes.assumed[first:] = [(maximum(x, is_skipped), why) for x, why in needed]
            signature = Signature.plain([x.name for x in passed], len(results))
            branches.append(inner.program(results, signature))
        flag = b.reshape(b.tensor(condition, boolean), ())
        b.add(Cond((flag, *passed), tuple(expected), (branches[0], branches[1])))
        return use.types

    def _by_loop(self, use: _OpCall) -> Any:
        def importing(module: torch.fx.GraphModule) -> Graph:
            return lambda *arguments: self.run(module, arguments)

        origin, self.builder.results = self.builder.origin, use.results
        args = (importing(x) if isinstance(x, torch.fx.GraphModule) else x for x in use.args)
        try:
            return LOOPS[use.op](self.builder, *args)
        finally:
            self.builder.origin = origin

    def _skipping(self, use: _OpCall) -> tuple[Index, Index]:
        """For each branch of a `cond`, an index that is nonnegative where sizes rule it out."""
        fact = getattr(use.node.args[0], "meta", {}).get("val")
        if isinstance(fact, torch.SymBool) and not free_unbacked_symbols(fact):
            with contextlib.suppress(UnsupportedError):
                margin = self.sizes.margin(fact)
                return -1 - margin, margin
        return -1, -1

    def _by_fallback(self, use: _OpCall) -> Any:
        if reason := obstacle(use.op, use.args):
            raise UnsupportedError(f"{self.builder.origin} {reason}")
        results = pytree.tree_map_only(tuple(_SYMBOLIC), self._unknown, use.types)
        if isinstance(results, tuple):  # Tracing gets the shapes of some unused results wrong.
            results = [
                None if isinstance(x, Value) and i not in use.taken else x
                for i, x in enumerate(results)
            ]
        self.builder.add(fallback(use.op, use.node, use.args, use.kwargs, results))
        return results

    def _unknown(self, number: Any) -> Any:
        """The symbol or expression for a number that a fallback returns."""
        expr, dtype = number.node.expr, _SYMBOLIC[type(number)]
        if dtype == i64 and number.node.shape_env.var_to_range.get(expr) == _ANY_INTEGER:
            self.sizes.symbols.setdefault(expr, unknown_symbol())  # It may need all 64 bits.
        if dtype == i64 and all(symbol.is_integer for symbol in expr.free_symbols):
            with contextlib.suppress(UnsupportedError):
                return self.sizes.size(number)
        self._learned[expr] = unknown_number(dtype)
        return self._learned[expr]

    def _conformed(self, result: Any, types: Any) -> Any:
        """Cast `result` to the traced `types`, since a rule may compute in a wider type."""
        if isinstance(types, tuple | list):
            return [self._conformed(*pair) for pair in zip(result, types, strict=True)]
        if not isinstance(types, Value) or result is None:
            return result
        sizes = zip(result.shape, types.shape, strict=True)
        assert all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int)), (
            f"{self.builder.origin} gave {result}, not {types}"
        )
        return self.builder.cast(result, types.dtype)
