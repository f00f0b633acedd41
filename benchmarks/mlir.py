"""`python -m benchmarks.mlir [WORKLOAD...]`: what a trip through MLIR costs.

It races each workload compiled from PyTorch against the same one printed in generic form and
parsed back. With no workload, it times the parser on texts of growing size instead.
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import stridewise as sw
from benchmarks import workloads

ROUNDS = 200
LONGEST_RACE = 10.0

_LAYER = """%{1} = linalg.generic {{indexing_maps = [#map, #map], iterator_types = ["parallel"]}}
  ins(%{0} : tensor<8xf32>) outs(%{0} : tensor<8xf32>) {{
^bb0(%in: f32, %out: f32):
  %x = math.exp %in : f32
  linalg.yield %x : f32
}} -> tensor<8xf32>
"""


def seconds(function: Callable, *args: object) -> float:
    """CPU time, which other work on the machine disturbs less than it does the clock."""
    start = time.process_time()
    function(*args)
    return time.process_time() - start


def race(name: str) -> None:
    model, args = workloads.load(name)
    program = sw.capture(model, args)
    text = str(sw.morph(program, to="generic"))
    direct, parsed = (sw.compile(x, strict=True, threads=1) for x in (program, sw.parse(text)))
    error = float((direct(*args) - parsed(*args)).norm() / direct(*args).norm())
    rounds, end = [], time.perf_counter() + LONGEST_RACE
    while len(rounds) < ROUNDS and time.perf_counter() < end:
        rounds.append([seconds(compiled, *args) for compiled in (direct, parsed)])
    before, after = (1e3 * statistics.median(side) for side in zip(*rounds))
    kernels = " and ".join(str(len(compiled.report.kernels)) for compiled in (direct, parsed))
    print(
        f"{name}: {before:.2f} ms from PyTorch, {after:.2f} ms from {len(text) / 1e6:.0f} MB of "
        f"generic MLIR ({after / before:.3f}x); {kernels} kernels; results differ by {error:.0e}"
    )


def texts(size: int) -> dict[str, str]:
    """About `size` bytes of weights, in hex or in decimal, or a tenth as much of ops."""

    def function(body: str, result: str, stated: str) -> str:
        header = "#map = affine_map<(d0) -> (d0)>\nfunc.func @main(%0: tensor<8xf32>)"
        return f"{header} -> {stated} {{\n{body}\nreturn %{result} : {stated}\n}}"

    def constant(elements: str, count: int) -> str:
        stated = f"tensor<{count}xf32>"
        return function(f"%w = arith.constant dense<{elements}> : {stated}", "w", stated)

    data = np.random.default_rng(0).standard_normal(size // 8, np.float32)
    layers = size // 10 // len(_LAYER)
    return {
        "hex": constant(f'"0x{data.tobytes().hex()}"', data.size),
        "decimal": constant(f"[{', '.join(['-1.234567e-01'] * (size // 15))}]", size // 15),
        "ops": function(
            "".join(_LAYER.format(i, i + 1) for i in range(layers)), str(layers), "tensor<8xf32>"
        ),
    }


def time_parser() -> None:
    for size in (10_000_000, 100_000_000):
        for kind, text in texts(size).items():
            taken = seconds(sw.parse, text)
            print(f"{len(text) / 1e6:.0f} MB of {kind}: {taken:.2f} s of CPU", flush=True)


if __name__ == "__main__":
    for workload in sys.argv[1:]:
        race(workload)
    if not sys.argv[1:]:
        time_parser()
