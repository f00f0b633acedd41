"""Scatters straight into an input that the model overwrites, so the rest of it is not copied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from stridewise import coords
from stridewise.coords import Index, Var, within
from stridewise.ir.nests import Buffer, Launch, Load, Nest, Nests, load
from stridewise.ir.program import Value
from stridewise.ir.scalar import Op, as_index, identity, substitute
from stridewise.ir.stages import Scattered, find
from stridewise.support.debug_hooks import compiler_pass


@compiler_pass
def update_in_place(nests: Nests, writes: Sequence[tuple[int, int]]) -> Nests:
    """Let an input be its own output, where only scatters lead from the one to the other.

    `writes` pairs outputs with the inputs that they replace, by position.
    """
    launches, outputs = list(nests.launches), list(nests.outputs)
    scatters = [
        _scatters_between(launches, nests.inputs[i], outputs[x], outputs) for x, i in writes
    ]
    # The other writes are skipped after an error, so the scatters should be too.
    if any(scatters) and not all(scatters):
        launches = _checks_first(nests, {nests.launches[i].tensors[0] for x in scatters for i in x})
    for result, position in writes:
        home = nests.inputs[position]
        if not (steps := _scatters_between(launches, home, outputs[result], outputs)):
            continue
        versions = {launches[i].tensors[0] for i in steps}
        for i in steps:
            earlier = (x.tensors[0] for x in launches[:i])
            launches[i] = _without_copy(launches[i], [x for x in earlier if x in nests.error_slots])
        launches = [
            replace(x, tensors=tuple(home if t in versions else t for t in x.tensors))
            for x in launches
        ]
        outputs[result] = home
    return replace(nests, launches=tuple(launches), outputs=tuple(outputs))


def _checks_first(nests: Nests, scattered: set[Value]) -> list[Launch]:
    """The launches, starting with the checks that need none of `scattered`, and what those read."""
    later = set(scattered)
    for launch in nests.launches:
        if not later.isdisjoint(launch.tensors):
            later.add(launch.tensors[0])
    first = nests.error_slots.keys() - later
    for launch in reversed(nests.launches):
        if launch.tensors[0] in first:
            first.update(launch.tensors)
    return sorted(nests.launches, key=lambda x: x.tensors[0] not in first)


def _scatters_between(
    launches: Sequence[Launch], first: Value, last: Value, outputs: Sequence[Value]
) -> list[int]:
    """The launches that lead from `first` to `last`, if each is the last use of its base."""
    makers = {launch.tensors[0]: i for i, launch in enumerate(launches)}
    last_use = {tensor: i for i, launch in enumerate(launches) for tensor in launch.tensors}
    steps, tensor = [], last
    while tensor is not first:
        base = _base(launches[makers[tensor]]) if tensor in makers else None
        if not base or last_use[base] != makers[tensor] or base in outputs:
            return []
        steps.append(makers[tensor])
        tensor = base
    return steps


def _base(launch: Launch) -> Value | None:
    """The tensor that a scatter starts from, if it only copies it, element for element."""
    nest, scatter = launch.nest, launch.nest.value
    if not isinstance(scatter, Scattered) or not isinstance(read := scatter.base, Load):
        return None
    others = find(Load, scatter.update, scatter.lands, *scatter.positions)
    if read.checks or read.offset != nest.offset or any(x.buffer == read.buffer for x in others):
        return None
    base = launch.tensors[nest.buffers.index(read.buffer)]
    return base if base.size == launch.tensors[0].size else None


def _without_copy(launch: Launch, error_slots: Sequence[Value]) -> Launch:
    """A scatter whose base is its own output. As in eager, an earlier error stops it."""
    nest, scatter = launch.nest, launch.nest.value
    assert isinstance(scatter, Scattered)
    flags = [Buffer(f"error_slot{i}", x.dtype) for i, x in enumerate(error_slots)]
    lands = scatter.lands
    for flag in flags:
        lands &= load(flag, 0).eq(identity(Op.MAX, flag.dtype))
    # A position that is known is only an offset, so scatters into different layers are one kernel.
    known: dict[Var, Index] = {}
    for v, position in zip(scatter.along, scatter.positions):
        if isinstance(index := as_index(position), int) and within(index, v.extent):
            known[v] = index
    offset = coords.substitute(nest.offset, known)
    moving = {v: x for v, x in zip(scatter.along, scatter.positions) if v not in known}
    value = Scattered(
        scatter.dtype,
        tuple(moving),
        scatter.steps,
        scatter.combiner,
        load(nest.buffers[0], offset),
        substitute(scatter.update, known),
        lands,
        tuple(moving.values()),
    )
    axes = tuple(v for v in nest.axes if v not in known)
    nest = Nest((*nest.buffers, *flags), axes, offset, value)
    return replace(launch, nest=nest, tensors=(*launch.tensors, *error_slots))
