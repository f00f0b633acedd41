"""Dropping the parts of weights that a model slices off, so that no build or saved file has them.

A constant is cropped to the box around the elements that can be read, and the others in that box
become zeros. Padding gives it its shape back, and costs nothing, since no read reaches the padding.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stridewise.coords import Chain, Check, Index, Shape, bounds, dims, substitute, variables
from stridewise.coords.arrays import on_grid
from stridewise.coords.transforms import LOSSLESS
from stridewise.dtypes import Array
from stridewise.ir.builder import Builder
from stridewise.ir.program import Constant, Operation, Program, Structured, Value, View
from stridewise.ir.rebuild import rebuild
from stridewise.weights.store import generated_name, is_splat

_FEW_POINTS = 1 << 20


class _Region(NamedTuple):
    """The elements `at`, for all values of the variables at which the checks hold."""

    at: tuple[Index, ...]
    checks: tuple[Check, ...] = ()


def trim_weights(program: Program) -> Program:
    regions: dict[str, set[_Region]] = defaultdict(set)
    for constant, read in _reads_of_constants(program):
        regions[constant.name] |= read
    trimmed = {name: _trimmed(program.weights[name], read) for name, read in regions.items()}

    def rule(b: Builder, op: Operation) -> Sequence[Value] | None:
        if not isinstance(op, Constant) or not (found := trimmed[op.name]):
            return None
        data, box = found
        chain = Chain(data.shape)
        for dim, (kept, size) in enumerate(zip(box, program.weights[op.name].shape)):
            chain = chain.pad(dim, kept.start, size - kept.stop)
        return [b.view(b.constant(data, generated_name(data, op.name)), chain)]

    return rebuild(program, rule) if any(trimmed.values()) else program


def _reads_of_constants(program: Program) -> Iterable[tuple[Constant, set[_Region]]]:
    """Follows reads back through what folding leaves: views of weights, and maps over them."""
    from_weights: set[Value] = set()
    for op in program.operations:
        is_map = isinstance(op, Structured) and not op.accumulates and len(op.results) == 1
        if (is_map or isinstance(op, Constant | View)) and from_weights.issuperset(op.operands):
            from_weights.update(op.results)
    reads: dict[Value, set[_Region]] = defaultdict(
        set, {x: {_all(x.shape)} for x in program.results}
    )
    for op in reversed(program.operations):
        if isinstance(op, Constant):
            yield op, reads[op.results[0]]
        elif op.results and op.results[0] in from_weights:
            for region in reads[op.results[0]] if op.results[0].size != 0 else ():
                for operand, below in zip(op.operands, _through(op, region)):
                    reads[operand].add(below)
        else:
            for operand in from_weights.intersection(op.operands):
                reads[operand].add(_all(operand.shape))
        for inner in op.regions:
            yield from _reads_of_constants(inner)


def _all(shape: Shape) -> _Region:
    return _Region(dims(shape))


def _is_all(region: _Region, shape: Shape) -> bool:
    """Its variables may have other names than those of `_all`, as they do behind a broadcast."""
    spans = (bounds(index) == (0, size - 1) for index, size in zip(region.at, shape))
    return region == _all(shape) or (_is_box(region) and all(spans))


def _through(op: Operation, region: _Region) -> list[_Region]:
    """What `op` reads of each operand, to give `region` of its result."""
    if isinstance(op, View):
        is_lossless = all(step.transform in LOSSLESS for step in op.chain.maps)
        if is_lossless and _is_all(region, op.chain.shape):
            return [_all(op.chain.source)]
        at, checks = op.chain.apply(region.at)
        return [_Region(at, region.checks + checks)]
    assert isinstance(op, Structured)
    places = dict(zip(*op.result_maps, region.at))
    if any(loop not in places and loop.extent != 1 for loop in op.loops):
        return [_all(x.shape) for x in op.operands]
    values = {loop: places.get(loop, 0) for loop in op.loops}
    return [
        _all(x.shape)
        if at is None
        else region._replace(at=tuple(substitute(i, values) for i in at))
        for x, at in zip(op.operands, op.maps)
    ]


def _trimmed(data: Array, regions: set[_Region]) -> tuple[Array, tuple[slice, ...]] | None:
    """The part of `data` that is read, and its box. The result is None if all of it is read."""
    if any(_is_all(x, data.shape) for x in regions) or data.size < 2 or is_splat(data):
        return None
    is_read = np.zeros(data.shape, bool)
    for region in regions:
        is_read[_elements(region, data.shape)] = True
    if is_read.all():
        return None
    box = []
    for dim in range(data.ndim):
        used = np.flatnonzero(is_read.any(tuple(d for d in range(data.ndim) if d != dim)))
        box.append(slice(int(used[0]), int(used[-1]) + 1) if used.size else slice(0, 1))
    kept = np.array(data[*box], order="C")
    kept[~is_read[*box]] = 0
    return kept, tuple(box)


def _elements(region: _Region, shape: tuple[int, ...]) -> tuple[slice | Array, ...]:
    """A NumPy index for `region`, or for the box around it if it has too many points to list."""
    at, checks = region
    free = list(frozenset().union(*map(variables, at), *(check.variables for check in checks)))
    counts = [high - low + 1 for low, high in map(bounds, free)]
    if _is_box(region) or math.prod(counts) > max(2 * math.prod(shape), _FEW_POINTS):
        return tuple(slice(max(low, 0), max(high + 1, 0)) for low, high in map(bounds, at))
    points = dict(zip(free, np.ix_(*(np.arange(low, high + 1) for low, high in map(bounds, free)))))
    is_valid = np.ones(counts, bool)
    for index, size in (*checks, *zip(at, shape)):
        value = on_grid(index, points)
        is_valid &= (value >= 0) & (value < on_grid(size, points))
    return tuple(np.broadcast_to(on_grid(index, points), counts)[is_valid] for index in at)


def _is_box(region: _Region) -> bool:
    """Whether each coordinate is a number, or a variable of its own plus a number."""
    free = [v for index in region.at for v in variables(index)]
    is_shifted = all(isinstance(index - v, int) for index in region.at for v in variables(index))
    return is_shifted and len(set(free)) == len(free) and not region.checks
