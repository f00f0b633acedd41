"""Moving ops between forms, and refusing to where that would change their meaning."""

import itertools

import numpy as np
import pytest

import stridewise as sw
from mlir.upstream import FORMS, assert_close, function, linalg_ops, tensor

rng = np.random.default_rng(0)
A, B, C = rng.uniform(1, 2, (3, 4, 4)).astype("f4")
T = tensor(A)

MATMUL_MAPS = """indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>,
    affine_map<(m, n, k) -> (m, n)>]"""

MIXED = function(
    [A, B, C],
    f"""%0 = linalg.matmul ins(%a, %b : {T}, {T}) outs(%c : {T}) -> {T}
    %1 = linalg.contract {MATMUL_MAPS} ins(%0, %b : {T}, {T}) outs(%c : {T}) -> {T}
    %2 = linalg.elementwise kind=#linalg.elementwise_kind<sqrt> ins(%1 : {T}) outs(%c : {T}) -> {T}
    %3 = linalg.add ins(%2, %a : {T}, {T}) outs(%c : {T}) -> {T}
    %4 = linalg.map {{ arith.divf }} ins(%3, %b : {T}, {T}) outs(%c : {T})
    %5 = linalg.map {{ math.cos }} ins(%4 : {T}) outs(%c : {T})
    %w = tensor.extract_slice %a[0, 0][2, 2][1, 1] : {T} to tensor<2x2xf32>
    %o = tensor.extract_slice %c[0, 0][3, 3][1, 1] : {T} to tensor<3x3xf32>
    %r0 = linalg.conv_2d ins(%5, %w : {T}, tensor<2x2xf32>) outs(%o : tensor<3x3xf32>)
        -> tensor<3x3xf32>""",
    "tensor<3x3xf32>",
)


@pytest.mark.parametrize(
    ("options", "ops", "stayed"),
    [
        ({"to": "generic"}, "generic " * 7, ""),
        ({"to": "named"}, "matmul matmul sqrt add div generic conv_2d", "generic"),
        (
            {"to": "category"},
            "contract " * 2 + "elementwise " * 3 + "generic conv_2d",
            "generic conv_2d",
        ),
        ({"step": "generalize"}, "contract elementwise " + "generic " * 5, ""),
        ({"step": "specialize"}, "matmul matmul sqrt add elementwise generic conv_2d", "generic"),
        (
            {"to": "generic", "only": {"linalg.matmul", "conv_2d"}},
            "contract elementwise add " + "generic " * 4,
            "",
        ),
        (
            {"to": {"add": "generic", "linalg.contract": "named", "conv_2d": "category"}},
            "matmul matmul elementwise conv_2d " + "generic " * 3,
            "conv_2d",
        ),
    ],
)
def test_a_graph_of_mixed_forms(options, ops, stayed, upstream):
    program = sw.parse(MIXED)
    before = str(program)
    morphed = sw.morph(program, **options)
    assert sorted(linalg_ops(upstream.opt(morphed)).elements()) == sorted(ops.split())
    assert [entry.op for entry in morphed.stayed] == [f"linalg.{x}" for x in stayed.split()]
    assert_close(sw.interpret(morphed, A, B, C), sw.interpret(program, A, B, C))
    assert str(program) == before


@pytest.mark.parametrize(("source", "target"), [*itertools.permutations(FORMS, 2)])
def test_where_an_op_ends_up_does_not_depend_on_where_it_started(source, target):
    program = sw.morph(sw.parse(MIXED), to=source)
    expected = linalg_ops(sw.morph(sw.parse(MIXED), to=target))
    if (source, target) == ("generic", "category"):  # A convolution has nowhere to go.
        expected.update({"generic": 1, "conv_2d": -1})
    assert linalg_ops(sw.morph(sw.parse(str(program)), to=target)) == +expected


@pytest.mark.parametrize(("step", "form"), [("generalize", "generic"), ("specialize", "named")])
def test_into_form_is_the_step_repeated(step, form):
    program = sw.parse(MIXED)
    assert str(sw.morph(sw.morph(program, step=step), step=step)) == str(sw.morph(program, to=form))


def test_strict_lists_each_op_that_stayed_with_its_line():
    with pytest.raises(
        sw.UnsupportedError, match=r"(?s)2 of the ops.*line 8.*linalg.conv_2d.*line 11"
    ):
        sw.morph(sw.parse(MIXED), to="category", strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either to= or step="),
        ({"to": "named", "step": "generalize"}, "not both"),
        ({"to": "special"}, "Choose from named, category, generic"),
        ({"step": "up"}, "Choose from generalize, specialize"),
        ({"to": "named", "only": {"matmull"}}, "Did you mean linalg.matmul"),
        ({"to": {"matmul": None}}, "There is no form"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sw.Error, match=message):
        sw.morph(sw.parse(MIXED), **options)


def generic(arrays, maps: str, body: str) -> sw.Program:
    """`maps` is like "ijk: i,k k,j i,j". The body takes `%x`, `%y` and `%o`, and yields `%r`."""
    loops, entries = maps.split(": ")
    indexing = [f"affine_map<({', '.join(loops)}) -> ({entry})>" for entry in entries.split()]
    iterators = ['"parallel"' if i in entries.split()[-1] else '"reduction"' for i in loops]
    a, b, c = map(tensor, arrays)
    x, y, o = (stated[:-1].split("x")[-1] for stated in (a, b, c))
    op = f"""%r0 = linalg.generic {{indexing_maps = [{", ".join(indexing)}],
        iterator_types = [{", ".join(iterators)}]}} ins(%a, %b : {a}, {b}) outs(%c : {c}) {{
        ^bb0(%x: {x}, %y: {y}, %o: {o}):
        {body.replace(";", f" : {o} ")} : {o}
        linalg.yield %r : {o}
    }} -> {c}"""
    return sw.parse(function(arrays, op, c))


FLOATS = [A, B, C]
BYTES = [*rng.integers(-128, 128, (2, 4, 4), "i1"), np.zeros((4, 4), "i4")]
WINDOWED = [A.ravel(), B[0], C[0]]
PRODUCT = "%p = arith.mulf %x, %y; %r = arith.addf %o, %p"
WIDENED = """%u = arith.ext{}i %x : i8 to i32  %v = arith.ext{}i %y : i8 to i32
    %p = arith.muli %u, %v; %r = arith.addi %p, %o"""


@pytest.mark.parametrize(
    ("arrays", "maps", "body", "name"),
    [
        # Found through renamed and permuted loops, and commuted operands.
        (FLOATS, "zpq: q,z z,p q,p", PRODUCT, "matmul"),
        (FLOATS, "ijk: k,j i,k i,j", PRODUCT, "matmul"),
        (FLOATS, "ijk: i,k j,k i,j", PRODUCT, "matmul"),
        (FLOATS, "ijk: i,k k,j j,i", "%p = arith.mulf %y, %x; %r = arith.addf %p, %o", "matmul"),
        (BYTES, "ijk: i,k k,j i,j", WIDENED.format("u", "u"), "matmul"),
        (FLOATS, "ij: j,i j,i j,i", "%r = arith.addf %y, %x", "add"),
        (FLOATS, "ij: i,j i,j i,j", "%r = arith.subf %x, %y", "sub"),
        (FLOATS, "ij: i,j i,j i,j", "%r = arith.mulf %y, %y", "square"),
        (WINDOWED, "ki: k+i k i", PRODUCT, "conv_1d"),
        (FLOATS, "ij: j,i i,j i,j", "%r = arith.subf %x, %y", "elementwise"),
        # Near misses.
        (FLOATS, "ij: i,j i,j i,j", "%r = arith.subf %y, %x", "generic"),
        (FLOATS, "ij: i,j i,j i,j", "%r = arith.divf %y, %x", "generic"),
        (FLOATS, "ij: i,j i,j i,j", "%r = arith.maxnumf %x, %y", "generic"),
        (FLOATS, "ij: i,j i,j i,j", "%r = arith.addf %x, %o", "generic"),
        (FLOATS, "ij: i,j i,j i,j", "%s = arith.addf %x, %y; %r = math.exp %s", "generic"),
        (FLOATS, "ij: i,i i,j i,j", "%r = arith.addf %x, %y", "generic"),
        (FLOATS, "ijk: i,k k,j i,j", PRODUCT.replace("addf", "subf"), "generic"),
        (FLOATS, "ijk: i,k k,j i,j", PRODUCT.replace("%x, %y", "%x, %x"), "generic"),
        (
            FLOATS,
            "ijk: i,k k,j i,j",
            "%n = arith.negf %x; " + PRODUCT.replace("%x", "%n"),
            "generic",
        ),
        (FLOATS, "ijk: i,k 3-k,j i,j", PRODUCT, "generic"),
        (BYTES, "ijk: i,k k,j i,j", WIDENED.format("s", "u"), "generic"),
        (WINDOWED, "ki: k+2*i k i", PRODUCT, "generic"),
        (WINDOWED, "ki: k+i+1 k i", PRODUCT, "generic"),
        (
            [*BYTES[:2], BYTES[2]],
            "ij: j,i i,j i,j",
            "%w = arith.extsi %x : i8 to i32 %r = math.absi %w",
            "generic",
        ),
    ],
)
def test_specializing_goes_by_meaning(arrays, maps, body, name, upstream):
    program = generic(arrays, maps, body)
    morphed = sw.morph(program, to="named")
    assert linalg_ops(morphed) == {name: 1}
    assert len(morphed.stayed) == (name in ("generic", "elementwise"))
    reread = sw.parse(upstream.opt(morphed, "--linalg-generalize-named-ops"))
    assert_close(sw.interpret(reread, *arrays), sw.interpret(program, *arrays))
