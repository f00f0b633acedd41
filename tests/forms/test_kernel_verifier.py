"""Each rule of the kernel form rejects a kernel that breaks only that rule."""

import pytest

from stridewise.coords import Var, axis
from stridewise.dtypes import boolean, f32, f64, i32
from stridewise.errors import VerificationError
from stridewise.ir.nests import Buffer
from stridewise.ir.scalar import Op, const
from stridewise.kernel import ir
from stridewise.kernel.ir import Cell, Lane, Phase, Pipeline, Register
from stridewise.kernel.verifier import verify_kernel

OUT, WEIGHTS = Buffer("b0", f32), Buffer("b1", f32, is_constant=True)
i, j, lane = axis(4, "i"), axis(4, "j"), Lane("lane", 0, 3, 0, 4)
x, y, flag, flags = Register(f32, 4), Register(f32, 4), Register(boolean), Register(boolean, 4)
ONE, CELL = const(1, f32), Cell(f32, 4)
READ, WRITE = ir.Read(0, WEIGHTS, None, x), ir.Write(0, OUT, None, x, 4)
TEST, TESTS = ir.InBounds(0, 1, flag), ir.InBounds(0, 1, flags)
BIND = ir.Bind(j, const(0, i32))


def cpu(*body, grid=None):
    parameters = ir.Parameter(OUT, 0), ir.Parameter(WEIGHTS, 1)
    return ir.Kernel("map", "", parameters, (), ir.Work(1, 1, 1), list(body), grid)


def gpu(*body):
    return cpu(*body, grid=ir.Grid(axis(1, "group"), axis(32, "thread"), ()))


def pipelined(first, second):
    return gpu(Pipeline(i, 1, body=[Phase(0, body=[first]), Phase(1, body=[second])]))


SOUND = [
    cpu(READ, TEST, ir.If(flag, body=[WRITE])),
    cpu(ir.Set(CELL, ONE), ir.Loop(i, body=[ir.Get(x, CELL), ir.Write(4 * i, OUT, None, x, 4)])),
    cpu(BIND, TESTS, ir.Read(ir.BEGIN + j + 2 * lane, WEIGHTS, flags, x)),
    gpu(READ, ir.Barrier(), WRITE),
    pipelined(READ, WRITE),
]
BROKEN = [
    ("Barrier: it is for another kind of chip", cpu(ir.Barrier())),
    ("Prefetch: it is for another kind of chip", gpu(ir.Prefetch(0, OUT))),
    ("register that is not in scope", cpu(WRITE, READ)),
    ("register that is not in scope", cpu(ir.Loop(i, body=[READ]), WRITE)),
    ("register that is not in scope", cpu(TEST, ir.If(flag, body=[READ]), WRITE)),
    ("register that is not in scope", cpu(ir.Compute(y, Op.NEG, (y,)))),
    ("register that is not in scope", cpu(ir.Set(CELL, x))),
    ("register that is not in scope", pipelined(WRITE, READ)),
    ("cell that is not in scope", cpu(ir.Get(x, CELL))),
    ("buffer that is not in scope", cpu(ir.Read(0, Buffer("b2", f32), None, x))),
    ("nothing binds i", cpu(ir.Loop(i), ir.Read(i, OUT, None, x))),
    ("nothing binds j", cpu(ir.Loop(Var("i", 0, j)))),
    ("nothing binds j", pipelined(BIND, ir.Read(j, OUT, None, x))),
    ("nothing binds begin", gpu(ir.Read(ir.BEGIN, OUT, None, x))),
    ("nothing binds lane", gpu(ir.Read(2 * lane, OUT, None, x))),
    ("already defined", cpu(ir.Loop(i, body=[READ]), READ)),
    ("cannot take", cpu(READ, ir.Compute(y, Op.ADD, (x, const(1, f64))))),
    ("number of lanes", cpu(READ, ir.Compute(Register(f32, 8), Op.NEG, (x,)))),
    ("number of lanes", cpu(READ, ir.Write(0, OUT, None, x, 2))),
    ("number of lanes", cpu(READ, ir.Set(Cell(f32), x))),
    ("number of lanes", gpu(TESTS, ir.Read(0, OUT, flags, x))),
    ("buffer is constant", cpu(ir.Write(0, WEIGHTS, None, ONE, 1))),
    ("buffer has another type", cpu(ir.Read(0, OUT, None, Register(f64)))),
    ("cell has another type", cpu(ir.Set(Cell(f64), ONE))),
    ("mask must be bool", cpu(READ, ir.Read(0, OUT, x, y))),
    ("too many bytes", gpu(ir.Read(0, OUT, None, Register(f32, 8)))),
    ("pick a lane", cpu(READ, ir.Shuffle(y, x, x, (0, 1, 2, 8)))),
    ("pick a lane", cpu(READ, ir.Shuffle(y, x, x, (0, 1)))),
    ("index must be an integer", cpu(ir.Bind(j, ONE))),
    ("condition is one bool", cpu(TESTS, ir.If(flags))),
]


@pytest.mark.parametrize("kernel", SOUND)
def test_a_sound_kernel_is_accepted(kernel: ir.Kernel) -> None:
    verify_kernel(kernel)


@pytest.mark.parametrize(("message", "kernel"), BROKEN)
def test_a_broken_kernel_is_rejected(message: str, kernel: ir.Kernel) -> None:
    with pytest.raises(VerificationError, match=message):
        verify_kernel(kernel)
