"""From stages to nests: kernels over flat buffers, named so that equal kernels compare equal."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from stridewise.coords import (
    Index,
    Symbol,
    Var,
    at_most,
    axis,
    minimum,
    product,
    substitute,
    unproved,
)
from stridewise.ir.program import Origin, Value
from stridewise.ir.scalar import Apply, Const, Node, Op, rewrite, walk
from stridewise.ir.stages import (
    Aggregate,
    Buffer,
    Element,
    Graph,
    Inside,
    Load,
    Lookup,
    Stage,
    Weight,
    extents,
    find,
    load,
    loop_variables,
)
from stridewise.passes.nests.layout import Layouts, step_length
from stridewise.passes.stages.axes import merge_axes
from stridewise.support.debug_hooks import record
from stridewise.support.forking import cached_property

_ALIGNED = 4
"""A buffer starts at a multiple of this many elements, as a schedule may read several as one."""


@dataclass(frozen=True)
class Nest:
    """For every point of `axes`, store `value` in the first of `buffers`, at `offset`."""

    buffers: tuple[Buffer, ...]
    axes: tuple[Var, ...]
    offset: Index
    value: Node

    @cached_property
    def gathered(self) -> frozenset[Buffer]:
        """The buffers that are read at positions that are data."""
        return frozenset(x.buffer for at in find(Lookup, self.value) for x in find(Load, at.body))

    def in_stored_order(self, axes: Iterable[Var]) -> list[Var]:
        """`axes` from the one with the longest steps in the result to that with the shortest."""
        return sorted(axes, key=lambda v: -step_length(self.offset, v))

    @property
    def stage(self) -> Stage:
        return Stage(Value(self.value.dtype, ()), self.axes, (self.offset,), self.value)


@dataclass(frozen=True)
class Launch:
    nest: Nest
    tensors: tuple[Value, ...]
    """One for each of the nest's buffers."""
    origins: tuple[Origin, ...]
    starts: Mapping[Buffer, Index] = field(default_factory=dict)
    """The buffers that begin some way into their tensors, and how many elements."""

    @property
    def ops(self) -> tuple[str, ...]:
        """The program's ops that it stands for."""
        return tuple(dict.fromkeys(origin.op for origin in self.origins if origin.op))

    @property
    def amounts(self) -> tuple[Index, Index]:
        """Roughly its operations, and the bytes that it touches."""

        def points(loops: Iterable[Var]) -> Index:
            return product(extents(v for v in loops if not isinstance(v, Symbol)))

        nest = self.nest
        inner = sum(points((*x.variables, *x.axes)) for x in find(Aggregate, nest.value))
        steps = points(nest.axes) + inner
        sizes = (
            (minimum(x.size, steps) if buffer in nest.gathered else x.size) * x.dtype.itemsize
            for buffer, x in zip(nest.buffers, self.tensors)
        )
        return steps + inner, sum(sizes)


def to_launches(graph: Graph) -> list[Launch]:
    layouts = Layouts(graph)
    launches = {stage.tensor: _launch(stage, layouts) for stage in layouts.stages}
    # A result that only repeats an intermediate, byte for byte, takes over its memory.
    homes: dict[Value, Value] = {}
    for output in graph.outputs:
        match launches.get(output):
            case Launch(Nest(_, _, offset, Load(_, _, source, ())), (_, tensor)):
                is_free = tensor in launches and tensor not in homes
                if is_free and offset == source and tensor.size == output.size:
                    homes[tensor] = output
                    del launches[output]
    record(graph)
    return [
        replace(launch, tensors=tuple(homes.get(x, x) for x in launch.tensors))
        for launch in launches.values()
    ]


def with_starts(launch: Launch) -> Launch:
    """Move the fixed part of each buffer's offsets out of the nest.

    Launches that differ only in which slice of a tensor they touch are then one kernel.
    """
    nest = launch.nest
    offsets: dict[Buffer, list[Index]] = {nest.buffers[0]: [nest.offset]}
    for read in find(Load, nest.value):
        offsets.setdefault(read.buffer, []).append(read.offset)
    starts = {}
    for buffer, each in offsets.items():
        firsts = (substitute(x, dict.fromkeys(loop_variables(x), 0)) for x in each)
        start = next((x for x in firsts if all(at_most(x, other) for other in each)), 0)
        if not buffer.is_constant and start != 0 and at_most(0, start) and start % _ALIGNED == 0:
            starts[buffer] = start
    if not starts:
        return launch

    def moved(node: Node) -> Node | None:
        if isinstance(node, Load) and node.buffer in starts:
            return load(node.buffer, node.offset - starts[node.buffer], node.checks)
        return None

    offset = nest.offset - starts.get(nest.buffers[0], 0)
    nest = replace(nest, offset=offset, value=rewrite(nest.value, moved))
    return replace(launch, nest=nest, starts=starts)


def _buffer(name: str, tensor: Value) -> Buffer:
    if isinstance(tensor, Weight):
        return Buffer(name, tensor.dtype, True, tensor.fits_f16)
    return Buffer(name, tensor.dtype)


def _launch(stage: Stage, layouts: Layouts) -> Launch:
    tensors = (stage.tensor, *stage.reads)
    buffers = {x: _buffer(f"b{i}", x) for i, x in enumerate(tensors)}

    def flat(node: Node) -> Node | None:
        match node:
            case Element(_, tensor, at):
                return load(buffers[tensor], layouts.offset(tensor, at), node.checks)
            case Apply(_, Op.SELECT, (Inside(_, padding), Load() as read, Const(bits=0))):
                return load(read.buffer, read.offset, unproved(read.checks + padding))
        return None

    offset = layouts.offset(stage.tensor, stage.at)
    stage = merge_axes(replace(stage, at=(offset,), value=rewrite(stage.value, flat)))
    loops = dict.fromkeys((*stage.axes, *(v for node in walk(stage.value) for v in node.binds)))
    stage = stage.reindexed({v: axis(v.extent, f"a{i}") for i, v in enumerate(loops)})
    nest = Nest(tuple(buffers.values()), stage.axes, stage.at[0], stage.value)
    return Launch(nest, tensors, stage.origins)
