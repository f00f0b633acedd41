"""What `mlir-opt` accepts must mean the same as the usual spelling that it prints."""

import numpy as np
import pytest

import stridewise as sw

T = "tensor<2x3xi32>"
X = np.array([[7, 9, -5], [1, 2, 3]], "i4")
SAME = "affine_map<(i, j) -> (i, j)>"
BODY = f"ins(%a : {T}) outs(%a : {T}) {{ ^bb0(%x: i32, %y: i32): linalg.yield %x : i32 }} -> {T}"
LOOPS = 'iterator_types = ["parallel", "parallel"]'


def shifted(flag: str) -> str:
    return f"""%n = arith.constant dense<1> : {T}
    %r = tosa.arithmetic_right_shift %a, %n {{round = {flag}}} : ({T}, {T}) -> {T}"""


def rescaled(flag: str) -> str:
    constants = {"m": (1 << 30, 32), "s": (30, 8), "z": (0, 8), "y": (0, 32)}
    lines = [
        f'%{name} = "tosa.const"() <{{values = dense<{n}> : tensor<1xi{bits}>}}> '
        f": () -> tensor<1xi{bits}>"
        for name, (n, bits) in constants.items()
    ]
    types = ", ".join(f"tensor<1xi{bits}>" for _, bits in constants.values())
    return f"""{" ".join(lines)}
    %b = arith.trunci %a : {T} to tensor<2x3xi8>
    %r = tosa.rescale %b, %m, %s, %z, %y {{scale32 = true, rounding_mode = SINGLE_ROUND,
        per_channel = false, input_unsigned = {flag}, output_unsigned = false}}
        : (tensor<2x3xi8>, {types}) -> {T}"""


def doubled(attributes: str = "") -> str:
    return f"%r = arith.addi %a, %a {attributes} : {T}"


def constant(value: str) -> str:
    return f"%r = arith.constant {value} : {T}"


UNUSED = [
    *('"s" : i32', "@x::@y", "distinct[0]<42 : i32>", "memref<2xf32>", "3 : i4", "1.0 : f80"),
    *("tensor<*xf32>", "vector<[4]xf32>", "dense<1> : tensor<2xi4>", "(i4) -> none", "!llvm.ptr"),
    *("affine_set<(i) : (i <= 0)>", "[{k = 1 : i128}, 2]", "#llvm.linkage<internal> : i32"),
]
# What comes before the function, its body, and the result.
SPELLINGS = [
    ("", shifted("1 : i1"), (X + 1) >> 1),
    ("", shifted("0 : i1"), X >> 1),
    ("!b = i1 #on = -1 : !b", shifted("#on"), (X + 1) >> 1),
    ("", rescaled("1 : i1"), X % 256),
    ("", constant("dense<[[- 1, 0x2, 3], // [0]\n [4, 5, 6]]>"), [[-1, 2, 3], [4, 5, 6]]),
    ("", constant("sparse<[[0, 1], [1, 2]], [4, -5]>"), [[0, 4, 0], [0, 0, -5]]),
    ("", constant("sparse<[[0, 1], [1, 2]], 8>"), [[0, 8, 0], [0, 0, 8]]),
    ("", constant("sparse<1, 8>"), [[0, 0, 0], [0, 8, 0]]),
    ("", constant("sparse<>"), 0 * X),
    (f"!t = {T} #c = dense<3> : !t #d = #c", "%r = arith.constant #d", 0 * X + 3),
    (f"!f = ({T}, {T}) -> {T}", '%r = "arith.addi"(%a #0, %a) : !f', 2 * X),
    (f"#t = {{indexing_maps = [{SAME}, {SAME}], {LOOPS}}}", f"%r = linalg.generic #t {BODY}", X),
    (
        "#flip = affine_map<(i, j) -> (0x1 - i, j)>",
        f"%r = linalg.generic {{indexing_maps = [#flip, {SAME}], {LOOPS}}} {BODY}",
        X[::-1],
    ),
    (f"#p = {{values = dense<4> : {T}}}", f'%r = "tosa.const"() <#p> : () -> {T}', 0 * X + 4),
    (
        "#mode = #tosa<nan_mode<IGNORE>> : i32",
        f"%r = tosa.maximum %a, %a {{nan_mode = #mode}} : ({T}, {T}) -> {T}",
        X,
    ),
    (
        "",
        f"""%0 = arith.constant 100 : i8 %1 = arith.constant 200 : i8 %2 = arith.constant 60 : i8
        %r = scf.for unsigned %i = %0 to %1 step %2 iter_args(%x = %a) -> {T} : i8 {{
          %y = arith.addi %x, %a : {T}
          scf.yield %y : {T} }}""",
        3 * X,
    ),
    ("{-# #-}", doubled(), 2 * X),
    *((f"#u = {x}", doubled(f"{{u = #u, v = {x}}}"), 2 * X) for x in UNUSED),
]


def module(before: str, body: str) -> str:
    return f"{before}\nfunc.func @main(%a: {T}) -> {T} {{\n{body}\nreturn %r : {T}\n}}"


@pytest.mark.parametrize("number", range(len(SPELLINGS)))
def test_another_spelling_means_the_same(upstream, number: int) -> None:
    before, body, expected = SPELLINGS[number]
    for text in (module(before, body), upstream.opt(module(before, body))):
        np.testing.assert_array_equal(sw.interpret(sw.parse(text), X), expected)


@pytest.mark.parametrize(
    ("before", "body", "message"),
    [
        ("#c = dense<1> : tensor<2xi4>", "%r = arith.constant #c", "line 1.*'i4' is not supported"),
        ("!m = memref<2xf32>", "%r = tensor.empty() : !m", "'memref' is not supported"),
        ("", constant("sparse<[[2, 0]], [1]>"), "do not fit"),
        ("", constant("sparse<[[0, 0]], [1, 2]>"), "do not fit"),
        ("", constant("sparse<[1]>"), "needs positions and values"),
    ],
)
def test_what_has_no_meaning_is_refused_where_it_is_used(before, body, message) -> None:
    with pytest.raises(sw.ParseError, match=message):
        sw.parse(module(before, body))
