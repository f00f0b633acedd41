"""What tracing takes for granted: that every size is at least 2. It records no guard for that.

A compiled model also serves sizes 0 and 1, so the choices that rested on the assumption are
collected here, and checked at each call like any guard.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils import _pytree as pytree

from stridewise.frontend.sizes import Sizes

_TORCH = torch.__path__[0]


@contextmanager
def branches_taken() -> Iterator[list[Any]]:
    """Collects the facts about sizes that the model's own Python code branches on."""
    facts: list[Any] = []
    decide: Any = torch.SymBool.__bool__

    def record(fact: torch.SymBool) -> bool:
        holds: bool = decide(fact)
        # PyTorch's own tests of a size only choose between equivalent routes.
        if not sys._getframe(1).f_code.co_filename.startswith(_TORCH):
            facts.append(fact.node.expr if holds else sympy.Not(fact.node.expr))
        return holds

    torch.SymBool.__bool__ = record  # type: ignore[method-assign]
    try:
        yield facts
    finally:
        torch.SymBool.__bool__ = decide  # type: ignore[method-assign]


def traced_sizes(
    exported: ExportedProgram, dynamic_shapes: Any = None, branches: Sequence[Any] = ()
) -> Sizes:
    """A lower bound of 2 is tracing's own, and becomes 1, unless the user may have declared it."""
    declared = [getattr(dim, "min", None) for dim in pytree.tree_leaves(dynamic_shapes)]
    least = 2 if 2 in declared else 1
    ranges = {
        symbol: (least if known.lower == 2 else known.lower, known.upper)
        for symbol, known in exported.range_constraints.items()
    }
    return Sizes(ranges, [*branches, *_shapes_inferred(exported.graph)])


def _shapes_inferred(graph: torch.fx.Graph) -> Iterator[Any]:
    """The facts under which the views in `graph` have the shapes that were traced."""
    for node in graph.nodes:
        name = getattr(node.target, "_opname", "")
        if name not in ("select", "slice", "squeeze"):
            continue
        given: Any = torch.fx.node.map_arg(node.args, lambda source: source.meta["val"])
        x, *args = given
        shape, result = (list(map(_expression, z.shape)) for z in (x, node.meta["val"]))
        if all(size.is_Integer for size in shape):
            continue
        if name == "squeeze":
            dims = pytree.tree_leaves(args) if args else range(len(shape))
            yield from (sympy.Ne(shape[dim], 1) for dim in dims if not shape[dim].is_Integer)
        elif name == "select":
            size, index = shape[args[0]], _expression(args[1])
            yield sympy.And(-size <= index, index < size)
        else:
            dim, start, end, step = args + [0, None, None, 1][len(args) :]
            start = _clamped(0 if start is None else start, shape[dim])
            end = shape[dim] if end is None else _clamped(end, shape[dim])
            excess = result[dim] * _expression(step) - sympy.Max(end - start, 0)
            yield sympy.And(excess >= 0, excess < _expression(step))


def _expression(number: int | torch.SymInt) -> Any:
    return sympy.Integer(number) if isinstance(number, int) else number.node.expr


def _clamped(position: int | torch.SymInt, size: Any) -> Any:
    """Where a slice's bound falls."""
    at = _expression(position)
    is_from_end = optimization_hint(position) < 0
    return sympy.Max(size + at, 0) if is_from_end else sympy.Min(at, size)
