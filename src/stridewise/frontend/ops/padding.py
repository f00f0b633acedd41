"""The modes of padding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from stridewise.coords import Chain, Expr, Index, clamp, dims, maximum
from stridewise.frontend.context import Context, Declined, Rules, Scalar
from stridewise.ir.program import Value
from stridewise.ir.scalar import Node, index_value

rule = Rules()


def _reflected(i: Index, size: Index) -> Index:
    from_end = size - 1 - maximum(i, -i)
    return size - 1 - maximum(from_end, -from_end)


_MODES: dict[str, Callable[[Index, Index], Index]] = {
    "reflect": _reflected,
    "replicate": lambda i, size: clamp(i, 0, size - 1),
    "circular": lambda i, size: i % size,
}
"""For each mode: the position that a padded position `i` reads, in a dimension of `size`."""


@rule("constant_pad_nd")
def constant_pad(b: Context, x: Value, widths: Sequence[Index], fill: Scalar) -> Value:
    if isinstance(fill, Expr | Node):
        raise Declined
    chain = Chain(x.shape)
    for dim, left, right in zip(reversed(range(len(x.shape))), widths[::2], widths[1::2]):
        chain = chain.pad(dim, left, right)
    return b.view(x, chain, fill)


def _extended(mode: str, b: Context, x: Value, widths: Sequence[Index]) -> Value:
    at: list[Index] = list(dims(b.shape))
    for dim, left, right in zip(reversed(range(len(x.shape))), widths[::2], widths[1::2]):
        start: Index = 0
        size = x.shape[dim]
        if mode == "circular":  # Negative widths crop first, and the rest wraps around.
            start, size = maximum(-left, 0), size - maximum(-left, 0) - maximum(-right, 0)
        at[dim] = start + _MODES[mode](at[dim] - left - start, size)
    return b.generate(b.shape, lambda _, read: read(*map(index_value, at)), tables=[x])


@rule("pad")
def pad(b: Context, x: Value, widths: Sequence[Index], mode: str, fill: Scalar | None) -> Value:
    if mode == "constant":
        return constant_pad(b, x, widths, 0 if fill is None else fill)
    return _extended(mode, b, x, widths)


for _n in (1, 2, 3):
    rule(f"reflection_pad{_n}d")(functools.partial(_extended, "reflect"))
    rule(f"replication_pad{_n}d")(functools.partial(_extended, "replicate"))
