"""Writes straight into an input that the model overwrites, so that it is not copied."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Index, Var, axis, flatten, maximum, within
from stridewise.dtypes import boolean
from stridewise.ir.nests import Buffer, Launch, Load, Nest, Nests, load
from stridewise.ir.program import Assert, Operation, Program, Value
from stridewise.ir.scalar import Node, as_index, const, select, substitute, walk
from stridewise.ir.seams import choices, pieces, seams
from stridewise.ir.stages import Scattered, find, is_map, no_failure
from stridewise.passes.nests.pieces import launches_of, tidied
from stridewise.support.debug_hooks import compiler_pass


class _Update(NamedTuple):
    """A launch that changes a part of `base`: by a scatter, or in the pieces `changes` of a map."""

    launch: Launch
    base: Value
    changes: Sequence[Nest] = ()


@compiler_pass
def update_in_place(nests: Nests, program: Program, writes: Sequence[tuple[int, int]]) -> Nests:
    """Let an input be its own output, where only writes to parts lead from one to the other.

    As in eager, a failed check stops the writes that follow it. But any other kind of write is
    made only once all checks have passed, so if there is one, these wait for the checks too.

    `writes` pairs the outputs that may be made in place with their inputs, by position.
    """
    makers = {x: launch for launch in nests.launches for x in launch.written}
    chains = {
        result: _updates(makers, nests.inputs[position], nests.outputs[result], nests.outputs)
        for result, position in writes
    }
    if not any(chains.values()):
        return nests
    signature = program.signature
    if not signature.is_partial and all(chains.get(result) for result, _ in signature.writes):

        def comes_first(slot: Value, result: int) -> bool:
            return nests.error_slots[slot] in _checks_before(program, program.results[result])

        updated = _applied(nests, chains, comes_first)
        if all(updated.outputs[result] in nests.inputs for result in chains):
            return updated
    versions = {update.launch.tensors[0] for chain in chains.values() for update in chain}
    return _applied(_checks_first(nests, versions), chains, lambda *_: True)


@compiler_pass
def overwrite_in_place(nests: Nests, writes: Sequence[tuple[int, int]]) -> Nests:
    """Let a map that replaces all of an input store into it, once all checks have passed."""
    launches, outputs, slots = list(nests.launches), list(nests.outputs), list(nests.error_slots)
    for result, position in writes:
        home, new = nests.inputs[position], outputs[result]
        launch = next((x for x in launches if new in x.written), None)
        if new is home or not launch or not is_map(launch.nest.value):
            continue
        if _reads_elsewhere(launch, launch.nest, home):
            continue
        if ordered := _delayed(launches, launches.index(launch), home, slots):
            launches = _rewritten(ordered, _Update(launch, home, [launch.nest]), slots)
            outputs[result] = home
    return replace(nests, launches=tuple(launches), outputs=tuple(outputs))


@compiler_pass
def copy_over_inputs(nests: Nests, writes: Sequence[tuple[int, int]]) -> Nests:
    """End with a copy of each result into the input that it replaces, unless it is made there."""
    made = {x for launch in nests.launches for x in launch.written}.difference(nests.inputs)
    launches, outputs = list(nests.launches), list(nests.outputs)
    for result, position in writes:
        if (new := outputs[result]) in made:
            home, i = nests.inputs[position], axis(new.size, "a0")
            buffers = Buffer("b0", new.dtype), Buffer("b1", new.dtype)
            copy = Launch(Nest(buffers, (i,), i, load(buffers[1], i)), (home, new), ())
            launches += _rewritten([copy], _Update(copy, home, [copy.nest]), [*nests.error_slots])
            outputs[result] = home
    return replace(nests, launches=tuple(launches), outputs=tuple(outputs))


# Finding the updates


def _updates(
    makers: Mapping[Value, Launch], first: Value, last: Value, outputs: Sequence[Value]
) -> list[_Update]:
    """The updates that lead from `first` to `last`, if nothing else does."""
    chain: list[_Update] = []
    while last is not first:
        update = _as_update(makers[last]) if last in makers else None
        if not update or update.base in outputs:
            return []
        chain.insert(0, update)
        last = update.base
    return chain


def _as_update(launch: Launch) -> _Update | None:
    nest = launch.nest

    def copied(piece: Nest, value: Node) -> Value | None:
        """The tensor that `value` only copies, element for element."""
        if not isinstance(value, Load) or value.checks or value.offset != piece.offset:
            return None
        source = launch.tensors[nest.buffers.index(value.buffer)]
        return source if source.size == launch.tensors[0].size else None

    def cuts(piece: Nest, loop: Var) -> list[Index]:
        may_copy = any(copied(piece, node) for node in walk(piece.value))
        return seams(choices(piece.value), loop) if may_copy else []

    if isinstance(scatter := nest.value, Scattered):
        base, others = copied(nest, scatter.base), (scatter.update, scatter.lands)
        if base and not _reads_of(launch, base, *others, *scatter.positions):
            return _Update(launch, base)
    elif is_map(nest.value):
        sources = {piece: copied(piece, piece.value) for piece in pieces(nest, cuts)}
        if len(sources) > 1 and (base := next(filter(None, sources.values()), None)):
            return _Update(launch, base, [x for x in sources if sources[x] is not base])
    return None


def _reads_of(launch: Launch, tensor: Value, *roots: Node) -> list[Load]:
    tensors = dict(zip(launch.nest.buffers, launch.tensors))
    return [x for x in find(Load, *roots) if tensors[x.buffer] is tensor]


def _reads_elsewhere(launch: Launch, piece: Nest, base: Value) -> bool:
    """Whether a point of `piece` reads an element of `base` that another point may write."""
    return any(x.offset != piece.offset for x in _reads_of(launch, base, piece.value))


# Putting them in order


def _checks_before(program: Program, x: Value) -> set[Operation]:
    earlier = itertools.takewhile(lambda op: x not in op.results, program.operations)
    return {op for op in earlier if isinstance(op, Assert)}


def _checks_first(nests: Nests, versions: set[Value]) -> Nests:
    """Start with the checks that need none of `versions`, and with what those read."""
    later = set(versions)
    for launch in nests.launches:
        if not later.isdisjoint(launch.tensors):
            later.update(launch.written)
    first = nests.error_slots.keys() - later
    for launch in reversed(nests.launches):
        if not first.isdisjoint(launch.written):
            first.update(launch.tensors)
    launches = sorted(nests.launches, key=lambda x: first.isdisjoint(x.written))
    return replace(nests, launches=tuple(launches))


def _delayed(
    launches: Sequence[Launch], start: int, home: Value, slots: Collection[Value]
) -> list[Launch] | None:
    """The launches, with that at `start` put after those that use `home` or fill `slots`.

    What depends on it moves with it. There is no such order if one of those launches does.
    """
    awaited = {i for i, x in enumerate(launches) if home in x.tensors or x.tensors[0] in slots}
    end = max(awaited | {start}) + 1
    passed, moved = [], [launches[start]]
    written, used = set(moved[0].written), set(moved[0].tensors)
    for i, launch in enumerate(launches[start + 1 : end], start + 1):
        if written.isdisjoint(launch.tensors) and used.isdisjoint(launch.written):
            passed.append(launch)
        elif i in awaited:
            return None
        else:
            moved.append(launch)
            written.update(launch.written)
            used.update(launch.tensors)
    return [*launches[:start], *passed, *moved, *launches[end:]]


def _applied(
    nests: Nests, chains: Mapping[int, Sequence[_Update]], stops: Callable[[Value, int], bool]
) -> Nests:
    """`stops` says whether an earlier error slot stops the updates that lead to an output."""
    launches, outputs = list(nests.launches), list(nests.outputs)
    places = {x: i for i, launch in enumerate(launches) for x in launch.written}
    for result, chain in chains.items():
        slots = [x for x in nests.error_slots if chain and stops(x, result)]
        if chain and (updated := _with_chain(launches, chain, slots, places)):
            launches, outputs[result] = updated, chain[0].base
    return replace(nests, launches=tuple(launches), outputs=tuple(outputs))


def _with_chain(
    launches: list[Launch],
    chain: Sequence[_Update],
    slots: Sequence[Value],
    places: Mapping[Value, int],
) -> list[Launch] | None:
    """The launches with all of `chain` done in place, if an order lets each read what it did."""
    home = chain[0].base
    for update in chain:
        new = update.launch.tensors[0]
        start, launch = next((i, x) for i, x in enumerate(launches) if new in x.written)
        earlier = [x for x in slots if places[x] < places[new]]
        if not (ordered := _delayed(launches, start, home, earlier)):
            return None
        launches = _rewritten(ordered, update._replace(launch=launch, base=home), earlier)
    return launches


# Rewriting their launches


def _rewritten(launches: Sequence[Launch], update: _Update, slots: Sequence[Value]) -> list[Launch]:
    """The launches, once the result of `update` lies in its base. Errors in `slots` stop it."""
    home, new, start = update.base, update.launch.tensors[0], launches.index(update.launch)
    flags = [Buffer(f"error_slot{i}", x.dtype) for i, x in enumerate(slots)]
    is_allowed: Node = const(True, boolean)
    for flag in flags:
        is_allowed &= load(flag, 0).eq(no_failure(flag.dtype))
    launch = replace(
        update.launch,
        nest=replace(update.launch.nest, buffers=(*update.launch.nest.buffers, *flags)),
        tensors=(*update.launch.tensors, *slots),
    )
    if isinstance(launch.nest.value, Scattered):
        own = [replace(launch, nest=_without_copy(launch.nest, launch.nest.value, is_allowed))]
    else:
        own = _piece_by_piece(launch, update.changes, home, is_allowed)

    def moved(x: Launch) -> Launch:
        tensors = tuple(home if tensor is new else tensor for tensor in x.tensors)
        return replace(x, tensors=tensors) if new in x.tensors else x

    return [*launches[:start], *map(moved, (*own, *launches[start + 1 :]))]


def _piece_by_piece(
    launch: Launch, changes: Sequence[Nest], base: Value, is_allowed: Node
) -> list[Launch]:
    """Launches that store `changes`. A piece that reads elsewhere in `base` is computed first."""
    buffers, tensors = list(launch.nest.buffers), list(launch.tensors)
    first: list[Launch] = []
    stores: list[Nest] = []
    for piece in changes:
        value, old = piece.value, load(buffers[0], piece.offset)
        if _reads_elsewhere(launch, piece, base):
            shape = tuple(maximum(v.extent, 0) for v in piece.axes)
            offset = flatten([v - v.low for v in piece.axes], shape)
            buffer, copy = Buffer(f"copy{len(first)}", value.dtype), Value(value.dtype, shape)
            nest = Nest((buffer, *buffers), piece.axes, offset, value)
            first.append(tidied(Launch(nest, (copy, *tensors), launch.origins)))
            buffers.append(buffer)
            tensors.append(copy)
            value = load(buffer, offset)
        else:
            reads = _reads_of(launch, base, value)
            own = {x: load(buffers[0], x.offset, x.checks) for x in reads}
            value = substitute(value, own)
        stores.append(replace(piece, value=select(is_allowed, value, old)))
    whole = replace(launch, tensors=tuple(tensors))
    return first + launches_of(whole, [replace(x, buffers=tuple(buffers)) for x in stores])


def _without_copy(nest: Nest, scatter: Scattered, is_allowed: Node) -> Nest:
    """A scatter whose base is its own output."""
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
        scatter.lands & is_allowed,
        tuple(moving.values()),
    )
    return Nest(nest.buffers, tuple(v for v in nest.axes if v not in known), offset, value)
