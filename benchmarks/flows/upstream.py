"""Upstream's flow: `mlir-opt` lowers the program, and `mlir-runner` compiles and runs it."""

from __future__ import annotations

import os
import shutil
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.flows.flow import FlowError, Ready
from benchmarks.flows.programs import Program, shaped

SCHEDULES = Path(__file__).with_name("schedules.mlir")

BUFFERIZE = [
    "--canonicalize",
    "--eliminate-empty-tensors",
    "--one-shot-bufferize=bufferize-function-boundaries"
    " function-boundary-type-conversion=identity-layout-map",
    "--canonicalize",
    "--cse",
    "--canonicalize",
    "--scf-forall-to-for",
    "--buffer-loop-hoisting",
    "--buffer-deallocation-pipeline",
    "--convert-bufferization-to-memref",
]
TO_LLVM = [
    "--convert-linalg-to-loops",
    # Otherwise `exp` is a call to the C library for each element, even in a vector.
    "--test-math-polynomial-approximation",
    "--fold-memref-alias-ops",
    "--convert-vector-to-scf=full-unroll",
    "--canonicalize",
    "--expand-strided-metadata",
    "--lower-affine",
    "--convert-scf-to-cf",
    "--convert-vector-to-llvm=reassociate-fp-reductions"
    " vector-contract-lowering=outerproduct vector-transpose-lowering=shuffle16x16",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]
# Keeps freed memory in the process, as the other flows do, so that no call pays for page faults.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@contextmanager
def upstream(program: Program, tiled: bool) -> Iterator[Ready]:
    opt, runner = _tool("mlir-opt"), _tool("mlir-runner")
    libraries = sorted(runner.parents[1].glob("lib/libmlir_c_runner_utils.*"))
    if not libraries:
        raise FlowError(f"libmlir_c_runner_utils is not installed beside {runner}.")
    with tempfile.TemporaryFile(buffering=0) as data, tempfile.NamedTemporaryFile("w") as lowered:
        data.write(b"".join(x.tobytes() for x in program.inputs))
        data.seek(0)

        began = time.perf_counter()
        schedule = [
            f"--transform-preload-library=transform-library-paths={SCHEDULES}",
            f"--transform-interpreter=entry-point={program.name if tiled else 'plain'}",
        ]
        buffers = _optimize(opt, program.text, schedule + BUFFERIZE)
        # The driver goes inside the module, before its closing brace.
        module = buffers.rstrip().removesuffix("}") + _driver(program, data.fileno()) + "}"
        lowered.write(_optimize(opt, module, TO_LLVM))
        lowered.flush()
        options = ["-O3", "--entry-point-result=void", f"--shared-libs={libraries[0]}"]
        with subprocess.Popen(
            [runner, *options, lowered.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            pass_fds=[data.fileno()],
            env=os.environ | KEEP_MEMORY,
        ) as process:

            def answer() -> float:
                assert process.stdout
                if not (reply := process.stdout.read(8)):
                    raise FlowError(f"mlir-runner ended with status {process.wait()}.")
                return float(struct.unpack("d", reply)[0])

            def time_call() -> float:
                assert process.stdin
                process.stdin.write(b"\n")
                return answer()

            answer()
            compile_seconds = time.perf_counter() - began
            time_call()
            data.seek(sum(x.nbytes for x in program.inputs))
            output = np.frombuffer(data.read(), np.float32).reshape(program.expected.shape)
            yield Ready(compile_seconds, output, time_call)


def _driver(program: Program, descriptor: int) -> str:
    """A `main` that reads the inputs from a file, and appends the first result to it.

    It writes an f64 to say that it is ready. Then it answers each byte of its standard input with
    the seconds that one call took, so that it can take turns with the other flows.
    """

    def transfer(function: str, file: str, name: str, memref: str, size: int) -> str:
        return f"""
    %{name}_start = memref.extract_aligned_pointer_as_index %{name} : {memref} -> index
    %{name}_size = arith.constant {size} : index
    func.call @{function}({file}, %{name}_start, %{name}_size) : (i32, index, index) -> index"""

    types = [shaped("memref", x) for x in program.inputs]
    result = shaped("memref", program.expected)
    names = [f"x{i}" for i in range(len(types))]
    reads = "".join(
        f"\n    %{name} = memref.alloc() {{alignment = 64}} : {memref}"
        + transfer("read", "%file", name, memref, x.nbytes)
        for name, memref, x in zip(names, types, program.inputs)
    )
    say_ready = transfer("write", "%stdout", "reply", "memref<f64>", 8)
    return f"""
  func.func private @read(i32, index, index) -> index
  func.func private @write(i32, index, index) -> index
  func.func private @getchar() -> i32
  func.func private @rtclock() -> f64
  func.func @main() {{
    %file = arith.constant {descriptor} : i32
    %stdout = arith.constant 1 : i32
    %end = arith.constant -1 : i32
    %true = arith.constant true
    %false = arith.constant false
    %reply = memref.alloca() : memref<f64>{reads}{say_ready}
    scf.while (%first = %true) : (i1) -> i1 {{
      %request = func.call @getchar() : () -> i32
      %more = arith.cmpi ne, %request, %end : i32
      scf.condition(%more) %first : i1
    }} do {{
    ^bb0(%first: i1):
      %began = func.call @rtclock() : () -> f64
      %y = func.call @kernel({", ".join(f"%{name}" for name in names)})
          : ({", ".join(types)}) -> {result}
      %ended = func.call @rtclock() : () -> f64
      scf.if %first {{{transfer("write", "%file", "y", result, 4 * program.expected.size)}
      }}
      memref.dealloc %y : {result}
      %seconds = arith.subf %ended, %began : f64
      memref.store %seconds, %reply[] : memref<f64>
      func.call @write(%stdout, %reply_start, %reply_size) : (i32, index, index) -> index
      scf.yield %false : i1
    }}
    return
  }}
"""


def _optimize(opt: Path, text: str, passes: list[str]) -> str:
    done = subprocess.run([opt, *passes], input=text, capture_output=True, text=True)
    if done.returncode:
        raise FlowError(done.stderr[:2000])
    return done.stdout


def _tool(name: str) -> Path:
    if not (path := shutil.which(f"{name}-22") or shutil.which(name)):
        raise FlowError(f"{name} 22 is not on the path. Debian has it in mlir-22-tools.")
    return Path(path).resolve()
