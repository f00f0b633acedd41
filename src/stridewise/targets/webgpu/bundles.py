"""A shader can bind few buffers. If a nest reads more, its smallest are first copied into one."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from stridewise.coords import Check, axis, round_up, unproved
from stridewise.coords.loops import estimate
from stridewise.dtypes import DType, Kind, boolean
from stridewise.ir.nests import Buffer, Launch, Load, Nest, load
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, const, rewrite
from stridewise.ir.stages import find
from stridewise.runtime.gpu.shaders import MOST_BINDINGS
from stridewise.targets.webgpu.memory import count_pieces

_ALIGNMENT = 16  # In elements, so that vectors stay aligned.


def within_bindings(launch: Launch) -> list[Launch]:
    """`launch`, after the copies that it needs. Huge tensors may still take too many bindings."""
    launch = _without_unread(launch)
    excess = sum(map(_bindings, launch.tensors)) - MOST_BINDINGS
    if excess <= 0:
        return [launch]
    by_width: dict[int, list[Value]] = defaultdict(list)
    for tensor in sorted(launch.tensors[1:], key=lambda x: estimate(x.size)):
        by_width[tensor.dtype.itemsize].append(tensor)
    members = max(by_width.values(), key=len, default=[])[: min(excess + 1, MOST_BINDINGS - 1)]
    while len(members) > 1:
        joining, reading = _bundled(launch, members)
        if _bindings(joining.tensors[0]) == 1:
            return [joining, *within_bindings(reading)]
        members.pop()
    return [launch]


def _without_unread(launch: Launch) -> Launch:
    """An update in place still lists the tensor that it used to copy, which is now its result."""
    nest = launch.nest
    used = {nest.buffers[0], *(x.buffer for x in find(Load, nest.value))}
    kept = {buffer: x for buffer, x in zip(nest.buffers, launch.tensors) if buffer in used}
    return replace(launch, nest=replace(nest, buffers=tuple(kept)), tensors=tuple(kept.values()))


def _bindings(tensor: Value) -> int:
    return count_pieces(tensor.size * tensor.dtype.itemsize)


def _bundled(launch: Launch, members: list[Value]) -> tuple[Launch, Launch]:
    """A launch that lays the members' bits end to end, and `launch` reading that instead."""
    word = DType(Kind.UINT, 8 * members[0].dtype.itemsize)
    starts = list(accumulate((round_up(x.size, _ALIGNMENT) for x in members), initial=0))
    bundle, i = Value(word, (starts[-1],)), axis(starts[-1], "a0")
    sources = [Buffer(f"b{n}", x.dtype) for n, x in enumerate((bundle, *members))]
    joined: Node = const(0, word)
    for source, member, start in zip(sources[1:], members, starts):
        joined |= _recast(load(source, i - start, unproved([Check(i - start, member.size)])), word)
    copy = Nest(tuple(sources), (i,), i, joined)
    joining = Launch(copy, (bundle, *members), launch.origins, runs=launch.runs)

    buffers = dict(zip(launch.tensors, launch.nest.buffers))
    moved = {buffers.pop(member): start for member, start in zip(members, starts)}
    buffers[bundle] = Buffer(next(iter(moved)).name, word)

    def redirect(node: Node) -> Node | None:
        if isinstance(node, Load) and node.buffer in moved:
            offset = moved[node.buffer] + node.offset
            return _recast(load(buffers[bundle], offset, node.checks), node.dtype)
        return None

    value = rewrite(launch.nest.value, redirect)
    nest = replace(launch.nest, buffers=tuple(buffers.values()), value=value)
    return joining, replace(launch, nest=nest, tensors=tuple(buffers))


def _recast(x: Node, dtype: DType) -> Node:
    return x.to(dtype) if boolean in (x.dtype, dtype) else x.bitcast(dtype)
