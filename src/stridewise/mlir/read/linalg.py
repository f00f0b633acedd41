"""Linalg's structured ops. Named and category ops come straight from the IR's table."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from stridewise.coords import Index, Var, dims
from stridewise.dtypes import Kind
from stridewise.errors import VerificationError
from stridewise.ir import named
from stridewise.ir.named import KINDS, TABLE
from stridewise.ir.program import Structured, Value
from stridewise.ir.scalar import Arg, Node, Op, identity, index_value, renumber, walk
from stridewise.ir.signless import convert, same
from stridewise.ir.specialize import specialize
from stridewise.mlir.read import arith
from stridewise.mlir.read.importer import Importer, Operand, Reader
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.read.tensor import scatter
from stridewise.mlir.syntax import affine
from stridewise.mlir.syntax.affine import AffineMap, Formula, Variable
from stridewise.mlir.syntax.types import MAX_RANK

_NEWER_KINDS = re.compile(r"sin|cos|tan|a(?:sin|cos|tan)h?|log(?:10|1p|2)")
"""Kinds of `elementwise` that came after LLVM 22. They are read as generic ops."""

_OLDER_OPS = {
    "matmul_transpose_a": ("matmul", "k m, k n -> m n"),
    "matmul_transpose_b": ("matmul", "m k, n k -> m n"),
    "batch_matmul_transpose_a": ("batch_matmul", "b k m, b k n -> b m n"),
    "batch_matmul_transpose_b": ("batch_matmul", "b m k, b n k -> b m n"),
}


def _identity(rank: int, without: Sequence[int] = ()) -> AffineMap:
    return AffineMap(rank, tuple((Variable(dim),) for dim in range(rank) if dim not in without))


def _indexing_maps(site: Site) -> list[AffineMap]:
    maps = site.attribute("indexing_maps", list)
    arities = {m.arity if isinstance(m, AffineMap) else None for m in maps}
    if len(maps) != len(site.operands) or len(arities) != 1 or None in arities:
        raise VerificationError("it needs an indexing map for each operand, all over its loops")
    if maps[0].arity > MAX_RANK:
        raise VerificationError(f"it has more loops than the limit of {MAX_RANK}")
    return maps


def _check_sizes(im: Importer, loops: tuple[Var, ...], operands: Sequence[Operand]) -> None:
    """A loop spans each dimension that it indexes plainly; other indices just stay inside."""
    with im.inside(loops):
        for number, (x, at) in enumerate(operands):
            for dim, (index, size) in enumerate(zip(at, x.shape)):
                if isinstance(index, Var):
                    what = f"dimension {dim} of operand {number} is {size}, not {index.extent}"
                    im.equate([size], [index.extent], what)
                else:
                    im.bound(index_value(index), size)


# Ops with a region


def _loops(operands: Sequence[Value], maps: Sequence[AffineMap]) -> tuple[Var, ...]:
    extents: dict[int | None, Index] = {}
    for x, indexing in zip(operands, maps):
        if len(indexing.results) != len(x.shape):
            raise VerificationError(f"a tensor of rank {len(x.shape)} has a map of another rank")
        for loop, size in zip(map(affine.plain, indexing.results), x.shape):
            if not isinstance(extents.get(loop), int):  # Prefer a static size.
                extents[loop] = size
    if missing := set(range(maps[0].arity)) - extents.keys():
        raise VerificationError(f"no operand gives the extent of loop {min(missing)}")
    return dims(tuple(extents[loop] for loop in range(maps[0].arity)))


def _nest(
    im: Importer,
    site: Site,
    maps: Sequence[AffineMap],
    outputs: int,
    parallel: Sequence[bool] = (),
    body: Callable[[list[Node]], Sequence[Node]] | None = None,
) -> list[Datum]:
    """A generic op, whose body is the site's region unless another is given."""
    first = len(site.operands) - outputs
    if first < 0:
        raise VerificationError("it needs an output operand for each result")
    dtypes = [x.dtype for x in site.take(Value, first)]
    tensors = [im.as_tensor(x) for x in site.operands]
    loops = _loops(tensors, maps)
    places = (tuple(affine.to_index(formula, loops) for formula in m.results) for m in maps)
    operands = list(zip(tensors, places))
    _check_sizes(im, loops, operands)
    elements: list[Node] = [Arg(x.dtype, i) for i, x in enumerate(tensors)]
    with im.inside(loops, operands[:first]):
        if site.op.name == "linalg.map":  # Before LLVM 22, its region did not take the output.
            elements = elements[: max(first, len(site.region.arguments))]
        roots = body(elements) if body else im.scalars(site.region, elements, dtypes)
    if [node.dtype for node in roots] != dtypes:
        raise VerificationError(f"its body does not give {dtypes}")
    inputs, results = operands[:first], operands[first:]
    idle = {loop for loop, is_parallel in zip(loops, parallel) if is_parallel and loop.extent == 1}
    reduced = [frozenset(loops).difference(at, idle) for _, at in results]
    if len(set(reduced)) == 1 and all(map(_is_written_once, results)):
        return list(im.structured(loops, inputs, results, roots, reduced[0]))
    # The results are written in different ways, so each becomes an op of its own.
    values: list[Datum] = []
    for position, ((x, at), root, over) in enumerate(zip(results, roots, reduced), first):
        used = {node.position for node in walk(root) if isinstance(node, Arg)}
        if not used <= {*range(first), position}:
            raise VerificationError("results that depend on each other must share their loops")
        root = renumber(root, {i: min(i, first) for i in used})
        if _is_written_once((x, at)):
            values += im.structured(loops, inputs, [(x, at)], [root], over)
        else:
            values.append(scatter(im, x, loops, inputs, [*map(index_value, at)], root))
    return values


def _is_written_once(output: Operand) -> bool:
    """Whether the map covers its tensor, with one point of the parallel loops for each element."""
    indices = [index for index, size in zip(output[1], output[0].shape) if (index, size) != (0, 1)]
    return len({index for index in indices if isinstance(index, Var)}) == len(indices)


def _generic(im: Importer, site: Site) -> list[Datum]:
    maps, iterators = _indexing_maps(site), site.attribute("iterator_types", list)
    if len(iterators) != maps[0].arity or any(
        x not in ("parallel", "reduction") for x in iterators
    ):
        raise VerificationError('each loop needs the iterator type "parallel" or "reduction"')
    return _nest(im, site, maps, len(site.op.result_types), [x == "parallel" for x in iterators])


def _map(im: Importer, site: Site) -> list[Datum]:
    return _nest(im, site, [_identity(len(site.tensor(0).shape))] * len(site.operands), 1)


def _reduce(im: Importer, site: Site) -> list[Datum]:
    rank, (count, odd) = len(site.tensor(0).shape), divmod(len(site.operands), 2)
    if odd:
        raise VerificationError("it needs an initial value for each input")
    kept = _identity(rank, without=site.dimensions("dimensions", rank))
    results = _nest(im, site, [_identity(rank)] * count + [kept] * count, count)
    # The table's `reduce` has a plain combiner for a body. With any other, the op stays generic.
    generic = im.b.operations[-1]
    assert isinstance(generic, Structured)
    im.b.operations[-1] = specialize(generic, ["reduce"]) or generic
    return results


def _index(im: Importer, site: Site) -> list[Datum]:
    if not im.body or not im.body.loops:
        raise VerificationError("it is not inside a loop of a linalg op")
    return [index_value(im.body.loops[site.integer("dim", len(im.body.loops))])]


# Named and category ops


def _named(im: Importer, site: Site) -> list[Datum]:
    name = site.op.name.removeprefix("linalg.")
    name, pattern = _OLDER_OPS.get(name, (name, None))
    row, output = TABLE[name], site.tensor(max(len(site.operands), 1) - 1)
    kind = site.attribute("kind", str).removesuffix("_signed") if name == "elementwise" else None
    if kind and _NEWER_KINDS.fullmatch(kind):
        return _newer_kind(im, site, f"math.{kind}")
    if kind is not None and kind not in KINDS:
        raise VerificationError(f"there is no kind '{kind[:40]}'")
    takes = KINDS[kind] if kind else row
    if len(site.operands) != takes.inputs + 1:
        raise VerificationError(f"it needs {takes.inputs} inputs and an output")
    if named.letter(output.dtype) not in takes.kinds:
        raise VerificationError(f"it is not defined for {output.dtype}")
    attributes = _attributes(site, name, len(output.shape))
    attributes |= {key: value for key, value in (("kind", kind), ("pattern", pattern)) if value}
    tensors = [im.as_tensor(x) for x in site.operands]
    if name == "fill" and tensors[0].dtype != output.dtype:  # Older releases cast the value.
        tensors[0] = im.as_tensor(convert(site.scalar(0), output.dtype))
    operands = tensors[: takes.inputs + row.accumulates]
    op = named.instantiate(name, operands, output.dtype, output.shape, **attributes)
    maps = [*op.maps[: takes.inputs], *op.result_maps]
    _check_sizes(im, op.loops, [(x, at or ()) for x, at in zip(tensors, maps)])
    if site.op.regions:  # Generic syntax spells the body out, and that is what MLIR would run.
        with im.inside(op.loops):
            elements = [Arg(x.dtype, i) for i, x in enumerate(tensors)]
            if not same(op.body[0], im.scalars(site.region, elements, [output.dtype])[0]):
                raise VerificationError("its region is not what its name means")
    return list(im.b.add(op))


def _attributes(site: Site, name: str, rank: int) -> dict[str, Any]:
    row, given = TABLE[name], site.op.attributes
    cast = given.get("cast", "cast_signed")
    if cast not in ("cast_signed", "cast_unsigned"):
        raise VerificationError("its cast must be cast_signed or cast_unsigned")
    attributes: dict[str, Any] = {"cast": named.casts(name)[0]}
    if cast == "cast_unsigned":
        attributes["cast"] = Kind.UINT
    if "pattern" in row.options and ("indexing_maps" in given or name == "contract"):
        attributes["pattern"] = _pattern(_indexing_maps(site))
    for option in {"permutation", "dimensions"}.intersection(row.options):
        attributes[option] = site.dimensions(option, rank)
    for option in {"strides", "dilations"}.intersection(given):
        steps = attributes[option] = site.integers(option)
        if (
            option not in row.options
            or len(steps) != (row.pattern or "").count("+")
            or min(steps) < 1
        ):
            raise VerificationError(f"its {option} must be one positive integer for each window")
    return attributes


def _pattern(maps: Sequence[AffineMap]) -> str:
    def entry(formula: Formula) -> str:
        if formula != (0,) and affine.plain(formula) is None:
            raise VerificationError("its indexing maps may only permute and drop loops")
        return "0" if formula == (0,) else f"i{affine.plain(formula)}"

    tensors = [[*map(entry, m.results)] for m in maps]
    if len(set(tensors[-1]) - {"0"}) != len(tensors[-1]):
        raise VerificationError("the map of its output must name distinct loops")
    return named.join_pattern(tensors)


def _newer_kind(im: Importer, site: Site, function: str) -> list[Datum]:
    same_shape = [_identity(len(site.tensor(0).shape))] * len(site.operands)
    maps = _indexing_maps(site) if "indexing_maps" in site.op.attributes else same_shape
    return _nest(im, site, maps, 1, (), lambda xs: arith.compute(function, xs[:-1], None, None))


def _softmax(im: Importer, site: Site) -> list[Datum]:
    x = site.tensor(0)
    im.equate(x.shape, site.tensor(1).shape)
    return [softmax(im, x, site.integer("dimension", len(x.shape)))[0]]


def softmax(im: Importer, x: Value, dim: int) -> tuple[Value, Value]:
    """The softmax, and the maximum of each row. The IR has no such op, so it is decomposed."""
    if not x.dtype.is_float:
        raise VerificationError(f"it is not defined for {x.dtype}")
    rows = x.shape[:dim] + x.shape[dim + 1 :]
    whole = [loop.name for loop in dims(x.shape)]
    pattern = named.join_pattern([whole, whole[:dim] + whole[dim + 1 :], whole])

    def against_rows(kind: str, y: Value, combiner: Op) -> tuple[Value, Value]:
        operands = [y, im.fill(rows, identity(combiner, x.dtype))]
        total = im.b.named(
            "reduce", operands, x.dtype, rows, kind=combiner.name.lower(), dimensions=(dim,)
        )
        result = im.b.named("elementwise", [y, total], x.dtype, x.shape, kind=kind, pattern=pattern)
        return result, total

    shifted, peak = against_rows("sub", x, Op.MAX)
    return against_rows("div", im.b.named("exp", [shifted], x.dtype, x.shape), Op.ADD)[0], peak


READERS: dict[str, Reader] = {
    **{f"linalg.{name}": _named for name in [*TABLE, *_OLDER_OPS]},
    "linalg.generic": _generic,
    "linalg.index": _index,
    "linalg.map": _map,
    "linalg.reduce": _reduce,
    "linalg.softmax": _softmax,
}
