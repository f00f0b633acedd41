"""Each op of `arith` and `math`, on awkward values, against `mlir-runner`."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

import stridewise as sw
from mlir.upstream import assert_close, assert_round_trips, element, function, tensor
from stridewise.mlir.syntax.formats import PREDICATES

FLOATS = [0.0, -0.0, 0.5, -0.75, 1.0, 2.5, -2.5, 3.5, -8.0, 27.0, math.inf, -math.inf, math.nan]


def integers(dtype) -> np.ndarray:
    if dtype == "?":
        return np.array([False, True])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([0, 1, -1, 2, -2, 3, 7, -7, 100, low, low + 1, high], dtype)


def pairs(values: np.ndarray, keep=lambda a, b: True) -> list[np.ndarray]:
    chosen = [pair for pair in itertools.product(values, values) if keep(*pair)]
    return [np.array(side, values.dtype) for side in zip(*chosen)]


def check(upstream, arrays, ops, tolerance=1e-6) -> None:
    """Each of `ops` is a line in `%a` and `%b`, with its results' dtypes."""
    lines, results = [], []
    for text, *dtypes in ops:
        names = ", ".join(f"%r{len(results) + i}" for i in range(len(dtypes)))
        results += [np.empty(arrays[0].shape, dtype) for dtype in dtypes]
        lines.append(f"{names} = {text}")
    text = function(arrays, "\n".join(lines), *map(tensor, results))
    program = sw.parse(text)
    expected = upstream.run(text, arrays, tuple(results))
    assert_close(sw.compile(program)(*arrays), expected, tolerance)
    assert_close(sw.interpret(assert_round_trips(program), *arrays), expected, tolerance)
    assert_close(upstream.run(program, arrays, expected), expected, tolerance)
    generic = sw.parse(upstream.opt(text, "--mlir-print-op-generic"))
    assert_close(sw.interpret(generic, *arrays), expected, tolerance)


@pytest.mark.parametrize("dtype", ["?", "i1", "i4", "i8"])
def test_integer_arithmetic_and_comparisons(dtype, upstream):
    arrays = pairs(integers(dtype))
    operands = f"%a, %b : {tensor(arrays[0])}"
    names = ["addi", "subi", "muli", "andi", "ori", "xori", "maxsi", "maxui", "minsi", "minui"]
    ops = [(f"arith.{name} {operands}", dtype) for name in names]
    ops += [(f"arith.cmpi {name}, {operands}", "?") for name in PREDICATES["arith.cmpi"]]
    if dtype != "?":
        ops += [(f"arith.mul{sign}i_extended {operands}", dtype, dtype) for sign in "su"]
        ops += [(f"arith.addui_extended {operands}, {tensor(arrays[0] > 0)}", dtype, "?")]
        ops += [
            (f"math.{f} %a : {tensor(arrays[0])}", dtype) for f in ("absi", "ctlz", "cttz", "ctpop")
        ]
    check(upstream, arrays, ops)


@pytest.mark.parametrize("dtype", ["i1", "i8"])
def test_divisions(dtype, upstream):
    arrays = pairs(integers(dtype), lambda a, b: b != 0 and (a, b) != (np.iinfo(dtype).min, -1))
    names = ["divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui"]
    check(
        upstream, arrays, [(f"arith.{name} %a, %b : {tensor(arrays[0])}", dtype) for name in names]
    )


def test_shifts_and_powers(upstream):
    arrays = pairs(integers("i4"), lambda a, b: 0 <= b < 32)
    names = ["arith.shli", "arith.shrsi", "arith.shrui", "math.ipowi"]
    check(upstream, arrays, [(f"{name} %a, %b : {tensor(arrays[0])}", "i4") for name in names])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_float_arithmetic_and_comparisons(dtype, upstream):
    arrays = pairs(np.array(FLOATS, dtype))
    stated = tensor(arrays[0])
    binary = "addf subf mulf divf remf maximumf minimumf maxnumf minnumf"
    unary = """absf ceil floor trunc round roundeven sqrt rsqrt cbrt exp exp2 expm1 log log2 log10
        log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"""
    ops = [(f"arith.{name} %a, %b fastmath<none> : {stated}", dtype) for name in binary.split()]
    ops += [(f"math.{name} %a, %b : {stated}", dtype) for name in ("powf", "atan2", "copysign")]
    ops += [(f"math.{name} %a : {stated}", dtype) for name in unary.split()]
    ops += [(f"arith.cmpf {name}, %a, %b : {stated}", "?") for name in PREDICATES["arith.cmpf"]]
    ops += [(f"arith.negf %a : {stated}", dtype), (f"math.fma %a, %b, %a : {stated}", dtype)]
    check(upstream, arrays, ops)


@pytest.mark.parametrize("source", ["?", "i1", "i4", "i8"])
def test_casts_from_integers(source, upstream):
    x, ops = integers(source), []
    bits = {"?": 1, "i1": 8, "i2": 16, "i4": 32, "i8": 64}
    for target in [*bits, "f4", "f8"]:
        names = ["sitofp", "uitofp"]
        if target in bits:
            names = ["extsi", "extui"] * (bits[target] > bits[source]) + ["trunci"] * (
                bits[target] < bits[source]
            )
        stated = f"{tensor(x)} to {tensor(x.astype(target))}"
        ops += [(f"arith.{name} %a : {stated}", target) for name in names]
    check(upstream, [x], ops)


def test_casts_from_floats(upstream):
    x = np.array([0.0, 0.9, 1.5, 100.7, 1e-3, 127.99], "f4")
    casts = [
        ("fptosi", "i1"),
        ("fptoui", "i2"),
        ("bitcast", "i4"),
        ("extf", "f8"),
        ("truncf", "f2"),
    ]
    ops = [(f"arith.{name} %a : {tensor(x)} to {tensor(x.astype(t))}", t) for name, t in casts]
    check(upstream, [x], ops)


def test_classes_of_floats():
    x = np.array([*FLOATS, 1e-40], "f4")
    names = ["nan", "inf", "finite", "normal"]
    body = "\n".join(f"%r{i} = math.is{name} %a : {tensor(x)}" for i, name in enumerate(names))
    expected = np.isnan(x), np.isinf(x), np.isfinite(x), np.isfinite(x) & (abs(x) > 1e-39)
    assert_close(sw.compile(sw.parse(function([x], body, *map(tensor, expected))))(x), expected)


def test_powers_with_integer_exponents_and_clamps():
    x, n = np.array([-2.0, 0.5, -1.0, 3.0], "f4"), np.array([3, -2, 2**24 + 1, 0], "i4")
    body = """%r0 = math.fpowi %a, %b : tensor<4xf32>, tensor<4xi32>
        %low = arith.constant dense<-1.5> : tensor<4xf32>
        %r1 = math.clampf %a to [%low, %r0] : tensor<4xf32>
        %r2, %r3 = math.sincos %a : tensor<4xf32>"""
    powers = np.array([-8, 4, -1, 1], "f4")
    expected = powers, np.array([-1.5, 0.5, -1, 1], "f4"), np.sin(x), np.cos(x)
    assert_close(sw.compile(sw.parse(function([x, n], body, *[tensor(x)] * 4)))(x, n), expected)


@pytest.mark.parametrize("dtype", ["i1", "i4"])
def test_what_would_be_poison_upstream_is_printed_with_a_guard(dtype, upstream):
    """The IR's ops are total, and the printed program must give upstream the same answers."""
    arrays = pairs(integers(dtype))
    names = ["divsi", "divui", "remsi", "remui", "shli", "shrsi", "shrui"]
    body = "\n".join(
        f"%r{i} = arith.{name} %a, %b : {tensor(arrays[0])}" for i, name in enumerate(names)
    )
    program = assert_round_trips(
        sw.parse(function(arrays, body, *[tensor(arrays[0])] * len(names)))
    )
    expected = sw.interpret(program, *arrays)
    assert_close(upstream.run(program, arrays, expected), expected)


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4", "f8", "i1", "i8", "?"])
@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (0, 2), (3, 11)])
def test_constants_keep_their_bits(dtype, shape, upstream):
    size = np.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, (*shape, size), "u1")
    if dtype != "?":
        bits.reshape(-1, size)[1:2] = 255  # A NaN with a payload.
    x = bits.view(dtype).reshape(shape)
    data = str(x.tolist()).lower() if dtype == "?" else f'"0x{x.tobytes().hex()}"'
    text = function(
        [], f"%r0 = arith.constant dense<{data * bool(x.size)}> : {tensor(x)}", tensor(x)
    )
    printed = str(assert_round_trips(sw.parse(text)))
    as_hex, as_list = (f"--mlir-print-elementsattrs-with-hex-if-larger={n}" for n in (1, -1))
    for spelled in (
        printed,
        upstream.opt(printed),
        upstream.opt(text, as_hex),
        upstream.opt(text, as_list),
    ):
        result = sw.interpret(sw.parse(spelled))
        assert (element(result.dtype), result.shape) == (element(dtype), shape)
        assert result.tobytes() == x.tobytes()
