"""The verifier rejects broken programs before they become wild code."""

from collections.abc import Callable
from dataclasses import FrozenInstanceError, replace

import pytest
from torch import randn

import stridewise as sw
from stridewise.coords import Chain, axis
from stridewise.dtypes import f32, f64
from stridewise.errors import VerificationError
from stridewise.ir.program import Structured, Value, View
from stridewise.ir.rebuild import rebuild
from stridewise.ir.scalar import Apply, Arg, Op, index_value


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
    "not what matmul means": changed(Structured, body=lambda _: (A - B,)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_program_is_rejected(program: sw.Program, message: str) -> None:
    with pytest.raises(VerificationError, match=message):
        sw.compile(FAULTS[message](program))


def test_whatever_a_user_is_given_prints_as_mlir(program: sw.Program) -> None:
    built = sw.Program(**vars(program))
    rewritten = rebuild(program, lambda b, op: None)
    for x in (program, sw.parse(str(program)), sw.morph(program, to="named"), rewritten, built):
        assert isinstance(x, sw.Program) and "linalg.matmul" in str(x)


def test_programs_are_immutable(program: sw.Program) -> None:
    with pytest.raises(FrozenInstanceError):
        program.operations[0].operands = ()
