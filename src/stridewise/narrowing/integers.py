"""Narrowing 64-bit integer tensors: to one i32 where ranges allow, and else to two."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace

from stridewise.coords import MAX_SIZE, Chain, Index, bounds, dims, product
from stridewise.dtypes import DType, boolean, i32, i64
from stridewise.ir.program import (
    Assert,
    Operation,
    Program,
    Scan,
    Scatter,
    Sort,
    Structured,
    Value,
    View,
    sources,
)
from stridewise.ir.ranges import Range
from stridewise.ir.scalar import Node, Op, apply, const, identity, index_value, select, walk
from stridewise.ir.stages import Carried
from stridewise.narrowing import aggregates
from stridewise.narrowing.aggregates import Aggregation, Pair
from stridewise.narrowing.analysis import Analysis
from stridewise.narrowing.bodies import Output, closed, element, opened, outputs, picked, tabulated
from stridewise.narrowing.expressions import (
    INNER,
    WIDE,
    WORD,
    Context,
    Forms,
    Integer,
    Translator,
    saturated,
)
from stridewise.narrowing.guards import assumptions, find_guards
from stridewise.narrowing.limbs import GREATEST, Limbs
from stridewise.narrowing.policies import Narrow
from stridewise.narrowing.rewriter import Rewriter, is_cheap
from stridewise.runtime.report import Action, Case, NarrowingReport
from stridewise.support.debug_hooks import compiler_pass

_LEAST_DIGIT_BITS = 8
"""A sum that would need smaller digits than this is quicker done in order, with a carry."""
_EXTREMA = (Op.MIN, Op.MAX)
_CASE: Case = "int_tensors"


@compiler_pass
def narrow_integers(
    program: Program, policy: Narrow, given: Mapping[Value, Range]
) -> tuple[Program, list[NarrowingReport]]:
    """Narrow the integer tensors. `given` has the ranges of inputs that are checked elsewhere."""
    most = MAX_SIZE if policy.sizes == "keep" else GREATEST
    guards = find_guards(program, Analysis(program, given, most))
    analysis = Analysis(program, assumptions(program, guards, given), most)
    exact = _Integers(program, analysis, guards, is_forced=False)
    narrowed = exact.run()
    entries = exact.report(narrowed)
    if policy.int_tensors == "force" and any(x.action == "emulated" for x in entries):
        narrowed = _Integers(program, analysis, guards, is_forced=True).run()
        entries = [replace(x, action="forced") if x.action == "emulated" else x for x in entries]
    return narrowed, entries


class _Integers(Rewriter):
    wide = WIDE

    def __init__(
        self, program: Program, analysis: Analysis, guards: set[Operation], is_forced: bool
    ) -> None:
        super().__init__(program)
        self._analysis, self._guards, self._is_forced = analysis, guards, is_forced
        self._forms: dict[Value, Forms] = {}
        self._exact: dict[Value, Forms] = {}
        """Each tensor's forms before its own asserted range is assumed. Assertions read these."""
        self._context = Context(self._forms, self._as_float, self._is_word, is_forced)
        self._emulating: dict[Operation, set[Value]] = {}
        """For each op, the tensors that only emulation needs. It is emulated if one is used."""
        self._current: set[Value] = set()

    def is_hostable(self, op: Operation) -> bool:
        return is_cheap(op)

    def _is_word(self, size: Index) -> bool:
        return self._analysis.count(size).high <= GREATEST

    def _as_float(self, x: Value, dtype: DType) -> Value | None:
        return self.converted(x, lambda v: v.to(dtype), f".{dtype}") if self.is_given(x) else None

    # The border between the host and the device

    def receive(self, x: Value) -> None:
        low = self.converted(x, lambda v: Limbs.of(v).low, ".low")
        if self._analysis.computed[x].within(WORD):
            self._define(x, Forms(low))
            return
        high = self.converted(x, lambda v: Limbs.of(v).high, ".high")
        self._define(x, Forms(low, high, self.converted(x, saturated)))

    def widened(self, x: Value) -> Value:
        return self._joined(x, self._forms[x])

    def _joined(self, x: Value, forms: Forms) -> Value:
        low, high, nearest = forms
        with self.on_host():
            if high:
                return self.map(lambda *limbs: Limbs(*limbs).joined(x.dtype), low, high)
            return self.map(lambda v: v.to(x.dtype), nearest or low)

    def _define(self, x: Value, forms: Forms) -> None:
        """Record the exact `forms` of `x`. Its readers get only one i32 if its range allows."""
        self._exact[x] = forms
        if self._analysis[x].within(WORD):
            forms = Forms(forms.nearest or forms.low)
        self._forms[x] = forms._replace(high=None) if self._is_forced else forms
        if forms.high:
            self._current.add(forms.high)

    def _pair(self, x: Value) -> Pair:
        low, high, _ = self._forms[x]
        return Pair(low, high or self.map(lambda v: v >> 31, low))

    def _cheap(self, x: Value) -> Value | None:
        low, high, nearest = self._forms[x]
        return nearest or (None if high else low)

    def _saturated(self, x: Value, forms: Forms) -> Value:
        low, high, nearest = forms
        if nearest or not high or self._is_forced:
            return nearest or low
        result = self.map(lambda *limbs: Limbs(*limbs).saturated(x.dtype == i64), low, high)
        self._current.add(result)
        return result

    def _needs_limbs(self, x: Value) -> bool:
        return not self._is_forced and not self._analysis.computed[x].within(WORD)

    # Operations

    def rewrite(self, op: Operation) -> None:
        self._current = self._emulating[op] = set()
        match op:
            case View((x,), (result,), fill=fill):
                self._view(op, x, result, Integer.split(fill))
            case Structured():
                self._structured(op)
            case Scan((x,), (result,)):
                self._scan(op, x, result)
            case Sort((keys,), (result,)):
                self._sort(op, keys, result)
            case Scatter():
                self._scatter(op)
            case Assert((x,)):
                self._assert(op, x)
        self._current = set()

    def _view(self, op: View, x: Value, result: Value, fill: Integer) -> None:
        cheap, forms = self._cheap(x), Forms(self.viewed(op, self._forms[x].low, fill.low))
        if not self._analysis.computed[result].within(WORD):
            assert fill.high
            high = self.viewed(op, self._pair(x).high, fill.high)
            forms = Forms(forms.low, high, cheap and self.viewed(op, cheap, fill.word))
        self._define(result, forms)

    def _assert(self, op: Assert, x: Value) -> None:
        if op in self._guards:
            self.add_on_host(op.reading(self.hosted))
            return
        forms = self._exact[x]
        if self._is_inner(op.low) and self._is_inner(op.high - 1):
            message = f"{op.message} (saturated to 32 bits)" if forms.high else op.message
            self.add(replace(op, operands=(self._saturated(x, forms),), message=message))
        else:
            self.add_on_host(replace(op, operands=(self._joined(x, forms),)))

    def _is_inner(self, end: Index) -> bool:
        """Whether an assertion's limit, a constant or a size, differs from any saturated value."""
        return Range(*bounds(end)).within(INNER) or (
            not isinstance(end, int) and self._is_word(end + 1) and self._is_word(-end)
        )

    def _structured(self, op: Structured) -> None:
        made = outputs(op)
        rules = [op.reduction(i) for i in range(len(made))] if op.reduced else []
        count = self._analysis.count(product(loop.extent for loop in op.reduced)).high + 1
        translator = Translator(self._context, self._analysis.inside(op))
        if not op.reduced:
            for output in made:
                self._map(op, output, translator)
        elif all(x and self._is_parallel(x[0], y.tensor, count) for x, y in zip(rules, made)):
            for output, (combiner, term) in zip(made, filter(None, rules)):
                self._reduce(op, output, combiner, opened(op, term), translator, count)
        else:
            self._fold(op, made)

    def _emit(
        self, op: Structured, like: Output, body: Node, by: Translator, initial: Value | None = None
    ) -> Value:
        """A tensor that is computed over the loops of `op`: `like` itself, if it has its type."""
        is_same = body.dtype == like.tensor.dtype
        result = like.tensor if is_same else Value(body.dtype, like.tensor.shape)
        self.add(closed(op.loops, op.reduced, [Output(result, like.at, body, initial)]))
        if not by.upper.isdisjoint(walk(body)):
            self._current.add(result)
        return result

    def _map(self, op: Structured, output: Output, translator: Translator) -> None:
        def emit(body: Node) -> Value:
            return self._emit(op, output, body, translator)

        if output.tensor.dtype not in WIDE:
            emit(translator.node(output.body))
            return
        x = translator.integer(output.body)
        forms = Forms(emit(x.low), *(emit(y) if y else None for y in (x.high, x.nearest)))
        self._define(output.tensor, forms)

    def _is_parallel(self, combiner: Op, result: Value, count: int) -> bool:
        """Whether 32-bit reductions can do the work of this one."""
        if result.dtype not in WIDE or not self._needs_limbs(result):
            return True
        return aggregates.is_possible(combiner, count, _LEAST_DIGIT_BITS)

    def _reduce(
        self, op: Structured, output: Output, combiner: Op, term: Node, by: Translator, count: int
    ) -> None:
        result, initial = output.tensor, output.initial
        assert initial

        def reduce(combiner: Op, term: Node, start: Value) -> Value:
            return self._emit(op, output, apply(combiner, Carried(term.dtype, 0), term), by, start)

        def aggregate(combiner: Op, plane: Callable[..., Node], *beside: Value) -> Value:
            elements = (element(x, output.at) for x in beside)
            start = self._plane(plane, initial, *beside)
            return reduce(combiner, plane(by.limbs(term), *elements), start)

        if result.dtype not in WIDE:
            reduce(combiner, by.node(term), initial)
            return
        cheap, start = by.integer(term).cheap, self._cheap(initial)
        nearest = reduce(combiner, cheap, start) if cheap and start else None
        self._aggregate(result, aggregate, combiner, count, nearest)

    def _plane(self, plane: Callable[..., Node], x: Value, *beside: Value) -> Value:
        return self.map(lambda a, b, *rest: plane(Limbs(a, b), *rest), *self._pair(x), *beside)

    def _aggregate(
        self, result: Value, aggregate: Aggregation, combiner: Op, count: int, nearest: Value | None
    ) -> None:
        """`nearest` combines the saturated terms, which means something only for an extremum."""
        needs_limbs, nearest = self._needs_limbs(result), nearest if combiner in _EXTREMA else None
        if nearest and not needs_limbs:
            forms = Forms(nearest)
        elif combiner in _EXTREMA and not self._is_forced:
            low, high = aggregates.extremum(self, aggregate, combiner, result.dtype)
            self._current.add(low)
            forms = Forms(low, high, nearest)
        elif not needs_limbs:
            forms = Forms(aggregate(combiner, lambda x: x.low))
        elif combiner is Op.ADD:
            forms = Forms(*aggregates.total(self, aggregate, aggregates.digit_bits(count)))
        else:
            low = aggregate(combiner, lambda x: x.low)
            forms = Forms(low, aggregate(combiner, lambda x: x.high))
        self._define(result, forms)

    def _fold(self, op: Structured, made: list[Output]) -> None:
        """A reduction that runs in order, with an accumulator for each limb."""
        ranges, numbers = self._analysis.inside(op), itertools.count()
        leaves: dict[Node, Node | Integer] = {}

        def slot(dtype: DType) -> Node:
            return Carried(dtype, next(numbers))

        for i, output in enumerate(made):
            so_far = Carried(output.tensor.dtype, i)
            if so_far.dtype not in WIDE:
                leaves[so_far] = slot(so_far.dtype)
            elif self._is_forced or ranges(so_far).within(WORD):
                leaves[so_far] = Integer(slot(i32))
            else:
                leaves[so_far] = Integer(slot(i32), slot(i32))
        translator, limbs = Translator(self._context, ranges, leaves), []
        for (tensor, at, body, initial), carried in zip(made, leaves.values()):
            assert initial
            if not isinstance(carried, Integer):
                limbs.append(Output(tensor, at, translator.node(body), initial))
                continue
            update, start = translator.limbs(body), self._pair(initial)
            bodies = [update.low, update.high] if carried.high else [update.low]
            own = [Output(Value(i32, tensor.shape), at, x, y) for x, y in zip(bodies, start)]
            self._define(tensor, Forms(*(x.tensor for x in own)))
            limbs += own
        results = self.add(closed(op.loops, op.reduced, limbs))
        if not translator.upper.isdisjoint(walk(*(x.body for x in limbs))):
            self._current.update(results)

    def _scan(self, op: Scan, x: Value, result: Value) -> None:
        combiner, dim, cheap = op.combiner, op.dim, self._cheap(x)

        def running(x: Value) -> Value:
            return aggregates.running(self, x, combiner, dim)

        nearest = running(cheap) if combiner in _EXTREMA and cheap else None
        if not self._needs_limbs(result):
            forms = Forms(nearest or running(self._forms[x].low))
        elif combiner is Op.ADD:
            forms = Forms(*aggregates.running_total(self, self._pair(x), dim))
        elif combiner in (Op.MUL, *_EXTREMA):
            length = self._analysis.count(x.shape[dim]).high
            pair = aggregates.running_by_doubling(
                self, self._pair(x), combiner, x.dtype, dim, length
            )
            self._current.add(pair.low)
            forms = Forms(*pair, nearest)
        else:
            forms = Forms(*map(running, self._pair(x)))
        self._define(result, forms)

    def _sort(self, op: Sort, keys: Value, result: Value) -> None:
        dtype = i32 if self._is_word(keys.shape[op.dim]) else result.dtype
        if keys.dtype in WIDE and self._forms[keys].high:
            order = aggregates.order(self, self._pair(keys), keys.dtype, op, dtype)
            self._current.add(order)
        else:
            keys = self._saturated(keys, self._forms[keys]) if keys.dtype in WIDE else keys
            (order,) = self.add(replace(op, operands=(keys,), results=(Value(dtype, keys.shape),)))
        if result.dtype not in WIDE:
            self.add(View((order,), (result,), Chain(order.shape), const(0, dtype)))
        elif dtype == i32:
            self._define(result, Forms(order))
        else:
            self._define(result, Forms(*aggregates.mapped(self, Limbs.of, order)))

    def _scatter(self, op: Scatter) -> None:
        (base, updates, *places), (result,), combiner = op.operands, op.results, op.combiner
        positions = [*map(self._position, places, base.shape)]

        def scatter(combiner: Op | None, base: Value, updates: Value) -> Value:
            made = Value(i32, result.shape) if result.dtype in WIDE else result
            return self.add(Scatter((base, updates, *positions), (made,), combiner))[0]

        def aggregate(combiner: Op, plane: Callable[..., Node], *beside: Value) -> Value:
            loops = dims(updates.shape)
            at = [element(x, loops) for x in positions]
            there = (self.add(tabulated(picked(x, at), loops))[0] for x in beside)
            planes = self._plane(plane, base, *beside), self._plane(plane, updates, *there)
            return scatter(combiner, *planes)

        if result.dtype not in WIDE:
            scatter(combiner, base, updates)
            return
        old, new = self._cheap(base), self._cheap(updates)
        nearest = old and new and scatter(combiner, old, new)
        count = self._analysis.count(updates.size).high + 1
        if combiner is None:
            low, high = (scatter(None, *x) for x in zip(self._pair(base), self._pair(updates)))
            self._define(result, Forms(low, high, nearest))
        elif self._needs_limbs(result) and not aggregates.is_possible(combiner, count, 1):
            self._scatter_in_order(op)
        else:
            self._aggregate(result, aggregate, combiner, count, nearest)

    def _position(self, x: Value, size: Index) -> Value:
        if x.dtype not in WIDE:
            return x
        forms = self._forms[x]
        if self._is_word(size) or not forms.high:
            return self._saturated(x, forms)
        return self.map(lambda *limbs: Limbs(*limbs).joined(i64), forms.low, forms.high)

    def _scatter_in_order(self, op: Scatter) -> None:
        """Each element looks through all updates for its own."""
        (base, updates, *positions), (result,), combiner = op.operands, op.results, op.combiner
        assert combiner
        loops = dims((*base.shape, *updates.shape, 1))  # Even one update needs a loop.
        at, steps = loops[: len(base.shape)], loops[len(base.shape) :]
        hits: Node = const(True, boolean)
        for loop, x in zip(at, positions):
            here = index_value(loop, i32 if self._is_word(loop.extent) else i64)
            hits &= element(x, steps[:-1]).to(i64).eq(here.to(i64))
        term = select(hits, element(updates, steps[:-1]), identity(combiner, base.dtype))
        made = [Output(result, at, apply(combiner, Carried(base.dtype, 0), term), base)]
        self._fold(closed(loops, frozenset(steps), made), made)

    # The report

    def report(self, narrowed: Program) -> list[NarrowingReport]:
        needed = {x for op in narrowed.operations for x in op.operands} | set(narrowed.results)
        guarded = sources(self.program.operations, [op.operands[0] for op in self._guards])
        inputs = (x for x in self.program.inputs if x.dtype in WIDE)
        entries = [self._input_entry(x, x in guarded, needed) for x in inputs]
        for op, signs in self._emulating.items():
            x = next((x for x in (*op.results, *op.operands) if x.dtype in WIDE), None)
            action: Action = "proved" if needed.isdisjoint(signs) else "emulated"
            if not isinstance(op, View | Assert) and (x or action == "emulated"):
                name, held = (f"{x.dtype}{list(x.shape)}", self._held(x)) if x else ("int64", None)
                is_partial = x and action == "proved" and not self._analysis[x].within(WORD)
                how = "32 bits of it decide the results" if is_partial else ""
                entries.append(NarrowingReport(name, _CASE, action, held, how, *op.origin[:2]))
        return entries

    def _input_entry(self, x: Value, is_guarded: bool, needed: set[Value]) -> NarrowingReport:
        low, high, nearest = self._exact[x]
        if high in needed:
            return NarrowingReport(x.name, _CASE, "emulated", self._held(x))
        forms = {nearest: "saturated", low: "truncated"}
        how = " and ".join(word for form, word in forms.items() if form in needed) or "converted"
        how = "" if self._analysis[x].within(WORD) else f"{how} on the way in"
        action: Action = "guarded" if is_guarded else "proved"
        return NarrowingReport(x.name, _CASE, action, self._held(x), how)

    def _held(self, x: Value) -> tuple[int, int]:
        return self._analysis[x].low, self._analysis[x].high
