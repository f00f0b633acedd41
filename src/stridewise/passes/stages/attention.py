"""Finding matmul, softmax, matmul, and making them one stage with no score matrix in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from stridewise.coords import Check, Var, product, unproved
from stridewise.coords.loops import extents
from stridewise.dtypes import f32, f64
from stridewise.ir.program import Origin
from stridewise.ir.scalar import Apply, Const, Node, Op, select, substitute
from stridewise.ir.stages import (
    Attend,
    Element,
    Graph,
    Lookup,
    Reduce,
    Stage,
    find,
    inside,
    outermost,
)
from stridewise.passes.stages.contraction import factors, sole_reduction
from stridewise.passes.stages.fuse import Dataflow, inlined
from stridewise.support.debug_hooks import compiler_pass


@compiler_pass
def fuse_attention(graph: Graph, may_round: Callable[[Origin], bool] = lambda _: False) -> Graph:
    flow = Dataflow(graph)
    for tensor in list(flow.stages):
        if tensor in flow.stages and (fused := _as_attention(flow, flow.stages[tensor], may_round)):
            flow.update(fused)
    return flow.graph()


def score_product(attend: Attend) -> tuple[Reduce, Node, Node] | None:
    """The one sum in the score, with its query and its key."""
    if (total := sole_reduction(attend.score)) and (pair := factors(total)):
        for query, key in (pair, pair[::-1]):
            if query.variables.isdisjoint(attend.axes):
                return total, query, key
    return None


class AttentionAxes(NamedTuple):
    """The axes around an `Attend`, by their roles."""

    heads: list[Var]
    queries: list[Var]
    """Those along which the keys and the values stay the same."""
    features: list[Var]
    """Those along which only the values vary."""

    @staticmethod
    def of(axes: Iterable[Var], attend: Attend) -> AttentionAxes:
        found = score_product(attend)
        assert found, "attention is only fused around a contraction"
        features = attend.value.variables - attend.score.variables
        heads = {*found[2].variables, *attend.value.variables, *attend.indices}
        roles = AttentionAxes([], [], [])
        for v in axes:
            role = roles.features if v in features else roles.heads if v in heads else roles.queries
            role.append(v)
        return roles


def _as_attention(
    flow: Dataflow, stage: Stage, may_round: Callable[[Origin], bool]
) -> Stage | None:
    if not (total := sole_reduction(stage.value)) or total.dtype != f32:
        return None
    pair = factors(total) or ()
    for weights, value in zip(pair, pair[::-1]):
        if not isinstance(weights, Element) or weights.checks:
            continue
        softmax = flow.private_producer(weights.tensor)
        if not softmax or not (found := _softmax_of(softmax.element(weights.at), total.axes)):
            continue
        score, masked_is_zero = found
        rounds = all(map(may_round, softmax.origins))
        attend = Attend(total.dtype, total.axes, score, value, masked_is_zero, rounds)
        # With no keys the result is an empty sum, which is zero, where `Attend` would give NaN.
        has_keys = unproved([] if masked_is_zero else [Check(0, product(extents(total.axes)))])
        value = substitute(stage.value, {total: select(inside(has_keys), attend, 0)})
        fused = replace(stage, value=value, origins=softmax.origins + stage.origins)
        for read in find(Element, score):
            if (scores := flow.private_producer(read.tensor)) and find(Reduce, scores.value):
                candidate = inlined(fused, scores)
                if all(map(score_product, outermost(Attend, candidate.value))):
                    outside = substitute(stage.value, {total: Const(f32, 0)}), attend.value
                    if all(x.tensor is not read.tensor for x in find(Element, *outside)):
                        return _with_gathers(flow, candidate)
    return None


def _with_gathers(flow: Dataflow, stage: Stage) -> Stage:
    """`stage` reading its keys and values through the table that they are gathered by, if any."""
    for attend in find(Attend, stage.value):
        _, _, key = score_product(attend) or (None, None, None)
        for read in (x for x in (key, attend.value) if isinstance(x, Element) and not x.checks):
            producer = flow.private_producer(read.tensor)
            match producer and producer.element(read.at):
                case Lookup(_, _, position, Element()) if position.variables & set(attend.axes):
                    assert producer
                    stage = inlined(stage, producer)
    return stage


def _softmax_of(node: Node, keys: tuple[Var, ...]) -> tuple[Node, bool] | None:
    """If `node` is a softmax over `keys`: its argument, and whether a masked row gives zeros."""
    guard: Node | None = None
    match node:
        case Apply(_, Op.SELECT, (guard, Const(bits=0), rest)):
            node = rest
    match node:
        case Apply(_, Op.DIV, (Apply(_, Op.EXP, (Apply(_, Op.SUB, (x, peak)),)) as term, total)):
            is_softmax = _reduces(peak, Op.MAX, x, keys) and _reduces(total, Op.ADD, term, keys)
            if is_softmax and (guard is None or _finds_masked_rows(guard, x, peak, keys)):
                return x, guard is not None
    return None


def _finds_masked_rows(guard: Node, x: Node, peak: Node, keys: tuple[Var, ...]) -> bool:
    """Whether `guard` is that all of `x` is -inf. torch-mlir asks each element, in f64."""
    each = (x.to(dtype).eq(-math.inf) for dtype in (x.dtype, f64))
    return guard is peak.eq(-math.inf) or any(_reduces(guard, Op.AND, term, keys) for term in each)


def _reduces(node: Node, combiner: Op, term: Node, axes: tuple[Var, ...]) -> bool:
    """Whether `node` is `term` combined over `axes`, up to the names of its loops."""
    return (
        isinstance(node, Reduce)
        and node.combiner is combiner
        and extents(node.axes) == extents(axes)
        and node.variables.isdisjoint(axes)
        and substitute(node.term, dict(zip(node.axes, axes))) is term
    )
