"""The tensor dialect, and linalg's `pack` and `unpack`. What only moves elements is a view."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from stridewise import coords
from stridewise.coords import Chain, Index, Shape, Var, dims, product
from stridewise.dtypes import boolean, i64
from stridewise.errors import BadIndexError, VerificationError
from stridewise.ir.builder import Read
from stridewise.ir.program import Scatter, Value
from stridewise.ir.scalar import Arg, Const, Node, as_update, const, index_value, select, walk
from stridewise.ir.unfold import padded, sliced
from stridewise.mlir.read.importer import Importer, Operand, Reader
from stridewise.mlir.read.site import Datum, Site, integers
from stridewise.mlir.syntax.parser import DYNAMIC


def positions(shape: Shape) -> list[Node]:
    return [index_value(loop) for loop in dims(shape)]


def _all(conditions: Sequence[Node]) -> Node:
    always: Node = const(True, boolean)
    return functools.reduce(Node.__and__, conditions, always)


def _mixed(site: Site, start: int, *names: str) -> Iterator[list[Node]]:
    """Lists of static values, whose gaps the operands from `start` on fill in turn."""
    lists, dynamic = [site.integers(name) for name in names], site.take(Node, start)
    if len(dynamic) != sum(x.count(DYNAMIC) for x in lists) or {x.dtype for x in dynamic} - {i64}:
        raise VerificationError("it needs one index for each dynamic entry")
    given = iter(dynamic)
    return ([next(given) if n == DYNAMIC else index_value(n) for n in static] for static in lists)


def _same_dtype(*data: Datum) -> None:
    if len({x.dtype for x in data}) > 1:
        raise VerificationError("its operands' element types differ")


# Making and taking apart


def _empty(im: Importer, site: Site) -> list[Datum]:
    """The contents of `tensor.empty` are undefined, so zeros will do."""
    return [im.fill(im.sizes_of(site.shape, site.take(Node, 0)), const(0, site.type.dtype))]


def _splat(im: Importer, site: Site) -> list[Datum]:
    return [im.fill(im.sizes_of(site.shape, site.take(Node, 1)), site.scalar(0))]


def _generate(im: Importer, site: Site) -> list[Datum]:
    shape = im.sizes_of(site.shape, site.take(Node, 0))
    with im.inside(dims(shape)):
        (element,) = im.scalars(site.region, positions(shape), [site.type.dtype])
    return [im.generate(shape, element)]


def _from_elements(im: Importer, site: Site) -> list[Datum]:
    shape, elements = im.sizes_of(site.shape, []), site.take(Node, 0)
    im.equate([len(elements)], [product(shape)], "it needs one operand for each element")
    _same_dtype(*elements, Value(site.type.dtype, ()))
    offset, element = index_value(coords.flatten(dims(shape), shape)), const(0, site.type.dtype)
    choices = list(enumerate(elements)) or [(0, element)]
    while len(choices) > 1:  # A balanced tree, in which each choice begins at an offset.
        pairs = zip(choices[::2], choices[1::2])
        joined = [(i, select(offset < j, a, b)) for (i, a), (j, b) in pairs]
        choices = joined + choices[2 * len(joined) :]
    result = im.generate(shape, choices[0][1])
    im.elements[result] = elements
    return [result]


def _dim(im: Importer, site: Site) -> list[Datum]:
    shape, dim = site.tensor(0).shape, im.size(site.scalar(1))
    if not isinstance(dim, int) or not 0 <= dim < len(shape):
        raise VerificationError(f"a tensor of rank {len(shape)} has no dimension {dim}")
    return [index_value(shape[dim])]


def _extract(im: Importer, site: Site) -> list[Datum]:
    return [_element(im, site.tensor(0), site.take(Node, 1))]


def _element(im: Importer, x: Value, at: Sequence[Node]) -> Node:
    node = im.read(x, at)
    place = [int(i.value) for i in node.children if isinstance(i, Const)]
    is_inside = len(place) == len(at) and all(map(coords.within, place, x.shape))
    if x in im.elements and is_inside and not im.body:
        offset = coords.flatten(place, x.shape)
        assert isinstance(offset, int)
        element = im.elements[x][offset]
        return element if isinstance(element, Node) else const(element, x.dtype)
    return node


def _insert(im: Importer, site: Site) -> list[Datum]:
    scalar, x = site.scalar(0), site.tensor(1)
    _same_dtype(scalar, x)
    at = im.read(x, site.take(Node, 2)).children
    if None in map(im.evaluate, at):
        return [_placed(im, im.as_tensor(scalar), at, x)]
    is_there = _all([position.eq(i) for position, i in zip(positions(x.shape), at)])
    return [im.generate(x.shape, select(is_there, scalar, Arg(x.dtype, 0)), [x])]


# Reshapes


def _reshaped(im: Importer, x: Value, shape: Shape) -> Value:
    what = f"the shape {list(x.shape)} cannot be reshaped to {list(shape)}"
    im.equate([x.size], [product(shape)], what)
    return im.b.reshape(x, shape)


def _groups(site: Site, rank: int) -> list[tuple[int, ...]]:
    groups = [integers(group, "reassociation") for group in site.attribute("reassociation", list)]
    if groups and (not all(groups) or [dim for group in groups for dim in group] != [*range(rank)]):
        raise VerificationError(f"its reassociation must list the {rank} dimensions in order")
    return groups


def _collapse_shape(im: Importer, site: Site) -> list[Datum]:
    x = site.tensor(0)
    groups = _groups(site, len(x.shape))
    return [_reshaped(im, x, tuple(product(x.shape[dim] for dim in group) for group in groups))]


def _expand_shape(im: Importer, site: Site) -> list[Datum]:
    x, groups = site.tensor(0), _groups(site, len(site.shape))
    im.equate([len(groups)], [len(x.shape)], "it needs one group for each dimension")
    if "static_output_shape" in site.op.attributes:
        shape = im.sizes_of(site.integers("static_output_shape"), site.take(Node, 1))
        im.equate([len(shape)], [len(site.shape)], "its output shape has the wrong rank")
    else:  # Before LLVM 19, a group had at most one dynamic size.
        sizes: list[Index] = [1 if size is None else size for size in site.shape]
        for size, group in zip(x.shape, groups):
            for dim in (dim for dim in group if site.shape[dim] is None):
                sizes[dim] = size // max(math.prod(site.shape[i] or 1 for i in group), 1)
        shape = tuple(sizes)
    im.equate(x.shape, [product(shape[dim] for dim in group) for group in groups])
    return [_reshaped(im, x, shape)]


def _reshape(im: Importer, site: Site) -> list[Datum]:
    sizes = site.tensor(1)
    im.equate(sizes.shape, [len(site.shape)], "its shape operand needs a size for each dimension")
    given = [_element(im, sizes, [index_value(dim)]) for dim in range(len(site.shape))]
    dynamic = [node for node, size in zip(given, site.shape) if size is None]
    return [_reshaped(im, site.tensor(0), im.sizes_of(site.shape, dynamic))]


# Slices and padding


def _slice_of(im: Importer, site: Site, x: Value, start: int) -> tuple[list[Node], Shape, Shape]:
    """The offsets, which may depend on data, and the sizes and strides. All are checked."""
    offsets, *rest = _mixed(site, start, "static_offsets", "static_sizes", "static_strides")
    im.equate([len(offsets), *map(len, rest)], [len(x.shape)] * 3, "its lists have the wrong rank")
    sizes, strides = im.sizes_of([None] * len(x.shape), rest[0]), tuple(map(im.size, rest[1]))
    for dim, (node, size, stride) in enumerate(zip(offsets, sizes, strides)):
        reach, offset = (size - 1) * stride if size != 0 else -1, im.evaluate(node)
        backward = coords.minimum(stride, 0) * coords.maximum(size - 1, 0)
        low, high = -backward, x.shape[dim] - (reach - backward)
        what = f"the slice leaves dimension {dim}, of size {x.shape[dim]}"
        if offset is None:
            im.check(node, low, high, "", BadIndexError)
        else:
            im.require(offset - low, what)
            im.require(high - 1 - offset, what)
    return offsets, sizes, strides


def _reduced_rank(im: Importer, sizes: Shape, stated: Sequence[Index | None]) -> Shape:
    """`sizes` without the unit dimensions that a rank-reducing slice drops."""
    kept: list[Index] = []
    for i, size in enumerate(sizes):
        has_spare = len(sizes) - i > len(stated) - len(kept)
        if not (size == 1 and has_spare and stated[len(kept) : len(kept) + 1] not in ((1,), [1])):
            kept.append(size)
    im.equate([len(kept)], [len(stated)], "a slice can only drop dimensions of size 1")
    return tuple(kept)


def _extract_slice(im: Importer, site: Site) -> list[Datum]:
    x = site.tensor(0)
    offsets, sizes, strides = _slice_of(im, site, x, 1)
    known = [offset for offset in map(im.evaluate, offsets) if offset is not None]
    if len(known) == len(offsets) and all(coords.at_most(1, stride) for stride in strides):
        piece = im.b.view(x, sliced(x.shape, list(zip(known, sizes, strides))))
    else:
        steps = zip(offsets, dims(sizes), strides)
        at = tuple(offset + index_value(loop * stride) for offset, loop, stride in steps)
        piece = im.generate(sizes, Read(x.dtype, x, at))
    return [im.b.reshape(piece, _reduced_rank(im, sizes, site.shape))]


def _insert_slice(im: Importer, site: Site) -> list[Datum]:
    piece, x = site.tensor(0), site.tensor(1)
    _same_dtype(piece, x)
    offsets, sizes, strides = _slice_of(im, site, x, 2)
    im.equate(_reduced_rank(im, sizes, piece.shape), piece.shape)
    piece = im.b.reshape(piece, sizes)
    known = [offset for offset in map(im.evaluate, offsets) if offset is not None]
    if len(known) == len(offsets) and set(strides) <= {1}:
        return [_overlay(im, piece, known, x)]
    if len(known) < len(offsets):  # A scatter into a loop's state costs only what it writes.
        loops = dims(sizes)
        places = [offset + index_value(v * n) for offset, v, n in zip(offsets, loops, strides)]
        return [_placed(im, piece, places, x)]
    at, conditions = [], []
    for position, offset, size, stride in zip(positions(x.shape), offsets, sizes, strides):
        distance, step = position - offset, index_value(stride)
        at.append(distance / step)
        conditions += [(at[-1] * step).eq(distance), at[-1] >= 0, at[-1] < index_value(size)]
    element = select(_all(conditions), Read(x.dtype, piece, tuple(at)), Arg(x.dtype, 0))
    return [im.generate(x.shape, element, [x])]


def _placed(im: Importer, piece: Value, at: Sequence[Node], x: Value) -> Value:
    """`x` with each element of `piece` at the checked coordinates `at`."""
    places = (im.generate(piece.shape, coordinate) for coordinate in at)
    return im.b.add(Scatter((x, piece, *places), (Value(x.dtype, x.shape),), None))[0]


def _overlay(im: Importer, piece: Value, offsets: Sequence[Index], x: Value) -> Value:
    """`x` with `piece` laid over it."""
    spans = list(zip(offsets, piece.shape, x.shape))
    widths = [(offset, whole - offset - size) for offset, size, whole in spans]
    conditions = []
    for position, (offset, size, _) in zip(positions(x.shape), spans):
        conditions += [position >= index_value(offset), position < index_value(offset + size)]
    element = select(_all(conditions), Arg(x.dtype, 0), Arg(x.dtype, 1))
    return im.generate(x.shape, element, [im.b.view(piece, padded(piece.shape, widths)), x])


def read_concat(attribute: str, im: Importer, site: Site) -> list[Datum]:
    """`attribute` names the dimension."""
    return [concat(im, site.take(Value, 0), site.integer(attribute, len(site.tensor(0).shape)))]


def concat(im: Importer, parts: Sequence[Value], dim: int) -> Value:
    _same_dtype(*parts)
    first = parts[0]
    for part in parts:
        im.equate([len(part.shape)], [len(first.shape)], "its operands' ranks differ")
        im.equate(part.shape, (*first.shape[:dim], part.shape[dim], *first.shape[dim + 1 :]))
    total: Index = sum(part.shape[dim] for part in parts)
    shape = (*first.shape[:dim], total, *first.shape[dim + 1 :])
    start, views = total, []
    element: Node = Arg(first.dtype, len(parts) - 1)
    for i, part in reversed(list(enumerate(parts))):
        element = select(positions(shape)[dim] < index_value(start), Arg(first.dtype, i), element)
        start -= part.shape[dim]
        views.append(
            im.b.view(part, Chain(part.shape).pad(dim, start, total - start - part.shape[dim]))
        )
    return im.generate(shape, element, views[::-1])


def _pad(im: Importer, site: Site) -> list[Datum]:
    x = site.tensor(0)
    low, high = ([*map(im.size, side)] for side in _mixed(site, 1, "static_low", "static_high"))
    im.equate([len(low), len(high)], [len(x.shape)] * 2, "its lists have the wrong rank")
    chain = padded(x.shape, list(zip(low, high)))
    for size in chain.shape:
        im.require(size, f"the size {size} is negative")
    with im.inside(dims(chain.shape)):
        (fill,) = im.scalars(site.region, positions(chain.shape), [x.dtype])
    return [_padded_with(im, x, chain, low, fill)]


def _padded_with(im: Importer, x: Value, chain: Chain, low: Sequence[Index], fill: Node) -> Value:
    if isinstance(fill, Const):
        return im.b.view(x, chain, fill)
    return _overlay(im, x, low, im.generate(chain.shape, fill))


# Tiles


def _tiling(im: Importer, site: Site, rank: int, start: int) -> tuple[dict[int, Index], list[int]]:
    """Each tiled dimension's tile, and the order in which the packed tensor holds the dimensions
    of the plain one, once those are split."""
    tiled = site.dimensions("inner_dims_pos", rank)
    (given,) = _mixed(site, start, "static_inner_tiles")
    is_permuted = site.op.attributes.get("outer_dims_perm")
    outer = site.dimensions("outer_dims_perm", rank) if is_permuted else range(rank)
    im.equate([len(given), len(outer)], [len(tiled), rank], "its lists have the wrong length")
    tiles = dict(zip(tiled, map(im.size, given)))
    for tile in tiles.values():
        im.require(tile - 1, "a tile must not be empty")
    split = [dim + sum(other < dim for other in tiled) for dim in range(rank)]
    return tiles, [split[dim] for dim in outer] + [split[dim] + 1 for dim in tiled]


def _untile(im: Importer, packed: Shape, tiles: dict[int, Index], order: list[int]) -> Chain:
    """The packed tensor seen as a plain one, padding included."""
    im.equate([len(packed)], [len(order)], "the packed tensor has the wrong rank")
    im.equate(packed[len(packed) - len(tiles) :], list(tiles.values()))
    chain = Chain(packed).pass_through([order.index(dim) for dim in range(len(order))])
    for dim in sorted(tiles):
        chain = chain.merge(dim, 2)
    return chain


def _pack(im: Importer, site: Site) -> list[Datum]:
    x, packed = site.tensor(0), site.tensor(1)
    pads = len(site.operands) - 2 > site.integers("static_inner_tiles").count(DYNAMIC)
    fill = site.scalar(2) if pads else const(0, x.dtype)
    _same_dtype(x, packed, fill)
    tiles, order = _tiling(im, site, len(x.shape), 2 + pads)
    whole = _untile(im, packed.shape, tiles, order).shape
    for dim, (size, room) in enumerate(zip(x.shape, whole)):
        what = f"dimension {dim}, of size {size}, does not fill the {room} places of its tiles"
        im.require(room - size, what)
        im.require(0 if pads and dim in tiles else size - room, what)
    padding = padded(x.shape, [(0, room - size) for size, room in zip(x.shape, whole)])
    x = _padded_with(im, x, padding, [0] * len(whole), fill)
    split = tuple(packed.shape[order.index(dim)] for dim in range(len(order)))
    return [im.b.view(x, Chain(x.shape).reshape(split).pass_through(order))]


def _unpack(im: Importer, site: Site) -> list[Datum]:
    packed, plain = site.tensor(0), site.tensor(1)
    chain = _untile(im, packed.shape, *_tiling(im, site, len(plain.shape), 2))
    for dim, size in enumerate(plain.shape):
        im.require(chain.shape[dim] - size, f"its tiles do not cover dimension {dim}")
        chain = chain.slice(dim, 0, size)
    return [im.b.view(packed, chain)]


# Gather and scatter


def _indexed(
    im: Importer, site: Site, x: Value, indices: Value, name: str
) -> tuple[Shape, list[Node]]:
    """The shape of what is gathered or scattered, and where in `x` each of its elements lies."""
    chosen = site.dimensions(name, len(x.shape))
    im.equate(indices.shape[-1:], [len(chosen)], "it needs an index for each chosen dimension")
    others = [dim for dim in range(len(x.shape)) if dim not in chosen]
    shape = (*indices.shape[:-1], *(x.shape[dim] for dim in others))
    batch = positions(indices.shape[:-1])
    at = dict(zip(others, positions(shape)[len(batch) :]))
    at |= {dim: index_in(indices, [*batch, index_value(i)]) for i, dim in enumerate(chosen)}
    return shape, [at[dim] for dim in range(len(x.shape))]


def index_in(indices: Value, at: Sequence[Node]) -> Node:
    if not indices.dtype.is_integer:
        raise VerificationError("its indices must be integers")
    return Read(indices.dtype, indices, tuple(at)).to(i64)


def _gather(im: Importer, site: Site) -> list[Datum]:
    x, indices = site.tensor(0), site.tensor(1)
    shape, at = _indexed(im, site, x, indices, "gather_dims")
    with im.inside(dims(shape)):
        element = im.read(x, at)
    if len(site.shape) == len(shape):
        return [im.generate(shape, element)]
    kept = (1 if d in site.integers("gather_dims") else n for d, n in enumerate(x.shape))
    return [im.b.reshape(im.generate(shape, element), (*indices.shape[:-1], *kept))]


def _scatter(im: Importer, site: Site) -> list[Datum]:
    updates, x, indices = site.tensor(0), site.tensor(1), site.tensor(2)
    shape, at = _indexed(im, site, x, indices, "scatter_dims")
    inputs = [(_reshaped(im, updates, shape), dims(shape))]
    return [scatter(im, x, dims(shape), inputs, at, Arg(updates.dtype, 0))]


def scatter(
    im: Importer,
    x: Value,
    loops: tuple[Var, ...],
    inputs: Sequence[Operand],
    at: Sequence[Node],
    root: Node,
) -> Value:
    """`x` after writing `root` to `at` for each point of `loops`. The `Arg` that follows the
    inputs is the element that is there."""
    combiner, root = as_update(root, Arg(x.dtype, len(inputs))) or (None, root)
    if any(isinstance(node, Arg) and node.position >= len(inputs) for node in walk(root)):
        raise VerificationError("a scattered write must replace, add, multiply or take an extremum")
    with im.inside(loops, inputs):
        at = [im.bound(coordinate, size) for coordinate, size in zip(at, x.shape)]
    output = Value(x.dtype, tuple(loop.extent for loop in loops)), loops
    parts = [im.structured(loops, inputs, [output], [node])[0] for node in (root, *at)]
    return im.b.add(Scatter((x, *parts), (Value(x.dtype, x.shape),), combiner))[0]


READERS: dict[str, Reader] = {
    "tensor.cast": lambda im, site: [site.tensor(0)],
    "tensor.collapse_shape": _collapse_shape,
    "tensor.concat": functools.partial(read_concat, "dim"),
    "tensor.dim": _dim,
    "tensor.empty": _empty,
    "tensor.expand_shape": _expand_shape,
    "tensor.extract": _extract,
    "tensor.extract_slice": _extract_slice,
    "tensor.from_elements": _from_elements,
    "tensor.gather": _gather,
    "tensor.generate": _generate,
    "tensor.insert": _insert,
    "tensor.insert_slice": _insert_slice,
    "tensor.pad": _pad,
    "tensor.rank": lambda im, site: [index_value(len(site.tensor(0).shape))],
    "tensor.reshape": _reshape,
    "tensor.scatter": _scatter,
    "tensor.splat": _splat,
    **dict.fromkeys(["linalg.pack", "tensor.pack"], _pack),
    **dict.fromkeys(["linalg.unpack", "tensor.unpack"], _unpack),
}
