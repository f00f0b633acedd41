"""Products of bfloat16 factors, on chips that multiply and add two of them to a lane.

Two neighbours along the depth are read as one 32-bit element, so packing and tiling go on as for
f32 at half the depth. The instruction treats subnormals as zero, which makes it a fast algorithm.
"""

from __future__ import annotations

from dataclasses import replace

from stridewise import coords
from stridewise.coords import stride
from stridewise.dtypes import bf16, f32
from stridewise.ir.nests import Load, load
from stridewise.ir.scalar import Apply, Op
from stridewise.kernel.builder import KernelBuilder
from stridewise.passes.stages.contraction import Contraction


def in_pairs(b: KernelBuilder, product: Contraction) -> Contraction | None:
    """`product` over pairs, if both factors are bfloat16 in runs of even length along the depth."""
    reads = []
    for factor in (product.left, product.right):
        match factor:
            case Apply(_, Op.CAST, (Load() as read,)) if (read.dtype, factor.dtype) == (bf16, f32):
                reads.append(read)
            case _:
                return None
    for inner in product.k_axes:
        pair = b.placeholder(inner.extent // 2)
        offsets = [coords.substitute(read.offset, {inner: 2 * pair}) for read in reads]
        is_run = all(stride(read.offset, inner) == 1 for read in reads)
        is_checked = any(inner in check.variables for read in reads for check in read.checks)
        if is_run and not is_checked and all(x % 2 == 0 for x in (inner.extent, *offsets)):
            left, right = (
                load(b.reinterpreted(read.buffer, f32), offset // 2, read.checks)
                for read, offset in zip(reads, offsets)
            )
            depth = tuple(pair if v is inner else v for v in product.k_axes)
            return replace(product, left=left, right=right, k_axes=depth)
    return None
