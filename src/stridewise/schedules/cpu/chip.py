"""All that schedules know about a processor: its features, and the constants tuned for it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from stridewise.dtypes import DType
from stridewise.ir.scalar import Apply, Const, Node, Op
from stridewise.kernel import cpu_instructions, matrix
from stridewise.kernel.math import cpu, elementary
from stridewise.kernel.matrix import MatrixInstruction
from stridewise.support.forking import cached_property

CACHE_LINE = 64


class VectorUnit(NamedTuple):
    """A set of vector registers, and the features that any kernel for them may use."""

    architecture: str
    features: tuple[str, ...]
    bytes: int
    registers: int


SSE2 = VectorUnit("x86_64", ("sse2",), 16, 16)
AVX2 = VectorUnit("x86_64", ("avx2", "fma", "f16c", "bmi", "bmi2"), 32, 16)
AVX512 = VectorUnit(
    "x86_64", (*AVX2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl"), 64, 32
)
NEON = VectorUnit("aarch64", ("neon",), 16, 32)


@dataclass(frozen=True)
class Chip:
    """The defaults of the tuned constants were fitted on AMD's Zen cores."""

    features: frozenset[str] = field(repr=False)  # The `repr` is in cache keys, and a set's varies.
    """All that the chip has, by LLVM's names."""
    l1_bytes: int
    l2_bytes: int
    slow: tuple[str, ...] = ()
    """The matrix instructions that it has, but runs no faster than the multiply-add."""
    may_flush: bool = True
    """Whether the options allow instructions that take subnormals as zero."""
    has_weights_in_cache: bool = False
    """Whether the weights are still there from a loop's last iteration, so need no prefetch."""
    accumulators_in_flight: int = 10
    """How many independent accumulators keep the multiply-add units busy."""
    load_slots: float = 1.3
    """The issue slots that a load takes, in a micro-kernel that is bound by its loads."""
    load_overhead: float = 0.1
    """The slots that each load adds to any micro-kernel."""
    panel_load_overhead: float = 0.3
    """The further slots for a load of the right operand, which comes from the L2 cache."""
    k_blocks_in_l2: int = 5
    """How many K blocks of a panel must fit in the L2 cache."""
    prefetch_bytes: int = 8192
    """How far ahead a GEMV prefetches its weights."""
    memory_bytes_per_slot: int = 4
    """What memory delivers to a core in the time of one vector multiply-add."""

    @cached_property
    def vector_unit(self) -> VectorUnit:
        """The widest that the chip has."""
        return next(x for x in (AVX512, AVX2, SSE2, NEON) if self.features.issuperset(x.features))

    @cached_property
    def matrices(self) -> tuple[MatrixInstruction, ...]:
        """The matrix instructions that the chip has for its widest vectors, best first."""
        available = filter(self._allows, cpu_instructions.ON_VECTORS)
        widest = (x for x in available if x.c.count == self.lanes(x.c.dtype))
        return tuple(x for x in widest if x.name not in self.slow or self.on_tiles(x))

    def on_tiles(self, instruction: MatrixInstruction) -> MatrixInstruction | None:
        """The instruction for tile registers that has the same types, if the chip has one."""
        available = filter(self._allows, cpu_instructions.ON_TILES)
        return next((x for x in available if x.types == instruction.types), None)

    def _allows(self, instruction: MatrixInstruction) -> bool:
        is_exact_enough = self.may_flush or not instruction.flushes_subnormals
        return is_exact_enough and self.features.issuperset(instruction.features)

    @property
    def used_features(self) -> tuple[str, ...]:
        """The features that kernels may use. A machine needs only these to run them."""
        instructions = *self.matrices, *filter(None, map(self.on_tiles, self.matrices))
        for_matrices = (feature for x in instructions for feature in x.features)
        return tuple(dict.fromkeys((*self.vector_unit.features, *for_matrices)))

    @property
    def widens_f16(self) -> bool:
        """Whether one instruction widens a vector of f16."""
        return not {"f16c", "neon"}.isdisjoint(self.vector_unit.features)

    def expand(self, node: Apply) -> Node | None:
        """`node` in simpler ops, or None if the printer takes it as it is."""
        if node.op is Op.CHOOSE and all(isinstance(x, Const) for x in node.operands[1:]):
            return None
        # The oldest unit alone has no fused multiply-add, and cannot convert f16.
        return elementary.expand_without_f16(node) if self.vector_unit is SSE2 else cpu.expand(node)

    def multiply_add(self, dtype: DType) -> MatrixInstruction:
        return matrix.multiply_add(dtype, self.lanes(dtype))

    def lanes(self, dtype: DType) -> int:
        """Types under 32 bits share their loops with 32-bit arithmetic, and so get its lanes."""
        return self.vector_unit.bytes // max(dtype.itemsize, 4)
