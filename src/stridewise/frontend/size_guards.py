"""The guards on sizes that a traced graph needs, including those that PyTorch leaves out.

Tracing assumes that every dynamic size is at least 2, and records no guard for that. A compiled
model also serves sizes 0 and 1, so this module records each branch that Python takes on a size as a
"fact", a SymPy relation that every call checks. PyTorch's own guards against a size of 1 can then
be dropped, since they only choose between strides. `preconditions` does the same for ops.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.types import py_sym_types

from stridewise.coords import variables
from stridewise.errors import UnsupportedError
from stridewise.frontend.eager_layout import is_row_major, storages
from stridewise.frontend.size_branches import small_size_test
from stridewise.frontend.sizes import Sizes, is_about_indices
from stridewise.frontend.threads import tracing
from stridewise.frontend.view_or_copy import stays_a_copy, written_copies
from stridewise.support.contexts import setting
from stridewise.torch_private import HigherOrderOperator, op_name, pytree
from stridewise.torch_private.export import SymNodeVariable, guards_function, guards_source

_Implication: TypeAlias = Callable[..., Iterator[Any]]
"""Given a `SymInt` method's result and operands, yields the facts that the result relies on."""

_facts: ContextVar[list[Any] | None] = ContextVar("facts", default=None)
_CHOSEN_IN_A_SUBGRAPH = sympy.Symbol("chosen_in_a_subgraph")
"""Marks a branch inside a `cond`. Dynamo traces those with its own symbols, which name no input."""
_SAFE_FAST_PATHS = {torch.nn.functional.multi_head_attention_forward.__code__}
"""Functions of PyTorch whose fast paths for a size of 1 agree with the general path."""


def traced_sizes(
    exported: ExportedProgram, dynamic_shapes: Any = None, branches: Sequence[Any] | None = None
) -> Sizes:
    """The ranges and guards of the sizes in `exported`.

    `branches` are the facts from `branches_taken`, or None if the user exported the program. When
    they are given, the graph is ours, and its assertions about sizes are moved out of it.
    """
    examples = pytree.tree_leaves([node.meta.get("val") for node in exported.graph.nodes])
    shapes = (x.shape if isinstance(x, torch.Tensor) else [x] for x in examples)
    sizes = [n for shape in shapes for n in shape if isinstance(n, torch.SymInt)]
    if not sizes:
        return Sizes(_ranges(exported, 1))
    environment = sizes[0].node.shape_env
    copies = [*written_copies(exported.graph)]
    facts = [fact for node in copies for fact in stays_a_copy(node)]
    if branches is None:
        return _sizes_traced_elsewhere(exported, environment, facts)
    points = _stride_boundaries(exported.graph, sizes)
    guards = [*_guards(environment), *_take_assertions(exported)]
    environment.deferred_runtime_asserts.pop(None, None)  # A second trace would put them back.
    if not copies:
        guards = [fact for fact in guards if not _only_chooses_strides(fact, points)]
    if any(isinstance(node.target, HigherOrderOperator) for node in exported.graph.nodes):
        least = 2 if _CHOSEN_IN_A_SUBGRAPH in branches else 1
        symbols = (x for x in exported.range_constraints if x.is_Symbol and x.is_positive)
        guards += [_unevaluated(x, ">=", least) for x in symbols]
    # A lower bound of 2 comes from 0/1 specialization, unless the user may have declared it.
    declared = [getattr(dim, "min", None) for dim in pytree.tree_leaves(dynamic_shapes)]
    return Sizes(_ranges(exported, 2 if 2 in declared else 1), [*guards, *branches, *facts])


def check_before_the_call(retraced: ExportedProgram, sizes: Sizes) -> None:
    """Move the assertions about sizes that functionalization added from the graph into `sizes`."""
    if sizes.is_checked_by_calls:
        sizes.facts += _take_assertions(retraced)


def layouts_stay(graph: torch.fx.Graph, asked: Collection[int]) -> Iterator[Any]:
    """Guards against a size of 1 making a tensor contiguous, for the storages in `asked`."""
    for node in graph.nodes:
        x = node.meta.get("val")
        if (
            isinstance(x, torch.Tensor)
            and not storages(node).isdisjoint(asked)
            and not is_row_major(x)
        ):
            shape: Any = x.shape
            sizes = (n.node.expr for n in shape if isinstance(n, torch.SymInt))
            yield from (_unevaluated(n, ">=", 2) for n in sizes if not free_unbacked_symbols(n))


def _ranges(exported: ExportedProgram, in_place_of_two: int) -> dict[Any, tuple[Any, Any]]:
    return {
        symbol: (in_place_of_two if x.lower == 2 else x.lower, x.upper)
        for symbol, x in exported.range_constraints.items()
    }


def _guards(environment: Any) -> list[Any]:
    deferred = (x for group in environment.deferred_runtime_asserts.values() for x in group)
    return [guard.expr for guard in (*environment.guards, *deferred)]


def _sizes_traced_elsewhere(exported: ExportedProgram, environment: Any, facts: list[Any]) -> Sizes:
    """For a user's export, whose branches are unknown: allow size 1 unless its source tests it."""
    if guards_source(exported) and not environment.guards:
        _replay_guards(exported)
    try:
        test, in_place_of_two = small_size_test(exported.graph), 1
    except OSError:
        test, in_place_of_two = None, 2
    sizes = Sizes(_ranges(exported, in_place_of_two), [*_guards(environment), *facts])
    least, dropped = (2, test) if test else (1, "any test for an empty tensor")
    why = f"export dropped {dropped}: compile the module itself for smaller sizes"
    inputs = (node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder"))
    for x in filter(torch.is_tensor, inputs):
        for size in sizes.shape(x):
            sizes.assumed += [(v - least, f"{v} >= {least} ({why})") for v in variables(size)]
    return sizes


def _replay_guards(exported: ExportedProgram) -> None:
    """Record a loaded program's guards, which it has only as code, by running them on its fakes."""
    module: Any = exported.module()
    if (check_guards := guards_function(module)) is None:
        raise UnsupportedError(
            "The program has guards on its sizes, which cannot be read without its example "
            "inputs. Save it with them, or compile the module itself."
        )
    check_guards(*(x.meta["val"] for x in module.graph.find_nodes(op="placeholder")))


def _take_assertions(exported: ExportedProgram) -> list[Any]:
    """Remove and return the assertions about input sizes. As guards, they give better errors."""

    def is_from_sizes(node: Any) -> bool:
        number = getattr(node, "meta", {}).get("val")
        return isinstance(number, py_sym_types) and not free_unbacked_symbols(number)

    facts = []
    for node in reversed([*exported.graph.nodes]):
        if node.target is torch.ops.aten._assert_scalar.default and is_from_sizes(node.args[0]):
            facts.append(node.all_input_nodes[0].meta["val"].node.expr)
            exported.graph.erase_node(node)
        # A node that only fed an assertion may read a stride, which no kernel can do.
        elif node.op == "call_function" and is_from_sizes(node) and _is_idle(node):
            exported.graph.erase_node(node)
    exported.graph_module.recompile()
    return facts[::-1]


def _is_idle(node: torch.fx.Node) -> bool:
    return not node.users and not node.meta.get("unbacked_bindings")


def _stride_boundaries(graph: torch.fx.Graph, sizes: Sequence[torch.SymInt]) -> set[Any]:
    """Expressions that are zero where strides change: at a size of 1, or at a full slice."""
    points = {n.node.expr - 1 for n in sizes}
    for node in graph.nodes:
        if op_name(node.target) in ("slice", "narrow"):
            part, whole = (x.meta["val"].shape for x in (node, node.all_input_nodes[0]))
            gaps = [_expression(a) - _expression(b) for a, b in zip(part, whole)]
            points.update(gaps, (-gap for gap in gaps))
    return points


def _only_chooses_strides(fact: Any, boundaries: Collection[Any]) -> bool:
    return isinstance(fact, sympy.Ne) and (fact.rhs == 1 or fact.lhs - fact.rhs in boundaries)


@contextmanager
def branches_taken() -> Iterator[list[Any]]:
    """Collects the facts about sizes on which the graph that is being traced depends."""
    facts: list[Any] = []

    def by_dynamo(number: SymNodeVariable, *args: Any) -> Any:
        if _facts.get() is facts:
            facts.append(_CHOSEN_IN_A_SUBGRAPH)
        return decide(number, *args)

    with tracing, ExitStack() as patches, setting(_facts, facts):
        for (owner, name), implied in _IMPLICATIONS.items():
            recording = _recording(getattr(owner, name), implied)
            patches.enter_context(mock.patch.object(owner, name, recording))
        decide = SymNodeVariable.evaluate_expr
        patches.enter_context(mock.patch.object(SymNodeVariable, "evaluate_expr", by_dynamo))
        yield facts


def branches_ignored() -> AbstractContextManager[None]:
    """In this context no facts are recorded: the caller knows that all branches on sizes agree."""
    return setting(_facts, None)


def records_branches() -> bool:
    return _facts.get() is not None


def _recording(method: Any, implied: _Implication) -> Any:
    @functools.wraps(method)
    def record(*args: Any) -> Any:
        result, facts = method(*args), _facts.get()
        # The tracer is off inside an op, where tests of sizes only choose between strides.
        if facts is None or result is NotImplemented or not get_proxy_mode():
            return result
        if sys._getframe(1).f_code not in _SAFE_FAST_PATHS:
            found = implied(*map(_expression, (result, *args[:2])))
            facts.extend(found if implied in _GUARDED else itertools.chain(*map(_exact, found)))
        return result

    return record


def _exact(fact: Any) -> Iterator[Any]:
    """`fact` in a form that a call can check: itself, or else the sizes 0 and 1 that break it."""
    if is_about_indices(fact):
        yield fact
        return
    for symbol, size in itertools.product(fact.free_symbols, (0, 1)):
        try:
            fails = fact.subs(symbol, size) is sympy.false
        except Exception:  # SymPy has many errors for a division by zero or a root of a negative.
            fails = True
        if fails and symbol.is_integer:
            yield _unevaluated(symbol, "!=", size)


def _expression(x: Any) -> Any:
    node = getattr(x, "node", x)
    return node.expr if isinstance(node, SymNode) else x


def _unevaluated(a: Any, relation: str, b: Any) -> Any:
    """SymPy takes sizes to be positive, and would reduce `n != 0` to true."""
    return sympy.Rel(a, b, relation, evaluate=False)


def _decided(holds: Any, fact: Any) -> Iterator[Any]:
    yield sympy.sympify(fact) if holds else sympy.Not(fact)


def _checked(_: Any, fact: Any, *__: Any) -> Iterator[Any]:
    yield sympy.sympify(fact)


def _fixed(value: Any, number: Any) -> Iterator[Any]:
    yield _unevaluated(number, "==", value)


def _compared(relation: str, result: Any, a: Any, b: Any) -> Iterator[Any]:
    if isinstance(result, sympy.logic.boolalg.BooleanAtom) and not isinstance(b, bool):
        fact = _unevaluated(a, relation, b)
        yield fact if result else fact.negated


def _bounding(relation: str, result: Any, *operands: Any) -> Iterator[Any]:
    return (_unevaluated(result, relation, x) for x in operands)


def _magnitude(result: Any, _: Any) -> Iterator[Any]:
    yield _unevaluated(result, ">=", 0)


def _divided(_: Any, dividend: Any, divisor: Any) -> Iterator[Any]:
    """Python raises for a divisor of zero, where a kernel would go on."""
    yield _unevaluated(divisor, "!=", 0)


def _remainder(result: Any, dividend: Any, divisor: Any) -> Iterator[Any]:
    yield from _divided(result, dividend, divisor)
    if result == dividend and sympy.sympify(divisor).is_positive:
        yield _unevaluated(result, "<", divisor)


def _power(result: Any, base: Any, exponent: Any) -> Iterator[Any]:
    if sympy.sympify(exponent).is_negative:
        yield from _divided(result, 1, base)


def _reflected(implied: _Implication) -> _Implication:
    return lambda result, right, left: implied(result, left, right)


_GUARDED = _decided, _fixed
"""The implications that can fail at any size, not just 0 and 1, so `_exact` does not apply."""
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"floordiv": _divided, "truediv": _divided, "mod": _remainder, "pow": _power}
_NUMBERS = torch.SymInt, torch.SymFloat
_IMPLICATIONS: dict[tuple[Any, str], _Implication] = {
    (torch.SymBool, "__bool__"): _decided,
    (torch.SymBool, "__int__"): _decided,
    (symbolic_shapes, "expect_true"): _checked,  # `torch._check`
    (torch.SymInt, "__int__"): _fixed,
    (torch.SymInt, "__index__"): _fixed,
    (torch.SymFloat, "__float__"): _fixed,
    (torch.SymInt, "__sym_max__"): functools.partial(_bounding, ">="),
    (torch.SymInt, "__sym_min__"): functools.partial(_bounding, "<="),
    (torch.SymInt, "__abs__"): _magnitude,
    **{(torch.SymInt, f"__{x}__"): functools.partial(_compared, r) for x, r in _RELATIONS.items()},
    **{(kind, f"__{x}__"): rule for kind in _NUMBERS for x, rule in _ARITHMETIC.items()},
    **{(kind, f"__r{x}__"): _reflected(f) for kind in _NUMBERS for x, f in _ARITHMETIC.items()},
}
