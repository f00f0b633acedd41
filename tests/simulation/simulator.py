"""Runs a GPU kernel thread by thread, and raises a `Fault` where a GPU would go astray.

Every thread has its own registers, but NumPy steps many at once: a register is an array of
[lane, workgroup, thread], and a mask says which threads have taken the current branch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from simulation.memory import Fault, Memory, SharedMemory, Traffic
from stridewise import coords
from stridewise.coords import Index, Symbol, Var
from stridewise.coords.expr import Sum
from stridewise.dtypes import Array
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import Const
from stridewise.kernel import ir
from stridewise.kernel.gpu.chip import VECTOR_BYTES, Gpu
from stridewise.kernel.matrix import ELEMENT, THREAD, Fragment, MatrixInstruction

_THREADS_AT_ONCE = 1 << 15


def simulate(
    kernel: ir.Kernel,
    arguments: Sequence[Array],
    sizes: Mapping[Symbol, int],
    gpu: Gpu,
    traffic: Traffic | None = None,
) -> None:
    """Run `kernel` on a flat array for each parameter, already packed, and add to `traffic`."""
    grid = kernel.grid
    assert grid, "a kernel for the CPU has no threads to simulate"
    groups, threads = (coords.evaluate(v.extent, sizes) for v in (grid.group, grid.thread))
    shared_bytes = sum(buffer.dtype.itemsize * size for buffer, size in grid.shared)
    if threads > gpu.threads or shared_bytes > gpu.shared_bytes:
        raise Fault("too large", f"{threads} threads and {shared_bytes} bytes in a workgroup")
    written = {s.buffer for s in ir.statements(kernel.body) if isinstance(s, ir.Write)}
    memories = {
        buffer: Memory(buffer.name, data.view(buffer.dtype.numpy), buffer in written)
        for (buffer, _, _), data in zip(kernel.parameters, arguments, strict=True)
    }
    step = max(_THREADS_AT_ONCE // threads, 1)
    for first in range(0, groups, step):
        some = range(first, min(first + step, groups))
        _Workgroups(grid, some, memories, sizes, gpu, traffic).run(kernel.body)


class _Workgroups:
    def __init__(
        self,
        grid: ir.Grid,
        groups: range,
        memories: Mapping[Buffer, Memory],
        sizes: Mapping[Symbol, int],
        gpu: Gpu,
        traffic: Traffic | None,
    ) -> None:
        self.gpu, self.traffic = gpu, traffic
        self.shape = len(groups), grid.thread.bounds[1] + 1
        group, thread = np.array(groups)[:, None], np.arange(self.shape[1])[None]
        self.ids = group * self.shape[1] + thread
        self.variables: dict[Var, Any] = {grid.group: group, grid.thread: thread}
        self.variables.update(sizes.items())
        self.fixed = frozenset(self.variables)
        self.constant_indices: dict[Index, Any] = {}
        self.shared = {
            buffer: SharedMemory(buffer.name, np.zeros(len(groups) * n, buffer.dtype.numpy), n)
            for buffer, n in grid.shared
        }
        self.memories = {**memories, **self.shared}
        self.registers: dict[ir.Register, Array] = {}
        self.cells: dict[ir.Cell, Array] = {}
        self.active = np.ones(self.shape, bool)
        self.batches, self.iterations = np.zeros((2, *self.shape), np.int64)

    def run(self, body: Iterable[ir.Statement], taken: Any = True) -> None:
        outer, self.active = self.active, self.active & taken
        known = len(self.registers)
        for statement in body if self.active.any() else ():
            if (value := self._execute(statement)) is not None:
                self.registers[statement.result] = value  # type: ignore[attr-defined]
        while len(self.registers) > known:  # A register ends with its block.
            self.registers.popitem()
        self.active = outer

    def _execute(self, statement: ir.Statement) -> Array | None:
        match statement:
            case ir.Compute(result, op, operands):
                return op.compute(result.dtype, *map(self._value, operands))
            case ir.Get(_, cell):
                return self.cells[cell]
            case ir.Set(cell, operand):
                value = self._value(operand)
                is_partial = cell in self.cells and not self.active.all()
                value = np.where(self.active, value, self.cells[cell]) if is_partial else value
                self.cells[cell] = value
            case ir.Shuffle(_, first, second, picks):
                is_first = max(picks) < first.lanes
                return self._joined([first] if is_first else [first, second])[list(picks)]
            case ir.Join(_, operands):
                return self._joined(operands)
            case ir.IndexToInt(index, result):
                return _as_register(self._index(index)).astype(result.dtype.numpy)
            case ir.InBounds(index, size):
                position = self._index(index)
                return _as_register((position >= 0) & (position < self._index(size)))
            case ir.Bind(variable, operand):
                self._bind(variable, self._value(operand)[0].astype(np.int64))
            case ir.ReadMatrices(index, buffer, _, result):
                self._require(self.gpu.reads_matrices and buffer in self.shared, "such a read")
                self._together(self.gpu.wave, "a read of matrices")
                return self._read_matrices(buffer, index, result.lanes)
            case ir.Read(index, buffer, mask, result):
                return self._read(buffer, index, mask, result.lanes)
            case ir.Write(index, buffer, mask, operand, lanes):
                where, places, threads = self._access(buffer, index, mask, lanes, is_write=True)
                values = self._whole(self._value(operand), lanes)[:, where].ravel()
                self.memories[buffer].write(places, threads, values)
            case ir.Loop(variable):
                self._loop(variable, statement.body)
            case ir.If(condition):
                self.run(statement.body, self.registers[condition][0])
            case _:
                return self._cooperate(statement)
        return None

    def _cooperate(self, statement: ir.Statement) -> Array | None:
        match statement:
            case ir.Barrier():
                self._together(self.shape[1], "a barrier")
                for memory in self.shared.values():
                    memory.synchronize(self.active[:, 0])
            case ir.Exchange(_, value, distance):
                self._require(distance < self.gpu.wave, "an exchange beyond its waves")
                self._together(self.gpu.wave, "an exchange")
                return self._whole(self._value(value), 1)[..., np.arange(self.shape[1]) ^ distance]
            case ir.MatrixProduct(_, instruction, operands):
                self._require(instruction in self.gpu.matrices, f"the instruction {instruction}")
                self._together(instruction.wave, "a matrix instruction")
                held = (self._whole(self.registers[x], x.lanes) for x in operands)
                return matrix_product(instruction, *held)
            case ir.Copy(index, buffer, mask, into, place, lanes):
                span = lanes * buffer.dtype.itemsize
                self._require(self.gpu.copies_asynchronously and span >= 4, "such a copy")
                values = self._read(buffer, index, mask, lanes)
                where, places, threads = self._access(into, place, None, lanes, is_write=True)
                batches = np.tile(self.batches[where], lanes)
                self.shared[into].start_copy(places, threads, values[:, where].ravel(), batches)
            case ir.Commit():
                self.batches += self.active
            case ir.Wait(pending):
                finished = np.where(self.active, self.batches - pending, 0).ravel()
                for memory in self.shared.values():
                    memory.finish_copies(self.ids[0, 0], finished)
            case _:
                self._require(False, type(statement).__name__)
        return None

    def _require(self, is_there: bool, feature: str) -> None:
        if not is_there:
            raise Fault("unsupported", f"{self.gpu.name} does not have {feature}")

    def _together(self, count: int, what: str) -> None:
        teams = self.active.reshape(-1, count)
        if (teams != teams[:, :1]).any():
            raise Fault("divergence", f"only some of {count} threads reach {what}")

    def _bind(self, variable: Var, value: Array) -> None:
        """Its range is a promise, on which checks were dropped."""
        low, high = variable.bounds
        if (self.active & ((value < low) | (value > high))).any():
            raise Fault("out of bounds", f"{variable} leaves its range, {low} to {high}")
        self.variables[variable] = value

    def _loop(self, variable: Var, body: list[ir.Statement]) -> None:
        low, count = self._index(variable.low), self._index(variable.extent)
        for i in range(np.where(self.active, count, 0).max()):
            self.variables[variable] = low + i
            self.iterations += self.active & (i < count)
            self.run(body, i < count)
        if self.gpu.loop_budget and self.iterations.max() > self.gpu.loop_budget:
            raise Fault("too long", f"a thread's loops run {self.iterations.max()} times")

    # Values

    def _value(self, operand: ir.Operand) -> Array:
        """With one entry along any axis on which it does not vary."""
        return (
            _as_register(operand.array) if isinstance(operand, Const) else self.registers[operand]
        )

    def _whole(self, value: Array, lanes: int) -> Array:
        shape = (lanes, *self.shape)
        return value if value.shape == shape else np.broadcast_to(value, shape)

    def _joined(self, operands: Sequence[ir.Operand]) -> Array:
        parts = [self._whole(self._value(x), getattr(x, "lanes", 1)) for x in operands]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def _index(self, index: Index) -> Any:
        if isinstance(index, int):
            return index
        if index in self.constant_indices:
            return self.constant_indices[index]
        if isinstance(index, Sum):
            value = sum(c * math.prod(map(self._index, m)) for m, c in index.summands)
        else:
            value = coords.evaluate(index, self.variables, np.minimum)
        if index.variables <= self.fixed:
            self.constant_indices[index] = value
        return value

    # Memory

    def _read(self, buffer: Buffer, index: Index, mask: ir.Register | None, lanes: int) -> Array:
        where, places, threads = self._access(buffer, index, mask, lanes, is_write=False)
        values = np.zeros((lanes, *self.shape), buffer.dtype.numpy)
        values[:, where] = self.memories[buffer].read(places, threads).reshape(lanes, -1)
        return values

    def _read_matrices(self, buffer: Buffer, index: Index, lanes: int) -> Array:
        lane, thread = np.indices((lanes, self.shape[1]))
        per_word = lanes // 4
        source = thread - thread % 32 + lane // per_word * 8 + thread % 32 // 4
        lines = self._read(buffer, index, None, lanes)
        return lines[thread % 4 * per_word + lane % per_word, :, source].transpose(0, 2, 1)

    def _access(
        self, buffer: Buffer, index: Index, mask: ir.Register | None, lanes: int, is_write: bool
    ) -> tuple[Array, Array, Array]:
        """Which threads take part. Then, lane by lane, their places in memory and their numbers."""
        where = self.active & self.registers[mask][0] if mask else self.active
        offsets, memory = np.broadcast_to(self._index(index), self.shape), self.memories[buffer]
        starts, span = offsets[where], lanes * buffer.dtype.itemsize
        if (outside := (starts < 0) | (starts + lanes > memory.size)).any():
            detail = f"{buffer.name} has {memory.size} elements, and none at {starts[outside][0]}"
            raise Fault("out of bounds", detail)
        if span > VECTOR_BYTES or (starts % lanes).any():
            raise Fault("misaligned", f"{span} bytes of {buffer.name} at {index}")
        if self.traffic:
            addresses = np.where(where, offsets * buffer.dtype.itemsize, -1)
            if buffer in self.shared:
                self.traffic.count_shared(addresses, span)
            else:
                self.traffic.count_global(addresses, span, is_write)
        if buffer in self.shared:
            starts = starts + np.nonzero(where)[0] * memory.size
        return where, (starts + np.arange(lanes)[:, None]).ravel(), np.tile(self.ids[where], lanes)


def _as_register(value: Any) -> Array:
    return np.array(value, ndmin=3)


def places(fragment: Fragment, wave: int) -> tuple[Array, Array]:
    """The rows and the columns, each as [element, thread]."""
    element, thread = np.indices((fragment.count, wave))
    values = {THREAD: thread, ELEMENT: element}
    return coords.evaluate(fragment.row, values), coords.evaluate(fragment.column, values)


def matrix_product(instruction: MatrixInstruction, a: Array, b: Array, c: Array) -> Array:
    """The result, for registers of [element, ...] whose threads end in whole waves."""
    m, n, k, wave = instruction.m, instruction.n, instruction.k, instruction.wave

    def gathered(fragment: Fragment, held: Array, *shape: int) -> Array:
        matrices = np.empty((*shape, held[0].size // wave))
        matrices[places(fragment, wave)] = held.reshape(fragment.count, -1, wave).transpose(0, 2, 1)
        return matrices

    if instruction.is_tf32:
        rounded = ((x.view(np.uint32) + 0x1000 & 0xFFFFE000).view(np.float32) for x in (a, b))
        a, b = (np.where(np.isnan(x), x, y) for x, y in zip((a, b), rounded))
    with np.errstate(all="ignore"):
        left, right = gathered(instruction.a, a, m, k), gathered(instruction.b, b, n, k)
        total = np.einsum("mkw,nkw->mnw", left, right) + gathered(instruction.c, c, m, n)
        held: Array = total[places(instruction.c, wave)].transpose(0, 2, 1).astype(np.float32)
    if instruction.truncates_sums:
        held = (held.view(np.uint32) & 0xFFFFFC00).view(np.float32)
    return held.reshape(c.shape)
