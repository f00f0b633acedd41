"""Rewrites of Dynamo's graphs of `torch.optim`, so that one build serves every step."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from stridewise.torch_private.compile import foreach_name, trace_again_with_variable

_RATE = re.compile(r"\.param_groups\[\d+\]\['lr'\]$")
_METHODS = {"add", "sub", "mul", "div", "neg", "sqrt", "reciprocal", "addcmul", "addcdiv"}
_ARITHMETIC = {operator.mul, operator.truediv}
_FACTORS = {"add_": "alpha", "sub_": "alpha", "addcmul_": "value", "addcdiv_": "value"}


def keep_rates_variable() -> None:
    """Have Dynamo start again if it made a constant of a learning rate, which schedulers change."""
    trace_again_with_variable(lambda name: bool(_RATE.search(name)))


def rewrite_updates(module: GraphModule) -> None:
    for rewrite in (_one_at_a_time, _multiply_by_the_rate, _multiply_by_settings):
        for node in [x for x in module.graph.nodes if x.op in ("call_function", "call_method")]:
            with module.graph.inserting_before(node):
                rewrite(node)
    module.recompile()


def _one_at_a_time(node: Node) -> None:
    """Replace a `foreach` op by an op for each tensor, which fusion can then join with others."""
    name, graph = foreach_name(node.target), node.graph
    lists = [x for x in node.args if isinstance(x, list | tuple)]
    is_known = name.removesuffix("_") in _METHODS or name in ("pow", "maximum_")
    has_factors = name.startswith("addc") and len(node.args) > 3
    if not is_known or not lists or any(x.target is not operator.getitem for x in node.users):
        return
    if has_factors and isinstance(_example(node.args[3]), torch.Tensor):
        return
    if node.kwargs.keys() - _FACTORS.values():  # Other keywords may name lists.
        return
    results = []
    for i in range(len(lists[0])):
        args = tuple(x[i] if isinstance(x, list | tuple) else x for x in node.args)
        if name == "pow":
            results.append(graph.call_function(operator.pow, args))
        elif name == "maximum_":  # PyTorch defines it so, which lets it take numbers.
            results.append(graph.call_method("clamp_min_", args))
        elif has_factors:
            results.append(graph.call_method(name, args[:3], {"value": args[3]}))
        else:
            results.append(graph.call_method(name, args, node.kwargs))
        results[-1].meta = {key: x for key, x in node.meta.items() if key != "example_value"}
    for item in [*node.users]:
        position: Any = item.args[1]
        result = results[position]
        result.meta["example_value"] = _example(item)
        item.replace_all_uses_with(result)
        graph.erase_node(item)
    graph.erase_node(node)


def _multiply_by_the_rate(update: Node) -> None:
    """Give Adam's update eager's form, `p += rate * m / (root / correction + eps)`.

    Dynamo divides the denominator by the rate. That is 0/0 where a warm-up starts from a rate of
    zero and an element has had no gradient.
    """
    if update.target != "addcdiv_" or len(update.args) != 3 or update.kwargs:
        return
    parameter, average, denominator = update.args
    first, second = _operands(denominator, "add_")
    root, divisor = _operands(first, operator.truediv)
    correction, factor = _operands(divisor, operator.mul)
    eps, rate = _operands(second, operator.truediv)
    # The operands are read again at the update, so nothing may write to them on the way there.
    if isinstance(rate, Node) and factor is rate and _is_unwritten(divisor, denominator, update):
        graph = update.graph
        scaled = graph.call_function(operator.mul, (average, rate))
        corrected = graph.call_function(operator.truediv, (root, correction))
        update.args = parameter, scaled, graph.call_function(operator.add, (corrected, eps))


def _multiply_by_settings(node: Node) -> None:
    """Move a variable float into a product. Elsewhere, Dynamo compiles for each of its values."""
    graph, keyword = node.graph, _FACTORS.get(str(node.target), "")
    numbers = [x for x in node.all_input_nodes if isinstance(_example(x), torch.SymFloat)]
    tensors = [x for x in node.all_input_nodes if x not in numbers]
    types = {getattr(_example(x), "dtype", None) for x in tensors}
    # A narrower product would be rounded once more than in eager.
    if len(numbers) != 1 or types not in ({torch.float32}, {torch.float64}):
        return
    (number,) = numbers
    is_base = node.target is operator.pow and node.args[0] is number

    def times(x: Any) -> Node:
        return graph.call_function(operator.mul, (x, number))

    if node.kwargs == {keyword: number} and node.args[1] in tensors:
        node.args, node.kwargs = (node.args[0], times(node.args[1]), *node.args[2:]), {}
    elif str(node.target) in ("lerp_", "prims.fma.default") or is_base:
        node.replace_input_with(number, times(graph.call_method("new_ones", (tensors[0], ()))))
    elif node.target is torch.full_like and not node.kwargs:
        node.args = graph.call_function(torch.ones_like, node.args[:1]), number
        node.target = operator.mul


def _is_unwritten(start: Node, exception: object, end: Node) -> bool:
    """Whether nothing but Python's arithmetic and `exception` runs from `start` until `end`."""
    while start is not end and (start is exception or start.target in _ARITHMETIC):
        start = start.next
    return start is end


def _operands(node: object, target: object) -> tuple[Any, ...]:
    """The two operands of `node`, if it calls `target` and has one user. Otherwise two Nones."""
    if not isinstance(node, Node) or node.target != target or len(node.users) != 1:
        return None, None
    return node.args if len(node.args) == 2 and not node.kwargs else (None, None)


def _example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None
