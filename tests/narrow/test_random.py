"""The slice of the random programs that CI runs. `make narrowing` runs more."""

import itertools
import random

import numpy as np
import pytest

import stridewise as sw
from narrow.programs import STEPS, Step, check, make_case, number
from stridewise.dtypes import bf16, f32, f64, i8, i64, u8, u64
from stridewise.ir.builder import Builder
from stridewise.ir.program import Value
from stridewise.ir.ranges import Range, applied
from stridewise.ir.scalar import COMPARISONS, Op, apply
from stridewise.mlir.program import Program
from stridewise.narrowing.passes import narrow
from stridewise.signature import Signature

INTEGER_OPS = [op for op in Op if op.arity <= 2 and "i" in op.kinds and "CAST" not in op.name]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_matches_eager(seed):
    check(make_case(seed), "cpu" if seed % 8 == 0 else None)


@pytest.mark.parametrize("name", STEPS)
def test_each_step_matches_eager(name):
    case = make_case(1)
    case.steps = [(Step.drawn(name, random.Random(name)), 0, 1)]
    check(case)


@pytest.mark.parametrize("dtype", [i64, u64], ids=str)
def test_limbs_compute_what_numpy_does(dtype):
    rng, count = random.Random(0), 20_000
    inputs, b = (Value(dtype, (count,), "x"), Value(dtype, (count,), "y")), Builder()
    results = [b.map(lambda *xs, op=op: apply(op, *xs[: op.arity]), *inputs) for op in INTEGER_OPS]
    results += [b.map(lambda x, y, op=op: apply(op, x, y & 63), *inputs) for op in (Op.SHL, Op.SHR)]
    results += [b.map(lambda x, to=to: (x + 1).to(to), inputs[0]) for to in (f32, f64, bf16)]
    results.append(b.map(lambda x: ((x + 1).to(f32) * 0.75).to(dtype), inputs[0]))
    program = Program(
        inputs, (*b.operations,), (*results,), Signature.plain("xy", len(results)), b.weights
    )
    x, y = (np.array([number(rng) for _ in range(count)]).astype(dtype.numpy) for _ in "xy")
    # Just beside a multiple, a quotient's estimate is most often wrong.
    y[::2] = y[::2] & ~dtype.numpy.type(1) | 2
    x[::2] = x[::2] // y[::2] * y[::2] - (x[::2] & 1)

    narrowed, _ = narrow(program, sw.Narrow(float_tensors="keep"))

    pairs = zip(sw.interpret(narrowed, x, y), sw.interpret(program, x, y), strict=True)
    for found, expected in pairs:
        assert found.dtype == expected.dtype
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("dtype", [i8, u8], ids=str)
def test_ranges_hold_every_result(dtype):
    rng, (least, greatest) = random.Random(0), dtype.extremes
    for op, _ in itertools.product(INTEGER_OPS, range(150)):
        spread = rng.choice([3, 12, 256])
        ends = [max(least, min(greatest, rng.randint(-spread, spread))) for _ in range(4)]
        held = [Range.around(ends[:2]), Range.around(ends[2:])][: op.arity]
        if op not in COMPARISONS:
            grid = np.meshgrid(*(np.arange(a, b + 1).astype(dtype.numpy) for a, b in held))
            found = op.compute(dtype, *grid)
            assert Range(found.min(), found.max()).within(applied(op, dtype, *held)), (op, held)
