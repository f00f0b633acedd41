"""Runs a model that was compiled for AArch64 under qemu, through the runtime's own driver."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import stridewise as sw
from stridewise.runtime.allocation import ALIGNMENT
from stridewise.runtime.cpu import phases
from stridewise.runtime.cpu.pool import driver_source
from stridewise.runtime.llvm.codegen import build_objects

SYSTEM = Path("/usr/aarch64-linux-gnu")
MEMORY_BYTES = 1 << 23

# Reads an image of memory that starts with a job, runs the job, and writes the image back.
MAIN = f"""
@memory = global [{MEMORY_BYTES} x i8] zeroinitializer, align {ALIGNMENT}
declare i64 @pread(i32, ptr, i64, i64)
declare i64 @pwrite(i32, ptr, i64, i64)
declare void @_exit(i32)
define void @_start() {{
  %size = call i64 @pread(i32 0, ptr @memory, i64 {MEMORY_BYTES}, i64 0)
  call i64 @run(ptr null, ptr @memory)
  call i64 @pwrite(i32 0, ptr @memory, i64 %size, i64 0)
  call void @_exit(i32 0)
  unreachable
}}
"""


def emulate(
    compiled: sw.Compiled, inputs: Sequence[torch.Tensor], folder: Path, tool: Callable[[str], str]
) -> list[torch.Tensor]:
    """The flat results of a model that has static shapes and no fallback."""
    (part,) = compiled.executable.parts
    runner, plan = part.run, part.run.plan
    objects = [
        *plan.code.objects,
        *build_objects([driver_source("aarch64") + MAIN], plan.code.machine),
    ]
    program, symbols = _link(objects, folder, tool)
    image = bytearray(4096)

    def place(data: bytes) -> int:
        start = len(image)
        image.extend(data + bytes(-len(data) % ALIGNMENT))
        return symbols["memory"] + start

    weights = {x.offset: place(x.data.tobytes()) for x in plan.weights}
    with mock.patch.multiple(runner, _functions=symbols, _weight_addresses=weights):
        sized = runner.prepared({})

    outputs = [np.empty(shape, dtype.numpy) for dtype, shape in plan.outputs]
    table, scratch = place(sized.table.tobytes()), place(bytes(sized.scratch_bytes))
    dealt = place(np.array(phases.table(sized.steps, 1), np.int64).tobytes())
    regions = [0, 0, place(bytes(sized.arena_bytes))]
    regions += [place(x.numpy().tobytes()) for x in inputs]
    results = [place(x.tobytes()) for x in outputs]
    header = [table, dealt, scratch, sized.scratch_bytes, len(plan.error_slots)]
    job = np.array([*header, *regions, *results], np.int64)
    image[: job.nbytes] = job.tobytes()
    assert len(image) <= MEMORY_BYTES

    (folder / "image").write_bytes(image)
    with (folder / "image").open("r+b") as file:
        subprocess.run([tool("qemu-aarch64"), "-L", SYSTEM, program], stdin=file, check=True)
    final = (folder / "image").read_bytes()
    return [
        torch.tensor(np.frombuffer(final, x.dtype, x.size, at - symbols["memory"]).reshape(x.shape))
        for x, at in zip(outputs, results)
    ]


def _link(
    objects: Sequence[bytes], folder: Path, tool: Callable[[str], str]
) -> tuple[Path, dict[str, int]]:
    """A program, and the addresses of its symbols."""
    paths, program = [folder / f"{i}.o" for i in range(len(objects))], folder / "program"
    for path, code in zip(paths, objects):
        path.write_bytes(code)
    libraries = [SYSTEM / "lib" / name for name in ("libc.so.6", "libm.so.6")]
    loader = "--dynamic-linker=/lib/ld-linux-aarch64.so.1"
    subprocess.run([tool("ld.lld-22"), *paths, *libraries, loader, "-o", program], check=True)
    listing = subprocess.check_output([tool("llvm-nm-22"), "--defined-only", program], text=True)
    return program, {name: int(at, 16) for at, _, name in map(str.split, listing.splitlines())}
