"""Element types."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Number: TypeAlias = bool | int | float


class Kind(enum.Enum):
    BOOL = "bool"
    INT = "int"
    UINT = "uint"
    FLOAT = "float"


@dataclass(frozen=True)
class DType:
    """A kind and a width. Formats that share both are told apart by `variant`."""

    kind: Kind
    bits: int
    variant: str = ""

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
        return np.dtype(getattr(ml_dtypes, self.name) if self.variant else self.name)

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
        """The type that math on this one is done in: narrow floats are only stored."""
        return f32 if self.is_float and self.bits < 32 else self

    @property
    def extremes(self) -> tuple[Number, Number]:
        """The least and the greatest value, infinities included."""
        if self.is_float:
            return -np.inf, np.inf
        if self.kind is Kind.INT:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name


boolean = DType(Kind.BOOL, 1)
i8, i16, i32, i64 = (DType(Kind.INT, bits) for bits in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(Kind.UINT, bits) for bits in (8, 16, 32, 64))
f16, f32, f64 = (DType(Kind.FLOAT, bits) for bits in (16, 32, 64))
bf16 = DType(Kind.FLOAT, 16, "brain")

BY_NAME = {t.name: t for t in (boolean, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64)}
