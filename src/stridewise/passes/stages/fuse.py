"""Fusion: which stages are substituted into their readers, and which are kept in memory.

Substituting is always legal. These rules only decide where it pays.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter, defaultdict
from dataclasses import replace

from stridewise.coords import Var
from stridewise.coords.loops import estimate, loop_variables, trip_count
from stridewise.dtypes import FLOAT8_FORMATS, bf16
from stridewise.ir.program import Value
from stridewise.ir.quantized import is_dequantize, simplify_dequantize
from stridewise.ir.scalar import Apply, Node, Op, rewrite, walk
from stridewise.ir.seams import choices, is_piecewise
from stridewise.ir.stages import (
    Aggregate,
    Element,
    Graph,
    Lookup,
    Ordered,
    Rounded,
    Stage,
    find,
    outermost,
)
from stridewise.passes.stages.axes import is_too_complex, split_axes
from stridewise.passes.stages.contraction import Contraction, find_contraction
from stridewise.support.debug_hooks import compiler_pass

_FEW_NODES, _MOST_NODES = 16, 300
_CHEAP_OPS = {
    *(Op.NEG, Op.ABS, Op.ADD, Op.SUB, Op.MUL, Op.FMA, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR),
    *(Op.SHL, Op.SHR, Op.EQ, Op.NE, Op.LT, Op.LE, Op.SELECT, Op.CAST, Op.BITCAST),
    Op.DEQUANTIZE,
}
_MOST_CHEAP_OPS = 8
_MOST_CHOICES = 4
_MOST_ROW_PASSES = 3
_MOST_TRAFFIC_GROWTH = 1.25
_MIN_PARALLEL_ROWS, _LONG_ROW = 4, 1 << 16


def inlined(consumer: Stage, producer: Stage) -> Stage:
    def expand(node: Node) -> Node | None:
        is_read = isinstance(node, Element) and node.tensor is producer.tensor
        return producer.element(node.indices) if is_read else None

    origins = tuple(dict.fromkeys(producer.origins + consumer.origins))
    return replace(consumer, value=rewrite(consumer.value, expand), origins=origins)


class Dataflow:
    """A graph being edited: its stages by tensor, and who reads each."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._contractions: dict[Stage, Contraction | None] = {}
        self.stages = {stage.tensor: stage for stage in graph.stages}
        self.readers: defaultdict[Value, dict[Value, None]] = defaultdict(dict)
        for stage in graph.stages:
            for tensor in stage.reads:
                self.readers[tensor][stage.tensor] = None

    def update(self, stage: Stage) -> None:
        """Replace a stage, and drop those that nothing reads any more."""
        old = self.stages[stage.tensor].reads
        self.stages[stage.tensor] = stage
        for tensor in stage.reads:
            self.readers[tensor][stage.tensor] = None
        dropped = [(tensor, stage.tensor) for tensor in set(old) - set(stage.reads)]
        for tensor, reader in dropped:
            del self.readers[tensor][reader]
            if tensor in self.stages and not self.readers[tensor]:
                dropped += [(source, tensor) for source in self.stages.pop(tensor).reads]

    def inline_everywhere(self, producer: Stage) -> None:
        """Substitute `producer` into all its readers, or into none if one would grow too large."""
        readers = [self.stages[reader] for reader in self.readers[producer.tensor]]
        fused = [inlined(reader, producer) for reader in readers]
        if all(_is_manageable(x, producer, reader) for x, reader in zip(fused, readers)):
            for stage in fused:
                self.update(stage)

    def private_producer(self, tensor: Value) -> Stage | None:
        """The stage that makes `tensor`, if it has one reader and can be substituted."""
        stage = self.stages.get(tensor)
        is_private = stage and len(self.readers[tensor]) == 1
        return stage if stage and is_private and not isinstance(stage.value, Ordered) else None

    def contraction(self, stage: Stage) -> Contraction | None:
        if stage not in self._contractions:
            self._contractions[stage] = find_contraction(split_axes(stage))
        return self._contractions[stage]

    def graph(self) -> Graph:
        return self._graph.with_stages(self.stages.values())


@compiler_pass
def fuse_dequantize(graph: Graph) -> Graph:
    """Move each dequantization into all its readers, so that no wide copy is made.

    This runs first, so that the other rules see a contraction's operands as they are stored.
    """
    flow = Dataflow(graph)
    for tensor in list(flow.stages):
        if tensor in flow.stages and is_dequantize((producer := flow.stages[tensor]).value):
            flow.inline_everywhere(producer)
    return graph.with_stages(
        replace(stage, value=rewrite(stage.value, simplify_dequantize))
        for stage in flow.stages.values()
    )


@compiler_pass
def fuse_epilogues(graph: Graph) -> Graph:
    """Let each stage absorb the producers that only it reads, once for each of its elements.

    This runs early, so that an activation joins the contraction before it and not the one after.
    """
    flow = Dataflow(graph)
    for tensor in list(flow.stages):
        while tensor in flow.stages and (fused := _absorb(flow, flow.stages[tensor])):
            flow.update(fused)
    return flow.graph()


def _absorb(flow: Dataflow, consumer: Stage) -> Stage | None:
    accesses = Counter(read.tensor for read in find(Element, consumer.value))
    for read in outermost(Element, consumer.value):
        producer = flow.private_producer(read.tensor)
        if not producer or accesses[read.tensor] > 1 or read.checks:
            continue
        if _size(producer) + _size(consumer) > _MOST_NODES:
            continue
        would_repeat = trip_count(consumer.axes) > trip_count(producer.axes)
        if would_repeat or _is_also_looped_over(consumer, read):
            continue
        has_loops = bool(find(Aggregate, producer.value))
        if has_loops and (flow.contraction(consumer) or isinstance(consumer.value, Ordered)):
            continue
        fused = inlined(_in_axes_of(producer, consumer, read), producer)
        if not _is_manageable(fused, producer, consumer):
            continue
        if not flow.contraction(producer) or _tiles_well(fused):
            return fused
    return None


def _in_axes_of(producer: Stage, consumer: Stage, read: Element) -> Stage:
    """`consumer` in the producer's axes if it is the smaller, so that less has to be rebuilt."""
    is_aligned = read.at == consumer.at and producer.tensor.shape == consumer.tensor.shape
    if is_aligned and _size(producer) > max(_size(consumer), _FEW_NODES):
        return consumer.reindexed(dict(zip(consumer.axes, producer.axes)))
    return consumer


def _is_also_looped_over(consumer: Stage, read: Element) -> bool:
    return any(read in walk(node) for node in outermost((Aggregate, Lookup), consumer.value))


def _tiles_well(stage: Stage) -> bool:
    """Whether `stage` is still a contraction, with no dimension that mixes M and N."""
    split = split_axes(stage)
    contraction = find_contraction(split)
    if contraction is None:
        return False
    m, n = contraction.m_axes, contraction.n_axes
    return all(x.isdisjoint(m) or x.isdisjoint(n) for x in map(loop_variables, split.at))


@compiler_pass
def fuse_producers(graph: Graph) -> Graph:
    """Recompute maps inside their readers, and move reductions into the rows that use them."""
    flow = Dataflow(graph)
    # Contractions come last, so that a norm or a softmax is complete before it is offered to one.
    for into_contractions, tensor in itertools.product((False, True), reversed(list(flow.stages))):
        producer = flow.stages.get(tensor)
        if not producer or isinstance(producer.value, Ordered) or flow.contraction(producer):
            continue
        readers = [flow.stages[reader] for reader in flow.readers[tensor]]
        contractions = map(flow.contraction, readers)
        if not into_contractions and any(_is_a_factor(x, tensor) for x in contractions):
            continue
        rule = _joins_rows if find(Aggregate, producer.value) else _is_worth_recomputing
        if readers and rule(flow, producer, readers):
            flow.inline_everywhere(producer)
    return flow.graph()


@compiler_pass
def fuse_pieces(graph: Graph, however_large: bool = False) -> Graph:
    """Join nested concatenations and writes to slices, so that each part is stored only once.

    A large result suits only a target that cuts it at its seams again, and is not fused further.
    """
    piecewise = {x.tensor: None for x in graph.stages if is_piecewise(x.value)}
    if len(piecewise) < 2:
        return graph
    flow = Dataflow(graph)
    for tensor in piecewise:
        consumer = flow.stages[tensor]
        reads = [x for x in find(Element, consumer.value) if x.tensor in piecewise]
        accesses = Counter(read.tensor for read in reads)
        cut = frozenset[Var]().union(*map(loop_variables, choices(consumer.value)))
        for read in reads:
            is_read_once = accesses[read.tensor] == 1 and cut | read.variables >= {*consumer.axes}
            if is_read_once and (producer := flow.private_producer(read.tensor)):
                fused = inlined(flow.stages[tensor], producer)
                fits = however_large or _size(fused) <= _MOST_NODES // 3
                if fits and is_piecewise(fused.value) and not is_too_complex(fused):
                    flow.update(fused)
    return flow.graph()


def _joins_rows(flow: Dataflow, producer: Stage, readers: list[Stage]) -> bool:
    """Whether the one reader can compute `producer` once for each row, in its outer loops."""
    consumer, *others = readers
    is_ordered = isinstance(consumer.value, Ordered) and not isinstance(consumer.value, Rounded)
    if others or flow.contraction(consumer) or is_ordered:
        return False
    consumer = split_axes(consumer)  # A group of channels is a row too.
    read, *more = (x for x in find(Element, consumer.value) if x.tensor is producer.tensor)
    rows = frozenset().union(*map(loop_variables, read.at))
    if more or not rows <= set(consumer.axes) or trip_count(rows) > trip_count(producer.axes):
        return False
    if trip_count(rows) < _MIN_PARALLEL_ROWS and trip_count(consumer.axes) > _LONG_ROW:
        return False  # Rows are divided among threads, and there would be too few.
    taken = (node.variables & set(consumer.axes) for node in find(Aggregate, consumer.value))
    return all(rows <= other or other <= rows for other in taken)


def _is_worth_recomputing(flow: Dataflow, producer: Stage, readers: list[Stage]) -> bool:
    counts = [_evaluations(reader, producer.tensor) for reader in readers]
    repeats = sum(counts) / max(trip_count(producer.axes), 1)
    is_packed = any(_is_a_factor(flow.contraction(reader), producer.tensor) for reader in readers)
    if (
        is_packed
        and producer.tensor.dtype in (bf16, *FLOAT8_FORMATS)
        and find(Apply, producer.value)
    ):
        return False  # Rounding is costly, and a contraction packs each factor several times.
    if is_packed and (len(readers) > 1 or repeats > 2 or find(Lookup, producer.value)):
        return False  # A contraction reads plain memory in place, but must pack anything else.
    if repeats <= 1:
        return True
    if len(readers) == 1 and repeats <= _MOST_ROW_PASSES and _has_row_passes(readers[0]):
        return True  # The row stays in cache between the passes.
    if find(Lookup, producer.value) and any(_gathers(reader, producer) for reader in readers):
        return False  # A resize goes one dimension at a time, so that its taps do not multiply.
    ops = [node.op for node in find(Apply, producer.value)]
    is_cheap = len(ops) <= _MOST_CHEAP_OPS and _CHEAP_OPS.issuperset(ops)
    traffic = sum(_bytes(read.tensor) for read in find(Element, producer.value))
    if traffic <= _bytes(producer.tensor) / 2:
        return is_cheap  # A mask, for one, may be far larger than what it is made from.
    is_affordable = len(ops) * (repeats - 1) <= 2 * _MOST_CHEAP_OPS
    return is_cheap and is_affordable and traffic <= _MOST_TRAFFIC_GROWTH * _bytes(producer.tensor)


def _gathers(reader: Stage, producer: Stage) -> bool:
    reads = (x for lookup in find(Lookup, reader.value) for x in find(Element, lookup.body))
    return any(read.tensor is producer.tensor for read in reads)


def _has_row_passes(stage: Stage) -> bool:
    return any(not node.variables >= set(stage.axes) for node in find(Aggregate, stage.value))


def _is_a_factor(contraction: Contraction | None, tensor: Value) -> bool:
    reads = find(Element, contraction.total) if contraction else []
    return any(read.tensor is tensor for read in reads)


def _evaluations(stage: Stage, tensor: Value) -> int:
    """How many elements of `tensor` the stage's kernel would compute if it were substituted."""
    stage = split_axes(stage)
    contraction = find_contraction(stage)

    @functools.cache  # Lookups whose positions are lookups share most of their nodes.
    def count(root: Node, loops: frozenset[Var]) -> int:
        total = 0
        for node in outermost((Element, Aggregate, Lookup), root):
            if contraction and node is contraction.total:  # Each factor is packed once.
                total += sum(count(x, x.variables) for x in (contraction.left, contraction.right))
            elif isinstance(node, Element):
                total += trip_count(loops) if node.tensor is tensor else 0
            else:
                inner = node.variables.union(node.axes) if isinstance(node, Aggregate) else loops
                total += sum(count(child, inner) for child in node.children)
        return total

    return count(stage.value, frozenset(stage.axes))


def _bytes(tensor: Value) -> int:
    return estimate(tensor.size) * tensor.dtype.itemsize


def _is_manageable(fused: Stage, *sides: Stage) -> bool:
    if _size(fused) > _MOST_NODES or is_too_complex(fused):
        return False
    # A concatenation that can no longer be cut at its seams tries every part for every element.
    has_many_parts = len(choices(fused.value)) > _MOST_CHOICES
    return not has_many_parts or _can_be_cut(fused) or not any(map(_can_be_cut, sides))


def _can_be_cut(stage: Stage) -> bool:
    return is_piecewise(stage.value) or is_piecewise(split_axes(stage).value)


def _size(stage: Stage) -> int:
    return sum(1 for _ in walk(stage.value))
