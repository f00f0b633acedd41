"""The statements that every LLVM target spells alike: arithmetic, control flow and indices."""

from __future__ import annotations

from abc import abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stridewise.coords import Index, Symbol, Var, atoms, bounds, product
from stridewise.coords.arithmetic import last_operation
from stridewise.coords.expr import terms
from stridewise.dtypes import DType, boolean, i32, i64, u8
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import Const, const
from stridewise.kernel import ir
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.targets.llvm.instructions import Instructions, Typed, literal


def stored(dtype: DType) -> DType:
    return u8 if dtype == boolean else dtype


def fits_32_bits(index: Index) -> bool:
    """Whether every intermediate value of `index` fits 32 bits."""
    parts = [index, *(x for atom in atoms(index) for x in (atom, *atom.operands))]
    reach = (sum(max(map(abs, bounds(product(m) * c))) for m, c in terms(x).items()) for x in parts)
    return max(reach) < 1 << 31


class Printer(Instructions):
    """A target adds the function around the body, and the statements that touch memory."""

    def __init__(self) -> None:
        super().__init__()
        self._registers: dict[ir.Register, Typed] = {}
        self._cells: dict[ir.Cell, str] = {}
        self._pointers: dict[Buffer, str] = {}
        self._symbols: dict[Symbol, Typed] = {}
        self._variables: dict[Var, Typed] = {}
        self._indices: ChainMap[tuple[Index, DType], Typed] = ChainMap()

    def _statements(self, body: list[ir.Statement]) -> None:
        for statement in body:
            result = self._statement(statement)
            if result:
                self._registers[statement.result] = result  # type: ignore[attr-defined]

    def _statement(self, statement: ir.Statement) -> Typed | None:
        match statement:
            case ir.Compute(result, op, operands):
                values = [self._operand(x, result.lanes) for x in operands]
                return self.compute(op, result.dtype, values)
            case ir.Shuffle(result, first, second, picks):
                a, b = self._registers[first], self._registers[second]
                if len(picks) == 1:
                    return self.value(f"extractelement {a}, i32 {picks[0]}", a.dtype)
                mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {i}' for i in picks)}>"
                return self.value(f"shufflevector {a}, {b}, {mask}", a.dtype, result.lanes)
            case ir.Join(_, operands):
                parts = (
                    literal(x) if isinstance(x, Const) else self._registers[x] for x in operands
                )
                return self.vector([x for part in parts for x in self.elements(part)])
            case ir.MatrixProduct(_, instruction, operands):
                return self._matrix_product(instruction, *(self._registers[x] for x in operands))
            case ir.IndexToInt(index, result):
                return self.splat(self._index(index, result.dtype), result.lanes)
            case ir.InBounds(index, size, result):
                is_small = result.lanes > 1 and fits_32_bits(index) and fits_32_bits(size)
                word = i32 if is_small else self._word(index, size)
                sides = (self.splat(self._index(x, word), result.lanes) for x in (index, size))
                return self.instruction("icmp ult", *sides)
            case ir.Bind(variable, value):
                lane = ir.lane_of([variable])
                self._variables[variable] = self._operand(value, lane.count if lane else 1)
            case ir.Get(result, cell):
                kind = Typed("", cell.dtype, cell.lanes).type
                return self.value(f"load {kind}, ptr {self._cells[cell]}", cell.dtype, cell.lanes)
            case ir.Set(cell, value):
                place = self._cells.setdefault(cell, self.name("%cell"))
                self.do(f"store {self._operand(value, cell.lanes)}, ptr {place}")
            case ir.Loop(variable):
                self._loop(variable, statement.body)
            case ir.If(condition):
                with self._branch(self._registers[condition]):
                    self._statements(statement.body)
            case _:
                raise AssertionError(f"this target has no {type(statement).__name__}")
        return None

    def _operand(self, operand: ir.Operand, lanes: int) -> Typed:
        if isinstance(operand, Const):
            return literal(operand, lanes)
        return self.splat(self._registers[operand], lanes)

    def elements(self, x: Typed) -> list[Typed]:
        return [self.extract(x, lane) for lane in range(x.lanes)]

    def vector(self, elements: Sequence[Typed]) -> Typed:
        if len(elements) == 1:
            return elements[0]
        result = Typed("poison", elements[0].dtype, len(elements))
        for lane, x in enumerate(elements):
            result = result._replace(text=self.assign(f"insertelement {result}, {x}, i32 {lane}"))
        return result

    @abstractmethod
    def _matrix_product(
        self, instruction: MatrixInstruction, a: Typed, b: Typed, c: Typed
    ) -> Typed: ...

    # Control flow

    @contextmanager
    def _branch(self, condition: Typed) -> Iterator[str]:
        """A block that runs if `condition` holds. Yields its label."""
        taken, after = self.name("then"), self.name("end")
        self.do(f"br {condition}, label %{taken}, label %{after}")
        self.lines.append(f"{taken}:")
        self._indices = self._indices.new_child()
        yield taken
        self._indices = self._indices.parents
        self.do(f"br label %{after}")
        self.lines.append(f"{after}:")

    def _loop(self, variable: Var, body: list[ir.Statement]) -> None:
        word = self._word(variable.low, variable.high + 1)
        begin, end = self._index(variable.low, word), self._index(variable.high + 1, word)
        head, latch, done, following = (self.name(x) for x in ("loop", "latch", "done", "%next"))
        with self._branch(self.instruction("icmp slt", begin, end)) as entry:
            self.do(f"br label %{head}")
            self.lines.append(f"{head}:")
            sources = f"[{begin.text}, %{entry}], [{following}, %{latch}]"
            i = self.value(f"phi {begin.type} {sources}", word)
            self._variables[variable] = i
            self._statements(body)
            self.do(f"br label %{latch}")
            self.lines.append(f"{latch}:")
            self.do(f"{following} = add nsw {i}, 1")
            more = self.instruction("icmp slt", Typed(following, word), end)
            self.do(f"br {more}, label %{head}, label %{done}")
            self.lines.append(f"{done}:")

    # Indices

    def _word(self, *indices: Index) -> DType:
        """The type that a check, a loop or an address computes `indices` in."""
        return i32 if all(map(fits_32_bits, indices)) else i64

    def _index(self, index: Index, dtype: DType = i64) -> Typed:
        """The value of `index`: a vector if it depends on a lane."""
        if isinstance(index, int):
            return literal(const(index, dtype))
        if (index, dtype) not in self._indices:
            self._indices[index, dtype] = self._computed(index, dtype)
        return self._indices[index, dtype]

    def _computed(self, index: Index, dtype: DType) -> Typed:
        if isinstance(index, ir.Lane):
            numbers = ", ".join(f"i{dtype.bits} {i}" for i in range(index.count))
            return Typed(f"<{numbers}>" if index.count > 1 else "0", dtype, index.count)
        if isinstance(index, Symbol):
            return self.cast(self._symbols.setdefault(index, Typed(self.name("%size"), i64)), dtype)
        if isinstance(index, Var):
            return self.cast(self._variables[index], dtype)
        operation = last_operation(index, dtype.bits)
        sides = [self._index(x, dtype) for x in operation.sides(dtype.bits)]
        a, b = (self.splat(x, max(side.lanes for side in sides)) for x in sides)
        if operation.opcode == "smin":
            return self.intrinsic("smin", a, b)
        if operation.opcode in ("floordiv", "floormod"):
            remainder = self.instruction("srem", a, b)
            top_bit = literal(const(dtype.bits - 1, dtype), a.lanes)
            sign = self.instruction("ashr", remainder, top_bit)
            if operation.opcode == "floordiv":
                return self.instruction("add", self.instruction("sdiv", a, b), sign)
            return self.instruction("add", remainder, self.instruction("and", sign, b))
        flags = (" nuw" if operation.nuw else "") + (" nsw" if operation.nsw else "")
        return self.instruction(operation.opcode + flags, a, b)
