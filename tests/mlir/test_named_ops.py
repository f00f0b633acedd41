"""Every named and category op of linalg, against what upstream generalizes it to."""

import re

import numpy as np
import pytest

import stridewise as sw
from mlir.upstream import assert_close, assert_round_trips, element, function, linalg_ops, tensor
from stridewise.ir.named import KINDS, TABLE, split_pattern

PATTERNED = [name for name, row in TABLE.items() if row.pattern]
NEWER_KINDS = {
    **{"sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos},
    **{"atan": np.arctan, "asinh": np.arcsinh, "atanh": np.arctanh, "acosh": np.arccosh},
    **{"log10": np.log10, "log1p": np.log1p, "log2": np.log2},
}


def random(shape, dtype):
    rng = np.random.default_rng([len(shape), *shape])
    if np.dtype(dtype).kind == "f":
        return rng.uniform(0.1, 2, shape).astype(dtype)
    return (
        rng.integers(-100, 100, shape) | 1
        if np.dtype(dtype).kind != "b"
        else rng.integers(0, 2, shape)
    ).astype(dtype)


def linalg(head: str, arrays, scalars=(), tail: str = "") -> str:
    """A function of one op, whose last operand is its output."""
    names, types, lines = [f"%{x}" for x in "abcde"[: len(arrays)]], [*map(tensor, arrays)], []
    for i in scalars:
        lines.append(f"%s{i} = tensor.extract {names[i]}[] : {types[i]}")
        names[i], types[i] = f"%s{i}", element(arrays[i].dtype)
    operands = (
        f"ins({', '.join(names[:-1])} : {', '.join(types[:-1])}) outs({names[-1]} : {types[-1]})"
    )
    lines.append(f"%r0 = linalg.{head} {operands} {tail or f'-> {types[-1]}'}")
    return function(arrays, "\n".join(lines), types[-1])


def check(upstream, text: str, arrays, name: str) -> None:
    """The op means what upstream says, is read in either syntax, and is found again by name."""
    program, generic = sw.parse(text), sw.parse(upstream.opt(text, "--linalg-generalize-named-ops"))
    expected = sw.interpret(generic, *arrays)
    assert_close(sw.interpret(program, *arrays), expected)
    assert linalg_ops(sw.parse(upstream.opt(text, "--mlir-print-op-generic"))) == linalg_ops(
        program
    )
    for source in (generic, sw.parse(str(sw.morph(program, to="generic")))):
        recovered = assert_round_trips(sw.morph(source, to="named"))
        assert linalg_ops(recovered) == {name: 1}
    printed = upstream.opt(recovered, "--linalg-generalize-named-ops")
    assert_close(sw.interpret(sw.parse(printed), *arrays), expected)


@pytest.mark.parametrize("name", PATTERNED)
def test_contractions_convolutions_and_pooling(name, upstream):
    row, extents, steps = TABLE[name], {}, []

    def size(entry: str) -> int:
        loops = [extents.setdefault(loop, 2 + len(extents) % 2) for loop in entry.split("+")]
        if len(loops) == 1:
            return loops[0]
        steps.append((2 + len(steps) % 2, 3 - len(steps) % 2) if row.options else (1, 1))
        return (loops[0] - 1) * steps[-1][0] + (loops[1] - 1) * steps[-1][1] + 1

    shapes = [tuple(map(size, entries)) for entries in split_pattern(row.pattern)]
    dtypes = ["f4", "f4", "f8"]
    if row.inputs == 4 or "unsigned" in name:
        dtypes = ["i1", "i1", "i4", "i4", "i4"] if row.inputs == 4 else ["i1", "i1", "i4"]
    elif name == "fill_rng_2d":
        dtypes = ["f8", "f8", "i4", "f4"]
    arrays = [
        random(shape, dtype) * (i + 1) for i, (shape, dtype) in enumerate(zip(shapes, dtypes))
    ]
    arrays, head = [np.asarray(x) for x in arrays], name
    if "strides" in row.options:
        strides, dilations = (f"dense<{list(x)}> : vector<{len(x)}xi64>" for x in zip(*steps))
        head += f" {{strides = {strides}, dilations = {dilations}}}"
    scalars = [i for i, x in enumerate(arrays[:-1]) if x.ndim == 0]
    check(upstream, linalg(head, arrays, scalars), arrays, name)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (kind, {"b": "?", "i": "i4", "f": "f4"}[letter])
        for kind, function in KINDS.items()
        for letter in function.kinds
        if (kind[-8:], letter) != ("unsigned", "f")
    ],
)
def test_elementwise_kinds(kind, dtype, upstream):
    arrays = [np.roll(random((3, 4), np.dtype(dtype)), i) for i in range(KINDS[kind].inputs + 1)]
    if kind == "select":
        arrays[0] = random((3, 4), bool)
    spelled = re.sub("^(max|min)$", r"\1_signed", kind)
    text = linalg(f"elementwise kind=#linalg.elementwise_kind<{spelled}>", arrays)
    check(upstream, text, arrays, kind if kind in TABLE else "elementwise")
    newer = linalg(f"elementwise <{spelled}>", arrays)
    assert str(sw.parse(newer)) == str(sw.parse(text))
    if kind in TABLE:
        assert str(sw.morph(sw.parse(linalg(kind, arrays)), to="category")) == str(sw.parse(text))


@pytest.mark.parametrize("kind", NEWER_KINDS)
def test_kinds_of_newer_releases(kind, upstream):
    x = random((2, 3), "f4") / 3 + np.float32(kind == "acosh")
    maps = "indexing_maps = [affine_map<(i, j) -> (j, i)>, affine_map<(i, j) -> (i, j)>]"
    program = sw.parse(linalg(f"elementwise <{kind}> {maps}", [x, x.T]))
    assert_close(sw.interpret(sw.parse(upstream.opt(program)), x, x.T), NEWER_KINDS[kind](x.T))


def maps(loops: str, *tensors: str) -> str:
    texts = (f"affine_map<({', '.join(loops)}) -> ({', '.join(t)})>" for t in tensors)
    return f"indexing_maps = [{', '.join(texts)}]"


@pytest.mark.parametrize(
    ("name", "loops", "layout"),
    [
        *(("matmul", "mnk", f"{a} {b} mn") for a in ("mk", "km", "k") for b in ("kn", "nk", "k")),
        *(("batch_matmul", "bmnk", f"{x} bmn") for x in ("bkm bnk", "bmk kn", "mk bnk", "k bkn")),
        *(("batch_reduce_matmul", "bmnk", f"{x} mn") for x in ("bkm bnk", "bmk kn", "mk bnk")),
        ("contract", "ijklm", "mikl jlk jmi"),
    ],
)
def test_products_with_maps_of_their_own(name, loops, layout, upstream):
    arrays = [random(tuple(2 + loops.index(i) for i in t), "f4") for t in layout.split()]
    text = linalg(f"{name} {maps(loops, *layout.split())}", arrays)
    check(upstream, text, arrays, name)


@pytest.mark.parametrize("name", ["matmul", "contract", "copy"])
@pytest.mark.parametrize("cast", ["cast_signed", "cast_unsigned"])
@pytest.mark.parametrize("types", ["i1 i4", "i1 f4", "? i4", "? f4", "f4 i2", "i8 i2"])
def test_casts_keep_their_signedness(name, cast, types, upstream):
    source, target = map(np.dtype, types.split())
    arrays = [random((3, 3), source)] * (1 + (name != "copy")) + [random((3, 3), target)]
    head = f"{name} {maps('mnk', 'mk', 'kn', 'mn') * (name == 'contract')}"
    text = linalg(f"{head} {{cast = #linalg.type_fn<{cast}>}}", arrays)
    check(upstream, text, arrays, name.replace("contract", "matmul"))


X = random((2, 3, 4), "f4")


@pytest.mark.parametrize(
    ("head", "arrays", "tail", "name"),
    [
        ("transpose", [X, X.transpose(2, 0, 1)], "permutation = [2, 0, 1]", "transpose"),
        ("broadcast", [X[0, :, 0], X], "dimensions = [0, 2]", "broadcast"),
        ("fill", [np.array(2.5, "f4"), X], "", "fill"),
        ("reduce { arith.mulf }", [X, X[0, :, 0]], "dimensions = [0, 2]", "reduce"),
        ("reduce { arith.subf }", [X, X[0]], "dimensions = [0]", "generic"),
    ],
)
def test_ops_that_move_or_reduce(head, arrays, tail, name, upstream):
    check(upstream, linalg(head, arrays, [0] * (head == "fill"), tail), arrays, name)


def test_map_takes_a_payload_or_a_region():
    body = "{ %z = arith.subf %x, %y : f32 \n linalg.yield %z : f32 }"
    arrays = [X, X**2, X]
    for text in (
        linalg("map { arith.subf }", arrays, tail=" "),
        linalg("map", arrays, tail=f"(%x: f32, %y: f32, %out: f32) {body}"),
        linalg("map", arrays, tail=f"(%x: f32, %y: f32) {body}"),  # As it was before LLVM 22.
    ):
        assert_close(sw.interpret(sw.parse(text), *arrays), X - X**2)


def test_matmuls_of_older_releases():
    a, b, c = random((4, 2), "f4"), random((4, 3), "f4"), random((2, 3), "f4")
    program = sw.parse(linalg("matmul_transpose_a", [a, b, c]))
    assert_close(sw.interpret(program, a, b, c), c + a.T @ b)


@pytest.mark.parametrize("dim", [0, 2])
def test_softmax_decomposes_into_a_mix_of_forms(dim, upstream):
    x = X * 100
    program = sw.parse(linalg(f"softmax dimension({dim})", [x, x]))
    assert linalg_ops(upstream.opt(program)) == {"fill": 2, "reduce": 2, "elementwise": 2, "exp": 1}
    assert linalg_ops(sw.morph(program, to="generic", only={"linalg.softmax"})) == {"generic": 7}
    weights = np.exp(x - x.max(dim, keepdims=True))
    assert_close(sw.compile(program)(x, x), weights / weights.sum(dim, keepdims=True))
