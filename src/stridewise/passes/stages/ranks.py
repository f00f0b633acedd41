"""Finds sorts of which only a few ranks are read, as for `topk`, `kthvalue` and `median`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from stridewise import coords
from stridewise.coords import Index, Var, at_most, axis, stride
from stridewise.coords.loops import estimate, loop_variables
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, Op, apply, index_value, select, substitute
from stridewise.ir.stages import ArgSort, Element, Graph, Lookup, Ranked, Stage, find, inside
from stridewise.support.debug_hooks import compiler_pass

_LONG = 1 << 30
"""What a dynamic size counts as, so that any fixed number of ranks is few beside it."""


@compiler_pass
def select_ranks(graph: Graph) -> Graph:
    """This runs before fusion, while a rank that depends on data is a stage of its own."""
    stages = list(graph.stages)
    for i, stage in enumerate(stages):
        if isinstance(stage.value, ArgSort):
            readers = {j: x for j, x in enumerate(stages) if stage.tensor in x.reads}
            for j, changed in _selected(i, stage, stage.value, readers).items():
                stages[j] = changed
    return graph.with_stages(stages)


def _selected(i: int, stage: Stage, sort: ArgSort, readers: dict[int, Stage]) -> dict[int, Stage]:
    """The stages that change, by their numbers. The sort is number `i`."""
    dim = stage.at.index(sort.along)
    values = (reader.value for reader in readers.values())
    reads = [x for x in find(Element, *values) if x.tensor is stage.tensor]
    if len(readers) == 1:
        ((j, reader),) = readers.items()
        if value := _one_rank_a_row(reader, stage, sort, dim):
            return {j: replace(reader, value=value)}
    if not (window := _window([x.at[dim] for x in reads], sort.along.extent)):
        return {}

    first, count = window
    shape = stage.tensor.shape
    tensor = Value(sort.dtype, (*shape[:dim], count, *shape[dim + 1 :]))
    axes, at = Stage.over(tensor)
    along = tuple(v for v in axes if v is at[dim])
    source, key = _key(stage, sort, at)
    ranked = Ranked(sort.dtype, along, source, index_value(first), key)

    def moved(read: Element) -> Node:
        place = (*read.at[:dim], read.at[dim] - first, *read.at[dim + 1 :])
        return select(inside(read.checks), Element(read.dtype, tensor, place), 0)

    replacements = {read: moved(read) for read in reads}
    changed = {j: replace(x, value=substitute(x.value, replacements)) for j, x in readers.items()}
    return changed | {i: Stage(tensor, axes, at, ranked, stage.origins)}


def _one_rank_a_row(reader: Stage, stage: Stage, sort: ArgSort, dim: int) -> Node | None:
    """The value of a reader that only looks up one rank in each row of the sort."""
    match reader.value:
        case Lookup(dtype, rank, position, Element(_, tensor, at) as read) if (
            tensor is stage.tensor
        ):
            is_once = reader.tensor.size * sort.along.extent == tensor.size
            row = loop_variables(sum(at) - rank)
            is_plain = at[dim] is rank and rank not in row and not read.checks
            if is_once and is_plain and rank.extent == sort.along.extent:
                source, key = _key(stage, sort, at)
                first = apply(Op.MIN, apply(Op.MAX, position, 0), index_value(rank.high))
                return Ranked(dtype, (), source, first, key)
    return None


def _key(stage: Stage, sort: ArgSort, at: Sequence[Index]) -> tuple[Var, Node]:
    """A new loop over the row that `at` lies in, and the sort's key along it."""
    source = axis(sort.along.extent)
    row = {v: index for v, index in zip(stage.at, at) if isinstance(v, Var)}
    return source, substitute(sort.key, row | {sort.along: source})


def _window(ranks: Sequence[Index], length: Index) -> tuple[Index, Index] | None:
    """The first and the count of the ranks that are read, if they are all from one short slice."""
    windows = set()
    for rank in ranks:
        loops = loop_variables(rank)
        if len(loops) > 1 or any(stride(rank, v) != 1 for v in loops):
            return None
        first = coords.substitute(rank, {v: v.low for v in loops})
        windows.add((first, coords.product(v.extent for v in loops)))
    if len(windows) != 1:
        return None
    ((first, count),) = windows
    is_fixed = not loop_variables(first) and not loop_variables(count)
    is_short = estimate(count, _LONG) < estimate(length, _LONG)
    return (first, count) if is_fixed and is_short and at_most(0, first) else None
