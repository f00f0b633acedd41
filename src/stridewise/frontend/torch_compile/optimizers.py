"""Corrections to the graphs that Dynamo makes of the steps of `torch.optim`."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from stridewise.torch_private.compile import trace_again_with_variable

_RATE = re.compile(r"\.param_groups\[\d+\]\['lr'\]$")


def keep_rates_variable() -> None:
    """Have Dynamo start again if it made a constant of a learning rate, which schedulers change."""
    trace_again_with_variable(lambda name: bool(_RATE.search(name)))


def allow_any_rate(module: GraphModule) -> None:
    for node in module.graph.find_nodes(op="call_method", target="addcdiv_"):
        _multiply_by_the_rate(module.graph, node)
    for node in module.graph.find_nodes(op="call_method", target="add_"):
        _scale_first(module.graph, node)
    module.recompile()


def _multiply_by_the_rate(graph: Graph, update: Node) -> None:
    """Give Adam's update eager's form, `p += rate * m / (root / correction + eps)`.

    Dynamo divides the denominator by the rate. That is 0/0 where a warm-up starts from a rate of
    zero and an element has had no gradient.
    """
    match _call(update):
        case ["addcdiv_", parameter, average, Node() as denominator] if not update.kwargs:
            pass
        case _:
            return
    match _call(denominator):
        case ["add_", first, second] if len(denominator.users) == 1 and not denominator.kwargs:
            pass
        case _:
            return
    match _call(first), _call(second):
        case [operator.truediv, root, divisor], [operator.truediv, eps, rate]:
            pass
        case _:
            return
    match _call(divisor):
        case [operator.mul, correction, factor] if factor is rate and len(first.users) == 1:
            with graph.inserting_before(update):
                scaled = graph.call_function(operator.mul, (average, rate))
            first.args, denominator.args = (root, correction), (first, eps)
            update.args = parameter, scaled, denominator


def _scale_first(graph: Graph, update: Node) -> None:
    """SGD passes its rate as `alpha`, for which Dynamo would compile again at each new value."""
    alpha = update.kwargs.get("alpha")
    examples = [getattr(x, "meta", {}).get("example_value") for x in (alpha, *update.args)]
    types = {getattr(x, "dtype", None) for x in examples[1:]}
    # A narrower product would be rounded once more than in eager.
    if isinstance(examples[0], torch.SymFloat) and types in ({torch.float32}, {torch.float64}):
        with graph.inserting_before(update):
            scaled = graph.call_function(operator.mul, (update.args[1], alpha))
        update.args, update.kwargs = (update.args[0], scaled), {}


def _call(node: object) -> list[Any]:
    return [node.target, *node.args] if isinstance(node, Node) else []
