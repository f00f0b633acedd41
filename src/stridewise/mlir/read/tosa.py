"""TOSA's constants, and its ops that move elements or reduce them.

A `!tosa.shape` is a constant tensor of indices. Where TOSA leaves a result unpredictable, it is
what linalg's op would give, and a position out of range fails the call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from stridewise.coords import Chain, Index, dims, product
from stridewise.dtypes import boolean
from stridewise.errors import VerificationError
from stridewise.ir.builder import Read
from stridewise.ir.program import Value
from stridewise.ir.scalar import Arg, Const, Node, Op, const, identity, index_value, select
from stridewise.ir.unfold import padded, sliced
from stridewise.mlir.read.importer import Importer, Reader
from stridewise.mlir.read.scalars import constant
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.read.tensor import index_in, positions, read_concat, scatter
from stridewise.mlir.syntax.types import MAX_RANK

_MOVES = ["gather", "pad", "reshape", "reverse", "scatter", "slice", "tile", "transpose"]
_TAKE_UNSIGNED = {f"tosa.{name}" for name in ("cast", "rescale", *_MOVES)}


def ranked(im: Importer, site: Site, *ranks: int | None) -> list[Value]:
    """The operands: one for each of `ranks`, in which None allows any."""
    operands = site.take(Value, 0)
    im.equate([len(operands)], [len(ranks)], f"in TOSA 1.0 it has {len(ranks)} operands")
    if site.op.name not in _TAKE_UNSIGNED:
        for stated in (*site.op.operand_types, *site.op.result_types):
            if stated.element.startswith("ui"):
                raise VerificationError(f"it has no meaning for {stated.element}: rescale it first")
    for i, (x, rank) in enumerate(zip(operands, ranks)):
        if rank not in (None, len(x.shape)):
            raise VerificationError(f"operand {i} must have rank {rank}")
    return operands


def single(im: Importer, x: Value) -> Node:
    """The one element of a zero point, a shift or a padding value."""
    im.equate([x.size], [1], "a zero point, a shift or a padding value must be one element")
    if isinstance(known := im.elements.get(x), np.ndarray):
        return const(known[0], x.dtype)
    return Read(x.dtype, x, (index_value(0),) * len(x.shape))


def shape_operand(im: Importer, x: Value, count: int) -> list[int]:
    known = im.elements.get(x)
    if not isinstance(known, np.ndarray) or not x.dtype.is_integer:
        raise VerificationError("its shapes must come from tosa.const_shape")
    if len(known) != count or count > 2 * MAX_RANK:
        raise VerificationError(f"a shape has {len(known)} entries where it needs {count}")
    return [int(entry) for entry in known]


def ignores_nan(site: Site) -> bool:
    return site.choice("nan_mode", "PROPAGATE", "IGNORE") == "IGNORE"


def _const(im: Importer, site: Site) -> list[Datum]:
    if "value" in site.op.attributes:
        raise VerificationError("it is from before TOSA 1.0: export again with a newer converter")
    return [constant(im, site.op.attributes.get("values"))]


# Moving elements


def _pad(im: Importer, site: Site) -> list[Datum]:
    x, padding, value = ranked(im, site, None, 1, None)
    widths, fill = shape_operand(im, padding, 2 * len(x.shape)), single(im, value)
    if min(widths, default=0) < 0 or fill.dtype != x.dtype:
        raise VerificationError("it needs widths that are not negative, and a value of its type")
    chain = padded(x.shape, list(zip(widths[::2], widths[1::2])))
    if isinstance(fill, Const):
        return [im.b.view(x, chain, fill)]
    is_inside = im.b.view(im.fill(x.shape, const(True, boolean)), chain)
    element = select(Arg(boolean, 0), Arg(x.dtype, 1), fill)
    return [im.generate(chain.shape, element, [is_inside, im.b.view(x, chain)])]


def _reshape(im: Importer, site: Site) -> list[Datum]:
    x, given = ranked(im, site, None, 1)
    sizes = shape_operand(im, given, len(site.shape))
    if sizes.count(-1) > 1 or any(size < -1 for size in sizes):
        raise VerificationError("only one size may be negative, as -1")
    others = max(math.prod(size for size in sizes if size != -1), 1)
    shape = tuple(x.size // others if size == -1 else size for size in sizes)
    what = f"the shape {list(x.shape)} cannot be reshaped to {sizes}"
    im.equate([x.size], [product(shape)], what)
    return [im.b.reshape(x, shape)]


def _reverse(im: Importer, site: Site) -> list[Datum]:
    (x,) = ranked(im, site, None)
    return [im.b.view(x, Chain(x.shape).flip(site.integer("axis", len(x.shape))))]


def _slice(im: Importer, site: Site) -> list[Datum]:
    x, *lists = ranked(im, site, None, 1, 1)
    pieces: list[tuple[Index, Index, Index]] = []
    for whole, start, given in zip(x.shape, *(shape_operand(im, y, len(x.shape)) for y in lists)):
        size = whole - start if given == -1 else given
        for slack in (start, size, whole - start - size):
            im.require(slack, f"the slice leaves a dimension of size {whole}")
        pieces.append((start, size, 1))
    return [im.b.view(x, sliced(x.shape, pieces))]


def _tile(im: Importer, site: Site) -> list[Datum]:
    x, multiples = ranked(im, site, None, 1)
    chain = Chain(x.shape)
    for dim, count in enumerate(shape_operand(im, multiples, len(x.shape))):
        im.require(count - 1, "its multiples must be positive")
        chain = chain if count == 1 else chain.add_dim(dim, count).merge(dim, 2)
    return [im.b.view(x, chain)]


def _transpose(im: Importer, site: Site) -> list[Datum]:
    (x,) = ranked(im, site, None)
    order = site.dimensions("perms", len(x.shape))
    im.equate([len(order)], [len(x.shape)], "'perms' must list every dimension")
    shape = tuple(x.shape[dim] for dim in order)
    return [im.b.named("transpose", [x], x.dtype, shape, permutation=order)]


def _gather(im: Importer, site: Site) -> list[Datum]:
    x, indices = ranked(im, site, 3, 2)
    im.equate(x.shape[:1], indices.shape[:1])
    shape = (*indices.shape, x.shape[2])
    batch, row, channel = positions(shape)
    with im.inside(dims(shape)):
        element = im.read(x, [batch, index_in(indices, [batch, row]), channel])
    return [im.generate(shape, element)]


def _scatter(im: Importer, site: Site) -> list[Datum]:
    x, indices, updates = ranked(im, site, 3, 2, 3)
    im.equate(updates.shape, (x.shape[0], indices.shape[1], x.shape[2]))
    im.equate(x.shape[:1], indices.shape[:1])
    loops, (batch, row, channel) = dims(updates.shape), positions(updates.shape)
    at = [batch, index_in(indices, [batch, row]), channel]
    return [scatter(im, x, loops, [(updates, loops)], at, Arg(updates.dtype, 0))]


# Reductions


def _reduced(im: Importer, combiner: Op, x: Value, dim: int) -> Value:
    """`x` with `dim` reduced to size one."""
    if not combiner.takes(x.dtype):
        raise VerificationError(f"it is not defined for {x.dtype}")
    wide = im.b.cast(x, x.dtype.arithmetic)
    return im.b.cast(im.b.reduce(combiner, wide, [dim]), x.dtype)


def without_nan(im: Importer, combiner: Op, x: Value) -> Sequence[Value]:
    """`x` with a neutral element for each NaN, and a mask of its other elements."""
    numbers = im.b.map(lambda v: select(v.ne(v), identity(combiner, x.dtype), v), x)
    return numbers, im.b.map(lambda v: v.eq(v), x)


def _reduce(combiner: Op, im: Importer, site: Site) -> list[Datum]:
    (x,) = ranked(im, site, None)
    dim = site.integer("axis", len(x.shape))
    if not (ignores_nan(site) and x.dtype.is_float):
        return [_reduced(im, combiner, x, dim)]
    numbers, is_number = without_nan(im, combiner, x)
    parts = _reduced(im, Op.OR, is_number, dim), _reduced(im, combiner, numbers, dim)
    return [im.b.map(lambda found, best: select(found, best, math.nan), *parts)]


def _argmax(im: Importer, site: Site) -> list[Datum]:
    (x,) = ranked(im, site, None)
    dim, dtype = site.integer("axis", len(x.shape)), site.type.dtype
    if not dtype.is_integer:
        raise VerificationError("it must give integers")
    skips = ignores_nan(site)
    best = _reduced(im, Op.MAX, without_nan(im, Op.MAX, x)[0] if skips else x, dim)
    nowhere = identity(Op.MIN, dtype)

    def candidate(at: list[Node], value: Node, target: Node) -> Node:
        is_best = value.eq(target) if skips else value.eq(target) | value.ne(value)
        return select(is_best, at[dim].to(dtype), nowhere)

    first = im.b.reduce(Op.MIN, im.b.generate(x.shape, candidate, [x, best]), [dim], keep=False)
    return [im.b.map(lambda i: select(i.eq(nowhere), 0, i), first) if skips else first]


_COMBINERS = {
    "all": Op.AND, "any": Op.OR, "max": Op.MAX, "min": Op.MIN, "product": Op.MUL, "sum": Op.ADD,
}  # fmt: skip

READERS: dict[str, Reader] = {
    **{f"tosa.reduce_{name}": functools.partial(_reduce, op) for name, op in _COMBINERS.items()},
    "tosa.argmax": _argmax,
    "tosa.concat": functools.partial(read_concat, "axis"),
    "tosa.const": _const,
    "tosa.const_shape": _const,
    "tosa.gather": _gather,
    "tosa.identity": lambda im, site: [site.tensor(0)],
    "tosa.pad": _pad,
    "tosa.reshape": _reshape,
    "tosa.reverse": _reverse,
    "tosa.scatter": _scatter,
    "tosa.slice": _slice,
    "tosa.tile": _tile,
    "tosa.transpose": _transpose,
}
