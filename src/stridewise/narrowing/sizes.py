"""Narrowing sizes, positions and flat offsets, which ranges prove or the call checks."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

from stridewise import coords
from stridewise.coords import Index, Symbol, Var, at_most, atoms, bounds, product, variables
from stridewise.coords.expr import Sum, terms
from stridewise.dtypes import i32, i64
from stridewise.errors import NarrowingError, SizeError
from stridewise.ir.builder import Read
from stridewise.ir.program import Assert, Operation, Origin, Program, Structured, View
from stridewise.ir.scalar import Apply, IndexValue, Node, Op, index_value, rewrite, walk
from stridewise.narrowing.bodies import closed, outputs, picked
from stridewise.narrowing.limbs import GREATEST
from stridewise.narrowing.rewriter import Rewriter
from stridewise.runtime.report import Action, NarrowingReport
from stridewise.support.debug_hooks import compiler_pass

_SLACK = 1 << 16
"""An index is checked as a size if it is at most twice the sum of all sizes and this slack."""


@compiler_pass
def narrow_sizes(
    program: Program, settled: frozenset[Var]
) -> tuple[Program, dict[Index, str], list[NarrowingReport]]:
    """Narrow sizes, and give the conditions on the `settled` symbols, known when a call starts."""
    sizes = _Sizes(program, settled)
    narrowed = sizes.run()
    return narrowed, sizes.conditions(), sizes.entries()


def _magnitude(index: Index) -> Index:
    """A bound on the absolute value of `index`, in symbols only."""
    if isinstance(index, int):
        return abs(index)
    if all(isinstance(v, Symbol) for v in index.variables):
        return coords.maximum(index, -index)
    match index:
        case Var(_, low, high):
            return coords.maximum(_magnitude(low), _magnitude(high))
        case Sum():
            return sum(abs(c) * product(map(_magnitude, m)) for m, c in terms(index).items())
    return coords.maximum(*map(_magnitude, index.operands))


def _steps(index: Index) -> list[Index]:
    """Bounds on the values that must fit 32 bits for `index` to be right. Sums may wrap."""
    inner = (x for atom in atoms(index) if not isinstance(atom, Var) for x in atom.operands)
    return [_magnitude(x) for x in (index, *inner)]


def _counts(op: Operation) -> Iterator[Index]:
    """The numbers of elements and of steps that `op` must be able to count."""
    shapes = [x.shape for x in (*op.operands, *op.results)]
    if isinstance(op, View):
        shapes += (step.upper for step in op.chain.maps)
    if isinstance(op, Structured):
        shapes.append(tuple(loop.extent for loop in op.reduced))
    if isinstance(op, Assert):
        yield from (_magnitude(end) for end in (op.low, op.high) if not isinstance(end, int))
    for shape in shapes:
        yield from (product(shape), *shape)


class _Sizes(Rewriter):
    def __init__(self, program: Program, settled: frozenset[Var]) -> None:
        super().__init__(program)
        self._settled = settled
        self._needs: dict[Index, Origin] = {}
        sizes = {count for op in program.operations for count in _counts(op)}
        self._everything = sum(size for size in sizes if not isinstance(size, int)) + _SLACK

    def affects(self, op: Operation) -> bool:
        return True

    def rewrite(self, op: Operation) -> None:
        for count in _counts(op):
            self._need(count)
        nodes = walk(*op.body) if isinstance(op, Structured) else ()
        if isinstance(op, Structured) and any(map(_is_wide_index, nodes)):
            narrow = functools.partial(self._narrowed, op.loops)
            made = [x._replace(body=rewrite(x.body, narrow)) for x in outputs(op)]
            op = closed(op.loops, op.reduced, made)
        self.add(op)

    def _need(self, size: Index) -> None:
        """Require that `size` fits an i32, by a proof, a condition on the call or an assertion."""
        if size in self._needs:
            return
        self._needs[size] = self.origin
        least, most = bounds(size)
        if least > GREATEST:
            raise NarrowingError(
                f"{self.origin or 'An op'} counts {least} elements, more than 32 bits can. Make "
                'the tensor smaller, or use narrow=sw.Narrow(sizes="keep") on a 64-bit target.'
            )
        if most > GREATEST and not variables(size) <= self._settled:
            message = f"A size in {self.origin} does not fit 32 bits"
            with self.on_host():
                value = self.generate((), lambda _: index_value(size))
                self.add(Assert((value,), (), -GREATEST, GREATEST + 1, message, SizeError))

    def _narrowed(self, loops: tuple[Var, ...], node: Node) -> Node | None:
        if isinstance(node, Read):  # A position that stays an index is no gather.
            return picked(node.tensor, [*map(_unextended, node.at)])
        return self._value(node.indices[0], loops) if _is_wide_index(node) else None

    def _value(self, index: Index, loops: tuple[Var, ...]) -> Node:
        """`index` as an i64 made from i32 indices. If it may exceed them, it is i64 arithmetic."""
        if isinstance(index, int):
            return index_value(index)
        steps = _steps(index)
        if all(bounds(x)[1] <= GREATEST or at_most(x, 2 * self._everything) for x in steps):
            for step in steps:
                self._need(step)
            return index_value(index, i32).to(i64)
        if not isinstance(index, Sum):
            return self.hoisted(index_value(index), loops)
        total = index_value(0)
        for monomial, factor in terms(index).items():
            factors = (self._value(atom, loops) for atom in monomial)
            total += functools.reduce(Node.__mul__, factors, index_value(factor))
        return total

    def conditions(self) -> dict[Index, str]:
        return {
            GREATEST - size: f"{size}, a size in {self._needs[size] or 'an op'}, fits 32 bits"
            for size in _greatest(x for x in self._needs if variables(x) <= self._settled)
        }

    def entries(self) -> list[NarrowingReport]:
        def entry(size: Index, action: Action, note: str) -> NarrowingReport:
            held = 0, min(max(bounds(size)[1], 0), GREATEST)
            return NarrowingReport(
                f"size {size}", "sizes", action, held, note, *self._needs[size][:2]
            )

        if checked := _greatest(self._needs):
            return [entry(x, "guarded", "checked at the call") for x in checked]
        largest = sorted(self._needs, key=lambda size: bounds(size)[1])[-1:]
        return [entry(x, "proved", "the largest size") for x in largest]


def _unextended(position: Node) -> Node:
    match position:
        case Apply(_, Op.CAST, (IndexValue() as index,)):
            return index
    return position


def _is_wide_index(node: Node) -> bool:
    return isinstance(node, IndexValue) and node.dtype == i64


def _greatest(sizes: Iterable[Index]) -> list[Index]:
    """The sizes that may not fit an i32, without any that another of them bounds."""
    kept: list[Index] = []
    for size in sizes:
        if bounds(size)[1] > GREATEST and not any(at_most(size, x) for x in kept):
            kept = [*(x for x in kept if not at_most(x, size)), size]
    return kept
