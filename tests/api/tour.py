"""A tour of all that needs no torch, for a Python that has only the package and its dependencies.

Run it in an empty folder, on any system. At the end it prints "ok" and its count of workers.
"""

import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np

import stridewise as sw
from stridewise.runtime.cpu.pool import shared_pool

PROGRAM = """
func.func @f(%x: tensor<?x512xf32>, %c: tensor<?x640xf32>, %d: tensor<9xf64>)
    -> (tensor<?x640xf32>, tensor<9xf64>) {{
  %w = arith.constant dense<"0x{weights}"> : tensor<512x640xf32>
  %y = linalg.matmul ins(%x, %w : tensor<?x512xf32>, tensor<512x640xf32>)
                     outs(%c : tensor<?x640xf32>) -> tensor<?x640xf32>
  %z = math.tanh %y : tensor<?x640xf32>
  %e = math.sin %d : tensor<9xf64>  // This one calls the C library.
  return %z, %e : tensor<?x640xf32>, tensor<9xf64>
}}"""


def main() -> None:
    random = np.random.default_rng(0)
    w, x, c = (random.standard_normal(s, "f") for s in ((512, 640), (900, 512), (900, 640)))
    w, d = w / 32, random.standard_normal(9)
    compiled = sw.compile(sw.parse(PROGRAM.format(weights=w.tobytes().hex())), threads=1)
    expected = compiled(x, c, d)
    np.testing.assert_allclose(expected[0], np.tanh(np.einsum("ik,kj", x, w) + c), atol=1e-5)
    np.testing.assert_allclose(expected[1], np.sin(d), rtol=1e-15)

    compiled.save("model.sw")
    for model in (sw.load("model.sw"), pickle.loads(pickle.dumps(compiled))):
        for model.threads in (3, None):
            with ThreadPoolExecutor(4) as callers:
                results = [callers.submit(model, x, c, d) for _ in range(4)]
            np.testing.assert_equal([result.result() for result in results], [expected] * 4)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        np.testing.assert_equal(pool.submit(compiled, x, c, d).result(), expected)

    assert "torch" not in sys.modules
    print("ok", shared_pool()._size - 1)


if __name__ == "__main__":
    main()
