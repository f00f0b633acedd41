"""Torch-mlir's `tm_tensor` dialect, which holds what linalg cannot say. It is only ever read."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stridewise.coords import Chain, dims
from stridewise.dtypes import Kind, boolean, f64, i64
from stridewise.errors import VerificationError
from stridewise.ir.builder import Read
from stridewise.ir.named import join_pattern
from stridewise.ir.program import Scan, Sort, Value
from stridewise.ir.scalar import (
    Apply,
    Arg,
    Const,
    Node,
    Op,
    apply,
    as_update,
    const,
    index_value,
    select,
)
from stridewise.ir.signless import bits_of
from stridewise.mlir.read.importer import Importer, Reader
from stridewise.mlir.read.linalg import softmax
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.read.tensor import concat, index_in, positions, scatter
from stridewise.mlir.syntax.types import Literal


def _scan(im: Importer, site: Site) -> list[Datum]:
    x, start = site.tensor(0), site.tensor(2)
    dim = site.integer("dimension", len(x.shape))
    im.equate([len(site.operands)], [3], "it needs one input and two outputs")
    im.equate(x.shape[:dim] + x.shape[dim + 1 :], start.shape)
    at = positions(x.shape)
    if not site.attribute("inclusive", bool):  # Shift the input along, behind the initial value.
        before = Read(x.dtype, x, (*at[:dim], at[dim] - 1, *at[dim + 1 :]))
        initial = Read(start.dtype, start, (*at[:dim], *at[dim + 1 :]))
        x = im.generate(x.shape, select(at[dim].eq(0), initial, before))
    loops = dims((*x.shape, x.shape[dim]))
    element, so_far = Arg(x.dtype, 0), Arg(x.dtype, 1)
    inputs = [(x, (*loops[:dim], loops[-1], *loops[dim + 1 : -1]))]
    with im.inside(loops, inputs):
        (combined,) = im.scalars(site.region, [so_far, element], [x.dtype])
    match as_update(combined, so_far):
        case (op, term) if term is element:
            (result,) = im.b.add(Scan((x,), (Value(x.dtype, x.shape),), op, dim))
        case _:  # Each element folds its own prefix.
            step = index_value(loops[-1])
            fold = select(step.eq(0), element, select(step <= at[dim], combined, so_far))
            output, reduced = (x, loops[:-1]), frozenset(loops[-1:])
            (result,) = im.structured(loops, inputs, [output], [fold], reduced)
    last = positions(start.shape)
    last.insert(dim, index_value(x.shape[dim] - 1))
    return [result, im.generate(start.shape, Read(x.dtype, result, tuple(last)))]


def _scatter(im: Importer, site: Site) -> list[Datum]:
    updates, indices, x = site.tensor(0), site.tensor(1), site.tensor(2)
    chosen = site.dimensions("dimension_map", len(x.shape))
    if not 1 <= len(updates.shape) <= len(x.shape) + 1:
        raise VerificationError("its updates must be a list of slices of the output")
    im.equate(indices.shape, [updates.shape[0], len(chosen)])
    number, *within = positions(updates.shape)
    at = [index_value(0)] * (len(x.shape) - len(within)) + within
    for column, dim in enumerate(chosen):
        at[dim] += index_in(indices, [number, index_value(column)])
    inputs = [(updates, dims(updates.shape))]
    with im.inside(dims(updates.shape), inputs):
        (root,) = im.scalars(site.region, [Arg(updates.dtype, 0), Arg(x.dtype, 1)], [x.dtype])
    return [scatter(im, x, dims(updates.shape), inputs, at, root)]


def _sorted(im: Importer, site: Site, tensors: Sequence[Value], compared: int) -> list[Value]:
    """`tensors` in the order of a region that takes two elements of each of the first few."""
    shape = tensors[0].shape
    dim = site.integer("dimension", len(shape))
    for x in tensors:
        im.equate(x.shape, shape)
    pairs = [Arg(tensors[i // 2].dtype, i) for i in range(2 * compared)]
    with im.inside(()):
        (in_order,) = im.scalars(site.region, pairs, [boolean])
    match in_order:
        case Apply(_, Op.XOR, (Apply(_, Op.LT | Op.LE, (b, a)), Const())):
            pass
        case Apply(_, Op.LT | Op.LE, (a, b)):
            pass
        case _:
            a = b = in_order
    first, second = bits_of(a), bits_of(b)
    if not (
        isinstance(first, Arg) and isinstance(second, Arg) and first.position ^ second.position == 1
    ):
        raise VerificationError("its region must be one comparison of two elements of one operand")
    keys = tensors[first.position // 2]
    keys = im.with_sign(keys, Kind.UINT) if a.dtype.kind is Kind.UINT else keys
    (order,) = im.b.add(Sort((keys,), (Value(i64, shape),), dim, first.position > second.position))
    at = positions(shape)
    at[dim] = Arg(i64, 0)
    return [im.generate(shape, Read(x.dtype, x, tuple(at)), [order]) for x in tensors]


def _sort(im: Importer, site: Site) -> list[Datum]:
    tensors = [site.tensor(0), *site.take(Value, 1)]
    return [*_sorted(im, site, tensors, len(tensors))]


def _topk(im: Importer, site: Site) -> list[Datum]:
    """The best of the inputs and of what the outputs start with. Inputs win ties."""
    x, tensors = site.tensor(0), site.take(Value, 0)
    if len(tensors) not in (3, 4):
        raise VerificationError("it needs values, perhaps their indices, and two outputs")
    dim, (values, indices) = site.integer("dimension", len(x.shape)), tensors[-2:]
    numbers = im.generate(x.shape, positions(x.shape)[dim].to(indices.dtype))
    given = tensors[1] if len(tensors) == 4 else numbers
    candidates = [concat(im, [x, values], dim), concat(im, [given, indices], dim)]
    best = Chain(candidates[0].shape).slice(dim, 0, values.shape[dim])
    return [im.b.view(ranked, best) for ranked in _sorted(im, site, candidates, 1)]


def _attention(im: Importer, site: Site) -> list[Datum]:
    tensors = site.take(Value, 0)
    ranks = {len(x.shape) for x in tensors}
    if len(tensors) not in (4, 5) or len(ranks) != 1 or min(ranks) < 2:
        raise VerificationError("it needs a query, keys, values, perhaps a mask, and an output")
    query, keys, values, *masks, output = tensors
    if unknown := site.op.attributes.keys() - {"operandSegmentSizes", "scale"}:
        raise VerificationError(f"the attribute '{min(unknown)}' is not supported")
    *batch, length, depth = query.shape
    dtype, shape = output.dtype, (*batch, length, keys.shape[-2])
    im.equate(keys.shape, (*batch, shape[-1], depth))
    im.equate(values.shape, (*batch, shape[-1], output.shape[-1]))
    im.equate(output.shape[:-1], shape[:-1])
    if not all(x.dtype.is_float for x in (query, keys, values, output)):
        raise VerificationError("its tensors must be floats")

    def product(indices: str, a: Value, b: Value, result: Value) -> Value:
        loops = [f"b{i}" for i in range(len(batch))]
        pattern = join_pattern([[*loops, *matrix] for matrix in indices.split()])
        operands = [a, b, im.fill(result.shape, const(0, dtype))]
        return im.b.named("contract", operands, dtype, result.shape, pattern=pattern)

    scale = 1 / apply(Op.SQRT, index_value(depth).to(f64))
    if "scale" in site.op.attributes:
        given = site.attribute("scale", Literal)
        if given.type.shape is not None:
            raise VerificationError("its scale must be a number")
        scale = const(given.data, f64)
    score: Node = Arg(dtype, 0) * scale.to(dtype)
    for mask in masks:
        im.equate(mask.shape, shape)
        entry = Arg(mask.dtype, 1)
        is_switch = mask.dtype == boolean
        score = select(entry, score, -math.inf) if is_switch else score + entry.to(dtype)
    products = product("md nd mn", query, keys, Value(dtype, shape))
    scores = im.generate(shape, score, [products, *masks])
    weights, peak = softmax(im, scores, len(shape) - 1)
    # As in PyTorch, a query that sees no key gives zeros.
    is_masked = Read(dtype, peak, tuple(positions(peak.shape))).eq(-math.inf)
    weights = im.generate(shape, select(is_masked, 0, Arg(dtype, 0)), [weights])
    return [product("mn nd md", weights, values, output)]


READERS: dict[str, Reader] = {
    "tm_tensor.attention": _attention,
    "tm_tensor.scan": _scan,
    "tm_tensor.scatter": _scatter,
    "tm_tensor.sort": _sort,
    "tm_tensor.topk": _topk,
}
