"""Writes one thread's statements. Vectors are cut into the aligned accesses that a GPU has."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from stridewise import coords
from stridewise.coords import Check, Index, Var, axis, stride, unproved
from stridewise.coords.arithmetic import unwrapped_parts
from stridewise.dtypes import DType, boolean, i32, i64
from stridewise.ir.nests import Buffer, Load, load
from stridewise.ir.scalar import (
    Apply,
    Const,
    IndexValue,
    Node,
    Op,
    apply,
    as_index,
    index_value,
    rewrite,
    substitute,
)
from stridewise.ir.stages import Inside, Lookup, find, inside
from stridewise.kernel import ir
from stridewise.kernel.builder import Held, KernelBuilder
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.kernel.ir import Lane, Operand, Phase, Pipeline, Register, lane_in, lane_of


class Segment(NamedTuple):
    """Lanes from `first` on that are consecutive, aligned, and valid or invalid together."""

    first: int
    lanes: int
    offset: Index
    checks: tuple[Check, ...]


def segments(
    dtype: DType, offset: Index, checks: Sequence[Check], lane: Lane | None
) -> list[Segment]:
    """Cut a vector access into the fewest segments."""
    if not lane:
        return [Segment(0, 1, offset, unproved(checks))]
    checks = (*checks, *lane.tail)
    width = min(lane.count & -lane.count, VECTOR_BYTES // dtype.itemsize)

    def cut(width: int) -> Iterator[Segment]:
        part = axis(width, "part")
        for first in range(0, lane.count, width):
            values = {lane: first + part if width > 1 else first}
            here, needs = coords.substitute(offset, values), unproved(checks, values)
            start = coords.substitute(here, {part: 0})
            is_plain = stride(here, part) == 1 and start % width == 0
            if width > 1 and (not is_plain or any(part in check.variables for check in needs)):
                return
            yield Segment(first, width, start, needs)

    while len(found := list(cut(width))) * width < lane.count:
        width //= 2
    return found


def guarded(node: Node, checks: Sequence[Check]) -> Node:
    """`node` with `checks` on each of its reads, so that none is made where a check fails."""

    def guard(read: Node) -> Node | None:
        if isinstance(read, Load):
            return load(read.buffer, read.offset, unproved((*read.checks, *checks)))
        return None

    return rewrite(node, guard) if checks else node


class GpuBuilder(KernelBuilder):
    def __init__(self, buffers: Sequence[Buffer], gpu: Gpu) -> None:
        super().__init__(buffers, lambda node: _in_32_bits(node) or gpu.expand(node))
        self.gpu = gpu
        self._shared: list[tuple[Buffer, int]] = []

    def grid(self, groups: Index, threads: int) -> tuple[Var, Var]:
        """Declare the kernel's threads. Returns the workgroup's number, and the thread's in it."""
        assert threads <= self.gpu.threads
        self.group, self.thread = axis(groups, "group"), axis(threads, "thread")
        self._defined |= {self.group, self.thread}
        self._work = ir.Work(groups, 1, 1)
        return self.group, self.thread

    def finish(self, kind: str, schedule: str) -> ir.Kernel:
        grid = ir.Grid(self.group, self.thread, tuple(self._shared))
        return replace(super().finish(kind, schedule), scratch=(), grid=grid)

    def shared(self, dtype: DType, size: int) -> Buffer:
        self._shared.append((Buffer(next(self._names), dtype), size))
        return self._shared[-1][0]

    def barrier(self) -> None:
        """Emit a barrier. Earlier loads from workgroup buffers are not reused after it."""
        self._body.append(ir.Barrier())
        shared = {buffer for buffer, _ in self._shared}
        for known in self._known.maps:
            for node in [x for x in known if isinstance(x, Node)]:
                if any(read.buffer in shared for read in find(Load, node)):
                    del known[node]

    @contextmanager
    def pipeline(self, count: Index, interval: int) -> Iterator[Var]:
        """A loop of nothing but phases, whose iterations begin `interval` apart."""
        loop = Pipeline(Var(next(self._names), 0, count - 1), interval)
        self._defined.add(loop.variable)
        with self._inside(loop.body):
            yield loop.variable
        if loop.body:
            self._body.append(loop)

    @contextmanager
    def phase(self, time: int) -> Iterator[None]:
        phase = Phase(time)
        with self._inside(phase.body):
            yield
        if phase.body:
            self._body.append(phase)

    def _define(self, variable: Var, value: Node) -> None:
        index = as_index(value)
        super()._define(variable, value.to(i32) if index is None else index_value(index, i32))

    # Values

    def pick(self, vector: Node, first: int, count: int = 1) -> Node:
        """Some of a vector's lanes. A scalar stands for itself in all of them."""
        held = self._emit(vector)
        if isinstance(held, Const):
            return held
        if held.lanes in (1, count):
            return Held(held.dtype, held, None)
        return self.shuffle(vector, vector, range(first, first + count))

    def exchange(self, value: Node, distance: int) -> Node:
        assert 0 < distance < self.gpu.wave and value.dtype.bits == 32
        return self._result(ir.Exchange(Register(value.dtype), self._register(value), distance))

    def quick_exp(self, x: Node) -> Node:
        """`exp` of an f32 that is at most zero, to within 2e-7: enough for the terms of a sum."""
        if not self.gpu.has_exp2:
            return apply(Op.EXP, x)
        power = self._register(x * math.log2(math.e))
        result = replace(power)
        self._body.append(ir.Compute(result, Op.EXP2, (power,)))
        return Held(x.dtype, result, lane_of(x.variables))

    def read_matrices(self, buffer: Buffer, offset: Index) -> Node:
        result = Register(buffer.dtype, VECTOR_BYTES // buffer.dtype.itemsize)
        return self._result(ir.ReadMatrices(offset, buffer, None, result))

    def store(
        self, buffer: Buffer, offset: Index, value: Node, checks: Sequence[Check] = ()
    ) -> None:
        """Store where all the checks hold. The checks do not guard what `value` reads."""
        value = self.hold(value)
        for segment in segments(buffer.dtype, offset, checks, lane_in(offset)):
            if not any(check.never_holds for check in segment.checks):
                part = self.pick(value, segment.first, segment.lanes)
                mask = self._mask(segment.checks)
                write = ir.Write(segment.offset, buffer, mask, self._emit(part), segment.lanes)
                self._body.append(write)

    def copy(self, source: Buffer, segment: Segment, into: Buffer, place: Index) -> None:
        mask = self._mask(segment.checks)
        self._body.append(ir.Copy(segment.offset, source, mask, into, place, segment.lanes))

    def _mask(self, checks: tuple[Check, ...]) -> Register | None:
        return self._register(inside(checks)) if checks else None

    def _below(self, a: Index, b: Index) -> Node:
        return below(a, b)

    def _instruction(self, node: Node) -> Operand:
        lane = lane_of(node.variables)
        match node:
            case Load(dtype, buffer, offset, checks) if lane:
                parts = segments(dtype, offset, checks, lane)
                return self._joined([self._read(buffer, x) for x in parts])
            case IndexValue() | Inside() if lane:
                return self._lane_by_lane(node, lane)
            case Lookup(_, _, position) if lane and lane in position.variables:
                return self._lane_by_lane(guarded(node, lane.tail), lane)
        return super()._instruction(node)

    def _read(self, buffer: Buffer, segment: Segment) -> Operand:
        if segment.lanes == 1:
            return self._emit(load(buffer, segment.offset, segment.checks))
        result = Register(buffer.dtype, segment.lanes)
        self._body.append(ir.Read(segment.offset, buffer, self._mask(segment.checks), result))
        return result

    def _lane_by_lane(self, node: Node, lane: Lane) -> Register:
        vectors = [x for x in node.descendants if isinstance(x, Held) and x.lane]

        def at(i: int) -> Node:
            if isinstance(node, IndexValue):
                return index_value(coords.substitute(node.index, {lane: i}), node.dtype)
            return substitute(node, {lane: i, **{x: self.pick(x, i) for x in vectors}})

        return self._joined([self._emit(at(i)) for i in range(lane.count)])


def below(a: Index, b: Index) -> Node:
    """Whether `a < b`, for positions and sizes: those fit 32 bits, whatever their bounds say."""
    known = index_value(a) < index_value(b)
    if isinstance(known, Const):
        return known
    return Apply(boolean, Op.LT, (index_value(a, i32), index_value(b, i32)))


def _in_32_bits(node: Apply) -> Node | None:
    """A comparison or a cast of i64 indices with no 64-bit arithmetic, where that is exact."""
    if node.operands[0].dtype != i64 or not (node.op is Op.CAST or node.dtype == boolean):
        return None
    indices = [index for x in node.operands if (index := as_index(x)) is not None]
    wraps_anyway = node.dtype.is_integer and node.dtype.bits <= 32
    exact = [x for index in indices for x in unwrapped_parts(index)]
    if not wraps_anyway:
        exact += indices
    fit = all(abs(bound) < 1 << 31 for index in exact for bound in coords.bounds(index))
    if len(indices) < len(node.operands) or not fit:
        return None
    operands = tuple(index_value(index, i32) for index in indices)
    if node.op is Op.CAST:
        return operands[0].to(node.dtype)
    return Apply(node.dtype, node.op, operands)
