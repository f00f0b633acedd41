"""Maps that read along one loop and store along another: squares are transposed in registers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from stridewise import coords
from stridewise.coords import Index, Var, ceil_div, product, stride
from stridewise.coords.loops import estimate, extents, step_length
from stridewise.ir.nests import Load, Nest, load
from stridewise.ir.scalar import substitute, walk
from stridewise.ir.stages import Lookup, find, is_map
from stridewise.kernel.builder import KernelBuilder
from stridewise.kernel.ir import Kernel
from stridewise.schedules.cpu.chip import CACHE_LINE, Chip
from stridewise.schedules.operands import is_contiguous, memory_order, transposed_vectors

_HEIGHT, _WIDTH = 64, 128
"""A task's tile of the result, which is small enough that its pages all stay in the TLB."""
_MOST_OPERANDS = 4
_MOST_NODES = 16  # An expression that is transposed whole is printed once for each lane.
_CLASHING_BYTES = 1024
"""Rows that are a multiple of this apart compete for a few sets of the cache."""

Span = tuple[Var, Index, Index]
"""A loop, with the start and the length of a tile along it."""


def as_transpose(nest: Nest, chip: Chip) -> tuple[Nest, Var, Var] | None:
    """The nest, the loop that its strided operands lie along, and the one that it stores along.

    If they lie backward along that loop, as in a rotation, it is reversed.
    """
    lanes = chip.lanes(nest.value.dtype)
    if not is_map(nest.value) or find(Lookup, nest.value) or lanes < 4:
        return None
    long = [v for v in nest.axes if estimate(v.extent) >= lanes]
    for target in (v for v in long if stride(nest.offset, v) == 1):
        reads = _strided(nest, target, lanes)
        for source in long if 0 < len(reads) <= _MOST_OPERANDS else ():
            if all(source in x.variables and is_contiguous(x, source, lanes) for x in reads):
                return nest, source, target
            if source is not target and all(stride(x.offset, source) == -1 for x in reads):
                return _at(nest, {source: source.high - source}), source, target
    return None


def _at(nest: Nest, at: Mapping[Var, Index]) -> Nest:
    offset, value = coords.substitute(nest.offset, at), substitute(nest.value, at)
    return replace(nest, offset=offset, value=value)


def _strided(nest: Nest, along: Var, lanes: int) -> list[Load]:
    return [x for x in find(Load, nest.value) if not is_contiguous(x, along, lanes)]


def schedule_transpose(nest: Nest, source: Var, target: Var, chip: Chip) -> Kernel:
    b, lanes = KernelBuilder(nest.buffers, chip.expand), chip.lanes(nest.value.dtype)
    outer = memory_order(nest.value, [v for v in nest.axes if v not in (source, target)])
    is_direct = (
        len([*walk(nest.value)]) <= _MOST_NODES
        and not _strided(nest, source, lanes)
        and step_length(nest.offset, source) * nest.value.dtype.itemsize % _CLASHING_BYTES != 0
    )
    tasks = *extents(outer), ceil_div(source.extent, _HEIGHT), ceil_div(target.extent, _WIDTH)
    with b.parallel(product(tasks), _HEIGHT * _WIDTH) as task:
        *place, down, across = b.unflattened(task, tasks)
        at, top, left = dict(zip(outer, place)), down * _HEIGHT, across * _WIDTH
        rows = source, top, b.part(source.extent, top, _HEIGHT)
        columns = target, left, b.part(target.extent, left, _WIDTH)
        (_store_squares if is_direct else _store_rows)(b, _at(nest, at), rows, columns, lanes)
    how = "in registers" if is_direct else "through scratch"
    return b.finish("map", f"{' x '.join(map(str, extents(nest.axes)))}, transposed {how}")


def _store_squares(b: KernelBuilder, tile: Nest, rows: Span, columns: Span, lanes: int) -> None:
    """Compute along the source, and transpose the result."""
    target, left, width = columns
    with b.loop(ceil_div(width, lanes)) as group:
        first = left + group * lanes
        for row, vector in transposed_vectors(b, tile.value, *rows, target, first, lanes):
            with b.vector(first, lanes, target.extent) as column:
                offset = coords.substitute(tile.offset, {rows[0]: row, target: column})
                b.store(tile.buffers[0], offset, vector)


def _store_rows(b: KernelBuilder, tile: Nest, rows: Span, columns: Span, lanes: int) -> None:
    """Transpose each strided operand into scratch, and then compute whole rows of the result."""
    (source, top, height), (target, left, width) = rows, columns
    pitch = _WIDTH + CACHE_LINE // 4
    copies = {x: b.scratch(x.dtype, _HEIGHT * pitch) for x in _strided(tile, target, lanes)}
    for read, copy in copies.items():
        with b.loop(ceil_div(width, lanes)) as group:
            first = left + group * lanes
            for row, vector in transposed_vectors(b, read, *rows, target, first, lanes):
                b.store_whole(copy, (row - top) * pitch + group * lanes, vector, lanes)
    with b.loop(height) as row:
        for column in b.vectors(width, lanes):
            at = {source: top + row, target: left + column}
            reads = {x: load(copy, row * pitch + column) for x, copy in copies.items()}
            value = substitute(tile.value, {**at, **reads})
            b.store(tile.buffers[0], coords.substitute(tile.offset, at), value)
