"""What the back ends for NVIDIA and AMD share: which casts they leave to the hardware."""

from __future__ import annotations

from stridewise.dtypes import FLOAT8_FORMATS, DType, f32
from stridewise.ir.scalar import Apply, Node, Op
from stridewise.kernel.math.float8 import decode_by_scaling
from stridewise.targets.gpu.target import GpuTarget


class Vendor(GpuTarget):
    def has_cast(self, source: DType, result: DType) -> bool:
        """A chip that multiplies a variant of FP8 can also widen it."""
        multiplied = {x.a.dtype for x in self.chip.matrices}
        return source in FLOAT8_FORMATS and source in multiplied and result == f32

    def expand(self, node: Apply) -> Node | None:
        if node.op is Op.CAST:
            (x,) = node.operands
            if self.has_cast(x.dtype, node.dtype):
                return None
            if x.dtype in FLOAT8_FORMATS and node.dtype == f32:
                return decode_by_scaling(x)
        return super().expand(node)
