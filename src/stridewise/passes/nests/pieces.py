"""Cuts a map at its seams into launches, each of which writes a piece of the result.

Each element of a concatenation is then read once, and parts of one shape share a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from stridewise.coords import Index, Var, axis, maximum
from stridewise.coords.loops import estimate, step_length, trip_count
from stridewise.ir.nests import Buffer, Launch, Load, Nest, Nests
from stridewise.ir.scalar import Node, rewrite
from stridewise.ir.seams import choices, pieces, seams
from stridewise.ir.stages import find, is_map
from stridewise.passes.nests.bufferize import plain_nest
from stridewise.support.debug_hooks import compiler_pass

_LARGE = 1 << 14
"""A map of fewer elements is not worth several kernels, unless it has many parts."""
_FEW_PARTS = 8
_LONG_RUN = 4096
_MOST_IN_A_ROW = 16
"""A kernel writes rows of up to this many short parts, so that it passes over memory once."""


@compiler_pass
def cut_at_seams(nests: Nests) -> Nests:
    return replace(nests, launches=tuple(x for launch in nests.launches for x in _cut(launch)))


def _cut(launch: Launch) -> Sequence[Launch]:
    whole = launch.nest
    parts = len(choices(whole.value)) + 1 if is_map(whole.value) else 1
    if parts == 1 or (parts <= _FEW_PARTS and trip_count(whole.axes) < _LARGE):
        return [launch]
    return launches_of(launch, [*pieces(whole, _cuts)])


def _cuts(piece: Nest, loop: Var) -> list[Index]:
    found = seams(choices(piece.value), loop)
    parts, is_row = len(found) + 1, step_length(piece.offset, loop) == 1
    are_short = estimate(loop.extent) < parts * _LONG_RUN
    return [] if is_row and are_short and parts <= _MOST_IN_A_ROW else found


def launches_of(whole: Launch, nests: Sequence[Nest]) -> list[Launch]:
    """A launch for each of `nests`, which are pieces of `whole`."""
    return [
        tidied(replace(whole, nest=nest, continues=whole.continues or i > 0))
        for i, nest in enumerate(nests)
    ]


def tidied(launch: Launch) -> Launch:
    """`launch` with only the buffers that it uses, named so that equal kernels compare equal."""
    nest = launch.nest
    tensors = dict(zip(nest.buffers, launch.tensors))
    used = dict.fromkeys((nest.buffers[0], *(x.buffer for x in find(Load, nest.value))))
    names: dict[Buffer, Buffer] = {x: replace(x, name=f"b{i}") for i, x in enumerate(used)}

    def renamed(node: Node) -> Node | None:
        if isinstance(node, Load):
            return Load(node.dtype, names[node.buffer], node.offset, node.checks)
        return None

    stage = replace(nest.stage, value=rewrite(nest.value, renamed))
    stage = stage.reindexed({v: _from_zero(v) for v in nest.axes})
    nest = plain_nest(tuple(names.values()), stage)
    return replace(launch, nest=nest, tensors=tuple(tensors[x] for x in used))


def _from_zero(loop: Var) -> Index:
    return loop.low if loop.extent == 1 else loop.low + axis(maximum(loop.extent, 0))
