"""IREE's `llvm-cpu` back end, for the host."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.flows.flow import FlowError, Ready, seconds
from benchmarks.flows.programs import Program

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
    "--iree-opt-data-tiling",
]


@contextmanager
def iree(program: Program) -> Iterator[Ready]:
    try:
        from iree import compiler, runtime
    except ImportError as error:
        raise FlowError(f"{error}. Install requirements-bench.txt.") from None

    began = time.perf_counter()
    try:
        binary = compiler.compile_str(program.text, extra_args=FLAGS)
    except compiler.CompilerToolError as error:
        raise FlowError(str(error)[:2000]) from None
    # `local-sync` runs on the caller's thread. The caching allocator spares it page faults.
    device = runtime.get_driver("local-sync").create_default_device(allocators=["caching"])
    config = runtime.Config(device=device)
    module = runtime.VmModule.copy_buffer(config.vm_instance, binary)
    kernel = runtime.load_vm_module(module, config).kernel
    compile_seconds = time.perf_counter() - began

    inputs = [runtime.asdevicearray(device, x) for x in program.inputs]
    output = np.array(kernel(*inputs).to_host())
    yield Ready(compile_seconds, output, lambda: seconds(lambda: kernel(*inputs)))
