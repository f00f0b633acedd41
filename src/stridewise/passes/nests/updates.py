"""Elementwise updates of inputs, such as an optimizer's step: one pass over them, in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stridewise.ir.nests import Buffer, Launch, Load, Nest, Nests, load
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, rewrite
from stridewise.ir.stages import Aggregate, Ordered, Stores, find
from stridewise.support.debug_hooks import compiler_pass


@compiler_pass
def join_updates(nests: Nests, writes: Sequence[tuple[int, int]]) -> Nests:
    """Make one launch of the maps that overwrite inputs and share their operands.

    `writes` pairs outputs with the inputs that they replace, by position.
    """
    if nests.error_slots:  # A call that fails must leave its inputs as they were.
        return nests
    homes = {nests.outputs[result]: nests.inputs[position] for result, position in writes}
    launches: dict[int, Launch] = dict(enumerate(nests.launches))
    last_use = {x: i for i, launch in launches.items() for x in launch.tensors}
    groups = [group for group in _groups(nests.launches, homes) if len(group) > 1]
    for group in groups:
        for x in (x for i in group for x in nests.launches[i].tensors):
            last_use[x] = max(last_use[x], group[-1])
    moved: dict[Value, Value] = {}
    for group in groups:
        members = [launches.pop(i) for i in group]
        for result in (x.tensors[0] for x in members):
            home = homes[result]
            if last_use.get(home, -1) <= group[-1] and _is_read_in_step(home, members):
                moved[result] = home
        launches[group[-1]] = _joined(members, moved)
    return replace(
        nests,
        launches=tuple(
            replace(launch, tensors=tuple(moved.get(x, x) for x in launch.tensors))
            for _, launch in sorted(launches.items())
        ),
        outputs=tuple(moved.get(x, x) for x in nests.outputs),
    )


def _groups(launches: Sequence[Launch], homes: Mapping[Value, Value]) -> list[list[int]]:
    """The positions of the updates, in groups that can each run where its last one does."""
    groups: list[list[int]] = []
    for i, launch in enumerate(launches):
        result = launch.tensors[0]
        if homes.get(result, result) is result or not _is_flat_map(launch.nest):
            continue
        group = [i]
        for earlier in [x for x in groups if _share_a_pass(launches[x[-1]], launch)]:
            if _can_run_together(launches, sorted(earlier + group)):
                groups.remove(earlier)
                group = sorted(earlier + group)
        groups.append(group)
    return groups


def _is_flat_map(nest: Nest) -> bool:
    has_loops = find(Aggregate, nest.value) or isinstance(nest.value, Ordered)
    return nest.axes == (nest.offset,) and not has_loops


def _share_a_pass(first: Launch, second: Launch) -> bool:
    shared = set(first.tensors).intersection(second.tensors)
    size = second.tensors[0].size
    return first.nest.axes == second.nest.axes and any(x.size == size for x in shared)


def _can_run_together(launches: Sequence[Launch], group: Sequence[int]) -> bool:
    members = [launches[i] for i in group]
    for i, member in zip(group, members):
        result = member.tensors[0]
        if not _is_read_in_step(result, members):
            return False
        for passed in (launches[j] for j in range(i, group[-1]) if j not in group):
            if result in passed.tensors or not set(passed.written).isdisjoint(member.tensors):
                return False
    return True


def _is_read_in_step(tensor: Value, members: Sequence[Launch]) -> bool:
    """Whether the members read no element of `tensor` but the one at which they are writing."""
    return all(
        read.offset == member.nest.offset and not read.checks
        for member in members
        for read in find(Load, member.nest.value)
        if member.tensors[member.nest.buffers.index(read.buffer)] is tensor
    )


def _joined(members: Sequence[Launch], moved: Mapping[Value, Value]) -> Launch:
    """One launch for `members`. It writes each result that has `moved` to its new place."""
    written = [moved.get(x.tensors[0], x.tensors[0]) for x in members]
    buffers = {x: Buffer(f"b{i}", x.dtype) for i, x in enumerate(written)}
    values: dict[Value, Node] = {}
    for member in members:
        tensors = dict(zip(member.nest.buffers, member.tensors))

        def rerouted(node: Node, tensors: Mapping[Buffer, Value] = tensors) -> Node | None:
            if not isinstance(node, Load):
                return None
            if (tensor := tensors[node.buffer]) in values:
                return values[tensor]
            buffer = buffers.setdefault(tensor, replace(node.buffer, name=f"b{len(buffers)}"))
            return load(buffer, node.offset, node.checks)

        values[member.tensors[0]] = rewrite(member.nest.value, rerouted)
    first = members[0].nest
    targets = tuple(load(buffers[x], first.offset) for x in written)
    stores = Stores(first.value.dtype, first.axes, targets, tuple(values.values()))
    origins = tuple(dict.fromkeys(origin for x in members for origin in x.origins))
    return Launch(Nest(tuple(buffers.values()), (), 0, stores), tuple(buffers), origins)
