"""The one table that gives each named and category op of linalg its generic meaning.

A row is a pattern of indices and a body. In the pattern `"m k, k n -> m n"`, the result's loops
come first and the rest are reduced; `oh+kh` is a window, which strides and dilations scale.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stridewise.coords import Index, Shape, Var, dims
from stridewise.dtypes import DType
from stridewise.errors import VerificationError
from stridewise.ir.program import Origin, Structured, Value
from stridewise.ir.scalar import Arg, Node, Op, apply

Body = Callable[..., Node]


def _op(op: Op) -> Body:
    return lambda *operands: apply(op, *operands)


KINDS: dict[str, Body] = {
    "exp": _op(Op.EXP),
    "log": _op(Op.LOG),
    "abs": _op(Op.ABS),
    "ceil": _op(Op.CEIL),
    "floor": _op(Op.FLOOR),
    "negf": _op(Op.NEG),
    "reciprocal": lambda x: 1 / x,
    "round": _op(Op.ROUND),
    "sqrt": _op(Op.SQRT),
    "rsqrt": _op(Op.RSQRT),
    "square": lambda x: x * x,
    "tanh": _op(Op.TANH),
    "erf": _op(Op.ERF),
    "add": lambda a, b: a + b,
    "sub": _op(Op.SUB),
    "mul": lambda a, b: a * b,
    "div": _op(Op.DIV),
    "max": _op(Op.MAX),
    "min": _op(Op.MIN),
    "powf": _op(Op.POW),
    "select": _op(Op.SELECT),
}
"""The kinds of `elementwise`. Each is a named op too."""


def multiply_add(a: Node, b: Node, total: Node) -> Node:
    return total + a.to(total.dtype) * b.to(total.dtype)


@dataclass(frozen=True)
class Row:
    body: Body | None
    """Takes the inputs' elements, then the result's. None: the `kind` attribute chooses it."""
    pattern: str | None = None
    """None: the op has a `pattern` attribute, or else maps all operands alike."""
    accumulates: bool = False
    form: str = "named"


def _contraction(pattern: str) -> Row:
    return Row(multiply_add, pattern, accumulates=True)


def _elementwise(kind: str) -> Body:
    return lambda *elements: KINDS[kind](*elements[:-1])


TABLE: dict[str, Row] = {
    "elementwise": Row(None, form="category"),
    "contract": Row(multiply_add, accumulates=True, form="category"),
    **{kind: Row(_elementwise(kind)) for kind in KINDS},
    "copy": Row(lambda x, result: x.to(result.dtype)),
    "dot": _contraction("k, k ->"),
    "matvec": _contraction("m k, k -> m"),
    "vecmat": _contraction("k, k n -> n"),
    "matmul": _contraction("m k, k n -> m n"),
    "batch_matmul": _contraction("b m k, b k n -> b m n"),
    "conv_1d_ncw_fcw": _contraction("n c ow+kw, f c kw -> n f ow"),
    "conv_2d_nchw_fchw": _contraction("n c oh+kh ow+kw, f c kh kw -> n f oh ow"),
    "conv_3d_ncdhw_fcdhw": _contraction("n c od+kd oh+kh ow+kw, f c kd kh kw -> n f od oh ow"),
    "conv_2d_ngchw_gfchw": _contraction("n g c oh+kh ow+kw, g f c kh kw -> n g f oh ow"),
}


def form(operation: Structured) -> str:
    """Whether `operation` is "named", "category" or "generic"."""
    return TABLE[operation.name].form if operation.name in TABLE else "generic"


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
    same = " ".join(f"i{i}" for i in range(len(shape)))
    pattern = (
        attributes.get("pattern") or row.pattern or f"{','.join([same] * len(inputs))}->{same}"
    )
    shapes = [*(x.shape for x in inputs), shape]
    loops, maps = read_pattern(
        pattern, shapes, attributes.get("strides", ()), attributes.get("dilations", ())
    )
    elements = [Arg(x.dtype, i) for i, x in enumerate(inputs)]
    body = (row.body or _elementwise(attributes["kind"]))(*elements, Arg(dtype, len(inputs)))
    return Structured(
        tuple(operands),
        (Value(dtype, shape),),
        loops,
        frozenset(loops[len(shape) :]),
        tuple(maps[: len(operands)]),
        (maps[-1],),
        (body,),
        row.accumulates,
        name,
        tuple(sorted(attributes.items())),
        origin=origin,
    )


def read_pattern(
    pattern: str, shapes: Sequence[Shape], strides: Sequence[int], dilations: Sequence[int]
) -> tuple[tuple[Var, ...], list[tuple[Index, ...]]]:
    """The loops of a pattern, and a map for each of `shapes`: the inputs', then the result's."""
    tensors = [part.split() for part in re.split(",|->", pattern)]
    if [len(tensor) for tensor in tensors] != [len(shape) for shape in shapes]:
        raise VerificationError(f"The shapes {list(shapes)} do not have the ranks of '{pattern}'.")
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
