"""What a compiled model remembers, so that it can be saved and then compiled for another chip.

That is its program, but not a second copy of its weights: the packed ones can be unpacked.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from stridewise.dtypes import Array, DType
from stridewise.ir.program import Cond, Constant, Operation, Program
from stridewise.runtime.plan import Packed
from stridewise.targets.options import PassOptions
from stridewise.weights.packing import as_bytes, covers, unpack


@dataclass(frozen=True, eq=False)
class Stored(Operation):
    """A `Constant` without its data: the weight `key`, broadcast to the result's shape."""

    key: int


class Layout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Store:
    """Weights by key, and packed pieces that hold all of each."""

    layouts: Mapping[int, Layout]
    pieces: tuple[Packed, ...]
    unchanged: Callable[[], AbstractContextManager[object]] = nullcontext
    """Guards each reading of the pieces. Those in a mapped file can be overwritten."""

    def joined(self, keys: Sequence[int]) -> Array:
        """The bytes of some weights, end to end."""
        weights = self.unpacked(keys)
        return np.concatenate([as_bytes(weights[key]) for key in keys])

    def unpacked(self, keys: Iterable[int]) -> dict[int, Array]:
        wanted = set(keys)
        stacks: dict[tuple[int, ...], Array] = {}
        for _, data, sources, packing in self.pieces:
            if not wanted.isdisjoint(sources):
                if sources not in stacks:
                    size = sum(self.layouts[key].bytes for key in sources)
                    stacks[sources] = np.zeros(size, np.uint8)
                with self.unchanged():
                    unpack(data, packing, stacks[sources])
        weights = {}
        for sources, rest in stacks.items():
            for key in sources:
                layout = self.layouts[key]
                data, rest = rest[: layout.bytes], rest[layout.bytes :]
                weights[key] = data.view(layout.dtype.numpy).reshape(layout.shape)
        return weights


@dataclass(frozen=True)
class Recipe:
    outline: Program
    """The program from before narrowing, layout and scheduling, with `Stored` constants."""
    store: Store
    target: str
    options: PassOptions

    def program(self) -> Program:
        weights = self.store.unpacked(self.store.layouts)

        def filled(op: Operation) -> Operation:
            if not isinstance(op, Stored):
                return op
            data, shape = weights[op.key], op.results[0].shape
            data = data if data.shape == shape else np.broadcast_to(data, shape)  # type: ignore[arg-type]
            return Constant((), op.results, data, origin=op.origin)

        return _mapped(self.outline, filled)


def remember(
    program: Program, packed: Iterable[Packed], target: str, options: PassOptions
) -> Recipe:
    """A weight that `packed` does not hold in full is copied."""
    arrays: dict[int, Array] = {}
    layouts: dict[int, Layout] = {}

    def hollowed(op: Operation) -> Operation:
        if not isinstance(op, Constant):
            return op
        key, data = id(op.data), op.data  # As in `Weight.sources`.
        is_uniform = data.size > 1 and not any(data.strides)
        arrays[key] = np.asarray(data.flat[0]) if is_uniform else data
        layouts[key] = Layout(op.results[0].dtype, arrays[key].shape)
        return Stored((), op.results, key, origin=op.origin)

    outline = _mapped(program, hollowed)
    pieces = _fewest([x for x in packed if all(key in layouts for key in x.sources)], layouts)
    held = {key for piece in pieces for key in piece.sources}
    # Copies, since a constant may be the live module's own memory.
    pieces += [
        Packed(0, as_bytes(np.array(x, order="C")), (key,), None)
        for key, x in arrays.items()
        if key not in held
    ]
    return Recipe(outline, Store(layouts, tuple(pieces)), target, options)


def _fewest(pieces: Sequence[Packed], layouts: Mapping[int, Layout]) -> list[Packed]:
    """Those of `pieces` that restore whole weights, without those that only repeat others."""
    families: dict[tuple[int, ...], list[Packed]] = {}
    for piece in pieces:
        if not (piece.packing and piece.packing.mixing):
            families.setdefault(piece.sources, []).append(piece)
    chosen: set[int] = set()
    held: set[int] = set()
    for sources, family in sorted(families.items(), key=lambda item: -len(set(item[0]))):
        size = sum(layouts[key].bytes for key in sources)
        for group in (*([piece] for piece in family), family):
            if not held.issuperset(sources) and covers((x.packing for x in group), size):
                chosen.update(map(id, group))
                held.update(sources)
    return [piece for piece in pieces if id(piece) in chosen]


def _mapped(program: Program, change: Callable[[Operation], Operation]) -> Program:
    operations = []
    for op in program.operations:
        if isinstance(op, Cond):
            if_true, if_false = (_mapped(branch, change) for branch in op.branches)
            op = replace(op, branches=(if_true, if_false))
        operations.append(change(op))
    return replace(program, operations=tuple(operations))
