"""The range of each integer tensor of a program."""

from __future__ import annotations

from collections.abc import Mapping

from stridewise.coords import Index, bounds, product
from stridewise.ir.builder import Read
from stridewise.ir.program import (
    Cond,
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
from stridewise.ir.ranges import Range, Ranges, applied, combined
from stridewise.ir.scalar import Node, Op
from stridewise.ir.stages import Carried
from stridewise.narrowing.bodies import opened, outputs
from stridewise.weights.store import without_repeats

_MOST_ROUNDS = 3
"""An accumulator whose range still grows after so many rounds is widened to its whole type."""


class BodyRanges(Ranges):
    """Ranges in an opened body, whose reads are always inside their tensors."""

    def _computed(self, node: Node) -> Range:
        if not isinstance(tensor := getattr(node, "tensor", None), Value):
            return super()._computed(node)
        held = self._tensors.get(tensor, Range.of(node.dtype))
        may_be_empty = isinstance(node, Read) and bounds(tensor.size)[0] <= 0
        return held | Range(0, 0) if may_be_empty else held


class Analysis:
    def __init__(self, program: Program, assumed: Mapping[Value, Range], most: int) -> None:
        """`assumed` holds in every call that does not fail. No size is greater than `most`."""
        self._most, self._weights = most, program.weights
        self.computed: dict[Value, Range] = {x: Range.of(x.dtype) for x in program.inputs}
        """The ranges that follow from operands alone. An assertion may rely only on these."""
        self.known = {x: held & assumed.get(x, held) for x, held in self.computed.items()}
        for op in program.operations:
            if any(x.dtype.is_integer for x in op.results):
                for x, held in zip(op.results, self._results(op)):
                    self.computed[x], self.known[x] = held, held & assumed.get(x, held)

    def __getitem__(self, x: Value) -> Range:
        return self.known.get(x) or Range.of(x.dtype)

    def count(self, size: Index) -> Range:
        return Range(0, self._most) & Range(*bounds(size))

    def inside(self, op: Structured) -> Ranges:
        """The ranges in the opened body of `op`, at any step of it."""
        made = outputs(op) if op.reduced else []
        carried: dict[Node, Range] = {
            Carried(x.tensor.dtype, i): self[x.initial or x.tensor] for i, x in enumerate(made)
        }
        rounds = 0
        while True:
            ranges = BodyRanges(self.known, carried)
            grown = {node: held | ranges(x.body) for (node, held), x in zip(carried.items(), made)}
            if grown == carried:
                return ranges
            rounds += 1
            for node, held in grown.items():
                is_endless = rounds >= _MOST_ROUNDS and held != carried[node]
                carried[node] = Range.of(node.dtype) if is_endless else held

    def _results(self, op: Operation) -> list[Range]:
        match op:
            case Constant(name=name) if self._weights[name].size:
                data = without_repeats(self._weights[name])
                return [Range(int(data.min()), int(data.max()))]
            case View((x,), chain=chain, fill=fill):
                return [self[x] | Range.around([int(fill.value)]) if chain.pads else self[x]]
            case Scan((x,), combiner=combiner, dim=dim):
                count = Range(1, max(self.count(x.shape[dim]).high, 1))
                return [combined(combiner, x.dtype, self[x], count)]
            case Sort((x,), dim=dim):
                return [Range(0, max(self.count(x.shape[dim]).high - 1, 0))]
            case Scatter((base, updates, *_), combiner=combiner):
                if combiner is None:
                    return [self[base] | self[updates]]
                count = Range(1, max(self.count(updates.size).high, 1))
                return [self[base] | self._onto(base, combiner, self[updates], count)]
            case Cond((_, *passed), branches=branches):
                held = [self[x] for x in passed]
                sides = []
                for branch in branches:
                    inner = Analysis(branch, dict(zip(branch.inputs, held)), self._most)
                    sides.append([inner[x] for x in branch.results])
                return [a | b for a, b in zip(*sides)]
            case Structured():
                return self._structured(op)
        return [Range.of(x.dtype) for x in op.results]

    def _structured(self, op: Structured) -> list[Range]:
        ranges, found = self.inside(op), []
        for i, (tensor, _, body, initial) in enumerate(outputs(op)):
            if initial is None:
                found.append(ranges(body))
            elif tensor.dtype.is_integer and (rule := op.reduction(i)):
                count = self.count(product(loop.extent for loop in op.reduced))
                found.append(self._onto(initial, rule[0], ranges(opened(op, rule[1])), count))
            else:
                found.append(ranges(Carried(tensor.dtype, i)))
        return found

    def _onto(self, initial: Value, combiner: Op, term: Range, count: Range) -> Range:
        dtype = initial.dtype
        return applied(combiner, dtype, self[initial], combined(combiner, dtype, term, count))
