"""Maps that read along one loop and store along another: squares are transposed in registers."""

from __future__ import annotations

from stridewise import coords
from stridewise.coords import Var, ceil_div, minimum, product, stride
from stridewise.coords.loops import estimate, extents
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import substitute, walk
from stridewise.ir.stages import Ordered, find
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.chip import Chip
from stridewise.schedules.operands import is_contiguous, memory_order, transposed_vectors

_SIDE = 64
"""The side of a task's square, which is small enough that its pages all stay in the TLB."""
_MOST_NODES = 16  # The expression is printed once for each lane.


def as_transpose(nest: Nest, chip: Chip) -> tuple[Var, Var] | None:
    """The loop that everything is read along, and the one that the result is stored along."""
    nodes, lanes = list(walk(nest.value)), chip.lanes(nest.value.dtype)
    is_map = not any(node.binds or isinstance(node, Ordered) for node in nodes)
    if len(nodes) > _MOST_NODES or not is_map or lanes < 4:
        return None
    reads = find(Load, nest.value)
    long = [v for v in nest.axes if estimate(v.extent) >= lanes]
    sources = [v for v in long if all(is_contiguous(read, v, lanes) for read in reads)]
    for target in long:
        if stride(nest.offset, target) == 1 and target not in sources:
            return next(((v, target) for v in sources if v in nest.value.variables), None)
    return None


def schedule_transpose(nest: Nest, source: Var, target: Var, chip: Chip) -> Kernel:
    b, lanes = KernelBuilder(nest.buffers, chip.expand), chip.lanes(nest.value.dtype)
    outer = memory_order(nest.value, [v for v in nest.axes if v not in (source, target)])
    tasks = (*extents(outer), *(ceil_div(v.extent, _SIDE) for v in (source, target)))
    with b.parallel(product(tasks), _SIDE**2) as task:
        *place, down, across = b.unflattened(task, tasks)
        at, top, left = dict(zip(outer, place)), down * _SIDE, across * _SIDE
        value, height = substitute(nest.value, at), minimum(_SIDE, source.extent - top)
        with b.loop(ceil_div(minimum(_SIDE, target.extent - left), lanes)) as group:
            first = left + group * lanes
            vectors = transposed_vectors(b, value, source, top, height, target, first, lanes)
            for row, vector in vectors:
                with b.vector(first, lanes, target.extent) as column:
                    offset = coords.substitute(nest.offset, at | {source: row, target: column})
                    b.store(nest.buffers[0], offset, vector)
    return b.finish("map", f"{' x '.join(map(str, extents(nest.axes)))}, transposed in registers")
