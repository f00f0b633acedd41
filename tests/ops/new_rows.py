"""Rows that `Op` does not have, and that no target, pass or printer has heard of."""

import functools
import math

import numpy as np
import torch

from stridewise.ir.builder import Builder
from stridewise.ir.program import Value
from stridewise.ir.scalar import Op, apply, select
from stridewise.mlir.program import Program
from stridewise.signature import Signature

FLOATS = [0.0, -0.0, 0.25, 1.0, -1.5, 7.0, -30.0, 1e30, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 2, -3, 7, 100, -128, 2**31, -(2**40) - 5, 2**63 - 1]


def row(name, *columns):
    """What `NAME = columns` in the body of `Op` would make."""
    op = object.__new__(Op)
    op._name_, op._value_ = name, columns
    op.__init__(*columns)
    return op


def _log_add_exp(a, b):
    """Some targets must expand its LOG1P in turn."""
    gap = select(a.eq(b), 0, abs(a - b))
    return apply(Op.MAX, a, b) + apply(Op.LOG1P, apply(Op.EXP, -gap))


def _soft_abs(x):
    """It expands to another new op."""
    return apply(LOGADDEXP, x, -x)


def _count_ones(x):
    """Its result depends on the width, so a target must not extend `x` first."""
    return sum(x >> bit & 1 for bit in range(x.dtype.bits))


def _floor_divide(a, b):
    """MLIR must guard its division, and its result depends on the sign."""
    rest = apply(Op.REM, a, b)
    is_rounded_up = rest.ne(0) & ((rest ^ b) < 0)
    return a / b - is_rounded_up.to(a.dtype)


def _unsigned(x):
    return x.view(f"u{x.itemsize}")


LOGADDEXP = row("LOGADDEXP", 2, "f", np.logaddexp, "", _log_add_exp)
SOFT_ABS = row("SOFT_ABS", 1, "f", lambda x: np.logaddexp(x, -x), "", _soft_abs)
POPCOUNT = row("POPCOUNT", 1, "i", lambda x: np.bitwise_count(_unsigned(x)), "", _count_ones)
FLOORDIV = row("FLOORDIV", 2, "i", np.floor_divide, "", _floor_divide)
ROWS = [LOGADDEXP, SOFT_ABS, POPCOUNT, FLOORDIV]


def program(dtype):
    """A program with one result for each new op that takes `dtype`."""
    b, inputs = Builder(), tuple(Value(dtype, (len(FLOATS) ** 2,), name) for name in "xy")
    ops = [op for op in ROWS if op.takes(dtype)]
    results = tuple(b.map(functools.partial(apply, op), *inputs[: op.arity]) for op in ops)
    return Program(inputs, tuple(b.operations), results, Signature.plain("xy", len(results)))


def check(function, dtype):
    """Hold `function`, which was made from `program(dtype)`, to NumPy on all pairs of values."""
    values = torch.tensor(FLOATS if dtype.is_float else INTEGERS).to(getattr(torch, dtype.name))
    args = values.repeat_interleave(len(values)), values.repeat(len(values))
    arrays = [(x.double() if dtype.is_float else x).numpy() for x in args]
    ops = [op for op in ROWS if op.takes(dtype)]
    for op, actual in zip(ops, function(*args), strict=True):
        with np.errstate(all="ignore"):
            expected = torch.from_numpy(op.reference(*arrays[: op.arity])).to(values.dtype)
        torch.testing.assert_close(actual, expected, equal_nan=True)
