"""All that schedules know about a processor."""

from __future__ import annotations

from dataclasses import dataclass

from stridewise.dtypes import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class Chip:
    vector_bytes: int
    registers: int
    """How many vector registers there are."""
    l1_bytes: int
    l2_bytes: int
    bfloat16_pairs: bool = False
    """Whether one instruction adds two bfloat16 products to each f32 lane."""
    half_floats: bool = True
    """Whether one instruction widens a vector of f16."""

    def lanes(self, dtype: DType) -> int:
        """Narrow types share their loops with 32-bit arithmetic, and so get its lane count."""
        return self.vector_bytes // max(dtype.itemsize, 4)
