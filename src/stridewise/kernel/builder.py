"""Writes kernel statements. Schedules lay out the loops; scalar expressions fill them."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from stridewise import coords
from stridewise.coords import Chain, Index, Shape, Symbol, Var, at_most, bounds, ceil_div, maximum
from stridewise.coords.loops import extents
from stridewise.dtypes import DType, boolean, i32, i64
from stridewise.ir import scalar
from stridewise.ir.nests import Buffer, Load
from stridewise.ir.scalar import Apply, Compound, Const, IndexValue, Node, Op, apply, index_value
from stridewise.ir.stages import Inside, Lookup, inside
from stridewise.kernel import ir
from stridewise.kernel.ir import Cell, Lane, Operand, PerLane, Register, lane_in, lane_of
from stridewise.kernel.math.elementary import Expander, Native, Unlikely, expand
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.kernel.words import EachPart
from stridewise.support.interning import Interned
from stridewise.weights.packing import Matrix, Packing

_STEPS_FOR_A_RUN = 1 << 13
_PREFETCHED_BYTES = 64
_Producer = ir.Get | ir.Shuffle | ir.Read | ir.MatrixProduct | ir.Exchange | ir.Reinterpret


class Held(Node):
    """A value that is already in a register."""

    register: Register
    lane: Lane | None

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.lane,) if self.lane else ()


class Prefetching(Compound):
    """`value`. What `later` would read, at the position that it looks up, is prefetched."""

    value: Node
    later: Node


class KernelBuilder:
    def __init__(self, buffers: Sequence[Buffer], expand: Expander = expand) -> None:
        self._expand = expand
        self._parameters = [ir.Parameter(buffer, i) for i, buffer in enumerate(buffers)]
        self._scratch: list[tuple[Buffer, Index]] = [(ir.MEMO, 1)]
        self._body: list[ir.Statement] = []
        self._known: ChainMap[Interned, Operand] = ChainMap()
        self._defined: set[Var] = {ir.BEGIN, ir.END}
        self._work: ir.Work | None = None
        self._names = (f"k{i}" for i in itertools.count())

    def finish(self, kind: str, schedule: str) -> ir.Kernel:
        used = {getattr(statement, "buffer", None) for statement in ir.statements(self._body)}
        parameters = tuple(p for p in self._parameters if p.buffer in used)
        assert self._work, "the schedule has not declared its work"
        return ir.Kernel(kind, schedule, parameters, tuple(self._scratch), self._work, self._body)

    # Buffers and variables

    def scratch(self, dtype: DType, size: Index) -> Buffer:
        buffer = Buffer(next(self._names), dtype)
        self._scratch.append((buffer, size))
        return buffer

    def packed(self, weights: Buffer, chain: Chain, mixing: Matrix = ()) -> Buffer:
        """The contents of a constant buffer as seen through `chain`, made contiguous."""
        source = next(p.source for p in self._parameters if p.buffer == weights)
        buffer = Buffer(next(self._names), weights.dtype, is_constant=True)
        self._parameters.append(ir.Parameter(buffer, source, Packing(chain, weights.dtype, mixing)))
        return buffer

    def reinterpreted(self, buffer: Buffer, dtype: DType) -> Buffer:
        """A parameter's bytes, read as another type."""
        same = next(p for p in self._parameters if p.buffer == buffer)
        alias = Buffer(next(self._names), dtype, buffer.is_constant)
        self._parameters.append(same._replace(buffer=alias))
        return alias

    def placeholder(self, extent: Index) -> Var:
        """A variable for a template, to be substituted before anything is emitted."""
        return Var(next(self._names), 0, extent - 1)

    def merged(self, axes: Sequence[Var]) -> tuple[Var, dict[Var, Index]]:
        """A placeholder that walks all of `axes`, and each one's value in terms of it."""
        flat = self.placeholder(coords.product(extents(axes)))
        return flat, dict(zip(axes, coords.unflatten(flat, extents(axes))))

    def bind(self, index: Index, low: Index | None = None, high: Index | None = None) -> Index:
        """Compute `index` here, once. The caller may promise tighter bounds."""
        if isinstance(index, int | Var):
            return index
        least, most = bounds(index)
        low, high = (least if low is None else low), (most if high is None else high)
        variable = Var(next(self._names), low, high)
        self._define(variable, index_value(index))
        return variable

    def part(self, extent: Index, start: Index, length: int) -> Index:
        """How much of `extent` lies in a piece of `length`, where `start` begins one such piece."""
        if extent % length == 0:
            return length
        return self.bind(coords.minimum(length, extent - start), 1, length)

    def unflattened(self, index: Index, shape: Shape) -> list[Index]:
        """The coordinates at a row-major offset, each computed here and known to be in range."""
        return [self.bind(i, 0, n - 1) for i, n in zip(coords.unflatten(index, shape), shape)]

    def locate(self, position: Node, low: Index, high: Index) -> Var:
        """A computed integer as an index, clamped so that no data can take it out of range."""
        lane, name = lane_of(position.variables), next(self._names)
        match position:  # Narrow lanes clamp with fewer instructions.
            case Apply(_, Op.CAST, (x,)) if x.dtype == i32 and position.dtype == i64:
                position = x if bounds(high)[1] <= i32.extremes[1] else position
        variable = PerLane(name, low, high, lane) if lane else Var(name, low, high)
        floored = apply(Op.MAX, position, index_value(low, position.dtype))
        self._define(variable, apply(Op.MIN, floored, index_value(high, position.dtype)))
        return variable

    def can_emit(self, node: Node) -> bool:
        return all(v in self._defined or isinstance(v, Symbol) for v in node.variables)

    def _define(self, variable: Var, value: Node) -> None:
        self._body.append(ir.Bind(variable, self._emit(value)))
        self._defined.add(variable)

    # Control flow

    @contextmanager
    def _inside(self, body: list[ir.Statement]) -> Iterator[None]:
        outer = self._body, self._known
        self._body, self._known = body, self._known.new_child()
        yield
        self._body, self._known = outer

    @contextmanager
    def loop(self, end: Index, begin: Index = 0) -> Iterator[Index]:
        if end - begin == 1:
            with self._inside(self._body):
                yield begin
            return
        statement = ir.Loop(Var(next(self._names), begin, end - 1))
        self._defined.add(statement.variable)
        if not at_most(end, begin):
            self._body.append(statement)
        with self._inside(statement.body):
            yield statement.variable

    @contextmanager
    def loops(self, axes: Iterable[Var]) -> Iterator[dict[Var, Index]]:
        """Nested loops over `axes`, the first outermost. Yields the value of each."""
        with ExitStack() as nested:
            yield {v: nested.enter_context(self.loop(v.extent)) for v in axes}

    @contextmanager
    def when(self, condition: Node) -> Iterator[None]:
        held = self._emit(condition)
        if isinstance(held, Const):
            body = self._body if held.bits else []
        else:
            body = []
            self._body.append(ir.If(held, body=body))
        with self._inside(body):
            yield

    @contextmanager
    def vector(self, start: Index, width: int, end: Index) -> Iterator[Index]:
        """The positions from `start` on, of which those before `end` count. At least one does."""
        with self.when(self._below(start, end)):
            yield self.lanes(start, width, end)

    def lanes(self, start: Index, width: int, end: Index | None = None) -> Index:
        """`width` positions from `start` on. With no `end`, all of them count."""
        lane = Lane(next(self._names), 0, width - 1, start, start + width if end is None else end)
        self._defined.add(lane)
        return lane.position if width > 1 else start

    def vectors(
        self, extent: Index, width: int, unroll: int = 0, short_tail: bool = False
    ) -> Iterator[Index]:
        """Walk `extent` in vectors: the caller's loop body runs for the whole ones and the tail.

        Up to `unroll` whole ones need no loop. A short tail has only the lanes it may need.
        """
        whole, rest = extent // width, extent % width
        if isinstance(whole, int) and whole <= unroll:
            for start in range(0, whole * width, width):
                with self.vector(start, width, start + width) as at:
                    yield at
        else:
            with self.loop(whole) as i, self.vector(i * width, width, i * width + width) as at:
                yield at
        if rest != 0:
            lanes = 1 << (bounds(rest)[1] - 1).bit_length() if short_tail else width
            with self.vector(whole * width, lanes, extent) as at:
                yield at

    def share(self, units: Index, least: Index, grain: Index = 1) -> tuple[Index, Index]:
        """Declare the kernel's work. Returns this run's first unit, and the one after its last."""
        self._work = ir.Work(units, grain, least)
        begin, end = (Var(next(self._names), 0, units) for _ in range(2))
        self._define(begin, index_value(ir.BEGIN))
        self._define(end, index_value(ir.END))
        return begin, end

    @contextmanager
    def parallel(self, tasks: Index, steps: Index = 1, grain: Index = 1) -> Iterator[Index]:
        """Loop over this run's share of `tasks`, each of which takes about `steps` scalar steps."""
        begin, end = self.share(tasks, ceil_div(_STEPS_FOR_A_RUN, maximum(steps, 1)), grain)
        with self.loop(end, begin) as task:
            yield task

    @contextmanager
    def once_for(self, identity: Index) -> Iterator[None]:
        """Run the block, unless this thread's last time through it was for the same `identity`."""
        with self.when(self.load_whole(ir.MEMO, 0, 1).ne(index_value(identity))):
            self.store(ir.MEMO, 0, index_value(identity))
            yield

    # Values

    def hold(self, node: Node) -> Node:
        """Evaluate `node` here and now."""
        held = self._emit(node)
        return held if isinstance(held, Const) else Held(node.dtype, held, lane_of(node.variables))

    def cell(self, initial: Node, lanes: int = 1) -> Cell:
        cell = Cell(initial.dtype, lanes)
        self.set(cell, initial)
        return cell

    def set(self, cell: Cell, value: Node) -> None:
        self._body.append(ir.Set(cell, self._emit(value)))

    def get(self, cell: Cell, at: Index = 0) -> Node:
        """The cell's value, whose lanes stand for the positions `at`."""
        return self._result(ir.Get(Register(cell.dtype, cell.lanes), cell), at)

    def shuffle(self, first: Node, second: Node, picks: Sequence[int]) -> Node:
        a, b = self._emit(first), self._emit(second)
        assert isinstance(a, Register) and isinstance(b, Register)
        return self._result(ir.Shuffle(Register(first.dtype, len(picks)), a, b, tuple(picks)))

    def join(self, parts: Sequence[Node], at: Index = 0) -> Node:
        """One vector of all the parts' lanes, which stand for the positions `at`."""
        held = self._joined([self._emit(part) for part in parts])
        return Held(held.dtype, held, lane_in(at))

    def multiply_add(self, instruction: MatrixInstruction, a: Node, b: Node, c: Node) -> Node:
        """`a @ b.T + c`, for operands that are laid out as the instruction takes them."""
        if instruction.k == 1:
            return scalar.fma(a, b, c)
        result = Register(c.dtype, instruction.c.count)
        operands = tuple(map(self._register, (a, b, c)))
        return self._result(ir.MatrixProduct(result, instruction, operands))

    def across_lanes(self, combine: Callable[[Node, Node], Node], cell: Cell) -> Node:
        """Combine the lanes of a cell, pairwise."""
        value, count = self.get(cell), cell.lanes
        while count > 1:
            count //= 2
            low, high = (self.shuffle(value, value, range(i, i + count)) for i in (0, count))
            value = self.hold(combine(low, high))
        return value

    def store(self, buffer: Buffer, offset: Index, value: Node) -> None:
        held = self._emit(value)
        lane = lane_in(offset)
        if lane and not lane_in(first := _first(offset)):
            count = lane.end - lane.start
            if isinstance(count, int) and 0 < count < lane.count:  # Masks are slow on AMD's chips.
                whole = self.get(self.cell(value, lane.count))
                self.store_whole(buffer, first, self.shuffle(whole, whole, range(count)), count)
                return
        tail = inside(lane.tail if lane else ())
        varies = lane in tail.variables
        with self.when(inside(()) if varies else tail):
            mask = self._register(tail) if varies else None
            lanes = lane.count if lane else 1
            self._body.append(ir.Write(_first(offset), buffer, mask, held, lanes))

    def store_whole(self, buffer: Buffer, offset: Index, value: Node, lanes: int) -> None:
        """Store a vector at consecutive addresses, with no regard for a tail."""
        self._body.append(ir.Write(offset, buffer, None, self._emit(value), lanes))

    def load_whole(self, buffer: Buffer, offset: Index, lanes: int, at: Index = 0) -> Node:
        """Load a vector here and now. Its lanes stand for the positions `at`."""
        return self._result(ir.Read(offset, buffer, None, Register(buffer.dtype, lanes)), at)

    def window(self, read: Load, span: int) -> Buffer:
        """A buffer of the `span` elements from `read` on, or of zeros if its checks fail."""
        result = Buffer(next(self._names), read.dtype)
        valid = self._register(inside(read.checks))
        self._body.append(ir.Window(read.offset, read.buffer, valid, span, result))
        return result

    def add(self, statement: ir.TileStatement) -> None:
        self._body.append(statement)

    def prefetch(self, buffer: Buffer, offset: Index) -> None:
        """Ask for one address ahead of its use. Where each lane has its own, nothing is asked."""
        if not lane_in(offset):
            self._body.append(ir.Prefetch(offset, buffer))

    def _result(self, statement: _Producer, at: Index = 0) -> Node:
        """Emit `statement`. The lanes of its result stand for the positions `at`."""
        self._body.append(statement)
        return Held(statement.result.dtype, statement.result, lane_in(at))

    def _as_lanes_of(self, node: Node, dtype: DType) -> Node:
        value = self._register(node)
        lanes = value.lanes * value.dtype.bits // dtype.bits
        return self._result(ir.Reinterpret(Register(dtype, lanes), value))

    def _register(self, node: Node) -> Register:
        """`node` in a register, even if it is a constant."""
        return self._joined([self._emit(node)])

    def _joined(self, parts: Sequence[Operand]) -> Register:
        if len(parts) == 1 and isinstance(parts[0], Register):
            return parts[0]
        lanes = sum(part.lanes if isinstance(part, Register) else 1 for part in parts)
        result = Register(parts[0].dtype, lanes)
        self._body.append(ir.Join(result, tuple(parts)))
        return result

    def _emit(self, root: Node) -> Operand:
        """Vectorize `root`: whatever depends on a lane is a vector, and the rest stays scalar.

        Results are reused for as long as their block lasts, loads included. So a schedule that
        reads a buffer, writes it and reads it again does so in separate blocks.
        """
        stack = [root]
        while stack:
            node = stack[-1]
            eager = node.operands if isinstance(node, Apply) else ()
            if node in self._known:
                stack.pop()
            elif missing := [x for x in eager if x not in self._known]:
                stack += reversed(missing)
            else:
                self._known[node] = self._instruction(node)
        return self._known[root]

    def _instruction(self, node: Node) -> Operand:
        lane = lane_of(node.variables)
        result = Register(node.dtype, lane.count if lane else 1)
        match node:
            case Const():
                return node
            case Held(_, register, _):
                return register
            case Apply(dtype, op, operands):
                if expansion := self._expand(node):
                    return self._emit(expansion)
                held = tuple(self._known[x] for x in operands)
                lanes = max(x.lanes if isinstance(x, Register) else 1 for x in held)
                result = Register(dtype, lanes)
                self._body.append(ir.Compute(result, op, held))
            case Native(_, op, operands):
                self._body.append(ir.Compute(result, op, tuple(map(self._emit, operands))))
            case IndexValue(_, index):
                self._body.append(ir.IndexToInt(index, result))
            case Inside(_, (check,)):
                self._body.append(ir.InBounds(*check, result))
            case Inside(_, (first, *rest)):
                return self._emit(Inside(boolean, (first,)) & Inside(boolean, tuple(rest)))
            case Load(_, buffer, offset, checks):
                if lane and not lane_in(offset):
                    return self._broadcast_load(node, lane)
                if lane and lane in coords.variables(offset):
                    checks += lane.tail
                valid = self._emit(inside(checks))
                if isinstance(valid, Const) and not valid.bits:
                    return scalar.const(0, node.dtype)
                mask = valid if isinstance(valid, Register) else None
                self._body.append(ir.Read(_first(offset), buffer, mask, result))
            case Lookup(_, variable, position, body):
                bound = self.locate(position, variable.low, variable.high)
                return self._emit(scalar.substitute(body, {variable: bound}))
            case Prefetching(_, wanted, later):
                self._prefetch_read(later)
                return self._emit(wanted)
            case EachPart(dtype, word, part, body):
                if lane_of(body.variables):  # What varies by the word has too few lanes.
                    return self._emit(node.one_by_one())
                parts = self._as_lanes_of(word, part.dtype)
                return self._emit(self._as_lanes_of(scalar.substitute(body, {part: parts}), dtype))
            case Unlikely(_, condition, unusual, usual):
                value = self.cell(usual, result.lanes)
                with self.when(self.across_lanes(Node.__or__, self.cell(condition, result.lanes))):
                    self.set(value, scalar.select(condition, unusual, usual))
                self._body.append(ir.Get(result, value))
            case _:
                raise AssertionError(f"a schedule must replace {type(node).__name__} nodes")
        return result

    def _prefetch_read(self, read: Node) -> None:
        if isinstance(read, Lookup):
            found = self.locate(read.position, read.variable.low, read.variable.high)
            read = scalar.substitute(read.body, {read.variable: found})
        if isinstance(read, Load):
            lane = lane_in(read.offset)
            for start in range(
                0, lane.count if lane else 1, _PREFETCHED_BYTES // read.dtype.itemsize
            ):
                self.prefetch(read.buffer, ir.first_of(read.offset) + start)

    def _below(self, a: Index, b: Index) -> Node:
        return index_value(a) < index_value(b)

    def _broadcast_load(self, read: Load, lane: Lane) -> Operand:
        """Read one address that is valid for only some lanes, if any of those lanes counts."""
        valid = inside(read.checks + lane.tail)
        value = self.cell(scalar.const(0, read.dtype))
        with self.when(self.across_lanes(Node.__or__, self.cell(valid, lane.count))):
            self.set(value, Load(read.dtype, read.buffer, read.offset, ()))
        return self._emit(scalar.select(valid, self.get(value), 0))


def _first(offset: Index) -> Index:
    """The first lane's offset if the lanes are consecutive, else the offsets of all."""
    lane = lane_in(offset)
    is_computed = any(isinstance(v, PerLane) for v in coords.variables(offset))
    if lane and not is_computed and coords.stride(offset, lane) == 1:
        return coords.substitute(offset, {lane: 0})
    return offset
