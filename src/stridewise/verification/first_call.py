"""The check of a `torch.compile` graph, which has no arguments to run on until it is called."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta

from stridewise.compiler.settings import Settings
from stridewise.errors import MismatchError
from stridewise.frontend.torch_compile.aot import Run
from stridewise.ir.program import Origin
from stridewise.runtime.report import Checked
from stridewise.saving import Compiled
from stridewise.torch_private.export import dynamo_config
from stridewise.verification.arrays import Arguments, named_arrays
from stridewise.verification.check import compare_calls, why_unchecked
from stridewise.verification.comparison import compare, relative_l2

_LARGEST_CHECKED_UPDATE = 64 << 20
"""In bytes. Checking an optimizer's step takes two more copies of the weights and of its state."""


def checked_at_first_call(
    run: Run,
    compiled: Compiled,
    graph: GraphModule,
    frozen: Mapping[int, torch.Tensor],
    updates: Mapping[int, int],
    visible: int,
    settings: Settings,
) -> Run:
    """Wrap `run`, the build of `graph`, to check its first `visible` results at its first call.

    `updates` maps results to the arguments that `run` overwrites with them.
    """
    if reason := _obstacle(graph, settings):
        compiled.checked = Checked(unchecked=reason)
        return run
    compiled.checked = Checked(unchecked="It has not been called yet.")
    # Hold detached aliases, so that `Frozen` still sees the weights themselves being freed.
    eager = _in_eager(graph, {i: x.detach() for i, x in frozen.items()})
    placeholders = graph.graph.find_nodes(op="placeholder")
    taken = [i for i in range(len(placeholders)) if i not in frozen]
    shapes = tuple(_dynamic(placeholders[i].meta["val"]) for i in taken)
    written = {taken.index(i) for i in updates.values()}

    def pure(arguments: list[Any]) -> list[Any]:
        return run([x.clone() if i in written else x for i, x in enumerate(arguments)])

    current: Run

    def first_call(arguments: list[Any]) -> list[Any]:
        nonlocal current
        size = sum(arguments[i].nbytes for i in written)
        if len(updates) == visible and size > _LARGEST_CHECKED_UPDATE:
            compiled.checked = Checked(unchecked="It only updates tensors, and they are large.")
            current = run
            return run(arguments)
        try:
            results, compiled.checked = _compared(pure, eager, arguments, visible, shapes, settings)
        except MismatchError as error:
            if not dynamo_config.suppress_errors:
                raise
            warnings.warn(f"Stridewise leaves this graph to PyTorch. {error}", stacklevel=1)
            current = eager
            return eager(arguments)
        current = run
        return results

    current = first_call
    return lambda arguments: current(arguments)


def _obstacle(graph: GraphModule, settings: Settings) -> str | None:
    if not settings.check:
        return "The check was turned off."
    for node in graph.graph.nodes:
        is_collective = "c10d" in getattr(node.target, "namespace", "")
        if is_collective or node.target is torch.ops.higher_order.with_effects:
            return "The graph has side effects, which must not happen twice."
        if getattr(node.meta.get("val"), "is_cuda", False):
            return "The graph runs on a GPU."
    return why_unchecked(settings, ())


def _in_eager(graph: GraphModule, frozen: Mapping[int, torch.Tensor]) -> Run:
    def call(arguments: list[Any]) -> list[Any]:
        given, positions = iter(arguments), range(len(arguments) + len(frozen))
        with preserve_node_meta():  # So that tracing it again finds the user's lines.
            inputs = [frozen[i] if i in frozen else next(given) for i in positions]
            return list(Interpreter(graph).run(*inputs))

    return call


def _dynamic(example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return Dim.AUTO
    return {i: Dim.AUTO for i, size in enumerate(example.shape) if not isinstance(size, int)}


def _compared(
    run: Run, eager: Run, arguments: list[Any], visible: int, shapes: Any, settings: Settings
) -> tuple[list[Any], Checked]:
    """The call's results, and the check. A graph is functional, so first try with no sandbox."""
    expected = None
    with torch.random.fork_rng(devices=()), contextlib.suppress(Exception):
        expected = named_arrays(eager(arguments)[:visible])
    results = run(arguments)
    if expected is None:
        return results, Checked(unchecked="Eager cannot run the first call.")
    found = named_arrays(results[:visible])
    comparisons = (compare(Origin(name), found[name], x, None) for name, x in expected.items())
    if settings.is_lossy or all(x.ok for x in comparisons):
        return results, Checked(error=relative_l2(found, expected))

    def visible_part(function: Run) -> Any:
        return lambda inputs: function(list(inputs))[:visible]

    ours, theirs, call = visible_part(run), visible_part(eager), Arguments((tuple(arguments),), {})
    return results, compare_calls(ours, theirs, [call], settings, [shapes])
