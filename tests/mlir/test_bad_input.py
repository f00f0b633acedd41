"""Text that is unusual, wrong or enormous. Only a `ParseError` may come out, and soon."""

import random
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import stridewise as sw
from mlir import test_morph, test_tensor_ops
from mlir.random_programs import random_program
from mlir.upstream import function
from stridewise.ir.verifier import verify

MLP = (Path(__file__).parent / "corpus/mlp.mlir").read_text()
V = "tensor<4xf32>"


def main(body: str, result: str = V) -> str:
    return function([np.zeros(4, "f4")], body, result)


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: ("\ufeff" + text).encode(),
        lambda text: text.encode("utf-16"),
        lambda text: ("\ufeff" + text).replace("\n", "\r\n").encode("utf-16-le"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: text.replace("\n", " // a comment\r"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace("\n", ' // a "comment" with } in it\n'),
        lambda text: text.replace("module {\n", "").replace("  }\n}\n\n{-#", "  }\n{-#"),
        lambda text: text.replace("module {", 'module @m attributes {a.b = #x.y<"z>", [1]>} {'),
        lambda text: (
            text.replace(" : f32\n", ' : f32 loc(fused["a.py":1:2, #l])\n') + "#l = loc(unknown)"
        ),
        lambda text: "!row = tensor<?x20xf32>\n" + text.replace("tensor<?x20xf32>", "!row"),
        lambda text: text.replace("tensor<?x48xf32>", "tensor< ? x 48 x f32 >"),
    ],
)
def test_spellings_that_change_nothing(respell):
    assert str(sw.parse(respell(MLP))) == str(sw.parse(MLP))


def test_an_error_gives_the_line_the_column_and_a_caret():
    with pytest.raises(sw.ParseError) as caught:
        sw.parse(main(f"\t%r0 = foo.bar %a : {V}").replace("\n", "\r\n"))
    assert (caught.value.line, caught.value.column) == (2, 8)
    assert str(caught.value).splitlines() == [
        "line 2, column 8: unknown op 'foo.bar'",
        f"\t%r0 = foo.bar %a : {V}",
        "\t      ^",
    ]


def test_an_error_in_a_long_line_shows_only_its_neighbourhood():
    with pytest.raises(sw.ParseError) as caught:
        sw.parse(main(f'%r0 = arith.constant dense<"0x{"00" * 10**6}"> ; {V}'))
    assert len(str(caught.value)) < 400


def copy(index: str, size: int = 4) -> str:
    return f"""%e = tensor.empty() : tensor<{size}xf32>
        %r0 = linalg.generic {{indexing_maps = [affine_map<(i) -> ({index})>,
            affine_map<(i) -> (i)>], iterator_types = ["parallel"]}}
            ins(%a : {V}) outs(%e : tensor<{size}xf32>) {{
            ^bb0(%x: f32, %y: f32): linalg.yield %x : f32
        }} -> tensor<{size}xf32>"""


SHIFTED = """%r0 = tensor.generate {
    ^bb0(%i: index):
    %j = affine.apply affine_map<(i) -> (INDEX)>(%i)
    %x = tensor.extract %a[%j] : tensor<4xf32>
    tensor.yield %x : f32
} : tensor<4xf32>"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no function"),
        ("model.mlir", "not its name"),
        (None, "takes MLIR text"),
        (main("") + main("").replace("main", "other"), "%r0 is not defined"),
        (main("").replace("main", "f") + main("").replace("main", "g"), "several functions"),
        (main('%r0 = "foo.bar"(%a) : (tensor<4xf32>) -> tensor<4xf32>'), "unknown op 'foo.bar'"),
        (main(f"%r0 = linalg.matmull ins(%a : {V})"), "did you mean linalg.matmul"),
        ("func.func @f(%x: !torch.vtensor<[3],f32>)", "linalg-on-tensors"),
        ("func.func @f(%x: memref<3xf32>)", "only linalg on tensors"),
        ("func.func @f(%x: tensor<*xf32>)", "must have a rank"),
        ("func.func @f(%x: tensor<3xi7>)", "'i7' is not supported"),
        (main("%r0 = arith.negf %a : tensor<5xf32>"), "is given the type tensor<5xf32>"),
        (main(f"%r0 = arith.addi %a, %a : {V}"), "cannot take operands"),
        (main(f"%r0 = arith.constant dense<[1.0, 2.0]> : {V}"), "do not have the shape"),
        (main(f'%r0 = arith.constant dense<"0x0000"> : {V}'), "2 bytes are not 4 elements"),
        (main(f"%r0 = arith.constant dense_resource<__elided__> : {V}"), "does not hold the data"),
        (main("%r0 = arith.constant 300 : i8", "i8"), "does not fit in i8"),
        (main("%r0 = arith.truncf %a downward : tensor<4xf32> to tensor<4xf16>"), "expected ':'"),
        (main(f"%r0 = call @main(%a) : ({V}) -> {V}"), "nest deeper"),
        # Out of bounds.
        (main(copy("i + 1")), "leaves a dimension of size 4"),
        (main(copy("2 - i")), "leaves a dimension of size 4"),
        (main(copy("i", 5), "tensor<5xf32>"), "operand 1 is 5, not 4"),
        (main(copy("i floordiv 0")), "divided by 0"),
        (main(SHIFTED.replace("INDEX", "i - 1")), "leaves a dimension of size 4"),
        (main(f"%r0 = tensor.extract_slice %a[1][4][1] : {V} to {V}"), "the slice leaves"),
        (main(f"%r0 = tensor.insert_slice %a into %a[0][4][2] : {V} into {V}"), "the slice leaves"),
        (main(f"%r0 = linalg.conv_1d ins(%a, %a : {V}, {V}) outs(%a : {V}) -> {V}"), "leaves a"),
        # Past the limits.
        ("#a = " + "[" * 10**6, "nesting is deeper"),
        ("module {" * 10**5, "nesting is deeper"),
        (main(copy("(" * 10**5)), "nesting is deeper"),
        (main(copy("-" * 10**5)), "nesting is deeper"),
        ("#a = loc" + "(" * 10**6, "nests too deeply"),
        ("\n" * (6 * 10**6), "limit of 5,000,000 lines"),
        (f"func.func @f(%x: tensor<{'1x' * 10**5}f32>)", "limits of rank 32"),
        ("func.func @f(%x: tensor<99999999x99999999xf32>)", "2\\^47 elements"),
        (main(copy(" * ".join(["(i + 1)"] * 1000))), "larger than the limit"),
        (
            main("%n = arith.constant 1000000000 : index %1 = arith.constant 1 : index\n"
                 "scf.for %i = %1 to %n step %1 {}"),
            "unrolling add more than",
        ),
    ],
    ids=lambda x: str(x)[-40:],
)  # fmt: skip
def test_refusals(text, message):
    start = time.process_time()
    with pytest.raises(sw.ParseError, match=message):
        sw.parse(text)
    assert time.process_time() - start < 2


def test_bytes_that_are_no_text_are_refused():
    with pytest.raises(sw.ParseError, match="line 2: this is not valid utf-8"):
        sw.parse(b"\n// caf\xe9\n" + MLP.encode())
    with pytest.raises(sw.ParseError, match="not valid utf-16"):
        sw.parse(MLP.encode("utf-16")[:-1])


def test_bytecode_gets_advice(tool):
    command = [tool("mlir-opt-22"), "--emit-bytecode"]
    bytecode = subprocess.run(command, input=MLP.encode(), capture_output=True, check=True).stdout
    for text in (bytecode, bytecode.decode(errors="replace"), bytecode.decode("latin-1")):
        with pytest.raises(sw.ParseError, match=r"bytecode\. Convert it to text first: mlir-opt"):
            sw.parse(text)


def test_an_index_that_ranges_cannot_settle_is_checked_by_the_call():
    x = np.arange(4, dtype="f4")
    inside, outside = (sw.parse(main(SHIFTED.replace("INDEX", f"i * i mod {n}"))) for n in (3, 10))
    assert sw.compile(inside)(x).tolist() == [0, 1, 1, 0]
    with pytest.raises(IndexError, match="found 9"):
        sw.compile(outside)(x)


def test_dynamic_sizes_that_disagree_are_refused_before_anything_runs():
    compiled = sw.compile(sw.parse("""
        func.func @f(%x: tensor<?xf32>, %w: tensor<?xf32>, %y: tensor<?xf32>, %z: tensor<?xf32>)
            -> tensor<?xf32> {
          %0 = linalg.conv_1d ins(%x, %w : tensor<?xf32>, tensor<?xf32>) outs(%y : tensor<?xf32>)
              -> tensor<?xf32>
          %1 = arith.addf %0, %z : tensor<?xf32>
          return %1 : tensor<?xf32>
        }"""))  # fmt: skip

    def call(*sizes):
        return compiled(*(np.ones(size, "f4") for size in sizes))

    assert call(6, 3, 4, 4).tolist() == [5] * 4
    with pytest.raises(sw.InputError, match="conv_1d at line 4"):
        call(5, 3, 4, 4)
    with pytest.raises(sw.InputError, match="argument 'z' is 3, but must be 4"):
        call(6, 3, 4, 3)


@pytest.mark.parametrize("unit", ["%v{0} = arith.addf %v{1}, %a : tensor<4xf32>\n", "// {0} {1}\n"])
def test_parse_time_is_linear(unit):
    def seconds(count: int) -> float:
        lines = "".join(unit.format(i + 1, i) for i in range(count * (100 if "//" in unit else 1)))
        text = main(f"%v0 = math.exp %a : {V}\n{lines}%r0 = math.exp %a : {V}")
        start = time.process_time()
        sw.parse(text)
        return time.process_time() - start

    assert seconds(5000) < 30 * seconds(500)


_TOKEN = re.compile(r"[%#@^]?[\w.]+|\s+|.")
_ODD = [
    *("0", "1", "-1", "2", "64", str(2**63 - 1), str(-(2**63)), "0x7FC00000", "1.5", "?", "true"),
    *('""', "[]", "{}", "()", "d0", "%arg0", "#map", "i1", "i64", "f16", "index", "f8E5M2"),
    *("complex<f32>", "tensor<f32>", "tensor<0xi64>", "tensor<?xi1>"),
]


def mutated(rng: random.Random, text: str) -> str:
    """A few tokens changed, mostly to others like them, so as to get past the syntax."""
    tokens = _TOKEN.findall(text)
    solid = [i for i, token in enumerate(tokens) if not token.isspace()]
    for i in rng.choices(solid, k=rng.choice([1, 1, 2, 4])):
        alike = [t for t in tokens if t[:1] == tokens[i][:1] or (t + tokens[i]).isdigit()]
        tokens[i] = rng.choice([*rng.choices(alike, k=4), rng.choice(_ODD), rng.choice(tokens), ""])
    return "".join(tokens)[: None if rng.random() < 0.98 else rng.randrange(len(text))]


def fuzz_seeds(upstream) -> list[str]:
    exports = (path.read_text() for path in sorted(Path(__file__).parent.glob("exports/*.mlir")))
    cases = {**test_tensor_ops.VIEWS, **test_tensor_ops.OTHERS}.values()
    texts = [test_tensor_ops.text_of(test_tensor_ops.ARRAYS, *case) for case in cases]
    texts += [test_morph.MIXED, *(str(random_program(seed)[0]) for seed in range(12))]
    texts += [text for text in exports if len(text) < 6000]
    upstream_texts = "\n// -----\n".join(text for text in texts if "tm_tensor" not in text)
    generic = upstream.opt(upstream_texts, "--split-input-file", "--mlir-print-op-generic")
    return texts + generic.split("// -----")


@pytest.mark.slow
def test_fuzz(upstream):
    rng, seeds, accepted = random.Random(0), fuzz_seeds(upstream), 0
    for _ in range(2000):
        text = mutated(rng, rng.choice(seeds))
        try:
            program = sw.parse(text)
        except sw.ParseError:
            continue
        accepted += 1
        sw.parse(str(verify(program)))
    assert accepted > 200
