"""Each rule of the stage form and of the nest form rejects a form that breaks only that rule."""

from dataclasses import replace

import pytest

from stridewise.coords import Check, axis
from stridewise.dtypes import boolean, f32, f64, i64
from stridewise.errors import VerificationError
from stridewise.ir.loop_verifier import verify_graph, verify_nests
from stridewise.ir.nests import Buffer, Launch, Load, Nest, Nests
from stridewise.ir.program import Assert, Value
from stridewise.ir.scalar import Apply, Arg, IndexValue, Op, const, index_value
from stridewise.ir.stages import (
    Carried,
    Element,
    Fold,
    Graph,
    InclusiveScan,
    Lookup,
    Reduce,
    Scattered,
    Stage,
)

i, k = axis(4, "i"), axis(8, "k")
X, Y, Z = Value(f32, (4, 8)), Value(f32, (4,)), Value(f32, (4,))
ONE, WIDE, TRUE = const(1, f32), const(1, f64), const(True, boolean)
READ = Element(f32, X, (i, k))
SUM = Stage(Y, (i,), (i,), Reduce(f32, (k,), Op.ADD, READ))
COPY = Stage(Z, (i,), (i,), Element(f32, Y, (i,)))
SCAN = InclusiveScan(f32, i, Op.ADD, ONE)
GRAPH = Graph((X,), (SUM, COPY), (Z,), {})


def with_stage(**fields):
    return replace(GRAPH, stages=(replace(SUM, **fields), COPY))


def with_value(value):
    return with_stage(value=value)


def scatter(update=ONE, lands=TRUE, positions=None, base=ONE):
    positions = (index_value(k),) if positions is None else positions
    return Scattered(f32, (i,), (k,), None, base, update, lands, positions)


BROKEN_GRAPHS = [
    ("not yet written", replace(GRAPH, stages=(COPY, SUM))),
    ("already written", replace(GRAPH, stages=(SUM, SUM, COPY))),
    ("already written", replace(GRAPH, inputs=(X, Z))),
    ("never written", replace(GRAPH, stages=(SUM,))),
    ("never written", replace(GRAPH, error_slots={Value(i64, ()): Assert((), (), 0, 1, "")})),
    ("result has the wrong rank", with_stage(at=(i, 0))),
    ("do not cover", with_stage(axes=(k,), at=(k,), value=ONE)),
    ("axis is repeated", with_stage(tensor=Value(f32, (16,)), axes=(i, i))),
    ("does not move the result", with_stage(at=(0,))),
    ("value has the wrong type", with_value(WIDE)),
    ("no loop binds k", with_value(READ)),
    ("no loop binds k", with_stage(at=(i + k,))),
    ("hides an axis", with_value(Reduce(f32, (i, k), Op.ADD, READ))),
    ("Arg cannot be", with_value(Arg(f32, 0))),
    ("Load cannot be", with_value(Load(f32, Buffer("b0", f32), i, ()))),
    ("cannot take", with_value(Apply(f32, Op.ADD, (ONE, WIDE)))),
    ("index must be i32 or i64", with_value(IndexValue(f32, i))),
    ("read has the wrong type", with_value(Element(f64, X, (i, 0)).to(f32))),
    ("read has the wrong rank", with_value(Element(f32, X, (i,)))),
    ("position must be i32 or i64", with_value(Lookup(f32, k, ONE, READ))),
    ("lookup cannot change", with_value(Lookup(f32, k, index_value(i), WIDE))),
    ("bad combiner", with_value(Reduce(f32, (k,), Op.SUB, READ))),
    ("bad combiner", with_value(InclusiveScan(f32, i, Op.XOR, ONE))),
    ("reduction cannot change", with_value(Reduce(f32, (k,), Op.ADD, WIDE))),
    ("must be the root", with_value(-SCAN)),
    ("cannot hold an aggregate", with_value(InclusiveScan(f32, i, Op.ADD, SUM.value))),
    ("scatter cannot change", with_value(scatter(update=WIDE))),
    ("condition must be bool", with_value(scatter(lands=ONE))),
    ("a position for each axis", with_value(scatter(positions=()))),
    ("an update of its type", with_value(Fold(f32, (k,), (ONE,), (WIDE,)))),
    ("no fold has an accumulator 1", with_value(Fold(f32, (k,), (ONE,), (Carried(f32, 1),)))),
    ("no fold has an accumulator 0", with_value(Carried(f32, 0))),
]


@pytest.mark.parametrize(
    "value", [SUM.value, SCAN, scatter(), Fold(f32, (k,), (ONE,), (Carried(f32, 0) - READ,))]
)
def test_a_sound_graph_is_accepted(value) -> None:
    verify_graph(with_value(value))


@pytest.mark.parametrize(("message", "graph"), BROKEN_GRAPHS)
def test_a_broken_graph_is_rejected(message: str, graph: Graph) -> None:
    with pytest.raises(VerificationError, match=message):
        verify_graph(graph)


B0, B1 = Buffer("b0", f32), Buffer("b1", f32)
LAUNCH = Launch(Nest((B0, B1), (i,), i, Load(f32, B1, 8 * i + 7, ())), (Y, X), ())
NESTS = Nests((X,), (LAUNCH,), (Y,), {})


def with_launch(**fields):
    return replace(NESTS, launches=(replace(LAUNCH, **fields),))


def with_nest(**fields):
    return with_launch(nest=replace(LAUNCH.nest, **fields))


BROKEN_NESTS = [
    ("not yet written", replace(NESTS, inputs=())),
    ("already written", replace(NESTS, launches=(LAUNCH, LAUNCH))),
    ("never written", replace(NESTS, outputs=(Z,))),
    ("tensors and buffers differ", with_launch(tensors=(Y,))),
    ("tensors and buffers differ", with_launch(tensors=(Y, Value(f64, (4, 8))))),
    ("must be a weight", with_nest(buffers=(B0, replace(B1, is_constant=True)), value=ONE)),
    ("share a name", with_nest(buffers=(B0, B0), value=ONE)),
    ("value has the wrong type", with_nest(value=WIDE)),
    ("read has the wrong type", with_nest(value=Load(f64, B1, i, ()).to(f32))),
    ("not its own", with_nest(value=Load(f32, Buffer("b2", f32), i, ()))),
    ("only a scatter may read its result", with_nest(value=Load(f32, B0, 3 - i, ()))),
    ("Element cannot be", with_nest(value=Element(f32, X, (i, 0)))),
    ("no loop binds k", with_nest(value=Load(f32, B1, k, ()))),
    ("leaves a dimension of size 4", with_nest(offset=i + 1)),
    ("leaves a dimension of size 32", with_nest(value=Load(f32, B1, 8 * i + 8, ()))),
    ("leaves a dimension of size 32", with_launch(starts={B1: 1})),
]


def test_sound_nests_are_accepted() -> None:
    verify_nests(NESTS)
    verify_nests(with_nest(value=Load(f32, B1, 8 * i + 8, (Check(i + 1, 4),))))
    in_place = with_nest(value=scatter(base=Load(f32, B0, i, ())))
    verify_nests(replace(in_place, inputs=(X, Y), launches=in_place.launches * 2))


@pytest.mark.parametrize(("message", "nests"), BROKEN_NESTS)
def test_broken_nests_are_rejected(message: str, nests: Nests) -> None:
    with pytest.raises(VerificationError, match=message):
        verify_nests(nests)
