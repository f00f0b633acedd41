"""The verifier rejects broken programs before they become wild code."""

from collections.abc import Callable
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
from torch import randn

import stridewise as sw
from stridewise.coords import Chain, axis
from stridewise.dtypes import boolean, f32, f64, i64
from stridewise.errors import VerificationError
from stridewise.ir.program import (
    Assert,
    Cond,
    Constant,
    Program,
    Scan,
    Scatter,
    Sort,
    Structured,
    Value,
    View,
)
from stridewise.ir.rebuild import rebuild
from stridewise.ir.scalar import Apply, Arg, Extract, Op, const, index_value
from stridewise.ir.stages import Carried
from stridewise.ir.verifier import verify
from stridewise.signature import Signature


@pytest.fixture(scope="module")
def program() -> sw.Program:
    return sw.capture(lambda x, y: x[1:] @ y, (randn(4, 5), randn(5, 6)))


def changed(kind: type, **fields: Callable) -> Callable[[sw.Program], sw.Program]:
    """A fault that changes some fields of the first operation of `kind`."""

    def fault(program: sw.Program) -> sw.Program:
        old = next(op for op in program.operations if isinstance(op, kind))
        new = replace(old, **{name: field(old) for name, field in fields.items()})
        operations = tuple(new if op is old else op for op in program.operations)
        return replace(program, operations=operations)

    return fault


A, B = Arg(f32, 0), Arg(f32, 1)
FAULTS = {
    "not defined before": lambda p: replace(p, operations=p.operations[::-1]),
    "defined twice": lambda p: replace(p, operations=p.operations * 2),
    "never defined": lambda p: replace(p, results=(Value(f32, ()),)),
    "chain does not lead": changed(View, chain=lambda _: Chain((4, 5))),
    "leaves a dimension": changed(View, chain=lambda _: Chain((4, 5)).slice(0, 2, 5)),
    "d0 \\+ 1 leaves": changed(
        Structured, maps=lambda op: ((op.loops[0] + 1, op.loops[2]), *op.maps[1:])
    ),
    "tensor's rank": changed(Structured, maps=lambda op: (op.loops, *op.maps[1:])),
    "exactly once": changed(Structured, result_maps=lambda op: ((op.loops[0], 0),)),
    "needs initial values": changed(Structured, accumulates=lambda _: False),
    "yields float64": changed(Structured, body=lambda _: (A.to(f64),)),
    "operand 7 is missing": changed(Structured, body=lambda _: (Arg(f32, 7),)),
    "cannot take": changed(Structured, body=lambda _: (Apply(f32, Op.AND, (A, B)),)),
    "not loops of this op": changed(Structured, body=lambda _: (index_value(axis(3)).to(f32),)),
    "loops are malformed": changed(Structured, loops=lambda op: op.loops[::-1]),
    "each operand needs one map": changed(Structured, maps=lambda op: op.maps[1:]),
    "each result needs one map": changed(Structured, result_maps=lambda _: ()),
    "initial values must": changed(Structured, maps=lambda op: (*op.maps[:2], (0, 0))),
    "operand 0 has no map": changed(Structured, maps=lambda op: (None, *op.maps[1:])),
    "gather has the wrong rank": changed(Structured, body=lambda _: (Extract(f32, 0, ()),)),
    "coordinates must be": changed(Structured, body=lambda _: (Extract(f32, 0, (A, A)),)),
    "Carried cannot be": changed(Structured, body=lambda _: (Carried(f32, 0),)),
    "takes 2 operands": changed(Structured, body=lambda _: (Apply(f32, Op.ADD, (A,)),)),
    "condition must be": changed(Structured, body=lambda _: (Apply(f32, Op.SELECT, (A, A, B)),)),
    "keep the width": changed(Structured, body=lambda _: (A.bitcast(i64).to(f32),)),
    "is not float32": changed(Structured, body=lambda _: (Apply(f32, Op.LT, (A, B)),)),
    "no op named": changed(Structured, name=lambda _: "matmull"),
    "cannot change the dtype": changed(View, fill=lambda _: const(0, f64)),
    "not what matmul means": changed(Structured, body=lambda _: (A - B,)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_program_is_rejected(program: sw.Program, message: str) -> None:
    with pytest.raises(VerificationError, match=message):
        sw.compile(FAULTS[message](program))


X, Y, POSITIONS, FLAG = Value(f32, (4,)), Value(f32, (4,)), Value(i64, (4,)), Value(boolean, ())
NOTHING = Program((), (), (), Signature.plain([], 0))
BROKEN_OPERATIONS = [
    ("size is negative", Constant((), (Value(f32, (-1,)),), "w")),
    ("no weight named 'v'", Constant((), (Y,), "v")),
    ("data of 'w'", Constant((), (Y,), "w")),
    ("no kind of operation", Scan((X, X), (Y,), Op.ADD, 0)),
    ("types differ", Scan((X,), (Value(f64, (4,)),), Op.ADD, 0)),
    ("bad combiner", Scan((X,), (Y,), Op.SUB, 0)),
    ("out of range", Scan((X,), (Y,), Op.ADD, 1)),
    ("yield positions", Sort((X,), (Y,), 0, False)),
    ("out of range", Sort((X,), (replace(POSITIONS),), 1, False)),
    ("types differ", Scatter((X, POSITIONS, POSITIONS), (Y,), None)),
    ("each update needs", Scatter((X, X, X), (Y,), None)),
    ("bad combiner", Scatter((X, X, POSITIONS), (Y,), Op.XOR)),
    ("condition is one bool", Cond((X,), (), (NOTHING, NOTHING))),
    ("branch has other types", Cond((FLAG,), (Y,), (NOTHING, NOTHING))),
    ("can be asserted on", Assert((X,), (), 0, 1, "")),
]


@pytest.mark.parametrize(("message", "operation"), BROKEN_OPERATIONS)
def test_a_broken_operation_is_rejected(message: str, operation) -> None:
    program = replace(NOTHING, inputs=(X, POSITIONS, FLAG), weights={"w": np.zeros(3, "f4")})
    verify(program)
    with pytest.raises(VerificationError, match=message):
        verify(replace(program, operations=(operation,)))


def test_whatever_a_user_is_given_prints_as_mlir(program: sw.Program) -> None:
    built = sw.Program(**vars(program))
    rewritten = rebuild(program, lambda b, op: None)
    for x in (program, sw.parse(str(program)), sw.morph(program, to="named"), rewritten, built):
        assert isinstance(x, sw.Program) and "linalg.matmul" in str(x)


def test_programs_are_immutable(program: sw.Program) -> None:
    with pytest.raises(FrozenInstanceError):
        program.operations[0].operands = ()
