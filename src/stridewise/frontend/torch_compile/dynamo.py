"""What Dynamo knows of the user's code, beyond the ops in its graph."""

from __future__ import annotations

import itertools
import traceback
import warnings
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch.fx import Graph, Node

from stridewise.torch_private.compile import (
    InstructionTranslator,
    TracingContext,
    enter_func_grad,
    eval_frame,
)


def ranges_by_node(ranges: Mapping[str, Any], placeholders: Sequence[Node]) -> dict[str, Any]:
    """`ranges` keyed by placeholder name. A range that names no variable gets a warning."""
    frame = InstructionTranslator.current_tx()
    # Dynamo calls `ids` `L_ids_`, and `kwargs["ids"]` `L_kwargs_ids_`. Only targets keep the case.
    prefixes = ["L", *(f"L_{name}" for name, x in frame.f_locals.items() if type(x) is dict)]
    names = {f"{prefix}_{name}_": name for name in ranges for prefix in prefixes}
    found = {node.name: names[str(node.target)] for node in placeholders if node.target in names}
    # A range for a variable that this graph does not take may be for one across a graph break.
    unknown = ranges.keys() - found.values()
    if unknown:
        unknown.difference_update(*map(_variables, (frame, *_callers())))
    for name in sorted(unknown):
        warnings.warn(
            f"ranges names {name!r}, but the code being compiled has no variable of that name, "
            "so the range has no effect. Check the spelling.",
            stacklevel=1,
        )
    return {node: ranges[name] for node, name in found.items()}


def _callers() -> list[FrameType]:
    """The user's functions that are running inside the call of the compiled one."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    inside = itertools.takewhile(lambda x: x.f_code.co_filename != eval_frame.__file__, frames)
    packages = ((x, x.f_globals.get("__name__", "").partition(".")[0]) for x in inside)
    return [x for x, package in packages if package not in ("torch", "stridewise")]


def _variables(frame: Any) -> set[str]:
    keys = (key for x in frame.f_locals.values() if type(x) is dict for key in x)
    return {*frame.f_code.co_varnames, *frame.f_code.co_freevars, *keys}


def lost_backward(graph: Graph) -> str | None:
    """The name of an `autograd.Function` whose backward Dynamo dropped under `torch.func.grad`."""
    if not graph.find_nodes(op="call_function", target=enter_func_grad):
        return None
    inlined = set(TracingContext.get().traced_code)
    functions = torch.autograd.Function.__subclasses__()
    for function in functions:
        if getattr(function.forward, "__code__", None) in inlined:
            return function.__name__
        functions += function.__subclasses__()
    return None


def rebound_arguments(graph: Graph) -> list[int]:
    """The positions of the arguments whose storage is replaced, as by `x.data = y`."""
    setters = (node for node in graph.nodes if node.target in (torch.Tensor.set_, "set_"))
    targets = {node.args[0] for node in setters}
    return [i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node in targets]
