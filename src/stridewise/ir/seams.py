"""Seams: the points along a loop where a map changes from one formula to another.

A concatenation, a write to a slice, a roll and a pad are each one expression that tests its
position. Between two seams, ranges settle every test, which leaves plain accesses.

A test is given by its margin, an index that is nonnegative where the test holds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Set

from stridewise import coords
from stridewise.coords import Index, Var, at_most, atoms, ceil_div, maximum, minimum, stride
from stridewise.coords.expr import Div, Min, Mod, linear_in
from stridewise.coords.loops import estimate, loop_variables
from stridewise.ir.nests import Load, Nest
from stridewise.ir.scalar import Apply, Node, Op, as_index, substitute, walk
from stridewise.ir.stages import Inside, find, is_map

_MOST_WRAPS = 2
"""An index that wraps around more often than this is periodic, and has no seams."""


def choices(value: Node) -> list[Index]:
    """The margins of the comparisons between positions, by which `value` chooses among parts."""
    margins = []
    for node in find(Apply, value):
        if node.op in (Op.LT, Op.LE):
            a, b = map(as_index, node.operands)
            if a is not None and b is not None and loop_variables(b - a):
                margins.append(b - a - (node.op is Op.LT))
    return margins


def edges(value: Node) -> Iterator[Index]:
    """The margins at which a read in `value` leaves its tensor, is clamped or wraps around."""
    for node in walk(value):
        for check in node.checks if isinstance(node, Load | Inside) else ():
            yield from (check.value, check.size - 1 - check.value)
        for atom in (atom for index in node.indices for atom in atoms(index)):
            if isinstance(atom, Min):
                yield atom.left - atom.right
            elif isinstance(atom, Div | Mod) and (loop := _loop_of(atom.dividend)):
                first, last = _quotients(atom.dividend, atom.divisor, loop)
                if last - first <= _MOST_WRAPS:
                    yield from (atom.dividend - (i + 1) * atom.divisor for i in range(first, last))


def _quotients(dividend: Index, divisor: Index, loop: Var) -> tuple[int, int]:
    """The least and the greatest quotient, at typical sizes."""
    ends = (coords.substitute(dividend, {loop: end}) for end in (loop.low, loop.high))
    first, last = sorted(estimate(x) // max(estimate(divisor), 1) for x in ends)
    return first, last


def seams(margins: Iterable[Index], loop: Var) -> list[Index]:
    """The positions within `loop` at which the sign of a margin changes, in their likely order."""
    found: dict[Index, None] = {}
    for margin in map(_undivided, margins):
        if _loop_of(margin) is loop and isinstance(slope := stride(margin, loop), int):
            rest = margin - slope * loop
            found[ceil_div(-rest, slope) if slope > 0 else rest // -slope + 1] = None
    inner = (x for x in found if not (at_most(x, loop.low) or at_most(loop.high + 1, x)))
    return sorted(inner, key=estimate)


def is_piecewise(value: Node) -> bool:
    """Whether `value` is a map that chooses among parts, and cuts would settle every choice."""
    margins = choices(value)
    return bool(margins) and is_map(value) and all(_loop_of(_undivided(x)) for x in margins)


def _undivided(margin: Index) -> Index:
    """A margin with the same sign. If `margin` tests only a quotient, it tests the dividend."""
    for atom in (x for x in atoms(margin) if isinstance(x, Div) and isinstance(x.divisor, int)):
        slope, rest = linear_in(margin, atom)
        if isinstance(slope, int) and slope and not loop_variables(rest):
            if slope > 0:
                return atom.dividend - ceil_div(-rest, slope) * atom.divisor
            return (rest // -slope + 1) * atom.divisor - 1 - atom.dividend
    return margin


def _loop_of(margin: Index) -> Var | None:
    """The one loop that `margin` depends on, if it does so by a fixed slope."""
    match [*loop_variables(margin)]:
        case [loop] if isinstance(stride(margin, loop), int):
            return loop
    return None


def pieces(
    nest: Nest, cuts: Callable[[Nest, Var], list[Index]], made: Set[tuple[str, Index]] = frozenset()
) -> Iterator[Nest]:
    """Halve a map until `cuts` finds no seam along any loop, outer loops first.

    A piece's loops have their parts of the old ranges, so they may start late or be empty. A seam
    between dynamic sizes may seem to be there still after its cut, so we note which were `made`.
    """
    for loop in nest.in_stored_order(nest.axes):
        if found := [x for x in cuts(nest, loop) if (loop.name, x) not in made]:
            seam = found[len(found) // 2]
            before = loop.low, minimum(loop.high, seam - 1)
            after = maximum(loop.low, seam), loop.high
            for low, high in (before, after):
                half = _narrowed(nest, loop, Var(loop.name, low, high))
                yield from pieces(half, cuts, made | {(loop.name, seam)})
            return
    yield nest


def _narrowed(nest: Nest, loop: Var, part: Var) -> Nest:
    at = {loop: part.low if part.extent == 1 else part}
    axes = tuple(part if v is loop else v for v in nest.axes)
    return Nest(nest.buffers, axes, coords.substitute(nest.offset, at), substitute(nest.value, at))
