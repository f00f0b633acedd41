"""Recognising matrix products by their structure, whatever op they came from."""

from __future__ import annotations

from dataclasses import dataclass, replace

from stridewise.coords import Var
from stridewise.coords.loops import trip_count
from stridewise.ir.nests import Load
from stridewise.ir.scalar import Apply, Node, Op, walk
from stridewise.ir.stages import Aggregate, Element, Reduce, Stage, Weight, find, outermost
from stridewise.passes.stages.routes import Route

_MIN_REUSE = 4
"""How many rows or columns must share an operand for a register tile to pay."""
_SHORT_SUM, _LONG_SUM = 8, 1024


@dataclass(frozen=True)
class Contraction:
    """A sum of `left * right`, with the stage's axes sorted by which factors vary along them.

    Kernels broadcast `left` and hold `right` in vectors, so weights go on the right.
    """

    total: Reduce
    left: Node
    right: Node
    batch: tuple[Var, ...]
    m_axes: tuple[Var, ...]
    """The result's rows, along which only `left` varies."""
    n_axes: tuple[Var, ...]
    """The result's columns, along which only `right` varies."""
    k_axes: tuple[Var, ...]
    """The axes that are summed over."""
    groups: Reduce | None = None
    """A float sum around an integer `total`, whose term applies the scales of each group of K."""
    route: Route | None = None
    """How each row chooses its matrix, once the contraction has been `opened`."""

    @property
    def group_axes(self) -> tuple[Var, ...]:
        return self.groups.axes if self.groups else ()

    @property
    def outermost_sum(self) -> Reduce:
        return self.groups or self.total

    def transposed(self) -> Contraction:
        return replace(
            self, left=self.right, right=self.left, m_axes=self.n_axes, n_axes=self.m_axes
        )

    def opened(self) -> Contraction:
        """If each row looks up its matrix, the product of all rows with any one of the matrices."""
        if not (route := Route.of(self.right, self.k_axes)):
            return self
        right = route.opened(self.right)
        columns = tuple(v for v in self.n_axes if v in right.variables)
        rows = tuple(v for v in (*self.batch, *self.n_axes, *self.m_axes) if v not in columns)
        is_mixed = right.variables.intersection(rows) | route.position.variables.intersection(
            columns
        )
        if is_mixed or not columns:
            return self
        total, groups = route.opened(self.total), self.groups and route.opened(self.groups)
        return Contraction(total, self.left, right, (), rows, columns, self.k_axes, groups, route)


def sole_reduction(node: Node) -> Reduce | None:
    """The reduction in `node`, if that is its only aggregate and is not inside a lookup."""
    totals: list[Reduce] = list(outermost(Reduce, node))
    return totals[0] if len(totals) == 1 == len(find(Aggregate, node)) else None


def factors(node: Node) -> tuple[Node, ...] | None:
    """The two factors, if `node` is a sum of products with no other loop in it."""
    match node:
        case Reduce(_, _, Op.ADD, Apply(_, Op.MUL, pair)) if not find(Aggregate, *pair):
            return pair
    return None


def is_constant(node: Node) -> bool:
    return all(
        isinstance(read.tensor, Weight) if isinstance(read, Element) else read.buffer.is_constant
        for read in walk(node)
        if isinstance(read, Element | Load)
    )


def find_contraction(stage: Stage) -> Contraction | None:
    """The matrix product in a stage with split axes. The rest of the stage is its epilogue."""
    groups = _sum_of_groups(stage.value)
    total = sole_reduction(groups.term if groups else stage.value)
    if not total or not (pair := factors(total)) or not total.variables.issuperset(stage.axes):
        return None

    def own_axes(factor: Node, other: Node) -> tuple[Var, ...]:
        return tuple(v for v in stage.axes if v in factor.variables - other.variables)

    def merit(right: Node, left: Node) -> tuple[int, bool, bool]:
        reuse = min(trip_count(own_axes(right, left)), _MIN_REUSE)
        return reuse, is_constant(right), Route.of(right, total.axes) is not None

    left, right = pair if merit(pair[1], pair[0]) >= merit(*pair) else reversed(pair)
    rows, columns = own_axes(left, right), own_axes(right, left)
    batch = tuple(v for v in stage.axes if v not in rows + columns)
    found = Contraction(total, left, right, batch, rows, columns, total.axes, groups)
    # A few weights to each batch item, as in a depthwise convolution, leave nothing to reuse.
    k = trip_count(total.axes)
    is_window = len(total.axes) > 1 and not (is_constant(right) and k >= _LONG_SUM)
    is_depthwise = is_constant(left) or is_window or k < _SHORT_SUM
    if batch and trip_count(rows) < _MIN_REUSE and is_depthwise and not found.opened().route:
        return None
    return found if columns else None


def _sum_of_groups(node: Node) -> Reduce | None:
    """The outer of the two sums in `node`, if it scales an integer one that varies with it."""
    match find(Aggregate, node):
        case [Reduce() as inner, Reduce(dtype, axes, Op.ADD) as outer]:
            is_scaled = (
                inner.dtype.is_integer and dtype.is_float and outer in outermost(Reduce, node)
            )
            return outer if is_scaled and inner.variables.issuperset(axes) else None
    return None
