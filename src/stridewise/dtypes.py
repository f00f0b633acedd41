"""Element types."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stridewise.support.forking import cached_property

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Number: TypeAlias = bool | int | float


def _ml_dtypes() -> Any:
    """The `ml_dtypes` package, imported on first use: that takes longer than a small compile."""
    import ml_dtypes

    return ml_dtypes


class Kind(enum.Enum):
    BOOL = "bool"
    INT = "int"
    UINT = "uint"
    FLOAT = "float"
    COMPLEX = "complex"
    """Complex tensors only pass to and from fallbacks. No kernel touches one."""


@dataclass(frozen=True)
class DType:
    """A kind and a width. Formats that share both are told apart by `variant`."""

    kind: Kind
    bits: int
    variant: str = ""

    def __hash__(self) -> int:
        """Every scalar node is interned by its type, and hashing an enum runs Python code."""
        return hash(self.name)

    @cached_property
    def name(self) -> str:
        """The name that torch, NumPy and ml_dtypes all use."""
        if self.kind is Kind.BOOL:
            return "bool"
        if self.variant == "brain":
            return f"bfloat{self.bits}"
        return f"{self.kind.value}{self.bits}" + (f"_{self.variant}" if self.variant else "")

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        name = self.name if self.is_float else DType(self.kind, self.bits).name
        return np.dtype(getattr(_ml_dtypes(), name) if self.variant and self.is_float else name)

    @property
    def finfo(self) -> Any:
        return (_ml_dtypes() if self.variant else np).finfo(self.numpy)

    @property
    def itemsize(self) -> int:
        return max(1, self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.INT, Kind.UINT)

    @property
    def arithmetic(self) -> DType:
        """The type that math on this one is done in: f32 for the low-precision floats."""
        return f32 if self.is_float and self.bits < 32 else self

    @property
    def extremes(self) -> tuple[Number, Number]:
        """The least and the greatest value, infinities included."""
        if self.is_float:
            greatest = float(self.finfo.max) if "fn" in self.variant else np.inf
            return -greatest, greatest
        if self.kind is Kind.INT:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def rounded(self, array: Array) -> Array:
        """`array` in this type, with the bits that torch's cast gives."""
        # Like eager, cast to a low-precision float through f32.
        wide = array.astype(self.arithmetic.numpy, copy=False)
        result = wide.astype(self.numpy, copy=False)
        if codes := FLOAT8_FORMATS.get(self):
            special = np.where(np.isnan(wide), codes.nan, codes.overflow) | np.signbit(wide) * 0x80
            result = np.where(np.isfinite(result), result.view(np.uint8), special.astype(np.uint8))
            return result.view(self.numpy)
        return result

    def __repr__(self) -> str:
        return self.name


boolean = DType(Kind.BOOL, 1)
i8, i16, i32, i64 = (DType(Kind.INT, bits) for bits in (8, 16, 32, 64))
paired_i8 = DType(Kind.INT, 8, "paired")
"""Codes within a build, of which each aligned pair has a sum from -128 to 128."""
u8, u16, u32, u64 = (DType(Kind.UINT, bits) for bits in (8, 16, 32, 64))
f16, f32, f64 = (DType(Kind.FLOAT, bits) for bits in (16, 32, 64))
bf16 = DType(Kind.FLOAT, 16, "brain")

e4m3fn, e4m3fnuz = (DType(Kind.FLOAT, 8, variant) for variant in ("e4m3fn", "e4m3fnuz"))
e5m2, e5m2fnuz = (DType(Kind.FLOAT, 8, variant) for variant in ("e5m2", "e5m2fnuz"))
c64, c128 = (DType(Kind.COMPLEX, bits) for bits in (64, 128))


class Float8Format(NamedTuple):
    mantissa_bits: int
    bias: int
    greatest: int
    """The code of the greatest finite value."""
    overflow: int
    """The code that torch gives a value that is too large: the greatest value, infinity or NaN."""
    nan: int


FLOAT8_FORMATS = {
    e4m3fn: Float8Format(3, 7, greatest=0x7E, overflow=0x7E, nan=0x7F),
    e4m3fnuz: Float8Format(3, 8, greatest=0x7F, overflow=0x80, nan=0x80),
    e5m2: Float8Format(2, 15, greatest=0x7B, overflow=0x7C, nan=0x7F),
    e5m2fnuz: Float8Format(2, 16, greatest=0x7F, overflow=0x80, nan=0x80),
}

F16_BITS_LIMIT = 1 << 15
"""Every finite FP8 value below this has the bits of an f16 that is a power of two times it."""

_INTEGERS = (i8, i16, i32, i64, u8, u16, u32, u64)
BY_NAME = {
    t.name: t for t in (boolean, *_INTEGERS, *FLOAT8_FORMATS, f16, bf16, f32, f64, c64, c128)
}
