"""MLIR's types, and the constants that have them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stridewise import dtypes
from stridewise.coords import Shape
from stridewise.dtypes import Array, DType, Kind
from stridewise.errors import VerificationError
from stridewise.ir.scalar import Const, const

MAX_RANK = 32


def element_name(dtype: DType) -> str:
    if dtype.kind is Kind.COMPLEX:
        return f"complex<f{dtype.bits // 2}>"
    if not dtype.is_float:
        return f"i{dtype.bits}"
    return "bf16" if dtype == dtypes.bf16 else f"f{dtype.bits}{dtype.variant.upper()}"


ELEMENTS = {
    **{element_name(t): t for t in dtypes.BY_NAME.values() if t.kind is not Kind.UINT},
    **{f"si{t.bits}": t for t in dtypes.BY_NAME.values() if t.kind is Kind.INT},
    **{f"ui{t.bits}": t for t in dtypes.BY_NAME.values() if t.kind is Kind.UINT},
    "index": dtypes.i64,
}


class Type(NamedTuple):
    element: str
    shape: tuple[int | None, ...] | None = None
    """None for a scalar. A size of None is `?`."""

    @staticmethod
    def of(dtype: DType, shape: Shape | None = None) -> Type:
        if shape is None:
            return Type(element_name(dtype))
        return Type(element_name(dtype), tuple(n if isinstance(n, int) else None for n in shape))

    @property
    def dtype(self) -> DType:
        """The element type. An integer is signed, as all are inside an imported program."""
        return ELEMENTS[self.element.replace("ui", "i")]

    def __str__(self) -> str:
        if self.shape is None:
            return self.element
        sizes = "".join("?x" if n is None else f"{n}x" for n in self.shape)
        return f"tensor<{sizes}{self.element}>"


class FunctionType(NamedTuple):
    inputs: tuple[Type, ...]
    results: tuple[Type, ...]


@dataclass(frozen=True, eq=False)
class Literal:
    """A typed constant."""

    type: Type
    data: Array | str
    """The elements, or a splat as an array of rank 0, or the name of a resource."""


def from_words(words: list[str], dtype: DType) -> Array:
    """The elements that MLIR's decimal, hex and boolean literals stand for."""
    if dtype.kind is Kind.COMPLEX:
        raise VerificationError("complex numbers can only be read from a resource")
    try:
        if dtype.is_float:
            return _floats(words, dtype)
        values = [
            int(w == "true") if w[0] in "tf" else int(w, 16 if "x" in w else 10) for w in words
        ]
    except ValueError:
        raise VerificationError(f"not all of these are literals of {element_name(dtype)}") from None
    if values and not -(1 << dtype.bits - 1) <= min(values) <= max(values) < 1 << dtype.bits:
        raise VerificationError(f"a literal does not fit in {element_name(dtype)}")
    bits = [value % (1 << dtype.bits) for value in values]
    return np.array(bits, f"u{dtype.itemsize}").view(dtype.numpy)


def _floats(words: list[str], dtype: DType) -> Array:
    patterns = {i: int(word, 16) for i, word in enumerate(words) if "x" in word}
    if not all(0 <= bits < 1 << dtype.bits for bits in patterns.values()):
        raise VerificationError(f"a bit pattern does not fit in {element_name(dtype)}")
    with np.errstate(over="ignore"):
        values = np.array([0.0 if "x" in w else float(w) for w in words]).astype(dtype.numpy)
    values.view(f"u{dtype.itemsize}")[list(patterns)] = list(patterns.values())
    return values


def from_bytes(data: bytes | memoryview, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The array in little-endian `data`, which holds either every element or a splat."""
    count = math.prod(shape)
    if dtype == dtypes.boolean:
        octets = np.frombuffer(data, np.uint8)
        if len(data) == count:  # Up to LLVM 22, only resources spend a byte on each.
            return (octets & 1).astype(bool).reshape(shape)
        if len(data) == -(-count // 8):
            return np.unpackbits(octets, count=count, bitorder="little").view(bool).reshape(shape)
        if bytes(data) in (b"\0", b"\1", b"\xff"):
            return np.array(bool(data[0]))
    elif len(data) in (count * dtype.itemsize, dtype.itemsize if dtype.bits <= 64 else None):
        array = np.require(np.frombuffer(data, dtype.numpy), requirements="A")
        return array.reshape(shape if array.size == count else ())
    raise VerificationError(f"{len(data)} bytes are not {count} elements of {element_name(dtype)}")


def word(value: Const) -> str:
    """A literal that reads back as the same bits."""
    dtype = value.dtype
    if dtype == dtypes.boolean:
        return "true" if value.bits else "false"
    if dtype.is_integer:
        return str(value.bits - (value.bits >> dtype.bits - 1 << dtype.bits))
    if math.isfinite(value.value):
        wide: Any = value.array.astype(dtype.arithmetic.numpy)[()]
        text = np.format_float_scientific(wide, trim="0")
        if abs(int(text.split("e")[1])) < 6:
            text = np.format_float_positional(wide, trim="0")
        if const(float(text), dtype) is value:
            return text
    return f"0x{value.bits:0{dtype.bits // 4}X}"
