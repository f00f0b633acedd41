"""Matrix instructions, and which thread of a wave holds which element of each operand.

On a CPU a wave is one thread. The tests hold the GPUs' layouts to those that the vendors publish.
"""

from __future__ import annotations

from dataclasses import dataclass

from stridewise.coords import Index, axis, substitute
from stridewise.dtypes import DType, f32

THREAD, ELEMENT = axis(64, "wave_thread"), axis(64, "fragment_element")


@dataclass(frozen=True)
class Fragment:
    """The part of a matrix that each `THREAD` of a wave holds: `count` elements in one register."""

    dtype: DType
    count: int
    row: Index
    column: Index

    def at(self, thread: Index, element: Index) -> tuple[Index, Index]:
        values = {THREAD: thread, ELEMENT: element}
        return substitute(self.row, values), substitute(self.column, values)

    @property
    def shape(self) -> tuple[int, int]:
        """How many rows and columns a thread has elements of."""
        rows, columns = zip(*(self.at(0, element) for element in range(self.count)))
        return len(set(rows)), len(set(columns))


@dataclass(frozen=True)
class MatrixInstruction:
    """`a @ b.T + c`, where `a` is m by k, `b` is n by k, and `c` is m by n."""

    wave: int
    m: int
    n: int
    k: int
    a: Fragment
    b: Fragment
    c: Fragment
    is_tf32: bool = False
    """Whether the operands are first rounded to ten bits of mantissa, ties away from zero."""
    truncates_sums: bool = False
    """Whether `c` and the result keep only 13 bits of mantissa."""
    flushes_subnormals: bool = False
    """Whether a CPU takes subnormal operands and sums as zero. An option must allow that."""
    name: str = ""
    """A CPU instruction's mnemonic."""
    spelling: tuple[str, ...] = ()
    """Its LLVM instructions. They name the operands, the `sums`' type and the `last` value."""
    features: tuple[str, ...] = ()
    """What a CPU needs for it, by LLVM's names."""

    @property
    def types(self) -> tuple[DType, DType, DType]:
        return self.a.dtype, self.b.dtype, self.c.dtype

    @property
    def feeds_itself(self) -> bool:
        """Whether a thread gets the same rows of the result as it gives of `a`."""
        return self.wave > 1 and self.a.at(THREAD, 0)[0] == self.c.at(THREAD, 0)[0]

    def __str__(self) -> str:
        names = dict.fromkeys((self.a.dtype.name, self.b.dtype.name))
        types = "tf32" if self.is_tf32 else " x ".join(names)
        return f"m{self.m}n{self.n}k{self.k} {types}"


def multiply_add(dtype: DType, lanes: int = 1) -> MatrixInstruction:
    """The plain multiply-add that every chip has: a scalar times a vector, as 1 x `lanes` x 1."""
    scalar, vector = Fragment(dtype, 1, 0, 0), Fragment(dtype, lanes, ELEMENT % lanes, 0)
    return MatrixInstruction(1, 1, lanes, 1, scalar, vector, Fragment(dtype, lanes, 0, vector.row))


def mma(a: DType, b: DType) -> MatrixInstruction:
    """NVIDIA's `mma.sync.aligned.m16n8k*.row.col`. Of f32 it takes only TF32's bits."""
    packed = 4 // a.itemsize
    group, quarter = THREAD // 4, THREAD % 4
    word, part = ELEMENT // packed, ELEMENT % packed
    return MatrixInstruction(
        wave=32,
        m=16,
        n=8,
        k=8 * packed,
        a=Fragment(a, 4 * packed, group + word % 2 * 8, (quarter + word // 2 * 4) * packed + part),
        b=Fragment(b, 2 * packed, group, (quarter + word * 4) * packed + part),
        c=Fragment(f32, 4, group + ELEMENT // 2 * 8, quarter * 2 + ELEMENT % 2),
        is_tf32=a == f32,
    )


def mfma(a: DType, b: DType, k: int) -> MatrixInstruction:
    """AMD's `v_mfma_f32_16x16x*`."""
    count = k // 4
    line, quarter = THREAD % 16, THREAD // 16
    return MatrixInstruction(
        wave=64,
        m=16,
        n=16,
        k=k,
        a=Fragment(a, count, line, quarter * count + ELEMENT),
        b=Fragment(b, count, line, quarter * count + ELEMENT),
        c=Fragment(f32, 4, quarter * 4 + ELEMENT, line),
    )
