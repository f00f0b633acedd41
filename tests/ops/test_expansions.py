"""Default expansions mean what their rows say, and a new row works everywhere with no other code.

The tests of the other targets use the same new rows.
"""

import math

import numpy as np
import pytest

import stridewise as sw
from ops import new_rows
from stridewise.dtypes import bf16, f16, f32, f64, i8, i32, i64, u8
from stridewise.ir.builder import Builder
from stridewise.ir.program import Value
from stridewise.ir.ranges import Range, Ranges
from stridewise.ir.scalar import Arg, Op, apply
from stridewise.mlir.program import Program
from stridewise.saving.expressions import SCALAR_OPS
from stridewise.signature import Signature

EDGES = [0, 1e-42, 1e-20, 0.5 - 2**-25, 0.5, 0.75, 1, 1 + 2**-20, 1.5, 2.5, 80, 89.2, 710]
EDGES += [2**23 + 1, 2**28, 2**29, 2**60, 2**61, 3e38, math.inf, math.nan]
FUNCTIONS = [op for op in Op if op.expansion and op.takes(f32) and op is not Op.FMA]
"""FMA may round its product, so that no bound in ULP holds for its sum."""
TYPES = [f16, bf16, f32, f64, i8, u8, i32, i64]


@pytest.mark.parametrize("dtype", [f32, f64], ids=str)
@pytest.mark.parametrize("op", FUNCTIONS, ids=repr)
def test_a_default_expansion_is_within_four_ulp(op, dtype):
    rng = np.random.default_rng(0)
    edges = np.concatenate([EDGES, np.negative(EDGES)])
    spread = np.concatenate([rng.normal(size=2000), rng.lognormal(0, 8, size=2000)])
    grids = np.meshgrid(*[edges] * op.arity)
    arrays = [np.append(x, rng.permutation(spread)).astype(dtype.numpy) for x in grids]
    b, names = Builder(), "xyz"[: op.arity]
    inputs = tuple(Value(dtype, x.shape, name) for name, x in zip(names, arrays))
    result = b.map(lambda *xs: apply(op, *xs).expanded(), *inputs)
    program = Program(inputs, tuple(b.operations), (result,), Signature.plain(names, 1))

    actual, expected = sw.interpret(program, *arrays), op.compute(dtype, *arrays)

    with np.errstate(all="ignore"):
        is_near = (abs(actual - expected) <= 4 * np.spacing(abs(expected))) | (actual == expected)
    is_near &= np.signbit(actual) == np.signbit(expected)
    assert np.all(is_near | np.isnan(actual) & np.isnan(expected))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_new_row_is_interpreted_and_compiled(dtype):
    program = new_rows.program(dtype)
    new_rows.check(lambda *args: sw.interpret(program, *args), dtype)
    new_rows.check(sw.compile(program), dtype)


def test_a_new_row_is_narrowed():
    compiled = sw.compile(new_rows.program(i64), narrow=sw.Narrow())
    assert any(entry.action == "emulated" for entry in compiled.report.narrowing)
    new_rows.check(compiled, i64)


def test_a_new_row_has_the_range_of_its_expansion():
    assert Ranges({})(apply(new_rows.POPCOUNT, Arg(i64, 0))) == Range(0, 64)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_new_row_is_printed_as_mlir(dtype):
    program = sw.parse(str(new_rows.program(dtype)))
    new_rows.check(lambda *args: sw.interpret(program, *args), dtype)


@pytest.mark.parametrize("dtype", [f32, i64], ids=str)
def test_a_new_row_is_saved_and_loaded(dtype, tmp_path, monkeypatch):
    for op in new_rows.ROWS:  # Importing the module would have found them in `Op`.
        monkeypatch.setitem(SCALAR_OPS, op.name.lower(), op)
    sw.compile(new_rows.program(dtype)).save(tmp_path / "model.sw")
    new_rows.check(sw.load(tmp_path / "model.sw"), dtype)
