"""Buffers in WGSL, which has no pointers to cast and no type smaller than a word."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stridewise.coords import Index
from stridewise.dtypes import DType, boolean
from stridewise.kernel import ir
from stridewise.runtime.gpu.shaders import BINDING_BYTES
from stridewise.targets.webgpu.scalars import Scalar, Scalars, lacks, type_of

_WORD = 4


def count_pieces(size: Index) -> int:
    """How many bindings a tensor of `size` bytes takes. Only one of constant size can be split."""
    return max(-(-size // BINDING_BYTES), 1) if isinstance(size, int) else 1


@dataclass(frozen=True)
class Array:
    """A buffer as an array of units, each as wide as its smallest access, and at least a word."""

    name: str
    dtype: DType
    unit_bytes: int
    is_written: bool
    is_atomic: bool
    """Whether threads write parts of words, which they may share."""
    pieces: int
    """How many bindings it takes."""

    @staticmethod
    def of(name: str, accesses: Sequence[ir.Read | ir.Write], pieces: int = 1) -> Array:
        dtype = accesses[0].buffer.dtype
        if dtype.bits == 64:
            raise lacks(dtype)
        reads = [x.result.lanes * dtype.itemsize for x in accesses if isinstance(x, ir.Read)]
        writes = [x.lanes * dtype.itemsize for x in accesses if isinstance(x, ir.Write)]
        unit = max(min(reads + writes), _WORD)
        is_atomic = any(size < _WORD for size in writes)
        return Array(name, dtype, unit, bool(writes), is_atomic, pieces)

    @property
    def unit(self) -> str:
        word = type_of(self.dtype) if self.dtype.itemsize == _WORD else "u32"
        return word if self.unit_bytes == _WORD else f"vec{self.unit_bytes // _WORD}<{word}>"

    @property
    def element(self) -> str:
        return "atomic<u32>" if self.is_atomic else self.unit

    @property
    def bindings(self) -> list[str]:
        return [f"{self.name}_{i}" for i in range(self.pieces)] if self.pieces > 1 else [self.name]

    def read(self, code: Scalars, index: str, lanes: int, mask: Scalar | None) -> list[Scalar]:
        if mask:
            index = code.let(f"select(0i, {index}, {mask})")
        words = []
        for unit in self._units(index, lanes):
            value = self._load(code, unit)
            value = code.let(f"select({self.unit}(), {value}, {mask})" if mask else value)
            count = self.unit_bytes // _WORD
            words += [f"{value}.{part}" for part in "xyzw"[:count]] if count > 1 else [value]
        if self.dtype.itemsize == _WORD:
            return [Scalar(word, self.dtype) for word in words]
        bits, values = 8 * self.dtype.itemsize, []
        for lane in range(lanes):
            word, shift = words[lane * bits // 32], self._shift(index, lanes, lane)
            word = f"i32({word})" if type_of(self.dtype) == "i32" else word
            field = f"extractBits({word}, {shift}, {bits}u)"
            field = f"{field} != 0u" if self.dtype == boolean else field
            values.append(Scalar(code.let(field), self.dtype))
        return values

    def write(self, code: Scalars, index: str, values: Sequence[Scalar]) -> None:
        lanes, bits, words = len(values), 8 * self.dtype.itemsize, [x.text for x in values]
        if bits < 32:
            words = ["0u"] * -(-lanes * bits // 32)
            for lane, value in enumerate(values):
                i, shift = lane * bits // 32, self._shift(index, lanes, lane)
                words[i] = code.let(f"insertBits({words[i]}, u32({value}), {shift}, {bits}u)")
        count = self.unit_bytes // _WORD
        for i, unit in enumerate(self._units(index, lanes)):
            parts = ", ".join(words[i * count : i * count + count])
            for place in self._places(code, unit):
                if not self.is_atomic:
                    code.do(f"{place} = {f'{self.unit}({parts})' if count > 1 else parts};")
                elif lanes * bits >= 32:
                    code.do(f"atomicStore(&{place}, {parts});")
                else:
                    field = f"{(1 << lanes * bits) - 1}u << {self._shift(index, lanes, 0)}"
                    code.do(f"atomicAnd(&{place}, ~({field}));")
                    code.do(f"atomicOr(&{place}, {parts});")

    def _units(self, index: str, lanes: int) -> list[str]:
        """The numbers of the units that an aligned access touches."""
        elements = self.unit_bytes // self.dtype.itemsize
        first = f"u32({index}) / {elements}u" if elements > 1 else f"u32({index})"
        return [f"{first} + {i}u" if i else first for i in range(-(-lanes // elements))]

    def _shift(self, index: str, lanes: int, lane: int) -> str:
        """The bit at which a lane of an 8-bit or 16-bit type starts in its word."""
        bits = 8 * self.dtype.itemsize
        if lanes * bits >= 32:
            return f"{lane * bits % 32}u"
        return f"(u32({index}) % {32 // bits}u * {bits}u + {lane * bits}u)"

    def _load(self, code: Scalars, unit: str) -> str:
        load = "atomicLoad(&{})" if self.is_atomic else "{}"
        if self.pieces == 1:
            return load.format(f"{self.name}[{unit}]")
        value = code.name()
        code.do(f"var {value}: {self.unit};")
        for place in self._places(code, unit):
            code.do(f"{value} = {load.format(place)};")
        return value

    def _places(self, code: Scalars, unit: str) -> Iterator[str]:
        """Yield the unit's place in each binding, inside an `if` that tests for that binding."""
        if self.pieces == 1:
            yield f"{self.name}[{unit}]"
            return
        units, unit = BINDING_BYTES // self.unit_bytes, code.let(unit)
        for i, binding in enumerate(self.bindings):
            with code.block(f"if {unit} / {units}u == {i}u"):
                yield f"{binding}[{unit} % {units}u]"
