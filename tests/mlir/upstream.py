"""MLIR's own tools as oracles, and the comparisons that these tests share."""

import re
import subprocess
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np

import stridewise as sw

FORMS = ["named", "category", "generic"]

_LOWERING = [
    "--convert-elementwise-to-linalg",
    "--one-shot-bufferize=bufferize-function-boundaries allow-return-allocs-from-loops",
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-math-to-funcs",
    "--arith-expand",
    "--convert-scf-to-cf",
    "--convert-vector-to-llvm",
    "--convert-math-to-llvm",
    "--convert-math-to-libm",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]


def element(dtype) -> str:
    dtype = np.dtype(dtype)
    if dtype == ml_dtypes.bfloat16:
        return "bf16"
    return "i1" if dtype.kind == "b" else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def tensor(array) -> str:
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{element(array.dtype)}>"


def function(arrays, body: str, *results: str) -> str:
    """`@main`, with `arrays` as `%a`, `%b`, ... and `body` defining `%r0`, `%r1`, ..."""
    arguments = ", ".join(f"%{name}: {tensor(x)}" for name, x in zip("abcdefgh", arrays))
    names, types = ", ".join(f"%r{i}" for i in range(len(results))), ", ".join(results)
    return f"func.func @main({arguments}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}}\n"


def listed(results) -> list:
    return list(results) if isinstance(results, tuple | list) else [results]


def linalg_ops(program) -> Counter:
    return Counter(re.findall(r"= linalg\.(?!index)(\w+)", str(program)))


def assert_close(actual, expected, tolerance: float = 1e-5) -> None:
    """The same types, integers, NaNs and infinities, and floats that are close."""
    for x, y in zip(listed(actual), listed(expected), strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        if y.dtype.kind in "biu":
            np.testing.assert_array_equal(x, y)
        else:
            limit = max(tolerance, float(ml_dtypes.finfo(y.dtype).eps))
            np.testing.assert_allclose(x.astype(float), y.astype(float), rtol=limit, atol=limit)


def assert_round_trips(program) -> sw.Program:
    text = str(program)
    again = sw.parse(text)
    assert str(again) == text
    return again


class Upstream:
    def __init__(self, opt: str, runner: str) -> None:
        self._opt, self._runner = opt, runner

    def opt(self, text, *options: str) -> str:
        """What `mlir-opt` prints, once it has verified `text`."""
        return _output([self._opt, "--mlir-disable-threading", *options], str(text))

    def run(self, text, arrays, like) -> tuple:
        """What `@main` gives when MLIR lowers it to loops. `like` has the results' types."""
        module = self.opt(text)
        header = re.sub(r" \{[^{}]*\}", "", re.search(r"@main\(.*", module)[0])
        before, after = (re.findall(r"tensor<[^>]*>", side) for side in header.split("->"))
        lines = []
        for i, (x, stated) in enumerate(zip(arrays, before, strict=True)):
            data = str(x.tolist()).lower() if x.dtype == bool else f'"0x{x.tobytes().hex()}"'
            lines.append(f"%c{i} = arith.constant dense<{data * bool(x.size)}> : {tensor(x)}")
            lines.append(f"%x{i} = tensor.cast %c{i} : {tensor(x)} to {stated}")
        operands = ", ".join(f"%x{i}" for i in range(len(arrays)))
        types = f"({', '.join(before)}) -> ({', '.join(after)})"
        lines.append(f"%y:{len(after)} = func.call @main({operands}) : {types}")
        lines += [_print(f"%y#{i}", *pair) for i, pair in enumerate(zip(after, listed(like)))]
        harness = "\nfunc.func @start() {\n" + "\n".join(lines) + "\nreturn\n}\n}\n"
        body, _, resources = module.partition("{-#")
        lowered = self.opt(
            body.rstrip()[:-1] + harness + "{-#" * bool(resources) + resources, *_LOWERING
        )
        library = next(
            Path(self._runner).resolve().parents[1].glob("lib/libmlir_c_runner_utils.so*")
        )
        command = [self._runner, "-e=start", "-entry-point-result=void", f"-shared-libs={library}"]
        words = np.array(_output(command, lowered).split(), np.int64)
        pieces = np.split(words, np.cumsum([y.size for y in listed(like)]))
        assert pieces[-1].size == 0
        return tuple(
            bits.astype(f"u{y.itemsize}").view(y.dtype).reshape(y.shape)
            for bits, y in zip(pieces, listed(like))
        )


def _print(name: str, stated: str, like: np.ndarray) -> str:
    """An op that prints the bits of each element."""
    loops = ", ".join(f"d{i}" for i in range(like.ndim))
    scalar, integer = element(like.dtype), "i1" if like.dtype == bool else f"i{8 * like.itemsize}"
    widen = "bitcast" if integer == "i64" else "extui"
    iterators = ", ".join(['"parallel"'] * like.ndim)
    return f"""linalg.generic {{indexing_maps = [affine_map<({loops}) -> ({loops})>],
        iterator_types = [{iterators}]}} ins({name} : {stated}) {{
      ^bb0(%e: {scalar}):
        %bits = arith.bitcast %e : {scalar} to {integer}
        %wide = arith.{widen} %bits : {integer} to i64
        vector.print %wide : i64
        linalg.yield
    }}"""


def _output(command: list[str], text: str) -> str:
    done = subprocess.run(command, input=text, text=True, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout
