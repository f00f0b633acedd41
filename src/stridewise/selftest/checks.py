"""What is checked on a target. A check returns a line for the report, or raises."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from stridewise import api
from stridewise.compiler.settings import interpret
from stridewise.coords import Symbol
from stridewise.dtypes import Array, DType, bf16, f32, i8, i32, u8
from stridewise.errors import Error, InputError, MismatchError, UnsupportedError
from stridewise.ir.program import Assert, Program, Value
from stridewise.ir.scalar import Op
from stridewise.loading import load
from stridewise.runtime.gpu.adapter import shared_device
from stridewise.saving import Compiled
from stridewise.selftest import programs
from stridewise.selftest.programs import Sketch, Writer
from stridewise.targets.cpu.chips import other_chips_that_run_here
from stridewise.targets.families import find_target
from stridewise.targets.gpu.target import GpuTarget

Check: TypeAlias = Callable[[], str]

_TOLERANCES = {None: 2e-5, "bfloat16": 0.01, "int8": 0.03}
"""For each `compute`, as a share of a result's largest element."""
_TF32_TOLERANCE = 3e-3
_WIDTH, _MOST_ROWS, _SECONDS_A_CALL, _TIMED_CALLS = 512, 2048, 0.02, 7

_EVERYWHERE: dict[str, Writer] = {
    "elementwise": programs.elementwise,
    "transpose": programs.transpose,
    "flip": programs.flip,
    "gather": programs.gather,
    "softmax": programs.softmax,
    "column-sums": programs.column_sums,
    "row-products": programs.row_products,
    "product": programs.product,
    "linear": programs.linear,
    "convolution": programs.convolution,
    "depthwise": programs.depthwise,
    "attention": programs.attention,
    "decoding-attention": partial(programs.attention, queries=1, keys=601),
    "scan": programs.scan,
    "sort": programs.sort,
    "scatter": programs.scatter,
    "fold": programs.fold,
    "loop": programs.loop,
}
_ON_CPUS: dict[str, Writer] = {
    "c-library": programs.c_library,
    "training-attention": partial(programs.attention, keeps_statistics=True),
    "updates": programs.updates,
    "draws": programs.draws,
}


def checks_for(target: str) -> dict[str, Check]:
    """By name, in the order in which they run."""
    found = find_target(target)
    if not found.has_kernels:
        raise UnsupportedError(f'The target "{target}" has no kernels of its own to test.')
    checks: dict[str, Check] = {}
    if target.startswith("webgpu"):
        checks["device"] = lambda: shared_device().name
    writers = _EVERYWHERE if isinstance(found, GpuTarget) else _EVERYWHERE | _ON_CPUS
    checks |= {name: partial(compare, write, target) for name, write in writers.items()}
    for weights, rows in (("float8_e4m3fn", 53), ("int4", 1)):
        write = partial(programs.linear, rows=rows)
        checks[f"weights-{weights}"] = partial(compare, write, target, weights=weights)
    if isinstance(found, GpuTarget):
        checks |= dict(_products(target, [(x.a.dtype, x.b.dtype) for x in found.chip.matrices]))
        checks["replays"] = partial(replays, target)
    else:
        checks |= dict(_cpu_products(target))
        # A file that was built for an older chip has instructions that this one's builds lack.
        for chip in other_chips_that_run_here() if target == "cpu" else ():
            checks |= {f"{name}@{chip}": check for name, check in _cpu_products(f"cpu:{chip}")}
    others = {"bad-index": bad_index, "threads": threads, "saving": saving, "speed": speed}
    return checks | {name: partial(check, target) for name, check in others.items()}


def _products(target: str, types: Sequence[tuple[DType, DType]]) -> Iterator[tuple[str, Check]]:
    for left, right in types:
        write = partial(programs.exact_product, left=left, right=right)
        yield f"{left.name}-by-{right.name}", partial(compare, write, target, tolerance=0)


def _cpu_products(target: str) -> Iterator[tuple[str, Check]]:
    yield from _products(target, [(u8, i8), (bf16, bf16)])
    for compute in ("int8", "bfloat16"):
        yield f"compute-{compute}", partial(compare, programs.linear, target, compute=compute)


def compare(write: Writer, target: str, tolerance: float | None = None, **options: Any) -> str:
    """Compile a program, and compare its results and its arguments with the interpreter's."""
    program, arguments = _written(write)
    compiled, copies = api.compile(program, target=target, **options), [*map(np.copy, arguments)]
    kernels = "; ".join(dict.fromkeys(f"{x.kind} {x.schedule}" for x in compiled.report.kernels))
    # With its weights rounded alike, the reference leaves only the kernels' own error.
    reference = compiled.portable.unpacked() if options else program
    expected = [*_flat(interpret(reference, *copies)), *copies]
    if tolerance is None:
        tolerance = _TF32_TOLERANCE if "tf32" in target else _TOLERANCES[options.get("compute")]
    _require_close([*_flat(compiled(*arguments)), *arguments], expected, tolerance, kernels)
    return kernels


def bad_index(target: str) -> str:
    def write(b: Sketch) -> list[Value]:
        positions = b.integers(0, 50, 301)
        b.add(Assert((positions,), (), 0, 50, "a position is out of range"))
        return [b.map(lambda x: x + 1, positions)]

    program, (positions,) = _written(write)
    compiled = api.compile(program, target=target)
    _require_close([compiled(positions)], [positions + 1], 0, "a call with good indices")
    positions[-1] = 50
    try:
        compiled(positions)
    except InputError:
        return "it is refused"
    raise Error("An index that is out of range was accepted.")


def replays(target: str) -> str:
    """On NVIDIA and AMD, these calls build a graph, and patch its sizes and its addresses."""
    b, positions = Sketch(), Value(i32, (Symbol("length", 1, 301),), "positions")
    b.arguments[positions] = data = b.random.integers(0, 50, 301, np.int32)
    b.add(Assert((positions,), (), 0, 50, "a position is out of range"))
    program = b.program([b.map(lambda x, y: x + y, positions, b.reduce(Op.ADD, positions, [0]))])
    compiled, lengths = api.compile(program, target=target), (301, 301, 301, 290, 40, 270, 301)
    for i, length in enumerate(lengths):
        given = np.roll(data, i)[:length]
        _require_close([compiled(given)], [given + given.sum()], 0, f"call {i + 1}")
    try:
        compiled(data + 50)
    except InputError:
        return f"{len(lengths)} calls at changing sizes, and then a bad index"
    raise Error("An index that is out of range was accepted after good ones.")


def threads(target: str) -> str:
    program, arguments = _written(partial(programs.linear, rows=203))
    compiled = api.compile(program, target=target, threads=1)
    expected = compiled(*arguments)
    for compiled.threads in (2, 3, None):
        with ThreadPoolExecutor(3) as callers:
            calls = [callers.submit(compiled, *arguments) for _ in range(3)]
        results = [compiled(*arguments), *(call.result() for call in calls)]
        _require_close(results, [expected] * 4, 0, f"a call on {compiled.threads} threads")
    return "the same bits on 1, 2, 3 and all threads, and for three callers at once"


def saving(target: str) -> str:
    program, arguments = _written(programs.linear)
    compiled = api.compile(program, target=target)
    try:
        scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    except OSError as error:
        raise Error(f"{error.strerror}. Set TMPDIR to a folder that can be written.") from None
    with scratch as folder:
        compiled.save(path := Path(folder, "model.sw"))
        loaded: Any = load(path)
        _require_close([loaded(*arguments)], [compiled(*arguments)], 0, "the loaded model")
    return "the same bits from a file"


def speed(target: str) -> str:
    """Time a product with a dynamic number of rows, which grows until a call takes a while."""
    b, x = Sketch(), Value(f32, (Symbol("rows", 1, _MOST_ROWS), _WIDTH), "x")
    b.arguments[x] = data = b.random.standard_normal((_MOST_ROWS, _WIDTH), np.float32)
    program = b.program([b.matmul(x, b.weight(_WIDTH, _WIDTH))])
    compiled, rows = api.compile(program, target=target, threads=1), 8
    tolerance = _TF32_TOLERANCE if "tf32" in target else _TOLERANCES[None]
    _require_close([compiled(data[:5])], [interpret(program, data[:5])], tolerance, "the product")
    while rows < _MOST_ROWS and _seconds(compiled, data[:rows]) < _SECONDS_A_CALL:
        rows *= 2

    def rate() -> str:
        seconds = statistics.median(_seconds(compiled, data[:rows]) for _ in range(_TIMED_CALLS))
        return f"{2e-9 * rows * _WIDTH**2 / seconds:,.1f} GFLOP/s"

    first = f"{rows} x {_WIDTH} x {_WIDTH} in f32: {rate()}"
    if isinstance(find_target(target), GpuTarget):
        return f"{first}, with the copies to and from the device"
    compiled.threads = None
    return f"{first} on one thread, {rate()} on {compiled.threads}"


def _seconds(compiled: Compiled, x: Array) -> float:
    start = time.perf_counter()
    compiled(x)
    return time.perf_counter() - start


def _written(write: Writer) -> tuple[Program, list[Array]]:
    b = Sketch()
    return b.program(write(b)), [*b.arguments.values()]


def _flat(results: Any) -> Sequence[Array]:
    return results if isinstance(results, tuple) else [results]


def _require_close(
    actual: Sequence[Array], expected: Sequence[Array], tolerance: float, source: str
) -> None:
    for ours, right in zip(actual, expected, strict=True):
        a, b = ours.astype(np.float64), right.astype(np.float64)
        allowed = tolerance * np.abs(b).max() if right.dtype.kind == "f" else 0
        if wrong := np.argwhere(~(np.abs(a - b) <= allowed)).tolist():  # NaN is wrong too.
            at = tuple(wrong[0])
            raise MismatchError(
                f"{len(wrong)} of {b.size} elements are wrong in {source}. "
                f"At {wrong[0]} it has {a[at]:.9g} for {b[at]:.9g}."
            )
