"""`scf.for`, `scf.while` and `tosa.while_loop`, each of which becomes a `Loop` or is unrolled."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stridewise import coords
from stridewise.coords import Index, dims
from stridewise.dtypes import Kind, boolean
from stridewise.errors import InputError, ParseError, VerificationError
from stridewise.ir.loops import build_loop
from stridewise.ir.program import Value
from stridewise.ir.scalar import Arg, Node, const, index_value
from stridewise.ir.signless import with_sign
from stridewise.mlir.read.importer import Importer, Reader
from stridewise.mlir.read.rows import Rows, find_rows, is_used
from stridewise.mlir.read.site import Datum, Site
from stridewise.mlir.syntax.parser import Region

_MOST_UNROLLED = 8
"""A loop with constant bounds and up to this many iterations is unrolled, unless it takes rows."""


def _for(im: Importer, site: Site) -> Sequence[Datum]:
    limits, initial, region = site.take(Node, 0, 3), site.operands[3:], site.region
    if len({x.dtype for x in limits}) != 1 or not limits[0].dtype.is_integer:
        raise VerificationError("its bounds and its step must be integers of one type")
    if len(region.arguments) != 1 + len(initial):
        raise VerificationError(f"its region must take {1 + len(initial)} arguments")
    start, stop, step = map(im.evaluate, limits)
    if "unsignedCmp" in site.op.attributes:
        start, stop = (_unsigned(x, limits[0].dtype.bits) for x in (start, stop))
    if isinstance(step, int) and step <= 0:
        raise VerificationError("its step must be positive")
    if start is None or stop is None or not isinstance(step, int):
        return _until_stop(im, site)

    count = coords.maximum(coords.ceil_div(stop - start, step), 0)
    rows = Rows(region)
    if (start, step) == (0, 1) and not im.body and len(_yielded(region)) == len(initial) > 0:
        rows = find_rows(im, region, initial, count)
    if not (isinstance(start, int) and isinstance(count, int)):
        return _counted(im, site, rows, count, step)

    has_tensors = any(isinstance(x, Value) for x in initial)
    if rows.sequences or rows.stacked or (has_tensors and count > _MOST_UNROLLED):
        first = len(im.b.operations)
        try:
            return _counted(im, site, rows, count, step)
        except (ParseError, VerificationError):  # Its sizes may depend on the iteration.
            del im.b.operations[first:]
    im.spend(count)
    for i in range(count):
        initial = im.run(region, [const(start + i * step, limits[0].dtype), *initial])
    return initial


def _unsigned(limit: Index | None, bits: int) -> Index | None:
    if isinstance(limit, int):
        return limit % (1 << bits)
    return limit if limit is not None and coords.at_most(0, limit) else None


def _yielded(region: Region) -> list[str]:
    return [use.name for op in region.ops[-1:] if op.name == "scf.yield" for use in op.operands]


def _counted(im: Importer, site: Site, rows: Rows, count: Index, step: int) -> Sequence[Datum]:
    """A `for` whose number of iterations follows from sizes. Its positions are a sequence too."""
    start, initial = site.scalar(0), site.operands[3:]
    kept = [i for i in range(len(initial)) if i not in rows.stacked]
    state, sequences = [initial[i] for i in kept], [*rows.sequences]
    has_positions = not sequences or is_used(rows.region.arguments[0], rows.region)
    if has_positions:
        distance = index_value(dims((count,))[0] * step).to(start.dtype)
        sequences.append(im.generate((count,), start + distance))

    def iteration(given: Sequence[Datum], taken: Sequence[Value]) -> Sequence[Datum]:
        position = im.read(taken[-1], []) if has_positions else start
        made = im.run(rows.region, [position, *given, *taken[: len(rows.sequences)]])
        if len(made) != len(initial):
            raise VerificationError(f"its region must yield {len(initial)} values")
        wholes = (site.tensor(3 + i) for i in rows.stacked)
        pairs = zip(made[len(kept) :], (Value(x.dtype, x.shape[1:]) for x in wholes))
        return *made[: len(kept)], *(_shaped(im, x, like, is_exact) for x, like in pairs)

    is_exact = isinstance(count, int) and isinstance(im.evaluate(start), int)  # It can be unrolled.
    results = _loop(im, state, sequences, iteration, rows.reverse, is_exact)
    return [x for _, x in sorted(zip([*kept, *rows.stacked], results), key=lambda pair: pair[0])]


def _until_stop(im: Importer, site: Site) -> Sequence[Datum]:
    """A `for` whose bounds or step depend on data."""
    start, stop, step = site.take(Node, 0, 3)

    def unsigned(x: Node) -> Node:
        return x.bitcast(with_sign(x.dtype, Kind.UINT))

    def iteration(state: Sequence[Datum], _: Sequence[Value]) -> Sequence[Datum]:
        position = state[1]
        assert isinstance(position, Node)
        goes_on = unsigned(step) < unsigned(stop - position)  # The next position may wrap around.
        return goes_on, position + step, *im.run(site.region, state[1:])

    im.check(step > 0, 1, 2, f"The step of {im.b.origin} must be positive", InputError)
    is_unsigned = "unsignedCmp" in site.op.attributes
    starts = unsigned(start) < unsigned(stop) if is_unsigned else start < stop
    return _loop(im, [starts, start, *site.operands[3:]], [], iteration)[2:]


def _while(im: Importer, site: Site) -> Sequence[Datum]:
    """The first region decides whether to go on, and gives what the second takes."""
    if len(site.op.regions) != 2:
        raise VerificationError("it needs two regions")
    before, after = site.op.regions
    has_own_flag = _tests_first_value(before)

    def decided(arguments: Sequence[Datum]) -> Sequence[Datum]:
        match site.op.name, im.run(before, arguments):
            case "scf.while", [Node() as flag, *passed] if flag.dtype == boolean:
                return passed if has_own_flag else [flag, *passed]
            case "tosa.while_loop", [Value() as x] if x.dtype == boolean and x.size == 1:
                return [im.b.reshape(x, ()), *arguments]
        raise VerificationError("its first region must give one i1 as its condition")

    def iteration(state: Sequence[Datum], _: Sequence[Value]) -> Sequence[Datum]:
        return decided(im.run(after, state[not has_own_flag :]))

    return _loop(im, decided(site.operands), [], iteration)[not has_own_flag :]


def _tests_first_value(region: Region) -> bool:
    """Whether the region's condition is the first tensor that it passes on, as that of a `Loop`."""
    names = [use.name for op in region.ops[-1:] for use in op.operands[:2]]
    reads = (op for op in region.ops if op.name == "tensor.extract")
    return any([*op.results, *(use.name for use in op.operands)] == names for op in reads)


def _loop(
    im: Importer,
    initial: Sequence[Datum],
    sequences: Sequence[Value],
    iteration: Callable[[Sequence[Datum], Sequence[Value]], Sequence[Datum]],
    reverse: bool = False,
    is_exact: bool = False,
) -> list[Datum]:
    """`build_loop` for a state that may hold scalars."""
    if im.body or im.guard is not const(True, boolean):
        raise VerificationError("among scalar ops, only a loop with constant bounds can be read")

    def with_scalars(tensors: Sequence[Value]) -> list[Datum]:
        state = (im.read(x, []) if isinstance(y, Node) else x for x, y in zip(tensors, initial))
        return [*state, *tensors[len(initial) :]]

    def on_tensors(state: Sequence[Value], rows: Sequence[Value]) -> Sequence[Value]:
        made = iteration(with_scalars(state), rows)
        if len(made) < len(state) or (len(made) > len(state) and not sequences):
            raise VerificationError("its region must yield one value for each that it takes")
        following = [_shaped(im, x, like, is_exact) for x, like in zip(made, state)]
        return *following, *map(im.as_tensor, made[len(state) :])

    tensors = [*map(im.as_tensor, initial)]
    with im.changed(is_conditional=True):
        return with_scalars(build_loop(im.b, tensors, sequences, on_tensors, reverse))


def _shaped(im: Importer, datum: Datum, like: Value, is_exact: bool) -> Value:
    """`datum` with the sizes of `like`. Unless it `is_exact`, calls may check that they agree."""
    x, what = im.as_tensor(datum), "what it carries must keep its type and its sizes"
    if x.dtype != like.dtype or (is_exact and x.shape != like.shape):
        raise VerificationError(what)
    im.equate(x.shape, like.shape, what)
    return x if x.shape == like.shape else im.generate(like.shape, Arg(x.dtype, 0), [x])


READERS: dict[str, Reader] = {"scf.for": _for, "scf.while": _while, "tosa.while_loop": _while}
