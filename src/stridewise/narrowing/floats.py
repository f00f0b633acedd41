"""Narrowing f64. The host computes scalars, and a tensor is narrowed only if no result changes."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stridewise.dtypes import Array, boolean, f32, f64
from stridewise.errors import NarrowingError
from stridewise.ir.builder import Read
from stridewise.ir.program import (
    Operation,
    Origin,
    Program,
    Scan,
    Scatter,
    Sort,
    Structured,
    Value,
    View,
)
from stridewise.ir.scalar import COMPARISONS, Apply, Const, Node, Op, apply, const, select, walk
from stridewise.ir.stages import Carried, Element
from stridewise.narrowing.bodies import Output, closed, outputs
from stridewise.narrowing.policies import Narrow
from stridewise.narrowing.rewriter import Rewriter
from stridewise.runtime.report import Action, Case, NarrowingReport
from stridewise.support.debug_hooks import compiler_pass
from stridewise.weights.store import without_repeats

T = TypeVar("T", covariant=True)
V = TypeVar("V")


class Fidelity(enum.IntEnum):
    """How an f32 relates to the f64 that it stands for."""

    LOST = 0
    ROUNDED = 1
    """It is what a cast of the f64 would give."""
    EXACT = 2


class Single(NamedTuple, Generic[T]):
    value: T
    fidelity: Fidelity
    culprit: Origin = Origin()
    """The op in which fidelity was first lost."""


_MONOTONE = frozenset([Op.NEG, Op.ABS, Op.COPYSIGN, Op.MIN, Op.MAX, Op.SELECT])
"""The ops that commute with rounding."""
_CLOSED = frozenset([Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND, Op.ROUNDEVEN])
"""The ops whose result is exactly an f32 if their operand is."""
_ROUNDING_ONCE = frozenset([Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SQRT])
"""On f32 operands, rounding these to f64 and then to f32 is the same as rounding once."""
_GREATEST = float(np.finfo(np.float32).max)


@compiler_pass
def narrow_floats(program: Program, policy: Narrow) -> tuple[Program, list[NarrowingReport]]:
    floats = _Floats(program, policy)
    return floats.run(), floats.entries


def _finite(x: Node) -> Node:
    """`x` as an f32 that is finite if `x` is, so that `finfo.min` in a mask stays a number."""
    is_large = (abs(x) > _GREATEST) & abs(x).ne(np.inf)
    return select(is_large, apply(Op.COPYSIGN, _GREATEST, x), x).to(f32)


class _Floats(Rewriter):
    """Builds each f64 both as it was and as an f32. A cast or a comparison of it picks one."""

    wide = (f64,)

    def __init__(self, program: Program, policy: Narrow) -> None:
        super().__init__(program)
        self._policy, self._clamps = policy, policy.float_tensors == "force"
        self._singles: dict[Value, Single[Value]] = {}
        self._scalars = {x for x in program.inputs if not x.shape and x.dtype.bits == 64}
        """The tensors that depend on no tensor's data."""
        self.entries: list[NarrowingReport] = []

    def is_hostable(self, op: Operation) -> bool:
        if is_scalar := all(map(self._is_scalar, op.operands)):
            self._scalars.update(op.results)
        return is_scalar or isinstance(op, View)

    def _is_scalar(self, x: Value) -> bool:
        return x in self._scalars or x in self.constants

    def _case(self, is_scalar: bool) -> Case:
        return "scalar_floats" if is_scalar else "float_tensors"

    def _record(self, case: Case, action: Action, origin: Origin, note: str = "") -> None:
        self.entries.append(NarrowingReport("float64", case, action, None, note, *origin[:2]))

    def _require(self, singles: Iterable[Single[object]], needed: Fidelity, case: Case) -> None:
        """Use these f32 in place of their f64, if they are good enough or the policy insists."""
        if not (poor := [x for x in singles if x.fidelity < needed]):
            self._record(case, "proved", self.origin, "f32 gives the same bits")
            return
        culprit = next((x.culprit for x in poor if x.fidelity is Fidelity.LOST), self.origin)
        if getattr(self._policy, case) != "force":
            raise NarrowingError(
                f"{culprit or 'An op'} needs float64, and would give other results in float32. "
                f'Compute it in float32, or allow that with narrow=sw.Narrow({case}="force").'
            )
        for origin in dict.fromkeys([culprit, self.origin]):
            self._record(case, "forced", origin)

    def _derived(self, value: V, op: Op | None, operands: Sequence[Single[object]]) -> Single[V]:
        """The fidelity of `value`, which is `op` of the operands' f32. None only moves them."""
        worst = min(operands, key=lambda x: x.fidelity)
        if op is None or op in _MONOTONE or worst.fidelity is Fidelity.LOST:
            return Single(value, worst.fidelity, worst.culprit)
        if worst.fidelity is Fidelity.EXACT and op in _CLOSED | _ROUNDING_ONCE:
            return Single(value, Fidelity.EXACT if op in _CLOSED else Fidelity.ROUNDED)
        return Single(value, Fidelity.LOST, self.origin)

    def _rounded(self, x: Node) -> Node:
        return _finite(x) if self._clamps else x.to(f32)

    def _fidelity(self, data: Array) -> Fidelity:
        with np.errstate(over="ignore"):
            single = data.astype(np.float32)
        if np.array_equal(single, data, equal_nan=True):
            return Fidelity.EXACT
        is_clamped = self._clamps and (np.isinf(single) > np.isinf(data)).any()
        return Fidelity.LOST if is_clamped else Fidelity.ROUNDED

    def _constant(self, x: Const) -> Single[Node]:
        return Single(self._rounded(x), self._fidelity(x.array), self.origin)

    # The border between the host and the device

    def receive(self, x: Value) -> None:
        if x in self.constants:
            fidelity = self._fidelity(without_repeats(self.constants[x]))
        else:
            fidelity = Fidelity.LOST if self._clamps else Fidelity.ROUNDED
        origin = Origin(f"argument '{x.name}'") if x in self.program.inputs else self.origin
        self._singles[x] = Single(self.converted(x, self._rounded), fidelity, origin)

    def widened(self, x: Value) -> Value:
        case = self._case(self._is_scalar(x))
        policy, single = getattr(self._policy, case), self._singles[x]
        if policy == "keep":
            return x
        if case == "scalar_floats" and policy == "safe":
            self._record(case, "proved", self.origin, "computed on the host")
            source = self.hosted[x]
        else:
            self._require([single], Fidelity.EXACT, case)
            source = single.value
        with self.on_host():
            return self.map(lambda v: v.to(f64), source)

    # Operations

    def rewrite(self, op: Operation) -> None:
        if isinstance(op, Structured):
            self._structured(op)
            return
        x, (result,) = op.operands[0], op.results
        singles = [self._singles[y] for y in op.operands if y.dtype == f64]
        narrow = op.reading({y: self._singles[y].value for y in op.operands if y.dtype == f64})
        if isinstance(op, Sort):
            case = self._case(self._is_scalar(x))
            is_kept = getattr(self._policy, case) == "keep"
            if not is_kept:
                self._require(singles, Fidelity.EXACT, case)
            self.add(op if is_kept else narrow)
            return
        self.add(op)
        if isinstance(op, View):
            fill = self._constant(op.fill)
            value = self.viewed(op, singles[0].value, fill.value)
            self._singles[result] = self._derived(value, None, [*singles, fill])
            return
        (value,) = self.add(replace(narrow, results=(Value(f32, result.shape),)))
        assert isinstance(op, Scan | Scatter)
        once = self._derived(value, op.combiner, singles)
        self._define(result, self._derived(value, op.combiner, [once]))

    def _define(self, x: Value, single: Single[Value]) -> None:
        case = self._case(self._is_scalar(x))
        policy = getattr(self._policy, case)
        if single.fidelity is Fidelity.LOST and policy == "force":
            self._record(case, "forced", self.origin)
        elif single.fidelity is Fidelity.LOST and case == "scalar_floats":
            with self.on_host():
                single = Single(self.map(self._rounded, self.hosted[x]), Fidelity.ROUNDED)
        self._singles[x] = single

    def _structured(self, op: Structured) -> None:
        made = outputs(op)
        kept: dict[Node, Node] = {}  # Each node in its own type, and for each f64 its f32.
        singles: dict[Node, Single[Node]] = {}
        scalars: set[Node] = set()
        for node in walk(*(x.body for x in made)):
            is_data = isinstance(node, Element | Read) and not self._is_scalar(node.tensor)
            if scalars.issuperset(node.children) and not (is_data or isinstance(node, Carried)):
                scalars.add(node)
            kept[node] = node.rebuilt([kept[x] for x in node.children], {})
            case = self._case(node in scalars)
            policy = getattr(self._policy, case)
            if isinstance(node, Apply) and node.op is Op.BITCAST and node.dtype == f64:
                if node not in scalars and policy != "keep":
                    raise self._no_bits()
                rounded = node.to(f32)
                rounded = rounded if policy == "keep" else self.hoisted(rounded, op.loops)
                singles[node] = Single(rounded, Fidelity.ROUNDED)
            elif node.dtype == f64:
                single = self._single(op, node, kept, singles)
                if single.fidelity is Fidelity.LOST and node in scalars and policy != "force":
                    rounded = self._rounded(node)
                    rounded = self.hoisted(rounded, op.loops) if policy == "safe" else rounded
                    single = Single(rounded, Fidelity.ROUNDED)
                singles[node] = single
            elif policy == "keep" or all(x.dtype != f64 for x in node.children):
                continue
            elif node in scalars and policy == "safe":
                self._record(case, "proved", self.origin, "computed on the host")
                kept[node] = self.hoisted(node, op.loops)
            else:
                assert isinstance(node, Apply)
                kept[node] = self._consumed(node, [singles[x] for x in node.operands], case)
        self._outputs(op, made, kept, singles)

    def _outputs(
        self,
        op: Structured,
        made: Sequence[Output],
        kept: Mapping[Node, Node],
        singles: Mapping[Node, Single[Node]],
    ) -> None:
        def narrowed(x: Output) -> Output:
            if x.tensor.dtype != f64:
                return x._replace(body=kept[x.body])
            initial = x.initial and self._singles[x.initial].value
            return Output(Value(f32, x.tensor.shape), x.at, singles[x.body].value, initial)

        wide, narrow = [x._replace(body=kept[x.body]) for x in made], [*map(narrowed, made)]
        # Both versions compute the results that are not f64, so one gets unused copies of those.
        spare = narrow if self._policy.float_tensors == "keep" else wide
        for i, result in enumerate(op.results):
            if result.dtype != f64:
                spare[i] = spare[i]._replace(tensor=replace(result))
        for version in (wide, narrow):
            self.add(closed(op.loops, op.reduced, version))
        for x, y in zip(made, narrow):
            if x.tensor.dtype == f64:
                parts = [singles[x.body], *([self._singles[x.initial]] if x.initial else [])]
                self._define(x.tensor, self._derived(y.tensor, None, parts))

    def _single(
        self,
        op: Structured,
        node: Node,
        kept: Mapping[Node, Node],
        singles: Mapping[Node, Single[Node]],
    ) -> Single[Node]:
        match kept[node] if isinstance(node, Read) else node:
            case Const() as number:
                return self._constant(number)
            case Element(_, tensor) | Read(_, tensor) as read:
                value, fidelity, culprit = self._singles[tensor]
                return Single(type(read)(f32, value, read.fields[2]), fidelity, culprit)
            case Carried(_, position):
                # Only an extremum is known to stay as good as its terms.
                rules = [op.reduction(i) for i in range(len(op.results))]
                is_extremum = all(rule and rule[0] in (Op.MIN, Op.MAX) for rule in rules)
                fidelity = Fidelity.EXACT if is_extremum else Fidelity.LOST
                return Single(Carried(f32, position), fidelity, self.origin)
            case Apply(_, Op.CAST, (x,)):
                is_held = x.dtype.bits <= 16 or x.dtype == f32
                fidelity = Fidelity.EXACT if is_held else Fidelity.ROUNDED
                if x.dtype.bits == 64:  # It would have been rounded twice.
                    fidelity = Fidelity.LOST
                return Single(kept[x].to(f32), fidelity, self.origin)
        assert isinstance(node, Apply)
        values = [singles[x].value if x.dtype == f64 else kept[x] for x in node.operands]
        operands = [singles[x] for x in node.operands if x.dtype == f64]
        return self._derived(apply(node.op, *values), node.op, operands)

    def _no_bits(self) -> NarrowingError:
        return NarrowingError(f"{self.origin} uses the bits of a float64, which no float32 has.")

    def _consumed(self, node: Apply, operands: Sequence[Single[Node]], case: Case) -> Node:
        """A cast or a comparison of f64, from their f32."""
        if node.op is Op.BITCAST:
            raise self._no_bits()
        if node.op in COMPARISONS:
            for side, x in enumerate(node.operands):
                if isinstance(x, Const) and operands[1 - side].fidelity is Fidelity.EXACT:
                    self._require(operands[1 - side : 2 - side], Fidelity.EXACT, case)
                    return _against(node.op, operands[1 - side].value, x, is_first=side == 0)
        is_rounding = node.op is Op.CAST and node.dtype.is_float
        self._require(operands, Fidelity.ROUNDED if is_rounding else Fidelity.EXACT, case)
        return node.rebuilt([x.value for x in operands], {})


def _against(op: Op, x: Node, limit: Const, is_first: bool) -> Node:
    """A comparison of an f32 with an f64 constant, which may lie between two f32."""
    near = const(limit.value, f32)
    if near.value != limit.value and limit.value == limit.value:
        if op in (Op.EQ, Op.NE):
            return const(op is Op.NE, boolean)
        op = Op.LE if (near.value > limit.value) == is_first else Op.LT
    return apply(op, near, x) if is_first else apply(op, x, near)
