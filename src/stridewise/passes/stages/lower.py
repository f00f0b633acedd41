"""From a program to stages: one for each op, with views folded into the reads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from stridewise import coords
from stridewise.coords import Index, Shape, Var
from stridewise.coords.transforms import Transform
from stridewise.dtypes import DType, Kind, boolean, i64
from stridewise.errors import UnsupportedError
from stridewise.ir import twister
from stridewise.ir.program import (
    Assert,
    Bernoulli,
    Constant,
    Operation,
    Program,
    Scan,
    Scatter,
    Sort,
    Structured,
    Value,
    View,
)
from stridewise.ir.scalar import (
    Apply,
    Arg,
    Const,
    Extract,
    IndexValue,
    Node,
    Op,
    apply,
    as_index,
    const,
    identity,
    index_value,
    rewrite,
    select,
    substitute,
)
from stridewise.ir.stages import (
    ArgSort,
    Carried,
    Drawn,
    Element,
    Fold,
    Graph,
    InclusiveScan,
    Scattered,
    Stage,
    Weight,
    find,
    inside,
    lookup,
    no_failure,
    reduce,
)
from stridewise.passes.stages.axes import is_too_complex
from stridewise.signature import Signature
from stridewise.support.debug_hooks import compiler_pass
from stridewise.weights.store import literal

Reader = Callable[[Sequence[Index]], Node]


@compiler_pass
def lower(program: Program, word: DType = i64) -> Graph:
    """`word` is the type of the error slots. It may be i32 once the program has been narrowed."""
    lowering = _Lowering(program, word)
    for operation in program.operations:
        lowering.add(operation)
    # Each result gets a stage of its own, since the caller must own it and may not see a view.
    outputs = tuple(Value(x.dtype, x.shape) for x in program.results)
    for output, result in zip(outputs, program.results):
        axes, at = Stage.over(output)
        lowering.stages.append(Stage(output, axes, at, lowering.read(result, at)))
    return Graph(program.inputs, (), outputs, lowering.error_slots).with_stages(lowering.stages)


@compiler_pass
def drop_aliases(graph: Graph, signature: Signature, only_whole: bool) -> Graph:
    """Leave empty each result that the caller replaces by a view of an input, and never reads.

    Of a tensor on a GPU it can take only views that have strides, and the whole tensor always has.
    """
    aliases = (x for x, _, chain in signature.aliases if not (only_whole and chain.maps))
    results = set(aliases) - dict(signature.writes).keys()
    outputs = (Value(x.dtype, (0,)) if i in results else x for i, x in enumerate(graph.outputs))
    return replace(graph, outputs=tuple(outputs)).with_stages(graph.stages) if results else graph


class _Lowering:
    def __init__(self, program: Program, word: DType) -> None:
        self._word, self._weights = word, program.weights
        self.stages: list[Stage] = []
        self.error_slots: dict[Value, Assert] = {}
        self._used = {x for op in program.operations for x in op.operands} | set(program.results)
        self._views: dict[Value, View] = {}
        self._readers: dict[Value, Reader] = {}
        self._claims: set[Hashable] = set()
        self._places: dict[Shape, tuple[Index, ...]] = {}
        """Coordinates for each shape, in which the operands of checks are compared."""

    def read(self, tensor: Value, at: Sequence[Index]) -> Node:
        """The expression for an element of `tensor`, through any number of views."""
        paddings = []
        while view := self._views.get(tensor):
            at, checks = view.chain.apply(at)
            paddings.append((checks, view.fill))
            (tensor,) = view.operands
        if tensor.size == 0:
            node: Node = const(0, tensor.dtype)
        elif tensor in self._readers:
            node = self._readers[tensor](at)
        else:
            node = Element(tensor.dtype, tensor, tuple(at))
        for checks, fill in reversed(paddings):
            node = select(inside(checks), node, fill)
        return node

    def add(self, operation: Operation) -> None:
        match operation:
            case View(results=(result,)):
                self._views[result] = operation
                if any(step.transform is Transform.MERGE for step in operation.chain.maps):
                    self._copy_if_too_complex(operation)
            case Constant(_, (result,), name):
                data = self._weights[name]
                if literal(data) is not None:
                    self._readers[result] = lambda _: const(data.flat[0], result.dtype)
                else:
                    weight = Weight(result.dtype, result.shape, arrays=(data,), sources=(name,))
                    self._readers[result] = lambda at: Element(weight.dtype, weight, tuple(at))
            case Structured():
                for i, result in enumerate(operation.results):
                    if result in self._used:
                        axes, at = Stage.over(result)
                        value = self._element(operation, i, at)
                        self._stage(Stage(result, axes, at, value, (operation.origin,)))
            case Scan((source,), (result,), combiner, dim):
                axes, at = Stage.over(result)
                value = self.read(source, at)
                if isinstance(along := at[dim], Var):
                    value = InclusiveScan(value.dtype, along, combiner, value)
                self._stage(Stage(result, axes, at, value, (operation.origin,)))
            case Sort((source,), (result,), dim, descending):
                axes, at = Stage.over(result)
                key, value = _ordinal(self.read(source, at)), index_value(0, result.dtype)
                if isinstance(along := at[dim], Var):
                    value = ArgSort(result.dtype, along, ~key if descending else key)
                self._stage(Stage(result, axes, at, value, (operation.origin,)))
            case Scatter(results=(result,)):
                axes, at = Stage.over(result)
                value = self._scattered(operation, at)
                self._stage(Stage(result, axes, at, value, (operation.origin,)))
            case Bernoulli((states,), (result,), probability):
                (axes, at), (stream, word) = Stage.over(result), map(coords.axis, states.shape)
                state = self.read(states, (0 if stream.extent == 1 else stream, word))
                period = twister.period(result.size, stream.extent)
                value = Drawn(boolean, stream, word, state, at[0], period, probability)
                self._stage(Stage(result, axes, at, value, (operation.origin,)))
            case Assert():
                self._check(operation)
            case _:
                raise UnsupportedError(
                    f"{type(operation).__name__} ({operation.origin}) has no kernel."
                )

    def _check(self, check: Assert) -> None:
        """Only the first failure is reported, so a check is not repeated, as in every layer."""
        (source,) = check.operands
        anywhere = self._places.setdefault(source.shape, Stage.over(source)[1])
        claim = self.read(source, anywhere), anywhere, check.low, check.high
        if claim in self._claims:
            return
        self._claims.add(claim)
        (axes, at), slot = Stage.over(source), Value(self._word, ())
        self.error_slots[slot] = check
        worst = _failure(check, axes, self.read(source, at).to(self._word))
        self.stages.append(Stage(slot, (), (), worst, (check.origin,)))

    def _copy_if_too_complex(self, view: View) -> None:
        (source,), (result,) = view.operands, view.results
        if source in self._views:
            axes, at = Stage.over(result)
            copy = Stage(result, axes, at, self.read(result, at), (view.origin,))
            if is_too_complex(copy):
                del self._views[result]
                self.stages.append(copy)

    def _stage(self, stage: Stage) -> None:
        value = stage.value
        if isinstance(value, Apply) and value.op is Op.CAST and value.dtype.is_integer:
            value = next((x for x in value.operands if isinstance(x, IndexValue)), value)
        if isinstance(value, Const | IndexValue | Element):  # Its readers can inline it.
            self._readers[stage.tensor] = stage.element
        else:
            self.stages.append(stage)

    def _scattered(self, op: Scatter, at: Sequence[Index]) -> Node:
        base, updates, *coordinates = op.operands
        if updates.size == 0:
            return self.read(base, at)
        steps, source = Stage.over(updates)
        # Where the updates only follow an axis of the base, that axis stays a parallel loop.
        rows: dict[Index, Index] = {}
        targets: dict[Var, Node] = {}
        lands: Node = const(True, boolean)
        for target, size, coordinate in zip(at, base.shape, coordinates):
            position = self.read(coordinate, source)
            step = as_index(position)
            if isinstance(step, Var) and step in steps and step not in rows and step.extent == size:
                rows[step] = target
                continue
            lands &= (position >= 0) & (position < index_value(size, position.dtype))
            if isinstance(target, Var):
                targets[target] = position
        update, lands, *positions = (
            substitute(node, rows)
            for node in (self.read(updates, source), lands, *targets.values())
        )
        loops = tuple(targets), tuple(step for step in steps if step not in rows)
        initial = self.read(base, at)
        return Scattered(base.dtype, *loops, op.combiner, initial, update, lands, tuple(positions))

    def _element(self, op: Structured, result: int, at: Sequence[Index]) -> Node:
        """The expression for the element `at` of one of `op`'s results."""
        loops: dict[Var, Index] = {
            loop: coords.axis(loop.extent) if loop in op.reduced and loop.extent != 1 else 0
            for loop in op.loops
        }
        loops |= {v: index for v, index in zip(op.result_maps[result], at) if isinstance(v, Var)}

        def resolve(node: Node) -> Node | None:
            match node:
                case Arg(_, position):
                    place = [coords.substitute(index, loops) for index in op.maps[position] or ()]
                    return self.read(op.operands[position], place)
                case Extract(_, position, positions):
                    table = op.operands[position]
                    variables = [coords.axis(coords.maximum(size, 1)) for size in table.shape]
                    element = self.read(table, variables)
                    for variable, index in zip(variables, positions):
                        element = lookup(variable, index, element)
                    return element
            return None

        def scalar(body: Node) -> Node:
            return rewrite(substitute(body, loops), resolve)

        rule = op.reduction(result) if op.accumulates else None
        axes = tuple(v for loop, v in loops.items() if loop in op.reduced and isinstance(v, Var))
        if rule is None:
            return _fold(op, result, axes, scalar) if axes else scalar(op.body[result])
        combiner, term = rule
        initial = self.read(op.operands[len(op.inputs) + result], at)
        total = reduce(axes, combiner, scalar(term))
        is_neutral = axes and initial is identity(combiner, initial.dtype)
        return total if is_neutral else apply(combiner, initial, total)


def _failure(check: Assert, axes: tuple[Var, ...], value: Node) -> Node:
    """One of the values that are out of range, or else `no_failure`."""
    passed = no_failure(value.dtype)
    low, last = (index_value(end, value.dtype) for end in (check.low, check.high - 1))
    is_valid = (value >= low) & (value <= last)
    is_index = check.low == 0 and coords.at_most(1, check.high) and value.dtype == i64
    if is_index and not isinstance(is_valid, Const):
        # With the sign flipped, negative values are the greatest, so one maximum finds either kind.
        greatest = reduce(axes, Op.MAX, value ^ passed)
        failure = apply(Op.MAX, greatest ^ passed, passed + 1)
        return select(greatest <= last ^ passed, passed, failure)
    return reduce(axes, Op.MAX, select(is_valid, passed, apply(Op.MAX, value, passed + 1)))


def _fold(
    op: Structured, result: int, steps: tuple[Var, ...], scalar: Callable[[Node], Node]
) -> Node:
    """A reduction that must run in order, with only the accumulators that `result` depends on."""
    first = len(op.inputs)
    needed = [Arg(op.results[result].dtype, first + result)]
    for so_far in needed:
        others = find(Arg, op.body[so_far.position - first])
        needed += [arg for arg in others if arg.position >= first and arg not in needed]
    carried = {arg: Carried(arg.dtype, i) for i, arg in enumerate(needed)}
    updates = (scalar(substitute(op.body[arg.position - first], carried)) for arg in needed)
    return Fold(needed[0].dtype, steps, tuple(map(scalar, needed)), tuple(updates))


def _ordinal(x: Node) -> Node:
    """An integer that sorts as `x` does. The zeros tie, and NaN comes last."""
    if not x.dtype.is_float:
        return x
    x = x.to(x.dtype.arithmetic)
    integer = DType(Kind.INT, x.dtype.bits)
    magnitude = abs(x).bitcast(integer)
    return select(x.ne(x), integer.extremes[1], select(x < 0, -magnitude, magnitude))
