"""Time a GEMM of E5M2 by E4M3 against Stridewise's own f32 GEMM of the same size."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import stridewise as sw
from benchmarks import duel
from benchmarks.race import TOLERANCE, relative_error
from benchmarks.report import new_table
from stridewise.testing import make_tensor

ROWS, COLUMNS, DEPTH = 512, 2048, 2048
ALLOWED_EXCESS = 0.15

Product = Callable[[Tensor, Tensor], Tensor]


def as_a_weight(product: Product, a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    return functools.partial(sw.compile(lambda a: product(a, b), (a,), strict=True), a)


def by_rows(product: Product, a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    return functools.partial(sw.compile(product, (a, b), strict=True), a, b)


def by_columns(product: Product, a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    return by_rows(lambda a, b: product(a, b.t()), a, b.t().contiguous())


RIGHT_OPERANDS = {
    "a weight": as_a_weight,
    "a row-major argument": by_rows,
    "a column-major argument": by_columns,
}


def main() -> int:
    """Returns 1 if an answer is wrong, or FP8 takes too long."""
    console, rounds = duel.start(__doc__)
    a = make_tensor((ROWS, DEPTH), dtype=torch.float8_e5m2)
    b = make_tensor((DEPTH, COLUMNS), dtype=torch.float8_e4m3fn)
    a_scale, b_scale = (make_tensor(shape, low=0.5, high=2) for shape in ((ROWS, 1), (1, COLUMNS)))
    wide_a, wide_b = a.float() * a_scale, b.float() * b_scale
    expected = [(wide_a @ wide_b).numpy()]

    def scaled_mm(a: Tensor, b: Tensor) -> Tensor:
        return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.float32)

    columns = ["f32 ms", "FP8 ms", "extra time", "error"]
    table = new_table(f"{ROWS}x{COLUMNS}x{DEPTH}", "right operand", columns)
    passes = []
    for name, compiled in RIGHT_OPERANDS.items():
        in_f32, in_fp8 = compiled(torch.mm, wide_a, wide_b), compiled(scaled_mm, a, b)
        error = relative_error([in_fp8().numpy()], expected)
        times = duel.median_milliseconds([in_f32, in_fp8], rounds)
        excess = times[1] / times[0] - 1
        table.add_row(name, *(f"{x:.1f}" for x in times), f"{excess:+.0%}", f"{error:.1e}")
        passes.append(error <= TOLERANCE and excess <= ALLOWED_EXCESS)
    console.print(table)
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
