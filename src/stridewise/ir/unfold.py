"""The part of the IR that is one to one with MLIR, and how any program gets there.

The IR is freer than linalg: one view may pad, permute and reshape, and a loop need not span any
operand. Unfolded, each view is one op of the tensor dialect and each loop nest is one of linalg.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from stridewise import coords
from stridewise.coords import Chain, Index, Map, Shape, Symbol, Var, at_most, dims, maximum, product
from stridewise.coords.expr import Div, Min, Mod, terms
from stridewise.coords.loops import loop_variables
from stridewise.coords.transforms import Transform
from stridewise.dtypes import Kind, i32, i64
from stridewise.ir.builder import Builder
from stridewise.ir.program import Assert, Operation, Program, Structured, Value, View
from stridewise.ir.rebuild import rebuild
from stridewise.ir.scalar import Arg, Const, Extract, index_value, renumber, substitute


def unfold(program: Program) -> Program:
    return rebuild(program, _unfold)


def _unfold(b: Builder, op: Operation) -> Sequence[Value] | None:
    match op:
        case View((x,), _, chain, fill):
            if not x.shape and "broadcast" in map(view_kind, chain.maps) and not chain.pads:
                return [b.named("fill", [x], x.dtype, chain.shape)]
            for kind, steps in itertools.groupby(chain.maps, view_kind):
                maps = tuple(steps)
                x = _UNFOLDERS[kind](b, x, Chain(maps[0].lower, maps), fill)
            return [x]
        case Structured():
            return _fit(b, op)
        case Assert((x,)) if x.dtype.kind is Kind.UINT:
            return b.add(replace(op, operands=(b.cast(x, i64),)))
    return None


def view_kind(step: Map) -> str:
    """Which op a transform becomes. A run of transforms of one kind becomes a single op."""
    if step.transform in (Transform.MERGE, Transform.UNMERGE):
        return "reshape"
    if step.transform in (Transform.ADD_DIM, Transform.CONST_DIM):
        if [n for n in step.upper if n != 1] == [n for n in step.lower if n != 1]:
            return "reshape"
        return "broadcast" if step.transform is Transform.ADD_DIM else "slice"
    if step.transform is Transform.EMBED:
        slopes = (coords.stride(index, u) for index, u in zip(step.results, dims(step.upper)))
        steps_forward = all(slope is not None and at_most(1, slope) for slope in slopes)
        is_slice = len(step.upper) == len(step.lower) and steps_forward and not step.checked
        return "slice" if is_slice else "window"
    if step.transform is Transform.BROADCAST:
        return "broadcast" if 0 in step.results else "window"
    plain = {Transform.PASS_THROUGH: "transpose", Transform.PAD: "pad", Transform.SLICE: "slice"}
    return plain[step.transform]


def places(chain: Chain) -> tuple[Index, ...]:
    """The source's coordinates, in terms of `dims(chain.shape)`."""
    return chain.apply(dims(chain.shape))[0]


def extremes(index: Index) -> tuple[Index, Index] | None:
    """The least and greatest value over the loops in `index`, if it is linear in each."""
    low = high = index
    for loop in loop_variables(index):
        slope = coords.stride(index, loop)
        if slope is None or loop_variables(slope):
            return None
        low += coords.minimum(slope, 0) * loop.high - slope * loop
        high += maximum(slope, 0) * loop.high - slope * loop
    return low, high


def spans(chain: Chain) -> Iterator[tuple[Index, Index, Index]]:
    """The offset, size and stride in each dimension of the source, for slices or pads."""
    for index in places(chain):
        for u in dims(chain.shape):
            if u in coords.variables(index):
                slope = coords.stride(index, u)
                assert slope is not None
                yield index - slope * u, u.extent, 1 if u.extent == 1 else slope
                break
        else:
            yield index, 1, 1


def sliced(shape: Shape, pieces: Sequence[tuple[Index, Index, Index]]) -> Chain:
    """The chain that takes an offset, a size and a positive stride of each dimension."""
    chain = Chain(shape)
    for dim, (offset, size, stride) in enumerate(pieces):
        if stride == 1 or size in (0, 1):
            chain = chain.slice(dim, offset, offset + size)
        else:
            chain = chain.slice(dim, offset, shape[dim]).embed(dim, (size,), (stride,))
    return chain


def padded(shape: Shape, widths: Sequence[tuple[Index, Index]]) -> Chain:
    chain = Chain(shape)
    for dim, (left, right) in enumerate(widths):
        chain = chain.pad(dim, left, right)
    return chain


def grouping(fine: Shape, coarse: Shape) -> list[list[int]] | None:
    """Which dimensions of `fine` multiply to each of `coarse`: MLIR's reassociation."""
    groups: list[list[int]] = []
    start = 0
    for size in coarse:
        ends = range(start + 1, len(fine) + 1)
        end = next((end for end in ends if product(fine[start:end]) == size), None)
        if end is None or isinstance(size, int) != all(isinstance(n, int) for n in fine[start:end]):
            return None
        groups.append(list(range(start, end)))
        start = end
    if groups:
        groups[-1] += range(start, len(fine))
    return groups if all(size == 1 for size in fine[start:]) else None


def _reshape(b: Builder, x: Value, chain: Chain, fill: Const) -> Value:
    source, shape = x.shape, chain.shape
    if grouping(source, shape) is None and grouping(shape, source) is None:
        # Collapse and then expand, by way of the finest shape that both can be grouped into.
        cuts = {product(shape[:i]) for i in range(len(shape) + 1)}
        middle: list[Index] = [1]
        for i, size in enumerate(source, 1):
            middle[-1] *= size
            if middle[-1] != 1 and product(source[:i]) in cuts:
                middle.append(1)
        common = tuple(middle[:-1])
        if grouping(source, common) is not None and grouping(shape, common) is not None:
            x = b.reshape(x, common)
    return b.reshape(x, shape)


def _slice(b: Builder, x: Value, chain: Chain, fill: Const) -> Value:
    return b.reshape(b.view(x, sliced(x.shape, list(spans(chain)))), chain.shape)


def _pad(b: Builder, x: Value, chain: Chain, fill: Const) -> Value:
    """Pad, and then slice off what negative padding removes."""
    widths, kept = [], []
    for (offset, size, _), old in zip(spans(chain), x.shape):
        widths.append((maximum(-offset, 0), maximum(offset + size - old, 0)))
        kept.append((maximum(offset, 0), size, 1))
    x = b.view(x, padded(x.shape, widths), fill)
    return b.view(x, sliced(x.shape, kept))


def _transpose(b: Builder, x: Value, chain: Chain, fill: Const) -> Value:
    permutation = tuple(map(places(chain).index, dims(chain.shape)))
    return b.named("transpose", [x], x.dtype, chain.shape, permutation=permutation)


def _broadcast(b: Builder, x: Value, chain: Chain, fill: Const) -> Value:
    at = places(chain)
    x = b.reshape(x, tuple(size for size, index in zip(x.shape, at) if index != 0))
    added = tuple(i for i, u in enumerate(dims(chain.shape)) if u not in at)
    return b.named("broadcast", [x], x.dtype, chain.shape, dimensions=added)


def _window(b: Builder, x: Value, chain: Chain, fill: Const) -> Value:
    """A copy through each transform's map, from a source padded as far as the map reaches."""
    for step in chain.maps:
        widths: list[tuple[Index, Index]] = [(0, 0)] * len(step.lower)
        for dim in step.checked:
            reach = extremes(step.results[dim])
            assert reach, "an Embed is linear"
            widths[dim] = maximum(-reach[0], 0), maximum(reach[1] + 1 - step.lower[dim], 0)
        x = b.view(x, padded(x.shape, widths), fill)
        at = tuple(index + left for index, (left, _) in zip(step.results, widths))
        loops, result = dims(step.upper), Value(x.dtype, step.upper)
        copy = Structured((x,), (result,), loops, frozenset(), (at,), (loops,), (Arg(x.dtype, 0),))
        (x,) = _fit(b, copy)
    return x


_UNFOLDERS = {
    "reshape": _reshape,
    "slice": _slice,
    "pad": _pad,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "window": _window,
}


def _fits_a_map(index: Index, size: Index) -> bool:
    """Whether `index` is affine in the loops alone, with bounds that can be checked."""
    parts = [index]
    for atom in coords.atoms(index):
        if isinstance(atom, Symbol | Min):
            return False
        if isinstance(atom, Div | Mod):
            if not isinstance(atom.divisor, int):
                return False
            parts.append(atom.dividend)
    linear = all(len(monomial) <= 1 for part in parts for monomial in terms(part))
    return linear and (extremes(index) is not None or coords.within(index, size))


def _fit(b: Builder, op: Structured) -> Sequence[Value]:
    """Linalg has no loop bounds: it takes each from a dimension that the loop indexes plainly."""
    operands, maps, body = list(op.operands), list(op.maps), op.body
    for i, (x, at) in enumerate(zip(op.inputs, op.maps)):
        if at is not None and not all(map(_fits_a_map, at, x.shape)):
            gather = {Arg(x.dtype, i): Extract(x.dtype, i, tuple(map(index_value, at)))}
            maps[i], body = None, tuple(substitute(node, gather) for node in body)
    for i, (x, at) in enumerate(zip(op.operands, maps)):
        if at is not None:
            sizes = (v.extent if isinstance(v, Var) else n for v, n in zip(at, x.shape))
            operands[i] = b.view(x, sliced(x.shape, [(0, size, 1) for size in sizes]))
    plain = {index for at in (*maps, *op.result_maps) for index in at or ()}
    if unbounded := tuple(loop for loop in op.loops if loop not in plain):
        ruler = b.constant(Const(i32, 0).array)
        operands.insert(0, b.named("fill", [ruler], i32, tuple(v.extent for v in unbounded)))
        maps.insert(0, unbounded)
        body = tuple(renumber(node, dict(enumerate(range(1, len(operands))))) for node in body)
    if (tuple(maps), body) != (op.maps, op.body):
        op = op.as_generic()
    return b.add(replace(op, operands=tuple(operands), maps=tuple(maps), body=body))
