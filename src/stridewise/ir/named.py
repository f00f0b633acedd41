"""The one table that gives each named and category op of linalg its generic meaning.

A row is a pattern of indices and a body. In the pattern `"m k, k n -> m n"`, the result's loops
come first and the rest are reduced; `oh+kh` is a window, which strides and dilations scale.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stridewise.coords import Index, Shape, Var, dims
from stridewise.dtypes import DType, Kind, f64, i32
from stridewise.errors import VerificationError
from stridewise.ir.program import Origin, Structured, Value
from stridewise.ir.scalar import Arg, Node, Op, apply, index_value
from stridewise.ir.signless import convert, read_as, with_sign

Body = Callable[..., Node]
Attributes = Mapping[str, Any]


@dataclass(frozen=True)
class Row:
    body: Body | None
    """It takes the inputs' elements, then the result's. If it is None, `kind` chooses the body."""
    pattern: str | None = None
    """If it is None, the op has a `pattern` attribute, or else maps all operands alike."""
    accumulates: bool = False
    form: str = "named"
    inputs: int = 2
    kinds: str = "bif"
    """Which of bools, integers and floats linalg lets the result be."""
    casts: bool = False
    """Whether the inputs are first cast to the result's type."""
    options: tuple[str, ...] = ()
    """The attributes by which linalg lets the op be varied."""
    indexed: bool = False
    """Whether the body is also given the loops' positions."""


def multiply_add(a: Node, b: Node, total: Node) -> Node:
    return total + a.to(total.dtype) * b.to(total.dtype)


def _quantized(a: Node, b: Node, a_zero: Node, b_zero: Node, total: Node) -> Node:
    return multiply_add(a - a_zero, b - b_zero, total)


def _move(x: Node, result: Node) -> Node:
    return x


def _random(low: Node, high: Node, seed: Node, result: Node, *position: Node) -> Node:
    """Linalg's linear congruential generator."""
    state = seed.to(i32)
    for coordinate in position:
        state = (coordinate.to(i32) + state) * 1103515245 + 12345
    low, high = low.to(f64), high.to(f64)
    return ((state.to(f64) + 2147483647) * ((high - low) * 2.3283064e-10) + low).to(result.dtype)


def _op(op: Op, sign: Kind | None = None) -> Body:
    if sign:
        return lambda *operands: read_as(apply(op, *(read_as(x, sign) for x in operands)))
    return lambda *operands: apply(op, *operands)


@dataclass(frozen=True)
class NamedFunction:
    apply: Body
    inputs: int = 1
    kinds: str = "f"

    @property
    def row(self) -> Row:
        return Row(lambda *xs: self.apply(*xs[:-1]), inputs=self.inputs, kinds=self.kinds)


_FLOAT_FUNCTIONS = ["abs", "ceil", "erf", "exp", "floor", "log", "round", "rsqrt", "sqrt", "tanh"]

KINDS: dict[str, NamedFunction] = {
    **{name: NamedFunction(_op(Op[name.upper()])) for name in _FLOAT_FUNCTIONS},
    "negf": NamedFunction(_op(Op.NEG)),
    "reciprocal": NamedFunction(lambda x: 1 / x),
    "square": NamedFunction(lambda x: x * x),
    "add": NamedFunction(lambda a, b: a + b, 2, "bif"),
    "sub": NamedFunction(_op(Op.SUB), 2, "if"),
    "mul": NamedFunction(lambda a, b: a * b, 2, "bif"),
    "div": NamedFunction(_op(Op.DIV), 2, "if"),
    "div_unsigned": NamedFunction(_op(Op.DIV, Kind.UINT), 2, "i"),
    "max": NamedFunction(_op(Op.MAX), 2, "if"),
    "min": NamedFunction(_op(Op.MIN), 2, "if"),
    "max_unsigned": NamedFunction(_op(Op.MAX, Kind.UINT), 2, "if"),
    "min_unsigned": NamedFunction(_op(Op.MIN, Kind.UINT), 2, "if"),
    "powf": NamedFunction(_op(Op.POW), 2),
    "select": NamedFunction(_op(Op.SELECT), 3, "bif"),
}
"""The kinds of `elementwise`. All but the unsigned extrema are named ops too."""


def _contraction(pattern: str | None, *options: str) -> Row:
    return Row(multiply_add, pattern, accumulates=True, casts=True, options=options)


def _with_zero_points(row: Row) -> Row:
    pattern = (row.pattern or "").replace(" ->", ", , ->")
    return replace(row, body=_quantized, pattern=pattern, inputs=4, kinds="if")


def _windowed(image: str, window: str, result: str) -> str:
    """A pattern from layouts such as "nchw", whose letters d, h and w are spatial."""

    def spelled(layout: str, spatial: str) -> str:
        return " ".join(spatial.format(x) if x in "dhw" else x for x in layout)

    return f"{spelled(image, 'o{0}+k{0}')}, {spelled(window, 'k{}')} -> {spelled(result, 'o{}')}"


def _convolutions(prefix: str, layouts: str) -> Iterator[tuple[str, Row]]:
    """Rows for layouts such as "nhwc_hwcf". A star says that there is a quantized op too."""
    for layout in layouts.split():
        image, window = layout.rstrip("*").split("_")
        multiplier = "m" if "m" in window else ""
        result = image.replace("c", "f") if "f" in window else image + multiplier
        spatial_rank = sum(x in "dhw" for x in image)
        name = f"{prefix}_{spatial_rank}d_{image}_{window}"
        row = _contraction(_windowed(image, window, result), "strides", "dilations")
        yield name, row
        if layout.endswith("*"):
            yield f"{name}_q", _with_zero_points(row)


def _poolings(layouts: str, kinds: str) -> Iterator[tuple[str, Row]]:
    def pool(kind: str) -> Body:
        combine = KINDS["add" if kind == "sum" else kind].apply
        return lambda x, window, total: combine(total, x.to(total.dtype))

    for layout in layouts.split():
        row = _contraction(_windowed(layout, re.sub("[nc]", "", layout), layout))
        for kind in kinds.split():
            pooling = replace(row, body=pool(kind), kinds="if", options=("strides", "dilations"))
            yield f"pooling_{layout}_{kind}", pooling


TABLE: dict[str, Row] = {
    "elementwise": Row(None, form="category", options=("kind", "pattern")),
    "contract": replace(_contraction(None, "pattern", "cast"), form="category"),
    **{kind: f.row for kind, f in KINDS.items() if kind not in ("max_unsigned", "min_unsigned")},
    "copy": Row(lambda x, result: x.to(result.dtype), inputs=1, casts=True, options=("cast",)),
    "fill": Row(_move, inputs=1),
    "transpose": Row(_move, inputs=1, options=("permutation",)),
    "broadcast": Row(_move, inputs=1, options=("dimensions",)),
    "reduce": Row(None, accumulates=True, inputs=1, options=("kind", "dimensions")),
    "fill_rng_2d": Row(_random, ", , -> m n", inputs=3, indexed=True),
    "dot": _contraction("k, k ->"),
    "matvec": _contraction("m k, k -> m"),
    "vecmat": _contraction("k, k n -> n"),
    "matmul": _contraction("m k, k n -> m n", "pattern", "cast"),
    "batch_matvec": _contraction("b m k, b k -> b m"),
    "batch_vecmat": _contraction("b k, b k n -> b n"),
    "batch_matmul": _contraction("b m k, b k n -> b m n", "pattern", "cast"),
    "batch_reduce_matmul": _contraction("b m k, b k n -> m n", "pattern", "cast"),
    "mmt4d": _contraction("m k m0 k0, n k n0 k0 -> m n m0 n0"),
    "batch_mmt4d": _contraction("b m k m0 k0, b n k n0 k0 -> b m n m0 n0"),
    "quantized_matmul": _with_zero_points(_contraction("m k, k n -> m n")),
    "quantized_batch_matmul": _with_zero_points(_contraction("b m k, b k n -> b m n")),
    **{f"conv_{len(x)}d": _contraction(_windowed(x, x, x)) for x in ("w", "hw", "dhw")},
    **dict(_convolutions("conv", "ncw_fcw nwc_wcf ncdhw_fcdhw ndhwc_dhwcf*")),
    **dict(_convolutions("conv", "nchw_fchw* nhwc_fhwc* nhwc_hwcf*")),
    **dict(_convolutions("conv", "ngchw_fgchw ngchw_gfchw* nhwgc_gfhwc*")),
    **dict(_convolutions("depthwise_conv", "ncw_cw nwc_wc nwc_wcm nchw_chw nhwc_hwc* nhwc_hwcm*")),
    **dict(_convolutions("depthwise_conv", "ncdhw_cdhw ndhwc_dhwc ndhwc_dhwcm")),
    **dict(_poolings("ncw nchw", "sum max")),
    **dict(_poolings("nwc nhwc ndhwc", "sum max min")),
    **dict(_poolings("nwc nhwc", "max_unsigned min_unsigned")),
}


def form(operation: Structured) -> str:
    """Whether `operation` is "named", "category" or "generic"."""
    return TABLE[operation.name].form if operation.name in TABLE else "generic"


def letter(dtype: DType) -> str:
    """What `Row.kinds` calls `dtype`."""
    return "f" if dtype.is_float else "i" if dtype.is_integer else "b"


def casts(name: str) -> tuple[Kind, ...]:
    """How linalg lets the op `name` read the integers that it casts, with its default first."""
    if "cast" in TABLE[name].options:
        return Kind.INT, Kind.UINT
    return (Kind.UINT if name.endswith("_unsigned") else Kind.INT,)


def instantiate(
    name: str,
    operands: Sequence[Value],
    dtype: DType,
    shape: Shape,
    origin: Origin = Origin(),  # noqa: B008
    **attributes: Any,
) -> Structured:
    """The op `name` with a result of `dtype` and `shape`. Its initial value is the last operand."""
    row = TABLE[name]
    inputs = operands[: len(operands) - row.accumulates]
    pattern = _pattern(name, inputs, len(shape), attributes)
    shapes = [*(x.shape for x in inputs), shape]
    loops, maps = read_pattern(
        pattern, shapes, attributes.get("strides", ()), attributes.get("dilations", ())
    )
    return Structured(
        tuple(operands),
        (Value(dtype, shape),),
        loops,
        frozenset(loops[len(shape) :]),
        tuple(maps[: len(operands)]),
        (maps[-1],),
        (meaning(name, [x.dtype for x in inputs], dtype, loops, attributes),),
        row.accumulates,
        name,
        tuple(sorted(attributes.items())),
        origin=origin,
    )


def meaning(
    name: str, inputs: Sequence[DType], dtype: DType, loops: Sequence[Var], attributes: Attributes
) -> Node:
    """The body of the op `name`.

    Integers are read as their dtypes say. Given a `cast` attribute, a `Kind`, they are signless
    as in linalg instead: the op's name says how it computes, and `cast` how it converts.
    """
    row = TABLE[name]
    elements: list[Node] = [Arg(x, i) for i, x in enumerate([*inputs, dtype])]
    if cast := attributes.get("cast"):
        elements = [read_as(x) for x in elements]
        if row.casts:
            elements = [convert(x, with_sign(dtype), cast) for x in elements]
    if row.body is None:
        node = KINDS[attributes["kind"]].apply(*elements[: len(inputs) + row.accumulates])
    else:
        node = row.body(*elements, *(map(index_value, loops) if row.indexed else ()))
    return read_as(node, dtype.kind) if cast and with_sign(dtype) == node.dtype else node


def _pattern(name: str, inputs: Sequence[Value], rank: int, attributes: Attributes) -> str:
    if given := attributes.get("pattern") or TABLE[name].pattern:
        return str(given)
    chosen = attributes.get("dimensions", ())
    loop_count = rank + len(chosen) if name == "reduce" else rank
    loops = [f"i{i}" for i in range(loop_count)]
    others = [loop for i, loop in enumerate(loops) if i not in chosen]
    match name:
        case "fill":
            source, result = [], loops
        case "transpose":
            source, result = loops, [f"i{i}" for i in attributes["permutation"]]
        case "reduce":
            source, result = loops, others
        case _:
            source, result = others, loops
    return join_pattern([*[source] * len(inputs), result])


def split_pattern(pattern: str) -> list[list[str]]:
    """The entries of each input, and then of the result."""
    return [part.split() for part in re.split(",|->", pattern)]


def join_pattern(tensors: Sequence[Sequence[str]]) -> str:
    return f"{', '.join(map(' '.join, tensors[:-1]))} -> {' '.join(tensors[-1])}"


def read_pattern(
    pattern: str, shapes: Sequence[Shape], strides: Sequence[int], dilations: Sequence[int]
) -> tuple[tuple[Var, ...], list[tuple[Index, ...]]]:
    """The loops of a pattern, and a map for each of `shapes`: the inputs', then the result's."""
    tensors = split_pattern(pattern)
    if [len(tensor) for tensor in tensors] != [len(shape) for shape in shapes]:
        raise VerificationError(f"the shapes {list(shapes)} do not have the ranks of '{pattern}'")
    pairs = [pair for tensor, shape in zip(tensors, shapes) for pair in zip(tensor, shape)]
    extents = dict(pairs)
    mentioned = [loop for entry, _ in pairs for loop in entry.split("+") if loop != "0"]
    names = list(dict.fromkeys([*tensors[-1], *mentioned]))
    loops = dims(tuple(extents[name] for name in names))
    indices: dict[str, Index] = {"0": 0, **dict(zip(names, loops))}
    for i, window in enumerate(entry for entry in extents if "+" in entry):
        position, tap = (indices[name] for name in window.split("+"))
        indices[window] = position * (strides[i] if strides else 1)
        indices[window] += tap * (dilations[i] if dilations else 1)
    return loops, [tuple(indices[entry] for entry in tensor) for tensor in tensors]
