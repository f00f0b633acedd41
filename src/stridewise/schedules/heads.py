"""An attention nest in the terms that its schedules want, on any target."""

from __future__ import annotations

import math
from collections.abc import Mapping

from stridewise import coords
from stridewise.coords import Index, Var, maximum, minimum
from stridewise.coords.loops import estimate
from stridewise.dtypes import f32
from stridewise.ir.nests import Buffer, Load, Nest, load
from stridewise.ir.scalar import Apply, Const, IndexValue, Node, Op, select, substitute
from stridewise.ir.stages import Attend, find
from stridewise.kernel.builder import KernelBuilder
from stridewise.passes.stages.attention import AttentionAxes, score_product
from stridewise.schedules.operands import memory_order


class Heads:
    """Has one variable each for the query, the key, the K of a score and the feature of a value."""

    def __init__(self, b: KernelBuilder, nest: Nest) -> None:
        self.nest = nest
        (self.attend,) = find(Attend, nest.value)
        found = score_product(self.attend)
        assert found, "attention is only fused around a contraction"
        dot, query, key = found

        def longest(axes: list[Var]) -> Var:
            return max(axes, key=lambda v: estimate(v.extent), default=None) or b.placeholder(1)

        _, queries, features = AttentionAxes.of(nest.axes, self.attend)
        self.row, self.feature = longest(queries), longest(features)
        outer = nest.in_stored_order(v for v in nest.axes if v not in (self.row, self.feature))
        self.heads = [v for v in outer if v not in queries]
        self.repeats = [v for v in outer if v in queries]  # Query heads that share keys.
        self.position, keys = b.merged(self.attend.axes)
        self.head_dim, head_dims = b.merged(memory_order(query, dot.axes))
        self.query, self.key, self.value = (
            substitute(x, keys | head_dims) for x in (query, key, self.attend.value)
        )
        self.dot = load(Buffer("dot", f32), 0)  # Stands for the contraction within `score`.
        self.score = substitute(substitute(self.attend.score, {dot: self.dot}), keys)

    def __str__(self) -> str:
        return " x ".join(str(v.extent) for v in (self.row, self.position, self.head_dim))

    @property
    def sees_no_key_past_its_row(self) -> bool:
        """Whether a causal mask leaves few queries only as few keys, however many there are."""
        limit = last_visible_key(self.score, self.row, self.position)
        return limit is not None and coords.at_most(limit, self.row)

    def statistics(self, at: Mapping[Var, Index]) -> tuple[Index, Index]:
        """The offsets in the result at which a part's row has its peak and its total."""
        peak = coords.substitute(self.nest.offset, {**at, self.feature: self.feature.extent})
        return peak, peak + 1

    def visible_keys(self, at: Mapping[Var, Index], last_row: Index) -> Index:
        """How many keys the rows up to `last_row` can see: fewer than all under a causal mask."""
        if (limit := last_visible_key(self.score, self.row, self.position)) is None:
            return self.position.extent
        seen = coords.substitute(limit, {**at, self.row: last_row}) + 1
        return minimum(maximum(seen, 1), self.position.extent)

    def added_mask(self) -> Node | None:
        """Whether a key is visible, if a score is -inf otherwise, as long as its sum is finite."""
        match self.score:
            case Apply(_, Op.ADD, (scaled, Apply(_, Op.SELECT, (shown, _, Const() as hidden)))):
                match scaled:
                    case Apply(_, Op.MUL, (unscaled, Const() as factor)) if abs(factor.value) <= 1:
                        scaled = unscaled
                is_mask = hidden.value == -math.inf and self.dot not in find(Load, shown)
                if is_mask and scaled is self.dot and self.position in shown.variables:
                    return shown
        return None


def last_visible_key(score: Node, row: Var, position: Var) -> Index | None:
    """The last key that a row sees, if `score` applies a causal mask."""
    match score:
        case Apply(
            _,
            Op.SELECT,
            (Apply(_, Op.LE, (IndexValue(_, key), IndexValue(_, limit))), _, Const() as hidden),
        ):
            is_mask = key is position and hidden.value == -math.inf
            grows = coords.stride(limit, row) == 1
            if is_mask and grows and position not in coords.variables(limit):
                return limit
    return None


def greater(a: Node, b: Node) -> Node:
    """The maximum of two scores. It may miss a NaN, which then shows through `exp`."""
    return select(a > b, a, b)
