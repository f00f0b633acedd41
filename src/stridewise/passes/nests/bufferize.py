"""From stages to nests: kernels over flat buffers, named so that equal kernels compare equal."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from stridewise.coords import Index, at_most, axis, substitute, unproved
from stridewise.coords.loops import loop_variables
from stridewise.dtypes import FLOAT8_FORMATS
from stridewise.ir.nests import Buffer, Launch, Load, Nest, Nests, load
from stridewise.ir.program import Value
from stridewise.ir.scalar import Apply, Const, Node, Op, rewrite, walk
from stridewise.ir.stages import Element, Graph, Inside, Stage, Weight, find
from stridewise.passes.nests.layout import Layouts
from stridewise.passes.stages.axes import merge_axes
from stridewise.signature import ArgumentLayout
from stridewise.support.debug_hooks import compiler_pass
from stridewise.weights.formats import fits_f16

_ALIGNED = 4
"""A buffer starts at a multiple of this many elements, as a schedule may read several as one."""


@compiler_pass
def bufferize(
    graph: Graph,
    given: Sequence[tuple[int, ArgumentLayout]] = (),
    writes: Sequence[tuple[int, int]] = (),
) -> Nests:
    """Choose each tensor's layout, and turn each stage into a launch of a nest.

    Some inputs have `given` layouts, by position. An output that `writes` one gets the same.
    """
    strides = {graph.inputs[i]: x.strides(graph.inputs[i].shape, x.gaps(i)) for i, x in given}
    for result, position in writes:
        strides[graph.outputs[result]] = strides[graph.inputs[position]]
    layouts = Layouts(graph, strides)
    launches = {stage.tensor: _launch(stage, layouts) for stage in layouts.stages}
    # Where a result is a plain copy of an intermediate, that is computed in the result's memory.
    homes: dict[Value, Value] = {}
    for output in graph.outputs:
        match launches.get(output):
            case Launch(Nest(_, _, offset, Load(_, _, source, ())), (_, tensor)):
                is_free = tensor in launches and tensor not in homes
                if is_free and offset == source and tensor.size == output.size:
                    homes[tensor] = output
                    del launches[output]
    moved = tuple(
        replace(launch, tensors=tuple(homes.get(x, x) for x in launch.tensors))
        for launch in launches.values()
    )
    return Nests(graph.inputs, moved, graph.outputs, graph.error_slots, tuple(given))


@compiler_pass
def legalize(nests: Nests, expand: Callable[[Launch], Iterable[Launch]]) -> Nests:
    """Replace each launch by those that the target can make."""
    return replace(nests, launches=tuple(x for launch in nests.launches for x in expand(launch)))


@compiler_pass
def hoist_starts(nests: Nests) -> Nests:
    """Move the fixed part of each buffer's offsets out of the nest.

    Launches that differ only in which slice of a tensor they touch are then one kernel.
    """
    return replace(nests, launches=tuple(map(_with_starts, nests.launches)))


def _with_starts(launch: Launch) -> Launch:
    nest = launch.nest
    offsets: dict[Buffer, list[Index]] = {nest.buffers[0]: [nest.offset]}
    for read in find(Load, nest.value):
        offsets.setdefault(read.buffer, []).append(read.offset)
    starts = {}
    for buffer, each in offsets.items():
        firsts = (substitute(x, dict.fromkeys(loop_variables(x), 0)) for x in each)
        start = next((x for x in firsts if all(at_most(x, other) for other in each)), 0)
        start -= start % _ALIGNED if isinstance(start, int) else 0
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
        is_float8 = tensor.dtype in FLOAT8_FORMATS
        return Buffer(name, tensor.dtype, True, is_float8 and fits_f16(tensor.data, tensor.dtype))
    return Buffer(name, tensor.dtype)


def _launch(stage: Stage, layouts: Layouts) -> Launch:
    tensors = (*stage.written, *stage.reads)
    buffers = {x: _buffer(f"b{i}", x) for i, x in enumerate(tensors)}

    def flat(node: Node) -> Node | None:
        match node:
            case Element(_, tensor, at):
                return load(buffers[tensor], layouts.offset(tensor, at), node.checks)
            case Apply(_, Op.SELECT, (Inside(_, padding), Load() as read, Const(bits=0))):
                return load(read.buffer, read.offset, unproved(read.checks + padding))
        return None

    offset = layouts.offset(stage.tensor, stage.at)
    stage = replace(stage, at=(offset,), value=rewrite(stage.value, flat))
    return Launch(plain_nest(tuple(buffers.values()), stage), tensors, stage.origins)


def plain_nest(buffers: tuple[Buffer, ...], stage: Stage) -> Nest:
    """The nest for a stage over flat buffers, with its loops merged and numbered."""
    stage = merge_axes(stage)
    loops = dict.fromkeys((*stage.axes, *(v for node in walk(stage.value) for v in node.binds)))
    stage = stage.reindexed({v: axis(v.extent, f"a{i}") for i, v in enumerate(loops)})
    return Nest(buffers, stage.axes, stage.at[0], stage.value)
